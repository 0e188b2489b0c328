"""The past of generated databases, read as `sql` and `log` read it and judged by the restored file.

The long form: `python -m tests.past.generated --seeds 1000`. To replay one: `--start N --seeds 1`.
"""

import argparse
import os
import random
import re
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

from structlog.testing import capture_logs

from maintd import runner
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import UsageError
from maintd.past import diff, history, log, sql
from maintd.past.timeline import Timeline
from maintd.points import append
from maintd.sqlite import holders, on_demand
from maintd.sqlite.connection import open_frozen
from tests.schemas.application import quote
from tests.schemas.generate import generate
from tests.support import managed, points

_THE_APPLICATIONS_OWN = re.compile(r"folded|backwards|mirror|regexp|no query solution", re.IGNORECASE)
_QUERIES = 10
"""For each schema, beside the application's own."""
SAME, REFUSED = "the same rows", "refused for an extension"
SAME_BY_OUR_SQLITE = "the same as maintd's SQLite reads there, which writes real numbers with other digits"


def check(seed):
    """Counts the queries by outcome. A wrong one raises AssertionError."""
    rng = random.Random(seed)
    with (
        tempfile.TemporaryDirectory() as name,
        capture_logs(),
        mock.patch.dict(os.environ, HOME=name, XDG_DATA_HOME=f"{name}/data", XDG_STATE_HOME=f"{name}/state"),
        # These tables are small, and would otherwise fit one frame and one page.
        mock.patch.object(append, "_FRAME_BYTES", rng.choice((2_000, 20_000))),
        mock.patch.object(on_demand, "_PIECE_BYTES", rng.choice((100, 2_000))),
        # Nobody else opens these files, and looking into every process of the machine takes a seventh of the time.
        mock.patch.object(holders, "_everybody", lambda *_: []),
    ):
        folder = Path(name).resolve()
        app = generate(folder / "app.db", rng)
        target = Target(path=folder / "app.db", name="app", state_home=folder / "state", data_home=folder / "data")
        times = [points.capture(target)]
        checks_log = seed % 4 == 0
        for number in (1, 2) if checks_log else (1,):
            app.work(target.path, number)
            times.append(points.capture(target))
        at = rng.choice(times)
        if rng.random() < 0.2:
            at = managed.run(target, "backup")["backup"].figures["file"]
        points.restore(target, at=at, to=folder / "restored.db")
        # The application's own NOCASE and lower() are nothing that a copy could tell of.
        app = replace(app, overrides_builtins=False)
        with app.connect(folder / "restored.db") as restored:
            queries = list(_queries(restored, rng))
            queries = [*rng.sample(queries, min(len(queries), _QUERIES)), *app.queries.values(), *app.rankings.values()]
            expected = {query: _judged(restored, query) for query in queries}
        has_real_as_text = any("real" in feature for feature in app.features.values())
        by_our_sqlite = folder / "restored.db" if has_real_as_text else None

        def read(visit):
            if checks_log:
                _check_log(visit, times, rng)
            return _compare(visit, at, expected, by_our_sqlite)

        return runner.consult(target, Control(), read)


def _queries(db, rng):
    """Each table whole and counted, and looked into by rowid and through each index."""
    yield "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_stat*' ORDER BY name, type"
    listed = db.execute("SELECT name, type, wr FROM pragma_table_list WHERE schema = 'main' ORDER BY name").fetchall()
    for table, kind, without_rowid in listed:
        if kind == "shadow" or (table.startswith("sqlite_s") and table != "sqlite_sequence"):
            continue
        if _judged(db, f"SELECT 1 FROM {quote(table)} LIMIT 0") is None:  # a view of a table that is gone
            continue
        names = [quote(name) for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))]
        everything = ", ".join(f"typeof({n}), iif(typeof({n}) = 'text', CAST({n} AS BLOB), {n})" for n in names)
        yield f"SELECT {everything} FROM {quote(table)}"
        yield f"SELECT count(*) FROM {quote(table)}"
        if kind == "table" and not without_rowid:
            yield f"SELECT _rowid_ FROM {quote(table)} WHERE _rowid_ > {rng.randrange(100)} ORDER BY 1 DESC"
        for (index,) in db.execute("SELECT name FROM pragma_index_list(?)", (table,)).fetchall():
            (key,) = db.execute("SELECT name FROM pragma_index_info(?)", (index,)).fetchone()
            if key:
                twins = f"{quote(table)} AS one CROSS JOIN {quote(table)} AS other USING ({quote(key)})"
                yield f"SELECT count(*), total(length(other.{quote(key)})) FROM {twins}"


def _judged(db, query):
    try:
        return db.execute(query).fetchall()
    except sqlite3.DatabaseError:
        return None


def _comparable(rows):
    """Another SQLite may take another plan, and add up a rank in another order."""
    return sorted(repr([f"{value:.10g}" if isinstance(value, float) else value for value in row]) for row in rows)


def _compare(visit, at, expected, by_our_sqlite):
    outcomes = Counter()
    for query, rows in expected.items():
        if rows is None:
            continue
        try:
            answer = sql.ask(visit, at, query)
        except UsageError as error:
            assert _THE_APPLICATIONS_OWN.search(error.cause), f"{query}: {error}"
            outcomes[REFUSED] += 1
        else:
            assert not answer.passed_over, answer.passed_over
            outcome = SAME
            if by_our_sqlite and _comparable(answer.rows) != _comparable(rows):
                with closing(open_frozen(by_our_sqlite)) as restored:
                    outcome, rows = SAME_BY_OUR_SQLITE, restored.execute(query).fetchall()
            assert _comparable(answer.rows) == _comparable(rows), query
            outcomes[outcome] += 1
    return outcomes


def _check_log(visit, times, rng):
    """It reads entries by itself, and must agree with `diff`, which has SQLite read them."""
    timeline = Timeline(visit, times[1], every_backup=False)
    difference = diff.between(visit, times[1], times[2], with_rows=True)
    logged = [table for change in log.changes(visit, timeline) for table in change.tables]
    assert logged == difference.tables, (logged, difference.tables)
    rows = list(difference.rows)
    assert len(rows) == sum(table.added + table.changed + table.removed for table in difference.tables)
    named = [row for row in rows if row["key"] and not re.search("None|\ufffd|inf", row["key"])]
    for row in rng.sample(named, min(len(named), 3)):
        versions = history.of_row(visit, timeline, f"{quote(row['table'])}:{row['key']}")
        found = [version.row for version in versions if version.key == row["key"]]
        assert found == [row["before"], row["after"]] if row["before"] else found == [row["after"]], (row, found)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.past.generated", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    outcomes, failed = Counter(), 0
    for seed in range(args.start, args.start + args.seeds):
        try:
            outcomes += check(seed)
        except Exception as error:
            if args.seeds == 1:
                raise
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    print(f"{failed} of {args.seeds:,} schemas failed, in {time.process_time():.0f} s of CPU. Queries: {counts}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

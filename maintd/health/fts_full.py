"""Whether each search index agrees with its source rows.

FTS's own check takes the write lock for seconds, so it runs on a snapshot. There we are free to point
the index at exactly the text that it should hold, which makes one check serve every layout.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from maintd import workfiles
from maintd.backups import snapshot
from maintd.health import fts_quick
from maintd.model import Finding, Harm
from maintd.profiles.layout import Layout
from maintd.search.parallel import give_way
from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, literal, open_frozen, open_throwaway, quote
from maintd.sqlite.faults import Catching, Fault, catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import OURS, name_list, surgery
from maintd.visit import Visit

EXPECTED = f"{OURS}expected"


def check(visit: Visit, spare: set[str]) -> list[Finding]:
    """Indexes named in `spare` are known to be damaged already."""
    path = visit.target.path if visit.private else visit.scratch("snapshot.db")
    try:
        if not visit.private:
            snapshot.copy_pages(visit.db, path)
        with closing(open_frozen(path)) as copy:
            indexes = [i for i in Layout(copy, visit.record.schema).indexes if not (i.name in spare or i.off_limits)]
        with ThreadPoolExecutor(max_workers=2, initializer=give_way) as threads:
            complaints = {}
            for index in indexes:
                visit.control.step(f"checking {index.name}")
                complaints[index.name] = threads.submit(_complaint, visit, path, index)
        return [Finding(Harm.SEARCH, name, said) for name, check in complaints.items() if (said := check.result())]
    finally:
        if not visit.private:
            workfiles.discard(path)


def _complaint(visit: Visit, path: Path, index: SearchIndex) -> str | None:
    with closing(open_throwaway(path)) as copy, visit.db.stalling(copy, "checking", None):
        with Catching(Fault.UNSUPPORTED), catching_damage() as damage:
            copy.execute("BEGIN")
            return _compare(copy, index, visit.record.index_debt)
        return f"it does not match its source rows ({damage})" if damage else None


def _compare(copy: Connection, index: SearchIndex, surplus_expected: bool) -> str | None:
    table = quote(index.name)
    strict = index.derived and not index.hold
    if index.module != "fts5":
        # FTS4 always compares with the content table, which an application need not keep in step.
        if index.inline:
            copy.execute(f"INSERT INTO {table} ({table}) VALUES ('integrity-check')")
        return None
    if not (index.rebuildable and (strict or index.inline)):
        copy.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('integrity-check', 0)")
        return None
    if strict and (complaint := fts_quick.coverage(copy, index, surplus_expected=surplus_expected and index.inline)):
        return complaint
    indexed = index.with_source(index.own_copy()) if index.inline else index
    _expect(copy, indexed)
    copy.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('integrity-check', 1)")
    return None


def _expect(copy: Connection, index: SearchIndex) -> None:
    """Redefine the index over a view of its text, in which each row follows the NUL rule that indexed it."""
    used = nul.rules_used(copy, index, nul.find_rows(copy, index))
    cut = ", ".join(str(row) for row, was_cut in used.items() if was_cut)
    values = ", ".join(f"iif(id IN ({cut}), {nul.cut(name)}, {name})" if cut else name for name in index.values)
    copy.execute(
        f"CREATE VIEW {EXPECTED} ({OURS}id, {name_list(index.columns)}) AS SELECT id, {values} FROM {index.rows}"
    )
    arguments = [*index.column_specs, *index.token_options, f"content={literal(EXPECTED)}", f"content_rowid={OURS}id"]
    definition = f"CREATE VIRTUAL TABLE {quote(index.name)} USING fts5({', '.join(arguments)})"
    with surgery(copy):
        copy.execute("UPDATE sqlite_master SET sql = ? WHERE type = 'table' AND name = ?", (definition, index.name))

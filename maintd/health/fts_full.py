"""Whether each search index agrees with its source rows.

FTS's own check takes the write lock for seconds, so it runs on a snapshot. There we are free to point
the index at exactly the text that it should hold, which makes one check serve every layout.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from maintd import copying
from maintd.apps.layout import Layout
from maintd.base import workfiles
from maintd.health import fts_quick
from maintd.model import Finding, Harm
from maintd.search.parallel import give_way
from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, literal, open_frozen, open_throwaway, quote, value
from maintd.sqlite.faults import Catching, Fault, catching_damage
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.schema import OURS, name_list, surgery
from maintd.visit import Visit

EXPECTED = f"{OURS}expected"


def check(visit: Visit, spare: set[str]) -> list[Finding]:
    """Indexes named in `spare` are known to be damaged already."""
    path = visit.target.path if visit.private else visit.scratch("snapshot.db")
    try:
        if not visit.private:
            copying.copy_pages(visit.db, path)
        with closing(open_frozen(path)) as copy:
            layout = Layout(copy, visit.record.schema, unreproducible=visit.record.unreproducible)
        with ThreadPoolExecutor(max_workers=2, initializer=give_way) as threads:
            checks = []
            for index in layout.indexes:
                if index.name not in spare and not index.switched_off:
                    visit.control.step(f"checking {index.name}")
                    checks.append(threads.submit(_finding, visit, path, index))
        return [finding for check in checks if (finding := check.result())]
    finally:
        if not visit.private:
            workfiles.discard(path)


def passing(visit: Visit, layout: Layout, indexes: list[SearchIndex]) -> list[SearchIndex]:
    """Those that may be merged. None is checked in full twice in a run."""
    verdicts = visit.checked_indexes
    sound = [index for index in indexes if not _has_flaw(visit, layout, index)]
    if unchecked := {index.name for index in sound if index.definition not in verdicts}:
        check(visit, spare={index.name for index in layout.indexes} - unchecked)
    return [index for index in sound if verdicts.get(index.definition)]


def _has_flaw(visit: Visit, layout: Layout, index: SearchIndex) -> bool:
    """FTS's own check passes an index with stale rows in `_idx`, on which a merge fails."""
    if fts_quick.parts(index, layout.stored):
        return True
    with catching_damage(), visit.db.read() as reader:
        return index.module == "fts5" and bool(fts_quick.structure(reader, index))
    return True


def _finding(visit: Visit, path: Path, index: SearchIndex) -> Finding | None:
    complaint = None
    visit.checked_indexes[index.definition] = False
    with (
        closing(open_throwaway(path)) as copy,
        visit.db.stalling(copy, "checking", None),
        Catching(Fault.UNSUPPORTED),
        catching_damage() as damage,
    ):
        copy.execute("BEGIN")
        if lost := fts_quick.lost_text(copy, index):
            return Finding(Harm.SEARCH, index.name, lost, rows_affected=True)
        complaint = _compare(copy, index, visit.record.index_debt)
        visit.checked_indexes[index.definition] = not complaint
    if damage:
        complaint = f"it {'does not match its source rows' if index.reproducible else 'is broken'} ({damage})"
    return fts_quick.finding(index, complaint) if complaint else None


def _compare(copy: Connection, index: SearchIndex, surplus_expected: bool) -> str | None:
    table = quote(index.name)
    strict = index.derived and not index.left_alone
    if not (index.reproducible and (strict or index.inline)):
        _walk(copy, index)
    elif index.module != "fts5":
        copy.execute(f"INSERT INTO {table} ({table}) VALUES ('integrity-check')")
    elif strict and (complaint := fts_quick.coverage(copy, index, surplus_expected=surplus_expected and index.inline)):
        return complaint
    else:
        _expect(copy, index.with_source(index.own_copy()) if index.inline else index)
        copy.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('integrity-check', 1)")
    return None


def _walk(copy: Connection, index: SearchIndex) -> None:
    """Check the index by itself. That needs neither its text nor its tokenizer."""
    table = quote(index.name)
    if index.module != "fts5":
        copy.execute(f"CREATE VIRTUAL TABLE temp.{EXPECTED} USING fts4aux(main, {table})")
        value(copy, f"SELECT count(*) FROM temp.{EXPECTED}")
        return
    options = [option for option in index.token_options if not option.startswith("tokenize")]
    deletable = ["contentless_delete=1"] if index.option("contentless_delete") == "1" else []
    _redefine(copy, index, [*options, "content=''", *deletable])
    copy.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('integrity-check', 0)")


def _expect(copy: Connection, index: SearchIndex) -> None:
    """Redefine the index over a view of its text, in which each row follows the NUL rule that indexed it."""
    if not index.inline and index.other_source:
        index = index.with_source(Source(f"SELECT * FROM {index.all_rows}"))
    used = nul.rules_used(copy, index, nul.find_rows(copy, index))
    cut = ", ".join(str(row) for row, was_cut in used.items() if was_cut)
    values = ", ".join(f"iif(id IN ({cut}), {nul.cut(name)}, {name})" if cut else name for name in index.values)
    rows = f"SELECT id, {values} FROM {index.rows}"
    if "docsize" in index.parts and not index.inline:  # which rows it should have is settled already
        rows += f" WHERE id IN (SELECT id FROM {index.shadow('docsize')})"
    copy.execute(f"CREATE VIEW {EXPECTED} ({OURS}id, {name_list(index.columns)}) AS {rows}")
    _redefine(copy, index, [*index.token_options, f"content={literal(EXPECTED)}", f"content_rowid={OURS}id"])


def _redefine(copy: Connection, index: SearchIndex, options: list[str]) -> None:
    definition = f"CREATE VIRTUAL TABLE {quote(index.name)} USING fts5({', '.join([*index.column_specs, *options])})"
    with surgery(copy):
        copy.execute("UPDATE sqlite_master SET sql = ? WHERE type = 'table' AND name = ?", (definition, index.name))

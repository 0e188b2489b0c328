"""SQLite versions disagree about text that holds a NUL.

Up to 3.47 the trigram tokenizer stops at the first NUL; ours reads on. An index built by one rule looks
corrupt under the other, and deleting a row by the wrong rule does corrupt it. Giving our tokenizer the text
cut at the NUL yields exactly the old tokens, so that is how we check, delete and rebuild such rows.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from maintd.sqlite.connection import LIBRARY_VERSION, Connection, among, column, listed, quote, rows
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.schema import OURS, name_list
from maintd.sqlite.segments import varints

FIRST_READING_ON = 3_048_000
TELLING_BYTES = 12
"""With this much text after the NUL, the two rules are sure to count different numbers of tokens."""


def cut(text: str) -> str:
    """SQL for a value up to its first NUL, which is where length() stops counting."""
    return f"iif(instr({text}, char(0)), substr(CAST({text} AS TEXT), 1, length(CAST({text} AS TEXT))), {text})"


def holds_nul(index: SearchIndex) -> str:
    return " OR ".join(f"instr({value}, char(0))" for value in index.values)


def rule_of_library(version: int) -> bool | None:
    """From the version in a file's header. Our own number there says nothing about the application."""
    return None if version == LIBRARY_VERSION or not 3_000_000 < version < 4_000_000 else version < FIRST_READING_ON


def affects(index: SearchIndex) -> bool:
    return index.trigram and index.rebuildable and "docsize" in index.parts


def find_rows(connection: Connection, index: SearchIndex, source: str | None = None) -> list[int]:
    """Reads all the text."""
    return (
        column(connection, f"SELECT id FROM {source or index.rows} WHERE {holds_nul(index)}") if affects(index) else []
    )


def rules_used(
    connection: Connection, index: SearchIndex, ids: Iterable[int], *, telling: bool = False
) -> dict[int, bool]:
    """For those of `ids` that hold a NUL and are indexed: whether they were cut, going by their token counts."""
    if not affects(index):
        return {}
    before = ", ".join(f"iif(instr({v}, char(0)), length(CAST({v} AS TEXT)), NULL)" for v in index.values)
    after = " + ".join(f"ifnull(octet_length({v}) - octet_length({cut(v)}), 0)" for v in index.values)
    query = (
        f"SELECT id, CAST(sz AS BLOB), {before} FROM {index.rows} JOIN {index.shadow('docsize')} USING (id) "
        f"WHERE id {among()} AND ({holds_nul(index)}) AND {after} >= ?"
    )
    used = {}
    for row, sizes, *lengths in rows(connection, query, listed(ids), TELLING_BYTES if telling else 0):
        try:
            counts = list(zip(varints(sizes or b""), lengths, strict=True))
        except ValueError:
            continue  # a damaged entry tells nothing
        used[row] = all(tokens <= max(length - 2, 0) for tokens, length in counts if length is not None)
    return used


def rule_of_newest(connection: Connection, index: SearchIndex, ids: Iterable[int]) -> bool | None:
    """The application's present rule: after an upgrade a store holds rows of both kinds."""
    used = rules_used(connection, index, sorted(ids)[-20:], telling=True)
    return used[max(used)] if used else None


def before_delete(connection: Connection, index: SearchIndex, ids: Iterable[int]) -> None:
    """Make the application's delete triggers remove these rows cleanly under our SQLite. Delete them next."""
    old = [row for row, was_cut in rules_used(connection, index, ids).items() if was_cut]
    if old and index.inline:
        _set_own_copy(connection, index, old, cutting=True)
    elif old:
        _reindex(connection, index, old, cutting=False)


def after_insert(connection: Connection, index: SearchIndex, ids: Iterable[int], cuts: bool | None) -> None:
    """Leave rows that we have just inserted indexed as the application's SQLite would have indexed them."""
    new = [row for row, was_cut in rules_used(connection, index, ids).items() if not was_cut] if cuts else []
    if new:
        _reindex(connection, index, new, cutting=True)
        if index.inline:
            _set_own_copy(connection, index, new, cutting=False)


@contextmanager
def sparing_text(connection: Connection, index: SearchIndex, ids: list[int]) -> Iterator[SearchIndex]:
    """For `before_delete` and `after_insert`, which cut an index's own text and take it back from the source.

    An index that is its own source is given a copy for one. A row that is still there afterwards is whole again.
    """
    if index.source != index.own_copy() or not (with_nul := rules_used(connection, index, ids)):
        yield index
        return
    aside, content = f"temp.{quote(OURS + index.name)}", index.shadow("content")
    connection.execute(f"CREATE TABLE IF NOT EXISTS {aside} (id INTEGER PRIMARY KEY, {', '.join(index.values)})")
    connection.execute(f"INSERT INTO {aside} SELECT * FROM {index.rows} WHERE id {among()}", (listed(with_nul),))
    yield index.with_source(Source(f"SELECT * FROM {aside}"))
    is_cut = " AND ".join(f"own.{value} IS {cut(f'whole.{value}')}" for value in index.values)
    both = f"{aside} AS whole JOIN {content} AS own USING (id)"
    connection.execute(f"REPLACE INTO {content} SELECT whole.* FROM {both} WHERE {is_cut}; DELETE FROM {aside}")


def _values(index: SearchIndex, cutting: bool) -> str:
    return ", ".join(cut(value) if cutting else value for value in index.values)


def _reindex(connection: Connection, index: SearchIndex, ids: list[int], *, cutting: bool) -> None:
    table, columns, chosen = quote(index.name), name_list(index.columns), f"FROM {index.rows} WHERE id {among()}"
    if index.inline:
        remove = f"DELETE FROM {table} WHERE rowid {among()}"
    else:
        indexed = _values(index, not cutting)
        remove = f"INSERT INTO {table} ({table}, rowid, {columns}) SELECT 'delete', id, {indexed} {chosen}"
    connection.execute(remove, (listed(ids),))
    connection.execute(
        f"INSERT INTO {table} (rowid, {columns}) SELECT id, {_values(index, cutting)} {chosen}", (listed(ids),)
    )


def _set_own_copy(connection: Connection, index: SearchIndex, ids: list[int], *, cutting: bool) -> None:
    connection.execute(
        f"REPLACE INTO {index.shadow('content')} SELECT id, {_values(index, cutting)} "
        f"FROM {index.rows} WHERE id {among()}",
        (listed(ids),),
    )

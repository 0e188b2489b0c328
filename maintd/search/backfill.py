"""Filling a search index while the application uses it, newest rows first, with no change of schema.

An index that is not full says so itself, in a row of its settings that FTS5 passes over: the highest id that it may
lack. Every commit moves that mark together with the rows, so any later run can go on after a kill.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from maintd import apps
from maintd.apps.layout import Layout
from maintd.base import units
from maintd.search import merge, notes
from maintd.search.staging import FORMAT_VERSION, SETTINGS
from maintd.sqlite import nul, segments
from maintd.sqlite.connection import Connection, among, column, listed, open_scratch, transaction, value
from maintd.sqlite.edits import Editor
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.fts import UNFILLED, SearchIndex
from maintd.sqlite.pacer import ROW_OVERHEAD_BYTES, TRIGGER_STEP_BYTES
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

STEP = "filling the search index"
_SMALLEST_ID = -(2**63)


def unfilled(layout: Layout) -> list[SearchIndex]:
    return [index for index in layout.indexes if index.unfilled_to is not None and not index.left_alone]


def rows_left(connection: Connection, indexes: list[SearchIndex]) -> int:
    """At most that many, going by the ids. It is quick enough for a probe."""
    counts = [1]
    for index in indexes:
        lowest = value(connection, f"SELECT id FROM {index.rows} ORDER BY id LIMIT 1")
        if lowest is not None and index.unfilled_to is not None:
            counts.append(index.unfilled_to - lowest + 1)
    return max(counts)


def describe(left: int) -> str:
    return (
        f"Search is still being filled in, and does not find up to {units.count(left, 'older row')} yet. "
        "The daemon goes on with that, and so does `maintd run-now fts`."
    )


def group(layout: Layout, indexes: list[SearchIndex]) -> list[SearchIndex]:
    """These and the indexes that must be emptied with them. Empty unless the application can work with all so."""
    if not all(index.inline for index in indexes):  # the application's own marks speak for all its indexes
        indexes = [index for index in layout.indexes if index in indexes or not index.inline]
    is_safe = all(index.derived and not index.left_alone and layout.app.can_backfill(index) for index in indexes)
    return indexes if is_safe else []


def suits(schema: Schema) -> bool:
    """Whether a store with this schema can be used before any of its indexes is filled."""
    app = apps.detect(schema)
    indexes = app.indexes(schema)
    return bool(indexes) and all(index.derived and app.can_backfill(index) for index in indexes)


def empty(writer: Connection, index: SearchIndex) -> None:
    """Its settings stay, and so does text that only it has. The old index is never opened, so it may be damaged."""
    kept = {"config", "content"} if index.source == index.own_copy() else {"config"}
    for part in set(index.parts) - kept:
        writer.execute(f"DELETE FROM {index.shadow(part)}")
    config = index.shadow("config")
    writer.execute(f"DELETE FROM {config} WHERE k NOT {among()}", (listed(SETTINGS),))
    writer.execute(f"INSERT INTO {config} VALUES ('version', ?)", (FORMAT_VERSION,))
    records = [(segments.AVERAGES_ID, b""), (segments.STRUCTURE_ID, segments.pack_structure([]))]
    writer.executemany(f"INSERT INTO {index.shadow('data')} VALUES (?, ?)", records)


def mark(writer: Connection, layout: Layout, indexes: list[SearchIndex]) -> int:
    """Say that these empty indexes lack every row. Returns the highest id."""
    ends = [
        value(writer, f"SELECT id FROM {index.rows} ORDER BY id {order} LIMIT 1") or 0
        for index in indexes
        for order in ("ASC", "DESC")
    ]
    for index in indexes:
        writer.execute(f"REPLACE INTO {index.shadow('config')} VALUES (?, ?)", (UNFILLED, max(ends)))
    if not all(index.inline for index in indexes):
        layout.app.begin_backfill(writer, min(ends), max(ends))
    return int(max(ends))


def is_marked(connection: Connection, index: SearchIndex) -> bool:
    query = f"SELECT 1 FROM {index.shadow('config')} WHERE k = ?"
    return index.module == "fts5" and bool(value(connection, query, UNFILLED))


def mark_again(store: Path) -> None:
    """For a private store that has taken in more rows since its empty indexes were marked."""
    with closing(open_scratch(store)) as db, transaction(db):
        layout = Layout(db, [])
        if indexes := [index for index in layout.indexes if is_marked(db, index)]:
            mark(db, layout, indexes)


def unmark(writer: Connection, layout: Layout, indexes: list[SearchIndex]) -> None:
    for index in indexes:
        writer.execute(f"DELETE FROM {index.shadow('config')} WHERE k = ?", (UNFILLED,))
    if not all(index.inline for index in indexes):
        layout.app.end_backfill(writer)


def start_over(visit: Visit, layout: Layout, indexes: list[SearchIndex]) -> None:
    """Make a `group` again in place. The application's writes work from the first commit on."""
    for index in indexes:
        with catching_damage(), visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
            notes.learn_nul_rule(visit.record, reader, index, nul.find_rows(reader, index))
    visit.control.step("emptying the search index")
    visit.reopen()  # a connection keeps an index's list of segments until another one writes
    with visit.db.slice() as writer:
        layout.stored.require(writer)
        for index in indexes:
            empty(writer, index)
        highest = mark(writer, layout, indexes)
        _fill_step(writer, layout, indexes, highest, visit.record.cuts_at_nul)
    finish(visit)


def finish(visit: Visit) -> None:
    layout = visit.layout()
    if not (indexes := unfilled(layout)):
        return
    with visit.db.read() as reader:
        visit.control.step(STEP, rows_left(reader, indexes))

    def steps(writer: Connection) -> Iterator[None]:
        # The marks are read again at each step, because the application may begin upkeep of its own in any pause.
        while None not in (marks := [layout.app.unfilled_to(index, writer) for index in indexes]):
            highest = max(mark for mark in marks if mark is not None)
            visit.control.advance(_fill_step(writer, layout, indexes, highest, visit.record.cuts_at_nul))
            yield

    visit.db.drain(lambda writer: merge.keeping_up(writer, indexes, steps(writer)), layout.stored)


def _fill_step(
    writer: Connection, layout: Layout, indexes: list[SearchIndex], highest: int, cuts_at_nul: bool | None
) -> int:
    """Index the next rows from `highest` down, and move the marks below them. Returns how many ids that covered."""
    lowest = _SMALLEST_ID
    for index in indexes:
        lowest = _end_of_step(writer, index, lowest, highest)
    editor = Editor(indexes, cuts_at_nul)
    for index in indexes:
        # A row that the application has edited meanwhile is in an inline index already.
        is_absent = f"NOT EXISTS (SELECT 1 FROM {index.shadow('docsize')} AS own WHERE own.id = source.id)"
        wanted = f"SELECT id FROM {index.rows} AS source WHERE id BETWEEN ? AND ? AND {is_absent}"
        if ids := column(writer, wanted, lowest, highest):
            editor.index(writer, index, ids)
    if lowest == _SMALLEST_ID:
        unmark(writer, layout, indexes)
        return 0
    for index in indexes:
        writer.execute(f"UPDATE {index.shadow('config')} SET v = min(v, ?) WHERE k = ?", (lowest - 1, UNFILLED))
    if not all(index.inline for index in indexes):
        layout.app.lower_backfill(writer, lowest - 1)
    return highest - lowest + 1


def _end_of_step(writer: Connection, index: SearchIndex, lowest: int, highest: int) -> int:
    """The id at which the rows from `highest` down make one step, or `lowest` if they are fewer."""
    size = " + ".join(f"ifnull(octet_length({name}), 0)" for name in index.values)
    query = f"SELECT id, {size} FROM {index.rows} WHERE id BETWEEN ? AND ? ORDER BY id DESC"
    room = TRIGGER_STEP_BYTES
    with closing(writer.execute(query, (lowest, highest))) as found:
        for id, size_bytes in found:
            room -= size_bytes + ROW_OVERHEAD_BYTES
            if room <= 0:
                return int(id)
    return lowest

"""Mending, row by row, what a sound index may rightly have otherwise than a rebuild would make it.

Those are rows that have entered or left its view without a trigger, and rows indexed by the NUL rule of an SQLite
that the application has since left behind. The application's own deletion of any of them would spoil the index.
An inline index may also hold rows that an interrupted prune has left in it.
"""

from collections.abc import Iterator

from maintd.search import notes
from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, column
from maintd.sqlite.edits import Editor
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def level(visit: Visit, index: SearchIndex, schema: Schema) -> None:
    """The index must have passed its check: only then is no row in doubt. Each row is mended in one transaction."""
    if "docsize" not in index.parts:
        return
    record = visit.record
    with visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
        with_nul = nul.find_rows(reader, index)
        notes.learn_nul_rule(record, reader, index, with_nul)
        ids = _by_another_rule(reader, index, with_nul, record.cuts_at_nul)
        if index.other_source and not index.inline:
            shown, held = _ids(reader, index.rows), _ids(reader, index.shadow("docsize"))
            ids += shown ^ held
        elif index.inline and record.index_debt:
            ids += _ids(reader, index.shadow("docsize")) - _ids(reader, index.rows)

    def steps(writer: Connection) -> Iterator[None]:
        editor = Editor([index], record.cuts_at_nul)
        unfiltered = index.with_source(index.other_source) if index.other_source else index
        for id in sorted(ids):
            is_shown = _has(writer, index.rows, id)
            if _has(writer, index.shadow("docsize"), id):
                editor.unindex(writer, index if is_shown else unfiltered, [id])
            if is_shown:
                editor.index(writer, index, [id])
            yield

    if ids:
        visit.control.step(f"mending {index.name}")
        visit.db.drain(steps, schema)


def _by_another_rule(connection: Connection, index: SearchIndex, ids: list[int], cuts: bool | None) -> list[int]:
    used = {} if cuts is None else nul.rules_used(connection, index, ids)
    return [id for id, was_cut in used.items() if was_cut != cuts]


def _ids(connection: Connection, source: str) -> set[int]:
    return set(column(connection, f"SELECT id FROM {source}"))


def _has(connection: Connection, source: str, id: int) -> bool:
    return bool(column(connection, f"SELECT 1 FROM {source} WHERE id = ?", id))

"""The substring index leaves out some sources. Hermes rewrites a session's source, and does not index it again."""

from maintd.apps.hermes.search import HIGH_WATER, PROGRESS
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, among, column, listed, quote, rows
from maintd.sqlite.fts import Source
from maintd.sqlite.relations import Selection


def delete_messages(writer: Connection, context: EditContext, messages: Selection, *args: object) -> int:
    """The delete trigger goes by the session as it is now, so first make the index hold just what it will take out."""
    for index in context.indexes:
        if index.name == "messages_fts_trigram" and not (index.inline or index.off_limits):
            index = index.with_source(index.external())
            ids = column(writer, f"SELECT id FROM {messages.source('main')}", *args)
            shown = set(column(writer, f"SELECT id FROM {index.rows} WHERE id {among()}", listed(ids)))
            held = set(column(writer, f"SELECT id FROM main.{index.shadow('docsize')} WHERE id {among()}", listed(ids)))
            if lacking := _outside_backfill(writer, shown - held):
                context.editor.index(writer, index, lacking)
            if surplus := sorted(held - shown):
                # The view filters rows, and changes none of their text.
                columns = ", ".join(f"{quote(c)} AS {v}" for c, v in zip(index.columns, index.values, strict=True))
                unfiltered = index.with_source(Source(f"SELECT id, {columns} FROM main.messages"))
                context.editor.unindex(writer, unfiltered, surplus)
    return context.editor.delete(writer, messages, *args)


def _outside_backfill(writer: Connection, ids: set[int]) -> list[int]:
    """The triggers pass over what a backfill has yet to index."""
    if not ids:
        return []
    query = "SELECT key, CAST(value AS INTEGER) FROM main.state_meta WHERE key IN (?, ?)"
    marks = dict(rows(writer, query, PROGRESS, HIGH_WATER))
    return sorted(id for id in ids if not marks.get(PROGRESS, -1) < id <= marks.get(HIGH_WATER, -1))

"""Adding and deleting rows so that every search index stays as the application's own SQLite would have it."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from maintd.sqlite import fts, nul, sqltext
from maintd.sqlite.connection import Connection, among, column, listed, quote, rows
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.relations import Selection
from maintd.sqlite.schema import name_list


class Editor:
    """`delete`, `insert` and `update` fire a table's triggers. `unindex` and `index` stand in for those."""

    def __init__(self, indexes: Iterable[SearchIndex], cuts_at_nul: bool | None) -> None:
        self._indexes = [index for index in indexes if nul.affects(index)]
        self._cuts_at_nul = cuts_at_nul

    def delete(self, writer: Connection, selection: Selection, *args: Any) -> int:
        with ExitStack() as stack:
            for index, key in self._fed_by(selection.table):
                ids = column(writer, f"SELECT {key} FROM {selection.source('main')}", *args)
                nul.before_delete(writer, stack.enter_context(nul.sparing_text(writer, index, ids)), ids)
            writer.execute(selection.delete(), args)
            return writer.changes()

    def insert(self, writer: Connection, table: str, statement: str, *args: Any) -> int:
        fed = self._fed_by(table)
        added = rows(writer, f"{statement} RETURNING {', '.join(key for _, key in fed) or 1}", *args)
        for at, (index, _) in enumerate(fed):
            ids = [keys[at] for keys in added]
            with nul.sparing_text(writer, index, ids) as spared:
                nul.after_insert(writer, spared, ids, self._cuts_at_nul)
        return len(added)

    def update(self, writer: Connection, selection: Selection, changes: str, *args: Any, verb: str = "UPDATE") -> bool:
        """False, with nothing done, if a trigger might index one of the rows again by the wrong NUL rule."""
        for index, key in self._fed_by(selection.table):
            if any(sqltext.trigger_event(trigger.sql) == "UPDATE" for trigger in index.triggers):
                ids = column(writer, f"SELECT {key} FROM {selection.source('main')}", *args)
                if any(nul.rules_used(writer, index, ids).values()):
                    return False
        writer.execute(f"{verb} main.{quote(selection.table)} AS chosen SET {changes} WHERE {selection.where}", args)
        return True

    def unindex(self, writer: Connection, index: SearchIndex, ids: list[int]) -> None:
        """Unless the index keeps its own text, the source must still have these rows as they were indexed."""
        table = quote(index.name)
        if index.inline:
            nul.before_delete(writer, index.with_source(index.own_copy()), ids)
            writer.execute(f"DELETE FROM main.{table} WHERE rowid {among()}", (listed(ids),))
        else:
            nul.before_delete(writer, index, ids)
            old = f"SELECT 'delete', * FROM {index.rows} WHERE id {among()}"
            writer.execute(
                f"INSERT INTO main.{table} ({table}, rowid, {name_list(index.columns)}) {old}", (listed(ids),)
            )

    def index(self, writer: Connection, index: SearchIndex, ids: list[int]) -> None:
        new = f"SELECT * FROM {index.rows} WHERE id {among()}"
        writer.execute(
            f"INSERT INTO main.{quote(index.name)} (rowid, {name_list(index.columns)}) {new}", (listed(ids),)
        )
        nul.after_insert(writer, index, ids, self._cuts_at_nul)

    def _fed_by(self, table: str) -> list[tuple[SearchIndex, str]]:
        """Each with the table's column that is its rowid."""
        return [
            (index, quote(_key(index, index.source)))
            for index in self._indexes
            if index.source and any(trigger.table.lower() == table.lower() for trigger in index.triggers)
        ]


def _key(index: SearchIndex, source: Source) -> str:
    """An index that is its own source knows of no table, but its trigger does."""
    if source == index.own_copy() and (feed := fts.feed(index)):
        return feed.source.key
    return index.option("content_rowid") or source.key

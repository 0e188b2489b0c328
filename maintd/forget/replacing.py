"""Replacing some bytes in a database's rows by others of the same length, with its search indexes kept level.

No trigger fires: one could change other columns, or copy the old value to yet another table.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from maintd.apps.layout import Layout
from maintd.errors import MaintdError
from maintd.rows.contents import Scan
from maintd.sqlite import faults, fts
from maintd.sqlite.connection import Connection, column, open_memory, quote, rows, value, without_triggers
from maintd.sqlite.edits import Editor
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.schema import OURS, Schema, Shape, name_list

_FUNCTION = f"{OURS}replaced"
_ASIDE = f"temp.{OURS}replaced"


class Needles:
    """In SQL they are the first parameters, so that no statement's text has them."""

    def __init__(self, needles: Sequence[bytes]) -> None:
        self.values = list(needles)

    def within(self, *expressions: str) -> str:
        numbers = range(1, len(self.values) + 1)
        each = [" OR ".join(f"instr(CAST({one} AS BLOB), ?{number})" for number in numbers) for one in expressions]
        whens = " ".join(f"WHEN {test} THEN 1" for test in each)
        return f"CASE {whens} ELSE 0 END"

    def replaced(self, expression: str) -> str:
        """After `lend`."""
        new = f"{_FUNCTION}(CAST({expression} AS BLOB))"
        changed = f"CASE typeof({expression}) WHEN 'text' THEN CAST({new} AS TEXT) WHEN 'blob' THEN {new} END"
        return f"coalesce(iif({self.within(expression)}, {changed}, NULL), {expression})"

    def columns_in(self, connection: Connection, scan: Scan = quote) -> dict[str, dict[str, int]]:
        """By table and column, how many rows have one. Of a search index, only its own copy of the text counts."""
        found = {}
        for table in tables_with_text(Schema.read(connection)):
            names = Shape.of(connection, table).columns
            totals = ", ".join(f"total({self.within(quote(name))})" for name in names)
            (counts,) = rows(connection, f"SELECT {totals} FROM {scan(table)}", *self.values)
            if held := {name: int(count) for name, count in zip(names, counts, strict=True) if count}:
                found[table] = held
        return found


def tables_with_text(schema: Schema) -> list[str]:
    words = {shadow for index in fts.describe(schema) for shadow in index.shadows if shadow != f"{index.name}_content"}
    return [table.name for table in schema.tables if table.name not in words]


def lend(connection: Connection, replace: Callable[[bytes], bytes]) -> None:
    connection.create_scalar_function(_FUNCTION, replace, 1, deterministic=True)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Fed:
    """A search index, and the table whose rows it repeats."""

    index: SearchIndex
    table: str | None
    """None if it may be any."""
    key: str


def _fed(index: SearchIndex, schema: Schema) -> _Fed | None:
    """None for one that has its own text, or no text, and no trigger."""
    feed, content = fts.feed(index), index.option("content")
    source = index.source if index.source and index.source != index.own_copy() else feed.source if feed else None
    source = source or (index.external() if content else None)
    if source is None:
        return None
    behind = schema.get(content or "")
    table, key = source.table, source.key
    if table is None and behind and behind.type == "table":
        table, key = behind.name, index.option("content_rowid") or "rowid"
    whole = Source(f"SELECT * FROM {index.all_rows}") if source == index.source else source
    return _Fed(index.with_source(whole), table.lower() if table else None, key)


class Replacement:
    def __init__(self, needles: Needles, layout: Layout, cuts_at_nul: bool | None) -> None:
        self._needles = needles
        self._layout = layout
        self._editor = Editor(layout.indexes, cuts_at_nul)
        self._fed = [fed for index in layout.indexes if not index.switched_off and (fed := _fed(index, layout.stored))]
        self._rows: list[tuple[str, list[str], tuple[Any, ...]]] = []
        """A table, its columns that may have the text, and a row's key."""
        self._ids: dict[str, list[int]] = {}
        """By search index, the rows whose text has it."""
        self.refused: dict[str, str] = {}
        """By table or index, why a row of it was left as it is."""

    def plan(self, reader: Connection) -> None:
        needles, shadows = self._needles, {shadow for index in self._layout.indexes for shadow in index.shadows}
        for table, held in needles.columns_in(reader).items():
            if table not in shadows:
                key, test = name_list(Shape.of(reader, table).key), needles.within(*map(quote, held))
                found = rows(reader, f"SELECT {key} FROM {quote(table)} WHERE {test}", *needles.values)
                self._rows += [(table, list(held), key) for key in found]
        for index in self._layout.indexes:
            if index.inline and not index.off_limits:
                query = f"SELECT rowid FROM {quote(index.name)} WHERE {needles.within(*map(quote, index.columns))}"
                self._ids[index.name] = column(reader, query, *needles.values)
        for index in (fed.index for fed in self._fed if fed.table is None and not fed.index.inline):
            query = f"SELECT id FROM {index.rows} WHERE {needles.within(*index.values)}"
            self._ids[index.name] = column(reader, query, *needles.values)

    def steps(self, writer: Connection) -> Iterator[None]:
        """A row to a step, or all in one where an index may rest on any of them."""
        loose = [(fed.index, id) for fed in self._fed if fed.table is None for id in self._ids.get(fed.index.name, ())]
        for batch in [self._rows] if loose and self._rows else ([row] for row in self._rows):
            self._attempt(writer, batch[0][0], self._change_rows, batch, loose)
            yield
        for index in (index for index in self._layout.indexes if index.inline):
            for id in self._ids.get(index.name, ()):
                self._attempt(writer, index.name, self._change_own_text, index, id)
                yield

    def _attempt(self, writer: Connection, name: str, change: Callable[..., None], *args: Any) -> None:
        """A row that cannot be changed does not keep the text in the others."""
        writer.execute("SAVEPOINT replacing")
        try:
            with Catching(Fault.CONSTRAINT, Fault.UNSUPPORTED) as refusal, without_triggers(writer):
                change(writer, *args)
            reason = str(refusal) if refusal else None
        except _UnprovenError as error:
            reason = error.cause
        if reason:
            self.refused[name] = reason
            writer.execute("ROLLBACK TO replacing")
        writer.execute("RELEASE replacing")

    def _change_rows(
        self,
        writer: Connection,
        batch: list[tuple[str, list[str], tuple[Any, ...]]],
        loose: list[tuple[SearchIndex, int]],
    ) -> None:
        needles, indexed, updates = self._needles, list(loose), []
        for table, held, key in batch:
            if why := self._layout.unreproducible.get(table):
                raise _UnprovenError(why)
            names = Shape.of(writer, table).key
            is_it = " AND ".join(f"{quote(name)} IS ?{at}" for at, name in enumerate(names, len(needles.values) + 1))
            where, args = f"{is_it} AND {needles.within(*map(quote, held))}", (*needles.values, *key)
            for fed in (fed for fed in self._fed if fed.table == table.lower()):
                ids = column(writer, f"SELECT {quote(fed.key)} FROM {quote(table)} WHERE {where}", *args)
                indexed += [(fed.index, id) for id in ids]
            changes = ", ".join(f"{name} = {needles.replaced(name)}" for name in map(quote, held))
            updates.append((f"UPDATE OR ABORT {quote(table)} SET {changes} WHERE {where}", args))
        external = [(index, id) for index, id in indexed if not index.inline and self._has_it(writer, index, id)]
        for index, id in external:
            self._unindex(writer, index, id)
        for update in updates:
            writer.execute(*update)
        for index, id in external:
            self._editor.index(writer, index, [id])
        for index, id in indexed:
            if index.inline:
                self._change_own_text(writer, index, id)

    def _has_it(self, writer: Connection, index: SearchIndex, id: int) -> bool:
        """Whether that row is in the index, with a text that is about to change. It may also be another form of it."""
        if "docsize" in index.parts and not rows(
            writer, f"SELECT 1 FROM {index.shadow('docsize')} WHERE rowid = ?", id
        ):
            return False
        return bool(rows(writer, f"SELECT 1 FROM {index.rows} WHERE id = ?", id))

    def _unindex(self, writer: Connection, index: SearchIndex, id: int) -> None:
        if index.module != "fts5" or index.option("contentless_delete") == "1":
            writer.execute(f"DELETE FROM {quote(index.name)} WHERE rowid = ?", (id,))
            return
        if not (index.derived or self._layout.app.stock or _is_as_indexed(writer, index, id)):
            raise _UnprovenError(f"the application feeds {index.name} in a way of its own")
        self._editor.unindex(writer, index, [id])

    def _change_own_text(self, writer: Connection, index: SearchIndex, id: int) -> None:
        needles, table, names = self._needles, quote(index.name), list(map(quote, index.columns))
        where, args = f"rowid = ?{len(needles.values) + 1} AND {needles.within(*names)}", (*needles.values, id)
        if not (index.module == "fts5" and index.trigram):
            changes = ", ".join(f"{name} = {needles.replaced(name)}" for name in names)
            writer.execute(f"UPDATE {table} SET {changes} WHERE {where}", args)
            return
        # Its rows have to go out and in by the application's rule for NUL.
        writer.execute(f"CREATE TABLE IF NOT EXISTS {_ASIDE}{len(names)} (id, {', '.join(index.values)})")
        aside, new = f"{_ASIDE}{len(names)}", ", ".join(map(needles.replaced, names))
        writer.execute(f"INSERT INTO {aside} SELECT rowid, {new} FROM {table} WHERE {where}", args)
        if writer.changes():
            self._editor.unindex(writer, index, [id])
            self._editor.index(writer, index.with_source(Source(f"SELECT * FROM {aside}")), [id])
            writer.execute(f"DELETE FROM {aside}")


class _UnprovenError(MaintdError):
    """Changing the row could ruin an index."""


def _is_as_indexed(connection: Connection, index: SearchIndex, id: int) -> bool:
    """Taking a row out with another text than it went in with ruins an index. The number of its words is the sign."""
    if index.unreproducible or "docsize" not in index.parts:
        return not index.unreproducible and fts.feed(index) is not None
    (text,) = rows(connection, f"SELECT {', '.join(index.values)} FROM {index.rows} WHERE id = ? LIMIT 1", id)
    with closing(open_memory()) as model:
        model.execute(f"CREATE VIRTUAL TABLE t USING fts5({', '.join([*index.column_specs, *index.token_options])})")
        model.execute(f"INSERT INTO t VALUES ({', '.join('?' * len(text))})", text)
        sizes = value(model, "SELECT sz FROM t_docsize")
    return bool(sizes == value(connection, f"SELECT sz FROM {index.shadow('docsize')} WHERE id = ?", id))


def still_finding(connection: Connection, indexes: list[SearchIndex], text: str) -> list[str]:
    """Those without a text of their own in which a search for it still succeeds."""
    found, phrase = [], quote(text)
    for index in indexes:
        if index.option("content") == "" and not index.off_limits:
            name = quote(index.name)
            try:
                if rows(connection, f"SELECT rowid FROM {name} WHERE {name} MATCH ? LIMIT 1", phrase):
                    found.append(index.name)
            except faults.SqliteError:  # one that keeps no positions knows no phrases
                found.append(index.name)
    return found

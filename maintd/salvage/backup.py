"""The newest backup, as a source of rows and definitions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from maintd.profiles.recovery import Row
from maintd.salvage.layout import ABSENT, Table, comparable
from maintd.sqlite.connection import Connection, attached, open_memory, quote, rows, value
from maintd.sqlite.pages.master import ENCODINGS
from maintd.sqlite.pages.record import Record
from maintd.sqlite.raw import Header
from maintd.sqlite.schema import Schema, Shape


class Backup:
    """Unpacked on first use, since most salvages need none."""

    def __init__(self, unpack: Callable[[], Path | None]) -> None:
        self._unpack = unpack
        self._stack = ExitStack()
        self._shapes: dict[str, Shape] = {}
        self.encoding = ENCODINGS[0]

    @cached_property
    def connection(self) -> Connection | None:
        """Has the backup attached as `backup`."""
        if (path := self._unpack()) is None:
            return None
        self.encoding = ENCODINGS[max(int.from_bytes(Header.of(path).data[56:60]) - 1, 0)]
        connection = self._stack.enter_context(closing(open_memory()))
        connection.execute(f"PRAGMA encoding='{self.encoding}'")
        self._stack.enter_context(attached(connection, path, "backup"))
        return connection

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def schema(self) -> Schema:
        return Schema.read(self.connection, "backup") if self.connection else Schema([])

    def pragma(self, name: str) -> int:
        return int(value(self.connection, f"PRAGMA backup.{name}")) if self.connection else 0

    def sequences(self) -> dict[str, int]:
        if not (self.connection and rows(self.connection, "PRAGMA backup.table_info(sqlite_sequence)")):
            return {}
        return dict(rows(self.connection, "SELECT name, CAST(seq AS INTEGER) FROM backup.sqlite_sequence"))

    def records(
        self, table: Table, span: tuple[int, int] | None = None, equal: Row | None = None
    ) -> Iterator[tuple[int | None, Record]]:
        """Its rows in a span of rowids or with these values, laid out by name as today's table has them."""
        if not (self.connection and table.name in self.schema and self.encoding == table.encoding):
            return
        if table.name not in self._shapes:
            self._shapes[table.name] = Shape.of(self.connection, table.name, "backup")
        shape = self._shapes[table.name]
        names = {name.lower() for name in shape.columns}
        if bool(shape.rowid) != bool(table.shape.rowid):
            return
        rowid = quote(shape.rowid) if shape.rowid else "NULL"
        if not names.issuperset(name.lower() for name in equal or ()):
            return
        condition, bindings = (f"{rowid} BETWEEN ? AND ?", span) if span else table.condition(equal or {})
        selected = [rowid]
        for field in table.fields:
            name, held = quote(field.name), field.name.lower() in names
            selected += [f"typeof({name})", comparable(name)] if held else [f"'{ABSENT}'", "NULL"]
        query = f"SELECT {', '.join(selected)} FROM backup.{quote(table.name)} WHERE {condition}"
        for key, *fields in self.connection.execute(query, bindings):
            # A kind is the first letter of SQLite's name for the type.
            yield key, Record("".join(type[0] for type in fields[::2]), fields[1::2])

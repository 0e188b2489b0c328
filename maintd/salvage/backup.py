"""The newest backup, as a source of rows and definitions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from maintd.apps.recovery import Row
from maintd.control import Control
from maintd.salvage.record_layout import ABSENT, VIRTUAL, Table, comparable
from maintd.sqlite import standins
from maintd.sqlite.connection import Connection, attached, open_memory, quote, rows, value
from maintd.sqlite.pages import image
from maintd.sqlite.pages.master import ENCODINGS
from maintd.sqlite.pages.record import Record
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree
from maintd.sqlite.raw import Header
from maintd.sqlite.schema import Schema, Shape


class Backup:
    """Unpacked on first use, since most salvages need none."""

    def __init__(self, unpack: Callable[[], Path | None], is_point: Callable[[], bool] = bool) -> None:
        self._unpack, self._is_point = unpack, is_point
        self._stack = ExitStack()
        self._shapes: dict[str, Shape] = {}
        self.encoding = ENCODINGS[0]
        self.path: Path | None = None

    @cached_property
    def connection(self) -> Connection | None:
        """Has the backup attached as `backup`."""
        if (path := self._unpack()) is None:
            return None
        self.path = path
        self.encoding = ENCODINGS[max(int.from_bytes(Header.of(path).data[56:60]) - 1, 0)]
        connection = self._stack.enter_context(closing(open_memory()))
        standins.lend_collations(connection)
        connection.execute(f"PRAGMA encoding='{self.encoding}'")
        self._stack.enter_context(attached(connection, path, "backup"))
        return connection

    @property
    def knows_deletions(self) -> bool:
        return self.connection is not None and self._is_point()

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
            info = rows(self.connection, f"PRAGMA backup.table_xinfo({quote(table.name)})")
            stored = [row[1] for row in info if row[6] != VIRTUAL]
            self._shapes[table.name] = replace(Shape.of(self.connection, table.name, "backup"), columns=stored)
        shape = self._shapes[table.name]
        names = {name.lower() for name in shape.columns}
        if bool(shape.rowid) == bool(table.shape.rowid) and names.issuperset(name.lower() for name in equal or ()):
            yield from read_records(self.connection, "backup", table, shape, span, equal)

    def entries(self, name: str, control: Control) -> list[bytes]:
        """The records of an index or of a table without rowids, in the application's order."""
        if not (self.connection and self.path):
            return []
        root = value(self.connection, "SELECT rootpage FROM backup.sqlite_master WHERE rootpage AND name = ?", name)
        return entries_of(self.path, root, control) if root else []


def entries_of(path: Path, root: int, control: Control) -> list[bytes]:
    """Of an index in a sound file."""
    with image.opened(path, control) as source:
        survey = Survey(source, control)
        return [payload for payload in survey.in_order(survey.walk(Tree(root, is_table=False))) if payload]


def read_records(
    connection: Connection,
    database: str,
    table: Table,
    shape: Shape | None = None,
    span: tuple[int, int] | None = None,
    equal: Row | None = None,
) -> Iterator[tuple[int | None, Record]]:
    """In the order of the b-tree. `shape` is the table's in that database, if it is another."""
    names = {name.lower() for name in (shape.columns if shape else (field.name for field in table.fields))}
    rowid = (shape or table.shape).rowid
    selected = [quote(rowid) if rowid else "NULL"]
    condition, bindings = (f"{selected[0]} BETWEEN ? AND ?", span) if span else table.condition(equal or {})
    for field in table.fields:
        name, held = quote(field.name), field.name.lower() in names
        selected += [f"typeof({name})", comparable(name)] if held else [f"'{ABSENT}'", "NULL"]
    source = f"{database}.{quote(table.name)}{'' if equal else ' NOT INDEXED'}"
    for key, *fields in connection.execute(f"SELECT {', '.join(selected)} FROM {source} WHERE {condition}", bindings):
        # A kind is the first letter of SQLite's name for the type.
        yield key, Record("".join(type[0] for type in fields[::2]), fields[1::2])

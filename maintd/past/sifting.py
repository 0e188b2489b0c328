"""The rows that match a query, in a database or in a chain of points.

Nothing is indexed or rebuilt. Each row gets one quick look as bytes, and only those that pass are decoded.
"""

from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import Any

from maintd import apps
from maintd.control import Control
from maintd.past.stored_rows import StoredTable, field_bytes, key_of, record_header, serial_types, stored_table
from maintd.points import Chain
from maintd.points.frames import Edit
from maintd.points.steps import Fold
from maintd.rows.contents import Contents, Hit
from maintd.rows.matching import LARGE_BYTES, Query
from maintd.sqlite import standins
from maintd.sqlite.connection import Connection, open_memory, quote, value
from maintd.sqlite.schema import OURS, Schema, Shape

_FIRST_LOOK = f"{OURS}may_match"
_COLUMNS_AT_ONCE = 900
"""SQLite gives a function 1,000 arguments at most, and a query 2,000 results. A table may have 2,000 columns."""


def in_database(connection: Connection, query: Query) -> Iterator[Hit]:
    schema = Schema.read(connection)
    contents = apps.detect(schema).contents
    connection.create_scalar_function(_FIRST_LOOK, query.may_match, 1)  # type: ignore[arg-type]
    for table in contents.searched_tables(connection, schema):
        shape = Shape.of(connection, table)
        columns = contents.searched_columns(table, shape)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            some = list(dict.fromkeys([*key_of(shape), *columns[start : start + _COLUMNS_AT_ONCE]]))
            for row in _candidates(connection, table, some, query):
                yield from contents.hits(table, shape, row, query)


def _candidates(connection: Connection, table: str, columns: list[str], query: Query) -> Iterator[dict[str, Any]]:
    """Text is read as bytes, because an application can store some that is not valid."""
    encoding = value(connection, "PRAGMA encoding")
    names = [quote(column) for column in columns]
    condition = "1"
    if encoding == "UTF-8":
        longest = f"max(0, {', '.join(f'ifnull(octet_length({name}), 0)' for name in names)})"
        joined = f"CAST(concat_ws(' ', {', '.join(names)}) AS BLOB)"
        condition = f"CASE WHEN {longest} > {LARGE_BYTES} THEN 1 ELSE {_FIRST_LOOK}({joined}) END"
    pairs = ", ".join(f"typeof({n}) = 'text', iif(typeof({n}) = 'text', CAST({n} AS BLOB), {n})" for n in names)
    for stored in connection.execute(f"SELECT {pairs} FROM {quote(table)} WHERE {condition}"):
        row = {}
        for column, is_text, held in zip(columns, stored[::2], stored[1::2], strict=True):
            if isinstance(held, bytes) and len(held) > LARGE_BYTES:
                row[column] = query.condensed(held, encoding if is_text else "UTF-8")
            else:
                row[column] = held.decode(encoding, "replace") if is_text else held
        del stored, held  # a large value must be gone before the next is read
        yield row


class ChainSearch:
    """Every version of a row is stored once, in the point that first has it, so no point need be put together."""

    def __init__(self, query: Query, control: Control) -> None:
        self.titles: dict[str, str] = {}
        """The last that each session had."""
        self.began_at: datetime | None = None
        self._query = query
        self._control = control
        self._schema: Schema | None = None
        self._contents = Contents()
        self._searched: set[str] = set()
        self._hits: list[Hit] = []

    def hits(self, chain: Chain) -> Iterator[tuple[Hit, datetime]]:
        """Each with the time of a point that holds it. Damage is raised after all that lies before it."""
        fold = Fold(chain, self._control)
        for step in fold.steps(partial(self._sift, fold)):
            self.began_at = self.began_at or step.time
            for hit in self._hits:
                yield hit, step.time
            self._hits.clear()

    def _sift(self, fold: Fold, edit: Edit) -> None:
        if self._schema is not fold.schema:
            self._learn(fold.schema)
        definition = fold.schema.get(edit.tree)
        if definition is None or edit.tree not in self._searched:
            return
        table = stored_table(definition, fold.encoding)
        columns = self._contents.searched_columns(table.name, table.shape)
        has_titles = table.name == self._contents.titles_table
        naming: list[str] = [name for name in ("id", "title") if name in columns] if has_titles else []
        reads_all = table.encoding != "UTF-8"
        for entry in edit.entries:
            if len(entry) > LARGE_BYTES:
                entry = _condensed(entry, table, self._query)
            if reads_all or self._query.may_match(entry):
                row = dict(zip(columns, table.values(entry, columns), strict=True))
                self._hits += self._contents.hits(table.name, table.shape, row, self._query)
            if naming:
                id, *title = table.values(entry, naming)
                self.titles[str(id)] = str(title[0] or "") if title else ""
        edit.entries.clear()  # a large value must be gone before the next is read

    def _learn(self, schema: Schema) -> None:
        self._schema = schema
        self._contents = apps.detect(schema).contents
        with closing(open_memory()) as model:
            for table in schema.tables:
                standins.execute(model, table.sql, lenient=True)
            self._searched = set(self._contents.searched_tables(model, schema))


def _condensed(entry: bytes, table: StoredTable, query: Query) -> bytes:
    """The same entry with each large value cut down to what bears on the query, and no copy of it on the way."""
    serials, start = serial_types(entry, table.record_start)
    fields = []
    for at, serial in enumerate(serials):
        field = memoryview(entry)[start : start + field_bytes(serial)]
        start += len(field)
        if len(field) > LARGE_BYTES:
            text = query.condensed(field, table.encoding if serial % 2 else "UTF-8")
            field = memoryview(text.encode(table.encoding))
            serials[at] = 13 + 2 * len(field)
        fields.append(field)
    return b"".join([entry[: table.record_start], record_header(serials), *fields])

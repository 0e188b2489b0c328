"""Rows as the past shows them, and reading a point's entries as such rows, without a database around them."""

import base64
import re
from contextlib import closing
from functools import lru_cache
from typing import Any

from maintd.config.values import suggestion
from maintd.model import Definition
from maintd.points.frames import ROWID
from maintd.salvage.record_layout import Table
from maintd.sqlite import faults, standins
from maintd.sqlite.connection import Connection, literal, open_memory, quote, rows, value
from maintd.sqlite.pages import record
from maintd.sqlite.pages.record import TEXT, pack_varint, varint
from maintd.sqlite.schema import OURS, Shape

_NAMES_SHOWN = 40
_NUMBER_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)
"""By serial type. From 12 on come blobs and texts, at half a byte a step."""
Row = dict[str, Any]
"""As JSON values, by column."""


def key_of(shape: Shape) -> list[str]:
    """What a person knows a row by. A VACUUM may move rowids, so those count only without a primary key."""
    return shape.primary_key or shape.key


def shown_columns(shape: Shape) -> list[str]:
    return shape.columns if shape.primary_key else shape.everything


def what_there_is(wrong: str, kind: str, names: list[str]) -> str:
    """The next step after a name that does not exist."""
    names = list(dict.fromkeys(names))
    if not names:
        return f"There are no {kind}."
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{suggestion(wrong, names)} The {kind} are {', '.join(names[:_NAMES_SHOWN])}{more}.".strip()


def json_value(stored: Any) -> Any:
    return {"base64": base64.b64encode(stored).decode()} if isinstance(stored, bytes) else stored


def ignores_case(connection: Connection, table: str, column: str) -> bool:
    return connection.column_metadata("main", table, column)[1].upper() == "NOCASE"


class StoredTable:
    def __init__(self, definition: Definition, encoding: str) -> None:
        self.name = definition.name
        self.encoding = encoding
        with closing(open_memory()) as memory:
            standins.execute(memory, definition.sql, lenient=True)
            table = Table.of(memory, self.name, encoding)
            info = rows(memory, f"PRAGMA table_xinfo({quote(self.name)})")
            self._defaults = {name: _default(memory, declared, default) for _, name, declared, _, default, *_ in info}
            self.caseless = {name for name in table.shape.columns if ignores_case(memory, self.name, name)}
        self.shape = table.shape
        self.key = key_of(self.shape)
        self.is_keyed_by_rowid = table.has_rowids and self.key in ([self.shape.rowid], [])
        self.record_start = ROWID.size if table.has_rowids else 0
        self._fields = [field.name for field in table.fields]
        self._reals = {name for _, name, declared, *_ in info if _has_real_affinity(declared)}
        self._shown = shown_columns(self.shape)

    def values(self, entry: bytes, columns: list[str]) -> list[Any]:
        """As SQLite gives them, but for text that is not valid."""
        start = self.record_start
        stored = record.decode(entry[start:], len(entry) - start)
        assert stored
        found: list[Any] = []
        for name in columns:
            if name == self.shape.rowid:
                found.append(ROWID.unpack_from(entry)[0])
                continue
            at = self._fields.index(name)
            if at >= len(stored.values):  # the column was added after the row was written
                found.append(self._defaults[name])
                continue
            held = stored.values[at]
            if stored.kinds[at] == TEXT and isinstance(held, bytes):
                found.append(held.decode(self.encoding, "replace"))
            else:
                found.append(float(held) if name in self._reals and isinstance(held, int) else held)
        return found

    @property
    def width(self) -> int:
        """The fields of a record that is written now. One from before a column was added has fewer."""
        return len(self._fields)

    def width_of(self, entry: bytes) -> int:
        return len(serial_types(entry, self.record_start)[0])

    def narrowed(self, entry: bytes, width: int) -> bytes | None:
        """As it was stored when the table had so many fields. None unless the later ones hold their defaults."""
        later = self._fields[width:]
        if ascii(self.values(entry, later)) != ascii([self._defaults[name] for name in later]):
            return None
        serials, start = serial_types(entry, self.record_start)
        fields = entry[start : start + sum(map(field_bytes, serials[:width]))]
        return entry[: self.record_start] + record_header(serials[:width]) + fields

    def row(self, entry: bytes) -> Row:
        return dict(zip(self._shown, map(json_value, self.values(entry, self._shown)), strict=True))


stored_table = lru_cache(maxsize=1024)(StoredTable)


def serial_types(entry: bytes, start: int) -> tuple[list[int], int]:
    """Those of the record that begins at `start`, and where its fields begin."""
    header_bytes, at = varint(entry, start)
    serials = []
    while at < start + header_bytes:
        serial, at = varint(entry, at)
        serials.append(serial)
    return serials, at


def field_bytes(serial: int) -> int:
    return _NUMBER_BYTES[serial] if serial < 12 else (serial - 12) // 2


def record_header(serials: list[int]) -> bytes:
    """Its size counts its own bytes."""
    types = b"".join(map(pack_varint, serials))
    size = next(len(types) + own for own in (1, 2, 3) if len(pack_varint(len(types) + own)) == own)
    return pack_varint(size) + types


def _has_real_affinity(declared: str) -> bool:
    """Such a column stores a whole number as an integer."""
    return bool(re.search("REAL|FLOA|DOUB", declared.upper())) and not re.search(
        "INT|CHAR|CLOB|TEXT|BLOB", declared.upper()
    )


def _default(memory: Connection, declared: str, default: str | None) -> Any:
    """With the column's affinity. One that calls a function belongs to no added column, so it is never needed."""
    if default is None:
        return None
    affinity = literal(declared) if declared.upper() not in ("", "ANY") else ""
    table = f"temp.{OURS}default"
    memory.execute(f"DROP TABLE IF EXISTS {table}")
    for clause in (default, f"({default})"):  # SQLite lists an expression without its brackets
        with faults.Catching(faults.Fault.STATEMENT, faults.Fault.UNSUPPORTED):
            memory.execute(f"CREATE TABLE {table} (c {affinity} DEFAULT {clause}); INSERT INTO {table} DEFAULT VALUES")
            return value(memory, f"SELECT c FROM {table}")
    return None

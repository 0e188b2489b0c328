"""The record format: one row, or one index entry."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

Value = int | float | bytes | None
"""Text stays in bytes, in the database's encoding, because it need not be valid."""
SortKey = tuple[tuple[int, Value], ...]

NULL, INTEGER, REAL, TEXT, BLOB = "nirtb"
MAX_HEADER_BYTES = 98_307
"""SQLite's own limit: three bytes for each of 32,768 columns, and three for the size."""
_INTEGER_BYTES = (0, 1, 2, 3, 4, 6, 8)
_RANK = {NULL: 0, INTEGER: 1, REAL: 1, TEXT: 2, BLOB: 3}
_read_real = struct.Struct(">d").unpack_from


class Record(NamedTuple):
    kinds: str
    """A letter for each field."""
    values: list[Value]
    """Fewer than `kinds` when the payload is cut: only the fields that are there in full."""
    rest: bytes = b""
    """What is left of the text or blob in which the payload ends."""

    @property
    def whole(self) -> bool:
        return len(self.values) == len(self.kinds)

    def unsure(self) -> "Record":
        """Without its last text or blob and what follows, for a record whose end may be overwritten."""
        known = self.kinds[: len(self.values)]
        last = max(known.rfind(TEXT), known.rfind(BLOB), 0)
        rest = self.values[last] if self.values else None
        return Record(self.kinds, self.values[:last], rest if isinstance(rest, bytes) else b"")

    def sort_key(self, fields: Sequence[int]) -> SortKey:
        """Orders as SQLite orders these fields, ascending under the BINARY collation."""
        # A NaN is read as NULL, and is the one value that differs from itself.
        pairs = ((self.kinds[at], self.values[at]) for at in fields)
        return tuple((_RANK[kind], value) if value is not None and value == value else (0, 0) for kind, value in pairs)


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number and the offset after it. Raises IndexError at the end of the data."""
    number = 0
    for offset in range(at, at + 8):
        byte = data[offset]
        number = number << 7 | byte & 0x7F
        if byte < 0x80:
            return number, offset + 1
    number = number << 8 | data[at + 8]
    return number - (number >> 63 << 64), at + 9


def decode(payload: bytes, size: int) -> Record | None:
    """Read as much of a record of `size` bytes as `payload` holds. None unless its fields add up to that size."""
    if not payload:
        return None
    at, first = payload[0], 1
    if at >= 0x80:
        try:
            at, first = varint(payload, 0)
        except IndexError:
            return None
    held = len(payload)
    if not first < at <= min(held, MAX_HEADER_BYTES):
        return None
    kinds, rest = "", b""
    values: list[Value] = []
    add = values.append
    high = 0
    for serial in payload[first:at]:
        if high or serial >= 0x80:
            if high >> 35:
                return None
            if serial >= 0x80:
                high = (high | serial & 0x7F) << 7
                continue
            serial, high = high | serial, 0
        if not serial:
            kinds += NULL
            if at <= held:
                add(None)
            continue
        value: Value
        if serial >= 12:
            end = at + (serial - 12 >> 1)
            kinds += TEXT if serial & 1 else BLOB
            value = payload[at:end]
        elif serial < 7:
            end = at + _INTEGER_BYTES[serial]
            kinds += INTEGER
            value = int.from_bytes(payload[at:end], signed=True)
        elif serial == 7:
            end = at + 8
            kinds += REAL
            value = _read_real(payload, at)[0] if end <= held else None
        elif serial < 10:
            end = at
            kinds += INTEGER
            value = serial - 8
        else:
            return None
        at = end
        if at <= held:
            add(value)
        elif value and isinstance(value, bytes):
            rest = value
    return Record(kinds, values, rest) if at == size and not high else None

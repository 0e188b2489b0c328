"""The record format: one row, or one index entry."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

Value = int | float | bytes | None
"""Text stays in bytes, in the database's encoding, because it need not be valid."""
SortKey = tuple[tuple[int, Value], ...]

NULL, INTEGER, REAL, TEXT, BLOB = "nirtb"
MAX_HEADER_BYTES = 98_307
"""SQLite's own limit: three bytes for each of 32,768 columns, and three for the size."""
REMEMBERED_BYTES = 64
"""Most records of a tree share a few headers, so what a short one means is worked out once."""
_NUMBERS = {
    **{serial: (INTEGER, format) for serial, format in enumerate(("b", "h", "3s", "i", "6s", "q"), 1)},
    7: (REAL, "d"),
    8: (INTEGER, ""),
    9: (INTEGER, ""),
}
AFTER_ALL = (4, 0)
"""Sorts after any field in a `SortKey`."""
_RANK = {NULL: 0, INTEGER: 1, REAL: 1, TEXT: 2, BLOB: 3}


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


def pack_varint(number: int) -> bytes:
    if 0 <= number < 0x80:
        return bytes([number])
    if 0 <= number < 0x4000:
        return bytes([number >> 7 | 0x80, number & 0x7F])
    if 0 <= number < 0x200000:
        return bytes([number >> 14 | 0x80, number >> 7 & 0x7F | 0x80, number & 0x7F])
    number %= 2**64
    if number >> 56:
        return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(57, 7, -7)), number & 0xFF])
    top = (number.bit_length() - 1) // 7 * 7
    return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(top, 0, -7)), number & 0x7F])


def decode(payload: bytes, size: int) -> Record | None:
    """Read as much of a record of `size` bytes as `payload` holds. None unless its fields add up to that size."""
    try:
        start, first = (payload[0], 1) if payload[0] < 0x80 else varint(payload, 0)
    except IndexError:
        return None
    if not first < start <= len(payload) or start > MAX_HEADER_BYTES:
        return None
    body = _remembered(payload[first:start]) if start <= REMEMBERED_BYTES else _body(payload[first:start])
    if body is None or start + body.reader.size != size:
        return None
    if len(payload) < size:
        return _cut(body, payload, start)
    return Record(body.kinds, _values(body, body.reader.unpack_from(payload, start)))


def abridge(read: Callable[[int, int], bytes], size: int, limit: int) -> tuple[Record, set[int]] | None:
    """A record with its texts and blobs of more than `limit` bytes empty, and the places of those.

    `read` takes an amount and an offset in the payload.
    """
    start, first = varint(read(9, 0), 0)
    body = _body(read(start - first, first)) if first < start <= MAX_HEADER_BYTES else None
    if body is None or start + body.reader.size != size:
        return None
    stored: list[Value] = []
    emptied = set()
    for place, format in zip(body.places, body.formats, strict=True):
        width = struct.calcsize(f">{format}")
        if width > limit:
            emptied.add(place)
        stored.append(b"" if width > limit else struct.unpack(f">{format}", read(width, start))[0])
        start += width
    return Record(body.kinds, _values(body, tuple(stored))), emptied


class _Body(NamedTuple):
    """How to read the fields that a header describes."""

    kinds: str
    formats: list[str]
    """Of the fields that take up bytes."""
    reader: struct.Struct
    constants: list[Value]
    """A value for every field, right for those that take up none."""
    places: list[int]
    """Of those that do."""
    odd: list[int]
    """Of integers of three and six bytes, which `struct` cannot read."""


def _body(header: bytes) -> _Body | None:
    kinds, high = "", 0
    formats: list[str] = []
    constants: list[Value] = []
    places: list[int] = []
    odd: list[int] = []
    for serial in header:
        if serial >= 0x80:
            if (high := (high | serial & 0x7F) << 7) >> 33:
                return None
            continue
        if high:
            serial, high = high | serial, 0
        if not serial:
            kinds += NULL
            constants.append(None)
            continue
        if serial >= 12:
            kind, format = TEXT if serial & 1 else BLOB, f"{serial - 12 >> 1}s"
        elif serial < 10:
            kind, format = _NUMBERS[serial]
            if serial in (3, 5):
                odd.append(len(kinds))
        else:
            return None
        if format:
            places.append(len(kinds))
            formats.append(format)
        kinds += kind
        constants.append(serial - 8)
    return None if high else _Body(kinds, formats, struct.Struct(">" + "".join(formats)), constants, places, odd)


_remembered = lru_cache(maxsize=16_384)(_body)


def _values(body: _Body, stored: tuple[Value, ...]) -> list[Value]:
    values: list[Any] = body.constants.copy()
    for at, value in zip(body.places, stored, strict=False):
        values[at] = value
    if len(stored) < len(body.places):
        del values[body.places[len(stored)] :]
    for at in body.odd:
        if at < len(values):
            values[at] = int.from_bytes(values[at], signed=True)
    return values


def _cut(body: _Body, payload: bytes, start: int) -> Record:
    count, end = 0, start
    while (following := end + struct.calcsize(f">{body.formats[count]}")) <= len(payload):
        count, end = count + 1, following
    stored = struct.Struct(">" + "".join(body.formats[:count])).unpack_from(payload, start)
    rest = payload[end:] if body.kinds[body.places[count]] in (TEXT, BLOB) else b""
    return Record(body.kinds, _values(body, stored), rest)

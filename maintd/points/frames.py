"""The bytes of one file of a chain: a heading, then frames, each checksummed together with all before it."""

import struct
import sys
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from maintd.errors import BadCopyError, UsageError
from maintd.points.facts import Flat

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 1
_SIGNATURE = b"maintdpt"
_HEADING = struct.Struct("<8sIQ")
"""The signature, the format, and the checksum of the chain's frame before this file."""
_FRAME = struct.Struct("<IqQ")
"""The body's length, the time of the point that it closes or 0, and its checksum."""
_CRC_BYTES = 4
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
ROWID = struct.Struct(">q")
"""Comes before the record in an entry of a tree that has rowids."""


class Edit(Struct, array_like=True, gc=False):
    """Changes to one tree, which is a list of entries in key order."""

    tree: str
    splices: list[tuple[int, int, int]]
    """At this position, once the earlier splices are made, drop so many entries and put so many."""
    entries: list[bytes]


class Body(Struct, array_like=True, gc=False):
    edits: list[Edit]
    facts: Flat
    """Those that differ from the point before."""


class Frame(NamedTuple):
    time_us: int
    """0 unless it closes a point."""
    checksum: int
    packed: bytes
    end: int
    """The offset after it."""

    @property
    def time(self) -> datetime:
        return _EPOCH + self.time_us * _MICROSECOND

    def body(self) -> Body:
        return _decode(zstd.ZstdDecompressor().decompress(self.packed))  # one whole frame, by its checksum


_decode = msgspec.msgpack.Decoder(Body).decode


def heading(previous: int) -> bytes:
    return _with_crc(_HEADING.pack(_SIGNATURE, FORMAT, previous))


def pack(body: Body, time: datetime | None, previous: int) -> tuple[bytes, int]:
    """A frame, and its checksum. With a time it closes a point."""
    packed = zstd.compress(msgspec.msgpack.encode(body))
    checksum = xxh3_64_intdigest(packed, previous)
    time_us = ((time - _EPOCH) // _MICROSECOND or 1) if time else 0
    return _with_crc(_FRAME.pack(len(packed), time_us, checksum)) + packed, checksum


def read(file: BinaryIO, previous: int | None, *, sealed: bool) -> Iterator[Frame]:
    """Check and yield each frame. Only a file that is not sealed may end within a point, as a kill leaves it."""
    closed = False
    try:
        signature, format, checksum = _HEADING.unpack(_checked(file, _HEADING.size))
        if format > FORMAT:
            raise UsageError(f"{file.name} was written by a newer maintd.", "Upgrade maintd.")
        if signature != _SIGNATURE or previous not in (None, checksum):
            raise BadCopyError(f"{file.name} does not follow from the file before it.")
        end = _HEADING.size + _CRC_BYTES
        while True:
            length, time_us, stated = _FRAME.unpack(_checked(file, _FRAME.size))
            packed = _exactly(file, length)
            checksum = xxh3_64_intdigest(packed, checksum)
            if checksum != stated:
                raise BadCopyError(f"{file.name} is damaged after byte {end:,}.")
            end += _FRAME.size + _CRC_BYTES + length
            closed = time_us != 0
            yield Frame(time_us, checksum, packed, end)
    except EOFError:
        if sealed and not (closed and file.tell() == end):
            raise BadCopyError(f"{file.name} is cut short.") from None


def _with_crc(data: bytes) -> bytes:
    """Without it a damaged length would pass for the end of the file."""
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "little")


def _checked(file: BinaryIO, size: int) -> bytes:
    data = _exactly(file, size + _CRC_BYTES)
    if data == _with_crc(data[:size]):
        return data[:size]
    offset = file.tell() - len(data)
    if not any(data) and not any(file.read()):
        raise EOFError  # a power cut can leave a file longer, with zeros for what was appended
    raise BadCopyError(f"{file.name} is damaged after byte {offset:,}.")


def _exactly(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError
    return data

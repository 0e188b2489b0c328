"""Where the WAL stands, by the `-shm` file's header and the frames' own. https://sqlite.org/walformat.html"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from maintd.sqlite import locks, raw
from maintd.sqlite.pages.logs import FRAME_HEADER_BYTES, WAL_HEADER_BYTES

_HEADER = struct.Struct("=I4xIBxHI4xII8s8x")
_VERSION = 3_007_000
_BACKFILLED_AT = 2 * _HEADER.size
_SEAL = struct.Struct(">8x8sII")
_READ_BYTES = 120_000


class Position(NamedTuple):
    salts: bytes
    """They change each time the WAL starts over."""
    frames: int
    """How many are committed."""
    checksum: tuple[int, int]
    """Of the last of those."""
    commits: int
    page_size: int

    def offset(self, frame: int) -> int:
        """Of a frame's header. They count from 1."""
        return WAL_HEADER_BYTES + (frame - 1) * (FRAME_HEADER_BYTES + self.page_size)


FrameHeader = tuple[int, int, bytes]
"""The page, the database's size if the frame ends a commit and else 0, and the salts."""


def position(database: Path) -> Position | None:
    """None if there is no `-shm` file, or its header is being written."""
    data = _read_shm(database, 2 * _HEADER.size, 0)
    if len(data) < 2 * _HEADER.size or data[: _HEADER.size] != data[_HEADER.size :]:
        return None
    version, commits, ready, page_size, frames, first, second, salts = _HEADER.unpack_from(data)
    if version != _VERSION or not ready:
        return None
    return Position(salts, frames, (first, second), commits, 65_536 if page_size == 1 else page_size)


def backfilled(database: Path) -> int:
    """How many frames a checkpoint has moved into the database."""
    return int(struct.unpack("=I", _read_shm(database, 4, _BACKFILLED_AT).ljust(4, b"\0"))[0])


def frame_headers(wal: int, at: Position, first: int, last: int) -> Iterator[FrameHeader]:
    """Of those frames that the file holds whole. One read of many costs far less than a read for each header."""
    frame = struct.Struct(f">II8s8x{at.page_size}x")
    step = max(_READ_BYTES // frame.size, 1)
    for start in range(first, last + 1, step):
        wanted = min(step, last + 1 - start) * frame.size
        data = memoryview(os.pread(wal, wanted, at.offset(start)))
        yield from frame.iter_unpack(data[: len(data) - len(data) % frame.size])
        if len(data) < wanted:
            return


def seal_of(wal: int, at: Position, frame: int) -> tuple[bytes, tuple[int, int]] | None:
    """A frame's salts and checksum."""
    data = os.pread(wal, FRAME_HEADER_BYTES, at.offset(frame))
    if len(data) < FRAME_HEADER_BYTES:
        return None
    salts, first, second = _SEAL.unpack(data)
    return salts, (first, second)


@contextmanager
def opened_wal(database: Path) -> Iterator[int]:
    """The `-wal` file carries no locks, so closing it drops none."""
    descriptor = os.open(raw.sidecar(database, "-wal"), os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read_shm(database: Path, amount: int, offset: int) -> bytes:
    try:
        with locks.descriptor_on(raw.sidecar(database, "-shm")) as shm:
            return os.pread(shm, amount, offset)
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # SQLite will say what is wrong
        return b""

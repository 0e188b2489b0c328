"""Reading a database in rollback-journal mode without a lock.

There a reader's lock fails the commit of an application that has no busy timeout, which is SQLite's default. So we
read the file as it lies, and keep the result only if nobody wrote meanwhile. Where somebody always does, a small file
is first copied into memory, which needs a far shorter gap between two commits.
"""

import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from maintd.base import files, mounts
from maintd.control import Control
from maintd.sqlite import locks, raw, standins
from maintd.sqlite.connection import Connection, open_frozen, open_memory, value

PATIENCE_S = 2.0
MOST_IN_MEMORY = 64_000_000
_LOOK_S = 0.0005
_SLOWEST_LOOK_S = 0.02

_Stamp = tuple[int, int, int, bytes]


class OvertakenError(Exception):
    """The file was written while it was read, so what was read means nothing."""


def applies(path: Path) -> bool:
    """Only Linux says who has a lock, and on a share only taking one brings the cache up to date."""
    if sys.platform != "linux":
        return False
    header = raw.Header.of(path)
    if not header.valid or header.wal or files.size_of(raw.sidecar(path, "-wal")):
        return False
    return not (mounts.is_shared(path) or _has_hot_journal(path))


def _has_hot_journal(path: Path) -> bool:
    """A live writer has its lock for as long as its journal has one header."""
    header = raw.journal_header(path)
    return bool(header) and not locks.held_by_another(path, locks.RESERVED_BYTE) and raw.journal_header(path) == header


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, raw.Header.of(path).data


def _is_being_written(path: Path) -> bool:
    """SQLite changes the file only under its exclusive lock. A writer that died there has left a journal."""
    lock = locks.held_by_another(path, locks.SHARED_BYTE)
    return bool(lock and lock.exclusive) or _has_hot_journal(path)


class Still:
    """One committed state of the file, read where it lies, for as long as nobody writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = _stamp(path)
        self._reader: Connection | None = None

    def holds(self) -> bool:
        # In this order: a write that has not changed the stamp yet still has its lock.
        return not _is_being_written(self._path) and _stamp(self._path) == self._stamp

    def require(self) -> None:
        if not self.holds():
            raise OvertakenError

    @property
    def reader(self) -> Connection:
        self._reader = self._reader or self._open()
        return self._reader

    def _open(self) -> Connection:
        return open_frozen(self._path)

    @contextmanager
    def bytes_at(self) -> Iterator[Callable[[int, int], bytes]]:
        """A function of an amount and an offset."""
        with raw.opened(self._path) as file:
            yield file.xRead

    def close(self) -> None:
        if self._reader:
            self._reader.close(force=True)


class _InMemory(Still):
    def __init__(self, path: Path, buffer: bytearray) -> None:
        with locks.descriptor_on(path) as descriptor:
            super().__init__(path)
            was_read = not _is_being_written(path) and os.preadv(descriptor, [buffer], 0) == self._stamp[1]
            self._is_whole = was_read and super().holds()
        self._data = memoryview(buffer)[: self._stamp[1]]

    def holds(self) -> bool:
        return self._is_whole

    def _open(self) -> Connection:
        reader = open_memory()
        reader.deserialize("main", self._data)
        standins.lend_collations(reader)
        value(reader, "PRAGMA schema_version")  # until its first read, it takes the page size for the default
        return reader

    @contextmanager
    def bytes_at(self) -> Iterator[Callable[[int, int], bytes]]:
        yield lambda amount, offset: bytes(self._data[offset : offset + amount])


def stills(path: Path, control: Control, give_up: Callable[[], bool]) -> Generator[Still, None, None]:
    """States to try one after another, until patience ends. Each is closed before the next."""
    deadline, pause_s, tried = time.monotonic() + PATIENCE_S, _LOOK_S, False
    buffer = bytearray()
    while time.monotonic() < deadline and not give_up():
        size = files.size_of(path)
        if tried and size <= MOST_IN_MEMORY:
            if len(buffer) < size:
                buffer = bytearray(size + size // 16)
            still: Still = _InMemory(path, buffer)
        else:
            still = Still(path)
        with closing(still):
            if still.holds():
                tried = True
                yield still
        control.sleep(pause_s)
        pause_s = min(pause_s * 1.1, _SLOWEST_LOOK_S)

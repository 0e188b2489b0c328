"""SQLite's locks as the kernel has them, for what SQLite has no call for. https://sqlite.org/walformat.html

The kernel answers for every process, also those of other users and containers, which /proc does not show.
"""

import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

RESERVED_BYTE = 0x4000_0001
"""Of the database. In rollback-journal mode a writer keeps it locked until its transaction ends."""
SHARED_BYTE = 0x4000_0002
"""Of the database. A connection in WAL mode keeps it locked for its whole life."""
_CHECKPOINT_BYTE = 121
READ_MARKS = range(123, 128)
"""The bytes of `-shm` that a reader locks for as long as it holds a snapshot."""
OPEN_BYTE = 128
"""Of `-shm`. Every connection that uses this very file keeps it locked."""
_FLOCK = struct.Struct("hhqqi4x")


class Lock(NamedTuple):
    pid: int
    """Not positive where the process cannot be named."""
    exclusive: bool


def _borrow(file: Path) -> int | None:
    """A descriptor that this process has on the file already."""
    wanted = file.stat()
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # one of them was the listing's own
            if os.path.samestat(os.fstat(descriptor), wanted):
                return descriptor
    return None


@contextmanager
def descriptor_on(file: Path) -> Iterator[int]:
    """Closing a descriptor drops this process's locks, so SQLite's is borrowed. While it has none there are none."""
    if (borrowed := _borrow(file)) is not None:
        yield borrowed
        return
    with file.open("rb", buffering=0) as own:
        yield own.fileno()


def held_by_another(file: Path, byte: int) -> Lock | None:
    """One of the locks that other processes have on that byte. Only Linux is asked."""
    if sys.platform != "linux":
        return None
    with suppress(OSError), descriptor_on(file) as descriptor:
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
        kind, *_, pid = _FLOCK.unpack(answer)
        if kind != fcntl.F_UNLCK:
            return Lock(pid, kind == fcntl.F_WRLCK)
    return None


@contextmanager
def without_backfill(shm: Path) -> Iterator[None]:
    """Keep checkpoints from writing to the database, as a reader does. Nothing is held if one is writing now."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            with suppress(OSError):
                descriptor = stack.enter_context(descriptor_on(shm))

                def set_lock(kind: int) -> None:
                    # It belongs to the descriptor, so it leaves the same lock of our own readers as it is.
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, READ_MARKS[0], 1, 0))

                set_lock(fcntl.F_RDLCK)
                stack.callback(set_lock, fcntl.F_UNLCK)
        yield


class CheckpointLock:
    """Held across each of our commits, any of which may start the WAL afresh.

    An SQLite before 3.51.3 that is in a checkpoint just then takes the new frames for copied, and corrupts the
    file: https://sqlite.org/wal.html#walresetbug. While we hold this, nobody is in one.
    """

    def __init__(self, shm: Path) -> None:
        self._shm = shm
        self._descriptor: int | None = None

    def take(self) -> bool:
        """Never waits. The connection has read, and stays open until `release`. Without a WAL there is no need."""
        with suppress(FileNotFoundError):
            self._descriptor = _borrow(self._shm)
        if self._descriptor is not None:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _CHECKPOINT_BYTE)
            except (BlockingIOError, PermissionError):
                self._descriptor = None
                return False
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _CHECKPOINT_BYTE)
            self._descriptor = None

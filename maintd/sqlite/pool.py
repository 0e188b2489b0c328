"""Read-only connections, leased one at a time and capped, so descriptors do not follow threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from maintd.errors import MaintdError
from maintd.sqlite.connection import Connection, roll_back
from maintd.sqlite.faults import SqliteError

MAX_READERS = 8


class ReaderPool:
    def __init__(
        self,
        open_reader: Callable[[], Connection],
        fallback: Callable[[], AbstractContextManager[Connection]],
    ) -> None:
        """`open_reader` cleans up after itself if it fails. `fallback` lends the locked writer at the cap."""
        self._open_reader = open_reader
        self._fallback = fallback
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._count = 0
        self._sealed = False

    @contextmanager
    def lease(self) -> Iterator[Connection]:
        reader = self._take()
        if reader is None:
            with self._fallback() as writer:
                yield writer
            return
        broken = False
        try:
            yield reader
        except SqliteError:
            broken = True
            raise
        finally:
            self._give_back(reader, broken)

    def close(self) -> None:
        """Seal the pool. Idle readers close now, leased ones when they return."""
        with self._lock:
            self._sealed = True
            idle, self._idle = self._idle, []
        for reader in idle:
            self._discard(reader)

    def _take(self) -> Connection | None:
        with self._lock:
            if self._sealed:
                raise MaintdError("The database has been closed.")
            if self._idle:
                return self._idle.pop()
            if self._count >= MAX_READERS:
                return None
            self._count += 1
        try:
            return self._open_reader()
        except BaseException:
            self._discard(None)
            raise

    def _give_back(self, reader: Connection, broken: bool) -> None:
        try:
            roll_back(reader)
            # A statement left half-read would pin its snapshot for the next borrower.
            broken = broken or reader.txn_state() != 0
        except SqliteError:
            broken = True
        with self._lock:
            if not (broken or self._sealed):
                self._idle.append(reader)
                return
        self._discard(reader)

    def _discard(self, reader: Connection | None) -> None:
        if reader is not None:
            reader.close(force=True)
        with self._lock:
            self._count -= 1

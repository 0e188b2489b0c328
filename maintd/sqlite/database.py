"""A managed database for the length of one run: pooled readers, and one writer behind the pacer."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import apsw

from maintd import files, units
from maintd.control import Control
from maintd.errors import BusyError, DeferredError
from maintd.sqlite import admission, holders, raw
from maintd.sqlite.connection import Connection, open_reader, open_writer, rows, transaction, value
from maintd.sqlite.pacer import Pacer
from maintd.sqlite.pool import ReaderPool
from maintd.sqlite.schema import Schema

PATIENCE_S = 30.0
"""How long we wait for the application to finish a write of its own."""
LOCK_TRY_MS = 100
"""In rollback-journal mode a waiting writer shuts out new readers, so we wait in short tries."""
HOLDER_LOOK_S = 0.25
PROGRESS_OPS = 2_000
CHECKPOINT_TRIES = 4


class Database:
    """Opens nothing until it is used."""

    def __init__(self, path: Path, control: Control, max_stall_s: float, *, private: bool = False) -> None:
        """A private database is a copy that no application uses, so there is nobody to pause for."""
        self.private = private
        self.path = path
        self.control = control
        self.max_stall_s = max_stall_s
        self.pacer = Pacer(control, gentle=not private)
        self._pool = ReaderPool(self._open_reader, self.writer)
        self._writer: Connection | None = None
        self._writer_lock = threading.RLock()

    def close(self) -> None:
        self._pool.close()
        with self._writer_lock:
            if self._writer is not None:
                self._writer.close(force=True)
                self._writer = None

    @property
    def wal(self) -> bool:
        return raw.Header.of(self.path).wal or files.size_of(raw.sidecar(self.path, "-wal")) > 0

    @cached_property
    def replicated(self) -> bool:
        """Litestream must see every frame before it is checkpointed, so it does all the checkpointing."""
        with suppress(apsw.CorruptError), self.read() as reader:
            if value(reader, "SELECT 1 FROM sqlite_master WHERE name = '_litestream_seq'"):
                return True
        return self.path.with_name(f".{self.path.name}-litestream").exists()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One snapshot. Keep it short, or wrap it in `long_read`: in rollback-journal mode it blocks commits."""
        with self._pool.lease() as reader, transaction(reader, None if reader.in_transaction else "BEGIN"):
            yield reader

    @contextmanager
    def writer(self) -> Iterator[Connection]:
        """The one writable connection, outside any transaction. Rows change only through `slice`."""
        with self._writer_lock:
            if self._writer is None:
                self._writer = open_writer(self.path)
                self._writer.set_busy_timeout(LOCK_TRY_MS)
                self._writer.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)
                self._writer.set_commit_hook(self._before_commit)
            yield self._writer

    def _before_commit(self) -> bool:
        """False lets the commit go ahead."""
        if not self.private:
            admission.check(self.path)
        return False

    def vacuum(self) -> None:
        """SQLite calls no commit hook for this."""
        self._before_commit()
        with self.writer() as writer:
            writer.execute("VACUUM")

    @contextmanager
    def slice(self, patience_s: float = PATIENCE_S) -> Iterator[Connection]:
        """One paced write transaction. Work in small steps while `pacer.has_time`."""
        checkpoint = self.wal and not self.replicated
        with self.writer() as writer:
            self.pacer.rest()
            files.need_space(self.path.parent, 0, "writing to the database")
            self.lock(writer, patience_s)
            try:
                with transaction(writer, begin=None):
                    yield writer
            finally:
                self.pacer.unlocked()
            if checkpoint:
                _empty_wal(writer)

    def drain(self, steps: Callable[[Connection], Iterator[object]], expecting: Schema | None = None) -> None:
        """Run a generator of small writes, as many to a slice as the clock allows. Each yield may be a commit.

        With `expecting`, the work is put off as soon as the application's schema is no longer that one.
        """
        with self.writer() as writer:
            pending = steps(writer)
            checked_version = None
            while True:
                with self.slice():
                    version = value(writer, "PRAGMA main.schema_version")
                    if expecting and version != checked_version:
                        expecting.require(writer)
                        checked_version = version
                    for _ in pending:
                        if not self.pacer.has_time:
                            break  # commit; the next slice goes on from here
                    else:
                        return

    def lock(self, writer: Connection, patience_s: float = PATIENCE_S) -> None:
        """Begin a transaction that holds every lock its commit will need."""
        # In WAL mode a commit that a power cut takes back is harmless, and the checkpoint syncs outside the lock.
        synchronous = "OFF" if self.private else "NORMAL" if self.wal else "FULL"
        # Wiping freed pages would send each of them through the journal. The vacuum job cuts them off instead.
        settings = f"PRAGMA main.synchronous={synchronous}; PRAGMA main.cache_size=-32000; PRAGMA secure_delete=OFF"
        deadline = time.monotonic() + patience_s
        while True:
            try:
                rows(writer, settings)  # a script stops at its first unread row, and one of these yields a row
                writer.execute("BEGIN EXCLUSIVE")
            except apsw.BusyError:
                if time.monotonic() > deadline:
                    raise BusyError(
                        f"{self.path} is busy: {holders.names(holders.find(self.path))} kept it locked "
                        f"for {units.span(patience_s)}.",
                        "Try again later.",
                    ) from None
                self.control.sleep(0.03)
            else:
                self.pacer.locked()
                return

    def held(self) -> bool:
        """Close our connections first: then, in WAL mode, the lock also gives away holders that we cannot see."""
        if holders.find(self.path):
            return True
        try:
            with raw.alone_with(self.path):
                return False
        except BusyError:
            return True

    @contextmanager
    def stalling(self, connection: Connection, work: str, limit_s: float | None) -> Iterator["Stall"]:
        """Interrupt `connection` on a stop request, or once it has kept a holder waiting for `limit_s`."""
        stall = Stall(self, work, limit_s)
        connection.set_progress_handler(stall.over, PROGRESS_OPS)
        try:
            yield stall
        except apsw.InterruptError:
            stall.check()
            raise
        finally:
            connection.set_progress_handler(None)

    @contextmanager
    def long_read(self, connection: Connection, work: str) -> Iterator["Stall"]:
        """Guard a long read. It is free in WAL mode; otherwise it blocks commits, so it counts as a slice."""
        if self.wal or self.private:
            with self.stalling(connection, work, None) as stall:
                yield stall
            return
        self.pacer.rest()
        self.pacer.locked()
        try:
            with self.stalling(connection, f"In rollback-journal mode, {work}", self.max_stall_s) as stall:
                yield stall
        finally:
            self.pacer.unlocked()

    def _open_reader(self) -> Connection:
        reader = open_reader(self.path)
        try:
            try:
                value(reader, "PRAGMA schema_version")
            except apsw.ReadOnlyError:
                # A crash left a hot journal. Only a writer can roll it back, as the next one to come would.
                with self.writer() as writer:
                    value(writer, "PRAGMA schema_version")
            except apsw.CorruptError:
                pass  # for the caller to meet and judge
        except BaseException:
            reader.close(force=True)
            raise
        return reader


def _empty_wal(writer: Connection) -> None:
    """Checkpoint until nothing new has come, so that the next write starts the WAL afresh.

    The write that waited for our slice lands during the first try. SQLite then neither syncs the database nor reuses
    the WAL, and slice upon slice would pile up for one great flush.
    """
    with suppress(apsw.BusyError):
        before = None
        for _ in range(CHECKPOINT_TRIES):
            after = writer.wal_checkpoint("main")
            if after == before:
                return
            before = after


class Stall:
    """Watches one long statement. Work begun on an idle file is over as soon as a holder has waited too long."""

    def __init__(self, database: Database, work: str, limit_s: float | None) -> None:
        self._database = database
        self._work = work
        self._next_look = float("inf") if limit_s is None else time.monotonic() + limit_s
        self._waiting: list[holders.Holder] = []

    def over(self) -> bool:
        if time.monotonic() >= self._next_look:
            self._waiting = holders.find(self._database.path)
            self._next_look = time.monotonic() + HOLDER_LOOK_S
        return self._database.control.stop.is_set() or bool(self._waiting)

    def check(self) -> None:
        self._database.control.check()
        if self._waiting or self.over():
            raise DeferredError(
                f"{self._work} would keep {holders.names(self._waiting)} waiting for longer than "
                f"vacuum.max_stall ({units.span(self._database.max_stall_s)}).",
                "Run it while the application is stopped, or raise that limit.",
            )

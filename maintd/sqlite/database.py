"""A managed database for the length of one run: pooled readers, and one writer behind the pacer."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import apsw

from maintd.base import files, mounts, units
from maintd.control import Control
from maintd.errors import BusyError, DeferredError
from maintd.sqlite import access, admission, holders, lockfree, locks, raw
from maintd.sqlite.connection import Connection, open_reader, open_writer, roll_back, rows, transaction, value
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
_PIN_S = 1.0
_PIN_LOOK_S = 0.025
_WAL_GROWTH_BYTES = 64_000_000
"""What slices may pile up behind a reader."""
_LAST_BYTES = 4_000_000
"""With less free, not even work that gives space back is begun."""
_READ_TRIES = 3
LONGEST_FREE_LIST = 80_000
"""In pages. An incremental vacuum searches the list for every page that it cuts off, so a long one takes for ever."""
PAGES_PER_CUT = 32
AUTO_VACUUM_INCREMENTAL = 2
_TAIL_BYTES = 8 << 20

T = TypeVar("T")


class Database:
    """Opens nothing until it is used."""

    def __init__(
        self,
        path: Path,
        control: Control,
        max_stall_s: float,
        *,
        private: bool = False,
        file: access.SameFile | None = None,
    ) -> None:
        """A private database is a copy that no application uses, so there is nobody to pause for."""
        self.private = private
        self.path = path
        self.control = control
        self.max_stall_s = max_stall_s
        self.pacer = Pacer(control, gentle=not private)
        self._pool = ReaderPool(self._open_reader, self.writer)
        self._writer: Connection | None = None
        self._writer_lock = threading.RLock()
        self._file = file or access.SameFile(path)
        self._shm = raw.sidecar(path, "-shm")
        self._checkpoint_lock = locks.CheckpointLock(self._shm)
        self._first_bytes: int | None = None
        self._wal_limit_bytes: int | None = None
        self._cut_to: int | None = None
        self._warm_from = sys.maxsize
        self.wiping = False
        """What a slice deletes is zeroed."""
        self.still: lockfree.Still | None = None
        """What `read` reads, inside `without_locks`."""

    def close(self) -> None:
        self._pool.close()
        with self._writer_lock:
            if self._writer is not None:
                self._checkpoint_lock.release()
                if not self.private and self._file.replaced:
                    self._withdraw_wal(self._writer)
                self._writer.close(force=True)
                self._writer = None

    def _withdraw_wal(self, writer: Connection) -> None:
        """Our commits go to the file that we opened. In the WAL, they would be laid over the one in its place."""
        with suppress(apsw.Error, OSError):
            if self._first_bytes is not None and not locks.held_by_another(self._shm, locks.OPEN_BYTE):
                writer.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)

    @cached_property
    def _mounted_alone(self) -> bool:
        return mounts.is_mounted_alone(self.path)

    @property
    def wal(self) -> bool:
        return raw.Header.of(self.path).wal or files.size_of(raw.sidecar(self.path, "-wal")) > 0

    @cached_property
    def replicated(self) -> bool:
        """Litestream must see every frame before it is checkpointed, so while it runs it does all the checkpointing.

        Its table and folder outlive it. It is known by its name, or by the read that it always keeps open.
        """
        marked = self.path.with_name(f".{self.path.name}-litestream").exists()
        with suppress(apsw.CorruptError), self.read() as reader:
            marked = marked or value(reader, "SELECT 1 FROM sqlite_master WHERE name = '_litestream_seq'")
        return bool(marked) and (
            any(locks.held_by_another(self._shm, mark) for mark in locks.READ_MARKS)
            or any("litestream" in holder.name for holder in holders.find(self.path))
        )

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One snapshot. Keep it short, or wrap it in `long_read`: in rollback-journal mode it blocks commits."""
        if self.still:
            try:
                yield self.still.reader
            finally:
                self.still.require()  # also in place of an error, which a torn read may have caused
            return
        with self._pool.lease() as reader:
            if not reader.in_transaction:
                self._begin_reading(reader)
            with transaction(reader, begin=None):
                yield reader

    def without_locks(self, work: Callable[[], T], may_lock: Callable[[], bool]) -> T:
        """Do work that only reads so that it fails no commit. It may be begun several times.

        `may_lock` says whether the application is known to wait for a reader. In WAL mode no commit has to.
        """
        if self.private or not lockfree.applies(self.path):
            return work()
        self._file.require()
        with closing(lockfree.stills(self.path, self.control, may_lock)) as stills:
            for self.still in stills:
                try:
                    with suppress(lockfree.OvertakenError):
                        return work()
                finally:
                    self.still = None
        if may_lock() or not lockfree.applies(self.path):
            return work()
        raise BusyError(
            f"{self.path} is written to without a pause, and a reader's lock could fail one of those writes.",
            "Try again later. In WAL mode the application would not notice a reader.",
        )

    def _begin_reading(self, reader: Connection) -> None:
        """Beside a journal the lock is taken at once, so that a refusal comes where it can be tried again."""
        if self.private or not raw.sidecar(self.path, "-journal").exists():
            reader.execute("BEGIN")
            return
        self.pacer.rest()
        self._first_read(reader, "BEGIN; PRAGMA schema_version")
        if not reader.in_transaction:
            reader.execute("BEGIN")

    def _first_read(self, reader: Connection, sql: str) -> None:
        """A reader is refused beside a hot journal. One that a writer begins just as we look passes for that too."""
        for tries_left in reversed(range(_READ_TRIES + 1)):
            try:
                with suppress(apsw.CorruptError):  # for the caller to meet and judge
                    rows(reader, sql)
                return
            except apsw.ReadOnlyError:
                roll_back(reader)
                if not tries_left:
                    raise
                if tries_left == 1:  # a crash left it. Only a writer can roll it back, as the next one to come would.
                    with self.writer() as writer:
                        value(writer, "PRAGMA schema_version")

    @contextmanager
    def writer(self) -> Iterator[Connection]:
        """The one writable connection, outside any transaction. Rows change only through `slice`."""
        with self._writer_lock:
            if self._writer is None:
                self._writer = self._open(open_writer)
                self._writer.set_busy_timeout(LOCK_TRY_MS)
                self._writer.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)
                self._writer.set_commit_hook(self._before_commit)
            if not self._writer.in_transaction:
                self._before_writing()
            try:
                yield self._writer
            finally:
                if self._writer is not None and not self._writer.in_transaction:
                    self._checkpoint_lock.release()

    def _open(self, opener: Callable[[Path], Connection]) -> Connection:
        if self.private:
            return opener(self.path)
        self._file.require()
        access.require_openable(self.path)
        connection = opener(self.path)  # which has not looked at the WAL yet
        if self._file.replaced:
            connection.close(force=True)
            self._file.require()
        return connection

    def _before_writing(self) -> None:
        if not self.private:
            self._file.require()
            access.require_no_unlocked_writer(self.path)

    def _before_commit(self) -> bool:
        """False lets the commit go ahead."""
        if not self.private:
            admission.check(self.path)
            self._file.require()
            if self._mounted_alone:
                access.require_shared_folder(self.path)
        return False

    def vacuum(self) -> None:
        """SQLite calls no commit hook for this."""
        self._before_commit()
        with self.writer() as writer:
            self._first_bytes = self._first_bytes or raw.total_bytes(self.path)
            value(writer, "PRAGMA schema_version")  # opens the WAL
            self._shut_out_checkpoints(writer)
            writer.execute("VACUUM")

    @contextmanager
    def slice(self, patience_s: float = PATIENCE_S) -> Iterator[Connection]:
        """One paced write transaction. Work in small steps while `pacer.has_time`."""
        checkpoint = self.wal and not self.replicated
        with self.writer() as writer:
            self.pacer.rest()
            self._require_room()
            if not self.private:
                holders.require_one_wal(self.path)
            if checkpoint:
                self._wait_for_wal()
            self.lock(writer, patience_s)
            try:
                with transaction(writer, begin=None):
                    yield writer
            finally:
                self._checkpoint_lock.release()
                self.pacer.unlocked(alone=checkpoint and self._is_alone())
            if checkpoint:
                _empty_wal(writer)

    def _is_alone(self) -> bool:
        """In WAL mode, where every connection keeps a lock."""
        return sys.platform == "linux" and not locks.held_by_another(self.path, locks.SHARED_BYTE)

    def _require_room(self) -> None:
        """Work that does not make the files grow may use the reserve: it is what frees space."""
        size, free = raw.total_bytes(self.path), files.free_bytes(self.path)
        if self._first_bytes is None:
            self._first_bytes = size
        if free < _LAST_BYTES or size - self._first_bytes > free / 2:
            files.need_space(self.path.parent, 0, "writing to the database")

    def _wait_for_wal(self) -> None:
        size = files.size_of(raw.sidecar(self.path, "-wal"))
        if self._wal_limit_bytes is not None and size > self._wal_limit_bytes:
            self.require_unpinned("More writes", PATIENCE_S)
        if self._wal_limit_bytes is None or size > self._wal_limit_bytes:
            self._wal_limit_bytes = size + _WAL_GROWTH_BYTES

    def require_unpinned(self, work: str, patience_s: float = _PIN_S) -> None:
        """Nothing leaves the WAL while another process stays in one transaction."""
        deadline, marks = time.monotonic() + patience_s, list(locks.READ_MARKS)
        while marks := [mark for mark in marks if locks.held_by_another(self._shm, mark)]:
            if time.monotonic() > deadline:
                readers = holders.names([holder for holder in holders.find(self.path) if holder.reading])
                raise DeferredError(
                    f"{work} would only make the WAL grow: {readers} is in a transaction.",
                    "If that never ends, restart that process.",
                )
            self.control.sleep(_PIN_LOOK_S)

    def drain(self, steps: Callable[[Connection], Iterator[object]], expecting: Schema | None = None) -> None:
        """Run a generator of small writes, as many to a slice as the clock allows. Each yield may be a commit.

        With `expecting`, the work is put off as soon as the application's schema is no longer that one.
        In incremental mode, the pages that it frees beyond `LONGEST_FREE_LIST` are given back as it goes.
        """
        with self.writer() as writer:
            pending = self._with_short_free_list(writer, steps(writer))
            checked_version = None
            while True:
                self._warm_tail()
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

    def _with_short_free_list(self, writer: Connection, steps: Iterator[object]) -> Iterator[object]:
        """A list that was long before is only kept from growing: shortening it is the vacuum job's work."""
        if value(writer, "PRAGMA main.auto_vacuum") != AUTO_VACUUM_INCREMENTAL:
            yield from steps
            return
        longest = max(LONGEST_FREE_LIST, value(writer, "PRAGMA main.freelist_count"))
        for step in steps:
            yield step
            while value(writer, "PRAGMA main.freelist_count") > longest:
                self.cut_off(writer, PAGES_PER_CUT)
                yield None

    def cut_off(self, writer: Connection, pages: int) -> None:
        """Give free pages back, in incremental mode and inside a slice."""
        rows(writer, f"PRAGMA main.incremental_vacuum({pages})")
        self._cut_to = value(writer, "PRAGMA main.page_count") * value(writer, "PRAGMA main.page_size")

    def _warm_tail(self) -> None:
        """Cutting reads the file backwards, which defeats read-ahead. So we read those pages outside the lock."""
        if self._cut_to is not None and self._cut_to - _TAIL_BYTES < self._warm_from:
            start = max(self._cut_to - 2 * _TAIL_BYTES, 0)
            raw.warm_span(self.path, start, min(self._cut_to, self._warm_from))
            self._warm_from = start
        self._cut_to = None

    def lock(self, writer: Connection, patience_s: float = PATIENCE_S) -> None:
        """Begin a transaction that holds every lock its commit will need."""
        # In WAL mode a commit that a power cut takes back is harmless, and the checkpoint syncs outside the lock.
        # With a journal, only EXTRA syncs its deletion. SQLite shrinks the file after that, and a journal that
        # came back would lack the pages that were cut off.
        synchronous = "OFF" if self.private else "NORMAL" if self.wal else "EXTRA"
        # Wiping freed pages would send each of them through the journal. The vacuum job cuts them off instead.
        settings = f"PRAGMA main.synchronous={synchronous}; PRAGMA main.cache_size=-32000"
        settings += f"; PRAGMA secure_delete={int(self.wiping)}"
        deadline = time.monotonic() + patience_s
        self._before_writing()
        while True:
            try:
                rows(writer, settings)  # a script stops at its first unread row, and one of these yields a row
                writer.execute("BEGIN EXCLUSIVE")
                self._shut_out_checkpoints(writer)
            except apsw.BusyError:
                if time.monotonic() > deadline:
                    raise BusyError(
                        f"{self.path} is busy: {holders.names(holders.find(self.path))} kept it locked "
                        f"for {units.span(patience_s)}.",
                        "Try again later.",
                    ) from None
                self.control.sleep(0.03)
                self._before_writing()
            else:
                self.pacer.locked()
                return

    def _shut_out_checkpoints(self, writer: Connection) -> None:
        """A checkpoint may be waiting for the write lock, so we never wait for one while we have it."""
        if not (self.private or self._checkpoint_lock.take()):
            roll_back(writer)
            raise apsw.BusyError("a checkpoint is under way")

    def held(self) -> bool:
        """Close our connections first: then, in WAL mode, the lock also gives away holders that we cannot see."""
        deadline = time.monotonic() + PATIENCE_S
        while lock := locks.held_by_another(self.path, locks.SHARED_BYTE):
            if not holders.is_ours(lock.pid) or time.monotonic() > deadline:
                break
            self.control.sleep(_PIN_LOOK_S)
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
        if self.wal or self.private or self.still:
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
        reader = self._open(open_reader)
        try:
            self._first_read(reader, "PRAGMA schema_version")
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

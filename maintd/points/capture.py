"""Capturing points of one database."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from maintd.apps.layout import Layout
from maintd.base import units
from maintd.base.clock import now
from maintd.control import Control
from maintd.errors import AttentionError, DeferredError, MaintdError, NoSpaceError
from maintd.model import Counters
from maintd.points import walindex
from maintd.points.append import Appender, ChainEnd
from maintd.points.chain import START_SLACK, TOKEN_BYTES, Point, describe
from maintd.points.changes import PageMemory, Walk
from maintd.points.facts import Facts, unflatten
from maintd.points.log import PointLog
from maintd.points.plan import Plan, make_plan, read_header
from maintd.points.trail import Trail
from maintd.points.view import View, damaged, viewing
from maintd.sqlite import faults, raw
from maintd.sqlite.connection import Connection
from maintd.sqlite.database import Database
from maintd.sqlite.lockfree import OvertakenError
from maintd.sqlite.schema import master_rows

_AUDIT_S = 10 * units.MINUTE
_COARSEST_MTIME_S = 2.0
_BASE_RETRY_S = units.HOUR

_Stamp = tuple[int, ...] | None


@dataclass(frozen=True)
class Captured:
    point: Point
    """The one that stands for the database now."""
    stored_bytes: int
    """0 if nothing had changed, and `point` is an earlier one."""
    swept: bool
    """Every kept page was read, not only those that the trail named."""
    took_s: float
    read_s: float
    """How long the read transaction lasted."""
    stalled_s: float = 0.0
    """For how long commits had to wait."""


class Capturer:
    """Remembers enough between captures to make them cheap, and holds nothing open.

    While one of its methods runs, no other thread of the process may open or close a connection to the database.
    """

    def __init__(
        self, log: PointLog, control: Control, *, max_stall_s: float, audit_s: float = _AUDIT_S, era: int = 0
    ) -> None:
        """`max_stall_s` is how long a capture may keep a holder's commits waiting, in rollback-journal mode."""
        self.log = log
        self.era = era
        self.layout: Layout | None = None
        """A judge may leave here the one that it read, with the search indexes that cannot be built again marked."""
        self._control = control
        self._max_stall_s = max_stall_s
        self._audit_s = audit_s
        self._path = log.database.resolve()  # SQLite puts the sidecars beside the real file
        self._trail = Trail(self._path)
        self._memory = PageMemory()
        self._tip: ChainEnd | None = None
        self._plan: Plan | None = None
        self._file: _Stamp = None
        """The main file at the last capture."""
        self._watched: _Stamp = None
        self._seen: tuple[object, float] = (None, 0.0)
        """How the files looked as the last capture began, and since when."""
        self._idle = False
        self._application_waits = False
        """It is known to have a busy timeout, so in rollback-journal mode we may take a reader's lock."""
        self._audit_at = self._base_at = float("-inf")

    def watch(self) -> None:
        """Follow the WAL, with no connection and no lock. Call it about four times a second; it is never required."""
        with suppress(OSError):
            if self._trail.pages is not None and (stamp := _stamp(raw.sidecar(self._path, "-wal"))) != self._watched:
                self._trail.follow(walindex.position(self._path))
                self._watched = stamp

    def due(self) -> bool:
        """Whether a capture could find anything: the files or the points have changed, or it is time for an audit."""
        unchanged = self._idle and self._look() == self._seen[0] and self._tip and self._tip.is_current(self.log)
        return not unchanged or time.monotonic() >= self._audit_at

    def last_facts(self) -> Facts | None:
        """Of the newest point. Quick inside a judge, where the log is locked."""
        if self._tip and self._tip.is_current(self.log):
            return unflatten(self._tip.facts)
        point = self.log.find()
        return describe(point) if point else None

    def capture(
        self, judge: Callable[[Connection], Counters], *, cuts_at_nul: bool | None = None, new_base: bool = False
    ) -> Captured:
        """Store the database's present state, unless the newest point already has it. Look at the holders first.

        `judge` runs inside the read transaction, and returns the point's marks or raises to veto it. Any error leaves
        the points as they were, and this object fit for the next try. AttentionError means damage; DeferredError, that
        this database cannot be captured, or not within `max_stall_s`.
        """
        began, self._idle = time.monotonic(), False
        if (look := self._look()) != self._seen[0]:
            self._seen = look, time.monotonic()
        try:
            if not self._path.exists():
                raise AttentionError(f"{self._path} is missing.", "Run `maintd restore`.")
            with self.log.locked(self._control):
                captured = self._extend(partial(self._store, judge, cuts_at_nul, began), new_base)
        except faults.SqliteError as error:
            raise faults.explain(error, self._path) from None
        except UnicodeDecodeError:  # SQLite's complaint about a schema quotes it
            raise damaged(self._path, "its schema cannot be read") from None
        except OSError as error:
            kind = NoSpaceError if error.errno in (errno.ENOSPC, errno.EDQUOT) else MaintdError
            raise kind(
                f"Cannot store a point in {self.log.folder}: {error.strerror}.", "Run `maintd doctor`."
            ) from None
        # A write in the same tick of the file's clock as the one before it would not show.
        self._idle = began - self._seen[1] >= _COARSEST_MTIME_S
        return captured

    def _look(self) -> object:
        """A commit shows in the `-shm` file some time after the WAL's mtime has moved."""
        position = walindex.position(self._path)
        committed = (position.salts, position.frames) if position and position.frames else None
        return _stamp(self._path), _stamp(raw.sidecar(self._path, "-wal")), committed

    def _extend(self, store: Callable[[ChainEnd | None], Captured], new_base: bool) -> Captured:
        if new_base:
            return store(None)
        if not (self._tip and self._tip.is_current(self.log)):
            self._tip = None  # frees its memory first
            self._tip = ChainEnd.load(self.log, self._control)
        # A clock that has been set back would date a point before its chain, where nobody looks for it.
        is_early = self._tip is not None and now() < self._tip.point.chain.started_at - START_SLACK
        if self._tip and (self._tip.wants_base or is_early) and time.monotonic() >= self._base_at:
            try:
                return store(None)
            except (DeferredError, NoSpaceError):  # a delta may still fit
                self._base_at = time.monotonic() + _BASE_RETRY_S
        return store(self._tip)

    def _store(
        self, judge: Callable[[Connection], Counters], cuts_at_nul: bool | None, began: float, tip: ChainEnd | None
    ) -> Captured:
        with closing(Database(self._path, self._control, self._max_stall_s)) as db:

            def attempt() -> Captured:
                spoilt = dict(self._memory.spoilt)
                try:
                    return self._store_from(db, judge, cuts_at_nul, began, tip)
                except OvertakenError:
                    self._memory.spoilt = spoilt  # a page that changed under us was written, after all
                    raise

            return db.without_locks(attempt, lambda: self._application_waits)

    def _store_from(
        self,
        db: Database,
        judge: Callable[[Connection], Counters],
        cuts_at_nul: bool | None,
        began: float,
        tip: ChainEnd | None,
    ) -> Captured:
        with ExitStack() as stack:
            with viewing(db) as view:
                read_began = time.monotonic()
                appender = stack.enter_context(closing(Appender(self.log, tip, now(), view.position is not None)))
                self.layout = None
                marks = judge(view.reader)
                self._require_pages(view)
                header = read_header(view)
                layout = self.layout or Layout(view.reader, [])
                self._application_waits = layout.app.stock
                plan = make_plan(view.reader, master_rows(view.reader), layout, self._plan)
                self._plan = plan
                swept = self._find_changed_pages(view) or tip is None
                trees = {}
                for name, root in plan.roots.items():
                    old = tip.trees.get(name, bytearray()) if tip else bytearray()
                    usable = header.page_size - header.reserved_bytes
                    walk = Walk(view, usable, self._memory, old, partial(appender.splice, name))
                    trees[name] = walk.run(root, plan.has_rowids[name])
            read_s = time.monotonic() - read_began
            facts = Facts(
                source=str(self.log.database),
                host=socket.gethostname(),
                header=header,
                marks=marks,
                cuts_at_nul=cuts_at_nul,
                schema=plan.schema,
                left_out=plan.left_out,
                omitted=plan.omitted,
                trees=plan.has_rowids,
                entries={name: len(tree) // TOKEN_BYTES for name, tree in trees.items()},
                era=self.era,
            )
            self._tip = appender.commit(facts, trees)
        took_s = time.monotonic() - began
        stalled_s = 0.0 if header.wal or db.still else read_s
        return Captured(self._tip.point, appender.written_bytes, swept, took_s, read_s, stalled_s)

    def _require_pages(self, view: View) -> None:
        if view.page_count:
            return
        if self.log.chains():
            raise AttentionError(f"{self._path} is empty.", "No point was stored. Run `maintd restore`.")
        raise DeferredError(f"{self._path} is still empty, so there is nothing to capture.")

    def _find_changed_pages(self, view: View) -> bool:
        """Make the page memory true of this view. Says whether that took a sweep."""
        memory, file = self._memory, _stamp(self._path)
        memory.grow(view.page_count)
        same_file = file and self._file and file[0] == self._file[0]
        written = self._trail.pages if same_file and self._trail.follow(view.position) else None
        # A file that changes while the WAL does not has seen a checkpoint, or something that is not SQLite.
        sweep = written is None or time.monotonic() >= self._audit_at or (not written and file != self._file)
        if written is None:
            self._trail.restart(None)
            memory.forget(memory.differing(view))
        else:
            memory.forget(written)
            # These keep their hashes, so the walk objects to them if it gets there. If not, they were free pages.
            for number in memory.differing(view) if sweep else ():
                memory.doubt(number)
        if sweep:
            self._audit_at = time.monotonic() + self._audit_s
        self._trail.restart(view.position)
        self._file = file
        return sweep


def _stamp(path: Path) -> _Stamp:
    """None for an empty file too: merely reading a database can create its WAL."""
    with suppress(OSError):
        status = path.stat()
        if status.st_size:
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None

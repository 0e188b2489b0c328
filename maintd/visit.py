"""One visit to one database: its run lock, its record, its connections and a folder to work in."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import structlog

from maintd import scratch as scratches
from maintd import state
from maintd.apps.layout import Layout
from maintd.base import files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BusyError, UsageError
from maintd.model import Definition, Finding, Harm, Run
from maintd.repository.repository import Repository
from maintd.sqlite import access, raw, wal
from maintd.sqlite.database import Database
from maintd.state import Record

_unsaved: set[Path] = set()
"""A full disk is logged once, not at every probe."""


class Visit:
    def __init__(
        self, target: Target, control: Control, record: Record, *, dry_run: bool = False, private: bool = False
    ) -> None:
        self.target = target
        self.control = control
        self.record = record
        self.dry_run = dry_run
        self.private = private
        self.locked = False
        """It holds the run lock, without which the record is not saved."""
        self.repairing = False
        """We hold the application's repair locks ourselves."""
        self.stopping = False
        """We keep the application stopped, if it can be."""
        self.file = access.SameFile(target.path)
        self.db = Database(target.path, control, target.vacuum.max_stall_s, private=private, file=self.file)
        self.jobs: tuple[str, ...] = ()
        self.run: Run | None = None
        """The recorded run that it is part of, with the results so far."""
        self.plain_backup: Path | None = None
        """The backup that this run has verified, unpacked."""
        self.page_findings: list[Finding] | None = None
        """What this run's check of the b-trees found, once there has been one."""
        self.checked_indexes: dict[Definition, bool] = {}
        """The search indexes that this run has checked in full, and whether each passed."""
        self.scratch = scratches.Scratch(target, private=private)
        """Call it with a name, for the path of a file that ends with the visit."""
        self._first_wal = _wal_stamp(target.path)

    @cached_property
    def repository(self) -> Repository:
        return Repository(self.target, self.control, self.scratch)

    def layout(self) -> Layout:
        with self.db.read() as reader:
            return Layout(reader, self.record.schema, unreproducible=self.record.unreproducible)

    def reopen(self) -> None:
        """Forget every connection, and all that was learned through them."""
        self.db.close()
        stall_s = self.target.vacuum.max_stall_s
        self.db = Database(self.target.path, self.control, stall_s, private=self.private, file=self.file)
        self.page_findings = None

    def held(self) -> bool:
        """Whether any other process has the database open. It closes our own connections to find out."""
        checked = self.page_findings
        self.reopen()
        self.page_findings = checked
        return self.target.path.exists() and self.db.held()

    def wal_is_as_found(self) -> bool:
        """Whether there is a WAL with something in it, to which nobody has written since the visit began."""
        return self._first_wal is not None and _wal_stamp(self.target.path) == self._first_wal

    @contextmanager
    def to_copy(self, path: Path) -> Iterator["Visit"]:
        """A visit to a private copy, with the same settings and a record of its own that is never saved."""
        known = self.record
        record = Record(
            schema=known.schema,
            cuts_at_nul=known.cuts_at_nul,
            unreproducible=known.unreproducible,
            search_settings=known.search_settings,
        )
        inner = Visit(replace(self.target, path=path), self.control, record, private=True)
        try:
            yield inner
        finally:
            inner.close()

    def save(self) -> None:
        if self.locked and not self.dry_run:
            state.save(self.target, self.record)

    def close(self) -> None:
        self.db.close()
        self.scratch.close()


@contextmanager
def visiting(target: Target, control: Control, *, wait_s: float, dry_run: bool = False) -> Iterator[Visit]:
    """Take the run lock and clear what a killed run left. Opens no connection, and leaves none open."""
    with _run_lock(target, control, wait_s):
        visit = Visit(target, control, state.load(target), dry_run=dry_run)
        visit.locked, loaded = True, msgspec.json.encode(visit.record)
        scratches.clear_dead(target)
        with suppress(OSError):  # from a restore that was creating the database
            files.partial_of(target.path).unlink()
        try:
            yield visit
        finally:
            visit.close()
            if _wal_stamp(target.path) and not visit.wal_is_as_found():
                _empty_wal(visit)
            try:
                if msgspec.json.encode(visit.record) != loaded:
                    visit.save()
            except OSError as error:
                if target.path not in _unsaved:
                    structlog.get_logger().warning("state.unsaved", reason=error.strerror)
                _unsaved.add(target.path)
            else:
                _unsaved.discard(target.path)


@contextmanager
def beside(target: Target, control: Control, *, dry_run: bool = False) -> Iterator[Visit]:
    """A visit for work that writes neither to the database nor to its record, and so keeps no other waiting."""
    with closing(Visit(target, control, state.load(target), dry_run=dry_run)) as visit:
        yield visit


def _wal_stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = raw.sidecar(path, "-wal").stat()
        return (status.st_size, status.st_mtime_ns) if status.st_size else None
    return None


def _empty_wal(visit: Visit) -> None:
    """Whoever wrote to it, maintd may have been the last to close. A damaged file stays as it was found."""
    harms = visit.record.diagnosis.harms if visit.record.diagnosis else set()
    if not harms & {Harm.FILE, Harm.HOLDER}:
        visit.reopen()
        with closing(visit.db):
            wal.leave_empty(visit.db)


@contextmanager
def _run_lock(target: Target, control: Control, wait_s: float) -> Iterator[None]:
    """It lies beside the database, where root and the owner both find it, and only while it is held."""
    if os.access(target.path.parent, os.W_OK):
        lock, owner = target.path.with_name(f".{target.path.name}.maintd-lock"), target.path
    else:
        lock, owner = files.make_folder(target.state_dir) / "lock", None
    if (descriptor := files.wait_for_lock(lock, wait_s, owner, control.sleep)) is None:
        raise BusyError(f"Another maintd is at work on {target.path}.", "Try again when it has finished.")
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
        os.close(descriptor)


def confirm(visit: Visit, statement: str, yes: bool, *, private: str = "") -> None:
    """Ask before a change that is hard to take back. `private` is only shown: the statement may be logged."""
    if not (yes or visit.dry_run or visit.control.confirm(f"{private}{statement} Go ahead?")):
        raise UsageError(f"{statement} Nothing has been changed.", "Add --yes to go ahead.")

"""One visit to one database: its run lock, its record, its connections and a folder to work in."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import structlog

from maintd import state
from maintd.apps.layout import Layout
from maintd.base import files, workfiles
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BusyError
from maintd.model import Definition, Finding, Harm
from maintd.sqlite import access, holders, raw, wal
from maintd.sqlite.database import Database
from maintd.state import Record

_WORK_COPIES = 2
_unsaved: set[Path] = set()
"""A full disk is logged once, not at every probe."""


class Visit:
    def __init__(self, target: Target, control: Control, record: Record, *, dry_run: bool = False) -> None:
        self.target = target
        self.control = control
        self.record = record
        self.dry_run = dry_run
        self.private = False
        self.repairing = False
        """We hold the application's repair locks ourselves."""
        self.file = access.SameFile(target.path)
        self.db = Database(target.path, control, target.vacuum.max_stall_s, file=self.file)
        self.jobs: tuple[str, ...] = ()
        self.plain_backup: Path | None = None
        """The backup that this run has verified, unpacked."""
        self.page_findings: list[Finding] | None = None
        """What this run's check of the b-trees found, once there has been one."""
        self.checked_indexes: dict[Definition, bool] = {}
        """The search indexes that this run has checked in full, and whether each passed."""
        self._work = target.path.with_name(f".{target.path.name}.maintd-work")
        self._working: ExitStack | None = None
        self._first_wal = _wal_stamp(target.path)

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

    def scratch(self, name: str) -> Path:
        """A path for a file that ends with the visit. /tmp is often small, or memory, so it never lies there."""
        if self._working is None:
            self._work = self._work if self.private else self._place_to_work()
            self._working = ExitStack()
            if not self.private and holders.find(self.target.path):
                self._working.enter_context(workfiles.trickling(self._work))
        return files.make_folder(self._work, like=self.target.path) / name

    def _place_to_work(self) -> Path:
        """Beside the database, unless that disk is short of room and the backups' or the state's has more."""
        target = self.target
        with_backups = target.backup_dir / f".{target.key}.maintd-work"
        shutil.rmtree(with_backups, ignore_errors=True)  # a probe must not wake that disk, so it is cleared only here
        places = [place for place in (self._work, with_backups) if os.access(place.parent, os.W_OK)]
        places.append(target.state_dir / "work")
        wanted = _WORK_COPIES * raw.total_bytes(target.path) + files.RESERVE_BYTES
        disks = {files.nearest(place).stat().st_dev: place for place in reversed(places)}
        places = [place for place in places if place in disks.values()]
        return max(places, key=lambda place: min(files.free_bytes(place), wanted))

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
        inner = Visit(replace(self.target, path=path), self.control, record)
        inner.private = True
        inner.reopen()
        try:
            yield inner
        finally:
            inner.close()

    def save(self) -> None:
        if not (self.dry_run or self.private):
            state.save(self.target, self.record)

    def clear_work(self) -> None:
        for folder in (self._work, *([] if self.private else [self.target.state_dir / "work"])):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # from a restore that was creating the database
            files.partial_of(self.target.path).unlink()

    def close(self) -> None:
        self.db.close()
        if self._working:
            self._working.close()
        self.clear_work()


@contextmanager
def visiting(target: Target, control: Control, *, wait_s: float, dry_run: bool = False) -> Iterator[Visit]:
    """Take the run lock and clear what a killed run left. Opens no connection, and leaves none open."""
    with _run_lock(target, control, wait_s):
        visit = Visit(target, control, state.load(target), dry_run=dry_run)
        loaded = msgspec.json.encode(visit.record)
        visit.clear_work()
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

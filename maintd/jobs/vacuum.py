"""Give free pages back to the disk: in slices in incremental mode, and otherwise by a full VACUUM, at its moment."""

import os
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from maintd import app_service, gate
from maintd.apps.layout import Layout
from maintd.base import files, units
from maintd.config.settings import VacuumSettings
from maintd.errors import BusyError, DeferredError
from maintd.health import moment
from maintd.model import Figures, JobResult, Status
from maintd.sqlite import holders, wal
from maintd.sqlite.connection import Connection, quote, roll_back, rows, value
from maintd.sqlite.database import AUTO_VACUUM_INCREMENTAL, PAGES_PER_CUT, Database
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import OURS, Shape
from maintd.tasks import WEEKLY
from maintd.visit import Visit

WORTH_A_WORD = 0.05
"""With a smaller share of the file free, a VACUUM that cannot run is not worth reporting as deferred."""
_PAGES_WHEN_FULL = 128
_TRIES = 20
_STOP_IT = "To have it now, stop the application and run `maintd run-now vacuum`."
AUTO_VACUUM_NONE = 0


class Method(StrEnum):
    NONE = "none"
    INCREMENTAL = "incremental"
    FULL = "full"
    WAITING = "waiting"


@dataclass(frozen=True)
class Space:
    used_bytes: int
    free_bytes: int
    auto_vacuum: int

    @classmethod
    def of(cls, visit: Visit) -> "Space":
        with visit.db.read() as reader:
            size, total, free, mode = (
                value(reader, f"PRAGMA {name}") for name in ("page_size", "page_count", "freelist_count", "auto_vacuum")
            )
        return cls((total - free) * size, free * size, mode)

    @property
    def stall_s(self) -> float:
        return self.used_bytes / moment.BYTES_PER_S


def decide(space: Space, *, converts: bool, held: bool, must_wait: bool) -> Method:
    if space.auto_vacuum == AUTO_VACUUM_INCREMENTAL:
        return Method.INCREMENTAL if space.free_bytes else Method.NONE
    # Turning incremental mode on gains nothing today, so that alone is no reason to disturb a holder.
    if not space.free_bytes and (held or not converts):
        return Method.NONE
    if not must_wait:
        return Method.FULL
    return Method.WAITING if space.free_bytes > WORTH_A_WORD * space.used_bytes else Method.NONE


def _converts(space: Space, settings: VacuumSettings, layout: Layout) -> bool:
    """An application that we do not know chose its file's mode itself."""
    is_wanted = layout.app.stock if settings.incremental is None else settings.incremental
    return is_wanted and space.auto_vacuum == AUTO_VACUUM_NONE


def _awaited(visit: Visit, layout: Layout, space: Space) -> str | None:
    """What a full VACUUM beside a holder has to wait for, and why. Whoever names the job has chosen the moment."""
    path, limit_s = visit.target.path, visit.target.vacuum.max_stall_s
    application = holders.names(holders.find(path))
    if space.stall_s > limit_s:
        return (
            f"until {application} has closed the file: it would stall it for about {units.span(space.stall_s)}, "
            f"more than vacuum.max_stall ({units.span(limit_s)})"
        )
    if moment.minds_schema_changes(layout.stored):
        return f"until {application} has closed the file: beside a search index, it could get a statement refused"
    is_named = not (visit.control.unattended or set(WEEKLY) <= set(visit.jobs))
    if not is_named and moment.unwritten_s(path) < moment.QUIET_S:
        return f"until {application} has written nothing for {units.span(moment.QUIET_S)}, or has closed the file"
    return None


def run(visit: Visit) -> JobResult:
    target, layout, before = visit.target, visit.layout(), Space.of(visit)
    held = visit.held()
    awaited = _awaited(visit, layout, before) if held else None
    method = decide(before, converts=_converts(before, target.vacuum, layout), held=held, must_wait=bool(awaited))
    window = method is Method.WAITING and target.vacuum.stop_service and app_service.can_stop(target)
    figures: Figures = {"method": Method.FULL if window else method, "free_bytes": before.free_bytes}
    if method is Method.NONE:
        return JobResult(status=Status.SKIPPED, summary="There is no space worth giving back.", figures=figures)
    if method is Method.WAITING and not window:
        by_whom = "The daemon then does it by itself. " if target.upkeep else ""
        summary = (
            f"{units.size(before.free_bytes)} of the file is free, and new rows go there first. "
            f"The full VACUUM that gives it back waits {awaited}. {by_whom}{_STOP_IT}"
        )
        return JobResult(status=Status.DEFERRED, summary=summary, figures=figures)
    if visit.dry_run:
        summary = (
            f"Would free {units.size(before.free_bytes)}, and whatever the jobs above leave free ({figures['method']})."
        )
        return JobResult(summary=summary, figures=figures)

    if method is Method.INCREMENTAL:
        with gate.writing(visit, "shrink"):
            _require_unpinned(visit.db)
            _in_slices(visit)
    else:
        with gate.writing(visit, "vacuum"), app_service.stopped(visit) if window else nullcontext():
            figures["stall_s"] = round(_full(visit, layout, before, beside_holder=held and not window), 3)
    after = Space.of(visit)
    freed = max(before.used_bytes + before.free_bytes - after.used_bytes - after.free_bytes, 0)
    how = "in slices" if method is Method.INCREMENTAL else f"with a full VACUUM of {units.span(figures['stall_s'])}"
    converted = "; from now on it works in slices" if after.auto_vacuum != before.auto_vacuum else ""
    return JobResult(summary=f"Freed {units.size(freed)} {how}{converted}.", figures=figures | {"freed_bytes": freed})


def rewrite(visit: Visit) -> None:
    """A full VACUUM whatever it frees, so that no deleted byte is left in any page."""
    space, target = Space.of(visit), visit.target
    held = visit.held()
    too_long = space.stall_s > target.vacuum.max_stall_s
    disturbs = held and (too_long or moment.minds_schema_changes(visit.layout().stored))
    if disturbs and not (target.vacuum.stop_service and app_service.can_stop(target)):
        waiting = holders.names(holders.find(target.path))
        harm = f"stall {waiting} for about {units.span(space.stall_s)}" if too_long else f"fail a write of {waiting}"
        raise DeferredError(f"It needs a full VACUUM, which could {harm}.", "Stop the application for a moment.")
    with gate.writing(visit, "vacuum"), app_service.stopped(visit) if disturbs else nullcontext():
        _full(visit, visit.layout(), space, beside_holder=held and not disturbs)


def _require_unpinned(db: Database) -> None:
    if db.wal and not db.replicated:  # Litestream's read never ends, and makes way for its own checkpoints
        db.require_unpinned("A vacuum")


def _in_slices(visit: Visit) -> None:
    def steps(writer: Connection) -> Iterator[None]:
        left = value(writer, "PRAGMA freelist_count")
        visit.control.step("vacuuming", left)
        for _ in range(0, left, PAGES_PER_CUT):
            visit.db.cut_off(writer, PAGES_PER_CUT)
            visit.control.advance(PAGES_PER_CUT)
            yield

    # Each moved page passes through the log. Until there is room for many, every step gets a commit of its own.
    with visit.db.read() as reader:
        free_pages = value(reader, "PRAGMA freelist_count")
    for _ in range(0, free_pages, _PAGES_WHEN_FULL):
        if files.free_bytes(visit.db.path) >= files.RESERVE_BYTES:
            break
        with visit.db.slice() as writer:
            visit.db.cut_off(writer, _PAGES_WHEN_FULL)
    visit.db.drain(steps)


def _full(visit: Visit, layout: Layout, space: Space, *, beside_holder: bool) -> float:
    """One transaction, so a crash leaves the database as it was. Returns how long it held the lock."""
    db, settings = visit.db, visit.target.vacuum
    _require_unpinned(db)
    temporary = _temporary_folder()
    shared_disk = temporary.stat().st_dev == db.path.stat().st_dev
    files.need_space(db.path.parent, space.used_bytes * (2.2 if shared_disk else 1.1), "a full VACUUM")
    files.need_space(temporary, space.used_bytes * 1.1, "VACUUM's temporary file (SQLITE_TMPDIR moves it)")
    _pin_rowids(visit, layout)
    visit.control.step("vacuuming")
    if not beside_holder and holders.is_open(db.path):
        raise DeferredError(f"The application opened {db.path} just as a full VACUUM was to begin.", _STOP_IT)
    # Only the first half of a VACUUM can be interrupted. One begun because nobody was there ends when somebody comes.
    limit_s = settings.max_stall_s / 2 if beside_holder else 0
    try:
        stall_s = _vacuum(db, limit_s, convert=_converts(space, settings, layout))
        if db.wal and not db.replicated:
            wal.checkpoint(db)  # or the application's next commit would have to
    finally:
        if not visit.control.stop.is_set():
            gate.sweep(visit)
    after = Space.of(visit)
    if after.free_bytes and after.auto_vacuum == AUTO_VACUUM_INCREMENTAL:  # of the indexes that pinned the rowids
        _in_slices(visit)
    return stall_s


def _vacuum(db: Database, limit_s: float, *, convert: bool) -> float:
    with db.writer() as writer:
        for _ in range(_TRIES):
            db.pacer.rest()
            db.lock(writer)  # waits its turn politely, which VACUUM itself would not
            roll_back(writer)
            began = time.monotonic()
            try:
                with Catching(Fault.BUSY), db.stalling(writer, "A full VACUUM", limit_s):
                    if convert:
                        writer.execute("PRAGMA auto_vacuum=INCREMENTAL")
                    db.vacuum()
                    return time.monotonic() - began
            finally:
                db.pacer.unlocked()
    raise BusyError(f"{db.path} is busy: another process kept it locked.", "Try again later.")


def _pin_rowids(visit: Visit, layout: Layout) -> None:
    """VACUUM renumbers the rows of a table that has neither an INTEGER PRIMARY KEY nor an index.

    Nothing in a schema shows who keeps those rowids, so for the moment each such table gets an empty index.
    """
    movable = {}
    with visit.db.read() as reader:
        for table in layout.stored.tables:
            shape = Shape.of(reader, table.name)
            indexed = rows(reader, f"PRAGMA index_list({quote(table.name)})")
            if shape.hidden_rowid and not indexed and table.name not in layout.app.unreferenced_rowids:
                movable[table.name] = shape.columns[0]
    if movable:
        with visit.db.slice() as writer:
            for number, (name, column) in enumerate(movable.items()):
                writer.execute(f"CREATE INDEX {OURS}rowids{number} ON {quote(name)} ({quote(column)}) WHERE 0")


def _temporary_folder() -> Path:
    """Where SQLite puts temporary files."""
    places = (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
    return next((Path(place) for place in places if place and os.access(place, os.W_OK | os.X_OK)), Path())

"""Putting a finished store in the database's place. Salvage, restore and undo all end in `write_back`."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from maintd import app_service, gate
from maintd.base import files
from maintd.base.clock import now
from maintd.errors import BusyError, UsageError
from maintd.health import continuity
from maintd.repository import catalog, raw_copies
from maintd.restore import undo
from maintd.search import notes
from maintd.sqlite import holders, overwrite, raw, wal
from maintd.sqlite.connection import open_scratch, value
from maintd.sqlite.faults import SqliteError
from maintd.state import Undo
from maintd.visit import Visit


def write_back(visit: Visit, new: Path, under_lock: Callable[[bytes | None], None], *, wal_mode: bool) -> None:
    """Replace the database's content with `new`, keeping its inode, owner, mode and journal mode.

    It is one transaction: a crash leaves the old store or the new one, and the application's writes wait.
    `under_lock` runs when nothing more can be written, to save or catch up what came late. It is given the
    file's true first bytes if a stand-in header covers them. `wal_mode` counts only when the header is gone.
    """
    path = visit.target.path
    with gate.writing(visit, "replace"):
        visit.reopen()
        visit.file.require()
        files.need_space(path.parent, 2 * files.size_of(new), "writing the store back")
        wal_mode = wal_mode or raw.sidecar(path, "-shm").exists()
        with overwrite.overwriting(path, new, visit.control, wal=wal_mode) as covered:
            under_lock(covered)
            visit.file.require()
        continuity.start_afresh(visit)
        notes.settle_debt(visit.record)
        visit.save()
        # The commit stands whatever happens now.
        with suppress(SqliteError, BusyError):
            if visit.db.wal and not visit.db.replicated:
                wal.truncate(visit.db)
    visit.reopen()


def replace_store(
    visit: Visit, new: Path, command: str, *, wal_mode: bool, keep: bool = True, pending: Undo | None = None
) -> Path | None:
    """Put `new` in the place of a database that nobody holds. Returns the raw copy of what was there.

    That copy becomes what `undo` returns to, unless a `pending` one is to stay on record.
    """
    path, kept = visit.target.path, None

    def under_lock(true_header: bytes | None) -> None:
        nonlocal kept
        if holders.find(path):
            raise held_error(visit)
        if keep:
            kept = raw_copies.keep(visit, "replaced")
            if true_header is not None:
                overwrite.put_header(kept, true_header)
            if not pending:
                undo.offer(visit, command, kept)

    with app_service.stopped(visit):
        require_alone(visit)
        if path.exists():
            write_back(visit, new, under_lock, wal_mode=wal_mode)
        else:
            files.make_folder(path.parent, like=_owned_like(visit, path))
            create(visit, new, path, wal_mode)
            undo.offer(visit, command, None)
            continuity.start_afresh(visit)
    return kept


def create(visit: Visit, new: Path, path: Path, wal_mode: bool) -> None:
    """The one place that creates a database. A link, unlike a rename, cannot replace a file that just appeared."""
    if wal_mode:
        with closing(open_scratch(new)) as db:
            value(db, "PRAGMA journal_mode=WAL")
    partial = files.partial_of(path)
    visit.control.step("writing the store")
    try:
        raw.copy(new, partial, visit.control, durable=True)
        files.hand_over(partial, _owned_like(visit, path))
        if path.exists():
            raise UsageError(f"{path} has appeared meanwhile.", "Try again.")
        for suffix in raw.SIDECARS:  # SQLite would take them for the new file's, but they may hold the last writes
            with suppress(FileNotFoundError):
                raw.sidecar(path, suffix).rename(raw.sidecar(path, f"{suffix}.orphaned-{now():%Y%m%dT%H%M%SZ}"))
        files.sync(path.parent)  # or a power cut could keep the link, and bring those back
        files.link_new(partial, path)
        files.sync(path.parent)
    finally:
        raw.remove(partial)


def _owned_like(visit: Visit, path: Path) -> Path:
    """Backups belong to the database's owner, and its folder need not. On another disk their owner may mean nothing."""
    folder = files.nearest(path.parent)
    backup = catalog.newest_good(visit.target) if path == visit.target.path else None
    if backup is None:
        return folder
    theirs, here = backup.path.stat(), folder.stat()
    return backup.path if theirs.st_uid and (theirs.st_dev == here.st_dev or not here.st_uid) else folder


def require_alone(visit: Visit) -> None:
    if visit.held() or holders.find(visit.target.path):
        raise held_error(visit)


def held_error(visit: Visit) -> BusyError:
    return BusyError(
        f"{visit.target.path} is held by {holders.names(holders.find(visit.target.path))}. Nothing was changed.",
        "Stop that process and try again, or give the database a `service` or a `stop_command`.",
    )

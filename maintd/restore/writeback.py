"""Putting a finished store in the database's place. Salvage, restore and undo all end in `write_back`."""

import os
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from maintd import app_service, gate
from maintd.base import files
from maintd.base.clock import now, stamp
from maintd.errors import BusyError, MaintdError, UsageError
from maintd.health import continuity
from maintd.past import recallable
from maintd.repository import raw_copies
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
    visit: Visit,
    new: Path,
    command: str,
    *,
    wal_mode: bool,
    keep: bool = True,
    pending: Undo | None = None,
    since: datetime | None = None,
) -> Path | None:
    """Put `new` in the place of a database that nobody holds. Returns the raw copy of what was there.

    That copy becomes what `undo` returns to, unless a `pending` one is to stay on record.
    `since` is the time of the state in `new`, where that is certain.
    """
    path, kept = visit.target.path, None
    with suppress(MaintdError, OSError):  # a restore must not depend on writing to the backups' disk
        recallable.note_file(visit.repository, new, since)
    visit.control.check()

    def under_lock(true_header: bytes | None) -> None:
        nonlocal kept
        if holders.find(path):
            raise held_error(visit)
        if keep:
            kept = raw_copies.keep(visit.repository, "replaced")
            if true_header is not None:
                overwrite.put_header(kept, true_header)
            if not pending:
                undo.offer(visit, command, kept)

    with app_service.stopped(visit):
        require_alone(visit)
        if path.exists():
            write_back(visit, new, under_lock, wal_mode=wal_mode)
        else:
            make_place(visit)
            create(visit, new, path, wal_mode)
            if not pending:
                undo.offer(visit, command, None)
            continuity.start_afresh(visit)
    return kept


def make_place(visit: Visit) -> None:
    """The folder of a database that is gone, as it was."""
    path = visit.target.path
    if not path.parent.is_dir():
        files.make_folder(path.parent, like=_owned_like(visit, path))
        _give_permissions(visit, path.parent)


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
        if path == visit.target.path:
            _give_permissions(visit, partial)
        if path.exists():
            raise UsageError(f"{path} has appeared meanwhile.", "Try again.")
        _set_logs_aside(visit, path)
        files.sync(path.parent)  # or a power cut could keep the link, and bring those back
        files.link_new(partial, path)
        files.sync(path.parent)
    finally:
        raw.remove(partial)


def _set_logs_aside(visit: Visit, path: Path) -> None:
    """SQLite would take them for the new file's, but they may hold the last writes."""
    logs = [log for suffix in raw.LOGS if files.size_of(log := raw.sidecar(path, suffix))]
    if logs:
        try:
            raw_copies.keep_files(visit.repository, "orphaned", logs)
        except (MaintdError, OSError):  # a restore must not depend on writing to the backups' disk
            for log in logs:
                log.rename(f"{log}.orphaned-{stamp(now())}")
    for suffix in raw.SIDECARS:
        raw.sidecar(path, suffix).unlink(missing_ok=True)


def _give_permissions(visit: Visit, path: Path) -> None:
    """Those that the lost database, or its folder, had. Another machine's groups mean nothing here."""
    if (seen := visit.repository.last_seen()) is None:
        return
    with suppress(OSError):
        if seen.group is not None and seen.host == socket.gethostname():
            os.chown(path, -1, seen.group, follow_symlinks=False)
    with suppress(OSError):
        if (mode := seen.folder_mode if path.is_dir() else seen.mode) is not None:
            path.chmod(mode | (0o700 if path.is_dir() else 0o600))


def _owned_like(visit: Visit, path: Path) -> Path:
    """A repository belongs to the database's owner, and its folder need not. On another disk that may mean nothing."""
    folder, repository = files.nearest(path.parent), visit.repository
    if path != visit.target.path or not repository.exists:
        return folder
    theirs, here = repository.folder.stat(), folder.stat()
    return repository.folder if theirs.st_uid and (theirs.st_dev == here.st_dev or not here.st_uid) else folder


def require_alone(visit: Visit) -> None:
    if visit.held() or holders.find(visit.target.path):
        raise held_error(visit)


def held_error(visit: Visit) -> BusyError:
    return BusyError(
        f"{visit.target.path} is held by {holders.names(holders.find(visit.target.path))}. Nothing was changed.",
        "Stop that process and try again, or give the database a `service` or a `stop_command`.",
    )

"""The one function that writes a store back. Salvage, restore and undo all end here."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from maintd import files
from maintd.errors import AttentionError, BusyError
from maintd.health import continuity, surroundings
from maintd.health.diagnose import verdict
from maintd.model import Diagnosis
from maintd.sqlite import holders, overwrite, raw, wal
from maintd.sqlite.faults import SqliteError
from maintd.visit import Visit


def write_back(visit: Visit, new: Path, under_lock: Callable[[bytes | None], None], *, wal_mode: bool) -> None:
    """Replace the database's content with `new`, keeping its inode, owner, mode and journal mode.

    It is one transaction: a crash leaves the old store or the new one, and the application's writes wait.
    `under_lock` runs when nothing more can be written, to save or catch up what came late. It is given the
    file's true first bytes if a stand-in header covers them. `wal_mode` counts only when the header is gone.
    """
    path = visit.target.path
    require_safe(visit)
    visit.reopen()
    files.need_space(path.parent, 2 * files.size_of(new), "writing the store back")
    wal_mode = wal_mode or raw.sidecar(path, "-shm").exists()
    with overwrite.overwriting(path, new, visit.control, wal=wal_mode) as covered:
        under_lock(covered)
    continuity.start_afresh(visit)
    visit.record.index_debt = False
    visit.save()
    # The commit stands whatever happens now.
    with suppress(SqliteError, BusyError):
        if visit.db.wal and not visit.db.replicated:
            wal.truncate(visit.db)
    visit.reopen()


def require_safe(visit: Visit) -> None:
    if unsafe := surroundings.unsafe_holders(visit.target):
        raise AttentionError(verdict(Diagnosis.of(unsafe, quick=True)))


def require_alone(visit: Visit) -> None:
    if visit.held() or holders.find(visit.target.path):
        raise held_error(visit)


def held_error(visit: Visit) -> BusyError:
    return BusyError(
        f"{visit.target.path} is held by {holders.names(holders.find(visit.target.path))}. Nothing was changed.",
        "Stop that process and try again, or name its systemd unit as the database's `service`.",
    )

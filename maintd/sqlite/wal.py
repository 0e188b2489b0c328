"""Checkpoints that never make a writer wait on a reader."""

from contextlib import suppress

import apsw

from maintd.errors import MaintdError
from maintd.sqlite import admission, holders, locks
from maintd.sqlite.connection import value
from maintd.sqlite.database import LOCK_TRY_MS, Database

TRIES = 20
RETRY_S = 0.05


def checkpoint(db: Database) -> tuple[int, int, bool]:
    """Returns the WAL's frames, those now in the database, and whether a reader holds some back.

    A brief read, or a write that arrives meanwhile, is no pin: we only need to get past where the WAL ended at first.
    """
    admission.check(db.path)
    frames = moved = 0
    goal = None
    with db.writer() as writer:
        value(writer, "SELECT 1 FROM sqlite_master LIMIT 1")  # opens the WAL
        for _ in range(TRIES):
            with suppress(apsw.BusyError):  # somebody else is checkpointing
                frames, moved = writer.wal_checkpoint("main")
                goal = frames if goal is None else goal
                if moved >= min(goal, frames):
                    return frames, moved, False
            db.control.sleep(RETRY_S)
    return frames, moved, True


def truncate(db: Database) -> bool:
    """It holds the write lock while it works or waits, so the work is done beforehand and it may not wait at all."""
    if checkpoint(db)[2]:
        return False
    with db.writer() as writer:
        writer.set_busy_timeout(0)
        try:
            for _ in range(TRIES):
                db.pacer.rest()
                with suppress(apsw.BusyError):
                    writer.wal_checkpoint("main")
                    writer.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)
                    return True
                db.control.sleep(RETRY_S)
        finally:
            writer.set_busy_timeout(LOCK_TRY_MS)
    return False


def leave_empty(db: Database) -> None:
    """Do what the last to close a database does, where that was maintd. Call it with no connection open.

    A copy that is put over an idle file would be ruined by the frames of the old one.
    """
    if (lock := locks.held_by_another(db.path, locks.SHARED_BYTE)) and not holders.is_ours(lock.pid):
        return  # as after most probes, and cheaper than a look at every process
    with suppress(apsw.Error, MaintdError, OSError):
        if not (db.held() or db.replicated):
            with db.writer() as writer:
                value(writer, "SELECT 1 FROM sqlite_master LIMIT 1")
                writer.wal_checkpoint("main")
                writer.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)

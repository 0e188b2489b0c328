"""Whether a rollback journal is a crash's, or belongs to a writer whose locks do not reach us.

SQLite takes any journal without a lock beside it for a crash's, and rolls it back under a live writer.
"""

import fcntl
import signal
import sys
from pathlib import Path

from maintd.base import mounts
from maintd.sqlite import locks, raw


def sign_of_life(path: Path, *, seen_open: bool = False) -> Path | None:
    """The file that speaks for such a writer. `seen_open` settles it where the kernel will not say."""
    dot_lock = raw.sidecar(path, ".lock")
    # A plain file of that name is not SQLite's, and whoever shares a WAL has the usual locks.
    if dot_lock.is_dir() and not locks.held_by_another(raw.sidecar(path, "-shm"), locks.OPEN_BYTE):
        return dot_lock
    return raw.sidecar(path, "-journal") if _may_be_alive(path, seen_open) else None


def _may_be_alive(path: Path, seen_open: bool) -> bool:
    """One look is proof: a writer that does lock keeps its lock for as long as the journal has one header."""
    if not (header := raw.journal_header(path)):
        return False
    with raw.opened(path) as unlocked:
        if unlocked.xCheckReservedLock():  # as nearly always, and then no lock of ours gets in that writer's way
            return False
    if raw.journal_header(path) != header:  # its writer has just committed, and our lock could fail the next commit
        return False
    with raw.reading(path) as file:
        if file is None or file.xCheckReservedLock():
            return False
        is_open = mounts.is_shared(path) or _is_open(raw.sidecar(path, "-journal"))
        return (seen_open if is_open is None else is_open) and raw.journal_header(path) == header


def _is_open(journal: Path) -> bool | None:
    """Linux refuses a lease on a file that any process has open for writing. Only its owner and root may ask."""
    if sys.platform != "linux":
        return None
    try:
        with journal.open("rb", buffering=0) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # if somebody opens it now; the usual one would kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False

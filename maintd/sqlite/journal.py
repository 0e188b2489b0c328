"""Whether a rollback journal is a crash's, or belongs to a writer whose locks do not reach us.

SQLite takes any journal without a lock beside it for a crash's, and rolls it back under a live writer.
"""

import fcntl
import signal
import sys
from pathlib import Path

from maintd import mounts
from maintd.sqlite import raw


def sign_of_life(path: Path, *, seen_open: bool = False) -> Path | None:
    """The file that speaks for such a writer. `seen_open` settles it where the kernel will not say."""
    if (dot_lock := raw.sidecar(path, ".lock")).is_dir():  # a plain file of that name is not SQLite's
        return dot_lock
    return raw.sidecar(path, "-journal") if _may_be_alive(path, seen_open) else None


def _may_be_alive(path: Path, seen_open: bool) -> bool:
    if not raw.journal_header(path):
        return False
    # A writer that does lock cannot end its commit while we read, so if it has the journal it still has its lock.
    with raw.reading(path) as file:
        if file is None or not raw.journal_header(path):
            return False
        is_open = mounts.is_shared(path) or _is_open(raw.sidecar(path, "-journal"))
        return (seen_open if is_open is None else is_open) and not file.xCheckReservedLock()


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

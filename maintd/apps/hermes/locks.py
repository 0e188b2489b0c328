"""Hermes's lock files, which keep two repairs, rebuilds or prunes of one store apart."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from maintd.apps.base import Work
from maintd.apps.hermes.home import as_hermes_names_it
from maintd.base import files
from maintd.control import Control
from maintd.errors import BusyError, DeferredError

REPAIR, REBUILD, UPKEEP = ".repair.lock", ".fts_rebuild.lock", ".auto-maintenance.lock"
NEEDED: dict[Work, tuple[str, ...]] = {"prune": (UPKEEP,), "rebuild": (REPAIR, REBUILD), "repair": (REPAIR, REBUILD)}
PATIENCE_S = 3.0


@contextmanager
def holding(path: Path, work: Work, control: Control) -> Iterator[None]:
    with ExitStack() as stack:
        for suffix in NEEDED[work]:
            lock = _lock(path, suffix)
            if (descriptor := files.wait_for_lock(lock, PATIENCE_S, path, control.sleep)) is None:
                error = BusyError if work == "repair" else DeferredError
                raise error(f"Hermes is doing upkeep of its own: it holds {lock.name}.", "Try again later.")
            stack.callback(os.close, descriptor)
            if suffix != UPKEEP:
                # Hermes breaks the lock if the pid in the file is dead, so a stale one must not stay there.
                stack.callback(os.ftruncate, descriptor, 0)
                os.ftruncate(descriptor, 0)
                with suppress(OSError):
                    os.write(descriptor, json.dumps(_holder()).encode())
        yield


def _lock(path: Path, suffix: str) -> Path:
    return Path(f"{as_hermes_names_it(path)}{suffix}")


def _holder() -> dict[str, object]:
    """Without the namespace, a Hermes in a container would look for our pid in its own, and take us for dead."""
    record: dict[str, object] = {"pid": os.getpid(), "acquired_at": time.time()}
    with suppress(OSError):  # only Linux has them
        record["pidns"] = str(Path("/proc/self/ns/pid").stat().st_ino)
    return record


def repair_under_way(path: Path) -> bool:
    for suffix in (REPAIR, REBUILD):
        with suppress(FileNotFoundError, PermissionError), _lock(path, suffix).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:  # a share without locks, where nobody can hold one
                continue
    return False

"""The processes that were caught writing without a lock. Between transactions they look like any other."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from maintd.sqlite import journal, locks, raw

_WATCH_S = 0.3
_LOOK_S = 0.002

_caught: dict[Path, set[int]] = defaultdict(set)
_watched: dict[Path, set[int]] = {}


def caught(path: Path) -> set[int]:
    """Those that still run. What the caller adds or removes is remembered by this process."""
    _caught[path] = {pid for pid in _caught[path] if _runs(pid)}
    return _caught[path]


def _runs(pid: int) -> bool:
    with suppress(ProcessLookupError):
        os.getpgid(pid)
        return True
    return False


def watch(path: Path, pids: set[int], *, seen_open: bool) -> Path | None:
    """The sign of such a writer. One look misses a short transaction, so a new holder is watched for a while."""
    is_new = pids - _watched.get(path, set()) and not raw.Header.of(path).wal
    _watched[path] = pids
    deadline = time.monotonic() + (_WATCH_S if is_new else 0)
    while not (sign := journal.sign_of_life(path, seen_open=seen_open)):
        if time.monotonic() >= deadline or locks.held_by_another(path, locks.SHARED_BYTE):
            break
        time.sleep(_LOOK_S)
    return sign

"""Writing and deleting large work files without holding up the application's fsync."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maintd.base.files import sync

TRICKLE_S = 0.025
DISCARD_BYTES = 64_000_000

_trickled: set[Path] = set()


@contextmanager
def trickling(folder: Path) -> Iterator[None]:
    """Keep flushing the files under a work folder, and at the end discard them.

    Left to itself the kernel writes hundreds of megabytes at once, and the application's fsync queues behind them.
    """
    done = threading.Event()

    def flush() -> None:
        while not done.wait(TRICKLE_S):
            _each_file(folder, sync)

    thread = threading.Thread(target=flush, name="trickle", daemon=True)
    thread.start()
    _trickled.add(folder)
    try:
        yield
    finally:
        done.set()
        thread.join()
        _each_file(folder, discard)
        _trickled.discard(folder)


def _each_file(folder: Path, action: Callable[[Path], None]) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # files come and go, and none of them has to be durable
                action(Path(parent, name))


def discard(path: Path) -> None:
    """Delete a work file that is no longer open: under `trickling` in steps, as freeing gigabytes stalls fsync too."""
    if _trickled.intersection(path.parents):
        with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            status = os.fstat(file.fileno())
            # Under another name it may be somebody's data.
            for size in range(status.st_size - DISCARD_BYTES, 0, -DISCARD_BYTES) if status.st_nlink == 1 else ():
                file.truncate(size)
                os.fsync(file.fileno())
    path.unlink(missing_ok=True)

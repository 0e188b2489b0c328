"""One committed state of a live database, seen both through SQL and as raw pages."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from maintd.errors import AttentionError, BusyError, DeferredError
from maintd.points import walindex
from maintd.points.walindex import Position
from maintd.sqlite import faults, raw
from maintd.sqlite.connection import Connection, value
from maintd.sqlite.database import Database
from maintd.sqlite.lockfree import Still
from maintd.sqlite.pages.logs import FRAME_HEADER_BYTES

_TRIES = 500
_MAX_REFUSALS = 3
_STILL_LOOK_S = 0.01


@dataclass
class View:
    path: Path
    reader: Connection
    position: Position | None
    """None in rollback-journal mode."""
    page_count: int
    page: Callable[[int], bytes]
    """Short or empty where the file ends."""
    check: Callable[[], None]
    """Raises once we are asked to stop, or have kept the application waiting for too long."""


def damaged(path: Path, detail: str) -> AttentionError:
    return AttentionError(f"{path} is damaged: {detail}.", "No point was stored. Run `maintd repair`.")


@contextmanager
def viewing(db: Database) -> Iterator[View]:
    """Hold one read transaction. It keeps writers and checkpoints off every byte that the view reads."""
    if db.still:
        with _viewing_still(db, db.still) as view:
            yield view
        return
    refusals = 0
    for _ in range(_TRIES):
        before, begun = walindex.position(db.path), False
        try:
            with db.read() as reader:
                page_count = value(reader, "PRAGMA page_count")  # the first read takes the snapshot
                position, backfilled, begun = None, 0, True
                if value(reader, "PRAGMA journal_mode") == "wal":
                    _require_shared_index(db.path)
                    # SQLite does not say which commit it reads. It is this one only if none came in between.
                    backfilled = walindex.backfilled(db.path)
                    position = walindex.position(db.path)
                    if position is None or position != before:
                        continue
                with (
                    db.long_read(reader, "a capture") as stall,
                    _pages(db.path, value(reader, "PRAGMA page_size"), position, backfilled) as page,
                ):
                    yield View(db.path, reader, position, page_count, page, stall.check)
                return
        except faults.SqliteError as error:
            # A journal that is begun just as we look can pass for a hot one, which a reader may not roll back.
            refusals += 1
            if begun or refusals > _MAX_REFUSALS or faults.classify(error) is not faults.Fault.FORBIDDEN:
                raise
    raise BusyError(f"{db.path} is written to so often that no capture could begin.", "Try again later.")


@contextmanager
def _viewing_still(db: Database, still: Still) -> Iterator[View]:
    look_at = 0.0

    def check() -> None:
        nonlocal look_at
        db.control.check()
        if time.monotonic() >= look_at:
            still.require()
            look_at = time.monotonic() + _STILL_LOOK_S

    with db.read() as reader, db.long_read(reader, "a capture"), still.bytes_at() as read:
        size, page_count = value(reader, "PRAGMA page_size"), value(reader, "PRAGMA page_count")
        yield View(db.path, reader, None, page_count, lambda number: read(size, (number - 1) * size), check)


def _require_shared_index(path: Path) -> None:
    """Without write access SQLite may index the WAL in its own memory, and the file then says nothing."""
    if not os.access(raw.sidecar(path, "-shm"), os.W_OK):
        raise DeferredError(f"{path} cannot be captured: its -shm file is not writable.", "Run maintd as its owner.")


@contextmanager
def _pages(path: Path, size: int, position: Position | None, backfilled: int) -> Iterator[Callable[[int], bytes]]:
    with ExitStack() as stack:
        file = stack.enter_context(raw.opened(path))
        offsets = {}
        # Once every frame is backfilled our lock no longer keeps the WAL from starting over, so those are never read.
        if position and backfilled < position.frames:
            wal = stack.enter_context(walindex.opened_wal(path))
            frames = walindex.frame_headers(wal, position, backfilled + 1, position.frames)
            for number in range(backfilled + 1, position.frames + 1):
                written, _, salts = next(frames, (0, 0, None))
                if salts != position.salts:
                    raise damaged(path, f"frame {number} of its WAL is gone")
                offsets[written] = position.offset(number) + FRAME_HEADER_BYTES

        def page(number: int) -> bytes:
            if number in offsets:
                return os.pread(wal, size, offsets[number])
            return file.xRead(size, (number - 1) * size)

        yield page

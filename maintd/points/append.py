"""Adding a point to the log, under its lock. A kill leaves a partial folder or a torn tail, which readers pass over."""

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import BinaryIO

from xxhash import xxh3_64_digest

from maintd.base import files, units
from maintd.base.clock import now
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points import frames
from maintd.points.chain import OPEN, SEALED, Point, replay
from maintd.points.facts import Facts, Flat, flatten
from maintd.points.frames import Body, Edit
from maintd.points.log import PointLog, seal

_FRAME_BYTES = 1_000_000
_ENTRY_OVERHEAD_BYTES = 64
"""What an entry or a splice costs in memory while it waits for its frame."""
_SEGMENT_BYTES = 1_000_000
_CHAIN_S = 7 * units.DAY
_MIN_DELTA_BYTES = 4_000_000
"""Below this, deltas that outgrow a small base are still quick to replay."""
_MIN_POINT_BYTES = 512
"""A point counts as this large at least, since each takes time to replay however small it is."""


@dataclass
class ChainEnd:
    """The end of a chain, and the state that it stands for."""

    point: Point
    facts: Flat
    trees: dict[str, bytearray]
    """The hash of each entry."""
    checksum: int
    segment: int
    segment_bytes: int
    base_bytes: int
    delta_bytes: int = 0

    @classmethod
    def load(cls, log: PointLog, control: Control) -> "ChainEnd | None":
        """None unless the newest chain is whole, and was made here."""
        chain = next(reversed(log.chains()), None)
        if chain is None or log.is_closed(chain):
            return None
        try:
            closing = deque((found for found in chain.frames() if found[2].time_us), maxlen=1)
            if not closing:
                raise BadCopyError(f"{chain.path} holds no point.")
            segment, number, frame = closing[0]
            point = Point(chain, number, frame.time)
            facts, trees = replay(point, lambda entries: b"".join(map(xxh3_64_digest, entries)), control)
            base_bytes = files.size_of(chain.segment(0))
            tip = cls(point, flatten(facts), trees, frame.checksum, segment, frame.end, base_bytes)
            if not tip.is_current(log):
                seal(chain)
        except BadCopyError as error:
            log.note_damage(chain, error.cause)
            return None
        tip.delta_bytes = chain.size_bytes - base_bytes
        return tip

    def is_current(self, log: PointLog) -> bool:
        """Whether the log still ends here: no other capturer has added to it, and nobody has found it bad."""
        chain = self.point.chain
        sizes = [files.size_of(chain.segment(self.segment, suffix)) for suffix in (OPEN, SEALED)]
        return (
            log.chains()[-1:] == [chain]
            and not log.is_closed(chain)
            and sum(sizes) == self.segment_bytes
            and files.size_of(chain.segment(0)) == self.base_bytes
            and not any(chain.segment(self.point.number + 1, suffix).exists() for suffix in (OPEN, SEALED))
        )

    @property
    def wants_base(self) -> bool:
        age_s = abs((now() - self.point.chain.started_at).total_seconds())
        weight_bytes = max(self.delta_bytes, self.point.number * _MIN_POINT_BYTES)
        return age_s > _CHAIN_S or weight_bytes > max(self.base_bytes, _MIN_DELTA_BYTES)


class Appender:
    """Gathers one point's edits into frames. Without a tip, the point is the base of a new chain."""

    def __init__(self, log: PointLog, tip: ChainEnd | None, time: datetime, gentle: bool) -> None:
        """`gentle` flushes a large point as it is written, for which in rollback-journal mode commits would wait."""
        self.log = log
        self.tip = tip
        self.time = time
        self.gentle = gentle
        self.written_bytes = 0
        self._committed = False
        self._edits: list[Edit] = []
        self._waiting_bytes = 0
        self._file: BinaryIO | None = None
        self._start = 0
        self._checksum = self.tip.checksum if self.tip else 0
        self._chain = self.tip.point.chain if self.tip else self.log.next_chain(self.time)
        self._number = self._segment = self.tip.point.number + 1 if self.tip else 0

    def splice(self, tree: str, position: int, dropped: int, entry: bytes | None = None) -> None:
        """Positions in one tree must not fall."""
        if not self._edits or self._edits[-1].tree != tree:
            self._edits.append(Edit(tree, [], []))
        edit, put = self._edits[-1], 0
        if edit.splices and edit.splices[-1][0] + edit.splices[-1][2] == position:
            position, dropped_before, put = edit.splices.pop()
            dropped += dropped_before
        if entry is not None:
            edit.entries.append(entry)
            put += 1
        edit.splices.append((position, dropped, put))
        self._waiting_bytes += len(entry or b"") + _ENTRY_OVERHEAD_BYTES
        if self._waiting_bytes >= _FRAME_BYTES:
            self._write({}, None)

    def commit(self, facts: Facts, trees: dict[str, bytearray]) -> ChainEnd:
        """Close the point and flush it. If it equals the one before, nothing is written."""
        flat, before = flatten(facts), self.tip.facts if self.tip else {}
        changed = {key: value for key, value in flat.items() if key not in before or before[key] != value}
        if self.tip and not (changed or self._edits or self._file):
            return self.tip
        file = self._write(changed, self.time)
        file.flush()
        os.fsync(file.fileno())
        if not self.tip:
            files.sync(files.partial_of(self._chain.path))
            files.partial_of(self._chain.path).rename(self._chain.path)
            files.sync(self.log.folder)
        elif not self._start:
            files.sync(self._chain.path)
        self._committed = True
        point = Point(self._chain, self._number, self.time)
        tip = ChainEnd(point, flat, trees, self._checksum, self._segment, file.tell(), base_bytes=file.tell())
        if self.tip:
            tip.base_bytes, tip.delta_bytes = self.tip.base_bytes, self.tip.delta_bytes + self.written_bytes
        return tip

    def close(self) -> None:
        """Unless the point was committed, give back the space that it took."""
        if self._file:
            with suppress(OSError):  # what it still has to flush is unwanted
                self._file.close()
        if not self._committed:
            with suppress(OSError):
                self._take_back()

    def _take_back(self) -> None:
        if not self.tip:
            self.log.clear_partials()
        elif self._start:
            os.truncate(self._chain.segment(self._segment, OPEN), self._start)
        elif self._file:
            self._chain.segment(self._segment, OPEN).unlink()

    def _write(self, facts: Flat, time: datetime | None) -> BinaryIO:
        data, checksum = frames.pack(Body(self._edits, facts), time, self._checksum)
        files.need_space(self.log.folder, len(data), "a point")
        if self._file is None:
            self._file = self._open()
        if self.gentle:
            files.write_gently(self._file, data)
        else:
            self._file.write(data)
        self._checksum, self._edits, self._waiting_bytes = checksum, [], 0
        self.written_bytes = self._file.tell() - self._start
        return self._file

    def _open(self) -> BinaryIO:
        if self.tip is None:
            self.log.clear_partials()
            folder = files.make_folder(files.partial_of(self._chain.path), like=self.log.database)
            path = folder / self._chain.segment(0).name
        else:
            last = self._chain.segment(self.tip.segment, OPEN)
            if last.exists() and self.tip.segment_bytes < _SEGMENT_BYTES:
                self._segment, self._start = self.tip.segment, self.tip.segment_bytes
                return os.fdopen(os.open(last, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "ab")
            with suppress(FileNotFoundError):
                last.rename(self._chain.segment(self.tip.segment))
            path = self._chain.segment(self._number, OPEN)
        file = files.create(path, like=self.log.database)
        file.write(frames.heading(self._checksum))
        return file

"""Reading one chain: a folder that holds a base, then segments of deltas, each named for its first point."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from maintd.base import clock, files
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points import frames
from maintd.points.facts import Facts, Flat, unflatten
from maintd.points.frames import Edit, Frame

SEALED, OPEN = ".points", ".open"
TOKEN_BYTES = 8
"""In memory, a tree is a bytearray with a token for each entry: its hash, or where to find it."""
_NAME = re.compile(r"(?P<database>.+)-(?P<stamp>\d{8}T\d{6}Z)-(?P<serial>\d+)-(?P<key>[0-9a-f]{16})", re.DOTALL)
_SEGMENT = re.compile(r"(\d{8})\.(?:points|open)")
_FEW_SPLICES = 32
START_SLACK = timedelta(seconds=100)
"""How much earlier than its name says a chain may have a point. Each `forget` moves the name on by a second."""


@dataclass(frozen=True)
class Chain:
    path: Path
    database: str
    """The name of the database's file."""
    key: str
    """A hash of its path."""
    serial: int
    """Orders the chains of one database, whatever the clock has done."""
    started_at: datetime
    """To the second."""

    @classmethod
    def at(cls, path: Path) -> "Chain | None":
        if name := _NAME.fullmatch(path.name):
            with suppress(ValueError):
                started_at = clock.from_stamp(name["stamp"])
                return cls(path, name["database"], name["key"], int(name["serial"]), started_at)
        return None

    @property
    def based_by(self) -> datetime:
        """The first whole second at which it has a point."""
        return self.started_at + timedelta(seconds=1)

    def segment(self, first: int, suffix: str = SEALED) -> Path:
        return self.path / f"{first:08}{suffix}"

    def segments(self) -> list[int]:
        """The number of each one's first point. The base is 0."""
        names = map(_SEGMENT.fullmatch, os.listdir(self.path))  # noqa: PTH208  (there may be ten thousand)
        return sorted({int(name[1]) for name in names if name})

    def sealed_files(self) -> list[Path]:
        """They never change. Any first few of them restore to the points that they hold."""
        return sorted(self.path.glob(f"*{SEALED}"))

    @property
    def size_bytes(self) -> int:
        return sum(map(files.size_of, self.path.iterdir()))

    def frames(self, start: int = 0) -> Iterator[tuple[int, int, Frame]]:
        """Each frame from a segment on, after the numbers of its segment and its point. Raises where damage begins."""
        number, checksum = start, None if start else 0
        try:
            for first in sorted({start, *(first for first in self.segments() if first > start)}):
                if first != number:
                    raise BadCopyError(f"{self.segment(number)} is missing.")
                with self._open(first) as file:
                    for frame in frames.read(file, checksum, sealed=file.name.endswith(SEALED)):
                        yield first, number, frame
                        number += frame.time_us != 0
                        checksum = frame.checksum
        except OSError as error:
            raise BadCopyError(f"{error.filename or self.path} cannot be read: {error.strerror}.") from None

    def points(self, start: int = 0) -> Iterator["Point"]:
        return (Point(self, number, frame.time) for _, number, frame in self.frames(start) if frame.time_us)

    def _open(self, first: int) -> BinaryIO:
        # Sealing renames it, which may happen between any two of these.
        for suffix in (SEALED, OPEN):
            with suppress(FileNotFoundError):
                return self.segment(first, suffix).open("rb")
        return self.segment(first).open("rb")


@dataclass(frozen=True)
class Point:
    chain: Chain
    number: int
    time: datetime
    passed_over: str | None = field(default=None, compare=False)
    """Damage that the search for it met, behind which a later point may have lain. Tell the user."""


def describe(point: Point) -> Facts:
    """Far quicker than materialising it."""
    flat: Flat = {}
    for frame in _frames_of(point):
        if frame.time_us:
            flat |= frame.body().facts
    return unflatten(flat)


def replay(
    point: Point, tokens: Callable[[list[bytes]], bytes], control: Control
) -> tuple[Facts, dict[str, bytearray]]:
    """Fold the base and the deltas up to a point. `tokens` gives a token for each of some entries."""
    flat: Flat = {}
    trees: dict[str, bytearray] = defaultdict(bytearray)
    for frame in _frames_of(point):
        control.check()
        body = frame.body()
        for edit in body.edits:
            apply(edit, tokens(edit.entries), trees[edit.tree])
        flat |= body.facts
        if "trees" in body.facts:
            for name in trees.keys() - flat["trees"].keys():
                del trees[name]
    facts = unflatten(flat)
    if any(len(trees[name]) != count * TOKEN_BYTES for name, count in facts.entries.items()):
        raise BadCopyError(f"The rows in {point.chain.path} do not add up to their counts.")
    return facts, dict(trees)


def _frames_of(point: Point) -> Iterator[Frame]:
    for _, number, frame in point.chain.frames():
        yield frame
        if number == point.number and frame.time_us:
            return
    raise BadCopyError(f"{point.chain.path} ends before point {point.number:,}.")


def apply(edit: Edit, tokens: bytes, tree: bytearray) -> None:
    """Each splice moves all that follows it, so for many we set the rest aside and copy it back once."""
    taken = 0
    if len(edit.splices) <= _FEW_SPLICES:
        for position, dropped, put in edit.splices:
            fresh = tokens[taken : taken + put * TOKEN_BYTES]
            tree[position * TOKEN_BYTES : (position + dropped) * TOKEN_BYTES] = fresh
            taken += len(fresh)
        return
    start = edit.splices[0][0] * TOKEN_BYTES
    rest = memoryview(tree[start:])
    del tree[start:]
    for position, dropped, put in edit.splices:
        kept = position * TOKEN_BYTES - len(tree)
        tree += rest[:kept]
        tree += tokens[taken : taken + put * TOKEN_BYTES]
        rest = rest[kept + dropped * TOKEN_BYTES :]
        taken += put * TOKEN_BYTES
    tree += rest

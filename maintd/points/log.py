"""The chains in one folder. The files are the only index."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from maintd.base import clock, files
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points.chain import OPEN, Chain, Point


@dataclass(frozen=True)
class PointLog:
    """Holds nothing open. Reading takes no lock and creates nothing."""

    folder: Path
    database: Path
    is_closed: Callable[[Chain], bool] = lambda _chain: False
    """Whether the repository wants nothing added to a chain."""
    note_damage: Callable[[Chain, str], None] = lambda _chain, _cause: None
    next_serial: Callable[[], int] = lambda: 1

    def chains(self) -> list[Chain]:
        """Oldest first."""
        try:
            chains = list(filter(None, map(Chain.at, self.folder.iterdir())))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(chains, key=lambda chain: (chain.serial, chain.started_at))

    def points(self) -> Iterator[Point]:
        """Every one that can be restored, in the order in which they were captured."""
        for chain in self.chains():
            with suppress(BadCopyError):
                yield from chain.points()

    def find(self, moment: datetime | None = None) -> Point | None:
        """The last one captured, of those whose time is not after `moment`. All that it rests on has been checked."""
        damage = None
        for chain in reversed(self.chains()):
            point, its_damage = last_in(chain, moment)
            damage = its_damage or damage
            if point:
                return replace(point, passed_over=damage)
        return None

    def newest(self) -> Point | None:
        """As `find()`, but it reads only the last file, and so trusts the earlier ones until they are verified."""
        chains = self.chains()
        if chains and not self.is_closed(chains[-1]):
            with suppress(BadCopyError, FileNotFoundError):
                if points := list(chains[-1].points(max(chains[-1].segments(), default=0))):
                    return points[-1]
        return self.find()

    def kept(self) -> tuple[Point, Point] | None:
        """The first point and the last."""
        first, last = next(self.points(), None), self.newest()
        return (first, last) if first and last else None

    def seal(self, control: Control) -> None:
        """Close the segment that is being appended to, so that it can be sent."""
        if self.chains():
            with self.locked(control):
                for chain in self.chains():
                    with suppress(BadCopyError):  # for verification to report
                        seal(chain)

    @contextmanager
    def locked(self, control: Control) -> Iterator[None]:
        """Shut out every other writer of these chains."""
        lock = files.make_folder(self.folder, like=self.database) / ".lock"
        busy = f"Another maintd is capturing {self.database}."
        with files.locked(lock, busy, like=self.database, sleep=control.sleep):
            yield

    def next_chain(self, started_at: datetime) -> Chain:
        serial = max([self.next_serial(), *(chain.serial + 1 for chain in self.chains())])
        key = xxh3_64_hexdigest(os.fsencode(self.database))
        chain = Chain.at(self.folder / f"{self.database.name}-{clock.stamp(started_at)}-{serial}-{key}")
        assert chain
        return chain

    def clear_partials(self) -> None:
        """Under the lock: delete the chains that are half made or half removed."""
        for partial in self.folder.glob(f".*{files.PARTIAL}"):
            shutil.rmtree(partial)


def last_in(chain: Chain, moment: datetime | None) -> tuple[Point | None, str | None]:
    """The point that stood at `moment`, or the last, and any damage that ended the search."""
    points: list[Point] = []
    damage = None
    try:
        points += chain.points()
    except BadCopyError as error:
        damage = error.cause
    place = len(points) - 1 if moment is None else clock.standing_at([point.time for point in points], moment)
    return points[place] if place >= 0 else None, damage


def seal(chain: Chain) -> None:
    """Under the lock: cut off what a kill left after the last point, and give the open segment its final name."""
    first = max(chain.segments(), default=0)
    segment = chain.segment(first, OPEN)
    if chain.segment(first).exists():
        segment.unlink(missing_ok=True)  # a copy of the folder can hold it under both names
    elif segment.exists():
        end = max((frame.end for _, _, frame in chain.frames(first) if frame.time_us), default=0)
        if end:
            os.truncate(segment, end)
            files.sync(segment)
            segment.rename(chain.segment(first))
        else:
            segment.unlink()
        files.sync(chain.path)


def damage_in(chain: Chain, control: Control) -> str | None:
    try:
        for _ in chain.frames():
            control.check()
    except BadCopyError as error:
        return error.cause
    return None

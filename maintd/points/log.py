"""The chains of one database, as found in a folder. The files are the only index."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from maintd.base import files
from maintd.base.clock import now
from maintd.control import Control
from maintd.errors import BadCopyError, BusyError
from maintd.points.chain import OPEN, STAMP, Chain, Point

_LOCK_PATIENCE_S = 60.0


def all_chains(folder: Path) -> list[Chain]:
    """Of every database, oldest first."""
    try:
        chains = list(filter(None, map(Chain.at, folder.iterdir())))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(chains, key=lambda chain: (chain.serial, chain.started_at))


@dataclass(frozen=True)
class PointLog:
    """Holds nothing open. Reading takes no lock and creates nothing."""

    folder: Path
    database: Path
    shared: bool = False
    """The folder is a configured one, which databases of one name may share. The default moves with its database."""

    def chains(self) -> list[Chain]:
        """Oldest first."""
        return list(filter(self.is_ours, all_chains(self.folder)))

    def points(self) -> Iterator[Point]:
        """Every one that can be restored, in the order in which they were captured."""
        for chain in self.chains():
            with suppress(BadCopyError):
                yield from chain.points()

    def find(self, moment: datetime | None = None) -> Point | None:
        """The last one captured, of those whose time is not after `moment`. All that it rests on has been checked."""
        return find(reversed(self.chains()), moment)

    def newest(self) -> Point | None:
        """As `find()`, but it reads only the last file, and so trusts the earlier ones until `verify` objects."""
        chains = self.chains()
        if chains and not chains[-1].problem:
            with suppress(BadCopyError, FileNotFoundError):
                if points := list(chains[-1].points(max(chains[-1].segments(), default=0))):
                    return points[-1]
        return self.find()

    def kept(self) -> tuple[Point, Point] | None:
        """The first point and the last."""
        first, last = next(self.points(), None), self.newest()
        return (first, last) if first and last else None

    def verify(self, control: Control) -> dict[Chain, str | None]:
        """Check every byte, and give each chain's problem. After a bad chain the next capture starts a new one."""
        verdicts = {}
        for chain in self.chains():
            problem = _check(chain, control)
            if problem and os.access(self.folder, os.W_OK):
                with self.locked(control):  # a capture may have been cutting off a torn tail, or `expire` at work
                    if not chain.path.exists():
                        continue
                    problem = _check(chain, control)
            chain.set_verdict(problem)
            verdicts[chain] = problem
        return verdicts

    def seal(self, control: Control) -> list[Path]:
        """Close the segment that is being appended to. Returns every file to send off-site, in order."""
        if self.chains():
            with self.locked(control):
                for chain in self.chains():
                    with suppress(BadCopyError):  # for `verify` to report
                        seal(chain)
        return [file for chain in self.chains() for file in chain.sealed_files()]

    def expire(self, keep_s: float, max_bytes: int | None, control: Control) -> list[Chain]:
        """Remove the oldest chains, but never the newest good one. Returns those removed.

        Age counts back from the newest point, so nothing grows old while captures are refused.
        """
        if len(self.chains()) < 2:
            return []
        with self.locked(control):
            chains, newest = self.chains(), self.newest()
            if newest is None:
                return []
            horizon = min(now(), newest.time) - timedelta(seconds=keep_s)
            sizes = [chain.size_bytes for chain in chains]
            unwanted = []
            for at, (chain, following) in enumerate(pairwise(chains)):
                # A chain answers for every moment until the next one starts.
                if following.started_at > horizon and (max_bytes is None or sum(sizes[at:]) <= max_bytes):
                    break
                unwanted.append(chain)
            if not unwanted:
                return []
            good = next((chain for chain in reversed(chains) if not _check(chain, control)), chains[0])
            removed = [chain for chain in unwanted if chains.index(chain) < chains.index(good)]
            for chain in removed:
                _check(chain, control)  # refuses a newer format
                chain.path.rename(files.partial_of(chain.path))
            self.clear_partials()
            return removed

    @contextmanager
    def locked(self, control: Control) -> Iterator[None]:
        """Shut out every other writer of these chains."""
        files.make_folder(self.folder, like=self.database)
        descriptor = files.wait_for_lock(self.side_file("lock"), _LOCK_PATIENCE_S, self.database, control.sleep)
        if descriptor is None:
            raise BusyError(f"Another maintd is capturing {self.database}.", "Try again when it has finished.")
        try:
            yield
        finally:
            os.close(descriptor)

    def side_file(self, suffix: str) -> Path:
        """For what belongs with these chains."""
        return self.folder / f".{self._key if self.shared else self.database.name}.{suffix}"

    def next_chain(self, started_at: datetime) -> Chain:
        serial = 1 + max((chain.serial for chain in self.chains()), default=0)
        chain = Chain.at(self.folder / f"{self.database.name}-{started_at.strftime(STAMP)}-{serial}-{self._key}")
        assert chain
        return chain

    def clear_partials(self) -> None:
        """Under the lock: delete the chains that are half made or half removed."""
        for partial in self.folder.glob(f".*{files.PARTIAL}"):
            chain = Chain.at(partial.with_name(partial.name[1:].removesuffix(files.PARTIAL)))
            if chain and self.is_ours(chain):
                shutil.rmtree(partial)

    @property
    def _key(self) -> str:
        return xxh3_64_hexdigest(os.fsencode(self.database))

    def is_ours(self, chain: Chain) -> bool:
        return chain.database == self.database.name and (not self.shared or chain.key == self._key)


def find(newest_first: Iterable[Chain], moment: datetime | None) -> Point | None:
    """As `PointLog.find`. It takes no more of the chains than it needs."""
    damage = None
    for chain in newest_first:
        found = None
        try:
            for point in chain.points():
                if moment is None or point.time <= moment:
                    found = point
        except BadCopyError as error:
            damage = error.cause
        if found:
            return replace(found, passed_over=damage)
    return None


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


def _check(chain: Chain, control: Control) -> str | None:
    try:
        for _ in chain.frames():
            control.check()
    except BadCopyError as error:
        return error.cause
    return None

"""Whose off-site copies are whose. A remote's folder goes by name alone, and other machines and users may share it."""

import os
import shutil
import socket
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice, pairwise
from pathlib import Path
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_hexdigest

from maintd.base import files, units
from maintd.config import discovery
from maintd.control import Control
from maintd.errors import BadCopyError, UsageError
from maintd.points import Chain, describe
from maintd.points.log import find as find_in_chains
from maintd.repository import catalog, container, offsite, offsite_points, provenance, timeline
from maintd.repository.encryption import LockedError
from maintd.repository.offsite import RemoteCopy
from maintd.repository.provenance import Maker
from maintd.visit import Visit

_TAIL_BYTES = (1 << 18, container.MAX_MANIFEST_BYTES + container.TRAILER.size)
_read: WeakKeyDictionary[Control, dict[tuple[str | None, object], Maker]] = WeakKeyDictionary()
"""What one command has already fetched."""


@dataclass(frozen=True, order=True)
class Made:
    at: datetime
    serial: int


def label(maker: Maker) -> str:
    """As --host takes it, in full."""
    source = Path(maker[1])
    root = (
        source.parents[2]
        if source.name == discovery.STORE and source.parent.parent.name == "profiles"
        else source.parent
    )
    return f"{maker[0]}:{root.parent if root.name == '.hermes' else root}"


def fits(maker: Maker, wanted: str) -> bool:
    host, _, folder = wanted.strip().partition(":")
    return maker[0].casefold() == host.casefold() and Path(maker[1]).is_relative_to(folder or "/")


class Survey:
    """Who has backed up to one database's folder on the remote."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._target = target = visit.target
        self._read = _read.setdefault(visit.control, {})
        local = [copy for kind in offsite.KINDS for copy in catalog.backups(target, kind) if copy.manifest]
        self._twins = {(c.path.name, c.size_bytes): provenance.maker(c.manifest) for c in local if c.manifest}
        self._known = {(socket.gethostname(), str(target.path)), *self._twins.values()}
        self._began_here = min((copy.created_at for copy in local), default=None)
        self._tags = {provenance.tag(maker): maker for maker in self._known}
        self._unopened: set[str | None] = set()
        self._replaced_at: dict[Maker, datetime] = {}
        self.locked: LockedError | None = None
        """Set if the maker of some copy is not to be had without a key."""
        self.series: dict[Maker, list[Made]] = defaultdict(list)
        """The backups of each or, on a remote that has none, the chains."""
        for copy in sorted(offsite.copies(target, visit.control), key=lambda copy: copy.encrypted):
            if maker := self.maker(copy):
                self.series[maker].append(Made(copy.created_at, copy.serial))
        for chain in [] if self.series else offsite_points.chains(target, visit.control):
            if maker := self._maker_of_chain(chain):
                self.series[maker].append(Made(chain.started_at, chain.serial))

    def maker(self, copy: RemoteCopy) -> Maker | None:
        """None if it is damaged or locked."""
        key = (self._target.backup.offsite, copy)
        found = self._tags.get(copy.tag) if copy.tag else self._twins.get((copy.name, copy.size_bytes))
        if not (found := found or self._read.get(key)) and copy.tag not in self._unopened:
            try:
                found = self._read[key] = provenance.maker(self._manifest(copy))
            except BadCopyError:
                return None
            except LockedError as error:
                self.locked = self.locked or error
                self._unopened.add(copy.tag)
            finally:
                self._visit.scratch(copy.name).unlink(missing_ok=True)
        if found:
            self._tags[provenance.tag(found)] = found
        return found

    def _manifest(self, copy: RemoteCopy) -> container.Manifest:
        if copy.encrypted:
            return container.read_manifest(offsite.fetch(self._visit, copy))
        remote, file = offsite.remote_of(self._target, self._visit.control), self._visit.scratch(copy.name)
        for size_bytes in _TAIL_BYTES:
            file.unlink(missing_ok=True)
            with files.create(file) as out:
                out.write(remote.tail(copy.place, min(size_bytes, copy.size_bytes)))
            with suppress(BadCopyError):
                return container.read_manifest(file)
        return container.read_manifest(file)

    def _maker_of_chain(self, chain: Chain) -> Maker | None:
        key, folder = (self._target.backup.offsite, chain), self._visit.scratch("base")
        if key not in self._read:
            try:
                remote = offsite_points.RemoteChains(self._target, self._visit.control)
                remote.get(chain, files.make_folder(folder), only=chain.segment(0).name)
                if found := _described(replace(chain, path=folder)):
                    self._read[key] = found
            except LockedError as error:
                self.locked = self.locked or error
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        return self._read.get(key)

    def ours(self) -> set[Maker]:
        """This database and its earlier places. Raises UsageError where only a person can tell."""
        wanted = self._visit.control.host
        if wanted:
            found = {maker for maker in self.series if fits(maker, wanted)}
        else:
            found = {maker for maker in self.series if not self._is_anothers(maker)}
            if own := found & self._known:
                return self._known | self._forerunners(found - own, own)
        if self.locked and not (wanted and found):
            raise self.locked
        if len(found) > 1 or (self.series and not found) or (not wanted and any(map(self._ran_beside, found))):
            raise self._question(found or self.series.keys())
        earlier = {one for one in self.series for later in found if self._goes_on_as(one, later)}
        return found | earlier | (set() if wanted else self._known)

    def includes(self, ours: set[Maker], maker: Maker) -> bool:
        """Only an installation itself rotates backups away, so one that has none left went on under a new host name."""
        if not self.series:
            return not self._is_anothers(maker)
        return maker in ours or (maker not in self.series and maker[1] in {source for _, source in ours})

    def _is_anothers(self, maker: Maker) -> bool:
        return maker not in self._known and provenance.is_anothers(self._target, maker[1])

    def _ran_beside(self, maker: Maker) -> bool:
        """By the local copies, for a machine that has sent none of its own yet."""
        return self._began_here is not None and max(self.series[maker]).at >= self._began_here

    def _forerunners(self, others: set[Maker], own: set[Maker]) -> set[Maker]:
        """A machine that was replaced stopped before this one began. Two that ran side by side are not both ours."""
        began = min(made.at for maker in own for made in self.series[maker])
        ended = sorted((sorted(self.series[maker]), maker) for maker in others if max(self.series[maker]).at < began)
        in_turn = all(one[-1].at < following[0].at for (one, _), (following, _) in pairwise(ended))
        self._replaced_at = {maker: began for _, maker in ended if in_turn}
        return set(self._replaced_at)

    def outlived(self, chain: Chain) -> bool:
        """Whether it shows that a forerunner was none. By its backups alone, which are rare, it may seem so."""
        if self._replaced_at and (last := find_in_chains([chain], None)):
            with suppress(BadCopyError):
                facts = describe(last)
                return last.time > self._replaced_at.get((facts.host, facts.source), last.time)
        return False

    def _goes_on_as(self, earlier: Maker, later: Maker) -> bool:
        """As when a container is made again under another name, and keeps its files."""
        last, first = max(self.series[earlier]), min(self.series[later])
        return earlier[1] == later[1] and last.serial < first.serial and last.at <= first.at

    def _question(self, among: Collection[Maker]) -> UsageError:
        newest_first = sorted(((max(self.series[maker]).at, maker) for maker in among), reverse=True)
        choices = "; ".join(f"{host}:{source}, last at {units.when(at)}" for at, (host, source) in newest_first)
        return UsageError(
            f"It is not clear that any off-site copy of {self._target.name} is this database's. They are of {choices}.",
            "Say which with --host HOST or --host HOST:PATH, to `restore`.",
        )


def _described(chain: Chain) -> Maker | None:
    with suppress(BadCopyError):
        for base in islice(chain.points(), 1):
            facts = describe(base)
            return facts.host, facts.source
    return None


def own(visit: Visit, copies: list[RemoteCopy]) -> Iterator[RemoteCopy]:
    """Those that are this database's. A damaged one is let through, for whoever opens it to report."""
    if copies:
        survey = Survey(visit)
        ours = survey.ours()
        for copy in copies:
            maker = survey.maker(copy)
            if survey.includes(ours, maker) if maker else not copy.encrypted:
                yield copy


def chains(visit: Visit, moment: datetime | None) -> Iterator[Chain]:
    """This database's off-site chains that began by `moment`, newest first. Each is downloaded as it is asked for."""
    target = visit.target
    listed = [c for c in offsite_points.chains(target, visit.control) if moment is None or c.started_at <= moment]
    if listed:
        survey = Survey(visit)
        ours = survey.ours()
        here = set() if visit.control.host else {chain.path.name for chain in timeline.log_of(target).chains()}
        keys = {xxh3_64_hexdigest(os.fsencode(source)) for _, source in ours}
        for chain in listed:
            if chain.key in keys or chain.path.name in here:
                fetched = offsite_points.fetch(visit, chain)
                maker = _described(fetched)
                is_twin = chain.path.name in here and maker not in survey.series
                if (maker is None or is_twin or survey.includes(ours, maker)) and not survey.outlived(fetched):
                    yield fetched

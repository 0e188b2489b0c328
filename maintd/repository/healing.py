"""Reading the remote's copies, and replacing a bad copy on either side with its good twin.

None of it takes the run lock: a slow remote must not keep a probe or a repair waiting.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from maintd.base import files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, BusyError, MaintdError, UsageError
from maintd.points import Chain, frames
from maintd.points.chain import OPEN
from maintd.repository import catalog, container, encryption, offsite, offsite_points, provenance, timeline, verify
from maintd.repository.catalog import Backup, Kind
from maintd.repository.offsite import RemoteCopy
from maintd.repository.offsite_ledger import UNCHECKED, Ledger
from maintd.sqlite.faults import explain
from maintd.state import Record
from maintd.visit import Visit


@dataclass
class Report:
    read: int = 0
    """Backups, archives and chains, off-site."""
    unread: int = 0
    """Those that cannot be judged here: encrypted by another installation, or in a newer format."""
    bad: list[str] = field(default_factory=list)
    """Those that are damaged or lost there, and have stayed so."""
    gone: list[str] = field(default_factory=list)
    """Those that we sent, and that neither side has any more."""
    healed_here: list[str] = field(default_factory=list)
    healed_there: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why something could not be healed."""
    failure: MaintdError | None = None
    """What ended the work early."""


def _work_folder(target: Target) -> Path:
    return target.backup_dir / f".{target.name}.scrub-work"


def clear(target: Target) -> None:
    """What a killed scrub left."""
    if _work_folder(target).exists():
        with suppress(BusyError), offsite.locked(target):
            shutil.rmtree(_work_folder(target), ignore_errors=True)


class _Apart(Visit):
    """The usual work folder belongs to whoever has the run lock."""

    def scratch(self, name: str) -> Path:
        return files.make_folder(_work_folder(self.target), like=self.target.path) / name


def run(target: Target, control: Control, *, read_offsite: bool, heal: bool) -> Report:
    """Without `read_offsite`, the remote is asked only for what is bad here."""
    scrub = _Scrub(_Apart(target, control, Record()), heal)
    try:
        catalog.require_disk(target)
        files.make_folder(target.backup_dir, like=target.path)
        with offsite.locked(target):
            try:
                if heal:
                    scrub.heal_here()
                if read_offsite:
                    scrub.read_there()
            finally:
                shutil.rmtree(_work_folder(target), ignore_errors=True)
    except (MaintdError, OSError) as error:
        scrub.report.failure = explain(error, target.backup_dir)
    return scrub.report


class _Scrub:
    def __init__(self, visit: Visit, heal: bool) -> None:
        self._visit, self._target, self._control, self._heal = visit, visit.target, visit.control, heal
        self._log = timeline.log_of(visit.target)
        self.report = Report()

    def heal_here(self) -> None:
        for kind in offsite.KINDS:
            bad = [copy for copy in catalog.backups(self._target, kind) if verify.is_rotten(copy, self._control)]
            there = offsite.copies(self._target, self._control, kind) if bad else []
            for local in bad:
                twins = [copy for copy in there if offsite.is_twin(local, copy)]
                with self._healing(self._name(local)):
                    self._take(local, kind, twins)
        for chain, problem in self._log.verify(self._control).items():
            if problem:
                with self._healing(chain.path.name):
                    self._take_points(chain)

    def _name(self, local: Backup) -> str:
        """An archive can have the name of the backup that it was made from."""
        return str(local.path.relative_to(self._target.backup_dir))

    @contextmanager
    def _healing(self, name: str) -> Iterator[None]:
        """One that cannot be healed does not keep the others from it."""
        try:
            yield
        except encryption.LockedError as error:
            self.report.notes.append(f"{name} was not healed. {error}")
        except (BadCopyError, UsageError, FileNotFoundError):
            self.report.notes.append(f"{name} was not healed: there is no good copy of it on the other side.")

    def _take(self, local: Backup, kind: Kind, twins: list[RemoteCopy]) -> None:
        """A name proves nothing on a shared remote, so the manifest must agree too."""
        if not twins:
            raise FileNotFoundError
        fetched = offsite.fetch(self._visit, twins[0])
        try:
            found = container.unpack(fetched, None, self._control)
            claim = provenance.claims(self._target, [found])[provenance.maker(found)]
            same = found == local.manifest if local.manifest else claim is not provenance.Claim.ANOTHERS
            if not same or found.kind != kind or local.supersedes(found):
                raise BadCopyError(f"The off-site {local.path.name} is another copy.")
            self._replace(local.path, fetched)
        finally:
            fetched.unlink(missing_ok=True)
        local.set_verdict(None)
        self.report.healed_here.append(self._name(local))

    def _replace(self, path: Path, good: Path) -> None:
        files.need_space(path.parent, files.size_of(good), f"healing {path.name}")
        with files.publishing(path, self._target.path) as partial, good.open("rb") as source, partial.open("wb") as out:
            while chunk := source.read(container.CHUNK_BYTES):
                files.write_gently(out, chunk)

    @contextmanager
    def _fetched(self, chain: Chain) -> Iterator[Chain]:
        folder = self._visit.scratch("points")
        try:
            yield offsite_points.fetch(self._visit, chain, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _take_points(self, chain: Chain) -> None:
        """File by file, so that a chain which is damaged on both sides, in different places, is made whole."""
        with self._fetched(chain) as theirs:
            for good in theirs.sealed_files():
                ours = chain.path / good.name
                if not (ours.with_suffix(OPEN).exists() or self._reads(ours)) and self._reads(good):
                    with self._log.locked(self._control):
                        self._replace(ours, good)
        if problem := self._log.verify(self._control).get(chain):
            raise BadCopyError(problem)
        self.report.healed_here.append(chain.path.name)

    def _reads(self, segment: Path) -> bool:
        with suppress(BadCopyError, OSError), segment.open("rb") as file:
            count = 0
            for _ in frames.read(file, None if int(segment.stem) else 0, sealed=True):
                self._control.check()
                count += 1
            return count > 0
        return False

    def read_there(self) -> None:
        for kind in offsite.KINDS:
            self._read_copies(kind)
        here = {chain.path.name: chain for chain in self._log.chains()}
        for chain in here.values():
            self._read_points(chain)
        for chain in offsite_points.chains(self._target, self._control):
            if chain.path.name not in here:
                self._read_points_only_there(chain)

    def _read_copies(self, kind: Kind) -> None:
        here, there = catalog.backups(self._target, kind), offsite.copies(self._target, self._control, kind)
        for copy in there:
            intact = None
            with suppress(UsageError):
                intact = offsite.is_intact(self._visit, copy)
            if intact is None:
                self.report.unread += 1
                continue
            self.report.read += 1
            if not intact:
                twin = next((local for local in here if offsite.is_twin(local, copy)), None)
                self._give(copy.place.removeprefix(f"{self._target.name}/"), twin, copy)
        sent = [place for place, size in Ledger(self._target).sizes.items() if size != UNCHECKED]
        for local in here:
            was_sent = any(place.startswith(f"{self._target.name}/{self._name(local)}") for place in sent)
            if was_sent and not any(offsite.is_twin(local, copy) for copy in there):
                self._give(self._name(local), local, None)
        self._note_gone(kind, set(sent) - {copy.place for copy in there})

    def _note_gone(self, kind: Kind, missing: set[str]) -> None:
        """Nothing brings these back, so with `heal` they are told once, and then struck from the ledger."""
        for place in sorted(missing):
            name = place.removeprefix(f"{self._target.name}/")
            local = self._target.backup_dir / (name.rpartition(catalog.SUFFIX)[0] + catalog.SUFFIX)
            if local.parent == catalog.folder(self._target, kind) and not local.exists():
                self.report.gone.append(name)
                if self._heal:
                    Ledger(self._target).drop(place)

    def _give(self, name: str, local: Backup | None, bad: RemoteCopy | None) -> None:
        if self._heal:
            with self._healing(f"The off-site {name}"):
                if local is None:
                    raise FileNotFoundError
                inherited = not local.ours and bad is not None and bad.place not in Ledger(self._target).sizes
                sent = offsite.send_again(self._target, self._control, local, bad)
                if inherited:  # rotation removes what the ledger lists
                    Ledger(self._target).drop(sent.place)
                self.report.healed_there.append(name)
                return
        self.report.bad.append(name)

    def _read_points(self, chain: Chain) -> None:
        """They are compared with ours, unless ours are bad, or it was not we who sent them."""
        if chain.fetched_mark.exists() or not self._chain_reads(chain):
            if chain.path.exists():
                self._read_points_only_there(chain)
            return
        with suppress(FileNotFoundError):  # expired meanwhile
            damaged = offsite_points.damaged(self._visit, chain)
            self.report.read += 1
            if damaged and self._heal:
                offsite_points.send_again(self._target, self._control, chain, damaged)
                self.report.healed_there.append(chain.path.name)
            elif damaged:
                self.report.bad.append(chain.path.name)

    def _read_points_only_there(self, chain: Chain) -> None:
        try:
            with self._fetched(chain) as theirs:
                if theirs.sealed_files():
                    self.report.read += 1
                    if not self._chain_reads(theirs):
                        self.report.bad.append(chain.path.name)
        except UsageError:
            self.report.unread += 1

    def _chain_reads(self, chain: Chain) -> bool:
        with suppress(BadCopyError):
            for _ in chain.frames():
                self._control.check()
            return True
        return False

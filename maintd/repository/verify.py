"""Proof that every copy can be used, and replacing a bad one on either side with its good twin. No run lock."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from maintd.base import files
from maintd.errors import BadCopyError, UsageError
from maintd.points import frames
from maintd.points.chain import OPEN
from maintd.points.log import damage_in
from maintd.repository import container, mirror
from maintd.repository.copy import KINDS, SENT, Copy, owner_of
from maintd.repository.encryption import LockedError
from maintd.repository.rclone import RefusedError
from maintd.repository.repository import Repository


@dataclass
class Report:
    here: list[Copy] = field(default_factory=list)
    bad: dict[Copy, str] = field(default_factory=dict)
    """Those that are bad on this machine, and have stayed so."""
    unjudged: list[str] = field(default_factory=list)
    """The causes among those that no note remembers: a share may come back, and bad copies are rotated away."""
    healed_here: list[str] = field(default_factory=list)
    read: int = 0
    """Off-site, as are the rest."""
    unread: int = 0
    """Those that cannot be judged here: encrypted by another installation, in cold storage, or in a newer format."""
    bad_there: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    """Those that we sent, and that neither side has any more."""
    healed_there: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why something could not be healed."""


def label(copy: Copy) -> str:
    """An archive can have the name of the backup that it was made from."""
    return copy.key if copy.kind == "archive" else copy.name


def is_rotten(repository: Repository, copy: Copy) -> bool:
    """Of a backup or archive on this machine. It reads every byte, and needs no room."""
    try:
        container.unpack(copy.file, None, repository.control)
    except (FileNotFoundError, UsageError):  # rotated away meanwhile, or in a newer format
        return False
    except (BadCopyError, OSError):
        return True
    return False


class Verification:
    """Call `here`, and then any of the others."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.report = Report()

    def here(self) -> None:
        self._repository.require_disk()
        self.report.here = self._repository.local(*SENT)
        for copy in self.report.here:
            if problem := self._problem(copy):
                self.report.bad[copy] = problem

    def _problem(self, copy: Copy) -> str | None:
        """Of the chains, only the newest is also made into a database."""
        repository, plain = self._repository, self._repository.scratch("verify.db")
        is_newest = copy == next(other for other in self.report.here if other.kind == copy.kind)
        try:
            if copy.kind == "points" and ((problem := repository.verify_chain(copy)) or not is_newest):
                return problem
            repository.open(copy, plain)
        except BadCopyError as error:
            if copy.file.exists():
                repository.set_verdict(copy, error.cause)
                return error.cause
        except (UsageError, OSError) as error:
            cause = (
                error.cause if isinstance(error, UsageError) else f"{copy.file} could not be read: {error.strerror}."
            )
            self.report.unjudged.append(cause)
            return cause
        return None

    def heal_here(self) -> None:
        """The remote is asked only if something is bad."""
        listed = self._repository.copies(*SENT, offsite=True) if self.report.bad else []
        for copy in [copy for copy in listed if copy in self.report.bad]:
            with self._healing(label(copy)):
                self._take(copy)
                if self._problem(replace(copy, problem=self.report.bad[copy])):
                    raise BadCopyError("It is still bad.")
                del self.report.bad[copy]
                self.report.healed_here.append(label(copy))

    @contextmanager
    def _healing(self, name: str) -> Iterator[None]:
        """One that cannot be healed does not keep the others from it."""
        try:
            yield
        except LockedError as error:
            self.report.notes.append(f"{name} was not healed. {error}")
        except (BadCopyError, UsageError, FileNotFoundError):
            self.report.notes.append(f"{name} was not healed: there is no good copy of it on the other side.")

    def _take(self, copy: Copy) -> None:
        repository = self._repository
        if not copy.offsite:
            raise FileNotFoundError
        twin = repository.fetched(copy)
        try:
            if copy.kind == "points":
                self._take_segments(copy, twin)
                return
            found, rewritten = (
                container.unpack(twin.file, None, repository.control),
                repository.notes().of(copy.key).rewritten,
            )
            if found.kind != copy.kind or copy.manifest not in (None, found) or rewritten not in (None, found.sha256):
                raise BadCopyError(f"The off-site {copy.name} is another copy.")
            files.copy(twin.file, copy.file)
        finally:
            mirror.discard(twin)

    def _take_segments(self, copy: Copy, twin: Copy) -> None:
        """File by file, so that a chain which is damaged on both sides, in different places, is made whole."""
        for good in twin.files().values():
            ours = copy.file / good.name
            if not (ours.with_suffix(OPEN).exists() or self._reads(ours)) and self._reads(good):
                with self._repository.points.locked(self._repository.control):
                    files.copy(good, ours)

    def _reads(self, segment: Path) -> bool:
        with suppress(BadCopyError, OSError), segment.open("rb") as file:
            return sum(1 for _ in frames.read(file, None if int(segment.stem) else 0, sealed=True)) > 0
        return False

    def there(self, *, heal: bool) -> None:
        """Read every copy on the remote. Healing also sends what it has lost, and what it has under other keys."""
        repository, report = self._repository, self.report
        with repository.mirror.locked() if repository.exists else nullcontext():
            if repository.exists:
                repository.mirror.reconcile()
            listed = [copy for copy in repository.copies(*SENT, offsite=True) if copy.offsite]
            lost = self._lost()
            for copy in listed:
                damaged = self._damaged_there(copy)
                report.read += damaged is not None
                report.unread += damaged is None
                if names := {*(damaged or ()), *lost.pop(copy.key, ())}:
                    self._give(copy, names, heal)
            here = {copy.key: copy for copy in repository.local(*SENT)}
            for key, names in lost.items():
                if key in here:
                    self._give(here[key], names, heal)
                else:
                    self._note_gone(key, names, heal)
            if heal and repository.exists:
                report.unsent += repository.mirror.send(thorough=True).troubles

    def _lost(self) -> dict[str, set[str]]:
        """The files that the remote has lost, by the key of their copy."""
        found: dict[str, set[str]] = {}
        for entry in self._repository.mirror.log.entries.values():
            if entry.state == "lost" and (owner := owner_of(entry.name)):
                key = entry.name if KINDS[owner[0]].parts is None else entry.name.rpartition("/")[0]
                found.setdefault(key, set()).add(entry.name)
        return found

    def _note_gone(self, key: str, names: set[str], heal: bool) -> None:
        """Nothing brings it back, so with `heal` it is told once, and then struck from the log."""
        self.report.gone.append(key)
        log = self._repository.mirror.log
        if heal:
            log.drop([entry.place for entry in log.entries.values() if entry.name in names])

    def _damaged_there(self, copy: Copy) -> list[str] | None:
        """The names of its bad files. None if that cannot be told."""
        repository = self._repository
        try:
            if (damaged := repository.mirror.damaged(copy)) is not None:
                return damaged
            twin = repository.fetched(copy)
        except (UsageError, RefusedError):
            return None
        except BadCopyError:
            return [file.name for file in copy.offsite]
        try:
            if copy.kind == "points":
                is_bad = damage_in(twin.chain, repository.control) is not None
            else:
                is_bad = is_rotten(repository, twin)
        except UsageError:
            return None
        finally:
            mirror.discard(twin)
        return [file.name for file in copy.offsite] if is_bad else []

    def _give(self, copy: Copy, names: set[str], heal: bool) -> None:
        if heal:
            with self._healing(f"The off-site {label(copy)}"):
                sources = {name: file for name, file in copy.files().items() if name in names}
                if len(sources) < len(names) or copy in self.report.bad:
                    raise FileNotFoundError
                self._repository.mirror.replace(copy, sources)
                self.report.healed_there.append(label(copy))
                return
        self.report.bad_there.append(label(copy))

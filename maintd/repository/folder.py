"""A repository's folder on this machine: listing its copies, adding one, noting things, and removing what is due."""

import hashlib
import os
import shutil
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from maintd import __version__, state
from maintd.base import clock, files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, MaintdError, UsageError
from maintd.points.chain import Chain
from maintd.points.log import PointLog, damage_in
from maintd.repository import container, identity, keep, notes
from maintd.repository.container import Manifest
from maintd.repository.copy import KINDS, SUFFIX, Copy, Kind, Label, named, newest_first
from maintd.repository.identity import Found, Identity
from maintd.repository.notes import Notes, Usual
from maintd.repository.upgrade import local as upgrade

_HEADROOM_IN_DATABASES = 3
"""What points leave free: a backup needs a work copy and its result, and a restore a raw copy and two more."""
_POINTS_SHARE_OF_FREE = 0.1
"""What they may have on a disk that is short anyway, where giving it up would help nobody."""


class Folder:
    """Reading takes no lock and creates nothing. The folder is made when the first thing is stored."""

    def __init__(self, target: Target, control: Control) -> None:
        self.target = target
        self.control = control
        self._found: list[Found] | None = None
        self.placed: str | None = None
        """Set once this object has made the repository beside the database: why."""

    def look_again(self) -> None:
        self._found = None

    @property
    def _repositories(self) -> list[Found]:
        if self._found is None:
            self._found = [*identity.of(self.target), *upgrade.waiting(self.target)]
        return self._found

    @property
    def _own(self) -> Found | None:
        return identity.current(self.target, [one for one in self._repositories if one.only is None])

    @property
    def exists(self) -> bool:
        return self._own is not None

    @property
    def folder(self) -> Path:
        """Until it exists, a path that does not, in the place where it will be."""
        own = self._own
        return own.folder if own else identity.place_for_new(self.target)[0] / self.target.name / "new"

    @property
    def place(self) -> Path:
        """For messages: the folder or, until it exists, its parent."""
        return self.folder if self.exists else identity.place_for_new(self.target)[0]

    @property
    def identity(self) -> Identity | None:
        own = self._own
        return identity.read(own.folder) if own else None

    @property
    def earlier(self) -> list[Found]:
        """The repositories that the database had under another `backup.dir`. They are read, and never rotated."""
        own = self._own
        return [one for one in self._repositories if one is not own]

    def require_disk(self) -> None:
        identity.require_disk(self.target, self.folder)

    def prepare(self, kind: Kind = "backup") -> Path:
        """Make sure that the repository exists and can be written to. Returns the folder for that kind."""
        target = self.target
        self.require_disk()
        try:
            if not self.folder.is_dir():
                self._create()
            place = files.make_folder(self.folder / KINDS[kind].folder, like=target.path)
            if not os.access(place, os.W_OK):
                raise PermissionError(0, "it is read-only")
            stored = self.identity or self._own_identity()
            current = identity.as_it_is(stored, target)
            current.earlier = sorted(
                {*stored.earlier, *(identity.path_text(one.folder) for one in self.earlier if one.only is None)}
            )
            if current != self.identity:
                identity.write(self.folder, current)
        except OSError as error:
            raise MaintdError(
                f"Cannot write to the backup folder {self.place}: {error.strerror}.",
                "Make it a writable folder, or set backup.dir to another.",
            ) from None
        identity.remember(target, self.folder)
        identity.note_disk(target, self.folder)
        return place

    def _own_identity(self) -> Identity:
        """As it was when the repository was found, for when its file has gone since."""
        assert self._own
        return self._own.identity

    def _create(self) -> None:
        parent, reason = identity.place_for_new(self.target)
        with identity.creating_in(parent, self.target):
            self.look_again()  # another process may have come first
            if not self.exists:
                with identity.drafting(parent, identity.new(self.target), self.target):
                    self.placed = reason
        self.look_again()

    def take_new_id(self) -> None:
        """For a clone. Its folder here keeps its name, and that on the remote is a new one."""
        made = identity.new(self.target)
        made.installation, before = identity.installation(self.target, anew=True), self._own_identity()
        made.earlier, made.earlier_paths = before.earlier, before.earlier_paths
        identity.write(self.folder, made)

    def local(self, *kinds: Kind) -> list[Copy]:
        """Those on this machine, newest first. Of every kind unless some are named."""
        return newest_first(copy for kind in kinds or KINDS for copy in self._listed(kind))

    def newest_backup(self) -> Copy | None:
        """The newest good one. It reads no more manifests than it must."""
        newest = (next((c for c in self._in(one, "backup") if c.good), None) for one in self._repositories)
        return max(filter(None, newest), key=lambda copy: copy.taken_at, default=None)

    def _listed(self, kind: Kind) -> Iterator[Copy]:
        for repository in self._repositories:
            yield from self._in(repository, kind)

    def _in(self, repository: Found, kind: Kind) -> Iterator[Copy]:
        place = repository.folder / KINDS[kind].folder
        try:
            names = os.listdir(place)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return
        noted, paths = notes.read(repository.folder), {repository.identity.path, *repository.identity.earlier_paths}
        inherited = "" if repository is self._own else str(repository.folder)
        for bare in newest_first(filter(None, (named(kind, name) for name in names))):
            if repository.only is not None and bare.key not in repository.only:
                continue
            note = noted.of(bare.key)
            elsewhere = inherited or ("noted" if note.inherited and kind != "points" else "")
            with suppress(FileNotFoundError):  # it has just been removed
                copy = _described(replace(bare, path=place / bare.name, problem=note.problem, inherited=elsewhere))
                if kind == "backup" and copy.manifest and copy.manifest.source not in paths:  # put there by hand
                    copy = replace(copy, problem=f"It is a copy of {copy.manifest.source}.", inherited="another's")
                yield copy

    def notes(self) -> Notes:
        return notes.read(self.folder)

    def changing_notes(self, copy: Copy | None = None) -> AbstractContextManager[Notes]:
        """Those of the repository in which `copy` lies. With no repository yet, changes are dropped."""
        holding = (
            one.folder for one in self.earlier if copy and one.only is None and copy.inherited == str(one.folder)
        )
        folder = next(holding, self.folder)
        return notes.changing(folder) if folder.is_dir() else nullcontext(Notes(notes.FORMAT))

    def set_verdict(self, copy: Copy, problem: str | None) -> None:
        """Remember how a local copy's verification ended."""
        with suppress(OSError), self.changing_notes(copy) as noted:
            note = noted.on(copy.key)
            if note.problem != problem:
                note.problem, note.failed_at = problem, clock.now() if problem else None

    def next_container(
        self,
        kind: Literal["backup", "archive"],
        *,
        created_at: datetime | None = None,
        label: Label | None = None,
        **details: Any,
    ) -> tuple[Path, Manifest]:
        """Where the next backup or archive goes, and its manifest so far. Under the run lock."""
        target, place = self.target, self.prepare(kind)
        self.clear_partials(kind)
        serial, created_at = self.next_serial(kind), created_at or clock.now()
        manifest = Manifest(
            kind=kind,
            serial=serial,
            created_at=created_at,
            database=target.name,
            source=identity.path_text(target.path),
            host=socket.gethostname(),
            maintd_version=__version__,
            **details,
        )
        return place / f"{target.name}-{clock.stamp(created_at)}-{serial}{label or ''}{SUFFIX}", manifest

    def next_serial(self, kind: Kind) -> int:
        """Past every one that was ever given here, so that a copy which only the remote still has is the older."""
        with self.changing_notes() as noted:
            serial = 1 + max([noted.serials.get(kind, 0), *(copy.serial for copy in self.local(kind))])
            noted.serials[kind] = serial
        return serial

    def clear_partials(self, kind: Kind) -> None:
        """What a killed run left. Only under the lock that the writers of that kind take."""
        for repository in self._repositories:
            for partial in (repository.folder / KINDS[kind].folder).glob(f".*{files.PARTIAL}"):
                if named(kind, partial.name[1:].removesuffix(files.PARTIAL)):
                    _delete(partial)

    @property
    def points(self) -> PointLog:
        """The chains to which captures go."""
        folder = self.folder / KINDS["points"].folder
        return PointLog(folder, self.target.path, self._is_closed, self._chain_failed, self._next_chain_serial)

    def _is_closed(self, chain: Chain) -> bool:
        note = self.notes().of(f"points/{chain.path.name}")
        return bool(note.problem or note.closed or note.inherited)

    def _chain_failed(self, chain: Chain, problem: str) -> None:
        self.set_verdict(Copy("points", chain.path.name, chain.serial, chain.started_at, path=chain.path), problem)

    def _next_chain_serial(self) -> int:
        return self.next_serial("points")

    def verify_chain(self, copy: Copy) -> str | None:
        """Read every byte, and remember the verdict. After a bad chain the next capture starts a new one."""
        problem = damage_in(copy.chain, self.control)
        if problem and os.access(copy.file.parent, os.W_OK):
            with self.points.locked(self.control):  # a capture may have been cutting off a torn tail
                problem = damage_in(copy.chain, self.control) if copy.file.exists() else None
        self.set_verdict(copy, problem)
        return problem

    @contextmanager
    def captures_paused(self) -> Iterator[None]:
        """Wait for a capture under way, and keep the next from opening the database."""
        log = self.points
        with log.locked(self.control) if log.folder.is_dir() else nullcontext():
            yield

    def begin_era(self) -> None:
        """Take the database as it is now for where history stands. A capture under way still belongs to the old era."""
        with suppress(OSError), self.changing_notes() as noted:
            noted.era, noted.stopped = time.time_ns(), None

    def observe(self, *, record: bool = True) -> Notes:
        """The notes, brought up to date with the clock and the settings. Ask it before deciding what to delete."""
        if record:
            with suppress(OSError), self.changing_notes() as noted:
                return self._observed(noted)
        return self._observed(self.notes())

    def _observed(self, noted: Notes) -> Notes:
        noted.clock = clock.read(noted.clock)
        if _is_meant(noted.usual, self.target):
            noted.usual = self.usual()
        keys = keys_digest(self.target)
        if self.target.backup.offsite and noted.keys != keys:  # one key must open a whole chain
            noted.keys = keys
            for chain in self.points.chains()[-1:]:
                noted.on(f"points/{chain.path.name}").closed = True
        return noted

    def usual(self) -> Usual:
        file = self.target.settings_file
        return Usual(identity.path_text(file) if file else None, keep.rules_of(self.target))

    def situation(self, noted: Notes) -> keep.Situation:
        """`noted` come from `observe`."""
        assert noted.clock
        newest = self.points.newest()
        return keep.Situation(
            now=noted.clock.trusted,
            last_point_at=newest.time if newest else None,
            database_bytes=files.size_of(self.target.path),
            in_use={folder.name for folder in state.load(self.target).wanted_copies},
        )

    def lacking_bytes(self) -> int:
        """How far the disk is from having room for the application, the next backup and a restore."""
        wanted = _HEADROOM_IN_DATABASES * files.size_of(self.target.path) + files.RESERVE_BYTES
        return wanted - files.free_bytes(self.folder)

    def reasons(self, copies: list[Copy], noted: Notes) -> keep.Reasons:
        """Why each of the local `copies` stays, of those that do."""
        points_bytes = sum(copy.size_bytes for copy in copies if copy.kind == "points" and not copy.inherited)
        room_bytes = max(
            points_bytes - self.lacking_bytes(), int(_POINTS_SHARE_OF_FREE * files.free_bytes(self.folder))
        )
        situation = replace(self.situation(noted), room_for_points_bytes=room_bytes)
        return keep.keep(copies, keep.rules_of(self.target), noted, situation)

    def tidy(self, *kinds: Kind) -> list[Copy]:
        """Remove the copies of these kinds that `keep` gives no reason for, and return them."""
        if not self.exists:
            return []
        due = self._due(kinds)
        if any(copy.kind == "points" for copy in due):
            for chain in self.local("points"):  # what stays must be good, and a newer format is refused here
                if not chain.inherited and not self.verify_chain(chain) and chain not in due:
                    break
            due = self._due(kinds)
        for copy in due:
            self.remove(copy)
        return due

    def _due(self, kinds: Collection[Kind]) -> list[Copy]:
        noted, copies = self.observe(), self.local()
        staying = self.reasons(copies, noted)
        return [copy for copy in copies if copy.kind in kinds and copy not in staying]

    def remove(self, copy: Copy) -> None:
        """For `tidy`, and for whoever has just put a proven replacement beside it."""
        with self.captures_paused() if copy.kind == "points" else nullcontext(), suppress(FileNotFoundError):
            if copy.kind == "points":
                damage_in(copy.chain, self.control)  # refuses a newer format
            _delete(copy.file.rename(files.partial_of(copy.file)))
        with suppress(OSError), self.changing_notes(copy) as noted:
            if not (noted.of(copy.key).falls or noted.of(copy.key).incident):
                noted.copies.pop(copy.key, None)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _described(copy: Copy) -> Copy:
    if KINDS[copy.kind].parts is not None:
        return replace(copy, size_bytes=sum(map(files.size_of, copy.file.iterdir())))
    copy = replace(copy, size_bytes=copy.file.stat().st_size)
    try:
        manifest = container.read_manifest(copy.file)
    except BadCopyError as error:
        return replace(copy, problem=error.cause)
    except FileNotFoundError:
        raise
    except (UsageError, OSError) as error:  # a newer format, or a share that may come back
        cause = error.cause if isinstance(error, UsageError) else f"{copy.file} cannot be read: {error.strerror}."
        return replace(copy, problem=cause, inherited=copy.inherited or "unread")
    return replace(copy, manifest=manifest, taken_at=manifest.created_at)


def _is_meant(usual: Usual | None, target: Target) -> bool:
    """Whether these settings take the usual ones' place. Those of a run under sudo, or without its --config, do not."""
    if usual is None or usual.file is None:
        return True
    file = target.settings_file
    return file is not None and (identity.path_text(file) == usual.file or not os.path.lexists(usual.file))


def keys_digest(target: Target) -> str:
    keys = sorted(target.backup.encrypt_to)
    return hashlib.sha256(" ".join(keys).encode()).hexdigest()[:12] if keys else ""

"""The one record for everything that holds a user's text, and the table of its kinds.

A copy's name says its kind, time and serial, so the same code lists a folder here and one on a remote.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from maintd.base import clock, units
from maintd.points.chain import SEALED, Chain, Point, describe
from maintd.repository.container import Manifest

FileKind = Literal["files", "content", "secrets"]
"""The application's other files: a list of them, a pack of their contents, and a pack of those that are keys."""
Kind = Literal["backup", "archive", "points", "raw", "file", FileKind]
"""A "file" lies in no repository: the application made it, or a person named it."""
PACKS: tuple[Kind, ...] = ("content", "secrets")
FILE_KINDS: tuple[Kind, ...] = ("files", *PACKS)
BEFORE_UPGRADE = "before-upgrade"
LABEL_PATTERN = r"\w[\w.-]*"
FILES_SUFFIX = ".sqlite.zst"
SUFFIX = ".db.zst"
ENCRYPTED = ".age"
_BATCH_BYTES = 64_000_000
_DATED = rf".+-(?P<stamp>{clock.STAMP_PATTERN})"


@dataclass(frozen=True)
class Form:
    """How the copies of one kind are stored."""

    folder: str
    """In the repository."""
    name: re.Pattern[str]
    parts: str | None = None
    """Set if each is a folder: how the names end of its files that are finished, and so never change."""
    sent: bool = True
    secret: bool = False
    """It leaves the machine only encrypted, whatever the settings allow."""


@dataclass(frozen=True)
class Label:
    """What makes a backup a snapshot. It ends the file's name, so that a remote can be listed without its key."""

    name: str
    until: datetime | None = None

    def __str__(self) -> str:
        return f"@{self.name}@{clock.stamp(self.until)}" if self.until else f"@{self.name}"


def _of_files(kind: FileKind) -> re.Pattern[str]:
    return re.compile(rf"{kind}-(?P<stamp>{clock.STAMP_PATTERN})-(?P<serial>\d+)(-\d+)?{re.escape(FILES_SUFFIX)}")


_LABEL = rf"(@(?P<label>{LABEL_PATTERN})(@(?P<until>{clock.STAMP_PATTERN}))?)?"
KINDS: dict[Kind, Form] = {
    "backup": Form("", re.compile(rf"{_DATED}-(?P<serial>\d+){_LABEL}{re.escape(SUFFIX)}")),
    "archive": Form("archives", re.compile(rf"{_DATED}-(?P<serial>\d+){re.escape(SUFFIX)}")),
    "points": Form("points", re.compile(rf"{_DATED}-(?P<serial>\d+)-[0-9a-f]{{16}}", re.DOTALL), parts=SEALED),
    "raw": Form("raw", re.compile(rf"{_DATED}-(\w+-)?(?P<serial>\d+)"), parts="", sent=False),
    "files": Form("files", _of_files("files")),
    "content": Form("files", _of_files("content")),
    "secrets": Form("files", _of_files("secrets"), secret=True),
}
SENT: tuple[Kind, ...] = tuple(kind for kind, form in KINDS.items() if form.sent)
NOUNS: dict[Kind, str] = {
    "points": "chain of points",
    "raw": "raw copy",
    "files": "list of files",
    "content": "pack of files",
    "secrets": "pack of keys",
}
"""Where a kind's own name will not do."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    """Its path in a repository on this machine."""
    place: str
    """Its path on the remote."""
    size_bytes: int

    @property
    def encrypted(self) -> bool:
        return self.place.endswith(ENCRYPTED)


@dataclass(frozen=True)
class Copy:
    kind: Kind
    name: str
    serial: int
    """Orders the copies of one kind in one repository, whatever the clock has done."""
    taken_at: datetime = field(compare=False)
    """Of a chain, its start. Only to the second, unless it has a manifest or a point."""
    size_bytes: int = field(default=0, compare=False)
    path: Path | None = field(default=None, compare=False)
    """None if only the remote has it."""
    offsite: tuple[RemoteFile, ...] = field(default=(), compare=False, repr=False)
    """A file that lies there twice, as while it is being encrypted, comes first in its better place."""
    problem: str | None = field(default=None, compare=False)
    """What is known to be wrong with it on this machine."""
    manifest: Manifest | None = field(default=None, compare=False, repr=False)
    inherited: str = field(default="", compare=False)
    """Set if we may read it and not remove it: the earlier repository that it lies in, or the reason."""
    point: Point | None = None
    """The moment that was chosen in a chain."""
    label: str | None = field(default=None, compare=False)
    """Of a snapshot: its name."""
    kept_until: datetime | None = field(default=None, compare=False)
    """Of a snapshot that is not kept for ever."""

    @property
    def good(self) -> bool:
        return self.problem is None

    @property
    def lacks_history(self) -> bool:
        """Whether it was taken while history was missing. Only a manifest or a point can say so."""
        marks = self.manifest.marks if self.manifest else describe(self.point).marks if self.point else None
        return marks is not None and marks.history_missing is not None

    @property
    def key(self) -> str:
        """Its path in its repository."""
        folder = KINDS[self.kind].folder if self.kind in KINDS else ""
        return f"{folder}/{self.name}" if folder else self.name

    @property
    def title(self) -> str:
        noun = f"snapshot {self.label}" if self.label else "point" if self.point else NOUNS.get(self.kind, self.kind)
        return f"the {noun} of {units.when(self.taken_at)}"

    @property
    def file(self) -> Path:
        """For a copy that is known to be on this machine."""
        assert self.path
        return self.path

    @property
    def chain(self) -> Chain:
        chain = Chain.at(self.file)
        assert chain
        return chain

    def files(self) -> dict[str, Path]:
        """Its finished files on this machine, by their path in a repository."""
        if self.path is None:
            return {}
        if (ending := KINDS[self.kind].parts) is None:
            return {self.key: self.path}
        return {f"{self.key}/{file.name}": file for file in sorted(self.path.glob(f"[!.]*{ending}"))}


def named(kind: Kind, name: str) -> Copy | None:
    """All that a name tells. None if no copy of that kind has such a name."""
    if parts := KINDS[kind].name.fullmatch(name):
        with suppress(ValueError):
            label, until = parts.groupdict().get("label"), parts.groupdict().get("until")
            copy = Copy(kind, name, int(parts["serial"]), clock.from_stamp(parts["stamp"]), label=label)
            return replace(copy, kept_until=clock.from_stamp(until)) if until else copy
    return None


def files_name(kind: FileKind, backup: Manifest, number: int | None = None) -> str:
    """It has the time and serial of the backup that it goes with. Packs are numbered."""
    part = "" if number is None else f"-{number}"
    return f"{kind}-{clock.stamp(backup.created_at)}-{backup.serial}{part}{FILES_SUFFIX}"


def of_file(path: Path) -> Copy:
    status = path.stat()
    return Copy("file", path.name, 0, datetime.fromtimestamp(status.st_mtime, UTC), status.st_size, path)


def owner_of(name: str) -> tuple[Kind, str] | None:
    """The kind and name of the copy to which a file belongs, by the file's path in a repository."""
    *folders, last = name.split("/")
    for kind in SENT:
        form = KINDS[kind]
        if form.parts is None:
            folder, own_name = "/".join(folders), last
        elif folders and last.endswith(form.parts):
            folder, own_name = "/".join(folders[:-1]), folders[-1]
        else:
            continue
        if folder == form.folder and form.name.fullmatch(own_name):
            return kind, own_name
    return None


def gathered(remote_files: Iterable[RemoteFile], inherited: str = "") -> list[Copy]:
    """The copies that some files on a remote make up."""
    groups: dict[tuple[Kind, str], list[RemoteFile]] = defaultdict(list)
    for file in remote_files:
        if owner := owner_of(file.name):
            groups[owner].append(file)
    copies = []
    for (kind, name), group in groups.items():
        if bare := named(kind, name):
            size_bytes = sum({file.name: file.size_bytes for file in group}.values())
            copies.append(replace(bare, size_bytes=size_bytes, offsite=(*group,), inherited=inherited))
    return copies


def in_batches(copies: Iterable[Copy]) -> list[list[Copy]]:
    """In their order. Packs are many, and each call of a remote takes its time, so those that adjoin go together."""
    batches: list[list[Copy]] = []
    for copy in copies:
        joined = [*batches[-1], copy] if batches else []
        if joined and all(one.kind in PACKS for one in joined) and sum(c.size_bytes for c in joined) <= _BATCH_BYTES:
            batches[-1] = joined
        else:
            batches.append([copy])
    return batches


def newest_first(copies: Iterable[Copy]) -> list[Copy]:
    """By serial within one kind and repository, and never by the clock. Between those there is only the clock."""
    series: dict[tuple[Kind, str], list[Copy]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: (copy.serial, copy.taken_at), reverse=True):
        series[copy.kind, copy.inherited].append(copy)
    return list(heapq.merge(*series.values(), key=lambda copy: copy.taken_at, reverse=True))

"""The backups and archives of one database, as found in its folder. The files are the only index."""

import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from maintd import __version__
from maintd.base import files, mounts
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.errors import MaintdError
from maintd.repository import provenance
from maintd.repository.container import Manifest, read_manifest
from maintd.repository.provenance import Claim

Kind = Literal["backup", "archive"]
SUFFIX = ".db.zst"
BAD_MARK = ".bad"
PIN_MARK = ".pin"
GONE_MARK = ".gone"
_REWRITTEN_MARK = ".rewritten"
_MARKS = (BAD_MARK, PIN_MARK, GONE_MARK, _REWRITTEN_MARK)
NAME = re.compile(r"(?P<database>.+)-(?P<stamp>\d{8}T\d{6}Z)-(?P<serial>\d+)" + re.escape(SUFFIX))
STAMP = "%Y%m%dT%H%M%SZ"
_DISK_NOTE = "backup-disk"
"""In the state folder: the path at which the backups' disk is mounted, if it is not the database's."""


@dataclass(frozen=True)
class Backup:
    """Or an archive, which has the same format."""

    path: Path
    size_bytes: int
    serial: int
    created_at: datetime
    manifest: Manifest | None
    problem: str | None
    ours: bool
    """Certainly made from this very file, so rotation may remove it."""

    @property
    def good(self) -> bool:
        return self.problem is None

    @property
    def mark(self) -> Path:
        return self.path.with_name(self.path.name + BAD_MARK)

    def set_verdict(self, problem: str | None) -> None:
        """Remember a failed verification beside the file, where losing our state folder does not lose it."""
        with suppress(OSError):
            if problem:
                files.publish(self.mark, problem.encode())
            else:
                self.mark.unlink(missing_ok=True)

    def note_rewritten(self, plain_sha256: str) -> None:
        """Before `forget` replaces it. The remote may keep the old one for a while, which must never heal this."""
        files.publish(self.path.with_name(self.path.name + _REWRITTEN_MARK), plain_sha256.encode(), like=self.path)

    def supersedes(self, other: Manifest) -> bool:
        with suppress(FileNotFoundError):
            return self.path.with_name(self.path.name + _REWRITTEN_MARK).read_bytes().strip() != other.sha256.encode()
        return False

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        for suffix in _MARKS:
            self.path.with_name(self.path.name + suffix).unlink(missing_ok=True)


def folder(target: Target, kind: Kind) -> Path:
    return target.backup_dir / "archives" if kind == "archive" else target.backup_dir


def backups(target: Target, kind: Kind = "backup") -> list[Backup]:
    """Newest first."""
    try:
        names = os.listdir(folder(target, kind))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [copy for name in names if (copy := _read(target, folder(target, kind) / name))]
    claims = provenance.claims(target, (copy.manifest for copy in found if copy.manifest))
    kept = []
    for copy in found:
        claim = claims[provenance.maker(copy.manifest)] if copy.manifest else Claim.INHERITED
        if claim is not Claim.ANOTHERS:
            kept.append(replace(copy, ours=claim is Claim.OURS))
    return sorted(kept, key=lambda copy: (copy.serial, copy.created_at), reverse=True)


def newest_good(target: Target) -> Backup | None:
    return next((backup for backup in backups(target) if backup.good), None)


def _read(target: Target, path: Path) -> Backup | None:
    if not (name := NAME.fullmatch(path.name)):
        return None
    manifest, problem = None, None
    try:
        created_at = datetime.strptime(name["stamp"], STAMP).replace(tzinfo=UTC)
        manifest = read_manifest(path)
    except (FileNotFoundError, ValueError):
        return None
    except MaintdError as error:
        problem = error.cause
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}."
    if manifest is None and name["database"] != target.name:
        return None
    with suppress(OSError):
        problem = path.with_name(path.name + BAD_MARK).read_text(errors="replace")[:1000]
    return Backup(path, files.size_of(path), int(name["serial"]), created_at, manifest, problem, ours=False)


def prepare(target: Target, kind: Kind) -> Path:
    """Make sure that the folder can be written to, and clear what a killed run left there."""
    place = folder(target, kind)
    require_disk(target)
    try:
        files.make_folder(place, like=target.path)
        clear_partials(target, kind)
        if not os.access(place, os.W_OK):
            raise PermissionError(0, "it is read-only")
    except OSError as error:
        raise MaintdError(
            f"Cannot write to the {kind} folder {place}: {error.strerror}.",
            "Make it a writable folder, or set backup.dir to another.",
        ) from None
    files.need_space(place, 0, f"the {kind}")
    _note_disk(target)
    return place


def clear_partials(target: Target, kind: Kind) -> None:
    """Those of copies and of their marks. Under the run lock."""
    for mark in ("", *_MARKS):
        for partial in folder(target, kind).glob(f".*{SUFFIX}{mark}{files.PARTIAL}"):
            name = NAME.fullmatch(partial.name[1:].removesuffix(mark + files.PARTIAL))
            if name and name["database"] == target.name:
                partial.unlink(missing_ok=True)


def require_disk(target: Target) -> None:
    """Copies written to a bare mount point would fill the disk below, and be hidden once the right one is back."""
    note = target.state_dir / _DISK_NOTE
    with suppress(FileNotFoundError, NotADirectoryError):
        disk = Path(os.fsdecode(note.read_bytes()))
        if target.backup_dir.resolve().is_relative_to(disk) and not os.path.ismount(disk):
            raise MaintdError(
                f"The disk that holds the backups of {target.path} is not mounted at {disk}.",
                f"Mount it. If it is gone for good, set backup.dir to another folder, or delete {note}.",
            )


def _note_disk(target: Target) -> None:
    disk, note = mounts.disk_of(target.backup_dir), target.state_dir / _DISK_NOTE
    with suppress(OSError):  # a full state folder is no reason to go without a backup
        if target.path.is_relative_to(disk):
            note.unlink(missing_ok=True)
        elif not note.exists() or note.read_bytes() != bytes(disk):
            files.make_folder(note.parent)
            files.publish(note, bytes(disk))


def next_copy(
    target: Target, kind: Kind, *, created_at: datetime | None = None, **details: Any
) -> tuple[Path, Manifest]:
    """Where the next copy goes, and its manifest so far."""
    serial = max((copy.serial for copy in backups(target, kind)), default=0)
    created_at = created_at or now()
    serial += 1
    while True:
        path = folder(target, kind) / f"{target.name}-{created_at.strftime(STAMP)}-{serial}{SUFFIX}"
        if not path.exists():
            return path, Manifest(
                kind=kind,
                serial=serial,
                created_at=created_at,
                database=target.name,
                source=str(target.path),
                host=socket.gethostname(),
                maintd_version=__version__,
                settings_file=bytes(target.settings_file).decode(errors="replace") if target.settings_file else None,
                **details,
            )
        created_at -= timedelta(seconds=1)  # the name is another database's; a higher serial would pass for its sequel

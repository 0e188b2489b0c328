"""Whose a repository is, and which folder is a database's. A copy belongs to the repository that it lies in."""

import hashlib
import os
import pwd
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from maintd.base import files, mounts, units
from maintd.base.clock import now
from maintd.config import known
from maintd.config.settings import Target
from maintd.errors import MaintdError, UsageError

FORMAT = 1
FILE = "repository.json"
_PASSING_FILESYSTEMS = ("overlay", "aufs", "fuse.fuse-overlayfs", "tmpfs", "ramfs")
_ROOM_IN_DATABASES = 3


class Identity(msgspec.Struct, kw_only=True):
    """`repository.json`. These fields are a stored format."""

    format: int = FORMAT
    id: str
    folder: str
    """Its folder on a remote: the database's first name, and the id."""
    created_at: datetime
    name: str
    path: str
    host: str
    home: str = ""
    """Of the user who ran maintd."""
    machine: str = ""
    """A digest of the system's own id, which clones share."""
    installation: str = ""
    """Random, and common to the databases of one user on one machine."""
    inode: int = 0
    mode: int | None = None
    """The database's permissions."""
    folder_mode: int | None = None
    group: int | None = None
    earlier_paths: list[str] = []
    """Those that the database had before it moved or was copied."""
    earlier: list[str] = []
    """Folders on this machine that were the database's repository before."""
    follows: list[str] = []
    """Repositories on a remote whose history this one goes on with. It only reads them."""


class _Versioned(msgspec.Struct):
    format: int


def decode(data: bytes, where: object) -> Identity | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
            raise UsageError(f"The repository {where} was written by a newer maintd.", "Upgrade maintd.")
        return msgspec.json.decode(data, type=Identity)
    return None


def read(folder: Path) -> Identity | None:
    with suppress(OSError):
        return decode((folder / FILE).read_bytes(), folder)
    return None


def write(folder: Path, identity: Identity) -> None:
    files.publish(folder / FILE, msgspec.json.encode(identity))


def path_text(path: Path) -> str:
    """As JSON can hold it."""
    return bytes(path).decode(errors="replace")


def new(target: Target) -> Identity:
    id = uuid.uuid4().hex[:12]
    made = Identity(id=id, folder=f"{target.name}-{id}", created_at=now(), name="", path="", host="")
    made.home, made.installation = path_text(Path.home()), installation(target)
    return as_it_is(made, target)


def as_it_is(identity: Identity, target: Target) -> Identity:
    """With what can change about a database brought up to date."""
    identity = msgspec.structs.replace(
        identity, name=target.name, path=path_text(target.path), host=socket.gethostname(), machine=_machine()
    )
    with suppress(OSError):
        status = target.path.stat()
        identity.inode, identity.mode = status.st_ino, status.st_mode & 0o777
        identity.group, identity.folder_mode = status.st_gid, target.path.parent.stat().st_mode & 0o7777
    return identity


def installation(target: Target, *, anew: bool = False) -> str:
    file, token = target.state_home / "installation", uuid.uuid4().hex[:8]
    with suppress(OSError):
        if anew or not file.exists():
            files.publish(files.make_folder(file.parent) / file.name, token.encode())
        return file.read_text(errors="replace")
    return token


def _machine() -> str:
    with suppress(OSError):
        return hashlib.sha256(b"maintd" + Path("/etc/machine-id").read_bytes()).hexdigest()[:12]
    return ""


def beside(target: Target) -> Path:
    return target.path.parent / "backups" / "maintd"


def _owners_data_home(target: Target) -> Path | None:
    """Where the database's owner keeps their repositories, also when it is root who asks."""
    with suppress(OSError, KeyError):
        owner = files.nearest(target.path).stat().st_uid
        if os.geteuid() != 0 or owner in (0, files.nearest(target.data_home).stat().st_uid):
            return target.data_home
        home = Path(pwd.getpwuid(owner).pw_dir)
        if home.stat().st_uid == owner:
            return home / ".local" / "share" / "maintd"
    return None


def usual_parents(target: Target) -> list[Path]:
    """Where a repository can lie without `backup.dir`."""
    parents = (_owners_data_home(target), target.data_home, beside(target))
    return list(dict.fromkeys(parent for parent in parents if parent))


def place_for_new(target: Target, bringing_bytes: int = 0) -> tuple[Path, str | None]:
    """The parent of a new repository and, if that is beside the database, the reason."""
    if target.backup.dir:
        return target.backup.dir, None
    if leads_elsewhere(target):
        return beside(target), "that folder leads to another place"
    owners = _owners_data_home(target)
    parent = owners or target.data_home
    reason = _against(parent, target, bringing_bytes) if owners else "the database's owner has no home folder"
    if reason is None:
        return parent, None
    if os.access(files.nearest(beside(target)), os.W_OK) and target.path.parent.is_dir():
        return beside(target), reason
    return parent, None


def leads_elsewhere(target: Target) -> bool:
    """Whether somebody has linked or mounted another place as the backup folder beside the database."""
    folders = (beside(target), beside(target).parent)
    return any(os.path.islink(folder) or os.path.ismount(folder) for folder in folders)  # noqa: PTH114


def _on_one_disk(one: Path, other: Path) -> bool:
    return one.stat().st_dev == other.stat().st_dev


def _against(parent: Path, target: Target, bringing_bytes: int) -> str | None:
    try:
        there, here = files.nearest(parent), files.nearest(target.path)
    except OSError:
        return f"{parent} is out of reach"
    if not os.access(there, os.W_OK):
        return f"{parent} cannot be written to"
    if _on_one_disk(there, here):
        return None
    table = mounts.table()
    passing = [mounts.filesystem_of(place.resolve(), table) in _PASSING_FILESYSTEMS for place in (there, here)]
    if passing == [True, False]:
        return f"{parent} would not outlast this container"
    wanted = _ROOM_IN_DATABASES * files.size_of(target.path) + bringing_bytes + files.RESERVE_BYTES
    if files.free_bytes(there) < min(wanted, files.free_bytes(here) + bringing_bytes):
        return f"{parent} lacks room"
    return None


@dataclass(frozen=True)
class Found:
    folder: Path
    identity: Identity
    only: frozenset[str] | None = None
    """Set for a folder that waits for the upgrade: the keys of the copies in it that are this database's."""


def every_in(parent: Path) -> list[Found]:
    found = []
    with suppress(OSError):
        for folder in sorted(parent.iterdir()):
            with suppress(UsageError):  # it may be another database's; `of` objects where it is known to be ours
                if not folder.name.startswith(".") and (identity := read(folder)):
                    found.append(Found(folder, identity))
    return found


def parents(target: Target) -> list[Path]:
    return [*filter(None, [target.backup.dir]), *usual_parents(target)]


def of(target: Target) -> list[Found]:
    """The database's repositories. Opens no database: one that has moved is recognised by `moving.recognise`."""
    path = path_text(target.path)
    settled = known.read(target.state_dir).repositories
    found = _at(settled, path) + [one for folder in settled if (one := _without_identity(Path(folder), target))]
    if current(target, found) is None:
        for parent in parents(target):
            if not any(one.folder.parent == parent for one in found):
                found += _by_path(target, parent)
    found += _at([folder for one in found for folder in one.identity.earlier], None)
    return list({one.folder.resolve(): one for one in reversed(found)}.values())[::-1]


def _at(folders: list[str], path: str | None) -> list[Found]:
    found = (Found(Path(folder), identity) for folder in folders if (identity := read(Path(folder))))
    return [one for one in found if path in (None, one.identity.path)]


def _without_identity(folder: Path, target: Target) -> Found | None:
    """One whose `repository.json` has rotted. Its name has the id, and the next copy writes the file again."""
    with suppress(OSError):
        if folder.is_dir() and read(folder) is None:
            made = new(target)
            made.id, made.folder = folder.name.rpartition("-")[2], folder.name
            return Found(folder, made)
    return None


def _by_path(target: Target, parent: Path) -> list[Found]:
    """`backup.dir` may be a share, on which other machines have a database of the same path."""
    here = as_it_is(Identity(id="", folder="", created_at=now(), name="", path="", host=""), target)
    fitting = [one for one in every_in(parent) if one.identity.path == here.path]
    if parent != target.backup.dir:
        return fitting
    same_file = [one for one in fitting if one.identity.inode == here.inode]
    same_machine = [one for one in fitting if (one.identity.host, one.identity.machine) == (here.host, here.machine)]
    fitting = same_file or same_machine or ([] if here.inode else fitting)
    if len(fitting) > 1 and not here.inode:
        choices = "; ".join(f"{one.folder} (since {units.when(one.identity.created_at)})" for one in fitting)
        raise UsageError(
            f"Several repositories have copies of a {target.path}: {choices}.",
            "Give `maintd restore` the file of a backup in the right one.",
        )
    return fitting if len(fitting) == 1 else []


def current(target: Target, found: list[Found]) -> Found | None:
    """The one to which new copies go under these settings."""
    wanted = [target.backup.dir] if target.backup.dir else usual_parents(target)
    fitting = [one for one in found if one.folder.parent in wanted]
    return min(fitting, key=lambda one: one.identity.created_at, default=None)


def remember(target: Target, folder: Path) -> None:
    """Write down which repository is the database's, so that it is decided once."""
    settled = known.read(target.state_dir)
    settled.path, settled.name = path_text(target.path), target.name
    settled.repositories = list(dict.fromkeys([path_text(folder), *settled.repositories]))
    known.write(target.state_dir, settled)


def note_disk(target: Target, folder: Path) -> None:
    """Copies have been written there, so from now on its disk must be mounted."""
    disk, settled = mounts.disk_of(folder), known.read(target.state_dir)
    if not target.path.is_relative_to(disk) and path_text(disk) not in settled.disks:
        settled.disks.append(path_text(disk))
        known.write(target.state_dir, settled)


def require_disk(target: Target, folder: Path) -> None:
    """Copies written to a bare mount point would fill the disk below, and be hidden once the right one is back."""
    noted = [Path(disk) for disk in known.read(target.state_dir).disks]
    for disk in (*noted, *mounts.expected()):
        if folder.resolve().is_relative_to(disk) and not mounts.is_mounted(disk):
            where = (
                f"take it out of `disks` in {target.state_dir / 'known.json'}" if disk in noted else "edit /etc/fstab"
            )
            raise MaintdError(
                f"The disk that holds the copies of {target.path} is not mounted at {disk}.",
                f"Mount it. If it is gone for good, name another folder in the settings, or {where}.",
            )


@contextmanager
def creating_in(parent: Path, target: Target) -> Iterator[None]:
    """Keeps the daemon's probe and its capture from making a repository each."""
    lock = files.make_folder(parent, like=target.path) / f".{target.key}.lock"
    with files.locked(lock, f"Another maintd is setting up the copies of {target.path}.", like=target.path):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def drafting(parent: Path, made: Identity, target: Target) -> Iterator[Path]:
    """Under `creating_in`. Yields a folder that becomes the repository, whole, if the block ends well."""
    draft = parent / f".{target.key}{files.PARTIAL}"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield files.make_folder(draft, like=target.path)
        write(draft, made)
        if parent == beside(target):
            files.publish(draft / ".gitignore", b"*\n")
        draft.rename(parent / made.folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    files.sync(parent)
    remember(target, parent / made.folder)

"""Files of our own: private, owned by the database's owner, published atomically, and never the last straw."""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from maintd.base import units
from maintd.errors import BusyError, NoSpaceError

RESERVE_BYTES = 32_000_000
"""Left free whatever we do, so that the application can still write."""
FLUSH_BYTES = 4_000_000
"""One large fsync stalls the application's own for most of a second, so big files are flushed in pieces."""
PARTIAL = ".partial"
LOCK_POLL_S = 0.02
_LACKING = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)
"""How shares and simple filesystems say that they lack a feature."""


def nearest(path: Path) -> Path:
    """The path itself if it exists, else its closest ancestor that does."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def free_bytes(path: Path) -> int:
    usage = shutil.disk_usage(nearest(path))
    return usage.free if usage.total else sys.maxsize  # some shares do not say


def need_space(path: Path, needed_bytes: float, purpose: str) -> None:
    free = free_bytes(path)
    if free < needed_bytes + RESERVE_BYTES:
        raise NoSpaceError(
            f"Not enough disk space for {purpose}: {units.size(needed_bytes + RESERVE_BYTES)} needed "
            f"at {path}, {units.size(free)} free.",
            "Free some space there and try again.",
        )


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _LACKING:
            raise


def hand_over(path: Path | int, like: Path) -> None:
    """When root works for somebody else, give them what it made."""
    if os.geteuid() == 0:
        owner = nearest(like).stat()
        with _if_supported():
            if isinstance(path, int):
                os.fchown(path, owner.st_uid, owner.st_gid)
            else:
                os.lchown(path, owner.st_uid, owner.st_gid)


def make_folder(folder: Path, like: Path | None = None) -> Path:
    """Create a folder and its missing parents as 0700, owned like `like`, or like the folder above."""
    if not folder.is_dir():
        make_folder(folder.parent, like)
        folder.mkdir(mode=0o700, exist_ok=True)
        hand_over(folder, like or folder.parent)
        with suppress(PermissionError):  # or a power cut could take the folder, with all that was synced in it
            sync(folder.parent)
    return folder


def create(path: Path, like: Path | None = None) -> BinaryIO:
    """Open a new 0600 file, owned like `like` or like its folder. An existing file or link is an error."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    hand_over(descriptor, like or path.parent)
    return os.fdopen(descriptor, "r+b")


def sync(path: Path) -> None:
    """Flush a folder, or a file on which this process holds no lock that matters: closing it drops them."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _if_supported() if stat.S_ISDIR(os.fstat(descriptor).st_mode) else nullcontext():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_gently(file: BinaryIO, data: bytes) -> None:
    """Write, and flush to disk each time the file passes another FLUSH_BYTES."""
    before = file.tell()
    file.write(data)
    if before // FLUSH_BYTES != file.tell() // FLUSH_BYTES:
        file.flush()
        os.fsync(file.fileno())


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


@contextmanager
def publishing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a new empty file that becomes `path` if the block ends well. A crash leaves only `.NAME.partial`."""
    partial = partial_of(path)
    partial.unlink(missing_ok=True)
    create(partial, like).close()
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def publish(path: Path, data: bytes, like: Path | None = None) -> None:
    with publishing(path, like) as partial:
        partial.write_bytes(data)


def copy(source: Path, path: Path, like: Path | None = None) -> None:
    """Publish a copy of a file that is no open database."""
    need_space(path.parent, size_of(source), f"a copy of {source.name}")
    with publishing(path, like) as partial, source.open("rb") as opened, partial.open("wb") as out:
        while chunk := opened.read(FLUSH_BYTES):
            write_gently(out, chunk)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def replace_content(path: Path, data: bytes) -> None:
    """Of a user's own file: through a link if it is one, and with its owner and mode."""
    real = Path(os.path.realpath(path))
    with publishing(real, like=real) as partial:
        partial.write_bytes(data)
        if real.exists():
            partial.chmod(real.stat().st_mode & 0o777)
            with suppress(PermissionError):
                os.chown(partial, -1, real.stat().st_gid)


def link_new(partial: Path, path: Path) -> None:
    """Give a finished file its name. A link cannot replace a file that just appeared; without links, we look first."""
    with _if_supported():
        path.hardlink_to(partial)
        return
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    partial.rename(path)


def try_lock(path: Path, like: Path | None = None) -> int | None:
    """Take an exclusive flock without waiting. Closing the returned descriptor releases it."""
    while True:
        with suppress(FileExistsError):
            create(path, like).close()
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed or replaced the file between our open and our lock.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        except BlockingIOError:
            os.close(descriptor)
            return None
        except FileNotFoundError:
            pass
        except OSError as error:
            os.close(descriptor)
            if error.errno not in _LACKING:
                raise
            return _try_local_lock(path)
        os.close(descriptor)


def _try_local_lock(path: Path) -> int | None:
    """For a share without locks. Only one process of this machine can have a socket of a given name."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(b"\0maintd-" + hashlib.sha256(bytes(path.resolve())).hexdigest().encode())
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        return lock.detach()


def wait_for_lock(
    path: Path, patience_s: float, like: Path | None = None, sleep: Callable[[float], None] = time.sleep
) -> int | None:
    """As `try_lock`, again and again. None once the patience has run out."""
    deadline = time.monotonic() + patience_s
    while (descriptor := try_lock(path, like)) is None and time.monotonic() < deadline:
        sleep(LOCK_POLL_S)
    return descriptor


@contextmanager
def locked(
    path: Path,
    busy: str,
    *,
    patience_s: float = 60,
    like: Path | None = None,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[None]:
    """Hold a lock for a block. `busy` is the cause to give if somebody else keeps it."""
    if (descriptor := wait_for_lock(path, patience_s, like, sleep)) is None:
        raise BusyError(busy, "Try again when it has finished.")
    try:
        yield
    finally:
        os.close(descriptor)

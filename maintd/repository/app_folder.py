"""The application's folder, read and written by names that cannot lead out of it. No link in it is ever followed."""

import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from maintd.base import files
from maintd.control import Control
from maintd.errors import BusyError
from maintd.repository.bundle import Entry
from maintd.sqlite import integrity, raw
from maintd.sqlite.connection import open_frozen, open_scratch, value
from maintd.sqlite.faults import catching_damage

_PARTIAL = f".maintd-restoring{files.PARTIAL}"
_SECOND_NS = 1_000_000_000
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def shown(name: str) -> str:
    """For messages: a name can hold any bytes."""
    return os.fsencode(name).decode(errors="replace")


def listing(names: Iterable[str], limit: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(shown, names[:limit])) + more


class AppFolder:
    """A name that leads through a link, or out by `..`, raises OSError."""

    def __init__(self, path: Path) -> None:
        """What root makes there goes to its owner."""
        self.path = path

    @contextmanager
    def _parent(self, name: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Yields the open folder that holds it, and its name in there."""
        *folders, last = parts = name.split("/")
        if {"", ".", ".."}.intersection(parts) or "\0" in name:
            raise OSError(errno.EINVAL, "it would lie outside the folder")
        descriptor = os.open(self.path, _FOLDER)
        try:
            for folder in folders:
                inner = self._enter(descriptor, folder, create)
                os.close(descriptor)
                descriptor = inner
            yield descriptor, last
        finally:
            os.close(descriptor)

    def _enter(self, parent: int, folder: str, create: bool) -> int:
        try:
            return os.open(folder, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
        except FileNotFoundError:
            if not create:
                raise
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENOTDIR):
                raise OSError(errno.ENOTDIR, f"{shown(folder)} is a link or a file now, and no folder") from None
            raise
        os.mkdir(folder, 0o700, dir_fd=parent)
        made = os.open(folder, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
        files.hand_over(made, self.path)
        os.fsync(parent)
        return made

    def status(self, name: str) -> os.stat_result | None:
        with suppress(FileNotFoundError), self._parent(name) as (parent, last):
            return os.lstat(last, dir_fd=parent)
        return None

    def link(self, name: str) -> str:
        with self._parent(name) as (parent, last):
            return os.readlink(last, dir_fd=parent)

    def open(self, name: str) -> BinaryIO:
        """Never for the managed database: closing it would drop our locks."""
        with self._parent(name) as (parent, last):
            file = os.fdopen(os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb")
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise OSError(errno.EINVAL, "it is no longer a file")
        return file

    def is_database(self, name: str) -> bool:
        with self.open(name) as file:
            return raw.Header(file.read(raw.HEADER_BYTES)).valid

    def stamp(self, name: str, status: os.stat_result, *, is_database: bool) -> str:
        """It changes with every write. Empty while the last is so recent that the next could get the same time."""
        parts = [status]
        if is_database:
            parts += filter(None, (self.status(name + suffix) for suffix in raw.LOGS))
        changed_ns = max(part.st_ctime_ns for part in parts)
        tick_ns = _SECOND_NS // 20 if changed_ns % _SECOND_NS else 2 * _SECOND_NS
        if abs(time.time_ns() - changed_ns) < tick_ns:
            return ""
        return " ".join(f"{part.st_size}:{part.st_mtime_ns}:{part.st_ctime_ns}:{part.st_ino}" for part in parts)

    def copy_database(self, name: str, plain: Path, control: Control) -> bool:
        """One moment of it as one file, with its logs folded in. Says whether that is free of damage."""
        if not raw.copy(self.path / name, plain, control):
            raise BusyError("It kept changing while it was copied.")
        with catching_damage():
            with closing(open_scratch(plain)) as copy:
                value(copy, "PRAGMA schema_version")  # which rolls back a journal
                value(copy, "PRAGMA wal_checkpoint(TRUNCATE)")
            with closing(open_frozen(plain)) as copy:
                return not integrity.check(copy)
        return False

    def write(self, entry: Entry, chunks: Iterable[bytes], *, replace: bool) -> None:
        """A file or link appears whole or not at all."""
        with self._parent(entry.name, create=True) as (parent, last):
            with suppress(FileNotFoundError):
                os.unlink(_PARTIAL, dir_fd=parent)
            try:
                if entry.type == "link":
                    self._draft_link(parent, entry)
                else:
                    self._draft_file(parent, entry, chunks)
                if not replace and self.status(entry.name):
                    raise FileExistsError(errno.EEXIST, "it has appeared meanwhile")
                if entry.type == "database":  # SQLite would take them for the new file's
                    for suffix in raw.SIDECARS:
                        self.remove(entry.name + suffix)
                os.rename(_PARTIAL, last, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(_PARTIAL, dir_fd=parent)

    def _draft_link(self, parent: int, entry: Entry) -> None:
        os.symlink(entry.link, _PARTIAL, dir_fd=parent)
        if os.geteuid() == 0:
            owner = self.path.stat()
            with suppress(PermissionError):
                os.chown(_PARTIAL, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)

    def _draft_file(self, parent: int, entry: Entry, chunks: Iterable[bytes]) -> None:
        files.need_space(self.path, entry.size_bytes, shown(entry.name))
        descriptor = os.open(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with os.fdopen(descriptor, "wb") as file:
            for chunk in chunks:
                files.write_gently(file, chunk)
            file.flush()
            files.hand_over(descriptor, self.path)
            with suppress(PermissionError):  # some shares have no modes or times to set
                os.fchmod(descriptor, entry.mode & 0o777)
                os.utime(descriptor, ns=(entry.modified_ns, entry.modified_ns))
            os.fsync(descriptor)

    def make_folder(self, name: str, mode: int) -> None:
        """Or give one that is there its mode."""
        with self._parent(f"{name}/any", create=True) as (folder, _), suppress(PermissionError):
            os.fchmod(folder, stat.S_IMODE(mode))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._parent(name) as (parent, last):
            os.unlink(last, dir_fd=parent)

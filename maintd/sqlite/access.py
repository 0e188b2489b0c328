"""What must hold before a connection to a managed file is opened or used."""

import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

from maintd.errors import AttentionError, BusyError, MaintdError
from maintd.sqlite import holders, journal, raw


class SameFile:
    """The file that a path named when the work began. All that was checked, copied or put in the WAL is of that one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first = self._now()

    def _now(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = self._path.stat()
            return status.st_dev, status.st_ino
        return None

    @property
    def replaced(self) -> bool:
        now = self._now()
        self._first = self._first or now  # a restore may have created it
        return now != self._first

    def require(self) -> None:
        if self.replaced:
            raise BusyError(
                f"{self._path} was replaced or removed while maintd was at work, and the work was ended.", "Try again."
            )


def against_opening(path: Path) -> str | None:
    """Even a reader creates the `-wal` and `-shm` files, and maintd leaves them there."""
    if all(raw.sidecar(path, suffix).exists() for suffix in ("-wal", "-shm")) or not raw.Header.of(path).wal:
        return None
    if not os.access(path.parent, os.W_OK):
        return "its folder is read-only, and SQLite must create files there"
    if not _owner_could_write_ours(path):
        return "the files that SQLite would create beside it would lock its owner out"
    return None


def _owner_could_write_ours(path: Path) -> bool:
    """SQLite gives them the database's mode, and under root its owner too."""
    file, folder = path.stat(), path.parent.stat()
    if os.geteuid() in (0, file.st_uid) or file.st_uid == 0 or file.st_mode & stat.S_IWOTH:
        return True
    groups = [file.st_gid]  # all that is known of a container's user
    with suppress(KeyError):
        owner = pwd.getpwuid(file.st_uid)
        groups = os.getgrouplist(owner.pw_name, owner.pw_gid)
    our_group = folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()
    return bool(file.st_mode & stat.S_IWGRP) and our_group in groups


def require_openable(path: Path) -> None:
    if reason := against_opening(path):
        raise MaintdError(
            f"No access to {path} while its application is stopped: {reason}.",
            "Run maintd as the database's owner, with its folder writable. Backups work as it is.",
        )


def require_shared_folder(path: Path) -> None:
    """For a file that is mounted without its folder. Only a holder that we can see shows that our sidecars are its."""
    if not any(holder.descriptors for holder in holders.find(path)):
        raise MaintdError(
            f"{path} is mounted without its folder, so its application would not find what maintd writes beside it.",
            "Mount the folder instead.",
        )


def require_no_unlocked_writer(path: Path) -> None:
    """A writable connection would roll that writer's journal back at its first read."""
    if sign := journal.sign_of_life(path):
        holders.blame_for_writing(path, holders.find(path))
        raise AttentionError(
            f"Going by {sign.name}, {path} is being written to without a lock that maintd can see.",
            "Run `maintd doctor`.",
        )

"""Which other processes have a database open, and whether it is safe to open it beside them."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from maintd.sqlite.raw import SIDECARS, sidecar

PROC = Path("/proc")
SECOND_LOOK_S = 0.25
READ_MARKS = range(123, 128)
"""The bytes of `-shm` that a reader locks for as long as it holds a snapshot."""
OFD_PID = -1
DELETED = " (deleted)"


@dataclass
class Holder:
    pid: int
    name: str
    descriptors: int = 0
    """On the database and its sidecars. Zero for a process known only by its lock."""
    deleted: set[str] = field(default_factory=set)
    lost_locks: bool = False
    reading: bool = False

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"

    @property
    def danger(self) -> str | None:
        if self.deleted:
            return f"holds a deleted {' and '.join(sorted(self.deleted))}, so it writes where nobody else can see"
        if self.lost_locks:
            return "has lost its locks on the database, so opening it could destroy that process's writes"
        return None


@dataclass(frozen=True)
class _Lock:
    pid: int
    device: tuple[int, int]
    inode: int
    first: int
    last: int


def names(holders: list[Holder]) -> str:
    return ", ".join(map(str, holders)) or "a process that maintd cannot see"


def find(path: Path) -> list[Holder]:
    """One look. Other users' processes show only while they hold a lock, and other containers' not at all."""
    if not (PROC / "self" / "fd").is_dir():
        return _find_without_proc(path)
    locks = _parse_locks(_read("locks"))
    holders = {
        pid: holder
        for pid in (int(entry.name) for entry in os.scandir(PROC) if entry.name.isdigit())
        if pid != os.getpid() and (holder := _inspect(pid, path, locks))
    }
    for file in (path, sidecar(path, "-shm")):
        with suppress(FileNotFoundError):
            status = file.stat()
            identity = (os.major(status.st_dev), os.minor(status.st_dev)), status.st_ino
            for lock in locks:
                if (lock.device, lock.inode) == identity and lock.pid > 0 and lock.pid != os.getpid():
                    holder = holders.setdefault(lock.pid, Holder(lock.pid, _name(lock.pid)))
                    holder.reading |= file != path and _is_read_mark(lock)
    return list(holders.values())


def unsafe(path: Path) -> list[Holder]:
    """Holders seen twice in a dangerous state. Once proves nothing: opening and closing pass through such states."""
    suspects = {holder.pid for holder in find(path) if holder.danger}
    if not suspects:
        return []
    time.sleep(SECOND_LOOK_S)
    return [holder for holder in find(path) if holder.danger and holder.pid in suspects]


def _inspect(pid: int, path: Path, all_locks: list[_Lock]) -> Holder | None:
    suffixes = {path.name + suffix: suffix for suffix in ("", *SIDECARS)}
    holder = Holder(pid, "")
    held: dict[str, list[_Lock]] = defaultdict(list)
    try:
        entries = list(os.scandir(f"{PROC}/{pid}/fd"))
    except OSError:
        return None
    for entry in entries:
        with suppress(OSError):  # descriptors come and go while we look
            link = os.readlink(entry.path)  # noqa: PTH115  (a Path for each would double the cost of a probe)
            suffix = suffixes.get(link.removesuffix(DELETED).rpartition("/")[2])
            if suffix is None:
                continue
            status, file = entry.stat(), sidecar(path, suffix)
            if link == f"{file}{DELETED}":
                if suffix != "-journal":
                    holder.deleted.add(file.name)
            elif not os.path.samestat(status, file.stat()):
                continue
            holder.descriptors += 1
            # /proc/locks can skip a line while it changes; a descriptor's own list cannot, but old kernels lack it.
            held[suffix] += _parse_locks(_read(f"{pid}/fdinfo/{entry.name}"))
            held[suffix] += [lock for lock in all_locks if lock.inode == status.st_ino and lock.pid in (pid, OFD_PID)]
    if not holder.descriptors:
        return None
    holder.name = _name(pid)
    # A connection in WAL mode keeps a lock on both files for its whole life.
    holder.lost_locks = "-shm" in held and not (held["-shm"] and held[""]) and (PROC / "locks").exists()
    holder.reading = any(map(_is_read_mark, held["-shm"]))
    return holder


def _is_read_mark(lock: _Lock) -> bool:
    return any(lock.first <= mark <= lock.last for mark in READ_MARKS)


def _parse_locks(text: str) -> list[_Lock]:
    locks = []
    for words in map(str.split, text.splitlines()):
        if {"POSIX", "OFDLCK"}.intersection(words) and "->" not in words:
            pid, where, first, last = words[-4:]
            with suppress(ValueError):
                major, minor, inode = where.split(":")
                end = 2**63 if last == "EOF" else int(last)
                locks.append(_Lock(int(pid), (int(major, 16), int(minor, 16)), int(inode), int(first), end))
    return locks


def _read(name: str) -> str:
    """Process ids stay out of Paths, which intern their parts. Python 3.12 would keep each one for ever."""
    try:
        with open(f"{PROC}/{name}", errors="replace") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return ""


def _name(pid: int) -> str:
    """The program's name alone: its arguments can hold prompts and credentials."""
    return _read(f"{pid}/comm").strip() or "unknown"


def _find_without_proc(path: Path) -> list[Holder]:
    """psutil shows neither locks nor deleted files, so on macOS no holder is ever called unsafe."""
    import psutil

    wanted = {str(sidecar(path, suffix)) for suffix in ("", *SIDECARS)}
    holders = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            descriptors = sum(file.path in wanted for file in process.open_files())
            if descriptors and process.pid != os.getpid():
                holders.append(Holder(process.pid, process.name(), descriptors))
    return holders

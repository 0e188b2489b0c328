"""Which other processes have a database open, and whether it is safe to open it beside them."""

import os
import stat
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from maintd.errors import AttentionError
from maintd.sqlite import locks, proc, raw, unlocked
from maintd.sqlite.locks import READ_MARKS
from maintd.sqlite.raw import SIDECARS, sidecar

PROC = proc.PROC
SECOND_LOOK_S = 0.25
OFD_PID = -1
DELETED = proc.DELETED
_UNSEEN = "a process that maintd cannot see"
_OUR_NAME = "maintd-capture"
_FORKED_WITHOUT_EXEC = 0x40
WIDE_LOOK_S = 60.0

_only_reads = False
_last_wide_look: dict[Path, tuple[float, set[int]]] = {}
"""When it was, and whom it found."""


@dataclass
class Holder:
    pid: int
    """Zero for one that cannot be named."""
    name: str
    descriptors: int = 0
    """On the database and its sidecars. Zero for a process known only by its lock."""
    deleted: set[str] = field(default_factory=set)
    lost_locks: bool = False
    reading: bool = False
    elsewhere: bool = False
    """It has the file, and keeps the sidecars in another place than we would."""
    unlocked_write: bool = False
    sidecars: dict[str, Path] = field(default_factory=dict)
    """Its own way to those that are deleted or elsewhere, by suffix. Valid while it keeps them open."""
    locked: set[str] = field(default_factory=set)
    """The suffixes of the files on which it has a lock."""
    opened: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.pid else _UNSEEN

    @property
    def danger(self) -> str | None:
        if self.deleted:
            return f"holds a deleted {' and '.join(sorted(self.deleted))}, so it writes where nobody else can see"
        if self.elsewhere:
            return (
                "keeps its WAL or journal where maintd does not find it, "
                "as when a container is given the file and not its folder"
            )
        if self.lost_locks:
            return "has lost its locks on the database, so opening it could destroy that process's writes"
        if self.unlocked_write:
            return (
                "writes with no lock that maintd can see, going by its journal or a `.lock` folder, "
                "so opening the database could destroy its writes"
            )
        return None


def names(holders: list[Holder]) -> str:
    return ", ".join(map(str, holders)) or _UNSEEN


def declare_ours() -> None:
    """For a process of maintd's that only reads, and is not to be taken for the application."""
    global _only_reads
    _only_reads = True
    with suppress(OSError):
        (PROC / "self" / "comm").write_text(_OUR_NAME)


def find(path: Path) -> list[Holder]:
    """One look. Other users' processes show only while they hold a lock, and those outside our container not at all."""
    return [holder for holder in _everybody(path) if holder.name != _OUR_NAME]


def is_open(path: Path) -> bool:
    """Whether the application has it. In WAL mode the kernel also tells of holders that we cannot see."""
    lock = locks.held_by_another(path, locks.SHARED_BYTE)
    return bool(lock and not is_ours(lock.pid)) or bool(find(path))


def is_ours(pid: int) -> bool:
    return proc.name(pid) == _OUR_NAME


def unsafe(path: Path) -> list[Holder]:
    """Holders seen twice in a dangerous state, as opening and closing pass through most of those, or caught writing."""
    first = _dangerous(path)
    if not first or any(holder.unlocked_write for holder in first):
        return first
    time.sleep(SECOND_LOOK_S)
    suspects = {holder.pid for holder in first}
    return [holder for holder in _dangerous(path) if holder.pid in suspects]


def _dangerous(path: Path) -> list[Holder]:
    everybody = _those_who_matter(path)
    found = [holder for holder in everybody if holder.name != _OUR_NAME]
    if path.is_file() and os.access(path, os.R_OK):
        unseen = Holder(0, "")
        seen_open = any("-journal" in holder.opened for holder in found)
        sign = unlocked.watch(path, {holder.pid for holder in found}, seen_open=seen_open)
        if sign and not blame_for_writing(path, found):
            unseen.unlocked_write = True
        caught = unlocked.caught(path)
        caught -= {holder.pid for holder in found if holder.locked}  # it does lock, or does so again
        for holder in found:
            holder.unlocked_write = holder.pid in caught
        unseen.elsewhere = not any(holder.danger for holder in found) and _has_another_wal(path, everybody)
        found.append(unseen)
    return [holder for holder in found if holder.danger]


def _those_who_matter(path: Path) -> list[Holder]:
    """A look at every process costs more than a capture, and captures come every few seconds.

    Opening a database harms a holder by starting `-shm` afresh, which SQLite does only if nobody has it locked.
    So while somebody has, a process that only reads looks at the known holders and at whoever has a lock, and at
    everybody else once a minute.
    """
    looked_at, known = _last_wide_look.get(path, (float("-inf"), set()))
    is_recent = time.monotonic() < looked_at + WIDE_LOOK_S
    if is_recent and locks.held_by_another(sidecar(path, "-shm"), locks.OPEN_BYTE):
        found = _everybody(path, known)
    else:
        looked_at, found = time.monotonic(), _everybody(path)
    if _only_reads:
        _last_wide_look[path] = looked_at, {holder.pid for holder in found}
    return found


def blame_for_writing(path: Path, found: list[Holder]) -> bool:
    """There is a sign of a writer without a lock. Says whether any of these can be it."""
    lockless = [holder for holder in found if holder.descriptors and not holder.locked]
    suspects = [holder for holder in lockless if "-journal" in holder.opened] or lockless
    unlocked.caught(path).update(holder.pid for holder in suspects)
    return bool(suspects)


def _has_another_wal(path: Path, seen: list[Holder]) -> bool:
    lock = _lock_without_shm(path)
    return lock is not None and not any(holder.pid == lock.pid and "-shm" in holder.opened for holder in seen)


def _lock_without_shm(path: Path) -> locks.Lock | None:
    """That of a connection in WAL mode, while none has the `-shm` beside the file. An exclusive one needs none."""
    lock = locks.held_by_another(path, locks.SHARED_BYTE)
    if lock is None or lock.exclusive or not raw.Header.of(path).wal:
        return None
    shm = sidecar(path, "-shm")
    if shm.exists() and (not os.access(shm, os.R_OK) or locks.held_by_another(shm, locks.OPEN_BYTE)):
        return None
    return lock


def require_one_wal(path: Path) -> None:
    """Cheap enough for every slice: a container can start at any moment."""
    if _lock_without_shm(path) and (found := unsafe(path)):
        raise AttentionError(f"{found[0]} {found[0].danger}. The work was ended.", "Run `maintd doctor`.")


def _everybody(path: Path, among: set[int] | None = None) -> list[Holder]:
    """`among` limits the look to those processes, and to those that have a lock on the database."""
    if not (PROC / "self" / "fd").is_dir():
        return _find_without_proc(path)
    all_locks = proc.parse_locks(proc.read("locks"))
    ours: dict[str, os.stat_result] = {}
    for suffix in ("", *SIDECARS):
        with suppress(FileNotFoundError, NotADirectoryError):
            ours[suffix] = sidecar(path, suffix).stat()
    if among is None:
        pids = {int(entry.name) for entry in os.scandir(PROC) if entry.name.isdigit()}
    else:
        inodes = {status.st_ino for status in ours.values()}
        pids = among | {lock.pid for lock in all_locks if lock.inode in inodes and lock.pid > 0}
    holders = {pid: holder for pid in sorted(pids - {os.getpid()}) if (holder := _inspect(pid, path, ours, all_locks))}
    for holder in holders.values():
        if holder.danger and _is_idle_fork(holder, holders):
            holder.lost_locks, holder.deleted, holder.sidecars = False, set(), {}
    for suffix in ours.keys() & {"", "-shm"}:
        identity = (os.major(ours[suffix].st_dev), os.minor(ours[suffix].st_dev)), ours[suffix].st_ino
        for lock in all_locks:
            if (lock.device, lock.inode) == identity and lock.pid > 0 and lock.pid != os.getpid():
                holder = holders.setdefault(lock.pid, Holder(lock.pid, proc.name(lock.pid)))
                holder.reading |= suffix == "-shm" and _is_read_mark(lock)
    return list(holders.values())


def _may_use_another_name(pid: int, file: os.stat_result, all_locks: list[proc.Lock]) -> bool:
    if file.st_nlink > 1 or any(lock.inode == file.st_ino and lock.pid in (pid, OFD_PID) for lock in all_locks):
        return True
    with suppress(OSError):
        return os.readlink(f"{PROC}/{pid}/ns/mnt") != os.readlink(f"{PROC}/self/ns/mnt")  # noqa: PTH115
    return False


def _inspect(pid: int, path: Path, ours: dict[str, os.stat_result], all_locks: list[proc.Lock]) -> Holder | None:
    any_name = "" in ours and _may_use_another_name(pid, ours[""], all_locks)
    descriptors = proc.descriptors(pid, None if any_name else path.name)
    on_file = [each for each in descriptors if "" in ours and os.path.samestat(each.status, ours[""])]
    its_sidecars = {each.link + suffix: suffix for each in on_file for suffix in SIDECARS}
    our_names = {path.name + suffix: suffix for suffix in ("", *SIDECARS)}
    holder = Holder(pid, "")
    held: dict[str, list[proc.Lock]] = defaultdict(list)
    for each in descriptors:
        suffix = next((suffix for suffix, status in ours.items() if os.path.samestat(each.status, status)), None)
        if suffix is None:
            suffix = its_sidecars.get(each.link)
            if suffix is None and each.deleted and _is_in_our_folder(pid, each, path):
                suffix = our_names.get(each.link.rpartition("/")[2])
            if suffix is None:
                continue
            if each.deleted and suffix != "-journal":
                holder.deleted.add(path.name + suffix)
            if on_file and suffix and (suffix != "-journal" or not each.deleted):
                holder.sidecars[suffix] = Path(each.entry)
        holder.descriptors += 1
        # /proc/locks can skip a line while it changes; a descriptor's own list cannot, but old kernels lack it.
        held[suffix] += proc.parse_locks(proc.read(f"{pid}/fdinfo/{each.entry.rpartition('/')[2]}"))
        held[suffix] += [lock for lock in all_locks if lock.inode == each.status.st_ino and lock.pid in (pid, OFD_PID)]
    if not holder.descriptors:
        return None
    holder.name = proc.name(pid)
    holder.opened, holder.locked = set(held), {suffix for suffix in held if held[suffix]}
    holder.elsewhere = any(_writes_elsewhere(pid, each, path) for each in on_file)
    # A connection in WAL mode keeps a lock on both files for its whole life.
    holder.lost_locks = "-shm" in held and not (held["-shm"] and held[""]) and (PROC / "locks").exists()
    holder.reading = any(map(_is_read_mark, held["-shm"]))
    return holder


def _is_in_our_folder(pid: int, file: proc.Descriptor, path: Path) -> bool | None:
    """None if its folder cannot be reached. A link reads as from our root if it can, and else as from the process's."""
    with suppress(OSError):
        root = os.readlink(f"{PROC}/{pid}/root").rstrip("/")  # noqa: PTH115
        folder = file.link.removeprefix(root).rpartition("/")[0]
        return os.path.samefile(f"{PROC}/{pid}/root{folder}/", path.parent)  # noqa: PTH121
    return None


def _writes_elsewhere(pid: int, file: proc.Descriptor, path: Path) -> bool:
    """SQLite puts the sidecars beside the name by which it opened the file."""
    with suppress(OSError):
        if os.lstat(file.entry).st_mode & stat.S_IWUSR:  # how the descriptor was opened
            renamed = not file.deleted and file.link.rpartition("/")[2] != path.name
            return renamed or _is_in_our_folder(pid, file, path) is False
    return False


def _is_idle_fork(holder: Holder, holders: dict[int, Holder]) -> bool:
    """A forked child has its parent's descriptors and none of its locks. One that uses them takes some."""
    parent, flags = proc.parent_and_flags(holder.pid)
    if holder.locked or not flags & _FORKED_WITHOUT_EXEC or holder.name == _OUR_NAME:
        return False
    if wal := holder.sidecars.get("-wal"):
        # The parent has closed the database since. Deleting a file sets only one of these times, and a write both.
        with suppress(OSError):
            return wal.stat().st_mtime_ns < wal.stat().st_ctime_ns and proc.name(parent) == holder.name
        return False
    while parent not in holders or not holders[parent].locked:
        parent, flags = proc.parent_and_flags(parent)
        if not flags:
            return False
    return not holders[parent].danger


def _is_read_mark(lock: proc.Lock) -> bool:
    return any(lock.first <= mark <= lock.last for mark in READ_MARKS)


def _find_without_proc(path: Path) -> list[Holder]:
    """psutil shows neither locks nor deleted files, so on macOS only an open journal makes a holder unsafe."""
    import psutil

    wanted = {str(sidecar(path, suffix)): suffix for suffix in ("", *SIDECARS)}
    holders = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            suffixes = [wanted[file.path] for file in process.open_files() if file.path in wanted]
            if suffixes and process.pid != os.getpid():
                holders.append(Holder(process.pid, process.name(), len(suffixes), opened=set(suffixes)))
    return holders

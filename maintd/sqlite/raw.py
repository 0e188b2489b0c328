"""A managed file as bytes.

Closing any descriptor of a file drops every POSIX lock that the process has on it. SQLite's own file
layer knows that and puts such a close off, so all access here goes through it and never through open().
The `-wal` and `-journal` files carry no locks. The `-shm` file does; it holds nothing else of worth and is never read.
"""

import filecmp
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import apsw

from maintd.base import files
from maintd.control import Control
from maintd.errors import BusyError
from maintd.sqlite import locks

RawFile = apsw.VFSFile
MAGIC = b"SQLite format 3\0"
HEADER_BYTES = 100
CHUNK_BYTES = 1 << 20
LOGS = ("-wal", "-journal")
SIDECARS = (*LOGS, "-shm")
COPY_TRIES = 8
_JOURNAL_HEADER_BYTES = 28
_WAL_HEADER_BYTES = 32
_LOCKED_COPY_S = 3.0
"""How long a copy may keep the application's commits waiting."""
_ALONE_TRIES = 5
_RETRY_S = 0.03


def sidecar(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def total_bytes(path: Path) -> int:
    return files.size_of(path) + sum(files.size_of(sidecar(path, suffix)) for suffix in LOGS)


def remove(path: Path) -> None:
    """Delete a copy of ours along with its sidecars."""
    for suffix in ("", *SIDECARS):
        sidecar(path, suffix).unlink(missing_ok=True)


@contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator[RawFile]:
    access = apsw.SQLITE_OPEN_READWRITE if write else apsw.SQLITE_OPEN_READONLY
    file = apsw.VFSFile("", str(path.absolute()), [apsw.SQLITE_OPEN_MAIN_DB | access, 0])
    try:
        yield file
    finally:
        file.xClose()


def sync(path: Path) -> None:
    """In rollback-journal mode SQLite shrinks the file after a commit's last sync."""
    with opened(path) as file:
        file.xSync(apsw.SQLITE_SYNC_FULL)


def chunks(path: Path) -> Iterator[bytes]:
    with opened(path) as file:
        offset = 0
        while (left := file.xFileSize() - offset) > 0:
            yield file.xRead(min(left, CHUNK_BYTES), offset)
            offset += CHUNK_BYTES


def warm(path: Path, control: Control) -> None:
    """Pull the file into the system's cache, in order and under no lock, before its pages are read in any order."""
    if files.size_of(path) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        with suppress(apsw.IOError):  # a bad sector may lie under a page that nobody needs
            for _ in chunks(path):
                control.check()


def warm_span(path: Path, start: int, end: int) -> None:
    """As `warm`, for a part of the file."""
    with suppress(apsw.IOError), opened(path) as file:
        for offset in range(start, end, CHUNK_BYTES):
            file.xRead(CHUNK_BYTES, offset)


def _try_lock(file: RawFile, *levels: int) -> bool:
    try:
        for level in levels:
            file.xLock(level)
    except apsw.BusyError:
        file.xUnlock(apsw.SQLITE_LOCK_NONE)
        return False
    return True


@contextmanager
def reading(path: Path) -> Iterator[RawFile | None]:
    """Hold SQLite's shared lock, whatever the file contains. None while somebody has the exclusive one."""
    with opened(path) as file:
        try:
            yield file if _try_lock(file, apsw.SQLITE_LOCK_SHARED) else None
        finally:
            file.xUnlock(apsw.SQLITE_LOCK_NONE)


@contextmanager
def alone_with(path: Path) -> Iterator[RawFile]:
    """Hold SQLite's exclusive lock, whatever the file contains. In WAL mode that proves that nobody has it open."""
    with opened(path, write=True) as file:
        try:
            for _ in range(_ALONE_TRIES):  # a capture comes and goes
                if _try_lock(file, apsw.SQLITE_LOCK_SHARED, apsw.SQLITE_LOCK_RESERVED, apsw.SQLITE_LOCK_EXCLUSIVE):
                    break
                time.sleep(_RETRY_S)
            else:
                raise BusyError(f"Another process has {path} open.", "Stop it and try again.")
            yield file
        finally:
            file.xUnlock(apsw.SQLITE_LOCK_NONE)


def _start_of(log: Path, size: int) -> bytes:
    with suppress(FileNotFoundError), log.open("rb") as file:
        return file.read(size)
    return b""


def journal_header(path: Path) -> bytes:
    """Empty unless a transaction has begun the journal. One that is kept between transactions starts with zeros."""
    return _start_of(sidecar(path, "-journal"), _JOURNAL_HEADER_BYTES).strip(b"\0")


@dataclass(frozen=True)
class Header:
    data: bytes

    @classmethod
    def of(cls, path: Path) -> "Header":
        with opened(path) as file:
            return cls(file.xRead(HEADER_BYTES, 0) if file.xFileSize() >= HEADER_BYTES else b"")

    def _number(self, offset: int, width: int = 4) -> int:
        return int.from_bytes(self.data[offset : offset + width], "big")

    @property
    def valid(self) -> bool:
        return (
            self.data.startswith(MAGIC)
            and self.page_size in {512 << shift for shift in range(8)}
            and set(self.data[18:20]) <= {1, 2}
            and self.data[21:24] == b"\x40\x20\x20"
        )

    @property
    def page_size(self) -> int:
        return 65_536 if self._number(16, 2) == 1 else self._number(16, 2)

    @property
    def wal(self) -> bool:
        return self._number(18, 1) == 2

    @property
    def reserved_bytes(self) -> int:
        return self._number(20, 1)

    @property
    def changes(self) -> int:
        """It counts every commit in rollback-journal mode, and in WAL mode some."""
        return self._number(24)

    @property
    def library_version(self) -> int:
        """Of the SQLite that last wrote the first page."""
        return self._number(96)


def new_header(page_size: int, usable: int, fields: Mapping[int, int]) -> bytes:
    """In rollback-journal mode. `fields` are its 32-bit numbers, by offset."""
    header = bytearray(HEADER_BYTES)
    header[:24] = MAGIC + (page_size % 65_535).to_bytes(2) + bytes([1, 1, page_size - usable, 64, 32, 32])
    for offset, number in fields.items():
        header[offset : offset + 4] = (number % 2**32).to_bytes(4)
    return bytes(header)


def _version(path: Path, parts: dict[str, Path]) -> tuple[object, ...]:
    """Changes whenever a copy made across the change could be torn.

    A checkpoint only moves pages that the WAL still holds, so a copy of the file followed by a copy of
    the WAL is whole unless the WAL was restarted in between, which changes its header.
    """
    if header := _start_of(parts["-wal"], _WAL_HEADER_BYTES):
        return (header,)
    status = path.stat()
    return (status.st_mtime_ns, status.st_size, Header.of(path).data, _start_of(parts["-journal"], 16))


def same(path: Path, copy: Path, skip: int = 0) -> bool:
    """Whether a raw copy still equals the file, apart from its first `skip` bytes, and its logs."""
    if files.size_of(path) != files.size_of(copy):
        return False
    filecmp.clear_cache()
    for one, other in ((sidecar(path, suffix), sidecar(copy, suffix)) for suffix in LOGS):
        size = files.size_of(one)
        if size != files.size_of(other) or (size and not filecmp.cmp(one, other, shallow=False)):
            return False
    with copy.open("rb") as file:
        for chunk in chunks(path):
            if chunk[skip:] != file.read(len(chunk))[skip:]:
                return False
            skip = 0
    return True


def extend_copy(path: Path, earlier: Path, later: Path) -> bool:
    """Make a newer raw copy that shares the main file with a steady one. False if the WAL has started over since.

    Until it does, every page that a checkpoint has changed in the file is still in the WAL.
    """
    wal = sidecar(path, "-wal")
    header = _start_of(sidecar(earlier, "-wal"), _WAL_HEADER_BYTES)
    if len(header) < _WAL_HEADER_BYTES or _start_of(wal, _WAL_HEADER_BYTES) != header:
        return False
    remove(later)
    files.need_space(later.parent, files.size_of(wal), "a raw copy")
    try:
        later.hardlink_to(earlier)
        with wal.open("rb") as log, files.create(sidecar(later, "-wal"), like=path) as file:
            shutil.copyfileobj(log, file, CHUNK_BYTES)
    except OSError:  # not every filesystem has links, and the last to close the database deletes the WAL
        return False
    return _start_of(wal, _WAL_HEADER_BYTES) == header


def copy(
    path: Path, destination: Path, control: Control, *, durable: bool = False, sidecars: dict[str, Path] | None = None
) -> bool:
    """Copy the file and its logs, byte for byte. Says whether the copy shows one moment.

    The first try takes no lock, and the others a reader's. `sidecars` names those that do not lie beside the file.
    """
    parts = {suffix: sidecar(path, suffix) for suffix in SIDECARS} | (sidecars or {})
    size = files.size_of(path) + sum(files.size_of(parts[suffix]) for suffix in LOGS)
    files.need_space(destination.parent, size, "a raw copy")
    steady = _copy_once(path, parts, destination, control.check, gently=durable)
    with ExitStack() as held:
        for retry in range(COPY_TRIES - 1):
            if steady:
                break
            control.sleep(_RETRY_S)
            if files.size_of(parts["-wal"]) or Header.of(path).wal:
                held.enter_context(locks.without_backfill(parts["-shm"]))  # the WAL can then restart once at most
            elif retry == 0:
                steady = _copy_while_commits_wait(path, parts, destination, control)
                continue
            steady = _copy_once(path, parts, destination, control.check, gently=durable)
    if durable:
        for part in (sidecar(destination, suffix) for suffix in ("", *LOGS)):
            if part.exists():
                files.sync(part)
        files.sync(destination.parent)
    return steady


def _copy_while_commits_wait(path: Path, parts: dict[str, Path], destination: Path, control: Control) -> bool:
    """Once the time is up they go ahead, and the copy goes on."""
    remove(destination)
    with opened(path) as file, ExitStack() as lock:
        lock.callback(file.xUnlock, apsw.SQLITE_LOCK_NONE)
        deadline = time.monotonic() + _LOCKED_COPY_S
        while not _try_lock(file, apsw.SQLITE_LOCK_SHARED) and time.monotonic() < deadline:
            control.sleep(0.001)
        deadline = time.monotonic() + _LOCKED_COPY_S

        def check() -> None:
            control.check()
            if time.monotonic() > deadline:
                lock.close()

        return _copy_once(path, parts, destination, check, gently=False)


def _copy_once(
    path: Path, parts: dict[str, Path], destination: Path, check: Callable[[], None], *, gently: bool
) -> bool:
    remove(destination)
    before = _version(path, parts)
    with files.create(destination, like=path) as file:
        for chunk in chunks(path):
            if gently:
                files.write_gently(file, chunk)
            else:
                file.write(chunk)
            check()
    for suffix in LOGS:
        with (
            suppress(FileNotFoundError),
            parts[suffix].open("rb") as log,
            files.create(sidecar(destination, suffix), like=path) as file,
        ):
            shutil.copyfileobj(log, file, CHUNK_BYTES)
    return _version(path, parts) == before

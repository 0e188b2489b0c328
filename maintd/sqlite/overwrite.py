"""Replacing a database's whole content in place, in one SQLite transaction."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import apsw

from maintd.base import files
from maintd.control import Control
from maintd.errors import BusyError
from maintd.sqlite import access, admission, locks, raw
from maintd.sqlite.connection import open_scratch, open_writer, value
from maintd.sqlite.database import LOCK_TRY_MS, PATIENCE_S

PAGES_PER_STEP = 1_000


@contextmanager
def overwriting(path: Path, new: Path, control: Control, *, wal: bool) -> Iterator[bytes | None]:
    """Hold the write lock for the block, then copy `new` in and commit. The block may still change `new`.

    SQLite writes to nothing that lacks a header, so a destroyed one is first replaced by a stand-in in the
    given journal mode. The bytes that this covered are yielded, and are put back if we fail.
    """
    admission.check(path)
    access.require_openable(path)
    header = raw.Header.of(path)
    _match(new, header)
    access.require_no_unlocked_writer(path)
    checkpoint_lock = locks.CheckpointLock(raw.sidecar(path, "-shm"))
    covered = None
    with closing(open_scratch(new)) as source:
        source.execute("PRAGMA writable_schema=ON")
        try:
            if not header.valid:
                covered = _lend_header(path, new, wal)
            with closing(open_writer(path, like=new)) as destination:
                destination.execute("PRAGMA checksum_verification=OFF").fetchall()  # of the pages that it replaces
                destination.execute("PRAGMA writable_schema=ON")  # or a file that was cut short is refused
                with suppress(apsw.CorruptError, apsw.NotADBError, apsw.SQLError):
                    destination.execute("PRAGMA synchronous=EXTRA")  # see `Database.lock`
                destination.set_busy_timeout(LOCK_TRY_MS)
                with suppress(apsw.Error):
                    value(destination, "PRAGMA schema_version")  # opens the WAL
                backup = destination.backup("main", source, "main")
                try:
                    _lock(backup, checkpoint_lock, path, control)
                    yield covered
                    control.step("writing the store back", files.size_of(new) // raw.Header.of(new).page_size)
                    while not backup.step(PAGES_PER_STEP):
                        control.advance(PAGES_PER_STEP)
                    covered = None
                finally:
                    backup.close(force=True)
                    checkpoint_lock.release()
        finally:
            if covered is not None:
                put_header(path, covered)
    files.sync(path.parent)  # a deleted journal that a power cut brought back would take the commit back


def _lock(backup: apsw.Backup, checkpoint_lock: locks.CheckpointLock, path: Path, control: Control) -> None:
    """A step of no pages begins the transaction. A checkpoint may wait for that, so its lock is taken first."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        if checkpoint_lock.take():
            with suppress(apsw.BusyError):
                backup.step(0)
                if checkpoint_lock.take():  # in case only this step could open the WAL
                    return
            checkpoint_lock.release()
        if time.monotonic() > deadline:
            raise BusyError(f"{path} stayed locked.", "Try again later.")
        control.sleep(0.03)


def _match(new: Path, header: raw.Header) -> None:
    """A source in WAL mode would carry that mode over, and a WAL database cannot change its page size."""
    with closing(open_scratch(new, "PRAGMA writable_schema=ON")) as source:
        value(source, "PRAGMA journal_mode=DELETE")
        if header.valid and value(source, "PRAGMA page_size") != header.page_size:
            # VACUUM INTO keeps every rowid, which a plain VACUUM need not.
            resized = new.with_name(f"{new.name}.resized")
            files.create(resized).close()
            source.execute(f"PRAGMA page_size={header.page_size}; VACUUM INTO ?", (str(resized),))
            resized.replace(new)


def _lend_header(path: Path, new: Path, wal: bool) -> bytes:
    header = bytearray(raw.Header.of(new).data)
    header[18:20] = b"\2\2" if wal else b"\1\1"
    header[28:40] = bytes(12)  # no page count and no free list: those of `new` would be lies about this file
    for counter in (24, 40):  # no holder may mistake its cached pages or schema for current
        header[counter : counter + 4] = (2**24 + secrets.randbelow(2**29)).to_bytes(4, "big")
    with raw.opened(path, write=True) as file:
        size = min(file.xFileSize(), raw.HEADER_BYTES)
        covered = file.xRead(size, 0) if size else b""
        file.xWrite(bytes(header), 0)
        file.xSync(apsw.SQLITE_SYNC_FULL)
    return covered


def put_header(path: Path, data: bytes) -> None:
    with raw.opened(path, write=True) as file:
        if data:
            file.xWrite(data, 0)
        if len(data) < raw.HEADER_BYTES:
            file.xTruncate(len(data))


def overwrite_bytes(path: Path, copy: Path) -> None:
    """For content that SQLite cannot open, which only an undo wants. Not atomic; nobody may hold the file."""
    admission.check(path)
    with raw.alone_with(path) as file, copy.open("rb") as source:
        for suffix in raw.SIDECARS:
            raw.sidecar(path, suffix).unlink(missing_ok=True)
        files.sync(path.parent)
        while chunk := source.read(1 << 16):
            file.xWrite(chunk, source.tell() - len(chunk))
        file.xTruncate(source.tell())
        file.xSync(apsw.SQLITE_SYNC_FULL)
        for suffix in raw.LOGS:
            if files.size_of(raw.sidecar(copy, suffix)):
                with raw.sidecar(copy, suffix).open("rb") as log, files.create(raw.sidecar(path, suffix), path) as out:
                    while chunk := log.read(raw.CHUNK_BYTES):
                        out.write(chunk)
                    out.flush()
                    os.fsync(out.fileno())
        files.sync(path.parent)

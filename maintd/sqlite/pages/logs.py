"""The WAL and the rollback journal, each read as the pages that it lays over the file."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from maintd.control import Control
from maintd.sqlite.pages.btree import u32
from maintd.sqlite.pages.geometry import PAGE_SIZES
from maintd.sqlite.reserved import running_sums

WAL_HEADER_BYTES = 32
FRAME_HEADER_BYTES = 24
WAL_BYTE_ORDERS = {0x377F0682: "<", 0x377F0683: ">"}
JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
JOURNAL_HEADER_BYTES = 28
_WORD = 0xFFFFFFFF


@dataclass
class Log:
    page_size: int = 0
    offsets: dict[int, int] = field(default_factory=dict)
    """Where in the log the valid image of each page starts."""
    page_count: int = 0
    """Of the database once the log is applied."""
    is_wal: bool = False
    stranded: bool = False
    """Commits lie, or may lie, beyond damage in the log, where SQLite would never find them."""
    end: int = 0
    """Of a WAL's last commit."""
    seal: bytes = b""
    """The WAL's header and that of the frame which holds that commit."""


def read_wal(file: BinaryIO, control: Control, earlier: Log | None = None) -> Log:
    """The committed frames, as SQLite's recovery would find them. Those that `earlier` has are not read again."""
    file.seek(0)
    header = file.read(WAL_HEADER_BYTES)
    order, page_size = WAL_BYTE_ORDERS.get(u32(header, 0)), u32(header, 8)
    total = (u32(header, 24), u32(header, 28))
    readable = len(header) == WAL_HEADER_BYTES and page_size in PAGE_SIZES
    if not (order and readable and total == running_sums(order, header[:24], (0, 0))):
        return Log(stranded=bool(file.read(1)))

    log = Log(page_size, is_wal=True)
    if earlier and earlier.end:
        last = os.pread(file.fileno(), FRAME_HEADER_BYTES, earlier.end - page_size - FRAME_HEADER_BYTES)
        if header + last == earlier.seal:
            log, total = replace(earlier, offsets=dict(earlier.offsets), stranded=False), (u32(last, 16), u32(last, 20))
            file.seek(earlier.end)
    pending: dict[int, int] = {}
    valid = True
    while len(frame := file.read(FRAME_HEADER_BYTES + page_size)) == FRAME_HEADER_BYTES + page_size:
        control.check()
        number, commit, ours = u32(frame, 0), u32(frame, 4), frame[8:16] == header[16:24]
        if valid and ours and number:
            total = running_sums(order, frame[:8] + frame[FRAME_HEADER_BYTES:], total)
        valid = valid and ours and number > 0 and total == (u32(frame, 16), u32(frame, 20))
        if not valid:
            # Frames of an earlier round have another salt, and those of a rollback have no commit mark.
            log.stranded |= ours and commit > 0
            continue
        pending[number] = file.tell() - page_size
        if commit:
            log.offsets.update(pending)
            log.page_count, log.end, log.seal = commit, file.tell(), header + frame[:FRAME_HEADER_BYTES]
            pending.clear()
    return log


def read_journal(file: BinaryIO, control: Control) -> Log:
    """The pages as they were before the transaction that a crash cut short. Empty unless the journal is hot."""
    log = Log()
    if _committed_elsewhere(file):
        return log
    file.seek(0)
    sector = 0
    while len(header := file.read(JOURNAL_HEADER_BYTES)) == JOURNAL_HEADER_BYTES and header.startswith(JOURNAL_MAGIC):
        records, nonce = u32(header, 8), u32(header, 12)
        if not sector:
            sector = u32(header, 20)
            if u32(header, 24) not in PAGE_SIZES or not 32 <= sector <= PAGE_SIZES[-1]:
                break
            log.page_size, log.page_count = u32(header, 24), u32(header, 16)
        file.seek(sector - JOURNAL_HEADER_BYTES, os.SEEK_CUR)
        for _ in range(records):
            control.check()
            entry = file.read(log.page_size + 8)
            page = entry[4:-4]
            if len(page) < log.page_size or not u32(entry, 0):
                return log
            if (nonce + sum(page[log.page_size - 200 : 0 : -200])) & _WORD != u32(entry, log.page_size + 4):
                return log
            log.offsets.setdefault(u32(entry, 0), file.tell() - log.page_size - 4)
        file.seek(-file.tell() % sector, os.SEEK_CUR)
    return log


def _committed_elsewhere(file: BinaryIO) -> bool:
    """A transaction over several files commits by deleting the super-journal that each journal names."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 16, 0))
    trailer = file.read(16)
    length = u32(trailer, 0)
    if trailer[8:] != JOURNAL_MAGIC or not 0 < length <= min(size - 16, 1024):
        return False
    file.seek(size - 16 - length)
    try:
        return not Path(os.fsdecode(file.read(length))).exists()
    except OSError:
        return False

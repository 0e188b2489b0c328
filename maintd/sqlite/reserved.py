"""The bytes that an extension may reserve at the end of every page. A write that ignores them ruins the file."""

import functools
import struct
from enum import Enum, auto
from pathlib import Path

import apsw

from maintd.sqlite import raw

CHECKSUM_BYTES = 8
_WORD = 0xFFFFFFFF


class Use(Enum):
    NONE = auto()
    BLANK = auto()  # as on Apple's systems
    CHECKSUMS = auto()  # by SQLite's own extension, cksumvfs
    UNKNOWN = auto()


def use_in(path: Path) -> Use:
    """Going by the first page."""
    header = raw.Header.of(path)
    if not (header.valid and header.reserved_bytes):
        return Use.NONE
    with raw.opened(path) as file:
        page = file.xRead(header.page_size, 0)
    if header.reserved_bytes == CHECKSUM_BYTES and has_right_checksum(page):
        return Use.CHECKSUMS
    return Use.UNKNOWN if any(page[-header.reserved_bytes :]) else Use.BLANK


def has_right_checksum(page: bytes) -> bool:
    if not page or len(page) % CHECKSUM_BYTES:
        return False
    return page[-CHECKSUM_BYTES:] == checksum(page)


def checksum(page: bytes) -> bytes:
    return struct.pack("<II", *running_sums("<", page[:-CHECKSUM_BYTES], (0, 0)))


def running_sums(byte_order: str, data: bytes, start: tuple[int, int]) -> tuple[int, int]:
    """The WAL's checksum, which the extension has taken over."""
    first, second = start
    for one, other in struct.iter_unpack(f"{byte_order}II", data):
        first = (first + one + second) & _WORD
        second = (second + other + first) & _WORD
    return first, second


@functools.cache
def checksum_vfs() -> str | None:
    """The name under which it is loaded. None on a platform for which APSW does not ship it."""
    from apsw import sqlite_extra

    usual = apsw.vfs_names()[0]
    try:
        sqlite_extra.load(apsw.Connection(":memory:"), "cksumvfs")
    except (LookupError, sqlite_extra.NotAvailable):
        return None
    apsw.set_default_vfs(usual)  # it has made itself the default
    return "cksmvfs"


def vfs_for(path: Path) -> str | None:
    return checksum_vfs() if use_in(path) is Use.CHECKSUMS else None


def against_writing(path: Path) -> str | None:
    use = use_in(path)
    if use is Use.UNKNOWN or (use is Use.CHECKSUMS and not checksum_vfs()):
        return "an extension that maintd lacks keeps data of its own at the end of every page"
    return None

"""A database as SQLite would see it after recovery: the file, with its log laid over it in memory."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from maintd.control import Control
from maintd.sqlite import raw, reserved
from maintd.sqlite.pages import btree, geometry, logs, record
from maintd.sqlite.pages.btree import Cell, Page, u32
from maintd.sqlite.pages.record import Record

DEFAULT_PAGE_SIZE = 4096
LOCK_BYTE = 1 << 30
MAX_ABSENT_PAGES = 1 << 24
"""How far beyond the file's end a log may reach. It bounds what a wrong page count can make us allocate."""
ZEROED_BYTES = 16
_SAMPLED_PAGES = 64


class Image:
    def __init__(
        self, read: geometry.Read, file_bytes: int, log: logs.Log | None = None, log_file: BinaryIO | None = None
    ) -> None:
        self._read = read
        self._file_bytes = file_bytes
        self.log = log or logs.Log()
        self._log_descriptor = log_file.fileno() if log_file else -1
        self.page_size = self.log.page_size or DEFAULT_PAGE_SIZE
        header = raw.Header(self._stored(1)[: raw.HEADER_BYTES])
        self.page_size, self.usable = self._measure(header)
        self.header = header if self._believable(header) else None
        """None where it is destroyed."""

        self.verifying = False
        """Whether a page that fails its checksum reads as zeros."""
        self.failed_checksums: set[int] = set()
        self._verified: set[int] = set()

        self._file_pages = -(-file_bytes // self.page_size)
        self.page_count = self._file_pages
        self.declared_pages = self._file_pages
        """More than `page_count` when the end of the file is missing."""
        if self.log.page_size:
            self.declared_pages = self.log.page_count
            self.page_count = min(self.log.page_count, self._file_pages + MAX_ABSENT_PAGES)
        elif self.header and header.data[24:28] == header.data[92:96]:
            self.declared_pages = self.field(28) or self._file_pages

    def bare(self) -> "Image":
        """The same file without its log."""
        return Image(self._read, self._file_bytes)

    def _measure(self, header: raw.Header) -> tuple[int, int]:
        stated = None
        if header.valid and self.log.page_size in (0, header.page_size):
            self.page_size = header.page_size
            stated = (header.page_size, max(header.page_size - header.data[20], geometry.MIN_USABLE_BYTES))
            if (first := btree.parse(1, self._stored(1), stated[1])) and first.sound:
                return stated
        found = geometry.guess(self._read, self._file_bytes)
        if found and self.log.page_size in (0, found[0]):
            return found
        return stated or (self.page_size, self.page_size)

    def _believable(self, header: raw.Header) -> bool:
        return header.valid and header.page_size == self.page_size

    def field(self, offset: int) -> int:
        """A 32-bit field of the header, or 0 without one."""
        return u32(self.header.data, offset) if self.header else 0

    @property
    def truncated(self) -> bool:
        ends_inside_page = self._file_bytes % self.page_size > 0 and self._file_pages not in self.log.offsets
        return ends_inside_page or sum(1 for _ in self.numbers()) + self._skips_lock_page < self.declared_pages

    @property
    def _skips_lock_page(self) -> bool:
        return self._file_pages < self.lock_page <= self.page_count

    @property
    def lock_page(self) -> int:
        """Never used, because the locks live on its bytes."""
        return LOCK_BYTE // self.page_size + 1

    def numbers(self) -> Iterator[int]:
        """Of the pages that exist."""
        yield from range(1, min(self._file_pages, self.page_count) + 1)
        yield from sorted(number for number in self.log.offsets if self._file_pages < number <= self.page_count)

    def _stored(self, number: int) -> bytes:
        if offset := self.log.offsets.get(number):
            return os.pread(self._log_descriptor, self.page_size, offset)
        return self._read(self.page_size, (number - 1) * self.page_size)

    def data(self, number: int) -> bytes:
        """Short or empty where the file ends."""
        if not 1 <= number <= self.page_count:
            return b""
        if number in self.log.offsets:
            return self._stored(number)
        data = self._read(self.page_size, (number - 1) * self.page_size)
        if self.verifying and number not in self._verified:
            if not reserved.has_right_checksum(data):
                self.failed_checksums.add(number)
                return bytes(len(data))
            self._verified.add(number)
        return data

    def unverified(self, number: int) -> Page | None:
        return btree.parse(number, self._stored(number), self.usable)

    def reserved_use(self) -> reserved.Use:
        """Going by a sample of sound pages, since the first may be destroyed."""
        if self.usable == self.page_size:
            return reserved.Use.NONE
        numbers = range(1, self.page_count + 1, self.page_count // _SAMPLED_PAGES + 1)
        pages = [page.data for page in map(self.unverified, numbers) if page and page.sound]
        if self.page_size - self.usable == reserved.CHECKSUM_BYTES and any(map(reserved.has_right_checksum, pages)):
            return reserved.Use.CHECKSUMS
        used = sum(any(data[self.usable :]) for data in pages)
        return reserved.Use.UNKNOWN if 2 * used > len(pages) else reserved.Use.BLANK

    def page(self, number: int) -> Page | None:
        return btree.parse(number, self.data(number), self.usable)

    def chain(self, cell: Cell, splices: Mapping[int, int]) -> tuple[list[int], bool]:
        """The overflow pages that hold a cell's payload as far as it goes, and whether that is all of it.

        `splices` gives the page that follows a page whose own pointer is broken.
        """
        _, size, start, end, number = cell
        left, room = size - (end - start), self.usable - 4
        pages: dict[int, None] = {}
        while left > 0:
            data = self.data(number)
            if number < 2 or number in pages or len(data) < 4 + min(left, room):
                return list(pages), False
            following = splices.get(number) or u32(data, 0)
            if following > max(self.page_count, self.declared_pages) or (following and left <= room):
                # Its first bytes are no pointer of this chain, so the rest is not ours either.
                return list(pages), False
            if not following and left > room and not any(data[4 : 4 + ZEROED_BYTES]):
                return list(pages), False
            pages[number] = None
            number, left = following, left - room
        return list(pages), True

    def zeroed_end(self, page: Page, cell: Cell, chain: list[int]) -> bool:
        """Whether zeros begin exactly with the last overflow page, whose pointer is 0 in any case."""
        _, size, start, end, _ = cell
        used = size - (end - start) - (len(chain) - 1) * (self.usable - 4)
        last = self.data(chain[-1])
        if used < ZEROED_BYTES or last[4] or last.count(0, 0, self.usable) < self.usable:
            return False
        before = self.data(chain[-2])[: self.usable] if len(chain) > 1 else page.data[start:end]
        return any(before[-2:])

    def record(self, page: Page, cell: Cell, chain: list[int]) -> Record | None:
        """A cell's record, as far as the page and those overflow pages hold it."""
        if not chain:
            return record.decode(page.data[cell[2] : cell[3]], cell[1])
        return record.decode(self.payload(page, cell, chain), cell[1])

    def payload(self, page: Page, cell: Cell, chain: list[int]) -> bytes:
        _, size, start, end, _ = cell
        payload = io.BytesIO()  # which hands its buffer over without a copy
        payload.write(page.data[start:end])
        for number in chain:
            payload.write(self.data(number)[4 : min(self.usable, 4 + size - payload.tell())])
        return payload.getvalue()


@contextmanager
def opened(path: Path, control: Control, *, wal: bool = True, earlier: logs.Log | None = None) -> Iterator[Image]:
    """Changes nothing, creates nothing and takes no lock. `earlier` is its log as it was read before."""
    with ExitStack() as stack:
        file = stack.enter_context(raw.opened(path))
        size = file.xFileSize()
        stranded = False
        for suffix, read_log in (("-wal", partial(logs.read_wal, earlier=earlier)), ("-journal", logs.read_journal)):
            if not (wal if suffix == "-wal" else size):
                continue
            with suppress(FileNotFoundError):
                log_file = stack.enter_context(raw.sidecar(path, suffix).open("rb"))
                log = read_log(log_file, control)
                stranded |= log.stranded
                if log.offsets:
                    image = Image(file.xRead, size, log, log_file)
                    break
        else:
            image = Image(file.xRead, size)
        image.log.stranded = stranded
        yield image

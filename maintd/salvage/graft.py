"""Writing b-trees into a private file page by page, which asks nothing of their meaning.

No connection may have the file open meanwhile. https://sqlite.org/fileformat2.html is the specification.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from maintd.control import Control
from maintd.sqlite import raw, reserved
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import Cell, u32
from maintd.sqlite.pages.image import LOCK_BYTE, Image
from maintd.sqlite.pages.survey import MAP_ENTRY_BYTES

_PAGE_COUNT, _LARGEST_ROOT = 28, 52
_ROOT, _FIRST_OVERFLOW, _LATER_OVERFLOW, _CHILD = 1, 3, 4, 5
"""The kinds of entry in a pointer map."""


class _Entry(NamedTuple):
    left: int
    """The page of the entries before it, or 0 on a leaf."""
    cell: bytes
    overflow: int


class PageWriter:
    """Adds pages at the end of the file, and keeps its pointer maps if it has any."""

    def __init__(self, file: BinaryIO, control: Control) -> None:
        self._descriptor = file.fileno()
        self._control = control
        header = raw.Header(os.pread(self._descriptor, raw.HEADER_BYTES, 0))
        self._size = header.page_size
        self._usable = self._size - header.reserved_bytes
        self._count = os.fstat(self._descriptor).st_size // self._size
        self._lock_page = LOCK_BYTE // self._size + 1
        self._largest_root = u32(header.data, _LARGEST_ROOT)
        self._maps: dict[int, bytearray] = {}

    def add_root(self, *, is_table: bool) -> int:
        """Of an empty tree. With pointer maps, roots must come before all other pages."""
        number = self._allocate()
        self._write(number, self._page(btree.TABLE_LEAF if is_table else btree.INDEX_LEAF, []))
        self._link(number, _ROOT, 0)
        self._largest_root = self._largest_root and number
        return number

    def graft(self, source: Image, page: int, number: int) -> int:
        """Copy the intact tree under `page` to the empty root `number`. Returns how many records it holds."""
        self._control.advance(1)
        stored = source.data(page)
        data, kind, count = bytearray(stored), stored[0], int.from_bytes(stored[3:5])
        if kind == btree.TABLE_LEAF and (skimmed := btree.skim(stored, self._usable)):
            cells = skimmed[1]
        else:
            parsed = btree.parse(page, stored, self._usable)
            assert parsed
            cells = parsed.cells
        for _, _, _, end, overflow in cells:
            if overflow:
                first = self._add_chain(_chain(source, overflow))
                self._link(first, _FIRST_OVERFLOW, number)
                data[end : end + 4] = first.to_bytes(4)
        records = 0 if kind == btree.TABLE_INTERIOR else count
        if kind < btree.INDEX_LEAF:
            for at in (*struct.unpack_from(f">{count}H", stored, 12), 8):
                child = self._allocate()
                self._link(child, _CHILD, number)
                records += self.graft(source, u32(stored, at), child)
                data[at : at + 4] = child.to_bytes(4)
        self._write(number, data)
        return records

    def overwrite(self, root: int, source: Image, page: int, cell: Cell) -> None:
        """Put a long record of another file over the one of the same rowid and size in this table."""
        rowid, size, start, end, overflow = cell
        here = btree.parse(root, self._read(root), self._usable)
        while here and not here.is_leaf:
            child = here.children[sum(key < rowid for key, *_ in here.cells)]
            here = btree.parse(child, self._read(child), self._usable)
        assert here
        ((first, last, number),) = (found[2:] for found in here.cells if found[:2] == (rowid, size))
        self._write(here.number, here.data[:first] + source.data(page)[start:end] + here.data[last:])
        for piece in _chain(source, overflow):
            self._control.check()
            pointer = self._read(number)[:4]
            self._write(number, pointer + piece)
            number = u32(pointer, 0)

    def fill_index(self, root: int, payloads: Iterable[bytes]) -> None:
        """Give an empty index these records, in this order."""
        level, last = [self._entry(payload) for payload in payloads], 0
        while len(cuts := self._cuts(level, 12 if last else 8)) > 1:
            above, start = [], 0
            for cut in cuts:
                number = self._allocate()
                self._write_index_page(number, level[start:cut], level[cut].left if cut < len(level) else last)
                above += [entry._replace(left=number) for entry in level[cut : cut + 1]]
                start = cut + 1
            level, last = above, number
        self._write_index_page(root, level, last)

    def _entry(self, payload: bytes) -> _Entry:
        most = (self._usable - 12) * 64 // 255 - 23
        if len(payload) <= most:
            return _Entry(0, _varint(len(payload)) + payload, 0)
        local, room = btree.local_bytes(len(payload), most, self._usable), self._usable - 4
        first = self._add_chain(payload[at : at + room] for at in range(local, len(payload), room))
        return _Entry(0, _varint(len(payload)) + payload[:local] + first.to_bytes(4), first)

    def _cuts(self, level: list[_Entry], header_bytes: int) -> list[int]:
        """Where each page of a level ends. The entry at such a place moves up, to lie between two pages."""
        cuts, used = [], header_bytes
        for at, entry in enumerate(level):
            used += 2 + len(_cell(entry))
            if used > self._usable:
                cuts.append(min(at, len(level) - 2))  # the last page may not be empty
                used = header_bytes
        return [*cuts, len(level)]

    def _write_index_page(self, number: int, entries: list[_Entry], right: int) -> None:
        kind = btree.INDEX_INTERIOR if right else btree.INDEX_LEAF
        self._write(number, self._page(kind, [_cell(entry) for entry in entries], right))
        for child in filter(None, [right, *(entry.left for entry in entries)]):
            self._link(child, _CHILD, number)
        for first in filter(None, (entry.overflow for entry in entries)):
            self._link(first, _FIRST_OVERFLOW, number)

    def _page(self, kind: int, cells: list[bytes], right: int = 0) -> bytearray:
        data, content, pointers = bytearray(self._size), self._usable, []
        for cell in cells:
            data[content - len(cell) : content] = cell
            content -= len(cell)
            pointers.append(content)
        head = struct.pack(">BHHHB", kind, 0, len(cells), content % 65_536, 0) + (right.to_bytes(4) if right else b"")
        head += struct.pack(f">{len(pointers)}H", *pointers)
        data[: len(head)] = head
        return data

    def _add_chain(self, pieces: Iterator[bytes]) -> int:
        first = number = self._allocate()
        piece = next(pieces)
        for next_piece in pieces:
            following = self._allocate()
            self._write(number, following.to_bytes(4) + piece)
            self._link(following, _LATER_OVERFLOW, number)
            number, piece = following, next_piece
        self._write(number, bytes(4) + piece)
        return first

    def _allocate(self) -> int:
        self._count += 1
        while self._count == self._lock_page or (self._largest_root and self._count == self._map_of(self._count)):
            self._count += 1
        return self._count

    def _map_of(self, number: int) -> int:
        stride = self._usable // MAP_ENTRY_BYTES + 1
        page = (number - 2) // stride * stride + 2
        return page + (page == self._lock_page)

    def _link(self, number: int, kind: int, parent: int) -> None:
        if self._largest_root:
            page = self._map_of(number)
            if page not in self._maps:
                self._maps[page] = bytearray(self._read(page).ljust(self._size, b"\0"))
            struct.pack_into(">BI", self._maps[page], MAP_ENTRY_BYTES * (number - page - 1), kind, parent)

    def _read(self, number: int) -> bytes:
        return os.pread(self._descriptor, self._size, (number - 1) * self._size)

    def _write(self, number: int, data: bytes | bytearray) -> None:
        _write_at(self._descriptor, data[: self._usable].ljust(self._size, b"\0"), (number - 1) * self._size)

    def finish(self) -> None:
        for number, data in self._maps.items():
            self._write(number, data)
        _write_at(self._descriptor, self._count.to_bytes(4), _PAGE_COUNT)
        _write_at(self._descriptor, self._largest_root.to_bytes(4), _LARGEST_ROOT)

    def add_checksums(self) -> None:
        for offset in range(0, self._count * self._size, self._size):
            self._control.check()
            checksum = reserved.checksum(os.pread(self._descriptor, self._size, offset))
            _write_at(self._descriptor, checksum, offset + self._usable)


@contextmanager
def writing(path: Path, control: Control) -> Iterator[PageWriter]:
    with path.open("r+b", buffering=0) as file:
        writer = PageWriter(file, control)
        yield writer
        writer.finish()


def _write_at(descriptor: int, data: bytes | bytearray, offset: int) -> None:
    """A write that the disk has no room for is first only cut short."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _chain(source: Image, number: int) -> Iterator[bytes]:
    while number:
        data = source.data(number)
        yield data[4 : source.usable]
        number = u32(data, 0)


def _cell(entry: _Entry) -> bytes:
    return entry.left.to_bytes(4) + entry.cell if entry.left else entry.cell.ljust(btree.MIN_CELL_BYTES, b"\0")


def _varint(number: int) -> bytes:
    groups = [number & 0x7F]
    while number := number >> 7:
        groups.append(number & 0x7F | 0x80)
    return bytes(reversed(groups))

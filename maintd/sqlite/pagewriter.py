"""Writing b-trees into a private file from records that are already in order, which asks nothing of their meaning.

SQLite would need the application's collations and functions to insert them, and would not keep every byte.
No connection may have the file open meanwhile. https://sqlite.org/fileformat2.html is the specification.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from maintd.base import files
from maintd.sqlite import raw
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.image import LOCK_BYTE
from maintd.sqlite.pages.record import pack_varint
from maintd.sqlite.pages.survey import MAP_ENTRY_BYTES

_PAGE_COUNT, LARGEST_ROOT = 28, 52
"""Places in the header. The second is 0 unless the file has auto_vacuum, and so pointer maps."""
_ROOT, FIRST_OVERFLOW, _LATER_OVERFLOW, CHILD = 1, 3, 4, 5
"""A page's role in a pointer map."""

_Payload = bytes | memoryview
_pack_length = lru_cache(maxsize=8_192)(pack_varint)


class _Cell(Struct, gc=False):
    body: bytes
    """Without the pointer to its child."""
    overflow: int = 0
    child: int = 0
    rowid: int = 0


def first_page(size: int, usable: int, fields: Mapping[int, int]) -> bytes:
    """Of an empty database."""
    no_schema = _page_header(btree.TABLE_LEAF, 0, usable, 0)
    return (raw.new_header(size, usable, fields) + no_schema).ljust(size, b"\0")


class PageWriter:
    """Adds pages at the end of a file that has at least its first. Add every root, then the trees, then `finish`."""

    def __init__(self, file: BinaryIO, folder: Path) -> None:
        file.flush()
        self._descriptor = file.fileno()
        self._folder = folder
        header = raw.Header(os.pread(self._descriptor, raw.HEADER_BYTES, 0))
        self.size = header.page_size
        self.usable = self.size - header.reserved_bytes
        self.count = os.fstat(self._descriptor).st_size // self.size
        self._lock_page = LOCK_BYTE // self.size + 1
        self._largest_root = btree.u32(header.data, LARGEST_ROOT)
        self._maps: dict[int, bytearray] = {}

    def add_root(self, *, is_table: bool) -> int:
        """Of an empty tree. With pointer maps, roots must come before all other pages."""
        number = self._write_page(self.allocate(), btree.TABLE_LEAF if is_table else btree.INDEX_LEAF, [], 0)
        self.link(number, _ROOT, 0)
        if self._largest_root:
            self._largest_root = number
        return number

    def fill_table(self, root: int, rows: Iterable[tuple[int, _Payload]]) -> None:
        """Give an empty tree these rowids and records, in this order."""
        cells = (self._cell(payload, rowid) for rowid, payload in rows)
        self._fill(root, btree.TABLE_LEAF, btree.TABLE_INTERIOR, cells)

    def fill_index(self, root: int, payloads: Iterable[_Payload]) -> None:
        """As for a table. One without rowids is an index too."""
        cells = (self._cell(payload, None) for payload in payloads)
        self._fill(root, btree.INDEX_LEAF, btree.INDEX_INTERIOR, cells)

    def write_interior(
        self, number: int, children: list[int], dividers: list[tuple[int, _Payload]], *, is_table: bool
    ) -> None:
        """One page, on which they must fit. Between each two children lies a table's rowid, or an index's record."""
        cells = [_Cell(pack_varint(rowid)) if is_table else self._cell(payload, None) for rowid, payload in dividers]
        cells = [replace(cell, child=child) for cell, child in zip(cells, children[:-1], strict=True)]
        self._write_page(number, btree.TABLE_INTERIOR if is_table else btree.INDEX_INTERIOR, cells, children[-1])

    def state_page_count(self, count: int) -> None:
        self.write_at(count.to_bytes(4), _PAGE_COUNT)

    def finish(self) -> None:
        for number, data in self._maps.items():
            self.write(number, data)
        self.state_page_count(self.count)
        self.write_at(self._largest_root.to_bytes(4), LARGEST_ROOT)

    def _fill(self, root: int, kind: int, interior: int, cells: Iterable[_Cell]) -> None:
        """Level by level, from the leaves up."""
        right = 0
        while True:
            dividers = []
            for held, divider in self._pages_of(kind, cells):
                if divider:
                    number = self._write_page(self.allocate(), kind, held, divider.child)
                    dividers.append(replace(divider, child=number))
            # Page 1 has less room. It alone may be an interior page with no cell.
            if not dividers and self._room(kind, root) >= sum(_bytes_on_page(kind, cell) for cell in held):
                self._write_page(root, kind, held, right)
                return
            right = self._write_page(self.allocate(), kind, held, right)
            kind, cells = interior, dividers

    def _pages_of(self, kind: int, cells: Iterable[_Cell]) -> Iterator[tuple[list[_Cell], _Cell | None]]:
        """The cells of each page of one level, with the cell that follows it on the level above. The last has none."""
        held: list[_Cell] = []
        room = self._room(kind)
        for cell in cells:
            size = _bytes_on_page(kind, cell)
            if size > room:
                # A table's leaves keep every row. Elsewhere the divider leaves the page.
                divider = _Cell(pack_varint(held[-1].rowid)) if kind == btree.TABLE_LEAF else held.pop()
                yield held, divider
                held, room = [], self._room(kind)
            held.append(cell)
            room -= size
        yield held, None

    def _room(self, kind: int, number: int = 0) -> int:
        return self.usable - (8 if kind >= btree.INDEX_LEAF else 12) - (raw.HEADER_BYTES if number == 1 else 0)

    def _cell(self, payload: _Payload, rowid: int | None) -> _Cell:
        """Writes the overflow pages that it needs."""
        if rowid is None:
            start, most = _pack_length(len(payload)), (self.usable - 12) * 64 // 255 - 23
        else:
            start, most = _pack_length(len(payload)) + pack_varint(rowid), self.usable - 35
        if len(payload) <= most:
            return _Cell(start + payload, 0, 0, rowid or 0)
        local, room = btree.local_bytes(len(payload), most, self.usable), self.usable - 4
        first = self.add_chain(payload[at : at + room] for at in range(local, len(payload), room))
        return _Cell(start + payload[:local] + first.to_bytes(4), first, 0, rowid or 0)

    def _write_page(self, number: int, kind: int, cells: list[_Cell], right: int) -> int:
        if kind >= btree.INDEX_LEAF:
            bodies = [cell.body.ljust(btree.MIN_CELL_BYTES, b"\0") for cell in cells]
        else:
            bodies = [cell.child.to_bytes(4) + cell.body for cell in cells]
        content = self.usable - sum(map(len, bodies))
        pointers = list(accumulate(map(len, bodies), initial=content))[:-1]
        top = self.read(1)[: raw.HEADER_BYTES] if number == 1 else b""
        top += _page_header(kind, len(cells), content, right) + struct.pack(f">{len(cells)}H", *pointers)
        self.write(number, top.ljust(content, b"\0") + b"".join(bodies))
        if self._largest_root:
            self.link(right, CHILD, number)
            for cell in cells:
                self.link(cell.child, CHILD, number)
                self.link(cell.overflow, FIRST_OVERFLOW, number)
        return number

    def add_chain(self, pieces: Iterator[_Payload]) -> int:
        """Returns the first of these overflow pages, which the caller must link."""
        first = number = self.allocate()
        piece = next(pieces)
        for next_piece in pieces:
            following = self.allocate()
            self.write(number, following.to_bytes(4) + piece)
            self.link(following, _LATER_OVERFLOW, number)
            number, piece = following, next_piece
        self.write(number, bytes(4) + piece)
        return first

    def allocate(self) -> int:
        if self.count * self.size % files.FLUSH_BYTES <= self.size:
            files.need_space(self._folder, files.FLUSH_BYTES, "the new database")
        self.count += 1
        while self.count == self._lock_page or (self._largest_root and self.count == self._map_of(self.count)):
            self.count += 1
        return self.count

    def link(self, number: int, role: int, parent: int) -> None:
        """Note a page in its pointer map, if the file has those."""
        if number and self._largest_root:
            page = self._map_of(number)
            if page not in self._maps:
                self._maps[page] = bytearray(self.read(page).ljust(self.size, b"\0"))
            struct.pack_into(">BI", self._maps[page], MAP_ENTRY_BYTES * (number - page - 1), role, parent)

    def _map_of(self, number: int) -> int:
        stride = self.usable // MAP_ENTRY_BYTES + 1
        page = (number - 2) // stride * stride + 2
        return page + 1 if page == self._lock_page else page

    def read(self, number: int) -> bytes:
        return os.pread(self._descriptor, self.size, (number - 1) * self.size)

    def write(self, number: int, data: bytes | bytearray) -> None:
        self.write_at(data[: self.usable].ljust(self.size, b"\0"), (number - 1) * self.size)

    def write_at(self, data: bytes | bytearray, offset: int) -> None:
        """A write that the disk has no room for is first only cut short."""
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written


def _page_header(kind: int, cells: int, content: int, right: int) -> bytes:
    header = struct.pack(">BHHHB", kind, 0, cells, content % 65_536, 0)
    return header if kind >= btree.INDEX_LEAF else header + right.to_bytes(4)


def _bytes_on_page(kind: int, cell: _Cell) -> int:
    """With its two-byte pointer."""
    size = len(cell.body)
    if kind < btree.INDEX_LEAF:
        return 2 + 4 + size
    return 2 + (size if size > btree.MIN_CELL_BYTES else btree.MIN_CELL_BYTES)

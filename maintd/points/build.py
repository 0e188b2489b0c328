"""Writing a new database file from records that are already in order. https://sqlite.org/fileformat2.html

SQLite would need the application's collations and functions to insert them, and would not keep every byte.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

from maintd import files
from maintd.points.facts import Header
from maintd.points.frames import ROWID
from maintd.sqlite import raw
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.image import LOCK_BYTE
from maintd.sqlite.pages.master import ENCODINGS

_ROOT, _FIRST_OVERFLOW, _LATER_OVERFLOW, _CHILD = 1, 3, 4, 5
"""A page's role in the pointer map, which only a file with auto_vacuum has."""
_MAP_ENTRY = struct.Struct(">BI")
_INCREMENTAL = 2


class _Cell(NamedTuple):
    body: bytes
    """Without the pointer to its child."""
    overflow: int = 0
    child: int = 0
    rowid: int = 0


def varint(number: int) -> bytes:
    if 0 <= number < 0x80:
        return bytes([number])
    number %= 2**64
    if number >> 56:
        return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(57, 7, -7)), number & 0xFF])
    top = (number.bit_length() - 1) // 7 * 7
    return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(top, 0, -7)), number & 0x7F])


class Builder:
    """Call `new_root` for every tree but the schema's, then `write_tree` for each and for page 1, then `finish`."""

    def __init__(self, file: BinaryIO, folder: Path, header: Header) -> None:
        self._file = file
        self._folder = folder
        self._header = header
        self._size = header.page_size
        self._usable = header.page_size - header.reserved_bytes
        self._lock_page = LOCK_BYTE // self._size + 1
        self._last_page = self._last_root = 1
        self._maps: dict[int, bytearray] = {}

    def new_root(self) -> int:
        """With auto_vacuum, the roots must come before all other pages."""
        self._last_root = self._allocate()
        self._map(self._last_root, _ROOT, 0)
        return self._last_root

    def write_tree(self, root: int, has_rowids: bool, entries: Iterable[bytes]) -> None:
        kind = btree.TABLE_LEAF if has_rowids else btree.INDEX_LEAF
        cells: Iterable[_Cell] = (self._cell(entry, has_rowids) for entry in entries)
        right = 0
        while True:
            dividers = []
            for held, divider in self._fill_pages(kind, cells):
                if divider:
                    number = self._write_page(self._allocate(), kind, held, divider.child)
                    dividers.append(divider._replace(child=number))
            # Page 1 has less room. It alone may be an interior page with no cell.
            if not dividers and self._room(kind, root) >= sum(_bytes_on_page(kind, cell) for cell in held):
                self._write_page(root, kind, held, right)
                return
            right = self._write_page(self._allocate(), kind, held, right)
            kind, cells = btree.TABLE_INTERIOR if has_rowids else btree.INDEX_INTERIOR, dividers

    def finish(self) -> None:
        for number, data in self._maps.items():
            self._put(number, data)
        fields = self._header
        header = bytearray(raw.HEADER_BYTES)
        header[:24] = raw.MAGIC + (self._size % 65_535).to_bytes(2) + bytes([1, 1, fields.reserved_bytes, 64, 32, 32])
        numbers = {
            24: 1,  # the change counter, which must equal that at 92 for the page count to hold
            28: self._last_page,
            40: 1,  # the schema cookie
            44: fields.schema_format,
            52: self._last_root if fields.auto_vacuum else 0,
            56: ENCODINGS.index(fields.encoding) + 1,
            60: fields.user_version,
            64: fields.auto_vacuum == _INCREMENTAL,
            68: fields.application_id,
            92: 1,
        }
        for offset, number in numbers.items():
            header[offset : offset + 4] = (number % 2**32).to_bytes(4)
        self._file.seek(0)
        self._file.write(header)

    def _fill_pages(self, kind: int, cells: Iterable[_Cell]) -> Iterator[tuple[list[_Cell], _Cell | None]]:
        """The cells of each page of one level, with the cell that follows it on the level above. The last has none."""
        held: list[_Cell] = []
        room = self._room(kind)
        for cell in cells:
            if _bytes_on_page(kind, cell) > room:
                # A table's leaves keep every row. Elsewhere the divider leaves the page.
                divider = _Cell(varint(held[-1].rowid)) if kind == btree.TABLE_LEAF else held.pop()
                yield held, divider
                held, room = [], self._room(kind)
            held.append(cell)
            room -= _bytes_on_page(kind, cell)
        yield held, None

    def _room(self, kind: int, number: int = 0) -> int:
        return self._usable - (8 if kind >= btree.INDEX_LEAF else 12) - (raw.HEADER_BYTES if number == 1 else 0)

    def _cell(self, entry: bytes, has_rowids: bool) -> _Cell:
        """Writes the overflow pages that it needs."""
        if has_rowids:
            (rowid,), payload = ROWID.unpack_from(entry), memoryview(entry)[ROWID.size :]
            start, most = varint(len(payload)) + varint(rowid), self._usable - 35
        else:
            rowid, payload = 0, memoryview(entry)
            start, most = varint(len(payload)), (self._usable - 12) * 64 // 255 - 23
        if len(payload) <= most:
            return _Cell(start + payload, 0, 0, rowid)
        least, room = (self._usable - 12) * 32 // 255 - 23, self._usable - 4
        local = least + (len(payload) - least) % room
        if local > most:
            local = least
        first = number = self._allocate()
        for at in range(local, len(payload), room):
            following = self._allocate() if at + room < len(payload) else 0
            self._put(number, following.to_bytes(4) + payload[at : at + room])
            self._map(following, _LATER_OVERFLOW, number)
            number = following
        return _Cell(start + payload[:local] + first.to_bytes(4), first, 0, rowid)

    def _write_page(self, number: int, kind: int, cells: list[_Cell], right: int) -> int:
        leaf = kind >= btree.INDEX_LEAF
        bodies = [c.body.ljust(btree.MIN_CELL_BYTES, b"\0") if leaf else c.child.to_bytes(4) + c.body for c in cells]
        content = self._usable - sum(map(len, bodies))
        pointers = list(accumulate(map(len, bodies), initial=content))[:-1]
        top = bytes(raw.HEADER_BYTES if number == 1 else 0)
        top += struct.pack(">BHHHB", kind, 0, len(cells), content % 65_536, 0) + (b"" if leaf else right.to_bytes(4))
        top += struct.pack(f">{len(cells)}H", *pointers)
        self._put(number, top.ljust(content, b"\0") + b"".join(bodies))
        self._map(right, _CHILD, number)
        for cell in cells:
            self._map(cell.child, _CHILD, number)
            self._map(cell.overflow, _FIRST_OVERFLOW, number)
        return number

    def _put(self, number: int, data: bytes | bytearray) -> None:
        if (offset := (number - 1) * self._size) % files.FLUSH_BYTES < self._size:
            files.need_space(self._folder, files.FLUSH_BYTES, "the restored database")
        self._file.seek(offset)
        self._file.write(data.ljust(self._size, b"\0"))

    def _allocate(self) -> int:
        number = self._last_page + 1
        while number == self._lock_page or (self._header.auto_vacuum and number == self._map_page(number)):
            number += 1
        self._last_page = number
        return number

    def _map_page(self, number: int) -> int:
        group = self._usable // _MAP_ENTRY.size + 1
        page = (number - 2) // group * group + 2
        return page + 1 if page == self._lock_page else page

    def _map(self, number: int, role: int, parent: int) -> None:
        if number and self._header.auto_vacuum:
            page = self._map_page(number)
            if page not in self._maps:
                self._maps[page] = bytearray(self._size)
            _MAP_ENTRY.pack_into(self._maps[page], (number - page - 1) * _MAP_ENTRY.size, role, parent)


def _bytes_on_page(kind: int, cell: _Cell) -> int:
    """With its two-byte pointer."""
    return 2 + (max(len(cell.body), btree.MIN_CELL_BYTES) if kind >= btree.INDEX_LEAF else 4 + len(cell.body))

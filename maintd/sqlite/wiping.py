"""Zeroing the bytes of a private copy that no row uses. SQLite leaves deleted text in them."""

import os
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from maintd.control import Control
from maintd.sqlite import raw, reserved
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import u32

_FIRST_TRUNK_AT = 32
_Span = tuple[int, int]


class Unused(NamedTuple):
    """One page, and where in it no row has a byte."""

    number: int
    data: bytes
    spans: list[_Span]
    tree: str | None = None
    """The table or index that it belongs to. None for a free page."""

    @property
    def pieces(self) -> list[bytes]:
        return [self.data[start:end] for start, end in self.spans]


def wipe_unused(path: Path, control: Control) -> None:
    """The copy has no log, and we may write to it. No page moves, so every rowid and every order stays.

    Check its pages afterwards: this takes their word for what is free.
    """
    header = raw.Header.of(path)
    size, usable = header.page_size, header.page_size - header.reserved_bytes
    has_checksums = reserved.use_in(path) is reserved.Use.CHECKSUMS
    with path.open("r+b", buffering=0) as file:
        for number, before, spans, _ in unused(path, control):
            page = bytearray(before)
            for start, end in spans:
                page[start:end] = bytes(end - start)
            if page != before:
                if has_checksums:
                    page[usable:] = reserved.checksum(bytes(page))
                os.pwrite(file.fileno(), page, (number - 1) * size)


def unused(path: Path, control: Control) -> Iterator[Unused]:
    """Of a private copy without a log."""
    header = raw.Header.of(path)
    size, usable = header.page_size, header.page_size - header.reserved_bytes
    with path.open("rb", buffering=0) as file, closing(open_frozen(path)) as reader:

        def read(number: int) -> bytes:
            control.check()
            return os.pread(file.fileno(), size, (number - 1) * size)

        reader.execute("CREATE VIRTUAL TABLE temp.pages USING dbstat(main)")  # a table may have the usual name
        query = "SELECT pageno, pagetype, unused, name FROM temp.pages WHERE unused > 0"
        for number, kind, spare, tree in reader.execute(query):
            data = read(number)
            if kind == "overflow":
                yield Unused(number, data, [(usable - spare, usable)], tree)
            elif kind in ("leaf", "internal"):
                yield Unused(number, data, list(_gaps(number, data)), tree)
        trunk, seen = u32(header.data, _FIRST_TRUNK_AT), {0}
        while trunk not in seen:
            seen.add(trunk)
            data = read(trunk)
            count = u32(data, 4)
            for leaf in struct.unpack_from(f">{count}I", data, 8):
                yield Unused(leaf, read(leaf), [(0, usable)])
            yield Unused(trunk, data, [(8 + 4 * count, usable)])
            trunk = u32(data, 0)


def _gaps(number: int, data: bytes) -> Iterator[_Span]:
    """Of a b-tree page: the room before its cells, and the free blocks among them."""
    base = raw.HEADER_BYTES if number == 1 else 0
    kind, block, cells, content = struct.unpack_from(">BHHH", data, base)
    yield base + (8 if kind >= btree.INDEX_LEAF else 12) + 2 * cells, content or 65_536
    while block:
        following, length = struct.unpack_from(">HH", data, block)
        yield block + 4, block + length
        block = following if following > block else 0

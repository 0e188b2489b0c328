"""Copying intact b-trees and long records from the damaged file into the new store, page for page."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maintd.control import Control
from maintd.sqlite import reserved
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import Cell, u32
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pagewriter import CHILD, FIRST_OVERFLOW, PageWriter


@contextmanager
def writing(path: Path) -> Iterator[PageWriter]:
    with path.open("r+b", buffering=0) as file:
        writer = PageWriter(file, path.parent)
        yield writer
        writer.finish()


def copy_tree(writer: PageWriter, root: int, source: Image, page: int, control: Control) -> int:
    """Copy the intact tree under `page` to an empty root. Returns how many records it holds."""
    control.advance(1)
    stored = source.data(page)
    data, kind, count = bytearray(stored), stored[0], int.from_bytes(stored[3:5])
    if kind == btree.TABLE_LEAF and (skimmed := btree.skim(stored, writer.usable)):
        cells = skimmed[1]
    else:
        parsed = btree.parse(page, stored, writer.usable)
        assert parsed
        cells = parsed.cells
    for _, _, _, end, overflow in cells:
        if overflow:
            first = writer.add_chain(_chain(source, overflow))
            writer.link(first, FIRST_OVERFLOW, root)
            data[end : end + 4] = first.to_bytes(4)
    records = 0 if kind == btree.TABLE_INTERIOR else count
    if kind < btree.INDEX_LEAF:
        for at in (*struct.unpack_from(f">{count}H", stored, 12), 8):
            child = writer.allocate()
            writer.link(child, CHILD, root)
            records += copy_tree(writer, child, source, u32(stored, at), control)
            data[at : at + 4] = child.to_bytes(4)
    writer.write(root, data)
    return records


def copy_record(writer: PageWriter, root: int, source: Image, page: int, cell: Cell, control: Control) -> None:
    """Put a long record over the one of the same rowid and size in this table."""
    rowid, size, start, end, overflow = cell
    here = btree.parse(root, writer.read(root), writer.usable)
    while here and not here.is_leaf:
        child = here.children[sum(key < rowid for key, *_ in here.cells)]
        here = btree.parse(child, writer.read(child), writer.usable)
    assert here
    ((first, last, number),) = (found[2:] for found in here.cells if found[:2] == (rowid, size))
    writer.write(here.number, here.data[:first] + source.data(page)[start:end] + here.data[last:])
    for piece in _chain(source, overflow):
        control.check()
        pointer = writer.read(number)[:4]
        writer.write(number, pointer + piece)
        number = u32(pointer, 0)


def add_checksums(writer: PageWriter, control: Control) -> None:
    for number in range(1, writer.count + 1):
        control.check()
        writer.write_at(reserved.checksum(writer.read(number)), (number - 1) * writer.size + writer.usable)


def _chain(source: Image, number: int) -> Iterator[bytes]:
    while number:
        data = source.data(number)
        yield data[4 : source.usable]
        number = u32(data, 0)

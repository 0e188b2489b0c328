"""One b-tree page, taken apart with no trust in any of its numbers."""

import struct
from dataclasses import dataclass

from maintd.sqlite.pages.record import varint
from maintd.sqlite.raw import HEADER_BYTES

INDEX_INTERIOR, TABLE_INTERIOR, INDEX_LEAF, TABLE_LEAF = KINDS = (2, 5, 10, 13)
MAX_PAYLOAD_BYTES = 2**31 - 1
MIN_CELL_BYTES = 4
MAX_FRAGMENT_BYTES = 3

Cell = tuple[int, int, int, int, int]
"""The rowid (0 in an index), the payload's size, where its local part starts and ends, and its first overflow page.

A plain tuple, because a large file has millions of them.
"""

_read_header = struct.Struct(">BHHHB").unpack_from
_read_freeblock = struct.Struct(">HH").unpack_from


@dataclass(slots=True)
class Page:
    number: int
    data: bytes
    kind: int
    cells: list[Cell]
    """Those that can be read, in key order."""
    children: list[int]
    """Of an interior page: one before each cell, and one after the last."""
    sound: bool
    """Its cells and its free space cover it exactly, as they do on every page that SQLite wrote."""
    extent: int
    """Where its last cell or free block ends."""
    frayed: frozenset[Cell] = frozenset()
    """Cells that border on damage, which may reach into them."""

    @property
    def is_table(self) -> bool:
        return self.kind in (TABLE_INTERIOR, TABLE_LEAF)

    @property
    def is_leaf(self) -> bool:
        return self.kind >= INDEX_LEAF


def u32(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 4])


def parse(number: int, data: bytes, usable: int) -> Page | None:
    """None if it is no b-tree page. `data` is short where the file ends inside the page."""
    base = HEADER_BYTES if number == 1 else 0
    if len(data) < base + 12 or data[base] not in KINDS:
        return None
    kind, freeblock, count, content, fragments = _read_header(data, base)
    content = content or 65_536
    pointers_at = base + (8 if kind >= INDEX_LEAF else 12)
    floor, limit = pointers_at + 2 * count, min(usable, len(data))
    if floor > limit:
        return None

    most = usable - 35 if kind == TABLE_LEAF else (usable - 12) * 64 // 255 - 23
    skip = 0 if kind >= INDEX_LEAF else 4
    cells: list[Cell] = []
    spans: list[tuple[int, int]] = []
    for pointer in struct.unpack_from(f">{count}H", data, pointers_at):
        at, size, key, overflow = pointer + skip, 0, 0, 0
        try:
            if kind != TABLE_INTERIOR:
                size = data[at]
                if size < 0x80:
                    at += 1
                elif (low := data[at + 1]) < 0x80:
                    size, at = (size & 0x7F) << 7 | low, at + 2
                else:
                    size, at = varint(data, at)
            if kind & 1:
                key = data[at]
                if key < 0x80:
                    at += 1
                elif (middle := data[at + 1]) < 0x80:
                    key, at = (key & 0x7F) << 7 | middle, at + 2
                elif (low := data[at + 2]) < 0x80:
                    key, at = (key & 0x7F) << 14 | (middle & 0x7F) << 7 | low, at + 3
                else:
                    key, at = varint(data, at)
        except IndexError:
            continue
        if size <= most:
            if size < 2 and kind != TABLE_INTERIOR:
                continue
            end = stop = at + size
        elif size <= MAX_PAYLOAD_BYTES:
            end = at + local_bytes(size, most, usable)
            overflow, stop = u32(data, end), end + 4
        else:
            continue
        if pointer >= floor and stop <= limit:
            cells.append((key, size, at, end, overflow))
            spans.append((pointer, stop if stop - pointer >= MIN_CELL_BYTES else pointer + MIN_CELL_BYTES))

    free = _freeblocks(data, freeblock, floor, limit) if freeblock else []
    extent, slack = content, 0
    for start, stop in sorted(spans + free if free else spans):
        if start < extent:
            slack = -usable
            break
        slack += start - extent
        extent = stop
    sound = len(cells) == count and free is not None and floor <= content and slack >= 0
    sound = sound and extent <= usable and slack + usable - extent == fragments
    children = [*(u32(data, start) for start, _ in spans), u32(data, base + 8)] if skip else []
    page = Page(number, data, kind, cells, children, sound, extent)
    if not sound and not skip and len(data) >= usable:
        _sift(page, spans, free or [], content if floor <= content <= usable else floor, usable)
    return page


def skim(data: bytes, usable: int) -> tuple[int, list[Cell]] | None:
    """Of what looks like a table leaf: its first rowid, and its cells that overflow. Far faster than `parse`."""
    if len(data) < usable or data[0] != TABLE_LEAF or not 0 < (count := data[3] << 8 | data[4]) < usable // 4:
        return None
    pointers = struct.unpack_from(f">{count}H", data, 8)
    most = usable - 35
    large = 0x80 | most >> 7 if most < 1 << 14 else 0x100
    spilling = []
    try:
        for at in pointers:
            if data[at] >= 0x80 and (data[at] >= large or data[at + 1] >= 0x80):
                size, after = varint(data, at)
                if size > most:
                    rowid, start = varint(data, after)
                    end = start + local_bytes(size, most, usable)
                    spilling.append((rowid, size, start, end, u32(data, end)))
        return varint(data, varint(data, pointers[0])[1])[0], spilling
    except IndexError:
        return None


def local_bytes(size: int, most: int, usable: int) -> int:
    """How much of a payload that overflows stays on the page."""
    least = (usable - 12) * 32 // 255 - 23
    local = least + (size - least) % (usable - 4)
    return local if local <= most else least


def _freeblocks(data: bytes, at: int, floor: int, limit: int) -> list[tuple[int, int]] | None:
    blocks = []
    while at:
        if not floor <= at <= limit - 4:
            return None
        following, size = _read_freeblock(data, at)
        if size < 4 or at + size > limit:
            return None
        blocks.append((at, at + size))
        at, floor = following, at + size
    return blocks


def _sift(page: Page, spans: list[tuple[int, int]], free: list[tuple[int, int]], content: int, usable: int) -> None:
    """On a damaged leaf, mark the cells that may be deleted rows or may have lost their end."""
    vacant = bytearray(usable)
    for start, stop in [(0, content), *free]:
        vacant[start:stop] = b"\1" * (stop - start)
    starts = {usable, *(start for start, _ in spans + free)}
    page.frayed = frozenset(
        cell
        for cell, (start, stop) in zip(page.cells, spans, strict=True)
        if vacant[start] or starts.isdisjoint(range(stop, stop + MAX_FRAGMENT_BYTES + 1))
    )
    page.cells = list(dict.fromkeys(page.cells))

"""The page size of a file whose header cannot be believed."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from maintd.sqlite import raw
from maintd.sqlite.pages import btree, record

Read = Callable[[int, int], bytes]
"""Takes an amount and an offset, and returns fewer bytes at the end of the file."""

PAGE_SIZES = tuple(512 << shift for shift in range(8))
MIN_USABLE_BYTES = 480
MAX_RESERVED_BYTES = 255
SAMPLES = 256
SAMPLE_BYTES = 2 * PAGE_SIZES[-1]
ENOUGH_VOTES = 24
MAX_CELLS_TRIED = 2_000_000
"""Bounds the time that noise costs: a random page header claims thousands of cells."""


def has_sqlite_page(path: Path) -> bool:
    """Whether samples from all over the file show any page that SQLite wrote. Safe on a live file."""
    with raw.opened(path) as file:
        return guess(file.xRead, file.xFileSize()) is not None


def guess(read: Read, file_bytes: int) -> tuple[int, int] | None:
    """The page size, and the usable part of it, under which most of the sampled pages are sound."""
    votes: Counter[tuple[int, int]] = Counter()
    budget = MAX_CELLS_TRIED
    for number, data in _candidates(read, file_bytes):
        base = raw.HEADER_BYTES if number == 1 else 0
        count, content = (int.from_bytes(data[at : at + 2]) for at in (base + 3, base + 5))
        if count and base + 8 + 2 * count <= content <= len(data) - btree.MIN_CELL_BYTES * count:
            budget -= count
            if usable := _usable(number, data):
                votes[len(data), usable] += 1
        if budget < 0 or votes.total() >= ENOUGH_VOTES:
            break
    return votes.most_common(1)[0][0] if votes else None


def _candidates(read: Read, file_bytes: int) -> Iterator[tuple[int, bytes]]:
    stride = SAMPLE_BYTES * max(1, -(-file_bytes // (SAMPLE_BYTES * SAMPLES)))
    for offset in range(0, file_bytes, stride):
        sample = read(min(SAMPLE_BYTES, file_bytes - offset), offset)
        for at in range(0, len(sample) - PAGE_SIZES[0] + 1, PAGE_SIZES[0]):
            if sample[at if offset + at else raw.HEADER_BYTES] in btree.KINDS:
                for size in PAGE_SIZES:
                    if at % size == 0 and at + size <= len(sample):
                        yield (offset + at) // size + 1, sample[at : at + size]


def _usable(number: int, data: bytes) -> int | None:
    page = btree.parse(number, data, len(data))
    if page and not page.sound and max(len(data) - MAX_RESERVED_BYTES, MIN_USABLE_BYTES) <= page.extent < len(data):
        # Some extensions reserve the end of every page.
        usable = page.extent
        page = btree.parse(number, data, usable)
    else:
        usable = len(data)
    if not (page and page.sound):
        return None
    if page.kind == btree.TABLE_INTERIOR:
        return usable
    return usable if any(record.decode(data[start:end], size) for _, size, start, end, _ in page.cells) else None

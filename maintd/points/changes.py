"""Finding what changed: walk each b-tree, enter only the pages that we no longer know, and compare entries by hash."""

from array import array
from collections.abc import Callable, Iterable
from itertools import compress, count, pairwise

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from maintd.errors import AttentionError
from maintd.points.chain import TOKEN_BYTES
from maintd.points.frames import ROWID
from maintd.points.view import View, damaged
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import Cell, Page
from maintd.sqlite.pages.record import varint

_MAX_DEPTH = 20
"""SQLite's own limit."""
_WINDOW_BYTES = 256 * TOKEN_BYTES
_NO_BOUNDS = (-(2**63) - 1, 2**63)
_FIELD_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 2**32, 2**32)
"""By serial type. The last two are reserved, and fit no record."""


class UnwrittenChangeError(AttentionError):
    """A page changed with no write behind it. SQLite's checks may well pass, so a passed check does not clear it."""


class PageMemory:
    """What we know of each page that a walk has read, in 32 bytes.

    It describes the file and not the log, so it stays true when a capture fails or another process makes one.
    """

    def __init__(self) -> None:
        self.hashes = array("Q")
        """0 where the page is unknown."""
        self.parents = array("I")
        """Of an overflow page, the page that holds its cell."""
        self.counts = array("I")
        """The entries on and under the page, or 0 if any of them may have changed."""
        self.firsts = array("Q")
        """The hash of the first of those entries."""
        self.runs = array("Q")
        """The hash of all their hashes."""
        self.spoilt: dict[int, int] = {}
        """The hashes that pages had when they were found to have changed unwritten."""

    def grow(self, page_count: int) -> None:
        for column in (self.hashes, self.parents, self.counts, self.firsts, self.runs):
            column.frombytes(bytes(max(page_count + 1 - len(column), 0) * column.itemsize))

    def differing(self, view: View) -> Iterable[int]:
        """Sweep: hash every known page."""
        for done, number in enumerate(compress(count(), self.hashes)):
            if done % 256 == 0:
                view.check()
            if xxh3_64_intdigest(view.page(number)) != self.hashes[number]:
                yield number

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number < len(self.hashes) and self.hashes[number]:
                self.hashes[number] = 0
                self.doubt(number)

    def doubt(self, number: int) -> None:
        """Make the next walk go down to this page."""
        for _ in range(_MAX_DEPTH + 1):  # the parents of freed pages can form a ring
            if not number:
                return
            self.counts[number] = 0
            number = self.parents[number]


class Walk:
    """Compares one tree with the hashes of its entries at the last point, and reports splices in order."""

    def __init__(
        self,
        view: View,
        usable: int,
        memory: PageMemory,
        old: bytearray,
        splice: Callable[[int, int, bytes | None], None],
    ) -> None:
        self._view = view
        self._usable = usable
        self._memory = memory
        self._old = old
        self._splice = splice
        self._new = bytearray()
        self._at = 0
        """How much of `old` has been kept or dropped."""
        self._misses = 0

    def run(self, root: int, has_rowids: bool) -> bytearray:
        """Returns the hashes of the tree's entries now."""
        if self._recall(root, 0) == (0, len(self._old)):
            return self._old
        self._visit(root, 0, has_rowids, _NO_BOUNDS, 1)
        self._keep(len(self._old), len(self._old))
        return self._new

    def _recall(self, number: int, parent: int) -> tuple[int, int] | None:
        """Where in `old` the entries under a page lie, if none of them has changed."""
        memory = self._memory
        if not 1 <= number <= self._view.page_count or not memory.counts[number] or memory.parents[number] != parent:
            return None
        start = self._old.find(memory.firsts[number].to_bytes(TOKEN_BYTES), self._at)
        end = start + memory.counts[number] * TOKEN_BYTES
        if start < 0 or xxh3_64_intdigest(memoryview(self._old)[start:end]) != memory.runs[number]:
            return None
        return start, end

    def _visit(self, number: int, parent: int, has_rowids: bool, bounds: tuple[int, int], depth: int) -> None:
        if known := self._recall(number, parent):
            self._keep(*known)
            return
        self._view.check()
        page = btree.parse(number, self._read(number, parent), self._usable)
        if page is None or depth > _MAX_DEPTH or not _fits(page, has_rowids, bounds, is_root=not parent):
            raise damaged(self._view.path, f"page {number} is unreadable or out of place")
        start = len(self._new)
        if page.is_leaf:
            for cell in page.cells:
                self._take(page, cell)
        else:
            keys = [bounds[0], *(cell[0] for cell in page.cells), bounds[1]]
            for at, child in enumerate(page.children):
                self._visit(child, number, has_rowids, (keys[at], keys[at + 1]), depth + 1)
                if not has_rowids and at < len(page.cells):
                    self._take(page, page.cells[at])
        with memoryview(self._new)[start:] as run:
            self._memory.counts[number] = len(run) // TOKEN_BYTES
            self._memory.firsts[number] = int.from_bytes(run[:TOKEN_BYTES])
            self._memory.runs[number] = xxh3_64_intdigest(run)

    def _read(self, number: int, parent: int) -> bytes:
        memory, path = self._memory, self._view.path
        data = self._view.page(number) if 1 <= number <= self._view.page_count else b""
        if len(data) < self._usable:
            raise damaged(path, f"page {number} lies outside the file")
        digest = xxh3_64_intdigest(data)
        # Every page that was written, or may have been, has been forgotten by now.
        if memory.hashes[number] not in (0, digest) or memory.spoilt.get(number) == digest:
            memory.spoilt[number] = digest
            raise UnwrittenChangeError(
                f"{path} is damaged: page {number} has changed, and SQLite did not write it.",
                "No point was stored. Run `maintd restore --at latest`, and have the disk checked.",
            )
        memory.hashes[number] = digest
        if memory.parents[number] != parent:
            memory.doubt(memory.parents[number])  # it would not hear of this page's changes any more
            memory.parents[number] = parent
        return data

    def _take(self, page: Page, cell: Cell) -> None:
        rowid, size, start, end, following = cell
        prefix = ROWID.pack(rowid) if page.is_table else b""
        parts = [prefix, page.data[start:end]]
        left = size - (end - start)
        while left > 0:
            self._view.check()
            data = self._read(following, page.number)
            parts.append(data[4 : min(4 + left, self._usable)])
            following, left = btree.u32(data, 0), left - len(parts[-1])
        entry = b"".join(parts)
        del parts
        digest = xxh3_64_digest(entry)
        # A match that is missed costs only space. Looking twice as far half as often finds the end of any deletion.
        tries = self._misses + 1
        found = self._old.find(digest, self._at, self._at + _WINDOW_BYTES * (tries & -tries))
        if following or (found < 0 and not _is_record(entry, len(prefix))):
            raise damaged(self._view.path, f"a row on page {page.number} is unreadable")
        if found >= 0:
            self._keep(found, found + TOKEN_BYTES)
        else:
            self._misses += 1
            self._splice(len(self._new) // TOKEN_BYTES, 0, entry)
            self._new += digest

    def _keep(self, start: int, end: int) -> None:
        """These old entries come next, so those before them are gone."""
        if start > self._at:
            self._splice(len(self._new) // TOKEN_BYTES, (start - self._at) // TOKEN_BYTES, None)
        self._new += memoryview(self._old)[start:end]
        self._at, self._misses = end, 0


def _fits(page: Page, has_rowids: bool, bounds: tuple[int, int], *, is_root: bool) -> bool:
    if not page.sound or page.is_table != has_rowids or not (page.cells or is_root):
        return False
    if len(set(page.children)) < len(page.children):
        return False
    keys = [bounds[0], *(cell[0] for cell in page.cells), bounds[1] + 1]
    return not has_rowids or all(one < other for one, other in pairwise(keys))


def _is_record(entry: bytes, start: int) -> bool:
    """Whether its fields add up to its size. `record.decode` would copy every value, and fill its cache."""
    try:
        total, at = varint(entry, start)
    except IndexError:
        return False
    serial = 0
    for byte in entry[at : start + total]:
        serial = serial << 7 | byte & 0x7F
        if byte < 0x80:
            total += _FIELD_BYTES[serial] if serial < 12 else (serial - 12) // 2
            serial = 0
        elif serial >> 35:
            return False
    return not serial and start + total == len(entry)

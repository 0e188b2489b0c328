"""Walking b-trees, and keeping account of who owns each page of the file."""

import struct
from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from maintd.control import Control
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import Cell, Page, u32
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pages.record import Record, abridge
from maintd.sqlite.pages.tree import Hole, Tree

MAX_DEPTH = 20
PROGRESS_PAGES = 1024
NOBODY, FREE, RESERVED, FIRST_TREE = range(4)
MAP_ENTRY_BYTES = 5


class Survey:
    """Walk every tree, the most precious first, then call `read_free_list`. What is left are orphans."""

    def __init__(self, image: Image, control: Control) -> None:
        self.image = image
        self.control = control
        self.trees: list[Tree] = []
        self.owners = array("I", bytes(4 * (image.page_count + 1)))
        self.splices: dict[int, int] = {}
        self.free_pages_unknown = 0
        """How many pages are free without the free list saying which. Any orphan may be one, with deleted rows."""
        self._shared: set[int] = set()
        self._visits = 0
        self.auto_vacuum = self._reserve_pages()

    def _reserve_pages(self) -> bool:
        image = self.image
        if image.lock_page <= image.page_count:
            self.owners[image.lock_page] = RESERVED
        # The first entry of a pointer map describes page 3, which is a root and has no parent.
        mapped = image.field(52) > 0 if image.header else image.data(2).startswith(b"\1\0\0\0\0")
        if mapped and not ((second := image.page(2)) and second.sound):
            for number in range(2, image.page_count + 1, image.usable // MAP_ENTRY_BYTES + 1):
                self.owners[min(number + (number == image.lock_page), image.page_count)] = RESERVED
            return True
        return False

    def owner(self, number: int) -> int:
        return self.owners[number] if 0 < number < len(self.owners) else RESERVED

    def walk(self, tree: Tree) -> Tree:
        tree.id = FIRST_TREE + len(self.trees)
        self.trees.append(tree)
        self._visit(tree, tree.root, None, None, 0)
        return tree

    def _visit(self, tree: Tree, number: int, low: Any, high: Any, depth: int) -> int | None:
        """Claim a subtree and return its height, or note a hole."""
        self._visits += 1
        if not self._visits % PROGRESS_PAGES:
            self.control.advance(PROGRESS_PAGES)
        data = self.image.data(number) if depth < MAX_DEPTH and (number > 1 or tree is self.trees[0]) else b""
        if tree.skimmed and tree.is_table and (leaf := btree.skim(data, self.image.usable)):
            rowid, spilling = leaf
            if (low is None or low <= rowid) and (high is None or rowid <= high) and not self.owners[number]:
                self.owners[number] = tree.id
                for cell in spilling:
                    self._claim_chain(tree, cell, *self.image.chain(cell, self.splices), orphan=False)
                return 0
        page = btree.parse(number, data, self.image.usable)
        if page and tree.is_table is None:
            tree.is_table = page.is_table
        keys = self._keys_within(tree, page, low, high, depth) if page else None
        if keys and (owner := self.owner(number)) >= FIRST_TREE and owner != tree.id and tree.fits and page:
            self.trees[owner - FIRST_TREE].contested |= page.kind != btree.TABLE_INTERIOR
        if page is None or keys is None or self.owner(number):
            tree.holes.append(Hole(low, high, number))
            return None
        self.claim(tree, page)
        if not page.sound:
            tree.holes.append(Hole(low, high, number))
        if page.is_leaf:
            return 0

        lows = [low, *(key + 1 for key in keys)] if page.is_table else [low, *keys]
        branches = list(zip(page.children, lows, [*keys, high], strict=True))
        heights = [self._visit(tree, *branch, depth + 1) for branch in branches]
        tallest = max((height for height in heights if height is not None), default=None)
        for (child, first, last), height in zip(branches, heights, strict=True):
            # Every leaf lies at the same depth, so a pointer that skips a level has skipped other leaves too.
            if height not in (None, tallest):
                tree.holes.append(Hole(first, last, child))
        return None if tallest is None else tallest + 1

    def _keys_within(self, tree: Tree, page: Page, low: Any, high: Any, depth: int) -> list[Any] | None:
        """The page's keys if it can belong at this place in the tree. Of an index leaf, only the first and last."""
        if page.is_table != tree.is_table or not (page.sound or page.is_leaf):
            return None
        if not page.cells:
            return [] if page.sound and not depth and (page.is_leaf or page.number == 1) else None
        if page.kind != btree.TABLE_INTERIOR and not self.holds(page, tree):
            return None
        if page.is_leaf and page.is_table:
            rowids = [cell[0] for cell in page.cells]
            inside = [key for key in rowids if (low is None or low <= key) and (high is None or key <= high)]
            if len(rowids) > 1 and rowids != sorted(set(rowids)):
                page.sound = False
            return inside if inside and (len(inside) == len(rowids) or not page.sound) else None
        keys = [
            self.key(tree, page, cell)
            for cell in (page.cells[:: len(page.cells) - 1 or 1] if page.is_leaf else page.cells)
        ]
        if None in keys:
            return [] if page.is_leaf else None
        bounded = [key for key in (low, *keys, high) if key is not None]
        return keys if all(one <= other for one, other in pairwise(bounded)) else None

    def holds(self, page: Page, tree: Tree) -> bool:
        """Whether any record on the page fits the tree."""
        if tree.fits is None:
            return True
        return any((found := self.outline(page, cell)) and tree.fits(found) for cell in page.cells)

    def key(self, tree: Tree, page: Page, cell: Cell) -> Any:
        """What orders a cell within its tree, or None if that cannot be read."""
        if page.is_table:
            return cell[0]
        if not tree.ordered_by:
            return ()
        found = self.image.record(page, cell, self.image.chain(cell, self.splices)[0])
        return found.sort_key(tree.ordered_by) if found and len(found.values) >= len(tree.ordered_by) else None

    def outline(self, page: Page, cell: Cell) -> Record | None:
        """A record's kinds and its first values, read from the overflow pages only where the header spills."""
        found = self.image.record(page, cell, [])
        if found is None and cell[4]:
            return self.image.record(page, cell, self.image.chain(cell, self.splices)[0][:200])
        return found

    def claim(self, tree: Tree, page: Page, *, orphan: bool = False) -> None:
        """Give the tree a page along with its overflow pages. An orphan has no say against a page's owner."""
        self.owners[page.number] = tree.id
        if page.kind == btree.TABLE_INTERIOR:
            return
        if not orphan:
            tree.pages.append(page.number)
        tree.frayed |= not page.sound
        for cell in page.cells:
            if cell[1] > cell[3] - cell[2]:
                chain, whole = self.image.chain(cell, self.splices)
                tree.frayed |= whole and self.image.zeroed_end(page, cell, chain)
                self._claim_chain(tree, cell, chain, whole, orphan=orphan)

    def _claim_chain(self, tree: Tree, cell: Cell, chain: list[int], whole: bool, *, orphan: bool) -> None:
        tree.frayed |= not whole
        if not whole and chain and not u32(self.image.data(chain[-1]), 0):
            needed = -(-(cell[1] - cell[3] + cell[2]) // (self.image.usable - 4))
            tree.cut_chains.append((chain[-1], needed - len(chain)))
        for number in chain:
            owner = self.owners[number]
            if not owner:
                self.owners[number] = tree.id
                continue
            tree.frayed = True
            if owner >= FIRST_TREE and whole and not orphan:
                # Two rows wrote to one page, and nothing says which was last.
                self._shared.add(number)
                self.trees[owner - FIRST_TREE].frayed = True
            break

    def read(self, tree: Tree, page: Page, cell: Cell) -> tuple[Record | None, bool]:
        """As much of a record as is surely its own, and whether a splice was needed to reach its end."""
        chain = self._own_chain(tree, page, cell)[0] if cell[4] else []
        found = self.image.record(page, cell, chain)
        if found and page.frayed and cell in page.frayed:
            found = found.unsure()
        return found, bool(self.splices) and not self.splices.keys().isdisjoint(chain)

    def _own_chain(self, tree: Tree, page: Page, cell: Cell) -> tuple[list[int], bool]:
        chain, whole = self.image.chain(cell, self.splices)
        if whole and self.image.zeroed_end(page, cell, chain):
            chain, whole = chain[:-1], False
        for at, number in enumerate(chain):
            if number in self._shared or self.owners[number] not in (NOBODY, tree.id):
                return chain[:at], False
        return chain, whole

    def abridge(self, tree: Tree, page: Page, cell: Cell, limit: int) -> tuple[Record, set[int]] | None:
        """As `record.abridge`, for a long record about which there is no doubt. It is never in memory at once."""
        chain, whole = self._own_chain(tree, page, cell)
        if not (whole and page.sound and self.splices.keys().isdisjoint(chain)):
            return None
        local, room = page.data[cell[2] : cell[3]], self.image.usable - 4

        def read(amount: int, offset: int) -> bytes:
            found = bytearray(local[offset : offset + amount])
            while len(found) < amount:
                index, at = divmod(offset + len(found) - len(local), room)
                found += self.image.data(chain[index])[4 + at : 4 + min(room, at + amount - len(found))]
            return bytes(found)

        return abridge(read, cell[1], limit)

    def find(self, tree: Tree, rowid: int) -> Record | None:
        """One whole row of a table that has been walked."""
        number = tree.root
        for _ in range(MAX_DEPTH):
            page = self.image.page(number)
            if page is None or not page.is_table or self.owner(number) != tree.id:
                break
            at = next((at for at, cell in enumerate(page.cells) if cell[0] >= rowid), len(page.cells))
            if not page.is_leaf:
                number = page.children[at]
            elif at < len(page.cells) and page.cells[at][0] == rowid:
                found, _ = self.read(tree, page, page.cells[at])
                return found if found and found.whole else None
        return None

    def in_order(self, tree: Tree) -> Iterator[bytes | None]:
        """The records of an index that has been walked, as they are stored, with None wherever some are missing."""
        unseen = set(tree.pages)

        def below(number: int) -> Iterator[bytes | None]:
            page = self.image.page(number) if number in unseen else None
            unseen.discard(number)
            self.control.check()
            if page is None or not page.sound:
                yield None
                return
            for at, cell in enumerate(page.cells):
                if not page.is_leaf:
                    yield from below(page.children[at])
                found, spliced = self.read(tree, page, cell)
                is_sure = found and found.whole and not spliced and (tree.fits is None or tree.fits(found))
                yield self.image.payload(page, cell, self.image.chain(cell, {})[0]) if is_sure else None
            if not page.is_leaf:
                yield from below(page.children[-1])

        return below(tree.root)

    def read_free_list(self) -> None:
        """Mark the free pages. Where the list is broken, its remaining trunk pages are known by their looks."""
        number, found = self.image.field(32), 0
        while not self.owner(number) and (leaves := self.trunk(number)) is not None:
            found += self._free([number, *leaves])
            number = u32(self.image.data(number), 0)
        for number in self.unowned():
            leaves = self.trunk(number)
            # Most of its entries, not all: the list may have been given up because one of them is wrong.
            if leaves and 2 * sum(not self.owner(leaf) for leaf in leaves) > len(leaves):
                found += self._free([number, *leaves])
        self.free_pages_unknown = max(self.image.field(36) - found, 0)

    def trunk(self, number: int) -> tuple[int, ...] | None:
        """The free pages that a page lists, if it can be a part of the free list."""
        data = self.image.data(number)
        count = u32(data, 4)
        limit = max(self.image.page_count, self.image.declared_pages)
        if 8 + 4 * count > min(len(data), self.image.usable) or u32(data, 0) > limit:
            return None
        return struct.unpack_from(f">{count}I", data, 8)

    def _free(self, numbers: list[int]) -> int:
        unowned = {number for number in numbers if not self.owner(number)}
        for number in unowned:
            self.owners[number] = FREE
        return len(unowned)

    def unowned(self) -> Iterator[int]:
        for number in self.image.numbers():
            if not self.owners[number] and number <= self.image.declared_pages:
                self.control.check()
                yield number

    def orphans(self) -> Iterator[Page]:
        """B-tree pages that no tree reaches and that are not known to be free."""
        for number in self.unowned():
            if (page := self.image.page(number)) and (page.sound or len(page.data) < self.image.usable):
                yield page

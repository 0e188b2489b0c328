"""Pages that no tree leads to: finding each one's table, or showing that it holds nothing alive.

A page that was freed looks exactly like one whose parent was destroyed, and holds deleted rows. So a page
is adopted only where a table has a place for it and nothing speaks against it.
"""

from array import array
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from maintd.salvage.context import Context
from maintd.salvage.loader import Loader
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import Page
from maintd.sqlite.pages.record import Record
from maintd.sqlite.pages.survey import FIRST_TREE, RESERVED
from maintd.sqlite.pages.tree import Tree

POSSIBLE, LISTED = 1, 2


@dataclass
class Leftovers:
    unplaced: int = 0
    """Rows that went to the side file."""
    shapeless: int = 0
    """Pages among those that fit no definition at all."""
    unexplained: int = 0
    """Pages of any kind that nothing accounts for. Each may have been a table's leaf."""
    empty_roots: int = 0


class Orphanage:
    def __init__(self, context: Context, loaders: list[Loader], defined: Container[int] = ()) -> None:
        """`defined` are the pages to which a second definition of a table leads. No index speaks for those."""
        self._site = context
        self._defined = defined
        self._survey = survey = context.survey
        self._loaders = {loader.tree: loader for loader in loaders}
        self._tables = {tree: table for table, tree in context.trees.values()}
        self._pointed_at = {hole.page for tree in survey.trees for hole in tree.holes}
        # Orphaned pages of an index go to the first that has a hole, since all are built anew.
        self._broken_indexes = [t for t in survey.trees if t.holes and not t.is_table and t not in self._tables]
        self._shaped = {
            kind: [(t, t.fits) for t in survey.trees if t.fits and t.is_table == kind] for kind in (True, False)
        }
        self._left = Leftovers()

    def place(self) -> Leftovers:
        survey, left = self._survey, self._left
        undecided, empty_indexes = array("I"), 0
        for page in survey.orphans():
            if page.kind == btree.TABLE_INTERIOR or not page.cells:
                survey.owners[page.number] = RESERVED
                left.empty_roots += page.kind == btree.TABLE_LEAF
                empty_indexes += page.kind == btree.INDEX_LEAF
                left.unexplained += page.is_table and not all(map(self._may_be_child, page.children))
            elif not self._adopt(page):
                undecided.append(page.number)
        for page in filter(None, map(survey.image.page, undecided)):
            self._glean(page)
        whole = {
            tree
            for tree, loader in self._loaders.items()
            if undecided and loader.is_counted() and not sum(1 for _ in loader.missing())
        }
        suspects = array("I", (number for number in undecided if not self._is_dead(number, whole)))
        # They may be just the free pages that the list has lost, unless a table has a hole that they could fill.
        were_free = len(suspects) <= survey.free_pages_unknown
        for page in filter(None, map(survey.image.page, suspects)):
            homes = self._homes(page)
            if not were_free or any(tree.holes for tree in homes):
                self._set_aside(page, homes)
        rootless = [loader for tree, loader in self._loaders.items() if not (tree.root or loader.refilled)]
        left.unexplained += max(sum(loader.table.has_rowids for loader in rootless) - left.empty_roots, 0)
        left.unexplained += max(sum(not loader.table.has_rowids for loader in rootless) - empty_indexes, 0)
        left.unexplained += sum(number not in self._pointed_at for number in survey.unowned())
        left.unexplained += survey.free_pages_unknown + survey.image.truncated
        return left

    def _may_be_child(self, number: int) -> bool:
        """Of an orphaned interior page. If not, a stray copy has been written over one of the two."""
        owner = self._survey.owner(number)
        if owner >= FIRST_TREE and not self._survey.trees[owner - FIRST_TREE].holes:
            return False
        return next(iter(self._survey.image.data(number)), 0) in (btree.TABLE_INTERIOR, btree.TABLE_LEAF)

    def _samples(self, page: Page) -> list[Record]:
        """Its first and last records."""
        records = (self._survey.outline(page, cell) for cell in page.cells[:: len(page.cells) - 1 or 1])
        return [record for record in records if record]

    def _homes(self, page: Page, samples: list[Record] | None = None) -> list[Tree]:
        """The trees whose records look like this page's."""
        samples = samples or self._samples(page)
        trees = self._shaped[page.is_table] if samples else []
        return [tree for tree, fits in trees if fits(samples[0]) and fits(samples[-1])]

    def _adopt(self, page: Page) -> bool:
        survey, samples = self._survey, self._samples(page)
        homes = self._homes(page, samples)
        claims = {tree: claim for tree in homes if (claim := self._claim(tree, page, samples[0]))}
        best = [tree for tree, claim in claims.items() if claim == max(claims.values())]
        if not page.is_table and not any(tree in self._loaders for tree in homes):
            best = best or self._broken_indexes
        if not best:
            return False
        loader = self._loaders.get(best[0])
        if not any(tree in self._loaders for tree in best):
            survey.claim(best[0], page, orphan=True)
            # It could as well be a stray copy, written over a page that mattered.
            self._left.unexplained += best[0].root > 0
            if best[0].is_table:
                best[0].pages.append(page.number)
            return True
        if loader is None or len(best) > 1 or (claims[best[0]][0] < LISTED and self._is_copy(page, homes)):
            return False

        tree, name = loader.tree, loader.table.name
        if survey.free_pages_unknown and page.number not in self._pointed_at:
            if not loader.witnesses.all:
                return False
            self._site.doubt(f"the free list is damaged too, so an orphaned page of {name} may be out of date")
        survey.claim(tree, page, orphan=True)
        low, high = self._span(tree, page)
        loader.refilled.update(tree.holes_over(low, high))
        if page.is_table:
            self._site.store.execute("INSERT OR IGNORE INTO work.spans VALUES (?, ?, ?)", (tree.id, low, high))
        elif page.is_leaf:
            first, last = (survey.read(tree, page, page.cells[at])[0] for at in (0, -1))
            if first and last and first.whole and last.whole:
                loader.adopted.append((first, last))
        loader.take(page, page.cells)
        return True

    def _span(self, tree: Tree, page: Page) -> tuple[Any, Any]:
        return self._survey.key(tree, page, page.cells[0]), self._survey.key(tree, page, page.cells[-1])

    def _claim(self, tree: Tree, page: Page, first: Record) -> tuple[int, tuple[bool, bool]] | None:
        """How strong a tree's claim to the page is, if it has one."""
        loader, table = self._loaders.get(tree), self._tables.get(tree)
        if not (tree.holes or (loader and not loader.copied)):
            return None
        low, high = self._span(tree, page)
        if low is None or high is None or low > high:
            return None
        in_hole = any(tree.holes_over(low, high))
        likeness = table.likeness(first) if table else (True, True)
        if loader is None or not page.is_table:
            return (POSSIBLE, likeness) if in_hole else None

        witnesses = loader.witnesses
        if loader.has_rows(low, high):
            return None
        listed = witnesses.listed(low, high)
        unlisted = (self._survey.outline(page, cell) for cell in page.cells if cell[0] not in listed)
        if any(record and witnesses.refute(record) for record in unlisted):
            return None
        if low in listed and witnesses.agree(low, first) and (in_hole or witnesses.unanimous(low)):
            return LISTED, likeness
        return (POSSIBLE, likeness) if in_hole else None

    def _is_copy(self, page: Page, homes: list[Tree]) -> bool:
        """Whether every row on the page is also in its place in one table, as after a misdirected write."""
        survey = self._survey

        def has(tree: Tree, cell: btree.Cell) -> bool:
            found, here = survey.find(tree, cell[0]), survey.outline(page, cell)
            return bool(
                found and here and found.kinds == here.kinds and here.values == found.values[: len(here.values)]
            )

        return page.is_table and any(all(has(tree, cell) for cell in page.cells) for tree in homes)

    def _glean(self, page: Page) -> None:
        """From a page that cannot be adopted whole, take the rows that an index vouches for."""
        for loader in filter(None, map(self._loaders.get, self._homes(page) if page.is_table else [])):
            if loader.copied:
                continue
            cells = [
                cell
                for cell in page.cells
                if not loader.has_rows(cell[0], cell[0])
                and (loader.in_hole(cell[0]) or loader.witnesses.unanimous(cell[0]))
                and (record := self._survey.outline(page, cell))
                and loader.witnesses.agree(cell[0], record)
            ]
            if cells:
                self._site.doubt(f"rows of {loader.table.name} come from a page that may be out of date")
                loader.take(page, cells)
                return

    def _is_dead(self, number: int, whole: set[Tree]) -> bool:
        """Whether the page can hold no row that the application still has."""
        page = self._survey.image.page(number)
        assert page
        homes = self._homes(page)
        precious = [tree for tree in homes if tree in self._loaders]
        if not page.is_table:
            # Only a table without rowids keeps rows on such a page.
            return not precious and (bool(homes) or self._survey.trees[0].intact)
        if homes and not precious:
            return True
        is_outvoted = bool(precious) and whole.issuperset(precious) and number not in self._defined
        return is_outvoted or self._is_copy(page, homes)

    def _set_aside(self, page: Page, homes: list[Tree]) -> None:
        self._left.shapeless += page.is_table and not homes
        loaders = [self._loaders[tree] for tree in homes if tree in self._loaders]
        for cell in page.cells:
            if page.is_table and len(loaders) == 1 and loaders[0].tree.holes and loaders[0].has_rows(cell[0], cell[0]):
                continue
            record = self._survey.image.record(page, cell, self._survey.image.chain(cell, {})[0])
            self._site.rejects.add(None, cell[0] if page.is_table else None, page.number, "cannot be placed", record)
            self._left.unplaced += 1

"""Which rows differ between two moments of one file, found from the pages that differ."""

from dataclasses import dataclass, field

from maintd.control import Control
from maintd.sqlite.pages import btree, master
from maintd.sqlite.pages.btree import u32
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pages.survey import MAX_DEPTH, Survey

_SETTINGS = (44, 48, 56, 60, 64, 68)
"""The fields of the header that only a pragma changes."""
_FIRST_TRUNK = 32

Changes = dict[str, set[int] | None]
"""By table, the rowids that were added, changed or removed. None for a table without rowids that was written to."""
Branches = dict[int, tuple[bytes, list[int]]]
"""By page number: the bytes that the page had when it was last taken apart, and its children."""


class _ObscuredError(Exception):
    """A write has met the damage."""


def has_same_schema(before: Image, after: Image, control: Control) -> bool:
    def outline(image: Image) -> tuple[object, ...]:
        rows = master.read(Survey(image, control), search=False).rows
        return image.page_size, image.usable, [image.field(at) for at in _SETTINGS], rows

    return outline(before) == outline(after)


def changed_rows(
    before: Image, after: Image, control: Control, branches: Branches, *, same_file: bool = False
) -> Changes | None:
    """For two images with the same schema. None if the pages do not tell. With `same_file`, only their logs differ.

    It adds to `branches`, so that the next call takes apart only the pages that have changed since.
    """
    found = master.read(Survey(after, control), search=False)
    if not found.intact:
        return None
    changed = set()
    fewer, more = sorted((before.page_count, after.page_count))
    logged = {*before.log.offsets, *after.log.offsets, *range(fewer + 1, more + 1)} - {1}
    for number in logged if same_file else range(2, more + 1):
        control.check()
        if before.data(number) != after.data(number):
            changed.add(number)
    roots = {row.root_page: row.definition for row in reversed(found.rows) if row.root_page}
    old, new = _Side(before, changed, branches), _Side(after, changed, branches)
    try:
        trees = {root: (old.pages(root), new.pages(root)) for root in roots}
        cells = {
            root: (old.cells((then & changed) | (then - now)), new.cells((now & changed) | (now - then)))
            for root, (then, now) in trees.items()
        }
        # A long value can be overwritten where it lies, with no change to the page that leads to it.
        loose = changed - old.reached - new.reached - _bookkeeping(after, changed, control)
        for root in sorted(roots, key=lambda root: len(trees[root][1])):
            for number in trees[root][1] - changed if loose else ():
                control.check()
                if touched := _overwritten(after, number, loose):
                    cells[root][1].update((rowid, b"", True) for rowid in touched)
    except _ObscuredError:
        return None
    changes: Changes = {}
    for root, (then_cells, now_cells) in cells.items():
        differing = (then_cells ^ now_cells) | {cell for cell in now_cells if cell[2]}
        if differing and roots[root].type == "table":
            has_rowids = after.data(root)[0] in (btree.TABLE_INTERIOR, btree.TABLE_LEAF)
            changes[roots[root].name] = {rowid for rowid, _, _ in differing} if has_rowids else None
    return None if loose else changes


@dataclass
class _Side:
    image: Image
    changed: set[int]
    branches: Branches
    reached: set[int] = field(default_factory=set)

    def pages(self, root: int) -> set[int]:
        """Of a b-tree. Its leaves all lie at one depth, so they need not be read."""
        found, level = {root}, [root]
        for _ in range(MAX_DEPTH):
            below: list[int] = []
            for children in map(self._children, level):
                if children == [] and not below:
                    break
                below += children or ()
            level = [number for number in below if number not in found]
            found.update(level)
        if not self.changed.isdisjoint(found & self.reached):
            raise _ObscuredError
        self.reached |= found
        return found

    def _children(self, number: int) -> list[int] | None:
        """A leaf has none. None if it is no b-tree page."""
        data = self.image.data(number)
        if number not in self.branches or self.branches[number][0] != data:
            if (page := btree.parse(number, data, self.image.usable)) is None:
                return None
            self.branches[number] = data, page.children
        return self.branches[number][1]

    def cells(self, numbers: set[int]) -> set[tuple[int, bytes, bool]]:
        """For each record: its rowid, its bytes on the page, and whether any of its overflow pages has changed."""
        found = set()
        for page in map(self.image.page, numbers):
            if page is None or not page.sound:
                raise _ObscuredError
            for cell in page.cells if page.kind != btree.TABLE_INTERIOR else ():
                chain = self.image.chain(cell, {})[0] if cell[4] else []
                self.reached.update(chain)
                local = page.data[cell[2] : cell[3] + 4 * bool(chain)]
                found.add((cell[0], local, not self.changed.isdisjoint(chain)))
        return found


def _bookkeeping(image: Image, changed: set[int], control: Control) -> set[int]:
    """Those of these pages that are free, or pointer maps, or beyond the end."""
    survey, free, number = Survey(image, control), set[int](), image.field(_FIRST_TRUNK)
    while number and number not in free and (leaves := survey.trunk(number)) is not None:
        free.update((number, *leaves))
        number = u32(image.data(number), 0)
    return {number for number in changed if number in free or survey.owner(number)}


def _overwritten(image: Image, number: int, loose: set[int]) -> list[int]:
    """The rowids on a page whose overflow pages are among the loose ones, which then cease to be."""
    data = image.data(number)
    if skimmed := btree.skim(data, image.usable):
        cells = skimmed[1]
    else:
        cells = page.cells if (page := btree.parse(number, data, image.usable)) else []
    touched = []
    for cell in (cell for cell in cells if cell[4]):
        if not loose.isdisjoint(chain := image.chain(cell, {})[0]):
            touched.append(cell[0])
            loose.difference_update(chain)
    return touched

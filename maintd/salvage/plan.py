"""The damaged file, surveyed: its schema settled and every tree walked."""

from dataclasses import dataclass, field

from maintd.control import Control
from maintd.salvage import definitions, sequences
from maintd.salvage.definitions import Catalog, Lenders
from maintd.salvage.hints import Hints
from maintd.salvage.record_layout import Index, Table
from maintd.sqlite.pages import master
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pages.master import Master
from maintd.sqlite.pages.splice import splice_chains
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree

STATISTICS = {
    "sqlite_stat1": "tbl,idx,stat",
    "sqlite_stat2": "tbl,idx,sampleno,sample",
    "sqlite_stat3": "tbl,idx,neq,nlt,ndlt,sample",
    "sqlite_stat4": "tbl,idx,neq,nlt,ndlt,sample",
}
"""The tables that ANALYZE makes, with their columns."""


@dataclass
class Plan:
    survey: Survey
    master: Master
    catalog: Catalog
    sequence: Tree
    trees: dict[str, tuple[Table, Tree]] = field(default_factory=dict)
    indexes: dict[str, list[tuple[Index, Tree]]] = field(default_factory=dict)
    """By table: the trees that list every row of it."""
    others: dict[str, Tree] = field(default_factory=dict)
    """By name: the trees of all indexes and of SQLite's own tables."""
    hints: Hints = field(default_factory=Hints)


def make(image: Image, lenders: Lenders, control: Control, hints: Hints | None = None) -> Plan | None:
    """None if the file holds nothing."""
    control.step("Reading pages", image.page_count)
    hints = hints or Hints()
    survey = Survey(image, control)
    found = master.read(survey)
    if not (found.rows or found.intact):
        if not any(page.cells for page in survey.orphans()):
            return None
        found.encoding = found.encoding or master.guess_encoding(survey)
    plan = _walk(survey, found, lenders, hints, add_absent=not (found.intact or found.reassembled))
    if found.reassembled and sum(1 for _ in survey.unowned()) > 1:
        # More of the schema than its root may be gone. Otherwise what only a lender has was dropped on purpose.
        control.step("Reading pages again", image.page_count)
        survey = Survey(image, control)
        plan = _walk(survey, master.read(survey), lenders, hints, add_absent=True)
    return plan


def _walk(survey: Survey, found: Master, lenders: Lenders, hints: Hints, *, add_absent: bool) -> Plan:
    settled = definitions.settle(found, lenders, survey, add_absent=add_absent, hints=hints)
    roots = dict(settled.roots)
    plan = Plan(survey, found, settled, sequences.tree_of(roots.pop(sequences.NAME, 0), settled.tables), hints=hints)

    def walk_table(table: Table, *, skimmed: bool = False) -> None:
        tree = Tree(roots.pop(table.name.lower(), 0), table.has_rowids, table.fits, range(table.ordered), skimmed)
        plan.trees[table.name] = (table, survey.walk(tree))

    for table in settled.tables:
        walk_table(table)
    if plan.sequence.root or any(table.autoincrement for table in settled.tables):
        plan.others[sequences.NAME] = survey.walk(plan.sequence)
    for table in settled.tables:
        plan.indexes[table.name] = [
            (index, survey.walk(Tree(roots.pop(name), False, index.fits, range(index.ordered))))
            for index in table.indexes
            if (name := index.name.lower()) in roots and name not in settled.borrowed
        ]
        plan.others |= {index.name: tree for index, tree in plan.indexes[table.name]}
        for definition in settled.models[table.name].indexes:
            if (name := definition.name.lower()) in roots and name not in settled.borrowed:
                plan.others[definition.name] = survey.walk(Tree(roots.pop(name), is_table=False))
    for name in filter(roots.__contains__, STATISTICS):
        plan.others[name] = survey.walk(Tree(roots.pop(name), is_table=True))
    # The rest is rebuilt or dropped, and is walked only to learn which pages are not the application's.
    listing = {f"{i.name}_docsize": f"{i.name}_content" for i in settled.searches if i.inline and not i.derived}
    for table in settled.shadows:
        walk_table(table, skimmed=settled.app.stock or not table.name.endswith("_docsize"))
    for name, text in listing.items():
        if name in plan.trees and text in plan.indexes and (sizes := plan.trees[name][1]).intact and not sizes.skimmed:
            plan.indexes[text].append((Index(name, (), 0, unique=False), sizes))
    for root in roots.values():
        survey.walk(Tree(root, is_table=None, skimmed=True))
    if add_absent:
        survey.walk(Tree(0, is_table=False))
    survey.read_free_list()
    splice_chains(survey)
    return plan

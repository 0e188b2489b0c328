"""What the pages show of the application's way with a search index, where damage has kept the check from seeing it."""

from collections.abc import Iterator

from maintd.model import SearchSettings
from maintd.salvage.plan import Plan
from maintd.salvage.record_layout import Table
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pages.btree import Page
from maintd.sqlite.pages.record import REAL, decode
from maintd.sqlite.pages.tree import Tree


def against_reproducing(plan: Plan) -> dict[str, str]:
    """The indexes that were taken for derived and are not, with the reason."""
    found = {}
    tables = {name.lower(): pair for name, pair in plan.trees.items()}
    for index in () if plan.catalog.app.stock else plan.catalog.searches:
        source = tables.get((index.option("content") or "").lower())
        if not (index.derived and source and source[0].has_rowids):
            continue
        if _holds_reals(plan, index, *source):
            found[index.name] = "it indexes real numbers"
        elif _leaves_rows_out(plan, index, *source):
            found[index.name] = "the application keeps some rows out of it"
    return found


def _pages(plan: Plan, tree: Tree) -> Iterator[Page]:
    return (page for page in map(plan.survey.image.page, tree.pages) if page and page.sound)


def _holds_reals(plan: Plan, index: SearchIndex, table: Table, tree: Tree) -> bool:
    names = {index.columns[at].lower() for at in index.indexed_columns}
    places = {at for at, field in enumerate(table.fields) if field.name.lower() in names and REAL in field.possible}
    records = (plan.survey.outline(page, cell) for page in _pages(plan, tree) for cell in page.cells)
    return bool(places) and any(r and any(r.kinds[at : at + 1] == REAL for at in places) for r in records)


def _leaves_rows_out(plan: Plan, index: SearchIndex, table: Table, tree: Tree) -> bool:
    """Of a table that SQLite can read, the check has the better evidence."""
    sizes = plan.trees.get(f"{index.name}_docsize")
    key = (index.option("content_rowid") or "rowid").lower()
    if tree.intact or not (sizes and sizes[1].intact) or key not in ("rowid", (table.shape.rowid or "").lower()):
        return False
    listed = {cell[0] for page in _pages(plan, sizes[1]) for cell in page.cells}
    return any(cell[0] not in listed for page in _pages(plan, tree) for cell in page.cells)


def settings(plan: Plan) -> SearchSettings:
    """Of the indexes that are left to be filled again."""
    found: SearchSettings = {}
    shadows = {table.name for table in plan.catalog.shadows}
    for index in (index for index in plan.catalog.searches if f"{index.name}_config" in shadows):
        table, tree = plan.trees[f"{index.name}_config"]
        records = (decode(payload, len(payload)) for payload in plan.survey.in_order(tree) if payload)
        stored = {row.get("k"): row.get("v") for row in (table.row(record) for record in records if record)}
        its = {k: v for k, v in stored.items() if isinstance(k, str) and isinstance(v, int | float | str)}
        its.pop("version", None)
        if tree.intact and its:
            found[index.name] = its
    return found

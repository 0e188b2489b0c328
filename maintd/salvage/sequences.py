"""`sqlite_sequence`: a counter that fell back would hand out the ids of deleted rows again."""

from maintd.salvage.backup import Backup
from maintd.salvage.context import Context
from maintd.salvage.loader import Loader
from maintd.salvage.record_layout import Table
from maintd.sqlite.connection import quote, value
from maintd.sqlite.pages.record import INTEGER, TEXT, Record
from maintd.sqlite.pages.tree import Tree

NAME = "sqlite_sequence"


def tree_of(root: int, tables: list[Table]) -> Tree:
    names = {table.name.encode(table.encoding) for table in tables if table.autoincrement}

    def fits(record: Record) -> bool:
        # Where the root is unknown, the names are what tells its page from a table of the same shape.
        return record.kinds == TEXT + INTEGER and (root > 0 or not names.isdisjoint(record.values))

    return Tree(root, is_table=True, fits=fits)


def carry_over(context: Context, tree: Tree, loaders: list[Loader], backup: Backup, *, grafted: bool = False) -> None:
    """Counters that were `grafted` need nothing: inserting a row has raised them wherever they were too low."""
    counting = {loader.table.name: loader for loader in loaders if loader.table.autoincrement}
    if not counting or grafted:
        return
    encoding = loaders[0].table.encoding
    old: dict[str, int] = {}
    for page in filter(None, map(context.survey.image.page, tree.pages)):
        for record, _ in (context.survey.read(tree, page, cell) for cell in page.cells):
            match record:
                case Record(values=[bytes(stored), int(seq)]):
                    old.setdefault(stored.decode(encoding, "replace"), seq)

    highest = "SELECT ifnull(max({}), 0) FROM {}"
    new = {
        name: value(context.store, highest.format(quote(loader.table.shape.key[0]), loader.name))
        for name, loader in counting.items()
    }
    floors = [old, new]
    if not tree.intact and (unknown := [name for name in counting if name not in old and (tree.root or new.get(name))]):
        context.doubt("the AUTOINCREMENT counters are lost, so the id of a deleted row may be used again")
        floors += [backup.sequences(), {name: counting[name].witnesses.highest for name in unknown}]
    context.store.execute(f"DELETE FROM main.{NAME}")
    for name in dict.fromkeys(name for floor in floors for name in floor if name in counting):
        seq = max(floor[name] for floor in floors if name in floor)
        if seq or name in old:
            context.store.execute(f"INSERT INTO main.{NAME} VALUES (?, ?)", (name, seq))

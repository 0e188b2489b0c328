"""Making damaged search indexes again, where we can be sure to make what the application had."""

from collections.abc import Collection
from dataclasses import replace

from maintd.apps.layout import Layout
from maintd.search import backfill
from maintd.search.rebuild import rebuild
from maintd.sqlite import holders
from maintd.sqlite.connection import quote
from maintd.sqlite.fts import SearchIndex, Source
from maintd.visit import Visit


def fitting(layout: Layout, hurt: Collection[str]) -> list[SearchIndex]:
    """`hurt` may also name an index's view or one of its triggers."""
    return [
        index
        for index in layout.indexes
        if (index.reproducible or index.switched_off)
        and {index.name, index.option("content"), *(trigger.name for trigger in index.triggers)}.intersection(hurt)
    ]


def mend(visit: Visit, hurt: Collection[str]) -> None:
    layout = visit.layout()
    indexes = fitting(layout, hurt)
    with visit.db.read() as reader:
        if layout.app.backfill_pending(reader):
            indexes += [index for index in layout.indexes if index.reproducible and index not in indexes]
    online = [_emptied(index) if index.switched_off else index for index in indexes if index.module == "fts5"]
    if online:
        renew(visit, layout, online)
    for index in (index for index in indexes if index.module != "fts5"):
        # FTS3 and FTS4 have no online rebuild.
        with visit.db.slice() as writer, visit.db.stalling(writer, f"Rebuilding {index.name}", visit.db.max_stall_s):
            writer.execute(f"INSERT INTO {quote(index.name)} ({quote(index.name)}) VALUES ('rebuild')")


def renew(visit: Visit, layout: Layout, indexes: list[SearchIndex]) -> None:
    """A rebuild keeps the old index in use until the new one is whole, but it changes the schema.

    That can get a holder's statement refused. So beside one the index is emptied and filled in place, if it can be.
    """
    is_all_there = not layout.lost and all(name in layout.stored for index in layout.indexes for name in index.shadows)
    together = backfill.group(layout, indexes) if is_all_there and not visit.private else []
    if together and holders.is_open(visit.target.path):
        backfill.start_over(visit, layout, together)
    else:
        rebuild(visit, layout, indexes, compact=not visit.private)


def _emptied(index: SearchIndex) -> SearchIndex:
    """The application's own rebuild begins with DROP TABLE, which only needs an index that opens."""
    nothing = ", ".join(f"NULL AS {name}" for name in ("id", *index.values))
    return replace(index, source=Source(f"SELECT {nothing} WHERE 0"))

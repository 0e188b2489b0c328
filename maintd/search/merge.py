"""Upkeep for an index that cannot be rebuilt online from a source: merging its segments, a little at a time."""

from collections.abc import Iterator

from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.database import Database
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema

PAGES_PER_STEP = 16


def merge(db: Database, index: SearchIndex) -> None:
    table = quote(index.name)
    with db.read() as reader:
        if index.module != "fts5" and f"{index.name}_stat" not in Schema.read(reader):
            return  # FTS3 would add that table to the application's schema

    def steps(writer: Connection) -> Iterator[None]:
        pages = -PAGES_PER_STEP  # the sign asks FTS5, once, to merge all segments and not only full levels
        while True:
            before = writer.total_changes()
            if index.module == "fts5":
                writer.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', ?)", (pages,))
            else:
                writer.execute(f"INSERT INTO {table} ({table}) VALUES ('merge={PAGES_PER_STEP},2')")
            if writer.total_changes() - before < 2:  # the documented sign that nothing was left to do
                return
            pages = PAGES_PER_STEP
            yield

    db.control.step(f"merging {index.name}")
    db.drain(steps)

"""Merging an index's segments into one, a little at a time. That drops what was deleted, and changes no schema.

Every commit leaves a whole index. A merge that is cut off is taken up by the application's writes, or by the next run.
"""

from collections.abc import Iterator

from maintd.sqlite import segments
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.database import Database
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema

PAGES_PER_STEP = 32


def merge(db: Database, index: SearchIndex) -> None:
    """Only for an index that has just passed its check: at a bad leaf, the application's writes begin to fail."""
    table = quote(index.name)
    with db.read() as reader:
        schema = Schema.read(reader)
    if index.module != "fts5" and f"{index.name}_stat" not in schema:
        return  # FTS3 would add that table to the application's schema

    def steps(writer: Connection) -> Iterator[None]:
        pages = -PAGES_PER_STEP  # the sign asks FTS5 to merge all segments and not only full levels
        index.prepare_merge(writer, wiping=db.wiping)
        while True:
            before = writer.total_changes()
            if index.module == "fts5":
                writer.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', ?)", (pages,))
            else:
                writer.execute(f"INSERT INTO {table} ({table}) VALUES ('merge={PAGES_PER_STEP},2')")
            done = writer.total_changes() - before < 2  # the documented sign that nothing was left to do
            pages = PAGES_PER_STEP
            if index.module == "fts5":
                if done and segments.is_merging_into_top(index.block(writer, segments.STRUCTURE_ID)):
                    # FTS5 has turned to a level of newer segments: as many as it was merging, but too few to merge.
                    # With those taken in, ours is the larger merge.
                    done, pages = False, -PAGES_PER_STEP
                _spare_the_application(writer, index, done=done)
            if done:
                return
            yield

    db.control.step(f"merging {index.name}")
    db.drain(steps, schema)


def _spare_the_application(writer: Connection, index: SearchIndex, *, done: bool) -> None:
    """For every 64 leaves that it writes, a writer merges 64 pages for each level that the index has.

    So the count starts again at each of our steps, and at the end the levels that the merge has added go.
    FTS5 holds no copy of the record after a merge command, and other connections read it anew in each transaction.
    """
    record = index.block(writer, segments.STRUCTURE_ID)
    eased = segments.with_count_reset(record)
    if done:
        eased = segments.with_top_lowered(eased)
    if eased != record:
        index.set_structure(writer, eased)

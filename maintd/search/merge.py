"""Merging an index's segments, a little at a time. That drops what was deleted, and changes no schema.

Every commit leaves a whole index. A merge that is cut off is taken up by the application's writes, or by the next run.
"""

from collections.abc import Iterable, Iterator

from maintd.sqlite import segments
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.database import Database
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema

PAGES_PER_STEP = 32
CROWD = 8
"""Segments on one level. Merging fewer at a time rewrites each entry more often.

The application adds more meanwhile, and at 16 FTS5 would merge them all within its write.
"""
_FEW_LEAVES = 16


def merge(db: Database, index: SearchIndex) -> None:
    """Into one. Only for an index that has just passed its check: at a bad leaf, the application's writes fail."""
    with db.read() as reader:
        schema = Schema.read(reader)
    if index.module != "fts5" and f"{index.name}_stat" not in schema:
        return  # FTS3 would add that table to the application's schema

    def steps(writer: Connection) -> Iterator[None]:
        pages = -PAGES_PER_STEP  # the sign asks FTS5 to merge all segments and not only full levels
        index.prepare_merge(writer, wiping=db.wiping)
        while True:
            done = not _step(writer, index, pages)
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


def keeping_up(writer: Connection, indexes: Iterable[SearchIndex], steps: Iterator[object]) -> Iterator[None]:
    """These steps, and between them the merges that their writes make due, in small steps of their own.

    FTS5 would do the same merges, hundreds of pages at a time, in a slice of ours or in a write of the application's.
    """
    ours = [index for index in indexes if index.module == "fts5" and not (index.left_alone or index.off_limits)]
    written: dict[str, SearchIndex] = {}
    before = _structures(writer, ours)
    for _ in steps:
        writer.execute("SAVEPOINT flush; RELEASE flush")  # FTS5 writes out what it holds in memory
        for index, old, new in zip(ours, before, _structures(writer, ours), strict=True):
            if new != old:
                written[index.name] = index
        for index in written.values():
            yield from _thin_out(writer, index, CROWD)
        yield
        before = _structures(writer, ours)
    for index in written.values():
        yield from _thin_out(writer, index, 0)


def _structures(writer: Connection, indexes: list[SearchIndex]) -> list[bytes]:
    return [index.block(writer, segments.STRUCTURE_ID) for index in indexes]


def _thin_out(writer: Connection, index: SearchIndex, crowd: int) -> Iterator[None]:
    """Merge for as long as a level has that many segments."""
    while (found := segments.structure(index.block(writer, segments.STRUCTURE_ID))).most_on_a_level >= crowd:
        if not _step(writer, index, PAGES_PER_STEP):
            return  # all is done, or the index's `usermerge` forbids it, and then FTS5's own merges must go on
        _spare_the_application(writer, index, done=False)
        yield
    if found.leaves_written >= _FEW_LEAVES:
        _step(writer, index, 0)
        _spare_the_application(writer, index, done=False)


def _step(writer: Connection, index: SearchIndex, pages: int) -> bool:
    """Whether there was anything to merge."""
    table, before = quote(index.name), writer.total_changes()
    if index.module == "fts5":
        writer.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', ?)", (pages,))
    else:
        writer.execute(f"INSERT INTO {table} ({table}) VALUES ('merge={abs(pages)},2')")
    return writer.total_changes() - before >= 2  # the documented sign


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

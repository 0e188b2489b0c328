"""Making a whole store of a private file that has only the tables: a slim backup, or what salvage kept."""

import threading
from contextlib import closing, suppress
from pathlib import Path

from maintd.apps.layout import Layout
from maintd.base import files
from maintd.control import Control
from maintd.errors import DeferredError, NoSpaceError
from maintd.search import backfill, parallel
from maintd.search.reuse import DONOR, take_over, transplant
from maintd.search.staging import FORMAT_VERSION, shadow_table
from maintd.sqlite import holders, nul
from maintd.sqlite.connection import Connection, attached, column, open_scratch, quote, value
from maintd.sqlite.fts import UNFILLED, SearchIndex
from maintd.sqlite.schema import CREATION_ORDER, Schema, define
from maintd.visit import Visit

LATER_FROM_BYTES = 2_000_000
"""With less text than this, indexing takes under a second."""


def complete(
    copy: Visit, schema: Schema, donor: Path | None = None, *, donor_is_sound: bool = False, later: bool = False
) -> None:
    """Add what `schema` has and the copy lacks, and fill the search indexes among that.

    An index that can be read from `donor`, a file with much the same rows, is taken from there. Check it afterwards.
    With `later`, any other is left empty for `fill_in`, if the application can work with it so.
    """
    with copy.db.slice() as writer:
        stored = Schema.read(writer)
        layout = Layout(writer, [], wanted=schema)
        empty = [i for i in layout.indexes if i.rebuildable and f"{i.name}_data" not in stored]
        for definition in sorted(layout.schema.definitions, key=lambda d: CREATION_ORDER.index(d.type)):
            if definition.type != "trigger" and not stored.counterpart(definition):
                define(writer, definition)
        _add_triggers(writer, stored, schema.plus(layout.schema.definitions))
        present = Schema.read(writer)
        for index in empty:
            for part, name in zip(index.parts, index.shadows, strict=True):
                if name not in present:
                    define(writer, shadow_table(index, part, name))
        for index in empty:
            backfill.empty(writer, index)
            settings = copy.record.search_settings.get(index.name, {}) | {"version": FORMAT_VERSION}
            settings.pop(UNFILLED, None)
            writer.executemany(f"REPLACE INTO {index.shadow('config')} VALUES (?, ?)", settings.items())
        if empty:
            layout.app.end_backfill(writer)
            layout = Layout(writer, [])  # without the marks of a backfill that was under way when the copy was taken
            empty = [index for index in layout.indexes if index.name in {each.name for each in empty}]
    for index in [index for index in empty if index.derived and not index.left_alone]:
        if donor and transplant(copy, index, donor, donor_is_sound=donor_is_sound):
            empty.remove(index)
    if later and empty and backfill.group(layout, empty) == empty:
        sizes = [_text_bytes(copy, index) for index in empty]
        if sizes[0] >= LATER_FROM_BYTES:
            room = sum(map(parallel.room_for, empty, sizes))
            files.need_space(copy.db.path.parent, room, "building the search index")
            with copy.db.slice() as writer:
                backfill.mark(writer, layout, empty)
            return
    for index in empty:
        _fill(copy, index)
    if not later:  # a copy of every page may have been taken while they were being filled
        backfill.finish(copy)


def fill_in(visit: Visit, plain: Path) -> None:
    """Fill the indexes that `complete` left for later, now that `plain` has become the live database.

    While nobody has the database open they are built in `plain`, on both cores, and copied in at once.
    """
    layout = visit.layout()
    indexes = backfill.unfilled(layout)
    with suppress(DeferredError, NoSpaceError):
        if indexes and visit.db.wal and not holders.is_open(visit.target.path):
            _build_aside(visit, plain, indexes)
            _copy_in(visit, layout, plain, indexes)
    backfill.finish(visit)


class _UntilOpened(Control):
    """Passes everything on, and ends the work once the application has come."""

    def __init__(self, outer: Control, path: Path) -> None:
        super().__init__()
        self.stop, self._outer, self._path = outer.stop, outer, path
        self._looking = threading.Lock()

    def step(self, name: str, total: float | None = None) -> None:
        self._outer.step(name, total)

    def advance(self, amount: float) -> None:
        self._outer.advance(amount)
        with self._looking:
            if holders.is_open(self._path):
                raise DeferredError("The application has started.")


def _build_aside(visit: Visit, plain: Path, indexes: list[SearchIndex]) -> None:
    with closing(open_scratch(plain)) as db:
        value(db, "PRAGMA journal_mode=OFF")
    with visit.to_copy(plain) as copy:
        copy.control = _UntilOpened(visit.control, visit.target.path)
        for index in indexes:
            _fill(copy, index)


def _copy_in(visit: Visit, layout: Layout, plain: Path, indexes: list[SearchIndex]) -> None:
    """One long transaction, which is given up as soon as the application comes."""
    visit.reopen()  # a connection keeps an index's list of segments until another one writes
    db = visit.db
    files.need_space(db.path.parent, 2 * files.size_of(plain), "copying the search index")
    visit.control.step("copying the index in")
    with db.writer() as writer, attached(writer, plain, DONOR), db.slice(), db.stalling(writer, "Copying", 0) as stall:
        layout.stored.require(writer)
        for index in indexes:
            is_still_ours = layout.app.unfilled_to(index, writer) is not None
            if not (is_still_ours and take_over(writer, index, visit.record.cuts_at_nul, donor_is_sound=True)):
                raise DeferredError("The application has changed too much meanwhile.")
        backfill.unmark(writer, layout, indexes)
        stall.check()


def _text_bytes(copy: Visit, index: SearchIndex) -> float:
    size = " + ".join(f"total(octet_length({name}))" for name in index.values)
    with copy.db.read() as reader:
        return float(value(reader, f"SELECT {size} FROM {index.rows}"))


def _add_triggers(writer: Connection, stored: Schema, wanted: Schema) -> None:
    """Triggers fire in an order that follows from that of their definitions, so one cannot just be added."""
    triggers = wanted.of_type("trigger")
    if not all(map(stored.counterpart, triggers)):
        for trigger in triggers:
            writer.execute(f"DROP TRIGGER IF EXISTS {quote(trigger.name)}")
            define(writer, trigger)


def _fill(copy: Visit, index: SearchIndex) -> None:
    """Nobody else uses the file, so unlike the online rebuild this has nothing to track, stage or swap."""
    with copy.db.read() as reader:
        ids = column(reader, f"SELECT id FROM {index.rows} ORDER BY id")
    room = parallel.room_for(index, _text_bytes(copy, index))
    files.need_space(copy.db.path.parent, room, "building the search index")
    copy.control.step("indexing", len(ids))
    with copy.db.slice() as writer:
        if "content" in index.parts and index.source != index.own_copy():
            content = index.shadow("content")
            with copy.db.stalling(writer, "copying the text", None):
                writer.execute(f"DELETE FROM {content}; INSERT INTO {content} SELECT * FROM {index.rows}")
    cutting = copy.record.cuts_at_nul and nul.affects(index)
    texts = ", ".join(nul.cut(name) if cutting else name for name in index.values)
    source = f"(SELECT id, {texts} FROM {index.rows})"
    parallel.fill(copy.db.path, index.name, index, source, ids, copy.control, merge=True)

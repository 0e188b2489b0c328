"""Rebuilding FTS5 indexes while the application goes on writing and searching.

Triggers of ours log which rows change. The new index is built in a scratch file, copied in slice by slice,
and caught up from the log; the last catch-up shares a transaction with the swap. Until that commits the old
index is in use, untouched. A crash at any point leaves only objects named `_maintd_*`, for the next run to sweep.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from maintd.apps.layout import Layout
from maintd.base import files, workfiles
from maintd.errors import DeferredError
from maintd.search import notes, parallel
from maintd.search.scratch import ScratchIndex
from maintd.search.staging import Staging
from maintd.sqlite import leftovers
from maintd.sqlite.connection import Connection, column, quote, rows, transaction, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import OURS, Schema, define
from maintd.visit import Visit

LOG = f"{OURS}changes"
ROWS_PER_READ = 500
SWAP_BACKLOG = 50
"""Changed rows that the swap's transaction may catch up."""
LATE_SEGMENTS = 14
"""With more small segments than this, the application's next write would have to merge them all."""
ROUNDS = 40
SMALLEST_ID = -(2**63)


def rebuild(visit: Visit, layout: Layout, indexes: list[SearchIndex], *, compact: bool = True) -> None:
    """Also puts back the lost definitions that belong to these indexes."""
    leftovers.sweep(visit.db)
    with ExitStack() as stack:
        work = _Rebuild(visit, layout, indexes, stack)
        try:
            work.track()
            work.build(compact)
            work.install()
        except BaseException:
            leftovers.drop_triggers(visit.db)
            raise
    leftovers.sweep(visit.db)


class _Rebuild:
    def __init__(self, visit: Visit, layout: Layout, indexes: list[SearchIndex], stack: ExitStack) -> None:
        self._visit, self._db, self._control, self._layout = visit, visit.db, visit.control, layout
        with self._db.read() as reader:
            encoding = value(reader, "PRAGMA encoding")
        self.stagings = []
        for number, index in enumerate(indexes):
            path = visit.scratch(f"index{number}.db")
            path.unlink(missing_ok=True)
            stack.callback(workfiles.discard, path)
            scratch = stack.enter_context(closing(ScratchIndex(path, index, encoding, self._control)))
            self.stagings.append(Staging(scratch, number))
        self._logged = 0

    def track(self) -> None:
        sources = {(s.table, s.key) for staging in self.stagings if (s := staging.index.source) and s.table}
        with self._db.slice() as writer:
            self._layout.stored.require(writer)
            for view in self._layout.lost:
                if view.type == "view":
                    define(writer, view)
            # No constraint can fail here, whatever conflict clause the application's statement carries.
            writer.execute(f"CREATE TABLE {LOG} (position INTEGER PRIMARY KEY, id)")
            for number, (table, key) in enumerate(sorted(sources)):
                for event, versions in (("INSERT", ["new"]), ("UPDATE", ["old", "new"]), ("DELETE", ["old"])):
                    logged = ", ".join(f"({version}.{quote(key)})" for version in versions)
                    writer.execute(
                        f"CREATE TRIGGER {OURS}{number}_{event.lower()} AFTER {event} ON {quote(table)} "
                        f"BEGIN INSERT INTO {LOG} (id) VALUES {logged}; END"
                    )
            # In the same commit: under an older SQLite, each change of schema can fail a write of the application's.
            for staging in self.stagings:
                staging.create(writer)
            self._schema = Schema.read(writer)
            self._trackers = self._our_triggers(writer)
            self._held = self._holds(writer)

    def build(self, compact: bool) -> None:
        self._control.step("reading the text to index")
        for staging in self.stagings:
            self._load(staging.scratch)
        self._need_space()
        scratches = [staging.scratch for staging in self.stagings]
        self._control.step("indexing", sum(len(scratch.ids()) for scratch in scratches))
        for scratch in scratches:
            scratch.build(compact=compact)

    def install(self) -> None:
        room = 0
        for _ in range(ROUNDS):
            with self._db.read() as reader:
                changed = self._catch_up(reader, self._backlog(reader))
            if self._segments() >= room:
                self._stage(again=room > 0)
                room = self._segments() + LATE_SEGMENTS * len(self.stagings)
                continue
            self._db.drain(partial(self._push, ids=changed), self._schema)
            self._control.step("swapping the index in")
            with self._db.slice() as writer:
                if len(backlog := self._backlog(writer)) <= SWAP_BACKLOG:
                    self._swap(writer, backlog)
                    return
        raise DeferredError("The application changed rows faster than the rebuild could follow.", "Try a quieter time.")

    def _load(self, scratch: ScratchIndex) -> None:
        """In short reads, none overlapping: in rollback-journal mode each one holds commits up."""
        source = scratch.index.source
        assert source
        table, key = (quote(source.table), quote(source.key)) if source.table else (scratch.index.rows, "id")
        start = SMALLEST_ID
        with transaction(scratch.db):
            while True:
                self._control.check()
                files.need_space(self._visit.scratch("."), 0, "rebuilding the search index")
                with self._db.read() as reader:
                    page = f"SELECT {key} FROM {table} WHERE {key} >= ? ORDER BY 1 LIMIT {ROWS_PER_READ + 1}"
                    ids = column(reader, page, start)
                    scratch.load(reader, ids[:ROWS_PER_READ])
                if len(ids) <= ROWS_PER_READ:
                    break
                start = ids[-1]
            with_nul = scratch.rows_with_nul()
            with self._db.read() as reader:
                self._follow_nul_rule(reader, scratch, with_nul)

    def _need_space(self) -> None:
        needed = sum(
            parallel.room_for(staging.index, files.size_of(self._visit.scratch(f"index{number}.db")))
            for number, staging in enumerate(self.stagings)
        )
        files.need_space(self._db.path.parent, needed, "rebuilding the search index")

    def _follow_nul_rule(self, live: Connection, scratch: ScratchIndex, ids: list[int]) -> None:
        record = self._visit.record
        if ids and f"{scratch.index.name}_docsize" in self._schema:
            notes.learn_nul_rule(record, live, scratch.index, ids)
        if ids and record.cuts_at_nul:
            scratch.cut_at_nul(ids)

    def _backlog(self, live: Connection) -> list[tuple[int, int]]:
        self._schema.require(live)
        if self._our_triggers(live) != self._trackers:
            raise DeferredError("The application replaced a table during the rebuild.", "The next run starts afresh.")
        return rows(live, f"SELECT position, id FROM {LOG} WHERE position > ? ORDER BY position", self._logged)

    def _catch_up(self, live: Connection, backlog: list[tuple[int, int]]) -> list[list[int]]:
        """Bring each scratch index level with this snapshot. Returns the rows touched in each."""
        self._logged = backlog[-1][0] if backlog else self._logged
        logged = sorted({row for _, row in backlog if isinstance(row, int)})
        touched = []
        for staging in self.stagings:
            scratch, source = staging.scratch, staging.index.source
            ids = logged if source and source.table else scratch.differing(live)
            with transaction(scratch.db):
                scratch.remove(ids)
                scratch.load(live, ids)
                self._follow_nul_rule(live, scratch, scratch.rows_with_nul(ids))
                scratch.add(ids)
            touched.append(ids)
        return touched

    def _segments(self) -> int:
        return sum(len(staging.scratch.segment_ids()) for staging in self.stagings)

    def _stage(self, *, again: bool) -> None:
        for staging in self.stagings:
            if again or (not self._db.private and len(staging.scratch.segment_ids()) > LATE_SEGMENTS // 2):
                staging.scratch.compact()
        everything = [staging.scratch.ids() for staging in self.stagings]
        self._control.step("copying the index in", sum(map(len, everything)))
        if again:
            with self._db.slice() as writer:
                for staging in self.stagings:
                    staging.create(writer)
        self._db.drain(lambda writer: map(self._control.advance, self._push(writer, everything)), self._schema)

    def _push(self, writer: Connection, ids: list[list[int]]) -> Iterator[int]:
        for staging, its_ids in zip(self.stagings, ids, strict=True):
            yield from staging.push(writer, its_ids)

    def _swap(self, writer: Connection, backlog: list[tuple[int, int]]) -> None:
        if self._holds(writer) != self._held:
            raise DeferredError("The application began upkeep of its own on the search index.", "Try again later.")
        for _ in self._push(writer, self._catch_up(writer, backlog)):
            pass
        for trigger in self._trackers:
            writer.execute(f"DROP TRIGGER {trigger}")
        for staging in self.stagings:
            staging.swap(writer)
            for definition in (staging.index.definition, *staging.index.triggers):
                # One trigger may feed two indexes.
                if definition in self._layout.lost and not Schema.read(writer).counterpart(definition):
                    define(writer, definition)
        self._layout.app.end_backfill(writer)

    def _holds(self, live: Connection) -> list[str | None]:
        return [index.left_alone for index in self._layout.app.indexes(self._layout.schema, live)]

    @staticmethod
    def _our_triggers(live: Connection) -> list[str]:
        return sorted(name for kind, name in leftovers.find(live) if kind == "trigger")

"""Putting a gathered session back into the live store. No step takes a message away, so it can be run again."""

import itertools
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from maintd.apps.hermes import membership, settings, transcripts
from maintd.apps.hermes.archived import CHILDREN
from maintd.apps.hermes.importing import LIVE_MOVE_BYTES, MOVED, TOMBSTONE
from maintd.apps.hermes.placing import Placing, turns
from maintd.apps.hermes.pruning import FILES
from maintd.apps.hermes.rows import SessionRows, copy_messages, raise_counts, tally, weight
from maintd.apps.hermes.rules import LAST_PLAUSIBLE_S
from maintd.apps.sessions import Outcome
from maintd.base import files
from maintd.base.units import DAY
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import (
    Connection,
    among,
    attached,
    column,
    listed,
    open_scratch,
    quote,
    rows,
    transaction,
    value,
)
from maintd.sqlite.constraints import all_or_nothing
from maintd.sqlite.database import Database
from maintd.sqlite.pacer import TRIGGER_STEP_BYTES
from maintd.sqlite.relations import Selection, references
from maintd.sqlite.schema import Schema, Shape, name_list

SOURCE = "gathered"
PLAIN_NAME = re.compile(r"\w[\w.@:+=-]{0,200}", re.ASCII)
_GRACE_S = 15 * DAY
"""A session that Hermes would prune sooner than this is made to last."""
_MARKER = "FROM main.state_meta WHERE key = ?"


class SessionPutBack:
    def __init__(self, db: Database, context: EditContext, gathered: Path, session: str) -> None:
        self._db = db
        self._context = context
        self._gathered = gathered
        self._session = session
        self.outcome = Outcome()

    def plan(self) -> None:
        """Only reads the store. Fills `outcome` with what is missing."""
        with closing(open_scratch(self._gathered)) as copy:
            wanted = turns(copy, self._session)
            family = SessionRows(copy, Schema.read(copy))
            names = column(copy, f"SELECT name FROM {FILES}")
        self._side_tables = [selection.table for selection in family.cascading]
        with self._db.read() as reader, self._db.long_read(reader, "comparing the session"):
            stored = turns(reader, self._session)
            self._placing = Placing(wanted, stored)
            self._missing = [turn.id for turn in self._placing.missing]
            self._newest = max((turn.id for turn in stored), default=0)
            self._highest_wanted = max((turn.id for turn in wanted), default=0)
            self._tail = self._placing.tail() if self._missing else []
            self._may_move = not any(key.parent == "messages" for key in references(reader, self._context.schema))
            if self._needs_new_ids(reader):
                size = f"SELECT total({weight(Shape.of(reader, 'messages').columns)}) FROM messages WHERE id {among()}"
                self.outcome.too_large_to_add_live = value(reader, size, listed(self._in_the_way())) > LIVE_MOVE_BYTES
            has = tally(reader, "session_id = ?", self._session)
            self.outcome.session_added = not value(reader, "SELECT 1 FROM sessions WHERE id = ?", self._session)
            if "state_meta" in self._context.schema and value(reader, f"SELECT 1 {_MARKER}", TOMBSTONE + self._session):
                self.outcome.unmarked = True
                self.outcome.notes.append("Hermes's mark that it was deleted goes, so that it can be continued.")
        with closing(open_scratch(self._gathered)) as copy:
            lacks = tally(copy, f"id {among()}", listed(self._missing))
        self._counts = has[0] + lacks[0], has[1] + lacks[1]
        self.outcome.messages = len(self._missing)

        safe = [n for n in names if PLAIN_NAME.fullmatch(n) and transcripts.belongs_to(n, self._session)]
        folder = transcripts.folder_of(self._db.path)
        self._files = [name for name in safe if not ((folder / name).exists() or (folder / name).is_symlink())]
        self.outcome.files = len(self._files)
        if len(safe) < len(names):
            self.outcome.notes.append(f"{len(names) - len(safe)} of its files had no safe name and stay archived.")

    def carry_out(self) -> None:
        with self._db.writer() as writer:
            with attached(writer, self._gathered, SOURCE), self._db.slice():
                self._context.schema.require(writer)
                self._add_session(writer)
                if "state_meta" in self._context.schema:
                    writer.execute(f"DELETE {_MARKER}", (TOMBSTONE + self._session,))
                if self._missing and not self.outcome.session_added:
                    raise_counts(writer, self._session, *self._counts)
                if self.outcome.session_added or self._missing:
                    self._keep_from_hermes(writer)
                new_ids = self._make_room(writer)
            with closing(open_scratch(self._gathered)) as copy, transaction(copy):
                copy.execute(f"DELETE FROM messages WHERE id NOT {among()}", (listed(self._missing),))
                _renumber(copy, "messages", new_ids)
            with attached(writer, self._gathered, SOURCE):
                self._db.drain(self._add_the_rest, expecting=self._context.schema)
            family = SessionRows(writer, self._context.schema)
        self.outcome.added = [(family.messages_by_id, listed(new_ids.get(id, id) for id in self._missing))]
        if self.outcome.session_added:
            others = [*reversed(family.cascading), family.sessions]
            self.outcome.added += [(selection, listed([self._session])) for selection in others]
        self._write_files()

    def _common(self, writer: Connection, table: str) -> list[str]:
        """By name: either side may have columns, or whole tables, that the other lacks."""
        live = Shape.of(writer, table).columns
        return [name for name in Shape.of(writer, table, SOURCE).columns if name in live]

    def _copy(self, writer: Connection, table: str) -> None:
        if names := name_list(self._common(writer, table)):
            same = " AND ".join(f"live.{name} IS copy.{name}" for name in map(quote, self._common(writer, table)))
            writer.execute(
                f"INSERT INTO main.{quote(table)} ({names}) SELECT {names} FROM {SOURCE}.{quote(table)} AS copy "
                f"WHERE NOT EXISTS (SELECT 1 FROM main.{quote(table)} AS live WHERE {same}) ON CONFLICT DO NOTHING"
            )

    def _add_session(self, writer: Connection) -> None:
        def exists(name: str, wanted: object) -> bool:
            return bool(value(writer, f"SELECT 1 FROM main.sessions WHERE {name} = ?", wanted))

        if exists("id", self._session):
            return
        self._copy(writer, "system_prompts")
        names = self._common(writer, "sessions")
        changes: dict[str, str | None] = {}
        parent = value(writer, f"SELECT parent_session_id FROM {SOURCE}.sessions")
        if parent is not None and not exists("id", parent):
            changes["parent_session_id"] = None
            self.outcome.notes.append(f"Its parent, {parent}, is not in the store; it can be restored too.")
        title = value(writer, f"SELECT title FROM {SOURCE}.sessions") if "title" in names else None
        if title is not None and exists("title", title):
            titles = (f"{title} (restored{f' {number}' if number > 1 else ''})" for number in itertools.count(1))
            changes["title"] = next(free for free in titles if not exists("title", free))
            self.outcome.notes.append('Its title was taken, so "(restored)" was added to it.')
        values = ", ".join(f":{name}" if name in changes else quote(name) for name in names)
        writer.execute(
            f"INSERT INTO main.sessions ({name_list(names)}) SELECT {values} FROM {SOURCE}.sessions", changes
        )
        writer.execute(
            "UPDATE main.sessions SET parent_session_id = ? "
            f"WHERE parent_session_id IS NULL AND id IN (SELECT id FROM {SOURCE}.{CHILDREN})",
            (self._session,),
        )

    def _keep_from_hermes(self, writer: Connection) -> None:
        """Its own pruning, where that is on, would delete an old session again within the hour."""
        if (retention_s := settings.own_retention_s(self._db.path, self._context.schema)) is None:
            return
        now_s, present = self._context.now_s, Shape.of(writer, "sessions").columns
        age, change = "started_at", "ended_at = NULL, end_reason = iif(end_reason = 'compression', end_reason, NULL)"
        note = "Hermes prunes by a session's start, and spares only open ones, so it is open again."
        if "last_activity_at" in present:
            times = (f"SELECT timestamp FROM {name}.messages WHERE session_id = ?1" for name in ("main", SOURCE))
            newest = f"SELECT max(timestamp) FROM ({' UNION ALL '.join(times)}) WHERE timestamp <= {LAST_PLAUSIBLE_S}"
            age, change = f"max(ifnull(last_activity_at, 0), ifnull(({newest}), started_at))", "last_activity_at = ?3"
            note = "It counts as active today, so that Hermes does not prune it again."
        due = f"id = ?1 AND ended_at NOT NULL AND {age} < ?2 AND ?3"
        soon_s = now_s - retention_s + min(_GRACE_S, retention_s / 2)
        writer.execute(f"UPDATE main.sessions SET {change} WHERE {due}", (self._session, soon_s, now_s))
        if writer.changes():
            self.outcome.notes.append(note)

    def _needs_new_ids(self, connection: Connection) -> bool:
        taken = value(connection, f"SELECT 1 FROM main.messages WHERE id {among()} LIMIT 1", listed(self._missing))
        return bool(taken) or not self._placing.own_ids_keep_the_order()

    def _in_the_way(self) -> list[int]:
        """The stored messages that belong after a missing one. One that another table points to cannot move."""
        missing = set(self._placing.missing)
        return [turn.id for turn in self._tail if turn not in missing] if self._may_move else []

    def _make_room(self, writer: Connection) -> dict[int, int]:
        """Keep Hermes from taking the ids that we are about to use. Returns the new id for each gathered one."""
        if not self._missing:
            return {}
        sequence = value(writer, "SELECT seq FROM main.sqlite_sequence WHERE name = 'messages'")
        highest = max(sequence or 0, value(writer, "SELECT max(id) FROM main.messages") or 0, self._highest_wanted)
        if sequence is None:
            writer.execute("INSERT INTO main.sqlite_sequence VALUES ('messages', 0)")
        new_ids = {}
        if self._needs_new_ids(writer):
            self.outcome.notes.append("Their ids were taken or out of order, so they have new ones, in the same order.")
            since = "SELECT id FROM main.messages WHERE session_id = ? AND id > ? ORDER BY id"
            late = column(writer, since, self._session, self._newest) if self._may_move else []
            places = {turn: highest + at for at, turn in enumerate(self._tail, 1)}
            highest += len(places)
            missing = set(self._placing.missing)
            moves = {turn.id: id for turn, id in places.items() if turn not in missing and self._may_move}
            moves |= {id: highest + at for at, id in enumerate(late, 1)}
            highest += len(late)
            self._move(writer, moves)
            new_ids = {turn.id: moves.get(twin.id, twin.id) for turn, twin in self._placing.twins.items()}
            new_ids |= {turn.id: places[turn] for turn in missing}
        writer.execute("UPDATE main.sqlite_sequence SET seq = ? WHERE name = 'messages'", (highest,))
        return new_ids

    def _move(self, writer: Connection, moves: dict[int, int]) -> None:
        if not moves:
            return
        moving = Selection("messages", Shape.of(writer, "messages"), f"id {among()} AND session_id = ?")
        names, args = name_list(moving.shape.columns), (listed(moves), self._session)
        writer.execute(f"CREATE TABLE {MOVED} AS SELECT {names} FROM {moving.source('main')}", args)
        membership.delete_messages(writer, self._context, moving, *args)
        _renumber(writer, MOVED, moves)
        insert = f"INSERT INTO main.messages ({names}) SELECT {names} FROM {MOVED} ORDER BY id"
        self._context.editor.insert(writer, "messages", insert)
        writer.execute(f"DROP TABLE {MOVED}")

    def _add_the_rest(self, writer: Connection) -> Iterator[None]:
        indexes = [index for index in self._context.indexes if index.triggers]
        cuts_at_nul = self._context.record.cuts_at_nul
        self.outcome.messages = 0
        for added in copy_messages(writer, SOURCE, self._session, indexes, cuts_at_nul, TRIGGER_STEP_BYTES):
            self.outcome.messages += added
            self._db.control.advance(added)
            yield
        # Routes, locks and leases stay behind: they would describe a gateway of long ago.
        for table in self._side_tables:
            with all_or_nothing(writer) as attempt:
                self._copy(writer, table)
            if not attempt.stands:
                self.outcome.problems.append(f"Its rows in {table} no longer fit the store, and were left out.")
            yield

    def _write_files(self) -> None:
        folder = transcripts.folder_of(self._db.path)
        partial = folder / f".maintd{files.PARTIAL}"
        with closing(open_scratch(self._gathered)) as copy:
            for name in self._files:
                data = value(copy, f"SELECT data FROM {FILES} WHERE name = ?", name)
                files.need_space(files.make_folder(folder, like=self._db.path), len(data), "a transcript file")
                files.publish(partial, data, like=self._db.path)
                try:
                    with suppress(FileExistsError):
                        files.link_new(partial, folder / name)
                finally:
                    partial.unlink(missing_ok=True)


def _renumber(connection: Connection, table: str, new_ids: dict[int, int]) -> None:
    """`display_order` holds a message's id too."""
    for name in {"id", "display_order"}.intersection(Shape.of(connection, "messages").columns):
        old = rows(connection, f"SELECT rowid, {name} FROM {table}")
        changes = [(new_ids[id], rowid) for rowid, id in old if id in new_ids]
        connection.executemany(f"UPDATE {table} SET {name} = ? WHERE rowid = ?", changes)

"""Putting a gathered session back into the live store. Every step only adds, so it can be run again."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from maintd import files
from maintd.profiles.hermes import transcripts
from maintd.profiles.hermes.archived import CHILDREN
from maintd.profiles.hermes.importing import TOMBSTONE
from maintd.profiles.hermes.pruning import FILES
from maintd.profiles.hermes.rows import SessionRows, copy_messages
from maintd.profiles.retention import Circumstances
from maintd.profiles.sessions import Outcome
from maintd.sqlite.connection import Connection, among, attached, column, listed, open_scratch, quote, rows, value
from maintd.sqlite.constraints import all_or_nothing
from maintd.sqlite.database import Database
from maintd.sqlite.pacer import TRIGGER_STEP_BYTES
from maintd.sqlite.schema import Schema, Shape, name_list

SOURCE = "gathered"
PLAIN_NAME = re.compile(r"\w[\w.@:+=-]{0,200}", re.ASCII)
_MARKER = "FROM main.state_meta WHERE key = ?"


class Reinstatement:
    def __init__(self, db: Database, given: Circumstances, gathered: Path, session: str) -> None:
        self._db = db
        self._given = given
        self._gathered = gathered
        self._session = session
        self.outcome = Outcome()

    def plan(self) -> None:
        """Only reads the store. Fills `outcome` with what is missing."""
        with closing(open_scratch(self._gathered)) as copy:
            wanted = _fingerprints(copy, self._session)
            self._stamps = rows(copy, "SELECT id, role, timestamp FROM messages")
            family = SessionRows(copy, Schema.read(copy))
            names = column(copy, f"SELECT name FROM {FILES}")
        self._side_tables = [selection.table for selection in family.cascading]
        with self._db.read() as reader, self._db.long_read(reader, "comparing the session"):
            stored = _fingerprints(reader, self._session)
            self.outcome.session_added = not value(reader, "SELECT 1 FROM sessions WHERE id = ?", self._session)
            in_place = self._in_place(reader)
            if "state_meta" in self._given.schema and value(reader, f"SELECT 1 {_MARKER}", TOMBSTONE + self._session):
                self.outcome.unmarked = True
                self.outcome.notes.append("Hermes's mark that it was deleted goes, so that it can be continued.")
        # A message may also be there under another id, after Hermes rewrote the session or we renumbered it.
        others = Counter(mark for id, mark in stored.items() if id not in in_place)
        self._missing = []
        for id, mark in wanted.items():
            if id not in in_place:
                others[mark] -= 1
                if others[mark] < 0:
                    self._missing.append(id)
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
                self._given.schema.require(writer)
                self._add_session(writer)
                if "state_meta" in self._given.schema:
                    writer.execute(f"DELETE {_MARKER}", (TOMBSTONE + self._session,))
                shift = self._reserve_ids(writer)
            with closing(open_scratch(self._gathered)) as copy:
                copy.execute(f"DELETE FROM messages WHERE id NOT {among()}", (listed(self._missing),))
                if shift and "display_order" in Shape.of(copy, "messages").columns:  # it holds a message's id
                    moved = "display_order IN (SELECT id FROM messages)"
                    copy.execute(f"UPDATE messages SET display_order = display_order + ? WHERE {moved}", (shift,))
                copy.execute("UPDATE messages SET id = id + ?1 WHERE ?1", (shift,))
            with attached(writer, self._gathered, SOURCE):
                self._db.drain(self._add_the_rest, expecting=self._given.schema)
        self._write_files()

    def _in_place(self, connection: Connection) -> set[int]:
        query = "SELECT id, role, timestamp FROM main.messages WHERE session_id = ?"
        return {id for id, _, _ in set(rows(connection, query, self._session)).intersection(self._stamps)}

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

    def _reserve_ids(self, writer: Connection) -> int:
        """Keep Hermes from taking the ids that we are about to use. Returns what to add to each of them.

        Hermes orders messages by id, so if one id is taken they all move.
        """
        if not self._missing:
            return 0
        ids = [id for id, _, _ in self._stamps]
        taken = set(column(writer, f"SELECT id FROM main.messages WHERE id {among()}", listed(ids)))
        sequence = value(writer, "SELECT seq FROM main.sqlite_sequence WHERE name = 'messages'")
        highest = max(sequence or 0, value(writer, "SELECT max(id) FROM main.messages") or 0, *ids)
        shift = highest + 1 - min(self._missing) if taken - self._in_place(writer) else 0
        if shift:
            self.outcome.notes.append("Other messages have taken their ids, so they have new ones, in the same order.")
        if sequence is None:
            writer.execute("INSERT INTO main.sqlite_sequence VALUES ('messages', 0)")
        reserved = max(highest, max(self._missing) + shift)
        writer.execute("UPDATE main.sqlite_sequence SET seq = ? WHERE name = 'messages'", (reserved,))
        return shift

    def _add_the_rest(self, writer: Connection) -> Iterator[None]:
        indexes = [index for index in self._given.indexes if index.triggers]
        cuts_at_nul = self._given.record.cuts_at_nul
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
                self.outcome.notes.append(f"Its rows in {table} no longer fit the store, and were left out.")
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
                    # A link, unlike a rename, cannot replace a file that has appeared meanwhile.
                    with suppress(FileExistsError):
                        (folder / name).hardlink_to(partial)
                except PermissionError:  # a filesystem without links
                    with suppress(FileExistsError), files.create(folder / name, like=self._db.path) as file:
                        file.write(data)
                finally:
                    partial.unlink()


def _fingerprints(connection: Connection, session: str) -> dict[int, bytes]:
    text = "CAST(role || ' ' || ifnull(tool_calls, '') || ' ' || ifnull(content, '') AS BLOB)"
    query = f"SELECT id, {text} FROM main.messages WHERE session_id = ? ORDER BY id"
    return {id: hashlib.sha256(data).digest() for id, data in connection.execute(query, (session,))}

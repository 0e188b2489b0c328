"""Pruning Hermes sessions: plan, archive, and delete in steps."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maintd.apps.hermes import advice, membership, retracted, spool, transcripts
from maintd.apps.hermes.preserving import Preservation
from maintd.apps.hermes.recovery import PLACEHOLDER_SOURCE
from maintd.apps.hermes.rows import CHOSEN, SessionRows, copy_messages, take, weight
from maintd.apps.hermes.rules import RECENT, Rules, children_first
from maintd.model import Figures
from maintd.rows import cascades
from maintd.rows.retention import BACKUP, CHANGED, Retention
from maintd.sqlite.connection import Connection, column, listed, quote, rows, value
from maintd.sqlite.faults import Fault, SqliteError, classify
from maintd.sqlite.pacer import TRIGGER_STEP_BYTES, WHOLE_STEPS
from maintd.sqlite.relations import references
from maintd.state import DoomedFile

FILES = "maintd_transcripts"
"""The archive's table of transcript files."""


class SessionRetention(Retention):
    def plan(self, connection: Connection) -> None:
        path = self.context.target.path
        self._rows = SessionRows(connection, self.context.schema)
        self._rules = Rules(connection, self.context, transcripts.routed_sessions(path))
        sessions = self._rules.load(connection)
        self._files = transcripts.by_session(path, sessions)
        old = [id for id, session in sessions.items() if not session.verdict]
        self._stamps = {file: _stamp(file) for id in old for file in self._files.get(id, ())}
        self._kept = {
            id: "unsaved_transcript"
            for id in old
            for file in self._files.get(id, ())
            if file.suffix == ".jsonl"
            and retracted.unsaved(connection, self.context.record, id, transcripts.read_messages(file))
        }
        self._kept |= dict.fromkeys(spool.waiting(path).keys() & old, "unsaved_transcript")
        verdicts = self._rules.verdicts(sessions, self._kept)
        self.spared.update(verdict for verdict in verdicts.values() if verdict and verdict != RECENT)
        self._doomed = children_first([id for id in old if not verdicts[id]], sessions)
        for selection in self._rows.everything:
            if self._doomed and (reason := self.context.refusal(selection.table)):
                self.left_out["sessions"] = f"maintd cannot change {selection.table}: {reason}"
                self._doomed = []
        events = [("sessions", "UPDATE"), *((selection.table, "DELETE") for selection in self._rows.everything)]
        keys = references(connection, self.context.schema)
        if self._doomed and (reason := cascades.objection(connection, self.context.schema, events, keys)):
            self.left_out["sessions"], self._doomed = reason, []
        self._orphans = {id for id in self._doomed if sessions[id].orphaned}
        self._preservation = Preservation(self.context)
        staying = set(self._preservation.at_risk(connection)).difference(self._doomed)
        self._preservation.plan(connection, sorted(staying), self._files)
        self.preserved["sessions"] += len(self._preservation.due)
        left = self.context.record.doomed_files
        self._doomed_files = {name: file for name, file in left.items() if file.session not in sessions}
        self._gone = {file.session for file in self._doomed_files.values()}
        for id in self._doomed:
            self._doomed_files |= {file.name: DoomedFile(id, self._stamps[file]) for file in self._files.get(id, ())}

        size = weight(self._rows.messages.shape.columns)
        totals = f"SELECT session_id, count(*), sum({size}) FROM messages WHERE session_id {CHOSEN} GROUP BY 1"
        measured = rows(connection, totals, listed(self._doomed))
        self._bytes = {id: size for id, _, size in measured}
        large = [id for id, size in self._bytes.items() if size > WHOLE_STEPS * TRIGGER_STEP_BYTES]
        self._pieces = Pieces(connection, self._rows, large)
        self.planned.update(
            sessions=len(self._doomed) - len(self._orphans), messages=sum(count for _, count, _ in measured)
        )

    def archive(self, connection: Connection) -> None:
        archived = [*self._doomed, *self._preservation.due]
        for selection in self._rows.everything:
            connection.execute(selection.archive(connection, BACKUP), (listed(archived),))
        if self._orphans:  # they get a session, so that they can be listed and brought back like any other
            connection.execute(
                "INSERT INTO main.sessions (id, source, started_at, ended_at) "
                "SELECT session_id, ?2, min(timestamp), max(timestamp) FROM main.messages "
                f"WHERE session_id {CHOSEN} GROUP BY 1",
                (listed(self._orphans), PLACEHOLDER_SOURCE),
            )
        connection.execute(f"CREATE TABLE {FILES} (session_id TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL)")
        for id in archived:
            for file in self._files.get(id, ()):
                with suppress(FileNotFoundError):
                    connection.execute(f"INSERT INTO {FILES} VALUES (?, ?, ?)", (id, file.name, file.read_bytes()))

    def release(self, reason: str) -> str:
        if reason == "open" and self.context.target.prune.abandoned:
            return "while a gateway routes a chat to them"
        return advice.RELEASES.get(reason) or super().release(reason)

    def cost(self) -> str:
        return advice.COST

    def sessions(self) -> list[str]:
        return sorted(self._doomed)

    def note_archive(self, name: str | None) -> None:
        self._preservation.remember(name)

    def gone(self) -> list[str]:
        return sorted(self._gone - self._orphans)

    def delete(self, writer: Connection) -> Generator[None]:
        self._unsaved = [selection.unsaved(BACKUP) for selection in self._rows.side_rows]
        self._unsaved_messages = self._rows.messages.unsaved(BACKUP)
        pending = deque(self._doomed)
        while pending:
            if self._is_huge(pending[0]):
                yield from self._delete_huge(writer, pending.popleft())
                continue
            batch, room = [], TRIGGER_STEP_BYTES
            while pending and room > 0 and not self._is_huge(pending[0]):
                batch.append(pending.popleft())
                room -= self._bytes.get(batch[-1], 0) + 1_000
            self._delete_sessions(writer, self._cleared(writer, batch, [*self._unsaved, self._unsaved_messages]))
            yield
        if self._doomed and (prompts := self._rows.unused_prompts):
            for hash in column(writer, f"SELECT hash FROM {BACKUP}.system_prompts"):
                writer.execute(prompts.delete(), (listed([hash]),))
                self.deleted["prompts"] += writer.changes()
                yield

    def begin(self) -> None:
        # JSON cannot hold a name that is not valid UTF-8.
        self.context.record.doomed_files = {
            name: file for name, file in self._doomed_files.items() if name.isprintable()
        }

    def finish(self) -> Figures:
        folder, removed = transcripts.folder_of(self.context.target.path), 0
        for name, file in self._doomed_files.items():
            # With another stamp, it holds something that the archive does not.
            if file.session in self._gone and file.stamp and _stamp(folder / name) == file.stamp:
                (folder / name).unlink(missing_ok=True)
                removed += 1
        self.context.record.doomed_files = {}
        return {"transcript_files_deleted": removed}

    def _is_huge(self, id: str) -> bool:
        return bool(self._bytes.get(id, 0) > WHOLE_STEPS * TRIGGER_STEP_BYTES)

    def _cleared(self, writer: Connection, batch: list[str], comparisons: list[str]) -> list[str]:
        """Those that the rules still condemn, and of which the backup holds every row as it is now."""

        def differs(ids: list[str]) -> bool:
            return any(value(writer, query, listed(ids)) for query in comparisons)

        suspects = batch if differs(batch) else []
        for id in batch:
            touched = any(_stamp(file) != self._stamps[file] for file in self._files.get(id, ()))
            if touched or (id in suspects and differs([id])):
                self._kept[id] = CHANGED
        verdicts = self._rules.verdicts(self._rules.load(writer, batch), self._kept)
        present = [id for id in batch if id in verdicts]
        self.spared.update(CHANGED for id in present if verdicts[id])
        return [id for id in present if not verdicts[id]]

    def _delete_sessions(self, writer: Connection, ids: list[str]) -> bool:
        if not ids:
            return False
        chosen = (listed(ids),)
        try:
            with writer:  # a savepoint
                writer.execute(f"UPDATE sessions SET parent_session_id = NULL WHERE parent_session_id {CHOSEN}", chosen)
                # Messages before their session: the trigram trigger looks the session up.
                messages = membership.delete_messages(writer, self.context, self._rows.messages, chosen[0])
                for selection in (*self._rows.undeclared, self._rows.sessions):
                    writer.execute(selection.delete(), chosen)
        except SqliteError as error:
            if classify(error) is not Fault.CONSTRAINT or not writer.in_transaction:
                raise
            # A foreign key or a guard trigger that we do not know of objects to at least one of them.
            if len(ids) == 1:
                self._kept[ids[0]] = "referenced"
                self.spared["referenced"] += 1
            for id in ids if len(ids) > 1 else ():
                self._delete_sessions(writer, self._cleared(writer, [id], []))
            return False
        self.deleted.update(sessions=len(set(ids) - self._orphans), messages=messages)
        self._gone.update(ids)
        return True

    def _delete_huge(self, writer: Connection, id: str) -> Iterator[None]:
        """Oldest messages first, which leaves the session's age as it is. If it comes back to life, so do they."""
        piece = self._rows.messages_by_id
        removed = 0
        # Once a piece has gone, triggers may have edited the session, so the backup is no longer the measure.
        while self._cleared(writer, [id], [] if removed else self._unsaved):
            ids = self._pieces.oldest(writer, id, TRIGGER_STEP_BYTES)
            if value(writer, piece.unsaved(BACKUP), listed(ids)):
                self._kept[id] = CHANGED
            elif len(ids) < len(
                column(writer, "SELECT 1 FROM messages WHERE session_id = ? LIMIT ?", id, len(ids) + 1)
            ):
                removed += membership.delete_messages(writer, self.context, piece, listed(ids))
                as_we_left_it = self._pieces.rest(writer, id)
                yield
                if self._pieces.rest(writer, id) != as_we_left_it:
                    self._kept[id] = CHANGED
            elif self._delete_sessions(writer, [id]):
                self.deleted["messages"] += removed
                yield
                return
            else:
                break
        if removed and value(writer, "SELECT 1 FROM sessions WHERE id = ?", id):
            indexes, cuts_at_nul = self.context.indexes, self.context.record.cuts_at_nul
            for _ in copy_messages(writer, BACKUP, id, indexes, cuts_at_nul, TRIGGER_STEP_BYTES):
                yield


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class Pieces:
    """Deleting a session that is too large for one transaction, and telling our own changes from Hermes's."""

    def __init__(self, backup: Connection, family: SessionRows, sessions: list[str]) -> None:
        self._family = family
        self._copies: dict[int, list[int]] = {}
        """For each message of a turn that compaction has stored more than once, all those of that turn."""
        if "display_identity" in family.messages.shape.columns:
            turns: dict[tuple[str, bytes], list[int]] = defaultdict(list)
            query = (
                "SELECT id, session_id, CAST(display_identity AS BLOB) FROM messages "
                f"WHERE session_id {CHOSEN} AND display_identity NOT NULL"
            )
            for id, session, identity in rows(backup, query, listed(sessions)):
                turns[session, identity].append(id)
            self._copies = {id: ids for ids in turns.values() if len(ids) > 1 for id in ids}

    def oldest(self, writer: Connection, session: str, step_bytes: int) -> list[int]:
        """The copies of a turn go together: deleting one makes a trigger renumber the others."""
        size = weight(self._family.messages.shape.columns)
        query = f"SELECT id, {size} FROM messages WHERE session_id = ? ORDER BY timestamp"
        ids = take(writer, query, (session,), step_bytes)
        return sorted({copy for id in ids for copy in self._copies.get(id, [id])})

    def rest(self, writer: Connection, session: str) -> list[list[tuple[Any, ...]]]:
        """The session's rows other than messages, to be compared with a later reading."""
        found = []
        for selection in self._family.side_rows:
            values = ", ".join(f"typeof({n}), CAST({n} AS BLOB)" for n in map(quote, selection.shape.columns))
            found.append(rows(writer, f"SELECT {values} FROM {selection.source('main')}", listed([session])))
        return found

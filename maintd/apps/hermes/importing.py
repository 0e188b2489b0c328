"""Finding the messages that exist only in a transcript file, and adding them to the store."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maintd.apps.hermes import membership, retracted, spool, transcripts
from maintd.apps.hermes.rows import weight
from maintd.apps.hermes.transcripts import Message, Unsaved
from maintd.apps.sessions import Past
from maintd.base.units import DAY
from maintd.config.settings import Target
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, column, rows, value
from maintd.sqlite.database import Database
from maintd.sqlite.relations import Selection, references
from maintd.sqlite.schema import OURS, Shape, name_list
from maintd.state import Record

TOMBSTONE = "gateway.retired_session.v1."
HERMES_RETENTION_S = 90 * DAY
LIVE_MOVE_BYTES = 500_000
"""Putting messages in order is one transaction. With two search indexes, this much takes about half a second."""
MOVED = f"temp.{OURS}moved"
TEXT_FIELDS = ("role", "tool_call_id", "tool_name", "finish_reason", "reasoning", "reasoning_content")
JSON_FIELDS = ("tool_calls", "reasoning_details", "codex_reasoning_items", "codex_message_items")


@dataclass(frozen=True)
class Gap:
    session: str
    unsaved: list[Unsaved]
    has_row: bool
    written_s: float
    state: tuple[int, int | None]
    """The stored messages' count and highest id when they were compared."""
    move_bytes: int


def gaps(db: Database, target: Target, record: Record, past: Past) -> Iterator[Gap]:
    """The copies are read only if a session lacks a message about which they have not been asked."""
    files, doubtful = transcripts.every_transcript(db.path), {}
    for gap, messages in _lacking(db, target, record, files):
        if gap.has_row and not retracted.is_settled(record, gap.session, messages, gap.unsaved):
            doubtful[gap.session] = messages, gap.unsaved
        else:
            yield gap
    if doubtful:
        retracted.settle(record, doubtful, past)
        yield from (gap for gap, _ in _lacking(db, target, record, {session: files[session] for session in doubtful}))


def _lacking(
    db: Database, target: Target, record: Record, files: dict[str, Path]
) -> Iterator[tuple[Gap, list[Message]]]:
    """One short read for each file, so that a store in rollback-journal mode is never held for long."""
    spooled = spool.waiting(db.path)  # before the store: what the gateway takes out of the spool is stored by then
    for session, path in files.items():
        db.control.check()
        try:
            # The file first: Hermes writes it last, so a turn in progress never looks unsaved.
            written_s, messages = path.stat().st_mtime, transcripts.read_messages(path)
        except OSError:
            continue
        with db.read() as reader, db.long_read(reader, "comparing a transcript"):
            has_row = bool(value(reader, "SELECT 1 FROM sessions WHERE id = ?", session))
            if not has_row and _was_deleted(reader, target, session, written_s):
                continue
            unsaved = retracted.unsaved(reader, record, session, messages)
            if not (unsaved := spool.without(unsaved, spooled.get(session, []))):
                continue
            later = "FROM messages WHERE session_id = ? AND id >= ?"
            size = f"SELECT total({weight(Shape.of(reader, 'messages').columns)}) {later}"
            move_bytes = int(value(reader, size, session, unsaved[0].before))
            if move_bytes:
                move_bytes += sum(len(json.dumps(item.message)) for item in unsaved if item.before is not None)
            gap = Gap(session, unsaved, has_row, written_s, _state(reader, session), move_bytes)
        yield gap, messages


def _was_deleted(reader: Connection, target: Target, session: str, written_s: float) -> bool:
    """Hermes can leave the file of a session that it pruned. A file of that age is taken for one of those."""
    if time.time() - written_s > min(target.prune.older_than_s or HERMES_RETENTION_S, HERMES_RETENTION_S):
        return True
    has_notes = Shape.of(reader, "state_meta").columns
    return bool(has_notes and value(reader, "SELECT 1 FROM state_meta WHERE key = ?", TOMBSTONE + session))


def _state(connection: Connection, session: str) -> tuple[int, int | None]:
    count, highest = rows(connection, "SELECT count(*), max(id) FROM messages WHERE session_id = ?", session)[0]
    return count, highest


class Import:
    """Adds one file's messages. Whatever is committed is in order, so a killed import can be run again."""

    def __init__(self, context: EditContext, gap: Gap) -> None:
        self._context = context
        self._gap = gap
        self.session, self.has_row, self.count = gap.session, gap.has_row, len(gap.unsaved)
        self.too_large_to_add_live = gap.move_bytes > LIVE_MOVE_BYTES
        self.added = 0

    def steps(self, writer: Connection) -> Iterator[None]:
        gap = self._gap
        self._columns = Shape.of(writer, "messages").columns
        self._counters = {"message_count", "tool_call_count"}.issubset(Shape.of(writer, "sessions").columns)
        self._time_s = gap.written_s
        if _state(writer, gap.session) != gap.state:
            return
        if not gap.has_row:
            writer.execute(
                "INSERT INTO sessions (id, source, started_at, ended_at) VALUES (?, 'recovered', ?, ?) "
                "ON CONFLICT DO NOTHING",
                (gap.session, gap.unsaved[0].time_s or gap.written_s, gap.written_s),
            )
        pending = gap.unsaved
        # Moving a message that another table points to would take those rows with it.
        if not any(key.parent == "messages" for key in references(writer, self._context.schema)):
            self._weave_in(writer, [item for item in pending if item.before is not None])
            pending = [item for item in pending if item.before is None]
        for item in pending:
            state = _state(writer, gap.session)
            yield
            if _state(writer, gap.session) != state:  # the chat goes on; the next import places the rest
                return
            self._add(writer, item)

    def _weave_in(self, writer: Connection, items: list[Unsaved]) -> None:
        """Hermes orders by id and never leaves room, so the stored messages that follow get new ids."""
        if not items:
            return
        later, args = "FROM messages WHERE session_id = ? AND id >= ?", (self._gap.session, items[0].before)
        ids = column(writer, f"SELECT id {later} ORDER BY id", *args)
        names = name_list(name for name in self._columns if name not in ("id", "display_order"))
        writer.execute(f"CREATE TABLE {MOVED} AS SELECT id, {names} {later}", args)
        moving = Selection("messages", Shape.of(writer, "messages"), "session_id = ? AND id >= ?")
        membership.delete_messages(writer, self._context, moving, *args)
        for id in ids:
            for item in items:
                if item.before == id:
                    self._add(writer, item)
            self._insert(writer, names, f"SELECT {names} FROM {MOVED} WHERE id = ?", id)
        writer.execute(f"DROP TABLE {MOVED}")

    def _add(self, writer: Connection, item: Unsaved) -> None:
        message, content = item.message, item.message.get("content")
        self._time_s = item.time_s or self._time_s
        row: dict[str, Any] = {"session_id": self._gap.session, "timestamp": self._time_s}
        if content is not None:
            plain = isinstance(content, str)
            row["content"] = transcripts.storable(content) if plain else transcripts.STRUCTURED + json.dumps(content)
        for name in (*TEXT_FIELDS, *JSON_FIELDS):
            if (field := message.get(name)) and name in self._columns:
                row[name] = transcripts.storable(field) if isinstance(field, str) else json.dumps(field)
        self._insert(writer, name_list(row), f"VALUES ({', '.join('?' * len(row))})", *row.values())
        if self._counters:
            writer.execute(
                "UPDATE sessions SET message_count = message_count + 1, tool_call_count = tool_call_count + ? "
                "WHERE id = ?",
                (len(transcripts.tool_calls(message.get("tool_calls"))), self._gap.session),
            )
        self.added += 1

    def _insert(self, writer: Connection, names: str, source: str, *args: object) -> None:
        self._context.editor.insert(writer, "messages", f"INSERT INTO messages ({names}) {source}", *args)

"""The Hermes profile."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maintd.apps.base import App, Work
from maintd.apps.hermes import (
    advice,
    archived,
    changes,
    erasing,
    importing,
    locks,
    preserving,
    search,
    settings,
    transcripts,
)
from maintd.apps.hermes.archived import HermesContents
from maintd.apps.hermes.conversation import Conversation, titles
from maintd.apps.hermes.home import home_of
from maintd.apps.hermes.pruning import SessionRetention
from maintd.apps.hermes.recovery import HermesRecovery
from maintd.apps.hermes.reinstating import SessionPutBack
from maintd.apps.sessions import Past
from maintd.base import units
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import UsageError
from maintd.model import Definition, Figures
from maintd.rows.expire import Both
from maintd.rows.retention import EditContext, Retention
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection
from maintd.sqlite.database import Database
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema
from maintd.state import Record

SESSION_COLUMNS = ("source", "started_at", "ended_at", "end_reason", "parent_session_id", "model_config")
NO_EXPIRE_RULES = ("sessions", "messages", "system_prompts", "conversation_generations")


class _Sessions:
    table = "sessions"
    title_column = "title"
    id_columns: tuple[tuple[str, str], ...] = (("sessions", "id"), ("messages", "session_id"))
    is_bookkeeping = staticmethod(changes.is_bookkeeping)
    holds = staticmethod(archived.holds)
    holds_messages = staticmethod(archived.holds_messages)
    titles = staticmethod(titles)
    gather = staticmethod(archived.gather)
    export = staticmethod(archived.export)
    tables = staticmethod(changes.tables)
    deleted = staticmethod(changes.deleted)
    changes = staticmethod(changes.between)
    erasure = staticmethod(erasing.erasure)
    erase = staticmethod(erasing.erase)
    session_files = staticmethod(transcripts.every_file)
    owner_of = staticmethod(erasing.owner_of)
    other_places = staticmethod(erasing.other_places)

    def conversation(self, session: str) -> Conversation:
        return Conversation(session)

    def reinstatement(self, db: Database, context: EditContext, gathered: Path, session: str) -> SessionPutBack:
        return SessionPutBack(db, context, gathered, session)

    def unsaved(self, db: Database, context: EditContext, past: Past) -> Iterator[importing.Import]:
        return (importing.Import(context, gap) for gap in importing.gaps(db, context.target, context.record, past))


class HermesApp(App):
    name = "hermes"
    recovery = HermesRecovery()
    contents = HermesContents()
    counted = ("sessions", "messages")
    stock = True
    builds_missing_search = True
    unreferenced_rowids = ("schema_version",)
    sessions = _Sessions()
    debris = ("malformed-backup-*", "zeroed-*", "notadb-*", "retired-wal-*", "repair-scratch*")
    restart_advice = "Hermes releases after 0.19 stop writing once they have met corruption: restart Hermes."

    @staticmethod
    def recognises(schema: Schema) -> bool:
        """Other chat applications have `sessions` and `messages` too. One test or the other survives a lost table."""
        sessions = schema.get("sessions")
        if sessions and all(sqltext.mentions(sessions.sql, column) for column in SESSION_COLUMNS):
            return "messages" in schema or "state_meta" in schema
        return all(name in schema for name in ("state_meta", "schema_version", "messages", "messages_fts_trigram"))

    def indexes(self, schema: Schema, connection: Connection | None = None) -> list[SearchIndex]:
        notes = search.notes(connection)
        indexes = [search.with_mark(index, connection) for index in super().indexes(schema, connection)]
        return [search.with_hold(index, notes) for index in indexes]

    def _with_source(self, index: SearchIndex, schema: Schema) -> SearchIndex:
        return search.with_source(index) or super()._with_source(index, schema)

    def lost_definitions(self, schema: Schema, connection: Connection | None = None) -> list[Definition]:
        return search.lost_definitions(schema, search.notes(connection))

    def is_switched_off(self, index_name: str, connection: Connection) -> bool:
        return search.is_stale(index_name, search.notes(connection))

    def backfill_pending(self, connection: Connection) -> bool:
        return search.HIGH_WATER in search.notes(connection)

    def can_backfill(self, index: SearchIndex) -> bool:
        return search.can_backfill(index)

    def unfilled_to(self, index: SearchIndex, connection: Connection) -> int | None:
        return search.unfilled_to(index, connection)

    def begin_backfill(self, connection: Connection, lowest: int, highest: int) -> None:
        marks = [(search.HIGH_WATER, str(highest)), (search.PROGRESS, str(min(lowest - 1, 0)))]
        connection.executemany("REPLACE INTO state_meta (key, value) VALUES (?, ?)", marks)

    def lower_backfill(self, connection: Connection, highest: int) -> None:
        connection.execute("UPDATE state_meta SET value = ? WHERE key = ?", (str(highest), search.HIGH_WATER))

    def end_backfill(self, connection: Connection) -> None:
        # Left in place, these would make the triggers skip rows that are now indexed.
        if self.backfill_pending(connection):
            connection.execute("DELETE FROM state_meta WHERE key IN (?, ?)", (search.HIGH_WATER, search.PROGRESS))

    def write_like_the_application(self, connection: Connection) -> bool:
        # Tool output and cron sessions would not reach the trigram index.
        session = f"maintd-probe-{uuid.uuid4().hex}"
        connection.execute("INSERT INTO sessions (id, source, started_at) VALUES (?, 'cli', 0)", (session,))
        connection.execute(
            "INSERT INTO messages (session_id, role, content, timestamp) VALUES (?, 'user', 'write probe', 0)",
            (session,),
        )
        return True

    def retention(self, context: EditContext) -> Retention | None:
        for rule in context.target.expire:
            if rule.table.lower() in NO_EXPIRE_RULES:
                raise UsageError(
                    f"An expire rule names Hermes's table {rule.table}, and would ignore pins, leases and chains.",
                    "Remove it. Sessions are pruned by the [prune] section.",
                )
        prune, rules = context.target.prune, super().retention(context)
        never = all(window is None for window in (prune.older_than_s, *prune.sources.values()))
        if never and preserving.horizon_s(context) is None:
            return rules
        return Both(SessionRetention(context), rules) if rules else SessionRetention(context)

    def own_retention_s(self, path: Path, schema: Schema) -> float | None:
        return settings.own_retention_s(path, schema)

    def advice(self, target: Target, schema: Schema, reader: Connection) -> Iterator[tuple[str, str, str]]:
        yield from super().advice(target, schema, reader)
        for finding, remedy in advice.on_retention(target, schema, reader):
            yield "retention", finding, remedy

    def unsaved_history(self, db: Database, target: Target, record: Record, past: Past) -> tuple[list[str], Figures]:
        found = [(gap.session, gap.has_row, len(gap.unsaved)) for gap in importing.gaps(db, target, record, past)]
        notes = []
        for stored, what, flag in ((True, "the database lacks", ""), (False, "have no session", " --missing-sessions")):
            if counts := {session: count for session, has_row, count in found if has_row == stored}:
                notes.append(
                    f"Transcript files hold {units.count(sum(counts.values()), 'message')} that {what} "
                    f"({', '.join(list(counts)[:5])}{' and more' * (len(counts) > 5)}). "
                    f"Run `maintd import-transcripts{flag}`."
                )
        return notes, {"unsaved_transcripts": len(found), "unsaved_messages": sum(count for _, _, count in found)}

    @contextmanager
    def locking(self, path: Path, work: Work, control: Control) -> Iterator[None]:
        with locks.holding(path, work, control):
            yield

    def is_being_repaired(self, path: Path) -> bool:
        return locks.repair_under_way(path)

    def own_backups(self, path: Path) -> list[Path]:
        patterns = (f"state-snapshots/*/{path.name}", f"{path.name}.pre-update-emergency-*.bak", "backups/*.zip")
        found = [copy for pattern in patterns for copy in home_of(path).glob(pattern) if copy.is_file()]
        return sorted(found, key=lambda copy: copy.stat().st_mtime, reverse=True)

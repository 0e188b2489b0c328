"""All that Hermes keeps of a session, which is more than it deletes with one."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from maintd.apps.hermes import membership, transcripts
from maintd.apps.hermes.home import home_of
from maintd.apps.hermes.pruning import FILES
from maintd.apps.hermes.rows import CHOSEN, PROMPT_POINTERS, SessionRows, take, weight
from maintd.rows.contents import Scan
from maintd.rows.erasure import Erasure, Field, Key, Link, Ties
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, listed, quote, rows
from maintd.sqlite.pacer import TRIGGER_STEP_BYTES
from maintd.sqlite.relations import references
from maintd.sqlite.schema import Schema, Shape

_SESSION = Field("sessions", "id")
_NAMING = (
    _SESSION,
    Field("messages", "session_id"),
    Field(FILES, "session_id"),
    Field("compression_locks", "session_id"),
    Field("session_turn_leases", "conversation_id"),
    Field("gateway_routing", "entry_json", "session_id"),
    *(Field("async_delegations", name) for name in ("origin_session", "origin_session_id", "parent_session_id")),
)
_NOTES = Field("state_meta", "key")
_NOTE_KINDS = ("goal", "loop", "heartbeat")
_PROMPT = Field("system_prompts", "hash")
_PARENT = Field("sessions", "parent_session_id")
_CHAT = Field("sessions", "session_key")
_REPLY = Field("delivery_obligations", "obligation_id")
_TEXT = Field("messages", "content")
_OTHER_FILES = (".hermes_history", "interrupt_debug.log", "response_store.db", "memory_store.db")
_OTHER_FOLDERS = (
    *("logs", "memories", "pending_messages", "checkpoints", "pastes"),
    *("session-exports", "sessions/saved", "cron/output", "spawn-trees", "moa-traces"),
    *(f"cache/{name}" for name in ("delegation", "documents", "images", "audio", "videos", "screenshots")),
)


def erasure(sessions: list[str]) -> Erasure:
    return Erasure(sessions, _ties)


def _ties(connection: Connection, sessions: list[str], scan: Scan) -> Ties:
    def exists(field: Field) -> bool:
        return field.column in Shape.of(connection, field.table).columns

    named: dict[Field, set[Key]] = {field: set(sessions) for field in _NAMING if exists(field)}
    if exists(_NOTES):
        named[_NOTES] = {f"{kind}:{id}" for kind in _NOTE_KINDS for id in sessions}
    if exists(_REPLY):
        named[_REPLY] = _replies(connection, sessions, scan) if sessions and exists(_CHAT) else set()
    tables = list(dict.fromkeys(field.table for field in named))
    links, unlinked = [], list(filter(exists, [_PARENT]))
    keys = [key for key in references(connection, Schema.read(connection)) if key.child != _SESSION.table]
    for parent in tables:  # grows as it goes
        for key in keys:
            if key.parent != parent or key.child == parent or len(key.parent_columns) != 1:
                continue
            field, source = Field(key.child, key.child_columns[0]), Field(parent, key.parent_columns[0])
            if key.on_delete.startswith("SET") or field in named:
                if source == _SESSION and field not in named:
                    unlinked.append(field)
                continue
            if source == _SESSION:
                named[field] = set(sessions)
            else:
                links.append(Link(field, source))
            if key.child not in tables:
                tables.append(key.child)
    tables.reverse()
    if exists(_PROMPT):
        pointers = (Field(_SESSION.table, name) for name in PROMPT_POINTERS)
        links += [Link(_PROMPT, pointer) for pointer in pointers if exists(pointer)]
        tables.append(_PROMPT.table)
    return Ties(named, links, unlinked, tables, (_REPLY,) if _REPLY in named else (), _TEXT if exists(_TEXT) else None)


def _replies(connection: Connection, sessions: list[str], scan: Scan) -> set[Key]:
    """The gateway keeps each reply under its chat. It belongs to the session that was last begun there before it."""
    begun = defaultdict(set)
    query = f"SELECT CAST(session_key AS BLOB), CAST(started_at AS REAL), CAST(id AS BLOB) FROM {scan(_CHAT.table)}"
    for chat, started_at, id in rows(connection, query):
        begun[chat].add((started_at or 0, (id or b"").decode(errors="replace") in sessions))
    found = set()
    query = f"SELECT obligation_id, CAST(session_key AS BLOB), CAST(created_at AS REAL) FROM {scan(_REPLY.table)}"
    for reply, chat, created_at in rows(connection, query):
        _, goes = max((start for start in begun[chat] if start[0] <= created_at), default=(0, False))
        if goes:
            found.add(reply)
    return found


def erase(writer: Connection, context: EditContext, doomed: Erasure) -> Iterator[None]:
    """Messages in small steps. All else goes in the last, with any message that has come meanwhile."""
    piece, sessions = SessionRows(writer, context.schema).messages_by_id, listed(doomed.sessions)
    query = f"SELECT id, {weight(piece.shape.columns)} FROM messages WHERE session_id {CHOSEN}"
    while ids := take(writer, query, (sessions,), TRIGGER_STEP_BYTES):
        if not membership.delete_messages(writer, context, piece, listed(ids)):
            break  # a trigger protects them, which the caller will find
        yield
    doomed.read(writer)
    for field in doomed.ties.unlinked:
        name = quote(field.column)
        writer.execute(f"UPDATE {quote(field.table)} SET {name} = NULL WHERE {name} {CHOSEN}", (sessions,))
    for table in doomed.ties.tables:
        context.editor.delete(writer, doomed.selection(writer, table), doomed.parameter)


def owner_of(file: Path, sessions: Collection[str]) -> str | None:
    return transcripts.owner_of(file.name, sessions) if file.parent.name == "sessions" else None


def other_places(database: Path) -> list[Path]:
    """Where Hermes may have repeated what was said."""
    home = home_of(database)
    files = [home / name for name in _OTHER_FILES if (home / name).exists()]
    return files + [home / name for name in _OTHER_FOLDERS if any((home / name).glob("*"))]

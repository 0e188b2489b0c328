"""Sessions in archives and backups: listing, searching, and gathering one into a small file of its own."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from maintd.profiles.contents import Contents, Entry, Hit, excerpt, records
from maintd.profiles.hermes import transcripts
from maintd.profiles.hermes.pruning import FILES
from maintd.profiles.hermes.rows import PROMPT_POINTERS, SessionRows, weight
from maintd.sqlite import skeleton
from maintd.sqlite.connection import Connection, attached, listed, open_frozen, open_scratch, rows, transaction, value
from maintd.sqlite.relations import Selection, references
from maintd.sqlite.schema import Schema, Shape

CHILDREN = "maintd_children"
"""In a gathered session: those that had it for their parent."""
_NO_SESSION = "(no session)"


class HermesContents(Contents):
    def entries(self, archive: Connection) -> list[Entry]:
        family = {FILES, *(selection.table for selection in SessionRows(archive, Schema.read(archive)).everything)}
        return [*self.sessions(archive), *(entry for entry in super().entries(archive) if entry.id not in family)]

    def sessions(self, connection: Connection) -> list[Entry]:
        size = weight(Shape.of(connection, "messages").columns)
        query = f"SELECT session_id, count(*), sum({size}), max(timestamp) FROM messages GROUP BY 1"
        totals = {id: figures for id, *figures in rows(connection, query)}
        own_bytes = _own_bytes(connection)
        entries = []
        for session in records(connection, "sessions", "ORDER BY started_at DESC"):
            count, size_bytes, last = totals.pop(session["id"], (0, 0, session["started_at"]))
            entries.append(
                Entry(
                    kind="session",
                    id=str(session["id"]),
                    rows=count,
                    title=str(session.get("title") or ""),
                    source=str(session["source"]),
                    last_active_s=transcripts.seconds(last),
                    size_bytes=size_bytes + own_bytes[session["id"]],
                )
            )
        for id, (count, size_bytes, _) in totals.items():
            entries.append(Entry(kind="session", id=str(id), rows=count, source=_NO_SESSION, size_bytes=size_bytes))
        return entries

    def search(self, archive: Connection, text: str) -> Iterator[Hit]:
        for session in records(archive, "sessions"):
            if found := excerpt(text, session.get("title")):
                yield Hit(session["id"], "title", found)
        for message in records(archive, "messages", "ORDER BY id"):
            content = transcripts.text_of(transcripts.decode(message["content"]))
            if found := excerpt(text, content, message.get("tool_calls")):
                yield Hit(message["session_id"], str(message["id"]), found)
        yield from super().search(archive, text)


def _own_bytes(connection: Connection) -> Counter[str]:
    """Each session's own row, and its share of the prompts that it uses."""
    columns = Shape.of(connection, "sessions").columns
    sizes: Counter[str] = Counter(dict(rows(connection, f"SELECT id, {weight(columns)} FROM sessions")))
    pointers = [name for name in PROMPT_POINTERS if name in columns]
    if pointers and (prompt_columns := Shape.of(connection, "system_prompts").columns):
        prompts = dict(rows(connection, f"SELECT hash, {weight(prompt_columns)} FROM system_prompts"))
        uses = [use for name in pointers for use in rows(connection, f"SELECT id, {name} FROM sessions")]
        users = Counter(hash for _, hash in uses)
        for id, hash in uses:
            sizes[id] += prompts.get(hash, 0) // users[hash]
    return sizes


def holds(copy: Connection, session: str) -> bool:
    schema = Schema.read(copy)
    known = "messages" in schema and "parent_session_id" in Shape.of(copy, "sessions").columns
    return known and bool(value(copy, "SELECT 1 FROM sessions WHERE id = ?", session))


def gather(out: Path, plain: Path, session: str) -> None:
    """Add what one copy holds of a session to `out`. Give the newest first: older ones only add what it lacks."""
    with closing(open_scratch(out)) as copy, attached(copy, plain, "source"), transaction(copy):
        theirs, chosen = Schema.read(copy, "source"), (listed([session]),)
        if "sessions" not in Schema.read(copy):
            tables = Schema(table for table in theirs.tables if table.name != FILES)
            with closing(open_frozen(plain)) as model:
                skeleton.create(copy, model, tables, references(model, tables))
            for selection in SessionRows(copy, Schema.read(copy)).everything:
                copy.execute(selection.copy("source"), chosen)
            copy.execute(f"CREATE TABLE {FILES} (name TEXT PRIMARY KEY, data BLOB); CREATE TABLE {CHILDREN} (id)")
        else:
            shape = Shape.of(copy, "messages")
            common = [name for name in Shape.of(copy, "messages", "source").columns if name in shape.columns]
            # A message that was once restored under a new id is still the same message.
            same = "SELECT role, timestamp, ifnull(content, '') FROM main.messages"
            lacking = f"session_id = ? AND (role, timestamp, ifnull(content, '')) NOT IN ({same})"
            copy.execute(Selection("messages", shape, lacking).copy("source", common), (session,))
        copy.execute(f"INSERT INTO {CHILDREN} SELECT id FROM source.sessions WHERE parent_session_id = ?", (session,))
        if FILES in theirs:
            stored = f"SELECT name, data FROM source.{FILES} WHERE session_id = ?"
            copy.execute(f"INSERT OR IGNORE INTO main.{FILES} {stored}", (session,))


def export(gathered: Connection) -> Iterator[dict[str, Any]]:
    """The session, then its messages in order, with their JSON columns decoded."""
    for session in records(gathered, "sessions"):
        yield {"type": "session", **session}
    for message in records(gathered, "messages", "ORDER BY id"):
        decoded = {"content": transcripts.decode(message["content"])}
        if calls := transcripts.tool_calls(message.get("tool_calls")):
            decoded["tool_calls"] = calls
        yield {"type": "message", **message, **decoded}

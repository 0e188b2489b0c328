"""Sessions in archives and backups: listing, searching, and gathering one into a small file of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import Any

from maintd.apps.hermes import transcripts
from maintd.apps.hermes.conversation import has_sessions, titles
from maintd.apps.hermes.pruning import FILES
from maintd.apps.hermes.recovery import PLACEHOLDER_SOURCE
from maintd.apps.hermes.rows import CHOSEN, PROMPT_POINTERS, SessionRows, raise_counts, tally, weight
from maintd.rows.contents import Contents, Entry, Hit, Message, Transcript, records
from maintd.rows.matching import Query
from maintd.sqlite import skeleton
from maintd.sqlite.connection import (
    Connection,
    attached,
    listed,
    open_frozen,
    open_scratch,
    rows,
    transaction,
    value,
)
from maintd.sqlite.relations import references
from maintd.sqlite.schema import Schema, Shape, name_list

CHILDREN = "maintd_children"
"""In a gathered session: those that had it for their parent."""
_NO_SESSION = "(no session)"
_BESIDE_CONTENT = ("reasoning", "reasoning_content", "tool_calls")
_SEARCHED = {
    "sessions": ("id", "title", "started_at"),
    "messages": ("id", "session_id", "timestamp", "content", *_BESIDE_CONTENT),
}
_SHOWN_BY = ("active", "compacted")


class HermesContents(Contents):
    titles_table = "sessions"

    def entries(self, archive: Connection) -> list[Entry]:
        family = _family(archive)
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

    def searched_tables(self, connection: Connection, schema: Schema) -> list[str]:
        beside_sessions = _family(connection) - _SEARCHED.keys()
        return [table for table in super().searched_tables(connection, schema) if table not in beside_sessions]

    def searched_columns(self, table: str, shape: Shape) -> list[str]:
        if table not in _SEARCHED:
            return super().searched_columns(table, shape)
        return [name for name in _SEARCHED[table] if name in shape.columns]

    def hits(self, table: str, shape: Shape, row: dict[str, Any], query: Query) -> Iterator[Hit]:
        """Each is of a session. Its `row` is "title", "id" or the id of a message."""
        if table == "sessions":
            session, time = row["id"], row["started_at"]
            parts = {"title": {"title": row.get("title")}, "id": {"id": session}}
        elif table == "messages":
            session, time = row["session_id"], row["timestamp"]
            parts = {
                str(row["id"]): {"content": _text(row["content"]), **{name: row.get(name) for name in _BESIDE_CONTENT}}
            }
        else:
            yield from super().hits(table, shape, row, query)
            return
        for name, texts in parts.items():
            if fit := query.fit(texts.values()):
                column = list(texts)[fit.place]
                yield Hit(
                    kind="session",
                    id=str(session),
                    row=name,
                    excerpt=fit.excerpt,
                    time_s=transcripts.seconds(time),
                    score=fit.score,
                    table=table,
                    key={"id": row["id"]},
                    column=column,
                    digest=hash(texts[column]),
                )

    def transcripts(self, archive: Connection) -> Iterator[Transcript]:
        if not has_sessions(archive):
            return
        present = Shape.of(archive, "messages").columns
        # A turn that was taken back is inactive. So is one that compaction replaced, but that is still history.
        shown = " OR ".join(f"{name} IS NOT 0" if name == "active" else name for name in _SHOWN_BY if name in present)
        ids: dict[str, list[int]] = defaultdict(list)
        for session, id in archive.execute(f"SELECT session_id, id FROM messages WHERE {shown or 1} ORDER BY id"):
            ids[session].append(id)
        read = (
            "SELECT role, timestamp, CAST(content AS BLOB), CAST(tool_calls AS BLOB) "
            f"FROM messages WHERE id {CHOSEN} ORDER BY id"
        )
        names = titles(archive)
        for id, source, started in rows(archive, "SELECT id, source, started_at FROM sessions"):
            if id not in names or source == PLACEHOLDER_SOURCE:  # only its messages were left when it was pruned
                continue
            messages = [_message(*stored) for stored in archive.execute(read, (listed(ids[id]),))]
            last = max((message.time_s for message in messages if message.time_s), default=transcripts.seconds(started))
            yield Transcript(id, names[id], str(source), last, messages)


def _family(copy: Connection) -> set[str]:
    return {FILES, *(selection.table for selection in SessionRows(copy, Schema.read(copy)).everything)}


def _text(content: object) -> str:
    """Without the data of its images."""
    if isinstance(content, bytes):
        content = content.decode(errors="replace")
    return transcripts.text_of(transcripts.decode(content))


def _message(role: object, time: object, content: bytes | None, calls: bytes | None) -> Message:
    lines = [_text(content)]
    for call in transcripts.tool_calls(calls.decode(errors="replace")) if calls else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict):
            lines.append(transcripts.storable(f"[calls {function.get('name')}: {function.get('arguments')}]"))
    return Message(str(role), transcripts.seconds(time), "\n".join(filter(None, lines)))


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
    return has_sessions(copy) and bool(value(copy, "SELECT 1 FROM sessions WHERE id = ?", session))


def holds_messages(copy: Connection, session: str) -> bool:
    return bool(value(copy, "SELECT 1 FROM messages WHERE session_id = ? LIMIT 1", session))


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
            _add_older(copy, session)
        copy.execute(f"INSERT INTO {CHILDREN} SELECT id FROM source.sessions WHERE parent_session_id = ?", (session,))
        if FILES in theirs:
            stored = f"SELECT name, data FROM source.{FILES} WHERE session_id = ?"
            copy.execute(f"INSERT OR IGNORE INTO main.{FILES} {stored}", (session,))


def _add_older(copy: Connection, session: str) -> None:
    """A message that was restored or rewritten under a new id is still the same message."""
    query = "SELECT id, role, timestamp, CAST(ifnull(content, '') AS BLOB) FROM {}.messages WHERE session_id = ?"
    newer, older = (
        {id: (role, time, sha256(text).digest()) for id, role, time, text in copy.execute(query.format(db), (session,))}
        for db in ("main", "source")
    )
    known = set(newer.values())
    lacking = [id for id, mark in older.items() if mark not in known]
    renumbered = min((id for id, mark in older.items() if mark in known and newer.get(id) != mark), default=None)
    cut_off = [id for id in lacking if renumbered is not None and id > renumbered]
    present = Shape.of(copy, "messages").columns
    names = name_list(name for name in Shape.of(copy, "messages", "source").columns if name in present and name != "id")
    insert = f"INSERT OR IGNORE INTO main.messages (id, {names}) SELECT id + ?2, {names} FROM source.messages"
    before = copy.total_changes()
    copy.execute(f"{insert} WHERE id {CHOSEN}", (listed(set(lacking).difference(cut_off)), 0))
    # If the conversation has gone on another way since, that is its newest version.
    if cut_off and known.issubset(older.values()):
        copy.execute(f"{insert} WHERE id {CHOSEN}", (listed(cut_off), max(newer) + 1 - min(cut_off)))
    if copy.total_changes() > before:
        raise_counts(copy, session, *tally(copy, "1"))


def export(gathered: Connection) -> Iterator[dict[str, Any]]:
    """The session, then its messages in order, with their JSON columns decoded."""
    for session in records(gathered, "sessions"):
        yield {"type": "session", **session}
    for message in records(gathered, "messages", "ORDER BY id"):
        decoded = {"content": transcripts.decode(message["content"])}
        if calls := transcripts.tool_calls(message.get("tool_calls")):
            decoded["tool_calls"] = calls
        yield {"type": "message", **message, **decoded}

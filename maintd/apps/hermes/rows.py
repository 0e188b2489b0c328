"""Which rows make up a session, and putting them back from a copy."""

from collections.abc import Iterator
from contextlib import closing

from maintd.apps.hermes.rules import ROUTED
from maintd.sqlite.connection import Connection, among, column, listed, quote, rows
from maintd.sqlite.edits import Editor
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pacer import ROW_OVERHEAD_BYTES, in_steps
from maintd.sqlite.relations import Selection, references
from maintd.sqlite.schema import Schema, Shape, name_list

CHOSEN = among("?1")
UNDECLARED = {"compression_locks": "session_id", "session_turn_leases": "conversation_id", "gateway_routing": ROUTED}
"""Tables that name a session without a foreign key and are of no use once it is gone."""
PROMPT_POINTERS = ("system_prompt_hash", "tool_names")


class SessionRows:
    """Each selection takes one parameter: a `listed` of session ids or, for `messages_by_id`, of message ids."""

    def __init__(self, connection: Connection, schema: Schema) -> None:
        def select(table: str, where: str) -> Selection:
            return Selection(table, Shape.of(connection, table), where)

        self.sessions = select("sessions", f"id {CHOSEN}")
        self.messages = select("messages", f"session_id {CHOSEN}")
        self.messages_by_id = select("messages", f"id {CHOSEN}")
        self.undeclared = [select(table, f"{key} {CHOSEN}") for table, key in UNDECLARED.items() if table in schema]

        family = [self.sessions, self.messages]
        cascades = [key for key in references(connection, schema) if key.on_delete == "CASCADE"]
        for parent in family:  # grows as it goes
            for key in cascades:
                if key.parent == parent.table and key.child not in {member.table for member in family}:
                    parents = f"SELECT {name_list(key.parent_columns)} FROM {parent.source('@db')}"
                    family.append(select(key.child, f"({name_list(key.child_columns)}) IN ({parents})"))
        self.cascading = family[2:]

        pointers = [name for name in PROMPT_POINTERS if name in self.sessions.shape.columns]
        self.prompts = self.unused_prompts = None
        if "system_prompts" in schema and pointers:
            used = " UNION ".join(f"SELECT {name} FROM {self.sessions.source('@db')}" for name in pointers)
            self.prompts = select("system_prompts", f"hash IN ({used})")
            unused = (f"NOT EXISTS (SELECT 1 FROM @db.sessions WHERE {name} = chosen.hash)" for name in pointers)
            self.unused_prompts = select("system_prompts", f"hash {CHOSEN} AND {' AND '.join(unused)}")

    @property
    def side_rows(self) -> list[Selection]:
        """All that goes with a session, but its messages."""
        return [self.sessions, *self.cascading, *self.undeclared]

    @property
    def everything(self) -> list[Selection]:
        """Parents before children."""
        return [*filter(None, [self.prompts]), self.sessions, self.messages, *self.cascading, *self.undeclared]


def weight(columns: list[str]) -> str:
    """SQL for a row's size, which SQLite can tell without reading the row's overflow pages."""
    return " + ".join([str(ROW_OVERHEAD_BYTES), *(f"ifnull(octet_length({quote(name)}), 0)" for name in columns)])


def take(connection: Connection, query: str, args: tuple[object, ...], limit_bytes: int) -> list[int]:
    """The first ids from a query of (id, size) that reach the limit: always at least one, if there is one."""
    with closing(connection.execute(query, args)) as sizes:
        return next(in_steps(sizes, limit_bytes), [])


def copy_messages(
    writer: Connection,
    database: str,
    session: str,
    indexes: list[SearchIndex],
    cuts_at_nul: bool | None,
    step_bytes: int,
) -> Iterator[int]:
    """Insert the messages that `database` has and the store lacks, under their own ids. Yields each step's count."""
    live = Shape.of(writer, "messages")
    columns = [name for name in Shape.of(writer, "messages", database).columns if name in live.columns]
    query = f"SELECT id, {weight(columns)} FROM {database}.messages WHERE session_id = ? ORDER BY id"
    sizes: list[tuple[int, int]] = rows(writer, query, session)
    copy = Selection("messages", live, f"id {CHOSEN}").copy(database, columns)
    editor = Editor(indexes, cuts_at_nul)
    absent = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT id FROM main.messages)"
    for batch in in_steps(sizes, step_bytes):
        # Between a prune and the rebuild, an inline index still lists what was deleted, and would refuse it again.
        for index in indexes:
            if index.inline and index.derived and not index.off_limits:
                editor.unindex(writer, index, column(writer, absent, listed(batch)))
        yield editor.insert(writer, "messages", copy, listed(batch))


def tally(connection: Connection, where: str, *args: object) -> tuple[int, int]:
    """What these messages add to a session's `message_count` and `tool_call_count`."""
    shown = "active" if "active" in Shape.of(connection, "messages").columns else "1"
    calls = "iif(json_valid(tool_calls), json_array_length(tool_calls), 0)"
    query = f"SELECT count(*), total({calls}) FROM main.messages WHERE {shown} AND {where}"
    messages, tool_calls = rows(connection, query, *args)[0]
    return messages, int(tool_calls)


def raise_counts(connection: Connection, session: str, messages: int, tool_calls: int) -> None:
    """Hermes takes a session whose count is 0 for empty, and deletes it."""
    for name, count in (("message_count", messages), ("tool_call_count", tool_calls)):
        if name in Shape.of(connection, "sessions").columns:
            update = f"UPDATE main.sessions SET {name} = ?1 WHERE id = ?2 AND ifnull({name}, 0) < ?1"
            connection.execute(update, (count, session))

"""What salvage can know about Hermes: the inline search index holds the text twice, and messages need sessions."""

from collections.abc import Iterator

from maintd.apps.recovery import Find, Recovery, Row
from maintd.sqlite.connection import Connection, quote, rows

COPIES = ("messages_fts_content", "messages_fts_trigram_content")
COPIED_COLUMNS = ("content", "tool_name", "tool_calls")
SHORT_TEXT = 200
REBUILT_MARK = "[Rebuilt by maintd from the search index] "
PLACEHOLDER_SOURCE = "recovered"


class HermesRecovery(Recovery):
    def session_of(self, table: str, row: Row) -> str | None:
        session = row.get("id" if table == "sessions" else "session_id")
        return session if isinstance(session, str) else None

    def confirms(self, table: str, rowid: int, row: Row, find: Find) -> bool | None:
        copy = _copy(rowid, find) if table == "messages" else None
        if copy is None:
            return None
        text = " ".join(str(row.get(column) or "") for column in COPIED_COLUMNS)
        if text != copy:
            # Newer releases copy only the start of long tool output.
            return None if row.get("role") == "tool" and text.startswith(copy[: len(copy) // 2]) else False
        others = (value for column, value in row.items() if column not in COPIED_COLUMNS)
        return None if any(isinstance(value, str | bytes) and len(value) > SHORT_TEXT for value in others) else True

    def rebuild(self, table: str, rowid: int, remains: Row, find: Find) -> Row | None:
        if table != "messages" or not {"session_id", "timestamp"} <= remains.keys():
            return None
        if (copy := _copy(rowid, find)) is None:
            return None
        # The copy has no role. A tool result without its call would make the provider refuse the conversation.
        role = "user" if remains.get("role") == "user" else "assistant"
        kept = {column: remains[column] for column in ("session_id", "timestamp", "active") if column in remains}
        return kept | {"role": role, "content": REBUILT_MARK + copy.removesuffix("  ").replace("\0", "")}

    def placeholders(self, table: str, connection: Connection) -> Iterator[Row]:
        if table != "sessions":
            return
        references = rows(
            connection,
            """SELECT tables.name, keys."from" FROM main.sqlite_master AS tables,
            pragma_foreign_key_list(tables.name, 'main') AS keys
            WHERE tables.type = 'table' AND keys."table" = 'sessions'""",
        )
        named = " UNION ".join(f"SELECT {quote(column)} AS id FROM main.{quote(name)}" for name, column in references)
        if not any(name == "messages" for name, _ in references):
            return
        for session, started, count in rows(
            connection,
            f"""SELECT CAST(named.id AS BLOB), min(timestamp), count(messages.id)
            FROM ({named} EXCEPT SELECT id FROM main.sessions) AS named
            LEFT JOIN main.messages ON session_id = named.id WHERE typeof(named.id) = 'text' GROUP BY named.id""",
        ):
            yield {
                "id": session.decode(errors="surrogateescape"),
                "source": PLACEHOLDER_SOURCE,
                "started_at": started or 0.0,
                "message_count": count,
            }


def _copy(rowid: int, find: Find) -> str | None:
    for table in COPIES:
        found = find(table, rowid)
        if found and len(found) == 2 and isinstance(text := found.get("c0"), str):
            return text
    return None

"""Deleting a session that is too large for one transaction, and telling our own changes from Hermes's."""

from collections import defaultdict
from typing import Any

from maintd.apps.hermes.rows import CHOSEN, SessionRows, take, weight
from maintd.sqlite.connection import Connection, listed, quote, rows


class Pieces:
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

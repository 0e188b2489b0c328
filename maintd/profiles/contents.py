"""Rows as people want to see them: what an archive holds, where a text occurs, and what takes up the room."""

import base64
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from maintd.sqlite.connection import Connection, quote, value
from maintd.sqlite.schema import Schema, Shape

CONTEXT_CHARACTERS = 40


class Entry(Struct, kw_only=True):
    """Something that can be exported: a session or, without knowledge of the application, a table."""

    kind: str
    id: str
    rows: int
    title: str = ""
    source: str = ""
    last_active_s: float | None = None
    size_bytes: int | None = None


class Hit(Struct):
    id: str
    row: str
    excerpt: str


class Contents:
    def entries(self, archive: Connection) -> list[Entry]:
        tables = [table.name for table in Schema.read(archive).tables]
        counts = {table: value(archive, f"SELECT count(*) FROM {quote(table)}") for table in tables}
        return [Entry(kind="table", id=table, rows=count) for table, count in counts.items() if count]

    def search(self, archive: Connection, text: str) -> Iterator[Hit]:
        for entry in self.entries(archive):
            if entry.kind == "table":
                shape = Shape.of(archive, entry.id)
                for row in records(archive, entry.id):
                    if found := excerpt(text, *row.values()):
                        yield Hit(entry.id, ", ".join(_typed(row[n]) for n in shape.primary_key or shape.key), found)

    def sessions(self, connection: Connection) -> list[Entry]:
        """Every session with its size, which takes a pass over the messages."""
        return []


def _typed(part: Any) -> str:
    """Part of a key, as `restore --session` takes it."""
    return base64.b64decode(part["base64"]).hex() if isinstance(part, dict) else str(part)


def records(connection: Connection, table: str, rest: str = "", *args: Any) -> Iterator[dict[str, Any]]:
    """Rows as JSON values. Text is read as bytes, because an application can store some that is not valid."""
    names, encoding = Shape.of(connection, table).everything, value(connection, "PRAGMA encoding")
    pairs = ", ".join(f"typeof({n}), iif(typeof({n}) = 'text', CAST({n} AS BLOB), {n})" for n in map(quote, names))

    def plain(type: str, stored: Any) -> Any:
        if type == "blob":
            return {"base64": base64.b64encode(stored).decode()}
        return stored.decode(encoding, "replace") if type == "text" else stored

    for row in connection.execute(f"SELECT {pairs} FROM {quote(table)} {rest}", args):
        yield dict(zip(names, map(plain, row[::2], row[1::2]), strict=True))


def excerpt(wanted: str, *values: object) -> str | None:
    """The surroundings of the first match, whatever its case."""
    for text in values:
        if isinstance(text, str) and (at := text.lower().find(wanted.lower())) >= 0:
            return " ".join(text[max(at - CONTEXT_CHARACTERS, 0) : at + len(wanted) + CONTEXT_CHARACTERS].split())
    return None

"""Rows as people want to see them: what an archive holds, where a text occurs, and what takes up the room."""

import base64
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from msgspec import Struct

from maintd.sqlite import fts
from maintd.sqlite.connection import Connection, quote, value
from maintd.sqlite.schema import Schema, Shape

CONTEXT_CHARACTERS = 40
Scan = Callable[[str], str]
"""What to write after FROM to read the whole of a table."""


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
    kind: str = "table"
    """As in an `Entry`."""
    title: str = ""
    time_s: float | None = None


class Contents:
    def entries(self, archive: Connection) -> list[Entry]:
        tables = [table.name for table in Schema.read(archive).tables]
        counts = {table: value(archive, f"SELECT count(*) FROM {quote(table)}") for table in tables}
        return [Entry(kind="table", id=table, rows=count) for table, count in counts.items() if count]

    def search(self, archive: Connection, text: str, scan: Scan = quote) -> Iterator[Hit]:
        """In an archive, the database or any other copy of it."""
        for table in self._searched_by_row(archive):
            shape = Shape.of(archive, table)
            for row in records(archive, table, scan=scan):
                if found := excerpt(text, *(_readable(row[name]) for name in shape.columns)):
                    yield Hit(table, ", ".join(_typed(row[n]) for n in shape.primary_key or shape.key), found)

    def _searched_by_row(self, copy: Connection) -> list[str]:
        """Of a search index, only text that no trigger has copied from another table."""
        schema = Schema.read(copy)
        indexes = fts.describe(schema)
        shadows = {shadow for index in indexes for shadow in index.shadows}
        own_text = {f"{index.name}_content" for index in indexes if not index.triggers}
        return [table.name for table in schema.tables if table.name not in shadows - own_text]

    def sessions(self, connection: Connection) -> list[Entry]:
        """Every session with its size, which takes a pass over the messages."""
        return []


def _readable(stored: Any) -> Any:
    """Applications keep text in blobs too."""
    return base64.b64decode(stored["base64"]).decode(errors="replace") if isinstance(stored, dict) else stored


def _typed(part: Any) -> str:
    """Part of a key, as `restore --session` takes it."""
    return base64.b64decode(part["base64"]).hex() if isinstance(part, dict) else str(part)


def records(
    connection: Connection, table: str, rest: str = "", *args: Any, scan: Scan = quote
) -> Iterator[dict[str, Any]]:
    """Rows as JSON values. Text is read as bytes, because an application can store some that is not valid."""
    names, encoding = Shape.of(connection, table).everything, value(connection, "PRAGMA encoding")
    pairs = ", ".join(f"typeof({n}), iif(typeof({n}) = 'text', CAST({n} AS BLOB), {n})" for n in map(quote, names))

    def plain(type: str, stored: Any) -> Any:
        if type == "blob":
            return {"base64": base64.b64encode(stored).decode()}
        return stored.decode(encoding, "replace") if type == "text" else stored

    for row in connection.execute(f"SELECT {pairs} FROM {scan(table)} {rest}", args):
        yield dict(zip(names, map(plain, row[::2], row[1::2]), strict=True))


def excerpt(wanted: str, *values: object) -> str | None:
    """The surroundings of the first match. Case, white space and the encoding of an accent do not count.

    A number matches only as a whole.
    """
    for text in values:
        if isinstance(text, int) and str(text) == wanted.strip():
            return str(text)
        if isinstance(text, str) and (match := _pattern(wanted).search(folded := _folded(text))):
            shown = text if len(text) == len(folded) else folded
            start, end = max(match.start() - CONTEXT_CHARACTERS, 0), match.end() + CONTEXT_CHARACTERS
            return " ".join(shown[start:end].split())
    return None


@lru_cache(maxsize=1)
def _pattern(wanted: str) -> re.Pattern[str]:
    return re.compile(r"\s+".join(map(re.escape, _folded(wanted).split())))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())

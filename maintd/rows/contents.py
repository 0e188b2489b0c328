"""Rows as people want to see them: what an archive holds, where a text occurs, and what takes up the room."""

import base64
import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct

from maintd.rows.matching import Query, Score
from maintd.sqlite import fts
from maintd.sqlite.connection import Connection, literal, quote, value
from maintd.sqlite.schema import Schema, Shape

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


class Hit(Struct, kw_only=True, gc=False):
    """One row that matches a query."""

    kind: str = "table"
    """As in an `Entry`."""
    id: str
    row: str
    excerpt: str
    time_s: float | None = None
    score: Score
    table: str
    key: dict[str, Any]
    column: str
    """The one that the excerpt is from."""
    digest: int
    """Of that column's text, to know it again in this process."""

    @property
    def condition(self) -> str:
        """SQL on one line that picks the row."""
        tests = {name: "IS NULL" if part is None else f"= {_sql(part)}" for name, part in self.key.items()}
        return " AND ".join(f"{quote(name)} {test}" for name, test in tests.items())


class Message(Struct, array_like=True, gc=False):
    role: str
    time_s: float | None
    text: str


class Transcript(Struct, gc=False):
    """A session as its application would show it."""

    id: str
    title: str
    source: str
    last_active_s: float | None
    messages: list[Message]


class Contents:
    titles_table: str | None = None
    """The one whose `id` and `title` name the sessions."""

    def entries(self, archive: Connection) -> list[Entry]:
        tables = [table.name for table in Schema.read(archive).tables]
        counts = {table: value(archive, f"SELECT count(*) FROM {quote(table)}") for table in tables}
        return [Entry(kind="table", id=table, rows=count) for table, count in counts.items() if count]

    def searched_tables(self, connection: Connection, schema: Schema) -> list[str]:
        """Of a search index, only text that no trigger has copied from another table."""
        indexes = fts.describe(schema)
        shadows = {shadow for index in indexes for shadow in index.shadows}
        own_text = {f"{index.name}_content" for index in indexes if not index.triggers}
        return [table.name for table in schema.tables if table.name not in shadows - own_text]

    def searched_columns(self, table: str, shape: Shape) -> list[str]:
        """All that `hits` needs."""
        return shape.columns if shape.primary_key else shape.everything

    def hits(self, table: str, shape: Shape, row: dict[str, Any], query: Query) -> Iterator[Hit]:
        columns = [name for name in shape.columns if name in row]
        if fit := query.fit(row[name] for name in columns):
            key = {name: row[name] for name in shape.primary_key or shape.key}
            column = columns[fit.place]
            yield Hit(
                id=table,
                row=", ".join(map(_typed, key.values())),
                excerpt=fit.excerpt,
                score=fit.score,
                table=table,
                key=key,
                column=column,
                digest=hash(row[column]),
            )

    def transcripts(self, archive: Connection) -> Iterator[Transcript]:
        """Of the sessions that nobody has deleted, without the messages that were taken back."""
        return iter(())

    def sessions(self, connection: Connection) -> list[Entry]:
        """Every session with its size, which takes a pass over the messages."""
        return []


def _typed(part: Any) -> str:
    """Part of a key, as `restore --session` takes it."""
    return part.hex() if isinstance(part, bytes) else str(part)


def _sql(part: Any) -> str:
    """A literal with no character in it that a terminal would act on."""
    if isinstance(part, bytes):
        return f"x'{part.hex()}'"
    if isinstance(part, str):
        runs = ((printable, "".join(run)) for printable, run in groupby(part, str.isprintable))
        pieces = [
            literal(run) if printable else f"char({', '.join(str(ord(c)) for c in run)})" for printable, run in runs
        ]
        return " || ".join(pieces) or "''"
    if isinstance(part, float) and math.isinf(part):
        return "9e999" if part > 0 else "-9e999"
    return repr(part)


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

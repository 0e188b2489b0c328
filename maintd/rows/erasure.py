"""Which rows go when a conversation is erased, in terms that hold for an SQLite file and for a point's records."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from maintd.rows.contents import Scan
from maintd.sqlite.connection import Connection, column, quote, rows, value
from maintd.sqlite.relations import Selection
from maintd.sqlite.schema import Shape

Key = str | int


@dataclass(frozen=True)
class Field:
    table: str
    column: str
    member: str | None = None
    """The column holds a JSON object, and this member of it is meant."""

    @property
    def sql(self) -> str:
        name = quote(self.column)
        return f"iif(json_valid({name}), json_extract({name}, '$.{self.member}'), NULL)" if self.member else name


@dataclass(frozen=True)
class Link:
    """A row goes if its `field` has a value that, in `source`, only rows that go have."""

    field: Field
    source: Field


@dataclass(frozen=True)
class Ties:
    """Of one schema."""

    named: dict[Field, set[Key]]
    links: list[Link]
    """Each after those that lead to its source."""
    unlinked: list[Field]
    """A row that stays, and names an erased session here, gets NULL instead."""
    tables: list[str]
    """All that lose rows, in an order in which they can."""
    lasting: tuple[Field, ...] = ()
    """Those of `named` whose keys are never used again, so that what one copy says holds for every other."""
    text: Field | None = None
    """Where most of what was said is."""


class Erasure:
    """Of one file, or of one chain of points. Keys are used again, so what one copy says does not hold for another."""

    def __init__(self, sessions: list[str], ties: Callable[[Connection, list[str], Scan], Ties]) -> None:
        self.sessions = sessions
        self.ties = Ties({}, [], [], [])
        """Those of the connection that was read last."""
        self.unlinked: set[Field] = set()
        self._ties_of = ties
        self._going: dict[Field, set[Key]] = defaultdict(set)
        self._shared: dict[Field, set[Key]] = defaultdict(set)

    def condemn(self, keys: Mapping[Field, set[Key]]) -> None:
        for field, going in keys.items():
            self._going[field] |= going

    def tables_of(self, connection: Connection) -> list[str]:
        """Those in which it is known whose each row is."""
        return self._ties_of(connection, [], quote).tables

    def read(self, connection: Connection, scan: Scan = quote) -> None:
        """It adds to what it has read before."""
        self.ties = self._ties_of(connection, self.sessions, scan)
        self.unlinked.update(self.ties.unlinked)
        self.condemn(self.ties.named)
        for link in self.ties.links:
            table, source = link.source.table, link.source.sql
            query = f"SELECT iif(typeof({source}) IN ('text', 'integer'), {source}, NULL), {self.where(table)}"
            for key, goes in rows(connection, f"{query} FROM {scan(table)}", self.parameter):
                if key is not None:
                    (self._going if goes else self._shared)[link.field].add(key)

    @property
    def keys(self) -> dict[Field, set[Key]]:
        """A row goes if any of its fields has one of these."""
        return {field: keys - self._shared[field] for field, keys in self._going.items()}

    @property
    def parameter(self) -> str:
        """The one value to bind to a statement that has `where` in it."""
        return json.dumps([list(keys) for keys in self.keys.values()])

    def where(self, table: str) -> str:
        """SQL that is true of the rows that go, and false or NULL of the others."""
        present = {*self.ties.named, *(link.field for link in self.ties.links)}
        terms = [
            f"{field.sql} IN (SELECT value FROM json_each(?1, '$[{at}]'))"
            for at, field in enumerate(self._going)
            if field.table == table and field in present
        ]
        return f"({' OR '.join(terms) or '?1 IS NULL'})"

    def selection(self, connection: Connection, table: str) -> Selection:
        return Selection(table, Shape.of(connection, table), self.where(table))

    def count(self, connection: Connection, scan: Scan = quote) -> int:
        """The rows that go, of the connection that was read last."""
        queries = (f"SELECT total({self.where(table)}) FROM {scan(table)}" for table in self.ties.tables)
        return int(sum(value(connection, query, self.parameter) for query in queries))

    def beginnings(self, connection: Connection, scan: Scan, size_bytes: int) -> list[bytes]:
        """Of the texts that go, in the connection that was read last."""
        if (text := self.ties.text) is None:
            return []
        beginning = f"iif({self.where(text.table)}, substr(CAST({text.sql} AS BLOB), 1, {size_bytes}), NULL)"
        found = column(connection, f"SELECT {beginning} FROM {scan(text.table)}", self.parameter)
        return list(dict.fromkeys(filter(None, found)))

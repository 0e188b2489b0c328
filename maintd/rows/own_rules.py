"""Writing rows whose indexes or generated columns rest on the application's own collations, functions or digits.

We do not have those. But a copy that has the rows shows what they gave: each row's values, and its place in each index.
Inside our transaction, the table's definitions name stand-ins that repeat those answers. Nobody else sees that, as
the definitions are put back before the commit. Then each such index is read through, to prove that it has gained
exactly the copy's entries, each in its place.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from maintd.sqlite import sqltext, standins
from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.schema import OURS, Shape, tolerating

Entry = tuple[tuple[type, Any], ...]
"""The type and the value of each of an index's terms. They include the row's key."""
_KNOWN = f"{OURS}known"
_COMPUTING = ("Function", "PureFunc", "Concat", "Cast")
"""Steps of SQLite's programs."""
_ROWID, _EXPRESSION = -1, -2
_VIRTUAL = 2


class UnprovedError(Exception):
    """Its text ends a sentence that begins "Left out, as"."""


@dataclass(frozen=True)
class _Index:
    """Or the key of a WITHOUT ROWID table."""

    name: str
    table: str
    terms: list[str]
    collations: list[str]
    descending: list[bool]
    expressions: dict[int, tuple[int, int]]
    """For each term that is one, and as -1 for the WHERE clause: where it stands in the definition."""
    where: str

    @classmethod
    def of(cls, connection: Connection, table: str, name: str, sql: str, *, is_the_table: bool) -> "_Index":
        tokens = sqltext.tokenize(sql)
        items = sqltext.arguments(tokens, sqltext.find(tokens, "(") or 0) if sql else []
        parts = [
            row for row in rows(connection, f"PRAGMA main.index_xinfo({quote(name)})") if row[5] or not is_the_table
        ]
        terms, expressions = [], {}
        for at, number, column, *_ in parts:
            if number == _EXPRESSION:
                start, end = expressions[at] = _without_order(items[at])
                terms.append(sql[start:end])
            else:
                terms.append(quote(Shape.of(connection, table).key[0] if number == _ROWID else column))
        where = "1"
        if (at := sqltext.find(tokens, "WHERE")) is not None:
            start, end = expressions[-1] = tokens[at + 1].start, tokens[-1].end
            where = sql[start:end]
        return cls(name, table, terms, [p[4].upper() for p in parts], [bool(p[3]) for p in parts], expressions, where)

    @property
    def is_collated(self) -> bool:
        return set(self.collations) != {"BINARY"}

    def entries(self, connection: Connection) -> list[Entry]:
        """As the index has them, in its order."""
        source = f"main.{quote(self.table)} INDEXED BY {quote(self.name)} WHERE {self.where}"
        query = f"SELECT {', '.join(self.terms)} FROM {source}"
        standins.execute(connection, f"EXPLAIN {query}")
        if any(step[1] in _COMPUTING for step in connection.execute(f"EXPLAIN {query}", can_cache=False)):
            raise UnprovedError(f"their entries in {self.name} cannot be read")
        return [tuple((type(item), item) for item in entry) for entry in connection.execute(query, can_cache=False)]


def _without_order(item: tuple[sqltext.Token, ...]) -> tuple[int, int]:
    if item[-1].word in ("ASC", "DESC"):
        item = item[:-1]
    if item[-2:-1] and item[-2].word == "COLLATE":
        item = item[:-2]
    return item[0].start, item[-1].end


def definitions(connection: Connection, table: str) -> dict[str, str]:
    """Of the table and its indexes, by name."""
    query = (
        "SELECT name, sql FROM main.sqlite_master WHERE tbl_name = ? COLLATE NOCASE AND type != 'trigger' AND sql != ''"
    )
    return dict(rows(connection, query, table))


def generating(connection: Connection, table: str) -> dict[str, tuple[int, int]]:
    """For each generated column, where its expression stands in the table's definition."""
    tokens = sqltext.tokenize(definitions(connection, table)[table])
    found = {}
    for item in sqltext.arguments(tokens, sqltext.find(tokens, "(") or 0):
        for at, (word, opening) in enumerate(pairwise(item)):
            if word.word == "AS" and word.depth == 1 and opening.text == "(":
                closing = next(token for token in item[at + 2 :] if token.depth == 1)
                found[item[0].name] = opening.end, closing.start
    return found


class OwnRules:
    """What one copy shows of some rows of one table. They return together, in one transaction."""

    def __init__(
        self,
        copy: Connection,
        table: str,
        wanted: dict[int, tuple[Any, ...]],
        stored: dict[int, Any],
        *,
        has_nulls: bool,
    ) -> None:
        """By id in the work file, `wanted` has each row's rowid or key, and `stored` its generated values.

        `has_nulls` says that the table held them in spite of a NOT NULL.
        """
        self._has_nulls = has_nulls
        self.table = table
        self._definitions = definitions(copy, table)
        self._generating = generating(copy, table)
        self._stored = stored
        shape = Shape.of(copy, table)
        virtual = {
            quote(row[1]) for row in rows(copy, f"PRAGMA main.table_xinfo({quote(table)})") if row[6] == _VIRTUAL
        }
        ids = {key: id for id, key in wanted.items()}
        self._indexes: list[_Index] = []
        self._then: dict[str, list[Entry]] = {}
        self._own: dict[str, dict[int, Entry]] = {}
        for _, name, _, origin, _ in rows(copy, f"PRAGMA main.index_list({quote(table)})"):
            sql = self._definitions.get(name, "")
            index = _Index.of(copy, table, name, sql, is_the_table=origin == "pk" and not shape.rowid)
            if index.is_collated or index.expressions or virtual.intersection(index.terms):
                self._indexes.append(index)
                self._then[name] = index.entries(copy)
                places = [index.terms.index(quote(column)) for column in shape.key]
                keyed = ((tuple(entry[at][1] for at in places), entry) for entry in self._then[name])
                self._own[name] = {ids[key]: entry for key, entry in keyed if key in ids}
        self.row = 0
        """The id of the row that is being written."""

    @property
    def entries_read(self) -> int:
        return sum(map(len, self._then.values()))

    @contextmanager
    def in_force(self, writer: Connection) -> Iterator[None]:
        """Inside a savepoint, which the caller rolls back if this raises."""
        if definitions(writer, self.table) != self._definitions:
            raise UnprovedError(f"they do not fit {self.table} as maintd can write it, and its definition has changed")
        expected = {index.name: self._merged(index, index.entries(writer)) for index in self._indexes}
        collations = {name for index in self._indexes for name in index.collations} - {"BINARY"}
        stand_ins = {name: f"{OURS}order_{number}" for number, name in enumerate(sorted(collations))}
        for name, stand_in in stand_ins.items():
            writer.create_collation(stand_in, partial(_compare, self._places(name, expected)))
        standins.lend_collations(writer, besides=stand_ins.values())
        writer.create_scalar_function(_KNOWN, self._known, 2, deterministic=True)
        _define(writer, {name: self._with_stand_ins(name, stand_ins) for name in self._definitions})
        try:
            yield
        finally:
            if writer.in_transaction:
                _define(writer, self._definitions)
        for index in self._indexes:
            found, planned = index.entries(writer), expected[index.name]
            if len(found) != len(planned) or (found != planned if index.is_collated else set(found) != set(planned)):
                raise UnprovedError(f"{index.name} would not have the entries that it had")

    def _merged(self, index: _Index, now: list[Entry]) -> list[Entry]:
        """An entry's place is known if no new one has come between its old neighbours."""
        own = set(self._own[index.name].values()).difference(now)
        if not index.is_collated:
            return [*now, *own]
        places = {entry: at for at, entry in enumerate(now)}
        between: dict[int, list[Entry]] = {}
        previous, waiting = -1, []
        for entry in [*self._then[index.name], None]:
            place = len(now) if entry is None else places.get(entry)
            if entry is not None and entry in own:
                waiting.append(entry)
            elif place is not None:
                if place <= previous or (waiting and place != previous + 1):
                    raise UnprovedError(f"only the application knows their order among the later rows in {index.name}")
                between[place], previous, waiting = waiting, place, []
        merged = [item for at, entry in enumerate(now) for item in (*between.get(at, ()), entry)]
        return merged + between[len(now)]

    def _places(self, collation: str, expected: dict[str, list[Entry]]) -> dict[str, dict[Any, list[int]]]:
        """For each text, and each run of entries among which it is compared, the places that it has there."""
        found: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index in self._indexes:
            for at in (at for at, name in enumerate(index.collations) if name == collation):
                for place, entry in enumerate(expected[index.name]):
                    if entry[at][0] is str:
                        found[entry[at][1]][index.name, entry[:at]].append(-place if index.descending[at] else place)
        return dict(found)

    def _with_stand_ins(self, name: str, collations: dict[str, str]) -> str:
        sql = self._definitions[name]
        if name == self.table:
            edits = {span: f"{_KNOWN}(-1, {at})" for at, span in enumerate(self._generating.values())}
        else:
            chosen = [(number, index) for number, index in enumerate(self._indexes) if index.name == name]
            edits = {span: f"{_KNOWN}({n}, {at})" for n, index in chosen for at, span in index.expressions.items()}
        replaced = list(edits)
        for word, token in pairwise(sqltext.tokenize(sql)):
            is_free = not any(start <= token.start < end for start, end in replaced)
            if word.word == "COLLATE" and token.name.upper() in collations and is_free:
                edits[token.start, token.end] = collations[token.name.upper()]
            elif self._has_nulls and name == self.table and (word.word, token.word, word.depth) == ("NOT", "NULL", 1):
                edits[word.start, word.end] = ""
        for (start, end), text in sorted(edits.items(), reverse=True):
            sql = f"{sql[:start]} {text} {sql[end:]}"
        return sql

    def _known(self, *arguments: Any) -> Any:
        """The current row's value for a term of an index or, for index -1, for a generated column."""
        number, at = arguments
        if number >= 0:
            entry = self._own[self._indexes[number].name].get(self.row)
            return entry is not None if at == -1 else entry and entry[at][1]
        name = list(self._generating)[at]
        for index in self._indexes:
            if quote(name) in index.terms and (entry := self._own[index.name].get(self.row)):
                return entry[index.terms.index(quote(name))][1]
        return self._stored[self.row].get(name)  # a virtual column that no index has is not kept at all


def _compare(places: dict[str, dict[Any, list[int]]], one: str, other: str) -> int:
    """Texts that lie on both sides of each other are equal."""
    if one == other:
        return 0
    ones, others = places.get(one, {}), places.get(other, {})
    answers = {
        (min(ones[run]) > max(others[run])) - (max(ones[run]) < min(others[run])) for run in ones.keys() & others.keys()
    }
    return answers.pop() if len(answers) == 1 else 0


def _define(writer: Connection, sql_by_name: dict[str, str]) -> None:
    """For our connection alone, which reads the schema again. The cookie that tells the others stays as it is."""
    with tolerating(writer):
        for name, sql in sql_by_name.items():
            writer.execute("UPDATE main.sqlite_master SET sql = ? WHERE name = ? AND type != 'trigger'", (sql, name))

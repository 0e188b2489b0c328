"""Indexes and keys whose entries rest on more than stored bytes: on a collation, a function, or a number's digits.

The application may have its own of those, even under a built-in name, and no schema shows that.
"""

import functools
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, column, open_memory, quote, rows, value
from maintd.sqlite.schema import is_virtual, master_rows
from maintd.sqlite.standins import BUILT_IN_COLLATIONS

_BEFORE_BRACKETS = ("AND", "AS", "BETWEEN", "CASE", "CAST", "ELSE", "IN", "IS", "NOT", "OR", "THEN", "WHEN", "WHERE")
_OPERATORS = ("LIKE", "GLOB", "REGEXP", "MATCH")
_EXPRESSION, _VIRTUAL = -2, 2
_NOT_ASCII = "'*[^' || char(1) || '-' || char(127) || ']*'"


@dataclass(frozen=True)
class Ordering:
    name: str
    """Of the index, or of the WITHOUT ROWID table whose key it is."""
    table: str
    columns: tuple[str, ...]
    """Those whose values decide its entries."""
    partial: bool
    lacks: str | None
    """A collation or function that it names, and that our SQLite does not have."""

    def differences(self, *, in_text: bool = True) -> list[str]:
        """SQL tests for its values on which implementations disagree: real numbers, and text beyond ASCII."""
        tests = [f"typeof({name}) = 'real'" for name in map(quote, self.columns)]
        if in_text:
            tests += [f"typeof({name}) = 'text' AND {name} GLOB {_NOT_ASCII}" for name in map(quote, self.columns)]
        return tests

    def meets_differences(self, connection: Connection, *, in_text: bool = True) -> bool:
        tests = self.differences(in_text=in_text)
        query = f"SELECT 1 FROM main.{quote(self.table)} NOT INDEXED WHERE {' OR '.join(tests) or 0} LIMIT 1"
        return bool(value(connection, query))


def find(connection: Connection) -> dict[str, Ordering]:
    """By name. It reads only the schema."""
    definitions = [row.definition for row in master_rows(connection)]
    index_sql = {d.name: d.sql for d in definitions if d.type == "index"}
    found = []
    for table in (d for d in definitions if d.type == "table" and not is_virtual(d)):
        for _, name, _, origin, partial in rows(connection, f"PRAGMA main.index_list({quote(table.name)})"):
            is_the_table = origin == "pk" and name not in index_sql
            ordering = _examine(connection, table.name, table.sql, name, index_sql.get(name, ""))
            if ordering:
                found.append(
                    Ordering(table.name if is_the_table else name, table.name, ordering[0], partial, ordering[1])
                )
    return {ordering.name: ordering for ordering in found}


def _examine(
    connection: Connection, table: str, table_sql: str, index: str, index_sql: str
) -> tuple[tuple[str, ...], str | None] | None:
    """Its columns and what it lacks. None for an index that only compares bytes."""
    keys = rows(connection, f"PRAGMA main.index_xinfo({quote(index)})")
    info = rows(connection, f"PRAGMA main.table_xinfo({quote(table)})")
    tokens = sqltext.tokenize(index_sql)
    tokens = tokens[sqltext.find(tokens, "(") or 0 :]
    named = {token.name.lower() for token in tokens} | {key[2].lower() for key in keys if key[2]}
    is_computed = any(row[6] == _VIRTUAL and row[1].lower() in named for row in info)
    if is_computed:
        tokens += _generating(table_sql)
        named |= {token.name.lower() for token in tokens}

    collations = {key[4].upper() for key in keys} | {b.name.upper() for a, b in pairwise(tokens) if a.word == "COLLATE"}
    functions = {a.name.upper() for a, b in pairwise(tokens) if _is_call(a, b)}
    functions |= {token.word for token in tokens if token.word in _OPERATORS}
    converts = any(key[1] == _EXPRESSION for key in keys) or any(token.word in ("|", "CAST") for token in tokens)
    if not (is_computed or converts or functions or collations - {"BINARY"}):
        return None
    lacking = sorted(collations.difference(BUILT_IN_COLLATIONS) | (functions - _our_functions()))
    columns = tuple(row[1] for row in info if row[6] != _VIRTUAL and row[1].lower() in named)
    return columns, lacking[0].lower() if lacking else None


def _is_call(token: sqltext.Token, after: sqltext.Token) -> bool:
    is_name = token.name.isidentifier() or token.text != token.name
    return after.text == "(" and is_name and token.word not in _BEFORE_BRACKETS


def _generating(table_sql: str) -> tuple[sqltext.Token, ...]:
    """The expressions of all generated columns, since one may rest on another."""
    tokens = sqltext.tokenize(table_sql)
    openings = [at + 1 for at, (a, b) in enumerate(pairwise(tokens)) if a.word == "AS" and b.text == "("]
    return tuple(
        token for at in openings for item in sqltext.arguments(tokens, at) for token in (tokens[at - 1], *item)
    )


@functools.cache
def _our_functions() -> set[str]:
    with closing(open_memory()) as memory:
        return set(column(memory, "SELECT upper(name) FROM pragma_function_list")) - {"MATCH"}

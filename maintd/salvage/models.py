"""One table and its indexes, made empty in memory to learn what SQLite makes of their definitions."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

from maintd.model import Definition
from maintd.sqlite import orderings, sqltext
from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.orderings import Ordering
from maintd.sqlite.schema import master_rows
from maintd.sqlite.sqltext import Token

_CONSTRAINTS = {"CONSTRAINT", "PRIMARY", "NOT", "NULL", "UNIQUE", "CHECK", "DEFAULT", "COLLATE", "REFERENCES"}
_CONSTRAINTS |= {"GENERATED", "AS"}


@dataclass(frozen=True)
class Model:
    definition: Definition
    indexes: tuple[Definition, ...]
    """Those that its constraints imply come first, and have no text."""
    orderings: dict[str, Ordering]

    @classmethod
    def of(cls, memory: Connection, definition: Definition, indexes: list[Definition]) -> "Model":
        implied = [d for d in (row.definition for row in master_rows(memory)) if d.type == "index" and not d.sql]
        return cls(definition, (*implied, *indexes), orderings.find(memory))

    def obedient(self, *, keep_not_null: bool, untyped: Collection[str] = ()) -> str:
        """A definition with the same records and indexes, under which SQLite stores a row just as it is given.

        The `untyped` columns lose their affinity too.
        """
        sql, tokens = self.definition.sql, sqltext.tokenize(self.definition.sql)
        cuts = [] if sqltext.find(tokens, "STRICT") else list(_types(tokens, untyped))
        for at, token in enumerate(tokens[:-1]):
            if token.depth != 1:
                continue
            if token.word == "NOT" and tokens[at + 1].word == "NULL" and not keep_not_null:
                cuts.append((token, tokens[at + 1]))
            elif token.word == "AS" and tokens[at + 1].text == "(":
                closing = next(n for n in range(at + 2, len(tokens)) if tokens[n].text == ")" and tokens[n].depth == 1)
                if tokens[closing + 1].word == "STORED":
                    cuts.append((tokens[at - 2] if tokens[at - 1].word == "ALWAYS" else token, tokens[closing + 1]))
        for first, last in sorted(cuts, key=lambda cut: -cut[0].start):
            sql = f"{sql[: first.start]} NULL {sql[last.end :]}"  # the constraint that means nothing
        return sql


def _types(tokens: tuple[Token, ...], columns: Collection[str]) -> Iterator[tuple[Token, Token]]:
    """The first and last token of the type of each."""
    for name, *rest in sqltext.arguments(tokens, sqltext.find(tokens, "(") or 0):
        words = list(takewhile(lambda token: token.word not in _CONSTRAINTS, rest))
        if words and name.name in columns:
            yield words[0], words[-1]


def index_columns(connection: Connection, index: str) -> list[str | None]:
    """For each field of an entry, the table's column that it copies. None for a rowid or an expression."""
    return [row[2] for row in rows(connection, f"PRAGMA main.index_xinfo({quote(index)})")]

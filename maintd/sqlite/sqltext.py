"""Just enough reading of stored SQL to find names, clauses and argument lists."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

_TOKEN = re.compile(
    r"""(?P<blank> \s+ | --[^\n]* | /\*.*?(?:\*/|$) )
      | '(?:[^']|'')*' | "(?:[^"]|"")*" | `(?:[^`]|``)*` | \[[^\]]*\] | [\w$]+ | .""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    start: int
    end: int
    depth: int
    """Parentheses around it. A parenthesis lies outside its own pair."""

    @property
    def word(self) -> str:
        """For comparing with keywords; a quoted name never equals one."""
        return self.text.upper()

    @property
    def name(self) -> str:
        mark = self.text[0]
        if len(self.text) > 1 and mark in "'\"`":
            return self.text[1:-1].replace(mark * 2, mark)
        return self.text[1:-1] if mark == "[" else self.text


@lru_cache(maxsize=256)
def tokenize(sql: str) -> tuple[Token, ...]:
    tokens, depth = [], 0
    for match in _TOKEN.finditer(sql):
        if not match["blank"]:
            depth -= match[0] == ")"
            tokens.append(Token(match[0], match.start(), match.end(), depth))
            depth += match[0] == "("
    return tuple(tokens)


def find(tokens: tuple[Token, ...], word: str, start: int = 0) -> int | None:
    """The position of a keyword or mark outside all parentheses."""
    return next((at for at in range(start, len(tokens)) if tokens[at].word == word and not tokens[at].depth), None)


def arguments(tokens: tuple[Token, ...], opening: int) -> list[tuple[Token, ...]]:
    """The comma-separated items inside the parenthesis at `opening`."""
    depth = tokens[opening].depth
    items: list[list[Token]] = [[]]
    for token in tokens[opening + 1 :]:
        if token.depth == depth:
            break
        if token.text == "," and token.depth == depth + 1:
            items.append([])
        else:
            items[-1].append(token)
    return [tuple(item) for item in items if item]


def split(tokens: Iterable[Token], mark: str) -> list[tuple[Token, ...]]:
    """The runs between one keyword or mark and the next."""
    return [tuple(part) for is_mark, part in groupby(tokens, key=lambda token: token.word == mark) if not is_mark]


def text_of(sql: str, tokens: tuple[Token, ...]) -> str:
    return sql[tokens[0].start : tokens[-1].end]


def is_one_expression(text: str) -> bool:
    """One expression inside a SELECT can only read. So it must not close our bracket or start a statement."""
    tokens = tokenize(text)
    is_balanced = sum((token.text == "(") - (token.text == ")") for token in tokens) == 0
    return bool(tokens) and is_balanced and all(token.depth >= 0 and token.text != ";" for token in tokens)


def mentions(sql: str, name: str) -> bool:
    return name.lower() in sql.lower() and any(token.name.lower() == name.lower() for token in tokenize(sql))


@lru_cache(maxsize=256)
def writes(sql: str) -> tuple[tuple[str, str, frozenset[str]], ...]:
    """Each write in a trigger's body: INSERT, UPDATE or DELETE, the table, and the columns that it sets.

    Names are in lower case. An upsert counts as both an INSERT and an UPDATE.
    """
    tokens = tokenize(sql)
    found: list[tuple[str, str, frozenset[str]]] = []
    table = ""
    for at in range(find(tokens, "BEGIN") or 0, len(tokens) - 3):
        word, after = tokens[at].word, tokens[at + 1].word
        if word == "INTO":
            table = tokens[at + 1].name.lower()
            found.append(("INSERT", table, frozenset()))
        elif (word, after) == ("DELETE", "FROM"):
            found.append(("DELETE", tokens[at + 2].name.lower(), frozenset()))
        elif word == "UPDATE":
            table = table if after == "SET" else tokens[at + 3 if after == "OR" else at + 1].name.lower()
            found.append(("UPDATE", table, _assigned(tokens, at)))
    return tuple(found)


def _assigned(tokens: tuple[Token, ...], start: int) -> frozenset[str]:
    """The names to the left of each `=` in the SET clause that follows."""
    names, on_the_left = set(), True
    for token in tokens[(find(tokens, "SET", start) or len(tokens)) + 1 :]:
        if not token.depth and token.word in ("WHERE", ";"):
            break
        if not token.depth and token.text in (",", "="):
            on_the_left = token.text == ","
        elif on_the_left and token.text not in "(,)":
            names.add(token.name.lower())
    return frozenset(names)


def written_tables(sql: str) -> frozenset[str]:
    """The lower-cased names of the tables that a trigger's body writes to."""
    return frozenset(table for _, table, _ in writes(sql))


def trigger_event(sql: str) -> str | None:
    return next((token.word for token in tokenize(sql) if token.word in ("INSERT", "UPDATE", "DELETE")), None)

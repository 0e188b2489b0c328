"""Just enough reading of stored SQL to find names, clauses and argument lists."""

import re
from dataclasses import dataclass
from functools import lru_cache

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


def text_of(sql: str, tokens: tuple[Token, ...]) -> str:
    return sql[tokens[0].start : tokens[-1].end]


def mentions(sql: str, name: str) -> bool:
    return name.lower() in sql.lower() and any(token.name.lower() == name.lower() for token in tokenize(sql))


@lru_cache(maxsize=256)
def written_tables(sql: str) -> frozenset[str]:
    """The lower-cased names of the tables that a trigger's body writes to."""
    tokens = tokenize(sql)
    names = set()
    for at in range(find(tokens, "BEGIN") or 0, len(tokens) - 3):
        word, after = tokens[at].word, tokens[at + 1].word
        if word == "INTO" or (word == "UPDATE" and after not in ("OR", "SET")):
            names.add(tokens[at + 1].name.lower())
        elif (word, after) == ("DELETE", "FROM"):
            names.add(tokens[at + 2].name.lower())
        elif (word, after) == ("UPDATE", "OR"):
            names.add(tokens[at + 3].name.lower())
    return frozenset(names)


def trigger_event(sql: str) -> str | None:
    return next((token.word for token in tokenize(sql) if token.word in ("INSERT", "UPDATE", "DELETE")), None)

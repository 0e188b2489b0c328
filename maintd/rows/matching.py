"""What a person searches for, and how well a text fits it. `find`, `archive search` and `mcp` all match this way."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from maintd.errors import UsageError

LONGEST_QUERY = 1_000
LARGE_BYTES = 1 << 18
"""A value beyond this is read in windows, and never decoded whole."""
_WINDOW_BYTES = 1 << 16
_OVERLAP_BYTES = 8 * LONGEST_QUERY
_CONTEXT_CHARACTERS = 40
_EXCERPT_PARTS = 3
_OCCURRENCES = 16
"""Of one term in one text. More say nothing new about how well it fits."""
_REMEMBERED = 200_000
_NEAR, _FAR = 60, 400
"""Characters of other text among the terms."""

_UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
"""Chinese and Japanese, which put no spaces between words."""
_PHRASE_OR_WORD = re.compile(r'(?<!\w)["“„«]([^"“”»]+)["”“»](?!\w)|[「『“]([^」』”]+)[」』”]|([^\s「『“]+)')
_ONE_SCRIPT = re.compile(f"[{_UNSPACED}]+|[^{_UNSPACED}、。]+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_ASCII = bytes(range(128))
_LETTERS = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r'\\+(?:u([0-9a-fA-F]{4})|([nrt])|(["/]))')


class Score(NamedTuple):
    """The larger is the better. The steps are coarse, so that among like matches other things can decide."""

    together: bool
    """One text has every term."""
    whole_words: int
    closeness: int
    """3 as it was typed, 2 near each other, 1 further apart, 0 scattered."""


class Fit(NamedTuple):
    score: Score
    excerpt: str
    place: int
    """Which of the texts the excerpt is from."""


class _Span(NamedTuple):
    start: int
    end: int
    is_whole_word: bool


def fold(text: str) -> str:
    """Without differences of case, of width, and of the way an accent is encoded."""
    return unicodedata.normalize("NFKC", text).casefold()


def rough(text: str) -> str:
    """For a first look, which asks only whether the letters are there. Nothing in it joins with its neighbour."""
    if "\\u" in text:
        text = f"{text} {_unescaped(text)}"
    return unicodedata.normalize("NFKD", text).casefold()


def _unescaped(text: str) -> str:
    """JSON escapes quotes and often all that is not ASCII, once more at each depth of JSON within JSON."""
    replaced = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[3] or " ", text)
    return replaced.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Term:
    """A word or a phrase."""

    def __init__(self, text: str, *, quoted: bool) -> None:
        self.text = " ".join(text.split())
        self.pattern = re.compile(r"\s+".join(map(re.escape, text.split())))
        self.is_several_words = not quoted and len(text) >= 4 and bool(_IS_UNSPACED.match(text))
        """They may stand apart in the text, so each pair of characters is looked for."""
        self.letters: list[str] = _LETTERS.findall(rough(text))
        """The runs of letters and digits that any text with this term has, once it is `rough`."""
        if self.is_several_words:
            self.letters = list("".join(self.letters))
        self._as_integer = _stored_integer(self.text)
        self.is_number = self._as_integer is not None

    def may_be_in(self, text: str, data: bytes) -> bool:
        for letters in self.letters:
            if letters not in text:
                return self._as_integer is not None and self._as_integer in data
        return True

    def spans(self, folded: str) -> list[_Span]:
        found = [match.span() for match in islice(self.pattern.finditer(folded), _OCCURRENCES)]
        if not found and self.is_several_words:
            return self._in_pieces(folded)
        return [_Span(start, end, _is_edge(folded, start) and _is_edge(folded, end)) for start, end in found]

    def _in_pieces(self, folded: str) -> list[_Span]:
        """Each character must occur beside one of its neighbours."""
        pairs = [folded.find(self.text[at : at + 2]) for at in range(len(self.text) - 1)]
        for at in range(len(self.text)):
            if max(pairs[max(at - 1, 0) : at + 1]) < 0:
                return []
        return [_Span(pairs[0], pairs[0] + 2, False)]


def _stored_integer(text: str) -> bytes | None:
    """Bytes that are in any record which holds this number. SQLite stores 0 and 1 in none."""
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or str(number := int(text)) != text:
        return None
    width = (number + (number < 0)).bit_length() // 8 + 1
    return b"" if number in (0, 1) else number.to_bytes(width, signed=True)


def _is_edge(text: str, at: int) -> bool:
    around = text[max(at - 1, 0) : at + 1]
    return len(around) < 2 or not around.isalnum() or bool(_IS_UNSPACED.search(around))


def _terms(folded: str) -> Iterator[Term]:
    for phrase, bracketed, word in _PHRASE_OR_WORD.findall(folded):
        if (phrase + bracketed).strip():
            yield Term(phrase + bracketed, quoted=True)
        parts = _ONE_SCRIPT.findall(word)
        for part in parts:
            # A question's mark, a stray quote and another search's wildcard are not part of the word.
            bare = part.lstrip('"').rstrip('"*?!.,;:')
            if bare or len(parts) == 1:
                yield Term(bare or part, quoted=False)


class Query:
    """Every term must occur, in any order. Text in double quotes is one term."""

    def __init__(self, typed: str) -> None:
        if len(typed) > LONGEST_QUERY:
            raise UsageError(
                f"The text to search for has over {LONGEST_QUERY:,} characters.", "Give a few of its words."
            )
        terms = list(_terms(fold(typed)))
        self.terms = list({term.text: term for term in terms}.values())
        if not self.terms:
            raise UsageError("There is no text to search for.", "Give a word, a title or an id.")
        self._as_typed = re.compile(r"\W{0,4}".join(term.pattern.pattern for term in terms))
        key = max(
            (letters for term in self.terms if not term.is_number for letters in term.letters), key=len, default=""
        )
        self._key, self._key_letters = key.encode(), set(key)
        """The longest run of letters, which is likely to be the rarest."""
        self._fits: dict[int, Fit | None] = {}

    def may_match(self, data: bytes) -> bool:
        """A quick test of UTF-8 among other bytes, such as a whole record. It passes all that `fit` would."""
        if self._key not in data.lower() and b"\\u" not in data:
            # Most rows end here. Only what is not ASCII can still turn into the key, and that is seldom much.
            if data.isascii():
                return False
            beyond_ascii = data.translate(None, _ASCII).decode(errors="ignore")
            if not beyond_ascii or self._key_letters.isdisjoint(rough(beyond_ascii)):
                return False
        text = rough(data.decode(errors="ignore"))
        return all(term.may_be_in(text, data) for term in self.terms)

    def condensed(self, large: bytes | memoryview, encoding: str) -> str:
        """The few parts of a large value that bear on the query."""
        kept = []
        missing = {term.pattern for term in self.terms} | {self._as_typed}
        for start in range(0, len(large), _WINDOW_BYTES):
            window = large[start : start + _WINDOW_BYTES + _OVERLAP_BYTES]
            letters = rough(str(window, encoding, "ignore"))
            possible = [term for term in self.terms if term.may_be_in(letters, b"")]
            if not possible:
                continue
            text = str(window, encoding, "replace")
            text = f"{_unescaped(text)} {text}" if "\\" in text else text
            folded = fold(text)
            found = {term.pattern for term in possible if term.spans(folded)}
            if self._as_typed.search(folded):
                found.add(self._as_typed)
            if found & missing:
                kept.append(text)
                missing -= found
            if not missing:
                break
        return " … ".join(kept)

    def fit(self, values: Iterable[object], context: int = _CONTEXT_CHARACTERS) -> Fit | None:
        """Of the columns of a row, or the messages of a conversation. A number matches only as a whole."""
        readings = tuple((place, text) for place, value in enumerate(values) for text in self._readings(value))
        digest = hash((readings, context))  # most rows are the same in every copy
        if digest not in self._fits:
            if len(self._fits) >= _REMEMBERED:
                self._fits.clear()
            self._fits[digest] = self._fit(readings, context)
        return self._fits[digest]

    def _fit(self, readings: Iterable[tuple[int, str]], context: int) -> Fit | None:
        seen: set[int] = set()
        best: tuple[tuple[int, int, int], int, str, str, list[_Span]] | None = None
        for place, text in readings:
            folded = fold(text)
            spans = {number: found for number, term in enumerate(self.terms) if (found := term.spans(folded))}
            if not spans:
                continue
            seen.update(spans)
            whole_words = sum(any(span.is_whole_word for span in found) for found in spans.values())
            closeness, shown = self._closest(folded, list(spans.values()))
            rank = (len(spans), whole_words, closeness)
            if best is None or rank > best[0]:
                best = (rank, place, text, folded, shown)
        if best is None or len(seen) < len(self.terms):
            return None
        (count, whole_words, closeness), place, text, folded, shown = best
        score = Score(count == len(self.terms), whole_words, closeness)
        return Fit(score, _excerpt(text, folded, shown, context), place)

    def _readings(self, value: object) -> list[str]:
        if isinstance(value, int):
            return [str(value)] if any(term.text == str(value) for term in self.terms) else []
        if isinstance(value, bytes):  # applications keep text in blobs too
            value = value.decode(errors="replace")
        if not isinstance(value, str):
            return []
        is_escaped_json = "\\" in value and value.lstrip().startswith(("[", "{", '"'))
        return [_unescaped(value), value] if is_escaped_json else [value]

    def _closest(self, folded: str, spans: list[list[_Span]]) -> tuple[int, list[_Span]]:
        """How close the terms come to each other, and where."""
        if len(spans) == 1:
            return 3, [max(spans[0], key=lambda span: span.is_whole_word)]
        if typed := self._as_typed.search(folded):
            return 3, [_Span(*typed.span(), True)]
        in_order = sorted((span, number) for number, found in enumerate(spans) for span in found)
        latest: dict[int, _Span] = {}
        groups = []
        for span, number in in_order:
            latest[number] = span
            if len(latest) == len(spans):
                groups.append(sorted(latest.values()))
        group = min(groups, key=lambda group: group[-1].end - group[0].start)
        between = group[-1].end - group[0].start - sum(span.end - span.start for span in group)
        return (between <= _NEAR) + (between <= _FAR), group


def _excerpt(text: str, folded: str, spans: list[_Span], context: int) -> str:
    """The surroundings of the spans, on one line."""
    parts: list[list[int]] = []
    for start, end, _ in spans:
        if parts and start - context <= parts[-1][1]:
            parts[-1][1] = max(parts[-1][1], end + context)
        else:
            parts.append([max(start - context, 0), end + context])

    def in_text(at: int) -> int:
        if len(text) == len(folded):
            return at
        return bisect_left(range(len(text)), at, key=lambda length: len(fold(text[:length])))

    shown = [text[in_text(start) : in_text(end)] for start, end in parts[:_EXCERPT_PARTS]]
    return " ".join(" … ".join(shown).split())

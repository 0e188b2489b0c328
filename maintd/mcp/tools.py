"""`search_history` and `read_session`. Each answers in JSON of bounded size, so that no text can pass for ours.

Finding nothing is no error: Hermes shuts a server out after three of those.
"""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec

from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import UsageError
from maintd.mcp.protocol import Message, Tool

if TYPE_CHECKING:  # imported on use: the client must hear of the tools first
    from maintd.past.recall import Recall, Result
    from maintd.rows.contents import Transcript
    from maintd.rows.matching import Query

DEFAULT_RESULTS, MOST_RESULTS = 10, 25
ANSWER_CHARACTERS = 20_000
"""Of the conversations or messages in one answer. Hermes moves an answer of over 50,000 to a file."""
PART_CHARACTERS = 3_000
_NAME_CHARACTERS = 200

_SEARCH = (
    "Search older conversations with this user, which were moved to an archive and which session_search cannot see. "
    "Use it when the user refers to something from weeks or months ago, or when session_search finds nothing. "
    "Returns conversations, best match first, each with an id and offset for read_session."
)
_QUERY = (
    "A few distinctive words, in any order and any language. All must occur, and part of a word is enough. "
    "Put a phrase in double quotes. There are no operators."
)
_READ = "Read an older, archived conversation that search_history has found. A long one comes in pages."


class _SearchArguments(msgspec.Struct):
    query: str | int
    limit: int | None = None


class _ReadArguments(msgspec.Struct):
    id: str | int
    offset: int | None = None


class Tools:
    def __init__(self, target: Target, control: Control) -> None:
        self._target = target
        self._control = control
        self._recall: Recall | None = None
        self._lock = threading.Lock()
        self._loading: threading.Thread | None = None

    def by_name(self) -> dict[str, Tool]:
        limit = f"How many conversations. The default is {DEFAULT_RESULTS}, and the most {MOST_RESULTS}."
        offset = "Where to begin: 0, which is the default, or an offset from an earlier answer."
        return {
            "search_history": Tool(
                _SEARCH,
                {
                    "query": {"type": "string", "description": _QUERY},
                    "limit": {"type": "integer", "description": limit},
                },
                self._search,
            ),
            "read_session": Tool(
                _READ,
                {
                    "id": {"type": "string", "description": "The conversation's id."},
                    "offset": {"type": "integer", "description": offset},
                },
                self._read,
            ),
        }

    def load_ahead(self) -> None:
        """Read the archives meanwhile, so that the first search need not."""

        def load() -> None:
            with suppress(Exception):  # the first call meets it again, and reports it
                self._recalled().current()

        if self._loading is None:
            self._loading = threading.Thread(target=load, name="loading")
            self._loading.start()

    def close(self) -> None:
        """An archive that is being read lies unpacked on the disk until that has stopped."""
        self._control.stop.set()
        if self._loading:
            self._loading.join()

    def _recalled(self) -> "Recall":
        with self._lock:
            from maintd.past.recall import Recall

            self._recall = self._recall or Recall(self._target, self._control)
            return self._recall

    def _search(self, arguments: Message) -> str:
        given: _SearchArguments = _checked(arguments, _SearchArguments)
        recall = self._recalled()
        from maintd.rows.matching import Query

        query = Query(str(given.query))
        results, more = recall.search(query, min(max(given.limit or DEFAULT_RESULTS, 1), MOST_RESULTS))
        shown = _as_many_as_fit(_found(result, query) for result in results)
        answer = {"conversations": shown, "more": more or len(shown) < len(results)}
        return self._text(
            answer, None if shown else "No archived conversation has all those words. Try fewer, or others."
        )

    def _read(self, arguments: Message) -> str:
        given: _ReadArguments = _checked(arguments, _ReadArguments)
        transcript = self._recalled().read(str(given.id).strip())
        if transcript is None:
            return self._text({"messages": []}, "No archived conversation has that id. search_history gives ids.")
        parts, offset = _parts(transcript), max(given.offset or 0, 0)
        shown = _as_many_as_fit(parts[offset:])
        following = offset + len(shown)
        answer = _about(transcript) | {"messages": shown, "next_offset": following if following < len(parts) else None}
        return self._text(answer, None if shown else f"It ends before offset {len(parts)}.")

    def _text(self, answer: Message, note: str | None) -> str:
        notes = [note] if note else []
        if count := self._recalled().unavailable:
            notes.append(f"This leaves out archives that are damaged or not on this machine: {count}.")
        return _json(answer | ({"note": " ".join(notes)} if notes else {}))


def _checked(arguments: Message, shape: type) -> Any:
    try:
        return msgspec.convert(arguments, shape, strict=False)  # models write numbers as text too
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"The arguments do not fit the tool: {error}.") from None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_many_as_fit(items: Iterable[Message]) -> list[Message]:
    taken: list[Message] = []
    room = ANSWER_CHARACTERS
    for item in items:
        room -= len(_json(item))
        if room < 0 and taken:
            break
        taken.append(item)
    return taken


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="minutes")


def _about(transcript: "Transcript") -> Message:
    return {
        "id": transcript.id[:_NAME_CHARACTERS],
        "title": transcript.title[:_NAME_CHARACTERS],
        "source": transcript.source[:_NAME_CHARACTERS],
        "last_active": _time(transcript.last_active_s),
        "message_count": len(transcript.messages),
    }


def _pieces(text: str) -> list[str]:
    return [text[at : at + PART_CHARACTERS] for at in range(0, len(text) or 1, PART_CHARACTERS)]


def _parts(transcript: "Transcript") -> list[Message]:
    """What an offset counts: the messages, with a long one in several parts."""
    parts: list[Message] = []
    for message in transcript.messages:
        first, *rest = _pieces(message.text)
        role = message.role[:_NAME_CHARACTERS]
        parts.append({"role": role, "time": _time(message.time_s), "text": first})
        parts += [{"role": role, "continued": True, "text": piece} for piece in rest]
    return parts


def _found(result: "Result", query: "Query") -> Message:
    offset = 0
    if result.message is not None:
        *before, best = (_pieces(message.text) for message in result.transcript.messages[: result.message + 1])
        in_long_message = query.fit(best) if len(best) > 1 else None
        offset = sum(map(len, before)) + (in_long_message.place if in_long_message else 0)
    return _about(result.transcript) | {"excerpt": result.excerpt[:PART_CHARACTERS], "offset": offset}

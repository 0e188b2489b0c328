"""The files that Hermes keeps in `sessions/` beside the database."""

import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from maintd.apps.hermes.home import home_of
from maintd.apps.hermes.rules import LAST_PLAUSIBLE_S
from maintd.sqlite.connection import Connection

ROUTES = "sessions.json"
ROLES = ("user", "assistant", "tool")
STRUCTURED = "\0json:"
"""Starts a stored message whose content is not plain text."""
IMAGES = ("image", "image_url", "input_image")
SLACK_S = 60
STORED = ("id", "timestamp", "role", "CAST(content AS BLOB)", "CAST(tool_calls AS BLOB)")
"""What `compare` needs of a row."""
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


def folder_of(database: Path) -> Path:
    return home_of(database) / "sessions"


def by_session(database: Path, ids: Collection[str]) -> dict[str, list[Path]]:
    """Each session's files. Names come from the folder, so an id is never used as a path.

    A name that two sessions could claim belongs to neither, and links are not followed.
    """
    owned = defaultdict(list)
    for file in every_file(database):
        if (owner := owner_of(file.name, ids)) is not None:
            owned[owner].append(file)
    return owned


def every_file(database: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder_of(database)) as entries:
        return [Path(entry.path) for entry in entries if entry.is_file(follow_symlinks=False)]
    return []


def owner_of(name: str, ids: Collection[str]) -> str | None:
    owners = {id for id in _possible_owners(name) if id in ids}
    return owners.pop() if len(owners) == 1 and name != ROUTES else None


def belongs_to(name: str, session: str) -> bool:
    return name != ROUTES and session in _possible_owners(name)


def every_transcript(database: Path) -> dict[str, Path]:
    """The `.jsonl` files by session, whether the store has that session or not."""
    folder = folder_of(database)
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        names = sorted(e.name for e in entries if e.name.endswith(".jsonl") and e.is_file(follow_symlinks=False))
        return {n.removesuffix(".jsonl"): folder / n for n in names if n.isprintable()}
    return {}


def _possible_owners(name: str) -> Iterator[str]:
    stem, _, extension = name.rpartition(".")
    if extension in ("json", "jsonl"):
        yield stem
    if extension == "json":
        yield stem.removeprefix("session_")
        if stem.startswith("request_dump_"):
            rest = stem.removeprefix("request_dump_")
            yield from (rest[:at] for at, character in enumerate(rest) if character == "_")


def routed_sessions(database: Path) -> set[str]:
    """The sessions to which an older gateway sends chats."""
    try:
        entries = json.loads((folder_of(database) / ROUTES).read_bytes()).values()
        return {str(entry.get("session_id")) for entry in entries if isinstance(entry, dict)}
    except (OSError, ValueError, AttributeError):
        return set()


def read_messages(path: Path) -> list[Message]:
    """A line that does not parse is passed over: a cut last line is normal."""
    messages, seen = [], set()
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                message = json.loads(line.decode(errors="replace"))
                if isinstance(message, dict) and message.get("role") in ROLES and line not in seen:
                    messages.append(message)
                    # Newer Hermes spools all that is pending at each failure, so a timed line can come again.
                    if seconds(message.get("timestamp")) is not None:
                        seen.add(line)
    return messages


@dataclass(frozen=True)
class Unsaved:
    message: Message
    time_s: float | None
    before: int | None
    """The id of the stored message that it precedes. None if it comes after them all."""
    line: int
    """Its place among the file's messages."""


def stored(connection: Connection, session: str) -> Iterable[Sequence[Any]]:
    query = f"SELECT {', '.join(STORED)} FROM main.messages WHERE session_id = ? ORDER BY id"
    return connection.execute(query, (session,))


def compare(rows: Iterable[Sequence[Any]], messages: list[Message]) -> list[Unsaved]:
    """The messages of a `.jsonl` transcript that a session's rows lack, in the file's order.

    A file either mirrors its session (up to 0.13) or holds only what could not be stored (after 0.19).
    """
    ids: list[int] = []
    times: list[float] = []
    places = defaultdict(list)
    for id, time, role, *texts in rows:
        content, calls = ((text or b"").decode(errors="replace") for text in texts)
        places[_identity(role, decode(content), calls)].append(len(ids))
        ids.append(id)
        times.append(seconds(time) or 0)

    matches: list[int | None] = []
    for message in messages:
        # A spooled "yes" is not the "yes" of an hour before. A mirror's times are local, and too rough for this.
        earliest = (seconds(message.get("timestamp")) or 0) - SLACK_S
        candidates = places[_identity(message["role"], message.get("content"), message.get("tool_calls"))]
        match = next((place for place in candidates if times[place] >= earliest), None)
        if match is not None:
            candidates.remove(match)
        matches.append(match)

    unsaved, at = [], 0
    anchors = deque(match for match in matches if match is not None)
    for line, (message, match) in enumerate(zip(messages, matches, strict=True)):
        if match is not None:
            at = max(at, anchors.popleft() + 1)
            continue
        limit = next((later for later in anchors if later >= at), len(ids))
        time_s = _time_of(message)
        while at < limit and (time_s is None or times[at] <= time_s):
            at += 1
        unsaved.append(Unsaved(message, time_s, ids[at] if at < len(ids) else None, line))
    return unsaved


def seconds(stored: object) -> float | None:
    return stored if isinstance(stored, int | float) and 0 <= stored <= LAST_PLAUSIBLE_S else None


def _time_of(message: Message) -> float | None:
    with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
        return seconds(datetime.fromisoformat(message["timestamp"]).timestamp())
    return seconds(message.get("timestamp"))


def decode(stored: object) -> object:
    with suppress(ValueError, RecursionError):
        if isinstance(stored, str) and stored.startswith(STRUCTURED):
            return json.loads(stored.removeprefix(STRUCTURED))
    return stored


def storable(text: str) -> str:
    """JSON can hold half a surrogate pair, and SQLite cannot."""
    return _SURROGATE.sub("\ufffd", text)


def text_of(content: object) -> str:
    """Hermes stores a message with images either whole or as this text, while the file always has it whole."""
    if isinstance(content, dict) and content.get("_multimodal"):
        parts = content.get("content")
        texts = [p for p in parts if isinstance(p, dict) and p.get("type") == "text"] if isinstance(parts, list) else []
        return text_of(content.get("text_summary") or texts or "[multimodal tool result]")
    if isinstance(content, list):
        known = [part for part in content if isinstance(part, dict) and part.get("type") in ("text", *IMAGES)]
        return "\n".join(text_of(part.get("text")) if part["type"] == "text" else "[screenshot]" for part in known)
    if isinstance(content, dict):
        return json.dumps(content, sort_keys=True)
    return "" if content is None else storable(str(content))


def tool_calls(stored: object) -> list[Any]:
    with suppress(ValueError, RecursionError):
        stored = json.loads(stored) if isinstance(stored, str) else stored
    return stored if isinstance(stored, list) else []


def are_same(one: Message, other: Message) -> bool:
    """Two records of one message, of which either may lack the time."""
    times = {seconds(message.get("timestamp")) for message in (one, other)} - {None}
    identities = {_identity(str(m.get("role")), m.get("content"), m.get("tool_calls")) for m in (one, other)}
    return len(times) <= 1 and len(identities) == 1


def _identity(role: str, content: object, calls: object) -> tuple[str, ...]:
    """A message that only calls tools has no text, so the calls' ids tell it from the others."""
    ids = [str(call["id"]) for call in tool_calls(calls) if isinstance(call, dict) and call.get("id")]
    return role, text_of(content).strip(), *ids

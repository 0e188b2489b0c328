"""The files that Hermes keeps in `sessions/` beside the database."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maintd.sqlite.connection import Connection

ROUTES = "sessions.json"
ROLES = ("user", "assistant", "tool")
STRUCTURED = "\0json:"
"""Starts a stored message whose content is not plain text."""


def folder_of(database: Path) -> Path:
    return database.parent / "sessions"


def by_session(database: Path, ids: Collection[str]) -> dict[str, list[Path]]:
    """Each session's files. Names come from the folder, so an id is never used as a path.

    A name that two sessions could claim belongs to neither, and links are not followed.
    """
    owned = defaultdict(list)
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder_of(database)) as entries:
        for entry in entries:
            owners = {id for id in _possible_owners(entry.name) if id in ids}
            if len(owners) == 1 and entry.name != ROUTES and entry.is_file(follow_symlinks=False):
                owned[owners.pop()].append(Path(entry.path))
    return owned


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


def read_messages(path: Path) -> Iterator[dict[str, Any]]:
    """A line that does not parse is passed over: a cut last line is normal."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                message = json.loads(line)
                if isinstance(message, dict) and message.get("role") in ROLES:
                    yield message


def unsaved_messages(connection: Connection, session: str, path: Path) -> list[dict[str, Any]]:
    """The messages of a `.jsonl` transcript that the database lacks, in the file's order."""
    query = "SELECT role, CAST(content AS BLOB) FROM messages WHERE session_id = ?"
    stored = Counter(_identity(role, _decode(content)) for role, content in connection.execute(query, (session,)))
    unsaved = []
    for message in read_messages(path):
        identity = _identity(message["role"], message.get("content"))
        stored[identity] -= 1
        if stored[identity] < 0:
            unsaved.append(message)
    return unsaved


def _decode(content: bytes | None) -> object:
    text = (content or b"").decode(errors="replace")
    with suppress(ValueError):
        if text.startswith(STRUCTURED):
            return json.loads(text.removeprefix(STRUCTURED))
    return text


def _identity(role: str, content: object) -> tuple[str, str]:
    return role, json.dumps(content or "", sort_keys=True)

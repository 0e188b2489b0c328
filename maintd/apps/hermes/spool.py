"""The messages that a gateway could not store, and will append at its next start without looking for them first."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from maintd.apps.hermes import transcripts
from maintd.apps.hermes.home import home_of
from maintd.apps.hermes.transcripts import Message, Unsaved


def waiting(database: Path) -> dict[str, list[Message]]:
    """By session. Files with another reason hold what is in no transcript."""
    found = defaultdict(list)
    for file in home_of(database).glob("pending_messages/*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            entry = json.loads(file.read_bytes()) if file.is_file() else {}
            if entry["reason"] == "transcript_cap_drop" and isinstance(message := entry["data"]["message"], dict):
                found[entry["data"]["session_id"]].append(message)
    return dict(found)


def without(unsaved: list[Unsaved], spooled: list[Message]) -> list[Unsaved]:
    """Each spooled message accounts for one unsaved one."""
    left = list(unsaved)
    for message in spooled:
        if twin := next((item for item in reversed(left) if transcripts.are_same(item.message, message)), None):
            left.remove(twin)
    return left

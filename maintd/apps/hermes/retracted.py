"""Messages that a transcript file has and the store once had. Somebody took those back, so they are not unsaved."""

import json
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256

from maintd.apps.hermes import transcripts
from maintd.apps.hermes.transcripts import Message, Unsaved
from maintd.apps.sessions import Past
from maintd.sqlite.connection import Connection, among, listed
from maintd.state import ComparedTranscript, Record


def _digest(messages: list[Message]) -> str:
    return sha256(json.dumps(messages).encode()).hexdigest()[:24]


def _known(record: Record, session: str, messages: list[Message]) -> ComparedTranscript:
    """It holds for as long as the file only grows."""
    known = record.transcripts.get(session)
    return known if known and known.digest == _digest(messages[: known.messages]) else ComparedTranscript(0, "", [], [])


def unsaved(connection: Connection, record: Record, session: str, messages: list[Message]) -> list[Unsaved]:
    """Those that the store lacks, but for those that are known to have been taken back."""
    lacking = transcripts.compare(transcripts.stored(connection, session), messages)
    taken_back = set(_known(record, session, messages).taken_back) if lacking else set()
    return [item for item in lacking if item.line not in taken_back]


def is_settled(record: Record, session: str, messages: list[Message], lacking: list[Unsaved]) -> bool:
    return {item.line for item in lacking}.issubset(_known(record, session, messages).never_stored)


def settle(record: Record, doubtful: Mapping[str, tuple[list[Message], list[Unsaved]]], past: Past) -> None:
    """Ask the copies about what these sessions lack. The answer is noted, as it has to outlast them."""
    once_stored: dict[str, set[int]] = defaultdict(set)
    for copy in past("messages"):
        columns = ", ".join(
            f"iif(session_id {among('?1')}, {sql}, NULL)" for sql in ("session_id", *transcripts.STORED)
        )
        found = copy.connection.execute(f"SELECT {columns} FROM {copy.source}", (listed(doubtful),))
        versions = defaultdict(list)
        for (session, *row), (first, last) in zip(found, copy.lifetimes, strict=False):
            if session is not None:
                versions[session].append((first, last, row))
        for session, its in versions.items():
            messages = doubtful[session][0]
            for state in {last for _, last, _ in its}:
                then = sorted((row for first, last, row in its if first <= state <= last), key=lambda row: row[0])
                lacked = {item.line for item in transcripts.compare(then, messages)}
                once_stored[session] |= set(range(len(messages))) - lacked
    for session, (messages, lacking) in doubtful.items():
        lines = {item.line for item in lacking}
        taken_back = (lines & once_stored[session]).union(_known(record, session, messages).taken_back)
        noted = ComparedTranscript(len(messages), _digest(messages), sorted(taken_back), sorted(lines - taken_back))
        record.transcripts = record.transcripts | {session: noted}

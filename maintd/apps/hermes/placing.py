"""Where the messages that a session lacks belong among those that it has. Hermes orders them by id alone."""

import hashlib
from collections import defaultdict, deque
from dataclasses import dataclass

from maintd.apps.hermes.transcripts import seconds
from maintd.sqlite.connection import Connection


@dataclass(frozen=True, eq=False)
class Turn:
    id: int
    role: str
    time: object
    digest: bytes


def turns(connection: Connection, session: str) -> list[Turn]:
    text = "CAST(role || ' ' || ifnull(tool_calls, '') || ' ' || ifnull(content, '') AS BLOB)"
    query = f"SELECT id, role, timestamp, {text} FROM main.messages WHERE session_id = ? ORDER BY id"
    found = connection.execute(query, (session,))
    return [Turn(id, role, time, hashlib.sha256(data).digest()) for id, role, time, data in found]


class Placing:
    def __init__(self, wanted: list[Turn], stored: list[Turn]) -> None:
        self._wanted = wanted
        self._stored = stored
        self.twins = _twins(wanted, stored)
        """The stored message for each wanted one that has one."""
        self.missing = [turn for turn in wanted if turn not in self.twins]

    def own_ids_keep_the_order(self) -> bool:
        """No missing message would come before one that it followed, or after one that it preceded."""
        ids = [self.twins.get(turn, turn).id for turn in self._wanted]
        missing = set(self.missing)
        return all(
            ids[at] < ids[at + 1] for at in range(len(ids) - 1) if missing.intersection(self._wanted[at : at + 2])
        )

    def tail(self) -> list[Turn]:
        """The whole conversation from the first missing message on. Stored ones keep their order."""
        ahead, matched = deque(self._stored), set(self.twins.values())
        order: list[Turn] = []
        passed: set[Turn] = set()
        for turn in self._wanted:
            twin = self.twins.get(turn)
            while ahead and (twin not in passed if twin else ahead[0] not in matched and _earlier(ahead[0], turn)):
                passed.add(ahead[0])
                order.append(ahead.popleft())
            if not twin:
                order.append(turn)
        return [*order[order.index(self.missing[0]) :], *ahead]


def _earlier(one: Turn, other: Turn) -> bool:
    return (seconds(one.time) or 0) < (seconds(other.time) or 0)


def _twins(wanted: list[Turn], stored: list[Turn]) -> dict[Turn, Turn]:
    """A message may be there under another id, after Hermes rewrote the session or we renumbered it."""
    by_place = {(turn.id, turn.role, turn.time): turn for turn in stored}
    twins = {turn: twin for turn in wanted if (twin := by_place.pop((turn.id, turn.role, turn.time), None))}
    by_text: dict[bytes, deque[Turn]] = defaultdict(deque)
    for turn in by_place.values():
        by_text[turn.digest].append(turn)
    for turn in wanted:
        if turn not in twins and by_text[turn.digest]:
            twins[turn] = by_text[turn.digest].popleft()
    return twins

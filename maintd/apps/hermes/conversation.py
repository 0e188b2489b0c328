"""What Hermes shows as one conversation: a compression chain, and the work that its sessions delegated."""

from collections import defaultdict
from dataclasses import dataclass

from maintd.apps.hermes.rules import MAY_CONTINUE, reachable
from maintd.rows.contents import Scan
from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.schema import Schema, Shape

_QUERY = f"""
    SELECT id, parent_session_id, end_reason = 'compression', {MAY_CONTINUE},
           iif(json_valid(model_config), json_extract(model_config, '$._delegate_from'), NULL)
    FROM sessions AS s WHERE typeof(id) = 'text'"""


@dataclass(frozen=True)
class _Links:
    parent: str | None
    compressed: bool
    may_continue: bool
    delegator: str | None


class Conversation:
    """Its parts may have been pruned at different times, so it grows with each copy that is read."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._known: dict[str, _Links] = {}

    def held_by(self, copy: Connection) -> list[str]:
        held = {id: _Links(*links) for id, *links in rows(copy, _QUERY)} if has_sessions(copy) else {}
        for id, links in held.items():
            if id not in self._known or self._known[id].parent is None:  # deleting a parent clears the link
                self._known[id] = links
        return [id for id in self.members() if id in held]

    def members(self) -> list[str]:
        """Parents first."""
        links: dict[str, list[str]] = defaultdict(list)
        for id, session in self._known.items():
            parent = self._known.get(session.parent or "")
            if session.parent and parent and parent.compressed and session.may_continue:
                links[id].append(session.parent)
                links[session.parent].append(id)
            if session.delegator:
                links[session.delegator].append(id)
                links[session.parent or session.delegator].append(id)
        return sorted(reachable([self._session], links), key=lambda id: (self._depth(id), id))

    def _depth(self, id: str | None) -> int:
        above = set()
        while id in self._known and id not in above:
            above.add(id)
            id = self._known[id].parent
        return len(above)


def has_sessions(copy: Connection) -> bool:
    return "messages" in Schema.read(copy) and "parent_session_id" in Shape.of(copy, "sessions").columns


def titles(copy: Connection, scan: Scan = quote) -> dict[str, str]:
    """Of every session, by id."""
    title = "ifnull(CAST(title AS BLOB), x'')" if "title" in Shape.of(copy, "sessions").columns else "x''"
    if not has_sessions(copy):
        return {}
    found = rows(copy, f"SELECT id, {title} FROM {scan('sessions')} WHERE typeof(id) = 'text'")
    return {id: title.decode(errors="replace") for id, title in found}

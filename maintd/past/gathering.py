"""Finding the conversation that a person means, and gathering its newest version from the copies."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path

from maintd.apps.sessions import Sessions
from maintd.errors import NotHeldError, UsageError
from maintd.past.last_seen import LastSeen, last_seen
from maintd.repository.copy import SUFFIX, Copy, Kind
from maintd.repository.opening import OpenedCopy
from maintd.visit import Visit

_KINDS: tuple[Kind, ...] = ("archive", "backup")
_CHOICES_SHOWN = 10


class Gathering:
    def __init__(self, visit: Visit, sessions: Sessions, backup: Path | str | None) -> None:
        self._visit = visit
        self._sessions = sessions
        self._backup = backup
        self._repository = visit.repository
        self.files: dict[str, Path] = {}
        """Each session of the conversation in a file of its own, in the order in which to restore them."""
        self.used: list[str] = []
        self._has_messages = False
        self._seen = LastSeen()

    def find(self, text: str, live: dict[str, str]) -> str:
        """Gathers the session with this id, title or start of either, and returns its id. `live` has the store's."""
        if not self._backup:
            self._read_points(live)
        for place in ("local",) if self._backup else ("local", "offsite"):
            titles = self._seen.titles | self._gather(text, place)
            if text in self.files:
                return text
            if id := _meant(text, titles, live):
                self._gather(id, place)
                if id in self.files:
                    return id
        where = f"{self._backup} does not hold" if self._backup else "No point, archive or backup holds"
        raise NotHeldError(
            f"{where} the session {text}.{self._repository.caveat()}", "`maintd find TEXT` looks for one by a word."
        )

    def _read_points(self, live: dict[str, str]) -> None:
        """The newest point has nothing to add to a session that the store has, and would hide what a backup has."""
        seen = self._seen = last_seen(self._visit, self._sessions)
        seen.points = {id: point for id, point in seen.points.items() if id not in live or point != seen.newest}
        self._repository.unreadable |= dict.fromkeys(seen.damaged, "It is damaged.")

    def _gather(self, session: str, place: str) -> dict[str, str]:
        """Returns the title of every session that it came across."""
        conversation = self._sessions.conversation(session)
        titles: dict[str, str] = {}
        files: dict[str, Path] = {}
        self._has_messages, self.used = False, []
        for copy in self._copies(session, place):
            titles = self._sessions.titles(copy.connection) | titles
            if held := conversation.held_by(copy.connection):
                self.used.append(copy.name)
            for id in held:
                if id not in files:
                    files[id] = self._visit.scratch(f"session-{len(files)}.db")
                    files[id].unlink(missing_ok=True)
                self._sessions.gather(files[id], copy.plain, id)
            if session in held and self._sessions.holds_messages(copy.connection, session):
                self._has_messages = True
        self.files = {id: files[id] for id in conversation.members() if id in files}
        return titles

    def _copies(self, session: str, place: str) -> Iterator[OpenedCopy]:
        """Newest first: all until one has the messages, and then every archive, since each may hold only a part."""
        if self._backup:
            return named_copy(self._visit, str(self._backup))
        repository = self._repository
        found = [repository.local(kind) if place == "local" else repository.only_offsite(kind) for kind in _KINDS]
        if place == "local" and (point := self._seen.points.get(session)):
            chain = point.chain
            found.append([Copy("points", chain.path.name, chain.serial, point.time, path=chain.path, point=point)])
        merged = heapq.merge(*found, key=lambda copy: copy.taken_at, reverse=True)
        return repository.each(copy for copy in merged if copy.kind == "archive" or not self._has_messages)


def _meant(text: str, titles: dict[str, str], live: dict[str, str]) -> str | None:
    """Of several that fit, the one that the store lacks."""

    def plain(words: str) -> str:
        return " ".join(words.casefold().split())

    wanted = plain(text)
    if not wanted:
        return None
    fitting = [id for id, title in titles.items() if wanted in (plain(id), plain(title))]
    fitting = fitting or [id for id, title in titles.items() if any(plain(t).startswith(wanted) for t in (id, title))]
    if text in live:  # a whole id never stands for a longer one
        return None
    fitting = [id for id in fitting if id not in live] or fitting
    if len(fitting) > 1:
        more = f" and {len(fitting) - _CHOICES_SHOWN:,} more" if len(fitting) > _CHOICES_SHOWN else ""
        raise UsageError(
            f"Several sessions fit: {', '.join(sorted(fitting)[:_CHOICES_SHOWN])}{more}.",
            "Give one of the ids. `maintd find TEXT` shows them with their titles.",
        )
    return fitting[0] if fitting else None


def named_copy(visit: Visit, text: str) -> Iterator[OpenedCopy]:
    """The one that a time, a name or a file stands for. An archive comes before the backup that has its name."""
    repository = visit.repository
    chosen: Iterable[Copy] = repository.choose(text)
    if text.endswith(SUFFIX):
        chosen = sorted(chosen, key=lambda copy: copy.kind != "archive")
    for opened in repository.each(chosen):
        yield opened
        return
    raise NotHeldError(f"There is no usable backup {text}.{repository.caveat()}", "`maintd backups list` shows them.")

"""Finding the conversation that a person means, and gathering its newest version from the copies."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from maintd.apps.sessions import Sessions
from maintd.errors import BadCopyError, NotHeldError, UsageError
from maintd.points import Point
from maintd.points.versions import Versions, scan
from maintd.repository.copy import SUFFIX, Copy, Kind
from maintd.repository.opening import OpenedCopy
from maintd.sqlite.connection import open_frozen, quote
from maintd.sqlite.schema import Schema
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
        self._titles: dict[str, str] = {}
        self._points: dict[str, Point] = {}
        """For each session, the last point that has its newest message. It may be in no backup."""
        self._points_of_bare: dict[str, Point] = {}
        """The last that has its own row, for a session of which no point has more."""

    def find(self, text: str, live: dict[str, str]) -> str:
        """Gathers the session with this id, title or start of either, and returns its id. `live` has the store's.

        No message repeats the text: a title is a user's words, and messages are logged.
        """
        if not self._backup:
            self._read_points(live)
        for place in ("local",) if self._backup else ("local", "offsite"):
            titles = self._titles | self._gather(text, place)
            if text in self.files:
                return text
            if id := meant(text, titles, live):
                self._gather(id, place)
                if id in self.files:
                    return id
        where = f"{self._backup} does not hold" if self._backup else "No point, archive or backup holds"
        raise NotHeldError(
            f"{where} such a session.{self._repository.caveat()}", "`maintd find TEXT` looks for one by a word."
        )

    def _read_points(self, live: dict[str, str]) -> None:
        """The newest point has nothing to add to a session that the store has, and would hide what a backup has."""
        self._visit.control.step("reading the points")
        newest = None
        for chain in reversed(list(self._repository.chains())):
            points: list[Point] = []
            try:
                points += chain.points()
            except BadCopyError as error:  # those before the damage count
                self._repository.unreadable[chain.path.name] = error.cause
            if points:
                self._read_chain(points)
                newest = points[-1]
        found = self._points_of_bare | self._points
        self._points = {id: point for id, point in found.items() if id not in live or point != newest}

    def _read_chain(self, points: list[Point]) -> None:
        path, columns = self._visit.scratch("versions.db"), dict(self._sessions.id_columns)
        versions = Versions(columns, path, self._visit.control)
        newest: dict[str, tuple[int, int]] = {}
        own_rows: dict[str, tuple[int, int]] = {}
        for _ in versions.written(points[0]):
            with closing(open_frozen(path)) as file:
                reading = partial(scan, file, "main", alias="version")
                self._titles |= self._sessions.titles(file, reading)
                for table in columns if self._titles else ():
                    seen = own_rows if table == self._sessions.table else newest
                    query = f"SELECT {quote(columns[table])}, rowid FROM {reading(table)}"
                    found = file.execute(query) if table in Schema.read(file) else ()
                    for (session, rowid), (_, last) in zip(found, versions.lifetimes(table), strict=False):
                        seen[session] = max(seen.get(session, (rowid, last)), (rowid, last))
        for chosen, seen in ((self._points, newest), (self._points_of_bare, own_rows)):
            chosen |= {session: points[min(last, len(points) - 1)] for session, (_, last) in seen.items()}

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
        if place == "local" and (point := self._points.get(session)):
            chain = point.chain
            found.append([Copy("points", chain.path.name, chain.serial, point.time, path=chain.path, point=point)])
        merged = heapq.merge(*found, key=lambda copy: copy.taken_at, reverse=True)
        return repository.each(copy for copy in merged if copy.kind == "archive" or not self._has_messages)


def meant(text: str, titles: dict[str, str], live: dict[str, str]) -> str | None:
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

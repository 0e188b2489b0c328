"""Finding a text in the live database and in every copy, and the command that brings back what only copies hold."""

import heapq
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from maintd import apps
from maintd.config import hints
from maintd.errors import BadCopyError, Exit, MaintdError
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.past import sifting
from maintd.repository.copy import Copy, Kind
from maintd.repository.repository import unsearched
from maintd.rows.contents import Hit
from maintd.rows.matching import Query, Score
from maintd.sqlite.connection import Connection, quote, value
from maintd.sqlite.faults import SqliteError, explain
from maintd.sqlite.schema import Schema, Shape
from maintd.visit import Visit

LIVE = "live"
_KINDS: tuple[Kind, ...] = ("points", "backup", "archive")


class Place(Struct, frozen=True):
    kind: str
    """ "live", "points", "backup" or "archive"."""
    name: str = ""
    """Of points, the time at which their chain begins."""
    offsite: bool = False


class Match(Struct, kw_only=True):
    kind: str
    """ "session" or "table"."""
    id: str
    row: str | None
    """Its key, in a table."""
    title: str = ""
    time: datetime | None = None
    excerpt: str
    copies: list[Place] = []
    lost: bool = True
    """The live database lacks the text of the excerpt."""
    commands: list[str] = []
    """Each brings it back, or shows it. The first is best."""


class Found(Struct, kw_only=True):
    database: str
    path: str
    matches: list[Match] = []
    """The best first. Of equals, what the live database lacks, and then the newest."""
    total: int = 0
    unreadable: list[str] = []
    remote: str | None = None
    """What it holds that was not searched."""
    exit_code: Exit = Exit.OK


class Sighting(Struct, gc=False):
    """A hit in one copy."""

    hit: Hit
    place: Place
    state_at: datetime
    """The moment that the copy shows."""

    @property
    def state(self) -> str:
        """What picks that copy in any command. A second may hold several points."""
        return self.state_at.astimezone().isoformat() if self.place.kind == "points" else self.place.name


class CopySearch:
    """Goes through stored copies. What cannot be read is left in the repository's `unreadable`."""

    def __init__(self, visit: Visit, query: Query) -> None:
        self.titles: dict[str, str] = {}
        """Of the sessions met, from the first copy that has one."""
        self._visit = visit
        self._query = query

    def sightings(self, *kinds: Kind, offsite: bool) -> Iterator[Sighting]:
        repository = self._visit.repository
        for kind in kinds:
            yield from self._in(repository.local(kind))
        for kind in kinds if offsite else ():
            yield from self._in(repository.only_offsite(kind))

    def _in(self, copies: Iterable[Copy]) -> Iterator[Sighting]:
        for copy in copies:
            yield from self._in_chain(copy) if copy.kind == "points" else self._in_file(copy)

    def _in_chain(self, copy: Copy) -> Iterator[Sighting]:
        repository, control = self._visit.repository, self._visit.control
        control.step("searching the points")
        search, place = sifting.ChainSearch(self._query, control), None
        try:
            for hit, time in search.hits((copy if copy.path else repository.fetched(copy)).chain):
                place = place or Place("points", (search.began_at or time).isoformat(), copy.path is None)
                yield Sighting(hit, place, time)
        except BadCopyError as error:
            repository.unreadable[copy.name] = error.cause
        self._learn(search.titles)

    def _in_file(self, copy: Copy) -> Iterator[Sighting]:
        place = Place(copy.kind, copy.name, copy.path is None)
        for opened in self._visit.repository.each([copy]):
            self._visit.control.step("searching")
            opened.connection.set_progress_handler(self._visit.control.stop.is_set, 10_000)
            for hit in sifting.in_database(opened.connection, self._query):
                yield Sighting(hit, place, opened.taken_at)
            self._learn(_titles(opened.connection))

    def _learn(self, titles: dict[str, str]) -> None:
        self.titles = {id: title for id, title in titles.items() if title} | self.titles


def _titles(connection: Connection) -> dict[str, str]:
    sessions = apps.detect(Schema.read(connection)).sessions
    return sessions.titles(connection) if sessions else {}


@dataclass(slots=True)
class _Candidate:
    """All that was found of one session, or of one row of a table."""

    best_kept: Hit | None = None
    """The best that the live database has."""
    live_rows: dict[str, Score] = field(default_factory=dict)
    live_texts: set[int] = field(default_factory=set)
    places: dict[Place, None] = field(default_factory=dict)
    lost: list[Sighting] = field(default_factory=list)
    """Of the best text that only copies have: one for each place."""
    time_s: float | None = None

    def note(self, hit: Hit, place: Place) -> None:
        self.places[place] = None
        if hit.time_s is not None:
            self.time_s = max(self.time_s or 0, hit.time_s)

    def keep(self, hit: Hit) -> None:
        self.live_rows[hit.row] = hit.score
        self.live_texts.add(hit.digest)
        if self.best_kept is None or hit.score > self.best_kept.score:
            self.best_kept = hit

    def has_live(self, hit: Hit) -> bool:
        """The same text under any key, or an edit of that row which fits as well."""
        return hit.digest in self.live_texts or (hit.row in self.live_rows and self.live_rows[hit.row] >= hit.score)

    def lose(self, seen: Sighting) -> None:
        best = self.lost[0] if self.lost else None
        if best and best.hit.digest == seen.hit.digest:
            self.lost = [seen, *(other for other in self.lost if other.place != seen.place)]
            self.lost.sort(key=lambda sighting: sighting.state_at, reverse=True)
        elif best is None or (seen.hit.score, seen.state_at) > (best.hit.score, best.state_at):
            self.lost = [seen]

    @property
    def is_lost(self) -> bool:
        return bool(self.lost) and (self.best_kept is None or self.lost[0].hit.score >= self.best_kept.score)

    @property
    def hit(self) -> Hit:
        return self.best_kept if self.best_kept and not self.is_lost else self.lost[0].hit

    def rank(self) -> tuple[Any, ...]:
        return self.hit.score, self.is_lost, self.time_s or 0


def find(visit: Visit, text: str, limit: int, *, remote: bool) -> Found:
    search = _Search(visit, Query(text))
    search.live()
    search.copies(remote=remote)

    found = search.found
    found.total = len(search.candidates)
    best = heapq.nlargest(limit, search.candidates.values(), key=_Candidate.rank)
    found.matches = search.described(best)
    found.remote = found.remote and hints.aimed(found.remote, visit.target)
    found.unreadable = [hints.aimed(cause, visit.target) for cause in found.unreadable]
    if found.unreadable and found.exit_code is Exit.OK:
        found.exit_code = Exit.FAILED
    return found


class _Search:
    def __init__(self, visit: Visit, query: Query) -> None:
        self.found = Found(database=visit.target.name, path=str(visit.target.path))
        self.candidates: dict[tuple[str, str, str | None], _Candidate] = {}
        self._visit = visit
        self._query = query
        self._copies = CopySearch(visit, query)
        self._live_sessions: dict[str, str] = {}
        self._live_was_read = False

    def live(self) -> None:
        """The day on which it cannot be read is the day to search the copies."""
        visit = self._visit
        if not visit.target.path.exists() and (visit.repository.local(*_KINDS) or visit.target.backup.offsite):
            self.found.unreadable.append(f"{visit.target.path} is missing: run `maintd restore`.")
            self.found.exit_code = Exit.ATTENTION
            return
        try:
            refuse_on(preflight.look(visit))
            visit.control.step("searching")
            with visit.db.read() as reader, visit.db.long_read(reader, "searching the database"):
                self._live_sessions = _titles(reader)
                for hit in sifting.in_database(reader, self._query):
                    self._candidate(hit, Place(LIVE)).keep(hit)
            self._live_was_read = True
        except (MaintdError, SqliteError) as error:
            visit.control.check()
            failure = explain(error, visit.target.path)
            if failure.exit_code is Exit.USAGE:
                raise failure from None
            self.found.unreadable.append(failure.cause)
            self.found.exit_code = failure.exit_code
        finally:
            visit.reopen()  # the copies can take long, and need no connection

    def copies(self, *, remote: bool) -> None:
        repository = self._visit.repository
        try:
            repository.require_disk()
        except MaintdError as error:
            self.found.unreadable.append(error.cause)
        for seen in self._copies.sightings(*_KINDS, offsite=remote):
            hit = seen.hit
            candidate = self._candidate(hit, seen.place)
            if hit.kind == "session" and hit.row == "title" and hit.id in self._live_sessions:
                candidate.keep(hit)  # it has only been renamed
            elif not candidate.has_live(hit):
                candidate.lose(seen)
        self.found.unreadable += [f"{cause} See `maintd backups verify`." for cause in repository.unreadable.values()]
        if not remote:
            self.found.remote = unsearched(repository, *_KINDS)

    def _candidate(self, hit: Hit, place: Place) -> _Candidate:
        key = (hit.kind, hit.id, None if hit.kind == "session" else hit.row)
        candidate = self.candidates.get(key) or self.candidates.setdefault(key, _Candidate())
        candidate.note(hit, place)
        return candidate

    def described(self, candidates: list[_Candidate]) -> list[Match]:
        now = self._as_they_are_now([candidate.hit for candidate in candidates if candidate.is_lost])
        matches = []
        for candidate in candidates:
            hit = candidate.hit
            match = Match(kind=hit.kind, id=hit.id, row=hit.row, excerpt=hit.excerpt, lost=candidate.is_lost)
            match.copies = list(candidate.places)
            if candidate.time_s is not None:
                match.time = datetime.fromtimestamp(candidate.time_s, UTC)
            if hit.kind == "session":
                match.row = None
                match.title = self._live_sessions.get(hit.id) or self._copies.titles.get(hit.id, "")
            if match.lost:
                holding = {seen.place for seen in candidate.lost}
                match.copies = [place for place in candidate.places if place in holding]
                ways = _ways_back(candidate.lost, now.get(id(hit), _Now()), hit.id in self._live_sessions)
                match.commands = [hints.command(self._visit.target, shlex.join(words)) for words in ways]
            matches.append(match)
        return matches

    def _as_they_are_now(self, hits: list[Hit]) -> dict[int, "_Now"]:
        """By the identity of each hit. Where the database cannot be asked, only ways that need none are offered."""
        if not (hits and self._live_was_read):
            return {}
        with suppress(MaintdError, SqliteError):
            refuse_on(preflight.look(self._visit))
            with self._visit.db.read() as reader:
                schema = Schema.read(reader)
                return {id(hit): _now(reader, schema, hit) for hit in hits}
        return {}


@dataclass(frozen=True)
class _Now:
    has_room: bool = False
    """The live database has that table and column, and they are the application's to write."""
    has_key: bool = False


def _now(reader: Connection, schema: Schema, hit: Hit) -> _Now:
    is_plain = any(table.name == hit.table for table in schema.tables) and not _is_shadow(reader, hit.table)
    if not is_plain or not {hit.column, *hit.key} <= set(Shape.of(reader, hit.table).everything):
        return _Now()
    return _Now(True, bool(value(reader, f"SELECT 1 FROM {quote(hit.table)} WHERE {hit.condition}")))


def _is_shadow(reader: Connection, table: str) -> bool:
    return bool(value(reader, "SELECT type = 'shadow' FROM pragma_table_list(?) WHERE schema = 'main'", table))


def _ways_back(sightings: list[Sighting], now: _Now, session_is_live: bool) -> list[list[str]]:
    """The words of each command, best first. Each brings back no more than it must, or else only shows the row."""
    newest = {seen.place.kind: seen for seen in reversed(sightings)}
    hit = sightings[0].hit
    is_session = hit.kind == "session"
    state = next((seen for seen in sightings if seen.place.kind != "archive"), None)
    was_overwritten = now.has_key and (session_is_live or not is_session)
    if "archive" in newest and not (was_overwritten and state):
        return [["restore", "--session", hit.id if is_session else f"{hit.id}:{hit.row}"]]
    assert state
    if is_session and not was_overwritten:
        ways = []
        if points := newest.get("points"):
            ways.append(["undelete", "--since", points.state, "--session", hit.id, "--yes"])
        if backup := newest.get("backup"):
            ways.append(["restore", "--session", hit.id, backup.state])
        if points and not session_is_live and not points.place.offsite:
            ways.insert(0, ["restore", "--session", hit.id])
        return ways
    show = ["sql", "--at", state.state, f"SELECT * FROM {quote(hit.table)} WHERE {hit.condition}"]
    if not now.has_room:
        return [show]
    return [["revert", "--since", state.state, "--table", hit.table, "--where", hit.condition], show]

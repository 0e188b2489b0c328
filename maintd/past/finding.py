"""Finding a text in the live database and in every copy, and the command that brings back what only copies hold."""

import shlex
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from maintd import apps
from maintd.config import hints
from maintd.errors import BadCopyError, Exit, MaintdError
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.past.row_versions import heaps
from maintd.points import Chain
from maintd.repository import catalog, elsewhere, offsite, timeline
from maintd.repository.shelf import Shelf
from maintd.rows.contents import Hit, Scan
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.faults import SqliteError, explain
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

LIVE = "live"


class Place(Struct, frozen=True):
    kind: str
    """ "live", "points", "backup" or "archive"."""
    name: str = ""
    """Of points, the time at which their chain begins."""
    offsite: bool = False


class _Match(Struct, kw_only=True):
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
    """The live database lacks it."""
    commands: list[str] = []
    """Each brings it back. The first is best."""


class Found(Struct, kw_only=True):
    database: str
    path: str
    matches: list[_Match] = []
    """What the live database lacks comes first, and then the newest."""
    total: int = 0
    unreadable: list[str] = []
    remote: str | None = None
    """What it holds that was not searched."""
    exit_code: Exit = Exit.OK


def find(visit: Visit, text: str, limit: int, *, remote: bool) -> Found:
    search = _Search(visit, text)
    search.live()
    try:
        catalog.require_disk(visit.target)
    except MaintdError as error:
        search.found.unreadable.append(error.cause)
    search.points(reversed(timeline.log_of(visit.target).chains()), remote=False)
    search.stored(remote=False)
    if remote:
        search.stored(remote=True)
        search.points(elsewhere.chains(visit), remote=True)
    else:
        search.found.remote = elsewhere.unsearched(visit)

    found = search.found
    ordered = sorted(search.matches.values(), key=lambda m: (not m.lost, -m.time.timestamp() if m.time else 0))
    found.matches, found.total = ordered[:limit], len(ordered)
    for match in found.matches:
        ways = _ways_back(match, wholly_gone=match.row is None and match.id not in search.live_sessions)
        match.commands = [hints.command(visit.target, shlex.join(words)) for words in ways]
    found.remote = found.remote and hints.aimed(found.remote, visit.target)
    found.unreadable = [hints.aimed(cause, visit.target) for cause in found.unreadable]
    if found.unreadable and found.exit_code is Exit.OK:
        found.exit_code = Exit.FAILED
    return found


class _Search:
    def __init__(self, visit: Visit, text: str) -> None:
        self._visit = visit
        self._text = text
        self.live_sessions: dict[str, str] = {}
        self.found = Found(database=visit.target.name, path=str(visit.target.path))
        self.matches: dict[tuple[str, str | None], _Match] = {}

    def live(self) -> None:
        """The day on which it cannot be read is the day to search the copies."""
        visit = self._visit
        has_copies = catalog.backups(visit.target) or timeline.log_of(visit.target).chains()
        if not visit.target.path.exists() and (has_copies or visit.target.backup.offsite):
            self.found.unreadable.append(f"{visit.target.path} is missing: run `maintd restore`.")
            self.found.exit_code = Exit.ATTENTION
            return
        try:
            refuse_on(preflight.look(visit))
            with visit.db.read() as reader, visit.db.long_read(reader, "searching the database"):
                if sessions := apps.detect(Schema.read(reader)).sessions:
                    self.live_sessions = sessions.titles(reader)
                self._search(reader, Place(LIVE))
        except (MaintdError, SqliteError) as error:
            visit.control.check()
            failure = explain(error, visit.target.path)
            if failure.exit_code is Exit.USAGE:
                raise failure from None
            self.found.unreadable.append(failure.cause)
            self.found.exit_code = failure.exit_code
        finally:
            visit.reopen()  # the copies can take long, and need no connection

    def points(self, chains: Iterable[Chain], *, remote: bool) -> None:
        for chain in chains:
            try:
                place = Place("points", next(chain.points()).time.isoformat(), remote)
                for heap, reading in heaps(self._visit, chain):
                    self._search(heap, place, reading)
            except BadCopyError as error:
                self.found.unreadable.append(error.cause)

    def stored(self, *, remote: bool) -> None:
        shelf = Shelf(self._visit)
        for kind in offsite.KINDS:
            for copy in shelf.remote(kind) if remote else shelf.local(kind):
                self._search(copy.connection, Place(kind, copy.name, remote))
        self.found.unreadable += [f"{name} is damaged: see `maintd backups verify`." for name in shelf.unreadable]

    def _search(self, copy: Connection, place: Place, reading: Scan = quote) -> None:
        self._visit.control.step("searching")
        if place.kind != LIVE:
            copy.set_progress_handler(self._visit.control.stop.is_set, 10_000)
        for hit in apps.detect(Schema.read(copy)).contents.search(copy, self._text, reading):
            self._note(hit, place)

    def _note(self, hit: Hit, place: Place) -> None:
        row = None if hit.kind == "session" else hit.row
        match = self.matches.setdefault((hit.id, row), _Match(kind=hit.kind, id=hit.id, row=row, excerpt=hit.excerpt))
        match.title = self.live_sessions.get(hit.id) or match.title or hit.title
        if place not in match.copies:
            match.copies.append(place)
        if hit.time_s is not None:
            time = datetime.fromtimestamp(hit.time_s, UTC)
            match.time = max(match.time or time, time)
        renamed = hit.row == "title" and hit.id in self.live_sessions
        if place.kind == LIVE or renamed:
            match.lost = False


def _ways_back(match: _Match, *, wholly_gone: bool) -> list[list[str]]:
    newest = {place.kind: place.name for place in reversed(match.copies)}
    if not match.lost:
        return []
    in_local_points = any(place.kind == "points" and not place.offsite for place in match.copies)
    if "archive" in newest or (wholly_gone and in_local_points):
        return [["restore", "--session", match.id if match.row is None else f"{match.id}:{match.row}"]]
    ways = []
    if "points" in newest:
        # A whole table's deletions may be more than is wanted, so there it asks first.
        which = ["--session", match.id, "--yes"] if match.row is None else ["--table", match.id]
        ways.append(["undelete", "--since", newest["points"], *which])
    if "backup" in newest and match.row is None:
        ways.append(["restore", "--session", match.id, newest["backup"]])
    elif "backup" in newest:
        ways.append(["restore", newest["backup"], "--to", newest["backup"].removesuffix(".zst")])
    return ways

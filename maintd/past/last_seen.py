"""For each session, the last point that has its newest message. What was said since the last backup is only there."""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from maintd.apps.sessions import Sessions
from maintd.errors import BadCopyError
from maintd.points import Chain, Point
from maintd.points.versions import Versions, scan
from maintd.sqlite.connection import open_frozen
from maintd.visit import Visit


@dataclass
class LastSeen:
    points: dict[str, Point] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    newest: Point | None = None
    """Of all points."""
    damaged: list[str] = field(default_factory=list)


def last_seen(visit: Visit, sessions: Sessions) -> LastSeen:
    """Of this machine's points. Of a damaged chain, those before the damage count."""
    seen = LastSeen()
    visit.control.step("reading the points")
    for chain in reversed(list(visit.repository.chains())):
        try:
            _read(visit, sessions, chain, seen)
        except BadCopyError:
            seen.damaged.append(chain.path.name)
    return seen


def _read(visit: Visit, sessions: Sessions, chain: Chain, seen: LastSeen) -> None:
    path = visit.scratch("heap.db")
    newest_rows: dict[str, tuple[str, int]] = {}
    versions = Versions(sessions.listing_tables, path, visit.control)
    for _ in versions.heaps(next(chain.points()), []):
        with closing(open_frozen(path)) as heap:
            reading = partial(scan, heap, "main", alias="version")
            seen.titles |= sessions.titles(heap, reading)
            newest_rows |= sessions.newest_rows(heap, reading)
    points: list[Point] = []
    with suppress(BadCopyError):
        points += chain.points()
    if versions.damage or not points:
        seen.damaged.append(chain.path.name)
    if not points:  # it has expired meanwhile
        return
    seen.newest = points[-1]
    for session, (table, rowid) in newest_rows.items():
        if rowid in versions.away[table]:
            first_without = versions.left_at[table][rowid] - 1  # that counts from 1
            seen.points[session] = points[first_without - 1]
        else:
            seen.points[session] = points[-1]

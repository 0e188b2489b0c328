"""The states of a database since a moment, as its points and backups show them, read in one order."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import Any

from maintd.base.clock import now
from maintd.errors import BadCopyError, NotHeldError
from maintd.model import Status
from maintd.points import Chain, Point
from maintd.points.versions import Versions
from maintd.report import history
from maintd.repository import catalog, sources, timeline
from maintd.sqlite import raw
from maintd.visit import Visit

_STARTING_OVER = ("accept", "restore", "undo")
"""After these commands, a key may name another row than it did before."""


@dataclass
class State:
    time: datetime
    copy: Any
    is_whole: bool = True
    """False if we keep only those of its rows that differ from the live ones, or could not read it."""


@dataclass
class Source:
    """A file of row versions, or a plain database. Read its tables only by `scan`."""

    path: Path
    first: int
    """The number of its earliest state."""
    is_whole: bool = True
    versions: Versions | None = None
    numbers: dict[int, int] | None = None
    """The state of each of its chain's points."""

    def lifetimes(self, table: str) -> Iterator[tuple[int, int]]:
        """For each row in the order of `scan`, the first and the last state that has it."""
        if not (self.versions and self.numbers):
            return repeat((self.first, self.first))
        numbers, earliest = self.numbers, min(self.numbers.values())
        return ((numbers.get(born, earliest), numbers[seen]) for born, seen in self.versions.lifetimes(table))


class States:
    """They are numbered from 0, which is the newest at or before the moment if there is one. The last is now."""

    def __init__(self, visit: Visit, states: list[State], restarts: Collection[datetime] = ()) -> None:
        self._visit = visit
        self.all = states
        self.now = len(states)
        self.unreadable: list[str] = []
        self._times = list(accumulate((state.time for state in states), _later))
        self._restarts = {self.at(moment) + 1 for moment in restarts}
        self._whole_before: list[int] = []

    def at(self, moment: datetime) -> int:
        """-1 if all are later."""
        return _last_by(self.all, moment)

    def seconds(self, number: int) -> float:
        return self._times[number].timestamp()

    def any_between(self, earlier: int, later: int) -> bool:
        """Whether a state lies between these two of which we know every row. Ask after reading."""
        self._whole_before = self._whole_before or [0, *accumulate(int(state.is_whole) for state in self.all)]
        return later > earlier + 1 and self._whole_before[later] > self._whole_before[earlier + 1]

    def restarted_between(self, earlier: int, later: int) -> bool:
        return any(earlier < number <= later for number in self._restarts)

    def read(self, tables: Collection[str]) -> Iterator[Source]:
        """Each file lasts until the next is asked for."""
        path = self._visit.scratch("versions.db")
        chains: dict[Chain, dict[int, int]] = {}
        for number, state in enumerate(self.all):
            if isinstance(state.copy, Point):
                chains.setdefault(state.copy.chain, {})[state.copy.number] = number
        self._visit.control.step("reading the copies")
        for number, state in enumerate(self.all):
            if not isinstance(state.copy, Point):
                if plain := self.open(number, path):
                    yield Source(plain, number, state.is_whole)
            elif numbers := chains.pop(state.copy.chain, None):
                versions = Versions(tables, path, self._visit.control)
                for _ in versions.written(state.copy, []):
                    yield Source(path, number, versions=versions, numbers=numbers)
        raw.remove(path)

    def open(self, number: int, plain: Path) -> Path | None:
        """As a plain database."""
        state = self.all[number]
        if isinstance(state.copy, Path):
            return state.copy
        try:
            return sources.open_copy(self._visit, state.copy, plain).plain
        except BadCopyError as error:
            state.is_whole = False
            self.unreadable.append(error.cause)
            return None


def _later(before: datetime, moment: datetime) -> datetime:
    """Points keep their order, whatever the clock has done."""
    return max(moment, before + timedelta(microseconds=1))


def since(visit: Visit, moment: datetime | None) -> States:
    """None means the newest."""
    moment = moment or now()
    states: list[State] = []
    damage = []
    for chain in reversed(timeline.log_of(visit.target).chains()):
        points: list[Point] = []
        try:
            points += chain.points()
        except BadCopyError as error:
            damage.append(error.cause)
        states[:0] = [State(point.time, point) for point in points]
        if points and points[0].time <= moment:
            break
    for backup in reversed(catalog.backups(visit.target)):
        taken_at = sources.taken_at(backup)
        if backup.good:
            states.insert(_last_by(states, taken_at) + 1, State(taken_at, backup))
    del states[: max(_last_by(states, moment), 0)]
    if not states:
        raise NotHeldError(f"There is no copy of {visit.target.path}.", "`maintd backups list` shows what there is.")
    _mark_covered(states)
    found = States(visit, states, _restarts(visit))
    found.unreadable += damage
    return found


def _last_by(states: list[State], moment: datetime) -> int:
    """The number of the last at or before it, or -1."""
    return next((number for number in reversed(range(len(states))) if states[number].time <= moment), -1)


def _mark_covered(states: list[State]) -> None:
    """A backup between two points of one chain can only add rows that came and went between them."""
    points = [(number, state.copy.chain) for number, state in enumerate(states) if isinstance(state.copy, Point)]
    for (before, chain), (after, next_chain) in pairwise(points):
        for state in states[before + 1 : after] if chain == next_chain else ():
            state.is_whole = False


def _restarts(visit: Visit) -> list[datetime]:
    runs = history.runs(visit.target.state_home, [visit.target], limit=history.RUNS_PER_DATABASE)
    done = (run for run in runs if run.command in _STARTING_OVER and not run.exit_code)
    return [run.started_at for run in done if any(job.status is Status.OK for job in run.jobs)]

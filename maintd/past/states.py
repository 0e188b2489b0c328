"""The states of a database since a moment, as its points and backups show them, read in one order."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import accumulate, pairwise, repeat
from pathlib import Path

from maintd.base import clock
from maintd.base.clock import now
from maintd.config import moments
from maintd.errors import BadCopyError, MaintdError, NotHeldError, UsageError
from maintd.model import JobResult, Run, Status
from maintd.points import Chain, Point
from maintd.points.versions import Versions
from maintd.report import history
from maintd.repository.copy import Copy
from maintd.sqlite import raw
from maintd.state import Undo
from maintd.visit import Visit

_STARTING_OVER = ("accept", "restore", "undo")
"""After these commands, a key may name another row than it did before."""
_REFILLING = ("undelete", "revert", "restore-session")


@dataclass
class State:
    copy: Copy
    is_whole: bool = True
    """False if we keep only those of its rows that differ from the live ones, or could not read it."""

    @property
    def time(self) -> datetime:
        return self.copy.taken_at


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

    def __init__(
        self, visit: Visit, states: list[State], restarts: Collection[datetime] = (), refills: Collection[datetime] = ()
    ) -> None:
        self._visit = visit
        self.all = states
        self.now = len(states)
        self.unreadable: list[str] = []
        self._times = list(accumulate((state.time for state in states), _later))
        self._restarts = {self.at(moment) + 1 for moment in restarts}
        self._refills = {self.at(moment) + 1 for moment in refills}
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

    def refilled_between(self, earlier: int, later: int) -> bool:
        """Whether we may have put rows back, so that one which both states have need not have stayed."""
        return any(earlier < number <= later for number in self._refills)

    def read(self, tables: Collection[str]) -> Iterator[Source]:
        """Each file lasts until the next is asked for."""
        path = self._visit.scratch("versions.db")
        chains: dict[Chain, dict[int, int]] = {}
        for number, state in enumerate(self.all):
            if point := state.copy.point:
                chains.setdefault(point.chain, {})[point.number] = number
        self._visit.control.step("reading the copies")
        for number, state in enumerate(self.all):
            if (point := state.copy.point) is None:
                if plain := self.open(number, path):
                    yield Source(plain, number, state.is_whole)
            elif numbers := chains.pop(point.chain, None):
                versions = Versions(tables, path, self._visit.control)
                for _ in versions.written(point):
                    yield Source(path, number, versions=versions, numbers=numbers)
        raw.remove(path)

    def open(self, number: int, plain: Path) -> Path | None:
        """As a plain database."""
        state = self.all[number]
        if state.copy.kind == "file":  # a work file of our own
            return state.copy.file
        try:
            return self._visit.repository.open(state.copy, plain).plain
        except MaintdError as error:
            if state.copy.path and not isinstance(error, BadCopyError):
                raise
            self._visit.control.check()
            if state.is_whole:
                self.unreadable.append(error.cause)
            state.is_whole = False
            return None


def _later(before: datetime, moment: datetime) -> datetime:
    """Points keep their order, whatever the clock has done."""
    return max(moment, before + timedelta(microseconds=1))


def moment_of(visit: Visit, text: str) -> datetime:
    """A time, or that of a named copy. One before all that is kept is fine here."""
    try:
        return moments.parse(text, now()) or now()
    except UsageError:
        for copy in visit.repository.choose(text):
            return copy.taken_at
        raise


def since(visit: Visit, moment: datetime) -> States:
    """From the copies here, and from those that are known to be only off-site."""
    copies = visit.repository.known("backup", "points")
    states, damage = _points(visit, [copy for copy in copies if copy.kind == "points"], moment)
    for backup in reversed([copy for copy in copies if copy.kind == "backup"]):
        if not backup.good and backup.offsite:
            backup = replace(backup, path=None, problem=None)
        if backup.good or backup.taken_at > moment:
            states.insert(_place_of(backup, states), State(backup))
    del states[: max(_last_by(states, moment), 0)]
    if not states:
        raise NotHeldError(f"There is no copy of {visit.target.path}.", "`maintd backups list` shows what there is.")
    _mark_covered(states)
    runs = history.runs(visit.target.state_home, [visit.target], limit=history.RUNS_PER_DATABASE)
    found = States(visit, states, _restarts(runs), _refills(runs, visit.record.undo))
    found.unreadable += damage
    return found


def _points(visit: Visit, chains: list[Copy], moment: datetime) -> tuple[list[State], list[str]]:
    """Back to the chain that has the moment. Of a damaged one, those before the damage count."""
    states: list[State] = []
    damage = []
    for place, copy in enumerate(chains, 1):
        points: list[Point] = []
        try:
            here = copy if copy.path and (copy.good or not copy.offsite) else visit.repository.fetched(copy)
            points += here.chain.points()
        except MaintdError as error:
            visit.control.check()
            damage.append(error.cause)
        states[:0] = [State(replace(here, point=point, taken_at=point.time)) for point in points]
        is_behind = any(earlier.taken_at > copy.taken_at for earlier in chains[place:])  # the clock was set back
        if points and points[0].time <= moment and not is_behind:
            break
    return states, damage


def _place_of(backup: Copy, states: list[State]) -> int:
    """After the point that it noted as it began, where it did: either may have been dated by a wrong clock."""
    noted = backup.manifest.last_point if backup.manifest else None
    if noted is None or any(state.copy.inherited != backup.inherited for state in states):
        return _last_by(states, backup.taken_at) + 1
    points = ((place, state.copy.serial, state.copy.point) for place, state in enumerate(states))
    return next((place for place, serial, point in points if point and (serial, point.number) > noted), len(states))


def _last_by(states: list[State], moment: datetime) -> int:
    """The number of the one that stood then, or -1."""
    return clock.standing_at([state.time for state in states], moment)


def _mark_covered(states: list[State]) -> None:
    """A backup between two points of one chain can only add rows that came and went between them."""
    points = [(number, state.copy.name) for number, state in enumerate(states) if state.copy.point]
    for (before, chain), (after, next_chain) in pairwise(points):
        for state in states[before + 1 : after] if chain == next_chain else ():
            state.is_whole = False


def _restarts(runs: list[Run]) -> list[datetime]:
    done = (run for run in runs if run.command in _STARTING_OVER and not run.exit_code)
    return [run.started_at for run in done if any(map(_started_over, run.jobs))]


def _refills(runs: list[Run], last: Undo | None) -> list[datetime]:
    """One that was killed is not among the runs, but had offered its `undo`."""
    done = [
        run.started_at for run in runs if run.command in _REFILLING and any(j.figures.get("rows") for j in run.jobs)
    ]
    return [*done, last.at] if last and last.command in _REFILLING else done


def _started_over(job: JobResult) -> bool:
    """The undoing of an undelete or a revert changes only the rows that it names."""
    return job.status is Status.OK and (job.job != "undo" or "replaced_copy" in job.figures)

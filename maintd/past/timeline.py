"""The states of a database that are kept, oldest first: its points, and the backups that add to them."""

from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Protocol

from maintd.base import units
from maintd.errors import BadCopyError, MaintdError, NotHeldError
from maintd.past.states import moment_of
from maintd.points import Chain
from maintd.points.frames import Edit
from maintd.points.log import last_in
from maintd.points.steps import Fold, Step
from maintd.repository.copy import Copy
from maintd.visit import Visit

_QUICK_BYTES = 20_000_000
"""Backups that unpack to no more than this together are read without being asked for."""


class Reader(Protocol):
    """Whoever is shown the states."""

    def tokens(self, fold: Fold, edit: Edit) -> bytes | None:
        """As `steps.Tokens`."""

    def point(self, fold: Fold, step: Step) -> None:
        """A chain's first step drops all that the chain before it held."""

    def backup(self, copy: Copy) -> None:
        """May raise BadCopyError."""


class Timeline:
    def __init__(self, visit: Visit, since: str | None, *, every_backup: bool) -> None:
        """It begins with the last state at or before `since`, a time or a copy as a person typed it."""
        self._visit = visit
        self.since = moment_of(visit, since) if since else None
        self.times: list[datetime] = []
        """Of the states that have been read."""
        self.unreadable: list[str] = []
        repository = visit.repository
        self._chains = _from(self.since, [(chain.based_by, chain) for chain in repository.chains()])
        backups = _from(self.since, [(copy.taken_at, copy) for copy in repository.copies("backup") if copy.good])
        self._has_inherited = any(copy.inherited for copy in repository.local("backup", "points"))
        """Serials order only the copies of one repository."""
        self.only_offsite = sum(copy.path is None for copy in repository.known("backup", "points"))
        """How many backups and chains only the remote has. They are not read."""
        if not (self._chains or backups):
            raise NotHeldError(
                f"This machine keeps no past of {visit.target.path}.",
                "`maintd run-now capture` stores a point, and the daemon stores one every few seconds.",
            )
        self._last_point = _last_point(self._chains[-1]) if self._chains else None
        if backups and self._points_stand_in_for(backups[0]):
            del backups[0]
        self._backups = backups if every_backup else self._worth_reading(backups)
        self.backups_not_read = len(backups) - len(self._backups)

    def _points_stand_in_for(self, backup: Copy) -> bool:
        """Whether a point lies between it and `since`, and so shows better how things stood then."""
        point = last_in(self._chains[0], self.since)[0] if self.since and self._chains else None
        return point is not None and backup.taken_at <= point.time

    def _worth_reading(self, backups: list[Copy]) -> list[Copy]:
        """A large backup takes seconds, and one between two points shows little that they do not."""
        if not self._chains:
            return backups
        each_costs = max(chain.size_bytes for chain in self._chains)  # it is compared with the points beside it
        if sum(each_costs + (copy.manifest.plain_bytes if copy.manifest else 0) for copy in backups) <= _QUICK_BYTES:
            return backups
        first, last = _first_point(self._chains[0]), self._last_point
        return [copy for copy in backups if not last or copy.taken_at > last or (self.since and copy.taken_at < first)]

    def show(self, reader: Reader) -> None:
        """What cannot be read is noted and passed over."""
        self.times, self.unreadable = [], []
        waiting = self._backups[::-1]
        held: dict[str, bytearray] = {}
        for chain in self._chains:
            self._visit.control.step("reading the points")
            fold = Fold(chain, self._visit.control)
            try:
                for step in fold.steps(partial(reader.tokens, fold)):
                    while waiting and _is_before(waiting[-1], chain, step, self._has_inherited):
                        self._show_backup(reader, waiting.pop())
                    reader.point(fold, step if step.number else step._replace(dropped=held))
                    self.times.append(step.time)
                    held = fold.trees
            except BadCopyError as error:
                self.unreadable.append(error.cause)
        while waiting:
            self._show_backup(reader, waiting.pop())

    def _show_backup(self, reader: Reader, copy: Copy) -> None:
        try:
            reader.backup(copy)
        except BadCopyError as error:
            self.unreadable.append(error.cause)
        else:
            self.times.append(copy.taken_at)

    def not_found(self, what: str, next_step: str) -> MaintdError:
        """The error for something that no state had. `what` begins its sentence."""
        cause = f"{what} {self.span()}."
        if self.unreadable:
            return BadCopyError(f"{cause} Not all could be read: {self.unreadable[0]}", next_step)
        if self.backups_not_read:
            next_step = f"--backups also reads {units.count(self.backups_not_read, 'large backup')}. {next_step}"
        return NotHeldError(cause, next_step)

    def span(self) -> str:
        """For a message."""
        if not self.times:
            return "in any copy that can be read"
        return f"from {units.when(self.times[0])} to {units.when(self.times[-1])}"


def _from(since: datetime | None, newest_first: list[tuple[datetime, Any]]) -> list[Any]:
    """Oldest first, from the last that began at or before `since`."""
    kept = []
    for place, (began_at, item) in enumerate(newest_first, 1):
        kept.append(item)
        is_behind = any(earlier > began_at for earlier, _ in newest_first[place:])  # the clock was set back
        if since and began_at <= since and not is_behind:
            break
    return kept[::-1]


def _is_before(backup: Copy, chain: Chain, step: Step, by_the_clock: bool) -> bool:
    """By the point that it noted as it began, where it did: either may have been dated by a wrong clock."""
    noted = backup.manifest.last_point if backup.manifest else None
    return backup.taken_at < step.time if by_the_clock or not noted else noted < (chain.serial, step.number)


def _first_point(chain: Chain) -> datetime:
    with suppress(BadCopyError):
        for point in chain.points():
            return point.time
    return chain.started_at


def _last_point(chain: Chain) -> datetime | None:
    with suppress(BadCopyError, OSError):
        for first in reversed(chain.segments()):
            if times := [point.time for point in chain.points(first)]:
                return times[-1]
    return None

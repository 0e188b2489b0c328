"""The one clock: the time, its stamp in a file's name, and how far it can be trusted when deciding what to delete."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec import Struct

_EPOCH = datetime.fromtimestamp(0, UTC)
_STAMP = "%Y%m%dT%H%M%SZ"
STAMP_PATTERN = r"\d{8}T\d{6}Z"
_TOLERANCE_S = 600
_DRIFT = 0.001
DOUBTED_FOR = timedelta(days=3)


def now() -> datetime:
    """A plain datetime even under a frozen clock, whose subclass msgspec would refuse to encode."""
    return _EPOCH + (datetime.now(UTC) - _EPOCH)


def stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime(_STAMP)


def from_stamp(text: str) -> datetime:
    """Raises ValueError for a date that does not exist."""
    return datetime.strptime(text, _STAMP).replace(tzinfo=UTC)


class Jump(Struct, frozen=True):
    seen_at_s: float
    by_s: float


class Reading(Struct, frozen=True):
    """The wall clock beside the time since boot, which nobody can set."""

    wall_s: float
    since_boot_s: float
    boot_id: str
    jumps: tuple[Jump, ...] = ()
    """Those that are not believed yet. The time for which the machine was off is one."""

    @property
    def doubted_s(self) -> float:
        return max(sum(jump.by_s for jump in self.jumps), 0)

    @property
    def trusted(self) -> datetime:
        """A time that has certainly come. Whatever expires is measured against this."""
        return _EPOCH + timedelta(seconds=self.wall_s - self.doubted_s)


def read(before: Reading | None) -> Reading:
    """The clock now, with the jumps that it has made since an earlier reading."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot_id = ""
    # CLOCK_BOOTTIME counts suspend, and so does CLOCK_MONOTONIC on macOS.
    since_boot_s = time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    return following(before, Reading(time.time(), since_boot_s, boot_id))


def following(before: Reading | None, after: Reading) -> Reading:
    if before is None:
        return after
    same_boot = before.boot_id == after.boot_id and after.since_boot_s >= before.since_boot_s
    passed_s = after.since_boot_s - before.since_boot_s if same_boot else after.since_boot_s
    jumps = list(before.jumps)
    by_s = leap_s = after.wall_s - before.wall_s - passed_s
    if jumps and abs(by_s + jumps[-1].by_s) < abs(by_s):  # it has come back, as after a boot with no battery
        by_s += jumps.pop().by_s
    if same_boot:  # another jump is no time in which these have stood
        jumps = [Jump(jump.seen_at_s + leap_s, jump.by_s) for jump in jumps]
    jumps = [jump for jump in jumps if abs(after.wall_s - jump.seen_at_s) < DOUBTED_FOR.total_seconds()]
    if abs(by_s) > _TOLERANCE_S + _DRIFT * passed_s:
        jumps.append(Jump(after.wall_s, by_s))
    return Reading(after.wall_s, after.since_boot_s, after.boot_id, tuple(jumps))


def standing_at(times: Sequence[datetime], moment: datetime) -> int:
    """Of states in the order of their making, the place of the one that stood as the clock passed a moment, or -1.

    A clock that was set back passes it again, or leaps over it when it is put right. The nearest in time then counts.
    Nothing says how long the last state before such a step stood, so it answers only for the minute after it.
    """

    def end_of(place: int) -> datetime:
        if place + 1 == len(times):
            return datetime.max.replace(tzinfo=UTC)
        return times[place + 1] if times[place + 1] >= times[place] else times[place] + timedelta(minutes=1)

    passed = (place for place, time_ in enumerate(times) if time_ <= moment < end_of(place))
    return max(passed, key=lambda place: (times[place], place), default=-1)

"""The oracle's memory: the clock, every state that the database has had, and which of them maintd must keep."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tests.walks.application import DAY
from tests.walks.state import State

STEP_S = 60
POINTS_KEPT_S = 7 * DAY
JUMPS_DOUBTED_S = 3 * DAY


class Clock:
    def __init__(self, start_s):
        self.wall_s, self.since_boot_s = start_s, 1_000
        self.jumps = []
        """When each was, by the time since boot, and how far."""
        self.accepted = 0
        """How many of them a person has accepted."""
        self.latest_believed_s = start_s
        self._stretches = [[start_s, start_s]]

    def passes(self, seconds):
        self.wall_s += seconds
        self.since_boot_s += seconds
        self._stretches[-1][1] = self.wall_s
        self.latest_believed_s = max(self.latest_believed_s, self.believed_s)

    def jump(self, seconds):
        self.wall_s += seconds
        self.jumps.append((self.since_boot_s, seconds))
        self._stretches.append([self.wall_s, self.wall_s])

    @property
    def believed_s(self):
        """Nothing may be deleted on the strength of a later time than this."""
        recent = sum(by for at, by in self.jumps[self.accepted :] if self.since_boot_s - at < JUMPS_DOUBTED_S)
        return self.wall_s - max(recent, 0)

    def has_shown_once(self, moment_s):
        return moment_s <= self.wall_s and sum(first <= moment_s <= last for first, last in self._stretches) == 1


@dataclass(eq=False)
class Moment:
    number: int
    wall_s: float
    state: State | None
    """None while there is no database."""
    is_point: bool = False
    backup: str | None = None
    """The file's name."""
    under_alarm: bool = False
    is_sent: bool = False
    """To the remote, if there is one."""

    @property
    def just_after_s(self):
        return self.wall_s + STEP_S / 2

    @property
    def typed(self):
        return datetime.fromtimestamp(self.just_after_s, UTC).isoformat()


class Past:
    def __init__(self, clock):
        self._clock = clock
        self.moments = []
        self.good_backups = set()
        """The names of those that are on the disk and have not rotted."""

    def note(self, state, **facts):
        self.moments.append(Moment(len(self.moments), self._clock.wall_s, state, **facts))
        return self.moments[-1]

    def is_kept(self, moment):
        """Whether maintd must have it. It may have others."""
        is_recent = self._clock.latest_believed_s - moment.wall_s < POINTS_KEPT_S
        return (moment.is_point and is_recent) or moment.backup in self.good_backups

    def nameable(self):
        """Those that a time picks: the last of their step, at a time that the clock has shown only once."""
        last = {moment.wall_s: moment for moment in self.moments}
        return [moment for moment in last.values() if self._clock.has_shown_once(moment.just_after_s)]

    def answers_for(self, asked):
        """The states that may stand for a time: none that is later, and none older than a copy that is due.

        Oldest first. The first is that copy, if there is one. If there is none, nothing shows that the clock has gone
        back since, and a later state with an earlier date may answer.
        """
        earlier = self.moments[: asked.number + 1]
        due = [moment.number for moment in earlier if self.is_kept(moment) and moment.wall_s <= asked.wall_s]
        misdated = [] if due else [m for m in self.moments[asked.number + 1 :] if m.wall_s <= asked.wall_s]
        return [moment for moment in (*earlier[max(due, default=0) :], *misdated) if moment.state]

    def answers_for_latest(self, *, alarm_stands):
        """The newest copy never expires. One that was taken under an alarm lacks history, and is not the best."""
        copies = (m for m in self.moments if (m.is_point or m.backup in self.good_backups) and not m.under_alarm)
        later = self.moments[max((moment.number for moment in copies), default=0) :]
        return [moment for moment in later if moment.state and not (alarm_stands and moment.under_alarm)]

    def since(self, first):
        return [moment for moment in self.moments[first.number :] if moment.state]

    def rewrite(self, change):
        for moment in self.moments:
            moment.state = moment.state and change(moment.state)

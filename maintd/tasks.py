"""Every task, and how the runner treats it. The routine jobs are in the order in which a run does them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    name: str
    entry: str = ""
    """Imported on use: the daemon itself only probes, and stays small. Without one, the command brings its work."""
    locks: bool = True
    """It holds the database's run lock, and so may write to the database and its record."""
    needs_file: bool = True
    weekly: bool = False
    """Part of the weekly run, and of a bare `run-now`."""
    upkeep: bool = False
    """It writes to the database, so `upkeep = false` leaves it out of a run that does not name it."""
    needs: str | None = None
    """A job that must come before it in the same run."""
    follows: str | None = None
    """It comes with that job, once the run has let go of the database and its lock."""
    persistent: bool = False
    """Retried until it works. The others wait for their next slot after a few tries."""
    replaces: bool = False
    """It puts other contents in the database's place, so a point of those is stored afterwards."""


JOBS = {
    task.name: task
    for task in (
        Task("backup", "maintd.jobs.backup:run", weekly=True, persistent=True),
        Task("prune", "maintd.jobs.prune:run", weekly=True, upkeep=True, needs="backup"),
        Task("fts", "maintd.jobs.fts:run", weekly=True, upkeep=True),
        Task("checkpoint", "maintd.jobs.checkpoint:run", weekly=True, upkeep=True),
        Task("vacuum", "maintd.jobs.vacuum:run", weekly=True, upkeep=True),
        Task("truncate", "maintd.jobs.checkpoint:truncate", weekly=True, upkeep=True),
        Task("offsite", "maintd.jobs.offsite:run", locks=False, needs_file=False, follows="backup", persistent=True),
    )
}
_OTHERS = {
    task.name: task
    for task in (
        Task("capture", "maintd.jobs.capture:run", locks=False),
        Task("verify", "maintd.jobs.verify:everything", locks=False, needs_file=False),
        Task("restore", needs_file=False, replaces=True),
        Task("restore-to", locks=False, needs_file=False),
        Task("restore-file", needs_file=False),
        Task("remove-snapshot", needs_file=False),
        Task("undo", replaces=True),
        Task("accept", needs_file=False),
    )
}
WEEKLY = tuple(name for name, task in JOBS.items() if task.weekly)
FOLLOWERS = tuple(name for name, task in JOBS.items() if task.follows)


def named(name: str) -> Task:
    """Any other command works on a file that is there, under the run lock."""
    return JOBS.get(name) or _OTHERS.get(name) or Task(name)


def with_needs(names: Iterable[str]) -> set[str]:
    return {each for name in names for each in (name, JOBS[name].needs) if each}


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    wanted = set(names)
    return tuple(name for name in JOBS if name in wanted)

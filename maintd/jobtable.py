"""Every routine job, in the order in which a run does them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    entry: str
    """Imported on use: the daemon itself only probes, and stays small."""
    weekly: bool = True
    """Part of the weekly run, and of a bare `run-now`."""
    needs: str | None = None
    """A job that must come before it in the same run."""
    follows: str | None = None
    """It comes with that job, once the run has let go of the database and its lock."""
    persistent: bool = False
    """Retried until it works. The others wait for their next slot after a few tries."""


TABLE = {
    row.name: row
    for row in (
        Row("backup", "maintd.jobs.backup:run", persistent=True),
        Row("prune", "maintd.jobs.prune:run", needs="backup"),
        Row("fts", "maintd.jobs.fts:run"),
        Row("checkpoint", "maintd.jobs.checkpoint:run"),
        Row("vacuum", "maintd.jobs.vacuum:run"),
        Row("truncate", "maintd.jobs.checkpoint:truncate"),
        Row("offsite", "maintd.repository.offsite:run", weekly=False, follows="backup", persistent=True),
    )
}
WEEKLY = tuple(name for name, row in TABLE.items() if row.weekly)
FOLLOWERS = tuple(name for name, row in TABLE.items() if row.follows)


def with_needs(names: Iterable[str]) -> set[str]:
    return {each for name in names for each in (name, TABLE[name].needs) if each}


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    wanted = set(names)
    return tuple(name for name in TABLE if name in wanted)

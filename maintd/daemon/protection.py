"""Whether the databases are protected, as `status`, `doctor` and `install` say it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from maintd.base import units
from maintd.config.settings import Target
from maintd.daemon.overview import Overview
from maintd.doctor.system import Advice
from maintd.model import Problem
from maintd.report.problems import sentence

_LOOKED_AT_AGAIN = ("damage", "repair_failed", "history_missing", "unsafe_holder", "surroundings", "low_disk")
"""The doctor makes these checks anew."""
_CHECKS = {
    "backup_overdue": "copies",
    "bad_copy": "copies",
    "points_behind": "copies",
    "rows_vanished": "copies",
    "files_unsaved": "copies",
    "notes_lost": "copies",
    "unwatched": "daemon",
    "daemon_died": "daemon",
    "not_probed": "daemon",
    "settings_rejected": "daemon",
    "unit_outdated": "daemon",
    "settings_unusual": "settings",
    "clock": "clock",
    "alerts_undelivered": "alerts",
}


def verdict(databases: Sequence[Overview]) -> str:
    """Such as "8 of 8 protected, 1 of 8 off-site, no alerts set"."""
    total = len(databases)
    protected = sum(database.protected and database.watched for database in databases)
    parts = [f"{protected} of {total} protected"]
    if unwatched := sum(database.protected and not database.watched for database in databases):
        parts.append(f"{unwatched} backed up but not watched")
    parts.append(f"{sum(database.offsite for database in databases)} of {total} off-site")
    alerted = sum(database.alerts for database in databases)
    if alerted in (0, total):
        parts.append("alerts set" if alerted else "no alerts set")
    else:
        parts.append(f"alerts set for {alerted}")
    return ", ".join(parts)


def advice(target: Target, seen: Overview) -> list[Advice]:
    """The doctor's lines on it. Whatever makes `status` fail is a problem here too."""
    standing = [problem for problem in seen.problems if problem.kind not in _LOOKED_AT_AGAIN]
    found = [
        Advice(_check_of(problem), "problem", sentence(problem), f"Run `{problem.command}`.")
        for problem in standing
        if problem.job != "probe"
    ]
    failing = {item.check for item in found}
    return [*(item for item in _of_the_set_up(target, seen) if item.check not in failing), *found]


def _check_of(problem: Problem) -> str:
    return "offsite" if "offsite" in problem.job else _CHECKS.get(problem.kind, "jobs")


def _of_the_set_up(target: Target, seen: Overview) -> Iterator[Advice]:
    if seen.last_backup_at and seen.copies_in:
        said = f"The last backup is of {units.when(seen.last_backup_at)}, in {seen.copies_in}."
        if lie_beside(seen):
            remedy = "They would be deleted with that folder. Set backup.dir to another place."
            yield Advice("copies", "warning", said, remedy)
        else:
            yield Advice("copies", "ok", said)
    if not seen.watched:
        remedy = "Run `maintd install`, unless cron runs maintd for it."
        yield Advice("daemon", "warning", "No daemon watches it, so nothing is copied or checked by itself.", remedy)
    else:
        yield Advice("daemon", "ok", "The daemon watches it.")
    if seen.offsite:
        yield Advice("offsite", "ok", "The remote has a backup of it.")
    elif target.backup.offsite:
        yield Advice("offsite", "warning", "No backup has reached the remote yet.", "Run `maintd run-now backup`.")
    else:
        remedy = "`maintd config offsite REMOTE` sets up a copy elsewhere."
        yield Advice("offsite", "warning", "Every copy is on this machine, and would be lost with it.", remedy)
    if seen.alerts:
        yield Advice("alerts", "ok", "Alerts are set. `maintd alerts test` tries them.")
    else:
        yield Advice("alerts", "warning", "Nobody is told when something goes wrong.", "Set alerts.urls.")


def lie_beside(seen: Overview) -> bool:
    """Whether the copies would go with the application's folder."""
    folder = Path(seen.path).parent
    if seen.copies_in is None or Path.home().is_relative_to(folder):
        return False
    return Path(seen.copies_in).resolve().is_relative_to(folder)

"""What needs a person's attention. Status, alerts and metrics all ask here, so they cannot disagree."""

import shlex
from collections.abc import Iterator
from datetime import datetime, timedelta

from maintd import tasks
from maintd.base import clock, units
from maintd.config import cron
from maintd.config.hints import command as command
from maintd.config.settings import Target
from maintd.errors import Exit
from maintd.model import Health, Problem, Status
from maintd.report.status import DatabaseStatus, Measures

KINDS = (
    "damage",
    "repair_failed",
    "history_missing",
    "unsafe_holder",
    "job_failed",
    "job_deferred",
    "backup_overdue",
    "low_disk",
    "bad_copy",
    "surroundings",
    "points_behind",
    "rows_vanished",
    "files_unsaved",
    "notes_lost",
    "settings_rejected",
    "settings_unusual",
    "clock",
)
ROUTINE = ("probe", "check", "run", *tasks.JOBS)
"""Jobs that come round again. The failure of a one-off command was seen by whoever typed it."""
BACKUP_GRACE = timedelta(hours=6)
LONGEST_DEFERRAL = timedelta(days=13)
"""Reached at the third weekly run in a row."""
LONGEST_BLIND = timedelta(hours=1)
_LONGEST_BEHIND = {"local": timedelta(minutes=5), "offsite": timedelta(minutes=15)}
LARGE_JUMP = timedelta(days=30)
"""The time for which a machine was off counts as a jump too, so a smaller one puts off deleting without a word."""
_CLOCK_SLACK = timedelta(hours=1)
SPARE_BYTES = 256_000_000
UNERASED = "forget:"
"""With a session's id, the name of the trouble that `forget` leaves until a run of it has reached everything."""


def sentence(problem: Problem) -> str:
    return f"{problem.title[:1].upper()}{problem.title[1:]}. {problem.detail}".strip()


def find(target: Target, db_status: DatabaseStatus, at: datetime) -> list[Problem]:
    """The gravest first."""
    return [
        *_health(target, db_status),
        *_deletions(target, db_status.measures),
        *_points(target, db_status, at),
        *_jobs(target, db_status, at),
        *_backup(target, db_status.measures, at),
        *_disk(target, db_status),
        *_found_by_others(target, db_status),
        *_doubts(target, db_status, at),
    ]


def _health(target: Target, db_status: DatabaseStatus) -> Iterator[Problem]:
    if db_status.diagnosis is None:
        return
    found = f"{db_status.diagnosis.summary().rstrip('.')}."
    match db_status.diagnosis.health:
        case Health.DAMAGED:
            repair = db_status.jobs.get("repair")
            failed = repair and repair.status is Status.FAILED and repair.exit_code is not Exit.BUSY
            if repair and failed and repair.at >= (db_status.health_since or repair.at):
                yield Problem("repair_failed", "repair failed", repair.summary, command(target, "repair"))
            yield Problem("damage", "the database is damaged", found, command(target, "repair"))
        case Health.HISTORY_MISSING:
            yield _history_missing(target, found)
        case Health.UNSAFE_HOLDER:
            yield Problem("unsafe_holder", "a process holds the database unsafely", found, command(target, "doctor"))


def _history_missing(target: Target, found: str) -> Problem:
    detail = (
        f"{found} The copies from before are kept, and new ones are still taken. A restore returns to the last state "
        f"before the loss. If the loss was intended, run `{command(target, 'accept')}` instead."
    )
    return Problem("history_missing", "history is missing", detail, command(target, "restore"))


def _deletions(target: Target, measures: Measures) -> Iterator[Problem]:
    for name, pin in measures.deletions.items():
        what = "; ".join(map(str, pin.falls[:3])) or "a table lost most of its rows"
        seen = f"The backup of {units.when(pin.seen_at)} showed that" if pin.seen_at else "It seems that"
        detail = (
            f"{seen} {what}, and maintd did not prune them. Backups go on, and {name} is kept. "
            f"If that was intended, or once the rows are back, run `{command(target, 'accept')}`."
        )
        yield Problem("rows_vanished", "rows have vanished", detail, command(target, f"diff {shlex.quote(name)}"), name)


def _points(target: Target, db_status: DatabaseStatus, at: datetime) -> Iterator[Problem]:
    hold, said = db_status.measures.hold, db_status.unhealthy or db_status.probe_fails
    missing = db_status.measures.history_missing or (hold and hold.about == "history" and hold.reason)
    if missing and not db_status.unhealthy:
        yield _history_missing(target, f"{missing[:1].upper()}{missing[1:]}.")
    elif hold and not db_status.unhealthy:
        way_out = f"No new points are stored. To go on from the database as it is, run `{command(target, 'accept')}`."
        yield Problem(
            "damage", "the database is damaged", f"{hold.reason.rstrip('.')}. {way_out}", command(target, "restore")
        )
    for place, seen in db_status.measures.points.items() if target.schedule.capture_s else ():
        never_could = seen.kind == "refused" and seen.current_at is None
        if not (seen.trouble and seen.since) or never_could or (place == "local" and (hold or said)):
            continue
        if at - seen.since >= _LONGEST_BEHIND[place]:
            behind = units.span((at - (seen.current_at or seen.since)).total_seconds())
            title = f"the {'off-site ' if place == 'offsite' else ''}points are {behind} behind"
            yield Problem("points_behind", title, seen.trouble, command(target, "run-now capture"), place)


def missing(target: Target, kind: str) -> Problem:
    let_go = command(target, "remove" if target.listed else "accept")
    detail = f"If its disk is not mounted, mount it. If it is meant to be gone, run `{let_go}`."
    return Problem(kind, "the database is not there", detail, command(target, "restore"), "file")


def _jobs(target: Target, db_status: DatabaseStatus, at: datetime) -> Iterator[Problem]:
    outcomes = {job: db_status.jobs[job] for job in ROUTINE if job in db_status.jobs}
    in_vain = [job for job in outcomes if db_status.measures.is_missing and outcomes[job].exit_code is Exit.USAGE]
    if in_vain:
        yield missing(target, "job_failed")
    for job, outcome in outcomes.items():
        if job in in_vain or outcome.status in (Status.OK, Status.SKIPPED):
            continue
        # Damage is one problem, however many jobs it stops.
        row, is_remote = tasks.JOBS.get(job), job in tasks.FOLLOWERS
        if outcome.exit_code is Exit.ATTENTION or (is_remote and not target.backup.offsite):
            continue
        again = command(target, f"run-now {row.follows or job}" if row else "doctor")
        if outcome.exit_code is not Exit.BUSY and (outcome.status is Status.FAILED or is_remote):
            yield Problem("job_failed", f"{job} failed", outcome.summary, again, job)
        elif job == "vacuum" and outcome.exit_code is Exit.OK:
            continue  # it waits for its moment, and meanwhile the free pages are used again
        elif outcome.at - outcome.since >= (LONGEST_BLIND if job == "probe" else LONGEST_DEFERRAL):
            title = f"{job} has been deferred for {units.span((at - outcome.since).total_seconds())}"
            yield Problem("job_deferred", title, outcome.summary, again, job)


def _backup(target: Target, measures: Measures, at: datetime) -> Iterator[Problem]:
    lines = [line for line in (target.schedule.backup, target.schedule.maintain) if line]
    if not lines:
        return
    if measures.backup_at is None:
        yield Problem("backup_overdue", "there is no backup", "", command(target, "run-now backup"))
    elif at > min(cron.next_slot(line, target.schedule.timezone, measures.backup_at) for line in lines) + BACKUP_GRACE:
        detail = f"The last good one is {units.span((at - measures.backup_at).total_seconds())} old."
        yield Problem("backup_overdue", "a backup is overdue", detail, command(target, "run-now backup"))


def _disk(target: Target, db_status: DatabaseStatus) -> Iterator[Problem]:
    measures = db_status.measures
    # A repair needs a raw copy and a working copy. The margin keeps a disk near the line from alerting over and over.
    wanted = (2 * measures.size_bytes + SPARE_BYTES) * (1.2 if "low_disk" in db_status.problems else 1)
    if measures.free_bytes is not None and measures.free_bytes < wanted:
        detail = f"{units.size(measures.free_bytes)} is free; backups and repairs want {units.size(wanted)}."
        yield Problem("low_disk", "disk space is low", detail, command(target, "doctor"))


def _found_by_others(target: Target, db_status: DatabaseStatus) -> Iterator[Problem]:
    if bad := db_status.measures.bad_copies:
        detail = f"{', '.join(bad[:3])} cannot be used. Take a fresh backup or point; replace or delete a bad archive."
        again = command(target, "backups verify --heal" if target.backup.offsite else "backups verify")
        yield Problem("bad_copy", "a stored copy is bad", detail, again)
    earlier = (_as_released(target, check, text) for check, text in db_status.troubles.items())
    for problem in (*db_status.raised.values(), *earlier):
        if target.backup.offsite or problem.job != "verify_offsite":
            yield problem


def _doubts(target: Target, db_status: DatabaseStatus, at: datetime) -> Iterator[Problem]:
    """What puts off deleting. Copying goes on."""
    measures, accept = db_status.measures, command(target, "accept")
    if measures.notes_lost:
        detail = "No old copy is removed meanwhile, since any of them may have been kept for a reason."
        yield Problem("notes_lost", "the notes on the copies cannot be read", detail, accept)
    if measures.usual_file and db_status.ran_unusually:
        detail = (
            f"The copies were taken under {measures.usual_file}, which is not in force now, and nothing that it keeps "
            f"is deleted. Put that file back, or give it to --config. If these settings are meant, run `{accept}`."
        )
        title = "maintd has run without its usual settings"
        yield Problem("settings_unusual", title, detail, command(target, "config show"))
    if measures.doubted_s >= LARGE_JUMP.total_seconds():
        detail = (
            f"Or the machine was off for that long. For {clock.DOUBTED_FOR.days} days nothing is deleted because of "
            f"it. If the time is not {units.when(at)}, set the clock. If it is, wait, or run `{accept}`."
        )
        yield Problem("clock", f"the clock has jumped {units.span(measures.doubted_s)} ahead", detail, "date", "ahead")
    if measures.backup_at and measures.backup_at > at + _CLOCK_SLACK:
        detail = (
            f"It is dated {units.when(measures.backup_at)}, so the clock was wrong then or is now, and a late backup "
            "would not be noticed. See that the clock is right, and take another."
        )
        yield Problem("clock", "the last backup is from the future", detail, command(target, "run-now backup"), "back")


def _as_released(target: Target, check: str, text: str) -> Problem:
    """One that an earlier release stored."""
    if check.startswith(UNERASED):
        return unerased(target, check.removeprefix(UNERASED), text)
    if check.startswith("verify"):
        again = command(target, "backups verify --offsite --drill")
        return Problem("bad_copy", "a verification failed", text, again, check)
    return Problem("surroundings", "the doctor has found a problem", text, command(target, "doctor"), check)


def unerased(target: Target, session: str, detail: str) -> Problem:
    again = command(target, shlex.join(["forget", "--session", session]))
    return Problem("job_failed", "a conversation is not wholly erased", detail, again, UNERASED + session)

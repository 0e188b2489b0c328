"""What is due. It follows from the clock and the history alone, so a slot slept through is like any other."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta

from maintd import tasks
from maintd.config import cron
from maintd.config.settings import Schedule, Target
from maintd.errors import Exit
from maintd.model import JobResult, Run, Status
from maintd.report.status import DatabaseStatus, Retry

FIRST_RETRY = timedelta(minutes=5)
FIRST_RETRY_DEFERRED = timedelta(hours=1)
SLOWEST_RETRY = timedelta(hours=6)
MAX_RETRIES = 4
PERSISTENT = tuple(name for name, row in tasks.JOBS.items() if row.persistent)
CLOCK_SLACK = timedelta(hours=1)


@dataclass(frozen=True)
class Work:
    reason: str
    """The line of the schedule, "retry", "waiting", "check" or "repair"."""
    jobs: tuple[str, ...] = ()


REPAIR = Work("repair")
CHECK = Work("check")
VERIFY = Work("verify")
BACKUP = Work("backup", ("backup",))
FILL = Work("waiting", ("fts",))
VACUUM = Work("waiting", ("vacuum", "truncate"))


def begin(db_status: DatabaseStatus, at: datetime) -> None:
    """Give each line of the schedule a point to count from."""
    # Somebody who ran the weekly jobs by hand or from cron is caught up from there.
    last_weekly = db_status.jobs.get(tasks.WEEKLY[-1])
    db_status.slots.setdefault("maintain", last_weekly.at if last_weekly else at)
    db_status.slots.setdefault("verify", at)
    # A time left by a clock that was wrong would silence the schedule until that time came.
    db_status.slots = {name: at if served > at + CLOCK_SLACK else served for name, served in db_status.slots.items()}


def back_up_at_once(db_status: DatabaseStatus) -> None:
    """As at the daemon's first start."""
    db_status.slots.pop("backup", None)


def needs_beginning(db_status: DatabaseStatus, at: datetime) -> bool:
    return not {"maintain", "verify"} <= db_status.slots.keys() or max(db_status.slots.values()) > at + CLOCK_SLACK


def next_slots(schedule: Schedule, db_status: DatabaseStatus, at: datetime) -> dict[str, datetime]:
    """When each line is next due. A time in the past is a slot to catch up."""
    lines = {"maintain": schedule.maintain, "backup": schedule.backup}
    slots = {
        name: cron.next_slot(line, schedule.timezone, db_status.slots.get(name, at))
        for name, line in lines.items()
        if line
    }
    if slots and "backup" not in db_status.slots:
        slots["backup"] = at
    if schedule.verify:
        slots["verify"] = cron.next_slot(schedule.verify, schedule.timezone, db_status.slots.get("verify", at))
    return slots


def due(schedule: Schedule, db_status: DatabaseStatus, at: datetime) -> Work | None:
    for name, slot in next_slots(schedule, db_status, at).items():
        if slot <= at and name == "verify":
            return VERIFY
        if slot <= at:
            return Work(name, tasks.WEEKLY if name == "maintain" else ("backup",))
    ripe = {job for job, retry in pending_retries(db_status).items() if not at < retry.at <= at + 2 * SLOWEST_RETRY}
    verify = VERIFY if "verify" in ripe else None
    if db_status.unhealthy:
        ripe.intersection_update(tasks.FOLLOWERS)
    ripe = tasks.with_needs(tasks.in_order(ripe))
    jobs = tuple(job for job in tasks.in_order(ripe) if tasks.JOBS[job].follows not in ripe)
    return Work("retry", jobs) if jobs else verify


def destination_of(target: Target) -> str:
    """A digest, since the address may hold a secret. Empty without a remote."""
    where = ascii((target.backup.offsite, sorted(target.backup.encrypt_to)))
    return hashlib.sha256(where.encode()).hexdigest()[:12] if target.backup.offsite else ""


def is_new_destination(target: Target, db_status: DatabaseStatus) -> bool:
    """A new remote or key does not wait for the night."""
    takes_backups = bool(target.schedule.backup or target.schedule.maintain)
    return takes_backups and destination_of(target) not in ("", db_status.destination)


def pending_retries(db_status: DatabaseStatus) -> dict[str, Retry]:
    """Those that no run, by hand or otherwise, has made needless."""
    done = {job: outcome.last_ok_at for job, outcome in db_status.jobs.items() if outcome.last_ok_at}
    return {job: retry for job, retry in db_status.retries.items() if job not in done or done[job] <= retry.set_at}


def settle(db_status: DatabaseStatus, work: Work, run: Run, at: datetime) -> None:
    """Mark the slot as served, and plan another try for what did not get done."""
    if work == VERIFY:
        _settle_verify(db_status, run, at)
        return
    if work.reason != "retry":
        db_status.slots |= dict.fromkeys((work.reason, "backup"), run.started_at)
    results = {result.job: result for result in run.jobs}
    for job in {*work.jobs, *results.keys() & tasks.FOLLOWERS}:
        earlier = db_status.retries.pop(job, None)
        count = earlier.count + 1 if earlier and work.reason == "retry" else 0
        wait = _first_wait(job, results.get(job), run)
        if wait and (count < MAX_RETRIES or job in PERSISTENT):
            db_status.retries[job] = _retry(wait, count, at)


def _settle_verify(db_status: DatabaseStatus, run: Run, at: datetime) -> None:
    """One that was cut short is tried again. One that found a bad copy would only read everything to find it again."""
    db_status.slots["verify"] = run.started_at
    earlier = db_status.retries.pop("verify", None)
    count = earlier.count + 1 if earlier else 0
    cut_short = any(not result.finished for result in run.jobs)
    if run.exit_code is not Exit.OK and cut_short and count < MAX_RETRIES:
        db_status.retries["verify"] = _retry(FIRST_RETRY_DEFERRED, count, at)


def _retry(first_wait: timedelta, count: int, at: datetime) -> Retry:
    return Retry(at + min(first_wait * (1 << 2 * min(count, 5)), SLOWEST_RETRY), count, at)


def _first_wait(job: str, result: JobResult | None, run: Run) -> timedelta | None:
    if result is None:
        # The run ended before it came to this job.
        return None if run.exit_code is Exit.OK else FIRST_RETRY
    if result.status in (Status.OK, Status.SKIPPED):
        return None
    if result.exit_code is not Exit.OK or job in tasks.FOLLOWERS:
        return FIRST_RETRY
    # Pruning holds back when it doubts the clock or the backup, and an hour settles neither.
    return None if job == "prune" else FIRST_RETRY_DEFERRED

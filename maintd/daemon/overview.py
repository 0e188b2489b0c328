"""All that `status` says about one database, gathered without opening it."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta

from msgspec import Struct

from maintd import state
from maintd.base import units
from maintd.base.clock import now
from maintd.config.secrets import mask
from maintd.config.settings import Target
from maintd.control import Control
from maintd.daemon import installation, reach, schedule
from maintd.daemon.presence import Presence
from maintd.daemon.reach import Reach
from maintd.errors import MaintdError
from maintd.model import Health, Problem, Run, Status
from maintd.report import alerts, history, problems, publisher
from maintd.report.status import DatabaseStatus
from maintd.repository.folder import Folder
from maintd.repository.lag import Lag

SETTLING = timedelta(hours=1)
"""How long a daemon may go without a verdict before that is a problem."""
NO_THREAT = (*alerts.MILD, "settings_rejected", "alerts_undelivered", "unit_outdated")
"""Problems in spite of which the database is sound and is being copied."""


class Points(Struct, kw_only=True):
    interval_s: float | None
    """As configured. None is "never"."""
    first_at: datetime | None
    size_bytes: int
    local: Lag | None
    offsite: Lag | None


class Overview(Struct, kw_only=True):
    database: str
    path: str
    health: Health | None
    checked_at: datetime | None
    size_bytes: int
    growth_bytes: int | None
    growth_since: datetime | None
    last_backup_at: datetime | None
    last_backup_bytes: int
    last_run: Run | None
    watched: bool
    """Whether a living daemon manages it."""
    next_runs: dict[str, datetime]
    deferred: dict[str, str]
    problems: list[Problem]
    points: Points | None = None
    reach: Reach | None = None
    protected: bool = False
    """It has a good copy, and no problem that threatens it or its copying."""
    offsite: bool = False
    """The remote has a backup of it, and nothing is known to be wrong there."""
    alerts: bool = False
    copies_in: str | None = None
    search_rows_left: int | None = None
    """Set while search is being filled in: how many older rows it may not find yet."""


def gather(target: Target, daemon: Presence) -> Overview:
    at, db_status = now(), history.db_status(target)
    db_status.note_measures(publisher.measure(target), at)
    # The history may have been lost, or be out of date because it cannot be written.
    recorded = state.load(target).diagnosis
    if recorded and (db_status.diagnosis is None or not (recorded.healthy or db_status.unhealthy)):
        db_status.diagnosis = recorded
    watched = daemon.alive and target.key in daemon.databases
    found = _around(target, db_status, daemon, at)
    found += [one for one in problems.find(target, db_status, at) if one != problems.missing(target, "job_failed")]
    points, reached = _points(target, db_status), reach.gather(target, db_status)
    has_copy = bool(db_status.measures.backup_at or points.first_at)
    if not has_copy and all(problem.kind != "backup_overdue" for problem in found):  # no schedule asks for one
        found.append(Problem("backup_overdue", "there is no backup", "", problems.command(target, "run-now backup")))

    next_runs = schedule.next_slots(target.schedule, db_status, at) if watched else {}
    if watched and (retries := schedule.pending_retries(db_status)):
        next_runs["retry"] = min(retry.at for retry in retries.values())
    oldest = next((sample for sample in db_status.sizes if at - sample[0] >= timedelta(hours=1)), None)
    runs = history.runs(target.state_home, [target], limit=50)
    return Overview(
        database=target.name,
        path=str(target.path),
        health=db_status.diagnosis.health if db_status.diagnosis else None,
        checked_at=db_status.diagnosis.checked_at if db_status.diagnosis else None,
        size_bytes=db_status.measures.size_bytes,
        growth_bytes=db_status.measures.size_bytes - oldest[1] if oldest else None,
        growth_since=oldest[0] if oldest else None,
        last_backup_at=db_status.measures.backup_at,
        last_backup_bytes=db_status.measures.backup_bytes,
        last_run=next((run for run in runs if run.command != "probe"), None),
        watched=watched,
        next_runs=dict(sorted(next_runs.items(), key=lambda item: item[1])),
        deferred={
            job: outcome.summary
            for job, outcome in db_status.jobs.items()
            if outcome.status is Status.DEFERRED and job in problems.ROUTINE and job != "probe"
        },
        problems=found,
        points=points,
        reach=reached,
        protected=has_copy and all(problem.kind in NO_THREAT for problem in found),
        offsite=bool(reached.offsite_backups) and not any(map(_is_about_the_remote, found)),
        alerts=target.alerts.are_set,
        copies_in=_place(target),
        search_rows_left=recorded.search_rows_left if recorded else None,
    )


def _is_about_the_remote(problem: Problem) -> bool:
    return problem.job in ("offsite", "verify_offsite")


def _place(target: Target) -> str | None:
    with suppress(OSError, MaintdError):
        if (repository := Folder(target, Control())).exists:
            return str(repository.folder)
    return None


def _points(target: Target, db_status: DatabaseStatus) -> Points:
    lags = db_status.measures.points
    points = Points(
        interval_s=target.schedule.capture_s,
        first_at=None,
        size_bytes=0,
        local=lags.get("local"),
        offsite=lags.get("offsite"),
    )
    with suppress(OSError, MaintdError):
        log = Folder(target, Control()).points
        if chains := log.chains():
            points.first_at = chains[0].based_by
            points.size_bytes = sum(chain.size_bytes for chain in chains)
            if points.local is None and (newest := log.newest()):  # the state folder was lost
                points.local = Lag(current_at=newest.time)
    return points


def _around(target: Target, db_status: DatabaseStatus, daemon: Presence, at: datetime) -> list[Problem]:
    """What no run can report, because the trouble is that nothing runs or that nobody is told."""
    found = []
    if db_status.measures.is_missing:
        found.append(problems.missing(target, "missing"))
    found += _of_the_daemon(target, daemon)
    if target.key in daemon.databases and daemon.started_at:
        last = max(
            daemon.started_at, db_status.diagnosis.checked_at if db_status.diagnosis else db_status.first_seen_at
        )
        if daemon.died:
            found.append(Problem("daemon_died", "the daemon ended without being stopped", "", _install(target)))
        elif at - last > SETTLING + timedelta(seconds=2 * target.schedule.probe_s):
            title = f"no probe has reached a verdict for {units.span((at - last).total_seconds())}"
            found.append(Problem("not_probed", title, "", problems.command(target, "doctor")))
    if waiting := [alert for alert in db_status.outbox if alert.attempts > 1 and target.alerts.are_set]:
        title = f"{units.count(len(waiting), 'alert')} could not be delivered"
        found.append(Problem("alerts_undelivered", title, "", problems.command(target, "alerts test")))
    elif failed := alerts.failed_test(target, db_status):
        title = f"a test alert did not reach {', '.join(map(mask, failed))}"
        found.append(Problem("alerts_undelivered", title, "", problems.command(target, "alerts test")))
    return found


def _of_the_daemon(target: Target, daemon: Presence) -> Iterator[Problem]:
    """With neither a daemon nor its unit, cron may do the work, and only an overdue backup shows that it does not."""
    if target.ad_hoc and target.key not in daemon.databases:
        return
    manager, again = installation.installed(), _install(target)
    if daemon.alive and daemon.started_at and target.key not in daemon.databases:
        detail = "It was started with other options or another configuration file, or has not read this one yet."
        yield Problem("unwatched", "the daemon does not manage this database", detail, again)
    elif manager and not (daemon.alive or daemon.died):
        yield Problem("unwatched", "the daemon is installed, and is not running", "", again)
    elif manager and not manager.system and daemon.alive and not installation.lingers():
        linger = f"sudo loginctl enable-linger {installation.login()}"
        yield Problem("unwatched", "the daemon will stop when you log out", "", linger, "linger")
    if manager and target.stop_command and manager.has_sandbox:
        detail = "`stop_command` and `start_command` would inherit its sandbox, and can fail there."
        yield Problem("unit_outdated", "the unit is older than the settings", detail, again)


def _install(target: Target) -> str:
    manager, command = installation.installed(), problems.command(target, "install")
    return f"sudo {command} --system" if manager and manager.system else command

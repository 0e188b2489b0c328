"""All that `status` says about one database, gathered without opening it."""

import os
from contextlib import suppress
from datetime import datetime, timedelta

from msgspec import Struct

from maintd import state
from maintd.base import units
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.control import Control
from maintd.daemon import reach, schedule
from maintd.daemon.presence import Presence
from maintd.daemon.reach import Reach
from maintd.errors import MaintdError
from maintd.model import Health, Run, Status
from maintd.report import history, problems, publisher
from maintd.report.problems import Problem
from maintd.report.status import DatabaseStatus
from maintd.repository.folder import Folder
from maintd.repository.lag import Lag

SETTLING = timedelta(hours=1)
"""How long a daemon may take over its first backup, or go without a verdict, before that is a problem."""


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


def gather(target: Target, daemon: Presence) -> Overview:
    at, db_status = now(), history.db_status(target)
    db_status.note_measures(publisher.measure(target), at)
    # The history may have been lost, or be out of date because it cannot be written.
    recorded = state.load(target).diagnosis
    if recorded and (db_status.diagnosis is None or not (recorded.healthy or db_status.unhealthy)):
        db_status.diagnosis = recorded
    watched = daemon.alive and target.key in daemon.databases
    found = [*_around(target, db_status, daemon, at), *problems.find(target, db_status, at)]
    if watched and daemon.started_at and at - max(daemon.started_at, db_status.first_seen_at) < SETTLING:
        found = [problem for problem in found if problem.kind != "backup_overdue" or db_status.measures.backup_at]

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
        points=_points(target, db_status),
        reach=reach.gather(target, db_status),
    )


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
    if not os.access(target.path, os.F_OK):
        found.append(Problem("missing", "the database is not there", "", problems.command(target, "restore")))
    if target.key in daemon.databases and daemon.started_at:
        last = max(
            daemon.started_at, db_status.diagnosis.checked_at if db_status.diagnosis else db_status.first_seen_at
        )
        if daemon.died:
            found.append(Problem("daemon_died", "the daemon ended without being stopped", "", "maintd install"))
        elif at - last > SETTLING + timedelta(seconds=2 * target.schedule.probe_s):
            title = f"no probe has reached a verdict for {units.span((at - last).total_seconds())}"
            found.append(Problem("not_probed", title, "", problems.command(target, "doctor")))
    if waiting := [alert for alert in db_status.outbox if alert.attempts > 1 and target.alerts.urls]:
        title = f"{units.count(len(waiting), 'alert')} could not be delivered"
        found.append(Problem("alerts_undelivered", title, "", "maintd alerts test"))
    return found

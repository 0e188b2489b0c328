"""One finished run, passed on to the history, the log, alerts, metrics and the heartbeat."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

import structlog

from maintd import state
from maintd.base import files
from maintd.base.clock import now
from maintd.config.secrets import mask
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import Exit, MaintdError
from maintd.model import Run
from maintd.report import alerts, delivery, history, problems
from maintd.report.status import DatabaseStatus, Measures
from maintd.repository import lag, pins
from maintd.repository.folder import Folder
from maintd.repository.notes import Notes

HEARTBEAT_GAP = timedelta(seconds=50)

log = structlog.get_logger()
_failing: set[tuple[Path, str]] = set()
"""What has been complained about, so that a lasting fault is logged once and not at every probe."""


def measure(target: Target) -> Measures:
    """The figures that need no connection. What cannot be seen counts as absent."""
    measures, repository = Measures(is_missing=not os.access(target.path, os.F_OK)), Folder(target, Control())
    with suppress(OSError, MaintdError):
        measures.size_bytes = files.size_of(target.path) + files.size_of(Path(f"{target.path}-wal"))
        measures.free_bytes = min(files.free_bytes(target.path), files.free_bytes(repository.folder))
    with suppress(OSError, MaintdError):
        if backup := repository.newest_backup():
            measures.backup_at, measures.backup_bytes = backup.taken_at, backup.size_bytes
        noted = repository.observe(record=False)
        measures.bad_copies = _bad_copies(repository, noted, measures.backup_at)
        measures.deletions, measures.hold = pins.deletions(repository), noted.captures_stopped
        measures.history_missing = noted.missing.reason if noted.missing else None
        measures.notes_lost = noted.lost
        measures.doubted_s = noted.clock.doubted_s if noted.clock else 0
        if noted.usual and noted.usual.rules != repository.usual().rules:
            measures.usual_file = noted.usual.file
    places: list[lag.Place] = ["local", "offsite"] if target.backup.offsite else ["local"]
    measures.points = {place: seen for place in places if (seen := lag.read(target, place))}
    return measures


def _bad_copies(repository: Folder, noted: Notes, backup_at: datetime | None) -> list[str]:
    """Those that nothing has made up for. They are listed only if a note says so: this goes with every probe."""
    if not any(note.problem for note in noted.copies.values()):
        return []
    bad, newest_chain = [], repository.local("points")[:1]
    for copy in repository.local():
        if (failed_at := noted.of(copy.key).failed_at) is None or (copy.kind == "points" and copy not in newest_chain):
            continue
        if copy.kind != "backup" or backup_at is None or failed_at > backup_at:
            bad.append(copy.name)
    return bad


def publish(target: Target, run: Run | None) -> None:
    with structlog.contextvars.bound_contextvars(database=target.name), _guarded(target, "history"):
        # A mistyped --db is not a database to remember, or to wake anybody for.
        if target.ad_hoc and run and run.exit_code is Exit.USAGE and not history.db_status(target).diagnosis:
            return
        db_status, heartbeat_due = _record(target, run)
        if target.alerts.are_set:
            with _guarded(target, "alerts"):
                alerts.send_due(target, db_status)
        if target.metrics.textfile:
            with _guarded(target, "metrics"):
                from maintd.report import metrics

                metrics.write_textfile(target.metrics.textfile, target.state_home, db_status)
        if heartbeat_due and (url := target.alerts.heartbeat_url):
            with _guarded(target, "heartbeat"):
                if (result := delivery.ping(url)) != delivery.SENT:
                    raise MaintdError(f"No heartbeat was sent to {mask(url)}: {result}.")


def _record(target: Target, run: Run | None) -> tuple[DatabaseStatus, bool]:
    at = now()
    # Measured before the history is locked: a hung backup folder must not hold up the other databases.
    measures = measure(target)
    incident_open = True
    with suppress(OSError, MaintdError):
        incident_open = state.load(target).incident is not None

    def change(db_status: DatabaseStatus) -> Run | None:
        changed = run is not None and db_status.absorb(run, incident_open=incident_open)
        if run and changed:
            _log_change(db_status, run)
        db_status.note_measures(measures, at)
        if run and run.command in ("run", "capture", "probe"):
            db_status.ran_unusually = measures.usual_file is not None
        db_status.textfile = ascii(str(target.metrics.textfile)) if target.metrics.textfile else None
        found = problems.find(target, db_status, at)
        db_status.problems = [problem.key for problem in found]
        if target.alerts.are_set:
            alerts.raise_due(target, db_status, found, run, at)
        is_routine = run is None or run.command == "probe" or (run.command == "capture" and not run.exit_code)
        if target.alerts.heartbeat_url and not (
            is_routine and db_status.heartbeat_at and abs(at - db_status.heartbeat_at) < HEARTBEAT_GAP
        ):
            db_status.heartbeat_at = at
        return run if changed or not is_routine else None

    db_status = history.update(target, change)
    return db_status, db_status.heartbeat_at == at


def _log_change(db_status: DatabaseStatus, run: Run) -> None:
    if run.diagnosis and db_status.diagnosis and (db_status.unhealthy or not db_status.probe_fails):
        health, summary = db_status.diagnosis.health.value, db_status.diagnosis.summary()
    else:
        health, summary = "unknown", " ".join(result.summary for result in run.jobs)
    say = log.info if health == "healthy" else log.error
    say("health.changed", run_id=run.run_id, health=health, summary=summary)


@contextmanager
def _guarded(target: Target, part: str) -> Iterator[None]:
    try:
        yield
        _failing.discard((target.path, part))
    except Exception as error:
        if (target.path, part) not in _failing:
            _failing.add((target.path, part))
            if isinstance(error, MaintdError | OSError):
                log.warning("report.failed", part=part, message=str(error))
            else:
                log.error("report.failed", part=part, exc_info=error)

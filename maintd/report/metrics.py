"""Standings in Prometheus's format, as a text file or on a port. Import this only where metrics are wanted."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from maintd import __version__
from maintd.base import files
from maintd.base.clock import now
from maintd.config import known
from maintd.errors import UsageError
from maintd.model import Health, Status
from maintd.report import history, problems
from maintd.report.status import DatabaseStatus

FORGOTTEN_AFTER = timedelta(days=8)
"""A database that is no longer visited leaves the text file. One visited weekly stays."""

GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "database_info": ("Always 1; gives the path and maintd's version.", ("path", "version")),
    "last_visit_timestamp_seconds": ("When maintd last probed or ran.", ()),
    "health": ("1 for the present state of health, 0 for the others.", ("state",)),
    "last_check_timestamp_seconds": ("When that verdict was reached.", ()),
    "problems": ("Problems of each kind that need attention.", ("kind",)),
    "database_size_bytes": ("The database and its WAL.", ()),
    "disk_free_bytes": ("Free space on the fuller of the database's and the backups' filesystems.", ()),
    "last_backup_timestamp_seconds": ("When the newest good backup was taken; 0 if there is none.", ()),
    "last_backup_size_bytes": ("Its size.", ()),
    "points_behind_seconds": ("How much writing the points lacked at the last visit, local or offsite.", ("place",)),
    "job_status": ("1 for how the task's latest run ended, 0 for the others.", ("task", "status")),
    "job_duration_seconds": ("How long that run took.", ("task",)),
    "job_last_success_timestamp_seconds": ("When the task last ended well; 0 if it never has.", ("task",)),
    "undelivered_alerts": ("Alerts waiting for another try.", ()),
}
"""Each also has the label `database`. Prometheus keeps the label `job` for itself, so ours is `task`."""


def _seconds(at: datetime | None) -> float:
    return at.timestamp() if at else 0


def _samples(db_status: DatabaseStatus) -> Iterator[tuple[str, list[str], float]]:
    yield "database_info", [db_status.path, __version__], 1
    yield "last_visit_timestamp_seconds", [], _seconds(db_status.seen_at)
    if diagnosis := db_status.diagnosis:
        yield from (("health", [state.value], state is diagnosis.health) for state in Health)
        yield "last_check_timestamp_seconds", [], _seconds(diagnosis.checked_at)
    open_problems = Counter(key.partition(":")[0] for key in db_status.problems)
    yield from (("problems", [kind], open_problems[kind]) for kind in problems.KINDS)
    yield "database_size_bytes", [], db_status.measures.size_bytes
    if db_status.measures.free_bytes is not None:
        yield "disk_free_bytes", [], db_status.measures.free_bytes
    yield "last_backup_timestamp_seconds", [], _seconds(db_status.measures.backup_at)
    yield "last_backup_size_bytes", [], db_status.measures.backup_bytes
    for place, lag in db_status.measures.points.items():
        if current_at := lag.current_at:
            yield "points_behind_seconds", [place], max((db_status.seen_at - current_at).total_seconds(), 0)
    for job, outcome in db_status.jobs.items():
        yield from (("job_status", [job, status.value], status is outcome.status) for status in Status)
        yield "job_duration_seconds", [job], outcome.duration_s
        yield "job_last_success_timestamp_seconds", [job], _seconds(outcome.last_ok_at)
    yield "undelivered_alerts", [], sum(alert.attempts > 0 for alert in db_status.outbox)


class _Standings(Collector):
    def __init__(self, source: Callable[[], Iterable[DatabaseStatus]]) -> None:
        self._source = source

    def collect(self) -> Iterable[Metric]:
        families = {
            name: GaugeMetricFamily(f"maintd_{name}", meaning, labels=["database", *labels])
            for name, (meaning, labels) in GAUGES.items()
        }
        # Separate runs with --db can give two files one name, and a repeated series would spoil the whole scrape.
        by_name = {db_status.database: db_status for db_status in sorted(self._source(), key=lambda it: it.seen_at)}
        for database, db_status in sorted(by_name.items()):
            for name, labels, value in _samples(db_status):
                families[name].add_metric([database, *labels], value)
        return families.values()


def _registry(source: Callable[[], Iterable[DatabaseStatus]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Standings(source))
    return registry


def write_textfile(file: Path, state_home: Path, latest: DatabaseStatus) -> None:
    """Write every database that is set to report to this file."""
    expected = {one.path for one in known.every(state_home)}  # whose folder is missed, if it has gone
    others = [
        db_status
        for db_status in history.db_statuses(state_home)
        if db_status.path != latest.path
        and db_status.textfile == latest.textfile
        and now() - db_status.seen_at < FORGOTTEN_AFTER
        and (db_status.path in expected or os.access(Path(db_status.path).parent, os.F_OK))
    ]
    data = generate_latest(_registry(lambda: [*others, latest]))
    files.make_folder(file.parent)
    with history.locked(state_home), files.publishing(file) as partial:
        partial.write_bytes(data)
        # The collector runs as another user, and there is nothing private in here.
        partial.chmod(0o644)


def serve(address: str, source: Callable[[], Iterable[DatabaseStatus]]) -> Callable[[], None]:
    """Answer on a port until the returned function is called."""
    host, _, port = address.rpartition(":")
    try:
        server, _thread = start_http_server(int(port), host.strip("[]"), _registry(source))
    except OSError as error:
        raise UsageError(f"Cannot listen on {address}: {error.strerror}.", "Change metrics.listen.") from None

    def close() -> None:
        server.shutdown()
        server.server_close()

    return close

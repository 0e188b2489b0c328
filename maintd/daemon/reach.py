"""How far back a database's copies reach, here and off-site, as far as this machine knows without asking the remote."""

from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from msgspec import Struct

from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import MaintdError
from maintd.health import loss
from maintd.report.status import DatabaseStatus
from maintd.repository.repository import Repository


class _Drop(Struct, frozen=True):
    at: datetime
    before: int
    after: int


class Reach(Struct, kw_only=True):
    """Every list has its oldest item first."""

    backups: list[datetime] = []
    points: list[tuple[datetime, datetime]] = []
    """The spans in which any moment can be restored."""
    offsite_backups: list[datetime] | None = None
    """None without a remote."""
    offsite_points: list[tuple[datetime, datetime]] = []
    rows: list[tuple[datetime, int]] = []
    """As each backup has them."""
    drops: list[_Drop] = []
    """Where over half of the rows went between two backups, whoever deleted them."""
    sizes: list[tuple[datetime, int]] = []
    verified_at: datetime | None = None
    """When every copy on this machine was last read and found good. Each is also verified as it is made."""
    verified_offsite_at: datetime | None = None
    """When the remote's were. Each is also read back as it is sent."""


def gather(target: Target, db_status: DatabaseStatus) -> Reach:
    verify, lags = db_status.jobs.get("verify"), db_status.measures.points
    reach = Reach(verified_at=verify.last_ok_at if verify else None)
    repository = Repository(target, Control())
    reach.sizes = [*db_status.sizes, (db_status.seen_at, db_status.measures.size_bytes)]
    with suppress(OSError, MaintdError):
        _add_backups(repository, reach)
    with suppress(OSError, MaintdError):
        log = repository.points
        if kept := log.kept():
            first, last = (point.time for point in kept)
            current = lags["local"].current_at if "local" in lags else None
            reach.points = [(first, max(last, current or last))]
            if "offsite" in lags and (sent := lags["offsite"].current_at) and sent >= first:
                reach.offsite_points = [(first, sent)]
    if target.backup.offsite:
        reach.offsite_backups, reach.verified_offsite_at = [], db_status.verified_offsite_at
        with suppress(OSError, MaintdError):
            reach.offsite_backups = sorted(copy.taken_at for copy in repository.known("backup") if copy.offsite)
    return reach


def _add_backups(repository: Repository, reach: Reach) -> None:
    for backup in reversed(repository.local("backup")):
        if backup.good and (manifest := backup.manifest):
            # Some backups hold search indexes and others do not, so their tables do not count.
            tables = manifest.marks.tables if manifest.marks else manifest.rows
            reach.backups.append(manifest.created_at)
            reach.rows.append((manifest.created_at, sum(manifest.rows.get(table, 0) for table in tables)))
    for (_, before), (at, after) in pairwise(reach.rows):
        if loss.has_fallen(before, after):
            reach.drops.append(_Drop(at, before, after))

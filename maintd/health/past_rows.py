"""The rows that a table has had since the database last started afresh, as the copies on this machine show them."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import repeat

from maintd.apps.sessions import PastRows
from maintd.errors import BadCopyError
from maintd.points.versions import Versions, scan
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def read(visit: Visit, table: str) -> Iterator[PastRows]:
    """What is missing of older copies may have been lost by a restore or a repair, and not deleted."""
    repository, path = visit.repository, visit.scratch("versions.db")
    era = repository.notes().era
    for chain in repository.chains():
        versions = Versions([table], path, visit.control)
        with suppress(BadCopyError, StopIteration):
            for facts in versions.written(next(iter(chain.points()))):
                with closing(open_frozen(path)) as file:
                    if facts.era == era and table in Schema.read(file):
                        yield PastRows(file, scan(file, "main", table, "old"), versions.lifetimes(table))
    backups = (copy for copy in repository.local("backup") if copy.good and copy.taken_at.timestamp() * 1e9 > era)
    for backup in repository.each(backups):
        if table in Schema.read(backup.connection):
            yield PastRows(backup.connection, scan(backup.connection, "main", table, "old"), repeat((0, 0)))

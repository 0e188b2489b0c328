"""Reading every version of every row that one chain of points has."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

from maintd.errors import BadCopyError
from maintd.points import Chain
from maintd.points.versions import Versions, scan
from maintd.rows.contents import Scan
from maintd.sqlite.connection import Connection, open_frozen
from maintd.visit import Visit


class _EveryTable(frozenset[str]):
    """Whichever there were at the time."""

    def __contains__(self, name: object) -> bool:
        return True


def row_versions(visit: Visit, chain: Chain) -> Iterator[tuple[Connection, Scan]]:
    """A connection for each schema, with the only way to read it. Damage is raised after all that lies before it."""
    visit.control.step("reading the points")
    path = visit.scratch("versions.db")
    versions = Versions(_EveryTable(), path, visit.control)
    for _ in versions.written(next(chain.points()), []):
        with closing(open_frozen(path)) as connection:
            yield connection, partial(scan, connection, "main", alias="version")
    if versions.damage:
        raise BadCopyError(versions.damage[0])

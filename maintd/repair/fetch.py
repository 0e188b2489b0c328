"""Restoring from the off-site remote."""

from dataclasses import replace
from pathlib import Path

import structlog

from maintd.backups import offsite
from maintd.errors import BadCopyError, UsageError
from maintd.repair import origins
from maintd.visit import Visit


def origin(visit: Visit, wanted: Path | None, plain: Path) -> origins.Origin | None:
    """The backup asked for, or the newest good one. The remote is asked only for what this machine lacks."""
    if wanted and wanted.is_absolute():
        return origins.unpack(visit, wanted, plain)
    if not wanted and (local := origins.newest(visit, plain, also_the_applications=False)):
        return local
    for copy in offsite.copies(visit.target, visit.control):
        if wanted is None or copy.name == str(wanted):
            try:
                return replace(origins.unpack(visit, offsite.fetch(visit, copy), plain), path=Path(copy.name))
            except BadCopyError as error:
                if wanted:
                    raise
                structlog.get_logger().warning("backup.unusable", file=copy.name, reason=error.cause)
            finally:
                visit.scratch(copy.name).unlink(missing_ok=True)
    if wanted:
        raise UsageError(f"There is no backup {wanted}.", "`maintd backups list` shows them.")
    return None

"""Raw copies of a database as it was before a repair, restore or undo. They are never offered as backups."""

import shutil
from pathlib import Path
from typing import Literal

from maintd.base import files
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.errors import BusyError
from maintd.repository import catalog
from maintd.sqlite import raw
from maintd.visit import Visit

MAX_COPIES = 3
Reason = Literal["damaged", "replaced"]


def folder(target: Target) -> Path:
    return target.backup_dir / "raw"


def copies(target: Target) -> list[Path]:
    """Oldest first. Each is a folder that holds the file, its logs, and any rows that salvage could not place."""
    found = [path for path in folder(target).glob(f"*-{target.key}-*") if path.name.rpartition("-")[2].isdigit()]
    return sorted((path for path in found if not path.name.startswith(".")), key=_serial)


def _serial(copy: Path) -> int:
    return int(copy.name.rpartition("-")[2])


def keep(visit: Visit, reason: Reason, source: Path | None = None) -> Path:
    """Copy the database, or a raw copy of it, and return the copied file. It appears whole or not at all."""
    target = visit.target
    visit.control.step("keeping a raw copy")
    catalog.prepare(target, "backup")
    place = files.make_folder(folder(target), like=target.path)
    serial = max(map(_serial, copies(target)), default=0) + 1
    final = place / f"{reason}-{now().strftime(catalog.STAMP)}-{target.key}-{serial}"
    partial = place / f".{target.key}{files.PARTIAL}"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        files.make_folder(partial, like=target.path)
        if not raw.copy(source or target.path, partial / target.path.name, visit.control, durable=True):
            # An undo to it would bring back half a transaction.
            raise BusyError(f"{target.path} kept changing while it was copied.", "Nothing was changed. Try again.")
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    files.sync(place)
    _cap(visit, final)
    return final / target.path.name


def _cap(visit: Visit, newest: Path) -> None:
    needed = {newest, *visit.record.wanted_copies}
    present = copies(visit.target)
    for old in [copy for copy in present if copy not in needed][: max(len(present) - MAX_COPIES, 0)]:
        shutil.rmtree(old)

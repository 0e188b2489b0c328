"""What `undo` would return to. Only this module writes that field of the record."""

from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from maintd.base.clock import now
from maintd.state import Undo
from maintd.visit import Visit

ROWS_TAKEN_BACK = "undo of rows"
OF_ROWS = ("undelete", "revert", ROWS_TAKEN_BACK)
"""For these commands the copy holds a plan, and only the rows that it names."""


def of_whole_store(visit: Visit) -> Undo | None:
    last = visit.record.undo
    return last.earlier if last and last.command in OF_ROWS else last


def offer(visit: Visit, command: str, raw_copy: Path | str | None, at: datetime | None = None) -> None:
    """Saved at once, as the write that it takes back comes next. Without a copy there is no undo."""
    earlier = of_whole_store(visit) if command in OF_ROWS else None
    visit.record.undo = Undo(command, at or now(), str(raw_copy), earlier=earlier) if raw_copy else None
    visit.save()


def overtake(visit: Visit) -> None:
    """Rows are about to be put back, after which "undo" would seem to mean those."""
    if last := visit.record.undo:
        visit.record.undo = replace(last, overtaken=True)

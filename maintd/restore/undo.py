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
FILES_TAKEN_BACK = "undo of files"
FILES_RESTORED = "restore of files"
OF_FILES = (FILES_RESTORED, FILES_TAKEN_BACK)


def of_whole_store(visit: Visit) -> Undo | None:
    last = visit.record.undo
    return last.earlier if last and last.command in (*OF_ROWS, *OF_FILES) else last


def offer(visit: Visit, command: str, raw_copy: Path | str | None, at: datetime | None = None) -> None:
    """Saved at once, as the write that it takes back comes next. Without a copy there is no undo."""
    earlier = of_whole_store(visit) if command in OF_ROWS else None
    visit.record.undo = Undo(command, at or now(), str(raw_copy), earlier=earlier) if raw_copy else None
    visit.save()


def offer_files(visit: Visit, kept: Path, command: str = FILES_RESTORED) -> None:
    """For a command that leaves the database alone."""
    visit.record.undo = Undo(command, now(), str(kept), earlier=of_whole_store(visit), files=str(kept))
    visit.save()


def add_files(visit: Visit, kept: Path) -> None:
    """To what has just been offered for the whole store. Files that it names already stay within reach."""
    if (last := visit.record.undo) and not last.files:
        visit.record.undo = replace(last, files=str(kept))
        visit.save()
    else:
        offer_files(visit, kept)


def overtake(visit: Visit) -> None:
    """Rows are about to be put back or erased, after which "undo" would seem to mean those."""
    if last := visit.record.undo:
        visit.record.undo = replace(last, overtaken=True)

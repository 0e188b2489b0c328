"""What `undo` would return to. Only this module writes that field of the record."""

from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from maintd.base.clock import now
from maintd.state import Undo
from maintd.visit import Visit


def offer(visit: Visit, command: str, raw_copy: Path | str | None, at: datetime | None = None) -> None:
    """Saved at once, as the write that it takes back comes next. Without a copy there is no undo."""
    visit.record.undo = Undo(command, at or now(), str(raw_copy)) if raw_copy else None
    visit.save()


def overtake(visit: Visit) -> None:
    """Rows are about to be put back, after which "undo" would seem to mean those."""
    if last := visit.record.undo:
        visit.record.undo = replace(last, overtaken=True)

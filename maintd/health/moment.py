"""Whether this is a moment for a change of schema, or for a full VACUUM. Nothing here opens the database."""

import time
from contextlib import suppress
from pathlib import Path

from maintd.config.settings import Target
from maintd.sqlite import holders, raw
from maintd.sqlite.schema import Schema, is_virtual
from maintd.state import Record

BYTES_PER_S = 80e6
"""A cautious rate for a full VACUUM. Where the machine is slower still, the stall guard ends it."""
QUIET_S = 60.0
"""An application that has written nothing for this long is unlikely to write during a VACUUM."""
CLOSED_S = 5.0
"""An application that closed the file more recently may only be restarting."""


def minds_schema_changes(schema: Schema) -> bool:
    """Whether a holder could have a statement refused after another process has changed this schema.

    SQLite opens a virtual table while it compiles the first statement that needs one. If it learns of the change
    only then, it drops the schema under that statement, which fails with "no such table". Versions 3.40 to 3.53 do.
    """
    return any(map(is_virtual, schema.of_type("table")))


def unwritten_s(path: Path) -> float:
    """How long ago the last commit was, by anybody. A checkpoint is none."""
    with suppress(FileNotFoundError):
        wal = raw.sidecar(path, "-wal").stat()
        if wal.st_size:
            return time.time() - wal.st_mtime
    return time.time() - path.stat().st_mtime


def suits_vacuum(target: Target, record: Record) -> bool:
    """For the daemon, which asks at each probe while a VACUUM waits. The job itself looks again."""
    idle_s = unwritten_s(target.path)
    if idle_s < CLOSED_S:
        return False
    if not holders.is_open(target.path):
        return True
    if idle_s < QUIET_S or record.marks is None or minds_schema_changes(Schema(record.schema)):
        return False
    used_bytes = record.marks.used_pages * raw.Header.of(target.path).page_size
    return used_bytes / BYTES_PER_S <= target.vacuum.max_stall_s

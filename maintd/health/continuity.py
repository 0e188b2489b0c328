"""Whether history went backwards. Falling counts are normal: pruning and deleting never lower a sequence."""

from contextlib import suppress
from pathlib import Path

from maintd.apps.layout import Layout
from maintd.errors import AttentionError, BadCopyError
from maintd.model import Counters, Finding, Harm
from maintd.points.chain import describe
from maintd.search import notes
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.schema import Shape
from maintd.visit import Visit

NEXT_STEP = "Run `maintd restore` to get it back, or `maintd accept` if that was intended."
_REBUILD_STEPS = 3
"""Create, drop and rename each raise the schema's version. Putting an older copy in place does not, or by one."""
_KEPT_SHARE = 0.5
"""The application may also have deleted rows since our last look, but a migration does not take most of them."""


def read_counters(connection: Connection, layout: Layout, path: Path) -> Counters:
    shadows = {shadow for index in layout.indexes for shadow in index.shadows}
    tables = [table.name for table in layout.stored.tables if table.name not in shadows]
    sequences = {}
    if value(connection, "SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'"):
        sequences = dict(rows(connection, "SELECT name, seq FROM sqlite_sequence WHERE typeof(seq) = 'integer'"))
    counting = [table for table in tables if table in sequences]
    # Not through an index, whose damage is no reason to stop a backup.
    filled = [table for table in tables if value(connection, f"SELECT 1 FROM {quote(table)} NOT INDEXED LIMIT 1")]
    return Counters(
        sequences={table: sequences[table] for table in counting},
        tables=tables,
        has_rows=bool(filled),
        application_id=value(connection, "PRAGMA application_id"),
        inode=path.stat().st_ino,
        schema_version=value(connection, "PRAGMA schema_version"),
        highest={table: _highest(connection, table) for table in counting},
        filled=filled,
        used_pages=value(connection, "PRAGMA page_count") - value(connection, "PRAGMA freelist_count"),
    )


def _highest(connection: Connection, table: str) -> int:
    rowid = Shape.of(connection, table).rowid
    return (rowid and value(connection, f"SELECT max({quote(rowid)}) FROM {quote(table)} NOT INDEXED")) or 0


def went_backwards(before: Counters, now: Counters, essential: tuple[str, ...] = ()) -> str | None:
    """Other tables than the essential ones come and go with the application's migrations."""
    migrated = before.schema_version > 0 and now.schema_version >= before.schema_version + _REBUILD_STEPS
    for table, reached in before.sequences.items():
        back_at = now.sequences.get(table, 0)
        # Copying a table to a new one lowers its counter to the highest id left.
        rebuilt = migrated and back_at >= before.highest.get(table, reached) * _KEPT_SHARE
        if table in now.tables and back_at < reached and not rebuilt and (not essential or table in essential):
            return f"{table} had reached id {reached:,} and is back at {back_at:,}"
    if gone := [table for table in essential if table in before.tables and table not in now.tables]:
        return f"the table {gone[0]} is gone"
    is_another_file = before.inode != now.inode or now.schema_version < before.schema_version
    renamed = now.has_rows and not is_another_file and now.used_pages >= before.used_pages * _KEPT_SHARE
    if before.has_rows and not set(before.tables).intersection(now.tables) and not renamed:
        return "none of its tables is left"
    if before.has_rows and not now.has_rows and is_another_file:
        return "it was replaced by an empty database"
    emptied = set(before.filled).intersection(now.tables).difference(now.filled)
    if is_another_file and emptied and now.used_pages < before.used_pages * _KEPT_SHARE:
        return f"it was replaced by a new database, in which {min(emptied)} is empty"
    if before.application_id and now.application_id and before.application_id != now.application_id:
        return "it was replaced by another database"
    return None


def judge(visit: Visit, marks: Counters, essential: tuple[str, ...]) -> list[Finding]:
    record = visit.record
    if record.marks and not record.history_missing:
        record.history_missing = went_backwards(record.marks, marks, essential)
    if record.history_missing:
        return [Finding(Harm.HISTORY, visit.target.path.name, record.history_missing, rows_affected=True)]
    return []


def require_history(visit: Visit) -> None:
    if missing := visit.record.history_missing:
        raise AttentionError(f"History went missing: {missing}. Nothing was changed or rotated.", NEXT_STEP)


def remember(visit: Visit, layout: Layout, marks: Counters) -> None:
    """Take a database that has just passed a look as the standard for the next one."""
    visit.record.marks, visit.record.schema, visit.record.wal = marks, layout.schema.definitions, visit.db.wal


def start_afresh(visit: Visit) -> None:
    """After a restore, undo or accept, the database as it is now is where history stands.

    A repair brings no history back by mending pages, so there it is for the ladder to say.
    """
    if visit.repairing:
        visit.repository.begin_era()
    else:
        accept_loss(visit, of_everything=True)


def accept_loss(visit: Visit, *, of_everything: bool) -> None:
    """Of what is gone now. History that was found missing earlier stays so, unless it is included."""
    visit.repository.begin_era()
    visit.record.marks = Counters()
    if of_everything:
        visit.record.history_missing = None


def forget_schema(visit: Visit) -> None:
    """An older store lacks what later migrations made, and that is no loss."""
    visit.record.schema = []


def recall(visit: Visit) -> None:
    """If our record is gone, the newest backup or point remembers most of it."""
    if visit.private:
        return
    record, repository = visit.record, visit.repository
    noted = repository.notes()
    if record.marks is None and (backup := repository.newest_backup()) and backup.manifest:
        manifest = backup.manifest
        record.marks, record.schema, record.wal = manifest.marks, manifest.schema, manifest.wal
        notes.assume_nul_rule(record, manifest.cuts_at_nul)
        notes.owe_rebuild(record)  # a prune may have followed that backup, and been cut off before its rebuild
    with suppress(OSError, BadCopyError):
        if (
            record.marks is None
            and (point := repository.points.newest())
            and (facts := describe(point)).era == noted.era
        ):
            record.marks, record.schema, record.wal = facts.marks, facts.schema, facts.header.wal
    # A capture looks far more often than a probe, and keeps what it finds in the notes.
    if (stopped := noted.captures_stopped) and stopped.about == "history":
        record.history_missing = record.history_missing or stopped.reason

"""Where history stands: the counters that `loss` compares, and the alarm when the database has gone backwards."""

from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from maintd.apps.layout import Layout
from maintd.errors import AttentionError, BadCopyError
from maintd.health import loss
from maintd.model import Counters, Finding, Harm
from maintd.points.chain import describe
from maintd.repository import pins
from maintd.repository.folder import Folder
from maintd.search import notes
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.raw import Header
from maintd.sqlite.schema import Shape
from maintd.visit import Visit

NEXT_STEP = "Run `maintd restore` to get it back, or `maintd accept` if that was intended."


def read_counters(connection: Connection, layout: Layout, path: Path) -> Counters:
    shadows = {shadow for index in layout.indexes for shadow in index.shadows}
    tables = [table.name for table in layout.stored.tables if table.name not in shadows]
    sequences = {}
    if value(connection, "SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'"):
        sequences = dict(rows(connection, "SELECT name, seq FROM sqlite_sequence WHERE typeof(seq) = 'integer'"))
    counting = [table for table in tables if table in sequences]
    # Not through an index, whose damage is no reason to stop a backup.
    filled = [table for table in tables if value(connection, f"SELECT 1 FROM {quote(table)} NOT INDEXED LIMIT 1")]
    pages = value(connection, "PRAGMA page_count")
    return Counters(
        sequences={table: sequences[table] for table in counting},
        tables=tables,
        has_rows=bool(filled),
        application_id=value(connection, "PRAGMA application_id"),
        inode=path.stat().st_ino,
        schema_version=value(connection, "PRAGMA schema_version"),
        highest={table: _highest(connection, table) for table in counting},
        filled=filled,
        used_pages=pages - value(connection, "PRAGMA freelist_count"),
        least_pages=0 if value(connection, "PRAGMA auto_vacuum") else pages,
        changes=Header.of(path).changes,
    )


def _highest(connection: Connection, table: str) -> int:
    rowid = Shape.of(connection, table).rowid
    return (rowid and value(connection, f"SELECT max({quote(rowid)}) FROM {quote(table)} NOT INDEXED")) or 0


def count_rows(connection: Connection, table: str) -> int:
    return int(value(connection, f"SELECT count(*) FROM {quote(table)} NOT INDEXED"))


def last_counted(repository: Folder) -> loss.Rows | None:
    """The rows that the database should have, by its newest point or backup."""
    noted, backup = repository.notes(), repository.newest_backup()
    with suppress(OSError, BadCopyError):
        point = repository.points.newest()
        if point and not (backup and backup.taken_at > point.time) and (facts := describe(point)).era == noted.era:
            return facts.rows
    if backup and backup.manifest and backup.serial >= (noted.compared_from or 0):
        return Counter(backup.manifest.rows) - Counter(noted.of(backup.key).gone)
    return None


def judge(visit: Visit, marks: Counters, essential: tuple[str, ...], source: Visit | None = None) -> list[Finding]:
    """Raises the alarm, if it is due. `source` is a copy that is read in the database's place."""
    record = visit.record

    def count(table: str) -> int:
        with (source or visit).db.read() as reader:
            return count_rows(reader, table)

    if record.marks and not record.history_missing:
        rows_before = partial(last_counted, visit.repository)
        record.history_missing = loss.went_backwards(record.marks, marks, essential, rows_before, count)
    if not record.history_missing:
        return []
    if not (visit.dry_run or visit.private):
        with suppress(OSError):  # where the notes cannot be written, no copy can be added or removed either
            pins.keep_for_missing_history(visit.repository, record.history_missing)
    return [Finding(Harm.HISTORY, visit.target.path.name, record.history_missing, rows_affected=True)]


def alarm(reason: str) -> str:
    """For the result of a copy that was taken in spite of it."""
    return f"History went missing: {reason}. The copies from before are kept. {NEXT_STEP}"


def require_history(visit: Visit) -> None:
    if missing := visit.record.history_missing:
        raise AttentionError(f"History went missing: {missing}. Nothing was changed.", NEXT_STEP)


def remember(visit: Visit, layout: Layout, marks: Counters) -> None:
    """Take a database that has just passed a look as the standard for the next one."""
    if not visit.record.history_missing:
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
        with suppress(OSError), visit.repository.changing_notes() as noted:
            noted.missing = None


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
    if noted.missing:
        record.history_missing = record.history_missing or noted.missing.reason
    elif (stopped := noted.captures_stopped) and stopped.about == "history":
        record.history_missing = record.history_missing or stopped.reason

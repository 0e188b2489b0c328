"""Removing our own objects from a managed database: after a rebuild, or after a run that was killed."""

from collections.abc import Iterator
from contextlib import closing, suppress

from maintd.control import Control
from maintd.errors import MaintdError
from maintd.sqlite.connection import Connection, column, quote, rows, transaction, value
from maintd.sqlite.database import Database
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import OURS, Shape, name_list

ROWS_PER_STEP = 100
LONGEST_FREE_LIST = 80_000
"""In pages. An incremental vacuum searches the list for every page that it cuts off, so a long one takes for ever."""


def find(connection: Connection) -> list[tuple[str, str]]:
    """Triggers first: they write to the tables."""
    return rows(connection, "SELECT type, name FROM sqlite_master WHERE name GLOB ? ORDER BY type DESC", f"{OURS}*")


def sweep(db: Database) -> int:
    with db.read() as reader:
        found = find(reader)
    if found:
        db.control.step("clearing old index tables")
        db.drain(steps)
    return len(found)


def steps(writer: Connection) -> Iterator[None]:
    """Dropping a big table walks all its pages in one transaction, so each is emptied first.

    Then all go in one commit: under an older SQLite, each change of schema can fail a write of the application's.
    """
    for kind, name in find(writer):
        if kind == "trigger":
            writer.execute(f"DROP TRIGGER {quote(name)}")
        elif kind == "table":
            key = name_list(Shape.of(writer, name).key)
            first = f"SELECT {key} FROM {quote(name)} ORDER BY {key} LIMIT {ROWS_PER_STEP}"
            while column(writer, f"SELECT 1 FROM {quote(name)} LIMIT 1"):
                writer.execute(f"DELETE FROM {quote(name)} WHERE ({key}) IN ({first})")
                yield
                # This does nothing unless the database is in incremental mode.
                if (excess := value(writer, "PRAGMA freelist_count") - LONGEST_FREE_LIST) > 0:
                    rows(writer, f"PRAGMA incremental_vacuum({min(excess, 2 * ROWS_PER_STEP)})")
                    yield
    for kind, name in find(writer):
        writer.execute(f"DROP {kind} IF EXISTS {quote(name)}")


def drop_triggers(db: Database) -> None:
    """The least that an interrupted rebuild owes the application. Neither a stop request nor low disk holds it back."""
    with (
        suppress(SqliteError, MaintdError),
        closing(Database(db.path, Control(), db.max_stall_s, private=db.private)) as hurried,
        hurried.writer() as writer,
    ):
        hurried.lock(writer, patience_s=1)
        with transaction(writer, begin=None):
            for kind, name in find(writer):
                if kind == "trigger":
                    writer.execute(f"DROP TRIGGER {quote(name)}")

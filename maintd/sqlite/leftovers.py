"""Removing our own objects from a managed database: after a rebuild, or after a run that was killed."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial

from maintd.control import Control
from maintd.errors import MaintdError
from maintd.sqlite.connection import Connection, quote, rows, transaction
from maintd.sqlite.database import Database
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import OURS, Shape, name_list

ROWS_PER_STEP = 100


def find(connection: Connection) -> list[tuple[str, str]]:
    """Triggers first: they write to the tables."""
    return rows(connection, "SELECT type, name FROM sqlite_master WHERE name GLOB ? ORDER BY type DESC", f"{OURS}*")


def sweep(db: Database, may_drop: Callable[[], bool] = lambda: True) -> int:
    """Dropping them changes the schema. Where that has to wait, the tables are only emptied."""
    with db.read() as reader:
        found = find(reader)
    if found:
        db.control.step("clearing old index tables")
        db.drain(partial(steps, may_drop=may_drop))
    return len(found)


def steps(writer: Connection, may_drop: Callable[[], bool]) -> Iterator[None]:
    """Dropping a big table walks all its pages in one transaction, so each is emptied first.

    Then all go in one commit, as each change of schema can fail a statement of the application's.
    """
    for kind, name in find(writer):
        if kind == "trigger" and may_drop():
            writer.execute(f"DROP TRIGGER {quote(name)}")
        elif kind == "table":
            yield from _empty(writer, name)
    if may_drop():
        for kind, name in find(writer):
            writer.execute(f"DROP {kind} IF EXISTS {quote(name)}")


def _empty(writer: Connection, table: str) -> Iterator[None]:
    """By ranges of its key: with a list of keys of two columns, SQLite would scan the whole table at each step."""
    columns = Shape.of(writer, table).key
    key, slots = name_list(columns), ", ".join("?" * len(columns))
    last_of_step = f"SELECT {key} FROM {quote(table)} ORDER BY {key} LIMIT 1 OFFSET {ROWS_PER_STEP - 1}"
    while last := rows(writer, last_of_step):
        writer.execute(f"DELETE FROM {quote(table)} WHERE ({key}) <= ({slots})", last[0])
        yield
    writer.execute(f"DELETE FROM {quote(table)}")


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

"""Writes that the application's constraints may refuse, and expressions that come from the configuration."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import apsw

from maintd.sqlite.connection import Connection


@dataclass
class Attempt:
    stands: bool = True
    """The block may set it to False, to take its writes back."""


@contextmanager
def all_or_nothing(writer: Connection) -> Iterator[Attempt]:
    """A savepoint that a constraint undoes quietly. Foreign keys are judged at its end, so cycles can be deleted."""
    attempt = Attempt()
    writer.execute("SAVEPOINT attempt; PRAGMA defer_foreign_keys=ON")
    try:
        yield attempt
    except apsw.ConstraintError:
        if not writer.in_transaction:
            raise
        attempt.stands = False
    if writer.status(apsw.SQLITE_DBSTATUS_DEFERRED_FKS)[0]:
        attempt.stands = False
    if not attempt.stands:
        writer.execute("ROLLBACK TO attempt")
    writer.execute("RELEASE attempt; PRAGMA defer_foreign_keys=OFF")


def compile_strictly(connection: Connection, query: str) -> None:
    """Raise what SQLite has against a query. By itself it would take a misspelt "column" for a string."""
    before = connection.config(apsw.SQLITE_DBCONFIG_DQS_DML, -1)
    connection.config(apsw.SQLITE_DBCONFIG_DQS_DML, 0)
    try:
        connection.execute(f"EXPLAIN {query}", can_cache=False).fetchall()
    finally:
        connection.config(apsw.SQLITE_DBCONFIG_DQS_DML, before)

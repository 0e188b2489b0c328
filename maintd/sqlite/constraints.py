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


@contextmanager
def savepoint(writer: Connection) -> Iterator[Attempt]:
    """Its writes are taken back if the block says so. After an error, that is for the transaction to do."""
    attempt = Attempt()
    writer.execute("SAVEPOINT attempt")
    yield attempt
    writer.execute("RELEASE attempt" if attempt.stands else "ROLLBACK TO attempt; RELEASE attempt")


@contextmanager
def without_keys(writer: Connection) -> Iterator[None]:
    """For a caller that checks foreign keys itself, since many an application never turns them on."""
    writer.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 0)
    try:
        yield
    finally:
        writer.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)


@contextmanager
def without_checks(writer: Connection) -> Iterator[None]:
    """For rows that return to a table which held them as they are, whatever its CHECK constraints say."""
    writer.execute("PRAGMA ignore_check_constraints=ON")
    try:
        yield
    finally:
        writer.execute("PRAGMA ignore_check_constraints=OFF")


def compile_with_keys(connection: Connection, statement: str) -> None:
    """Raise what SQLite has against a write, with the triggers and foreign keys that it would set off."""
    _compile(connection, statement, apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)


def compile_without_checks(connection: Connection, statement: str) -> None:
    """Raise what SQLite has against a write that ignores CHECK constraints and foreign keys."""
    with without_checks(connection):
        _compile(connection, statement, apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 0)


def compile_strictly(connection: Connection, query: str) -> None:
    """Raise what SQLite has against a query. By itself it would take a misspelt "column" for a string."""
    _compile(connection, query, apsw.SQLITE_DBCONFIG_DQS_DML, 0)


def _compile(connection: Connection, statement: str, option: int, setting: int) -> None:
    before = connection.config(option, -1)
    connection.config(option, setting)
    try:
        connection.execute(f"EXPLAIN {statement}", can_cache=False).fetchall()
    finally:
        connection.config(option, before)

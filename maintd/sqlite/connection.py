"""Opening connections so that closing them never checkpoints, and the small verbs used on them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import apsw

from maintd.base import files
from maintd.sqlite import reserved, standins

Connection = apsw.Connection
LIBRARY_VERSION = apsw.SQLITE_VERSION_NUMBER
BUSY_TIMEOUT_MS = 5_000


def _open(path: Path, flags: int, like: Path | None = None) -> Connection:
    connection = Connection(str(path), flags=flags | apsw.SQLITE_OPEN_URI, vfs=reserved.vfs_for(like or path))
    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    connection.set_busy_timeout(BUSY_TIMEOUT_MS)
    return connection


def open_reader(path: Path) -> Connection:
    connection = _open(path.absolute(), apsw.SQLITE_OPEN_READONLY)
    standins.lend_collations(connection)
    return connection


def open_writer(path: Path, like: Path | None = None) -> Connection:
    """Never creates the file, and reads nothing yet, so it works on a malformed schema.

    It writes page checksums if the file has them, or if `like` has, whose pages it is about to get.
    """
    connection = _open(path.absolute(), apsw.SQLITE_OPEN_READWRITE, like)
    connection.wal_autocheckpoint(0)
    return connection


def open_scratch(path: Path, header: str = "", like: Path | None = None) -> Connection:
    """A private file, created if need be, that a crash may ruin because nothing depends on it yet.

    `header` holds the pragmas that must come before anything else is done to a new file. `like` is as for a writer.
    """
    if not path.exists():
        files.create(path).close()
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
    connection = Connection(str(path.absolute()), flags=flags, vfs=reserved.vfs_for(like or path))
    connection.execute(
        f"{header}; PRAGMA synchronous=OFF; PRAGMA cache_size=-32000; PRAGMA secure_delete=OFF"
    ).fetchall()
    return connection


def cap_growth(connection: Connection, path: Path) -> None:
    """Make a scratch file fail as full before the disk is."""
    room = max(files.free_bytes(path) - files.RESERVE_BYTES, 0) + files.size_of(path)
    value(connection, f"PRAGMA main.max_page_count={max(room // value(connection, 'PRAGMA main.page_size'), 1)}")


def open_frozen(path: Path) -> Connection:
    """Read a copy that nobody changes, without locks and without creating sidecars."""
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    connection = Connection(_uri(path, frozen=True), flags=flags, vfs=reserved.vfs_for(path))
    standins.lend_collations(connection)
    return connection


def open_throwaway(path: Path) -> Connection:
    """Change a copy in memory only, so that several connections can at once. Never commit: it takes no locks."""
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
    connection = Connection(f"{path.absolute().as_uri()}?nolock=1", flags=flags)
    rows(connection, "PRAGMA journal_mode=MEMORY; PRAGMA cache_spill=OFF; PRAGMA cache_size=-32000")
    connection.set_commit_hook(lambda: True)
    return connection


def _uri(path: Path, *, frozen: bool) -> str:
    return f"{path.absolute().as_uri()}?mode=ro&immutable={int(frozen)}"


def open_memory() -> Connection:
    return Connection(":memory:", flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI)


@contextmanager
def attached(connection: Connection, path: Path, name: str, *, frozen: bool = True) -> Iterator[None]:
    """Attach a file read-only. A frozen one is a copy that nobody changes, so it needs no locks or sidecars."""
    # This reads the schemas of both. In rollback-journal mode, every commit of the application's shuts readers out.
    patience_ms = value(connection, "PRAGMA busy_timeout")
    connection.set_busy_timeout(BUSY_TIMEOUT_MS)
    try:
        connection.execute(f"ATTACH ? AS {name}", (_uri(path, frozen=frozen),))
    finally:
        if frozen:
            connection.set_busy_timeout(patience_ms)
    try:
        yield
    finally:
        if not connection.in_transaction:
            connection.execute(f"DETACH {name}")


@contextmanager
def transaction(connection: Connection, begin: str | None = "BEGIN") -> Iterator[Connection]:
    """Commit if the block ends well, else roll back. With `begin=None` the caller has begun already."""
    if begin:
        connection.execute(begin)
    assert connection.in_transaction
    try:
        yield connection
        # An error that the block caught may have ended a read transaction.
        if connection.in_transaction:
            connection.execute("COMMIT")
    finally:
        roll_back(connection)


def roll_back(connection: Connection) -> None:
    if connection.in_transaction:
        connection.execute("ROLLBACK")


@contextmanager
def without_triggers(connection: Connection) -> Iterator[None]:
    """Triggers stay in the schema, and go on firing for everybody else."""
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
    try:
        yield
    finally:
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 1)


def tables_written_by(connection: Connection, sql: str) -> set[str]:
    """Through triggers and foreign keys too. The statement is only compiled."""
    written = set()

    def note(action: int, table: str | None, *_: object) -> int:
        if table and action in (apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE):
            written.add(table)
        return apsw.SQLITE_OK

    connection.authorizer = note
    try:
        connection.execute(f"EXPLAIN {sql}", can_cache=False).fetchall()
    finally:
        connection.authorizer = None
    return written


def rows(connection: Connection, sql: str, *args: Any) -> list[tuple[Any, ...]]:
    return list(connection.execute(sql, args))


def column(connection: Connection, sql: str, *args: Any) -> list[Any]:
    return [row[0] for row in connection.execute(sql, args)]


def value(connection: Connection, sql: str, *args: Any) -> Any:
    """The first column of the first row, or None."""
    return next(iter(column(connection, sql, *args)), None)


def among(parameter: str = "?") -> str:
    """SQL for "is one of a list", where the list is bound through `listed`."""
    return f"IN (SELECT value FROM json_each({parameter}))"


def listed(values: Iterable[int | str]) -> str:
    return json.dumps(list(values))


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"

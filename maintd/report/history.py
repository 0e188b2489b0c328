"""Past runs and each database's standing, in a bounded SQLite file that can be lost without harm."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog

from maintd.base import files
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.errors import BusyError, MaintdError, UsageError
from maintd.model import Run
from maintd.report.status import DatabaseStatus
from maintd.sqlite import faults
from maintd.sqlite.connection import Connection, column, open_writer, transaction, value
from maintd.sqlite.faults import catching_damage

FORMAT = 1
RUNS_PER_DATABASE = 500
RUNS_IN_ALL = 20_000
LOCK_WAIT_S = 10
SCHEMA = f"""
    CREATE TABLE runs (id INTEGER PRIMARY KEY, key TEXT NOT NULL, run_id TEXT NOT NULL, run TEXT NOT NULL);
    CREATE INDEX runs_by_key ON runs (key, id);
    CREATE TABLE standings (key TEXT PRIMARY KEY, standing TEXT NOT NULL);
    PRAGMA user_version = {FORMAT};
"""

T = TypeVar("T")
log = structlog.get_logger()

_unsaved: dict[Path, DatabaseStatus] = {}
"""On a full disk the daemon must still know what it has told and tried, or it would repeat itself every minute."""


def file_in(state_home: Path) -> Path:
    return state_home / "history.db"


@contextmanager
def locked(state_home: Path) -> Iterator[None]:
    """SQLite's own locks would not cover setting the file aside."""
    if (descriptor := files.wait_for_lock(files.make_folder(state_home) / "history.lock", LOCK_WAIT_S)) is None:
        raise BusyError(f"Another maintd keeps {file_in(state_home)} locked.", "Try again later.")
    try:
        yield
    finally:
        os.close(descriptor)


def _attempt(path: Path, work: Callable[[Connection], T]) -> T:
    if not path.exists():
        Path(f"{path}-journal").unlink(missing_ok=True)
        files.create(path).close()
    with closing(open_writer(path)) as connection, transaction(connection):
        version = value(connection, "PRAGMA user_version")
        if version > FORMAT:
            raise UsageError(f"{path} was written by a newer maintd.", "Upgrade maintd, or move that file away.")
        if version == 0:
            connection.execute(SCHEMA)
        return work(connection)


def _use(state_home: Path, work: Callable[[Connection], T]) -> T:
    path = file_in(state_home)
    with locked(state_home):
        try:
            with suppress(msgspec.DecodeError, UnicodeError), catching_damage():
                return _attempt(path, work)
        except faults.SqliteError as error:
            raise MaintdError(f"Cannot use {path}: {faults.describe(error)}.", "Check its disk and owner.") from None
        log.warning("history.reset", file=str(path), kept_as=str(path.replace(f"{path}.damaged")))
        return _attempt(path, work)


def _read(state_home: Path, work: Callable[[Connection], list[T]]) -> list[T]:
    return _use(state_home, work) if file_in(state_home).exists() else []


def _fresh(target: Target) -> DatabaseStatus:
    return DatabaseStatus(database=target.name, path=_text(target.path), first_seen_at=now(), seen_at=now())


def _text(path: Path) -> str:
    return bytes(path).decode(errors="replace")


def _stored(connection: Connection, target: Target) -> list[DatabaseStatus]:
    found = column(connection, "SELECT CAST(standing AS BLOB) FROM standings WHERE key = ?", target.key)
    return [msgspec.json.decode(data, type=DatabaseStatus) for data in found]


def db_status(target: Target) -> DatabaseStatus:
    if unsaved := _unsaved.get(target.state_dir):
        return unsaved
    return next(iter(_read(target.state_home, lambda connection: _stored(connection, target))), _fresh(target))


def db_statuses(state_home: Path) -> list[DatabaseStatus]:
    def work(connection: Connection) -> list[DatabaseStatus]:
        found = column(connection, "SELECT CAST(standing AS BLOB) FROM standings")
        return [msgspec.json.decode(data, type=DatabaseStatus) for data in found]

    return _read(state_home, work)


def update(target: Target, change: Callable[[DatabaseStatus], Run | None]) -> DatabaseStatus:
    """Apply `change` once, atomically across processes, and add the run that it returns to the history.

    When the file cannot be written the change is kept in memory, and saved with the next one that can.
    """
    changed: list[tuple[DatabaseStatus, Run | None]] = []

    def apply(stored: list[DatabaseStatus]) -> tuple[DatabaseStatus, Run | None]:
        if not changed:
            current = _unsaved.get(target.state_dir) or next(iter(stored), _fresh(target))
            current.database = target.name
            changed.append((current, change(current)))
        return changed[0]

    def work(connection: Connection) -> None:
        current, run = apply(_stored(connection, target))
        connection.execute("REPLACE INTO standings VALUES (?, ?)", (target.key, msgspec.json.encode(current).decode()))
        if run:
            _append(connection, target, run)

    try:
        _use(target.state_home, work)
        _unsaved.pop(target.state_dir, None)
    except (MaintdError, OSError, faults.SqliteError) as error:
        if target.state_dir not in _unsaved:
            log.warning("history.unwritable", message=f"The history is not being kept: {error}")
        _unsaved[target.state_dir] = apply([])[0]
    return changed[0][0]


def _append(connection: Connection, target: Target, run: Run) -> None:
    connection.execute(
        """
        INSERT INTO runs (key, run_id, run) VALUES (:key, :run_id, :run);
        DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE key = :key ORDER BY id DESC LIMIT -1 OFFSET :each);
        DELETE FROM runs WHERE id <= last_insert_rowid() - :all;
        """,
        {
            "key": target.key,
            "run_id": run.run_id,
            "run": msgspec.json.encode(run).decode(),
            "each": RUNS_PER_DATABASE,
            "all": RUNS_IN_ALL,
        },
    )


def runs(state_home: Path, targets: Sequence[Target] | None = None, *, id_prefix: str = "", limit: int) -> list[Run]:
    """Newest first. Without `targets`, those of every database."""
    keys = None if targets is None else msgspec.json.encode([target.key for target in targets]).decode()
    query = """
        SELECT CAST(run AS BLOB) FROM runs
        WHERE (?1 IS NULL OR key IN (SELECT value FROM json_each(?1))) AND substr(run_id, 1, length(?2)) = ?2
        ORDER BY id DESC LIMIT ?3
    """

    def work(connection: Connection) -> list[Run]:
        return [msgspec.json.decode(data, type=Run) for data in column(connection, query, keys, id_prefix, limit)]

    return _read(state_home, work)

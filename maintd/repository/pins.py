"""Backups that rotation must leave, here and off-site, and the deletions that call for none.

Both are noted beside the backup, where losing the state folder does not lose them.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from maintd.base import files
from maintd.config.settings import Target
from maintd.repository import catalog
from maintd.repository.catalog import GONE_MARK, PIN_MARK, Backup

_T = TypeVar("_T")


class RowLoss(Struct, frozen=True):
    """One table's rows in a backup, and in the next."""

    table: str
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.table} fell from {self.before:,} rows to {self.after:,}"


class Pin(Struct, frozen=True):
    falls: list[RowLoss] = []
    seen_at: datetime | None = None
    """When the backup was taken that showed them."""
    incident: bool = False
    """It is the last from before damage that still stands."""


def _read(path: Path, kind: type[_T]) -> _T | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def _mark(target: Target, name: str, suffix: str) -> Path:
    return target.backup_dir / (name + suffix)


def _pin_of(target: Target, name: str) -> Pin | None:
    """A mark that cannot be read still keeps its backup."""
    mark = _mark(target, name, PIN_MARK)
    return _read(mark, Pin) or (Pin() if mark.exists() else None)


def reason(target: Target, name: str) -> str | None:
    """Why the backup of this name must stay, if it must."""
    if (pin := _pin_of(target, name)) is None:
        return None
    return "before damage" if pin.incident and not pin.falls else "before deletion"


def deletions(target: Target) -> dict[str, Pin]:
    """The backups that wait for `accept`, by name, newest first. With no mark, no manifest is read."""
    if not any(target.backup_dir.glob(f"*{PIN_MARK}")):
        return {}
    pins = {copy.path.name: _pin_of(target, copy.path.name) for copy in catalog.backups(target)}
    return {name: pin for name, pin in pins.items() if pin and (pin.falls or not pin.incident)}


def _store(target: Target, name: str, pin: Pin) -> None:
    if pin.falls or pin.incident:
        files.publish(_mark(target, name, PIN_MARK), msgspec.json.encode(pin), like=target.path)
    else:
        _mark(target, name, PIN_MARK).unlink(missing_ok=True)


def keep_for_falls(target: Target, backup: Backup, falls: list[RowLoss], seen_at: datetime) -> None:
    earlier = _pin_of(target, backup.path.name) or Pin()
    _store(target, backup.path.name, Pin(falls, earlier.seen_at or seen_at, earlier.incident))


def keep_for_incident(target: Target, backups: list[Backup], wanted: Backup | None) -> None:
    """Of `backups`, that one and no other."""
    for backup in backups:
        pin = _pin_of(target, backup.path.name) or Pin()
        if pin.incident != (backup is wanted):
            _store(target, backup.path.name, Pin(pin.falls, pin.seen_at, backup is wanted))


def release(target: Target) -> None:
    """The deletions were intended, or have been made good."""
    for name, pin in deletions(target).items():
        _store(target, name, Pin(incident=pin.incident))


def expected(target: Target, backup: Backup) -> dict[str, int]:
    """How many of its rows, by table, have gone on purpose since."""
    return _read(_mark(target, backup.path.name, GONE_MARK), dict[str, int]) or {}


def expect(target: Target, counts: Mapping[str, int] | None) -> None:
    """That many rows of the newest backup are about to go on purpose. None means any of them."""
    if (backup := catalog.newest_good(target)) and backup.manifest:
        noted = Counter(expected(target, backup)) | Counter(backup.manifest.rows if counts is None else counts)
        files.publish(_mark(target, backup.path.name, GONE_MARK), msgspec.json.encode(noted), like=target.path)


def expect_going_back(target: Target, to: datetime, rows: Mapping[str, int]) -> None:
    """A store of that moment, with those rows, is about to take the database's place.

    What a store lacks that is later than the newest backup, somebody else has deleted.
    """
    with suppress(OSError):  # a restore must not depend on writing to the backups' disk
        if (backup := catalog.newest_good(target)) and backup.manifest and to < backup.manifest.created_at:
            expect(target, Counter(backup.manifest.rows) - Counter(rows))

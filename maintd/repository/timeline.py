"""Where a database's points lie, and what is noted beside them, where losing the state folder does not lose it.

A capture that finds history missing, or a page changed behind SQLite's back, puts a *hold* on further points.
A restore, repair or accept begins a new *era*, which ends the hold.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Literal

import msgspec

from maintd.base import files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points import Chain, Facts, PointLog, describe
from maintd.repository import catalog


class Hold(msgspec.Struct, frozen=True):
    era: int
    about: Literal["history", "damage"]
    reason: str
    since: datetime


def log_of(target: Target) -> PointLog:
    return PointLog(target.backup_dir / "points", target.path, shared=target.backup.dir is not None)


def era(target: Target) -> int:
    with suppress(OSError, ValueError):
        return int(log_of(target).side_file("era").read_bytes())
    return 0


def start_afresh(target: Target) -> None:
    """Take the database as it is now for where history stands. A capture under way still belongs to the old era."""
    log = log_of(target)
    with suppress(OSError):  # without the folder there is nothing to compare with
        files.publish(log.side_file("era"), b"%d" % time.time_ns(), like=target.path)


def hold(target: Target) -> Hold | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        found = msgspec.json.decode(log_of(target).side_file("hold").read_bytes(), type=Hold)
        if found.era == era(target):
            return found
    return None


def put_hold(target: Target, found: Hold) -> None:
    with suppress(OSError):  # the next capture finds it again
        files.publish(log_of(target).side_file("hold"), msgspec.json.encode(found), like=target.path)


def missing_history(target: Target) -> str | None:
    found = hold(target)
    return found.reason if found and found.about == "history" else None


def last_facts(target: Target) -> Facts | None:
    """What the newest point knows of the database, unless a new era has begun since."""
    with suppress(OSError, BadCopyError):
        if (point := log_of(target).newest()) and (facts := describe(point)).era == era(target):
            return facts
    return None


@contextmanager
def paused(target: Target, control: Control) -> Iterator[None]:
    """Wait for a capture under way, and keep the next from opening the database."""
    log = log_of(target)
    if log.chains() or log.side_file("lock").exists():
        with log.locked(control):
            yield
    else:
        yield


def expire(target: Target, control: Control) -> list[Chain]:
    """Under `max_size`, the older chains get the room that the backups leave."""
    room = target.backup.max_size_bytes
    if room is not None:
        room -= sum(backup.size_bytes for backup in catalog.backups(target) if backup.ours)
    return log_of(target).expire(target.backup.keep_points_s, room, control)


def newest_chain_bytes(target: Target) -> int:
    """What `expire` cannot free, however small `max_size` is."""
    with suppress(OSError):
        return sum(chain.size_bytes for chain in log_of(target).chains()[-1:])
    return 0

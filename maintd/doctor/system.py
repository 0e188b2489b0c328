"""What the operating system says about a database's surroundings. Nothing here opens a connection."""

import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from maintd.base import files, units
from maintd.base.mounts import MOUNTS, SHARED_FILESYSTEMS, filesystem_of, is_mounted_alone
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import MaintdError
from maintd.report.problems import SPARE_BYTES
from maintd.repository.folder import Folder
from maintd.sqlite import holders, raw
from maintd.sqlite.connection import LIBRARY_VERSION

HUGE_WAL_BYTES = 64_000_000
PIN_LOOK_S = 1.0
MANY_DESCRIPTORS = 60
NEAR_LIMIT = 0.8


class Advice(Struct, frozen=True):
    check: str
    level: Literal["ok", "warning", "problem"]
    finding: str
    remedy: str = ""


def of_holders(path: Path) -> Iterator[Advice]:
    found, unsafe = holders.find(path), {holder.pid: holder for holder in holders.unsafe(path)}
    if not found and not unsafe:
        yield Advice("holders", "ok", "No process that maintd can see has the database open.")
    for holder in unsafe.values():
        yield Advice("holders", "problem", f"{holder} {holder.danger}.", _remedy(holder))
    for holder in (holder for holder in found if holder.pid not in unsafe):
        used, limit = _descriptors(holder.pid)
        text = f"{holder} has {units.count(holder.descriptors, 'descriptor')} on the database"
        text += f", and {used:,} open of a limit of {limit:,}." if limit else "."
        if limit and used >= NEAR_LIMIT * limit:
            yield Advice("holders", "problem", text, "Restart it before its writes fail, and raise its LimitNOFILE.")
        elif holder.descriptors >= MANY_DESCRIPTORS:
            yield Advice("holders", "warning", text, "It seems to leak connections. Restart it, and upgrade it.")
        else:
            yield Advice("holders", "ok", text)


def _remedy(holder: holders.Holder) -> str:
    if holder.elsewhere and not holder.deleted:
        return "Run `maintd run-now backup`, stop that process, and give it the database's whole folder."
    if holder.unlocked_write and not holder.lost_locks:
        return (
            "Have it use SQLite's usual locks, and run maintd on its machine. If it has crashed, "
            "start it again, which takes the transaction back; a stale `.lock` folder must be removed first."
        )
    return "Run `maintd run-now backup`, then restart that process. Open the file with nothing else first."


def _descriptors(pid: int) -> tuple[int, int | None]:
    with suppress(OSError):
        folder = holders.PROC / str(pid)
        limit = re.search(r"Max open files\s+(\d+)", (folder / "limits").read_text())
        return len(list((folder / "fd").iterdir())), int(limit[1]) if limit else None
    return 0, None


def of_wal(path: Path, pinning: list[holders.Holder]) -> Iterator[Advice]:
    size = files.size_of(raw.sidecar(path, "-wal"))
    text = f"The WAL is {units.size(size)}."
    if pinning:
        remedy = "No checkpoint can pass an open read. If it lasts, end or restart that process."
        yield Advice("wal", "warning", f"{text} {holders.names(pinning)} keeps a read open.", remedy)
    elif size > HUGE_WAL_BYTES:
        yield Advice("wal", "warning", text, "Run `maintd run-now checkpoint truncate`.")
    elif size:
        yield Advice("wal", "ok", text)


def of_ownership(path: Path) -> Iterator[Advice]:
    owner, advice = path.stat().st_uid, []
    for file in (path.parent, path, *(raw.sidecar(path, suffix) for suffix in raw.SIDECARS)):
        with suppress(FileNotFoundError):
            status, name = file.stat(), shlex.quote(str(file))
            shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if status.st_uid != owner and not shared and owner != 0:
                text = f"{file} belongs to user {status.st_uid}, and the database to user {owner}."
                advice.append(Advice("ownership", "problem", text, f"Run `chown {owner} {name}`."))
            elif not status.st_mode & stat.S_IWUSR:
                advice.append(Advice("ownership", "problem", f"{file} is read-only.", f"Run `chmod u+w {name}`."))
    if path.stat().st_mode & stat.S_IROTH and all(folder.stat().st_mode & stat.S_IXOTH for folder in path.parents):
        remedy = f"Run `chmod o-rwx {shlex.quote(str(path))}*`."
        advice.append(Advice("ownership", "warning", "Every user of this machine can read the database.", remedy))
    if os.geteuid() not in (0, owner):
        text = f"maintd runs as user {os.geteuid()}, and the database belongs to user {owner}."
        advice.append(Advice("ownership", "warning", text, "Run maintd as the owner."))
    yield from advice or [Advice("ownership", "ok", "Owners and modes are in order.")]


def of_space(target: Target) -> Iterator[Advice]:
    repository = Folder(target, Control())
    try:
        repository.require_disk()
    except MaintdError as error:
        yield Advice("space", "problem", error.cause, error.next_step)
    size = raw.total_bytes(target.path)
    places = {files.nearest(place).stat().st_dev: place for place in (repository.place, target.path.parent)}
    for place in places.values():
        free = files.free_bytes(place)
        text = f"{units.size(free)} is free at {place}."
        # A repair holds a raw copy, the new store and its journal at once.
        wanted = (3 if place == target.path.parent else 1) * size + SPARE_BYTES
        if free >= wanted:
            yield Advice("space", "ok", text)
        else:
            level: Literal["warning", "problem"] = "problem" if free < size + files.RESERVE_BYTES else "warning"
            yield Advice("space", level, text, f"Backups and repairs want {units.size(wanted)}. Free some space.")


def of_filesystem(path: Path, wal: bool) -> Iterator[Advice]:
    kind = filesystem_of(path, MOUNTS.read_text(errors="replace")) if MOUNTS.exists() else None
    if is_mounted_alone(path):
        yield Advice(
            "filesystem",
            "problem",
            "Only the database file is mounted here, so whoever opens it outside has another WAL or journal.",
            "Mount its folder instead.",
        )
    elif kind and wal and SHARED_FILESYSTEMS.fullmatch(kind):
        yield Advice(
            "filesystem",
            "warning",
            f"The database is in WAL mode on {kind}, where locks and shared memory are unreliable.",
            "Move it to a local disk, or have the application use a rollback journal.",
        )
    elif kind:
        yield Advice("filesystem", "ok", f"{'WAL' if wal else 'Rollback-journal'} mode on {kind}.")


def has_wal_reset_bug(version: int) -> bool:
    return version < 3_051_003 and not (3_050_007 <= version < 3_051_000 or 3_044_006 <= version < 3_045_000)


def of_library(version: int, wal: bool) -> Iterator[Advice]:
    """Our own version tells nothing about the application's."""
    if wal and version != LIBRARY_VERSION and version > 3_007_000 and has_wal_reset_bug(version):
        name = f"{version // 1_000_000}.{version // 1000 % 1000}.{version % 1000}"
        yield Advice(
            "sqlite",
            "warning",
            f"The application last wrote with SQLite {name}, whose WAL-reset bug can, rarely, corrupt a database.",
            "Give the application SQLite 3.51.3 or later (or 3.50.7, or 3.44.6).",
        )

"""Whether a daemon is running. Its lock says that it lives; its note, left behind, says that it died."""

import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import msgspec

from maintd.base import files
from maintd.config.settings import Target
from maintd.errors import BusyError
from maintd.sqlite import proc

ANSWER_S = 8


class Presence(msgspec.Struct):
    alive: bool = False
    pid: int | None = None
    started_at: datetime | None = None
    databases: list[str] = []
    """The keys of those that it manages."""

    @property
    def died(self) -> bool:
        return self.pid is not None and not self.alive


def look(state_home: Path) -> Presence:
    presence = Presence()
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
        presence = msgspec.json.decode((state_home / "daemon.json").read_bytes(), type=Presence)
    presence.alive = False
    if (state_home / "daemon.lock").exists():
        if (descriptor := files.try_lock(state_home / "daemon.lock")) is None:
            presence.alive = True
        else:
            os.close(descriptor)
    return presence


@contextmanager
def claimed(state_home: Path) -> Iterator[None]:
    """One daemon to a state folder."""
    # `look` takes the lock for an instant.
    if (descriptor := files.wait_for_lock(files.make_folder(state_home) / "daemon.lock", patience_s=1)) is None:
        raise BusyError(
            f"A maintd daemon is already running here, as process {look(state_home).pid}.",
            "Stop it first, or send it SIGHUP to make it read the configuration again.",
        )
    try:
        yield
        with suppress(OSError):
            (state_home / "daemon.json").unlink()
    finally:
        os.close(descriptor)


def announce(state_home: Path, started_at: datetime, targets: Sequence[Target]) -> None:
    """Also puts the lock and the note back if the state folder was deleted under us."""
    note = msgspec.json.encode(Presence(True, os.getpid(), started_at, [target.key for target in targets]))
    # A full disk is a reason to keep running, not to stop.
    with suppress(OSError):
        if not (state_home / "daemon.lock").exists():
            files.try_lock(files.make_folder(state_home) / "daemon.lock")
        path = state_home / "daemon.json"
        if not path.exists() or path.read_bytes() != note:
            files.publish(path, note)


def ask_to_reload(state_home: Path, takes: Sequence[Target] = (), drops: Sequence[Target] = ()) -> bool | None:
    """Whether the daemon was told, and then took on and dropped these. None if none is running."""
    deadline, signalled = time.monotonic() + ANSWER_S, None
    while (daemon := look(state_home)).alive:
        if daemon.pid and daemon.pid != signalled and _has_the_lock(daemon.pid, state_home):
            with suppress(OSError):
                os.kill(daemon.pid, signal.SIGHUP)
                signalled = daemon.pid
        has_all = all(target.key in daemon.databases for target in takes)
        if signalled and has_all and not any(target.key in daemon.databases for target in drops):
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return None


def _has_the_lock(pid: int, state_home: Path) -> bool:
    """The number in the note may be one of another container, and SIGHUP ends most programs."""
    if not (proc.PROC / "self").exists():
        return True
    lock = (state_home / "daemon.lock").stat()
    return any(os.path.samestat(file.status, lock) for file in proc.descriptors(pid, "daemon.lock"))

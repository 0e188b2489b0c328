"""Noticing that the configuration or the installed maintd has changed, and becoming the new maintd."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import maintd
from maintd.base import umask

SETTLE_S = 1.5
"""How long a file must stay as it is: an editor or an installer may be half way through."""
TRIAL_S = 20


class Change:
    """Watches one file, which may come, go or be replaced."""

    def __init__(self, file: Callable[[], Path | None]) -> None:
        self._file = file
        self._taken = self._seen = self._stamp()
        self._seen_s = time.monotonic()

    def _stamp(self) -> object:
        with suppress(OSError):
            if file := self._file():
                status = file.stat()
                return file, status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def has_settled(self) -> bool:
        """Whether the file differs from when it was last taken, and has stopped changing."""
        if (stamp := self._stamp()) != self._seen:
            self._seen, self._seen_s = stamp, time.monotonic()
        return stamp != self._taken and time.monotonic() - self._seen_s >= SETTLE_S

    def take(self) -> None:
        """Call before reading the file, so that a later change is noticed."""
        self._taken = self._stamp()


def of_program() -> Change:
    """That file holds the version, and every installation writes it anew."""
    return Change(lambda: Path(maintd.__file__))


def new_program_works(config_file: Path | None) -> bool:
    """Whether the maintd that is installed now starts, and takes the configuration."""
    options = ["--config", str(config_file)] if config_file else []
    command = [sys.executable, "-P", "-m", "maintd", "config", "show", *options]
    try:
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_S)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return trial.returncode == 0


def restart(variables: Mapping[str, str]) -> NoReturn:
    """Run the same command line in this process, so that a supervisor or a container sees no end."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the new program handles it
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if (inherited := umask.inherited()) >= 0:
        os.umask(inherited)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **variables})

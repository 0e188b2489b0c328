"""The daemon's side of the capture worker: start it, tell it the databases, start it again, and say if it hangs."""

import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress

import structlog

from maintd.base import units
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.daemon.signals import LAST_SEND_S
from maintd.errors import MaintdError
from maintd.repository import lag

_WORKER = "from maintd.base.startup import load; load('maintd.daemon.worker').main()"
_RESTART_S = 10.0
"""The least time between two starts."""
_HUNG_S = 5 * units.MINUTE

log = structlog.get_logger()


class Capturing:
    """With no database to capture there is no process."""

    def __init__(self) -> None:
        self._targets: list[Target] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._started_s = self._looked_s = float("-inf")

    def manage(self, targets: list[Target]) -> None:
        wanted = [target for target in targets if target.schedule.capture_s]
        if wanted != self._targets:
            self._targets = wanted
            self._tell()
        self.tend()

    def tend(self) -> None:
        if self._process and (code := self._process.poll()) is not None:
            self.ask_to_stop()
            self._process = None
            how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            log.error("points.worker_ended", message=f"The capture process {how}. It is started again.")
            for target in self._targets:
                lag.fell_behind(target, "local", MaintdError(f"The capture process {how}.", "See the daemon's log."))
        if self._process is None and self._targets and time.monotonic() >= self._started_s + _RESTART_S:
            self._start()
        if self._process and time.monotonic() >= self._looked_s + _HUNG_S:
            self._looked_s = time.monotonic()
            for target in filter(_hangs, self._targets):
                lag.fell_behind(target, "local", MaintdError("A capture has not ended.", "Run `maintd doctor`."))

    def _start(self) -> None:
        self._started_s = self._looked_s = time.monotonic()
        with suppress(OSError):  # out of memory or of processes: we try again
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER],
                stdin=subprocess.PIPE,
                start_new_session=True,
                env={"MALLOC_ARENA_MAX": "1", **os.environ},  # glibc would keep a heap for each thread
            )
        self._tell()

    def _tell(self) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(pickle.dumps(self._targets))
                self._process.stdin.flush()

    def ask_to_stop(self) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.close()

    def stop(self, deadline: float) -> None:
        """It is given longer where it has last points to send."""
        if any(target.backup.offsite for target in self._targets):
            deadline += LAST_SEND_S
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline - time.monotonic(), 0))
            self._process.kill()


def _hangs(target: Target) -> bool:
    seen = lag.read(target, "local") or lag.Lag()
    limit_s = _HUNG_S + (seen.interval_s or target.schedule.capture_s or 0)
    return not seen.trouble and (seen.current_at is None or (now() - seen.current_at).total_seconds() > limit_s)

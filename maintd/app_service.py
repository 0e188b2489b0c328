"""Stopping the application's systemd unit for work that cannot run beside it. maintd never signals a process."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from maintd.errors import MaintdError
from maintd.visit import Visit

TIMEOUT_S = 120
LET_GO_S = 5


@contextmanager
def stopped(visit: Visit) -> Iterator[None]:
    """The unit is on record before it is stopped, so if we are killed the next visit starts it again."""
    unit = visit.target.service
    scope = next((scope for scope in ("--user", "--system") if unit and _systemctl(scope, "is-active", unit)), None)
    if unit is None or scope is None:
        yield
        return
    visit.record.stopped_service = f"{scope} {unit}"
    visit.save()
    try:
        visit.control.step("stopping the service")
        if not _systemctl(scope, "stop", unit):
            raise MaintdError(f"systemctl could not stop {unit}.", "Stop the application yourself and try again.")
        structlog.get_logger().info("service.stopped", unit=unit)
        deadline = time.monotonic() + LET_GO_S
        while visit.held() and time.monotonic() < deadline:
            visit.control.sleep(0.1)
        yield
    finally:
        visit.reopen()
        resume(visit)


def resume(visit: Visit) -> None:
    if visit.record.stopped_service:
        scope, _, unit = visit.record.stopped_service.partition(" ")
        if _systemctl(scope, "start", unit):
            structlog.get_logger().info("service.started", unit=unit)
            visit.record.stopped_service = None
            visit.save()
        else:
            structlog.get_logger().error("service.start_failed", unit=unit, next_step=f"systemctl {scope} start {unit}")


def _systemctl(scope: str, verb: str, unit: str) -> bool:
    if shutil.which("systemctl") is None:
        return False
    command = ["systemctl", scope, "--no-ask-password", verb, "--", unit]
    try:
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=TIMEOUT_S).returncode == 0
    except subprocess.TimeoutExpired:
        return False

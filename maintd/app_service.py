"""Stopping the application, through systemd or the user's commands, for work that cannot run beside it.

maintd never signals a process of the application's.
"""

import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import structlog

from maintd.base import umask
from maintd.config.settings import Target
from maintd.errors import MaintdError
from maintd.visit import Visit

TIMEOUT_S = 120
"""For a question to systemd, and for a start. A stop takes as long as the unit or the command allows."""
LET_GO_S = 5
SCOPES = ("--user", "--system")
_BY_COMMAND = "command"
_IN_BETWEEN = ("activating", "deactivating", "reloading", "refreshing")
_POLL_S = 0.1


def can_stop(target: Target) -> bool:
    return bool(target.service or target.stop_command)


@contextmanager
def stopped(visit: Visit) -> Iterator[None]:
    """It is on record before it is stopped, so if we are killed the next visit starts it again."""
    if visit.stopping:
        yield
        return
    target, unit = visit.target, visit.target.service
    scope = next((scope for scope in SCOPES if unit and _is_running(scope, unit)), None)
    if unit and scope:
        visit.record.stopped_service, stop = f"{scope} {unit}", _systemctl(scope, "stop", unit)
    elif target.stop_command:  # an idle application in a container does not show, so it is always asked
        visit.record.stopped_service, stop = _BY_COMMAND, list(target.stop_command)
    else:
        yield
        return
    visit.save()
    visit.stopping = True
    try:
        _stop(visit, stop)
        deadline = time.monotonic() + LET_GO_S
        while visit.held() and time.monotonic() < deadline:
            visit.control.sleep(_POLL_S)
        yield
    finally:
        visit.stopping = False
        visit.reopen()
        resume(visit)


def _stop(visit: Visit, command: Sequence[str]) -> None:
    name, next_step = visit.target.service or command[0], "Stop the application yourself and try again."
    visit.control.step("stopping the service")
    try:
        process = _start(command)
    except OSError as error:
        raise MaintdError(f"Cannot run {command[0]}: {error.strerror}.", "Correct `stop_command`.") from None
    try:
        while process.poll() is None:
            visit.control.sleep(_POLL_S)
    finally:
        process.kill()
        process.wait()
    if not process.returncode:
        structlog.get_logger().info("service.stopped", unit=name)
    elif visit.target.service:
        raise MaintdError(f"systemctl could not stop {name}.", f"{next_step} `maintd doctor` may know why.")
    elif visit.target.path.exists():
        raise MaintdError(
            f"`stop_command` ended with exit code {process.returncode}. Nothing was changed.",
            "Run it yourself to see why.",
        )
    else:  # on a new machine there is nothing to stop yet
        visit.record.stopped_service = None
        visit.save()


def resume(visit: Visit) -> None:
    if not (start := _way_to_start(visit)):
        return
    name, command, next_step = start
    if _starts(visit, command):
        structlog.get_logger().info("service.started", unit=name)
        visit.record.stopped_service = None
        visit.save()
    else:
        structlog.get_logger().error("service.start_failed", unit=name, next_step=next_step)


def still_stopped(visit: Visit) -> str:
    """For people: that `resume` has failed, and what to do. Empty if it has not."""
    start = _way_to_start(visit)
    return f"maintd stopped the application, and could not start it again. {start[2]}" if start else ""


def _way_to_start(visit: Visit) -> tuple[str, list[str], str] | None:
    """Its name, the command, and the next step if that fails. None if there is nothing for us to start."""
    if not visit.record.stopped_service:
        return None
    scope, _, name = visit.record.stopped_service.partition(" ")
    if scope != _BY_COMMAND:
        return name, _systemctl(scope, "start", name), shlex.join(["systemctl", scope, "start", name])
    if command := list(visit.target.start_command or ()):  # else it is for a maintd with that configuration
        return command[0], command, "Run the database's `start_command` yourself."
    return None


def _starts(visit: Visit, command: Sequence[str]) -> bool:
    """A start that is still under way is left to finish: it may be waiting for a stop, or be the application itself."""
    try:
        process = _start(command)
    except OSError:
        return False
    began = time.monotonic()
    while process.poll() is None and time.monotonic() - began < (2 if visit.control.stop.is_set() else TIMEOUT_S):
        time.sleep(_POLL_S)
    return not process.returncode


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    """Its output may hold credentials, and Ctrl-C is not meant for it."""
    nothing = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True, umask=umask.inherited()
    )


def _is_running(scope: str, unit: str) -> bool:
    """Also one that hangs or fails again and again as it starts, as one does on a bad store."""
    answer = _ask(_systemctl(scope, "is-active", unit))
    return answer is not None and (answer.returncode == 0 or answer.stdout.strip() in _IN_BETWEEN)


def describe(scope: str, unit: str) -> dict[str, str] | None:
    """The unit's properties, or None if that manager cannot be reached."""
    answer = _ask(_systemctl(scope, "show", unit, "--property=Id,LoadState,ActiveState,MainPID,CanStop"))
    if answer is None or answer.returncode:
        return None
    return {name: said for name, _, said in (line.partition("=") for line in answer.stdout.splitlines())}


def _systemctl(scope: str, verb: str, unit: str, *options: str) -> list[str]:
    return ["systemctl", scope, "--no-ask-password", verb, *options, "--", unit]


def _ask(command: Sequence[str]) -> "subprocess.CompletedProcess[str] | None":
    with suppress(subprocess.TimeoutExpired):
        if shutil.which(command[0]):
            return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=TIMEOUT_S)
    return None

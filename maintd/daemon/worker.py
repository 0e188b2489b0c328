"""The capture worker: one process beside the daemon, with a thread for each database and one more if it has a remote.

It is a process of its own because it reads `-shm` files, which would drop the locks of the daemon's probes.
The daemon sends it the list of databases on standard input whenever that changes, and closes that to end it.
"""

import os
import pickle
import sys
import threading
import time
from contextlib import closing, suppress

import structlog

from maintd.base import startup
from maintd.base.clock import now
from maintd.base.units import HOUR, MINUTE
from maintd.config.settings import Target
from maintd.control import Control
from maintd.daemon import signals
from maintd.daemon.signals import LAST_SEND_S
from maintd.errors import BusyError, DeferredError, MaintdError, StoppedError
from maintd.jobs.capture import Recorder
from maintd.report import log as logs
from maintd.repository import lag
from maintd.repository.repository import Repository
from maintd.sqlite import holders
from maintd.sqlite.faults import explain

_WATCH_S = 0.25
_IDLE_WATCH_S = 2.5
_SEND_S = 50.0
_LAST_CAPTURE_S = 1.5
"""How long a stop waits for what has come since the last point."""
_REST_PER_COST = 10
"""Captures get about a tenth of a core, and in rollback-journal mode a tenth of the application's time."""
_REST_PER_FAILURE = 50
_AT_ONCE = 3
"""Bounds the memory with many databases. One on a hung disk still holds up no other."""

log = structlog.get_logger()
_capturing, _sending = threading.Semaphore(_AT_ONCE), threading.Semaphore(1)


def rest_after(interval_s: float, costs_s: tuple[float, float]) -> float:
    """By the cheaper of the last two captures: a base, or the first after a restart, is no reason to slow down."""
    return max(interval_s, _REST_PER_COST * min(costs_s))


class _Follower:
    """Keeps one database's points up with it."""

    def __init__(self, target: Target) -> None:
        assert target.schedule.capture_s
        self.target = target
        self._interval_s = target.schedule.capture_s
        self._control, self._sending_control = Control(), Control()
        self._repository = Repository(target, self._control)
        self._leaving = threading.Event()
        self._unsent = threading.Event()
        self._recorder: Recorder | None = None
        self._costs_s = (0.0, 0.0)
        self._last_point: object = None
        self._watch_s = _WATCH_S
        self._failing: dict[lag.Place, type] = {}
        self.thread = threading.Thread(target=self._follow, name=f"capture {target.name}", daemon=True)
        self.thread.start()
        self.sender = threading.Thread(target=self._ship, name=f"send {target.name}", daemon=True)
        self.sender.start()

    def leave(self) -> None:
        self._leaving.set()

    def stop(self) -> None:
        self._leaving.set()
        self._control.stop.set()

    def stop_sending(self) -> None:
        self._sending_control.stop.set()

    def _follow(self) -> None:
        due_at = 0.0
        while not self._leaving.wait(min(self._watch_s, max(due_at - time.monotonic(), 0))):
            if (began := time.monotonic()) >= due_at:
                due_at = max(began + self._attempt(), time.monotonic() + min(_WATCH_S, self._interval_s))
            elif self._recorder:
                self._recorder.watch()
        if self._recorder and "local" not in self._failing and not self._control.stop.is_set():
            self._attempt()

    def _attempt(self) -> float:
        """Returns how long after its start the next is due."""
        began, spent_s = time.monotonic(), time.thread_time()
        try:
            return self._catch_up()
        except Exception as error:  # noqa: BLE001  (whatever it is, status must know and we must try again)
            self._fell_behind("local", error)
            if isinstance(error, DeferredError):  # one that took long has kept the application waiting
                return HOUR if time.monotonic() - began > 1 else MINUTE
            return max(self._interval_s, min(_REST_PER_FAILURE * (time.thread_time() - spent_s), 10 * MINUTE))

    def _catch_up(self) -> float:
        at = now()
        recorder = self._recorder = self._recorder or Recorder(self._repository)
        self._watch_s = _IDLE_WATCH_S
        if recorder.due():
            self._watch_s = _WATCH_S
            with _capturing:
                at, spent_s = now(), time.thread_time()
                captured = recorder.capture()
            cost_s = max(time.thread_time() - spent_s, captured.stalled_s)
            self._costs_s = (self._costs_s[1], cost_s)
            self._repository.close()
            if captured.point != self._last_point:  # which another process may have stored
                self._last_point = captured.point
                self._unsent.set()
        rest_s = rest_after(self._interval_s, self._costs_s)
        lag.caught_up(self.target, "local", at, round(rest_s) if round(rest_s) > self._interval_s + 1 else None)
        self._caught_up("local")
        recorder.tidy()
        return rest_s

    def _ship(self) -> None:
        """It ends with the last point, so that a machine which is stopped and thrown away loses nothing."""
        if not self.target.backup.offsite:
            return
        while not (self._unsent.wait(_WATCH_S) or self._leaving.is_set()):
            pass
        thorough = True
        while not self._leaving.is_set():
            began = time.monotonic()
            with _sending:
                thorough = not self._send(thorough=thorough) and thorough
            self._leaving.wait(min(_SEND_S, 10 * self._interval_s) - (time.monotonic() - began))
        self.thread.join()
        if not self._sending_control.stop.is_set():
            self._send(thorough=False, patience_s=LAST_SEND_S)

    def _send(self, *, thorough: bool, patience_s: float = 0) -> bool:
        """Says whether the remote now has every point."""
        from maintd.jobs import offsite, reporting

        if not (self._unsent.is_set() or reporting.is_due(self.target)):
            if (local := lag.read(self.target, "local")) and local.current_at:
                lag.caught_up(self.target, "offsite", local.current_at)
            return True
        self._unsent.clear()
        try:
            with closing(Repository(self.target, self._sending_control)) as repository:
                offsite.send(repository, ("points",), thorough=thorough, patience_s=patience_s)
        except Exception as error:  # noqa: BLE001  (as above)
            self._unsent.set()
            if not isinstance(error, BusyError):
                self._fell_behind("offsite", error)
            return False
        self._caught_up("offsite")
        return True

    def _fell_behind(self, place: lag.Place, error: Exception) -> None:
        if isinstance(error, StoppedError):
            return
        is_news = self._failing.get(place) is not type(error)
        self._failing[place] = type(error)
        if isinstance(error, OSError) and error.strerror:
            error = explain(error, self.target.path)
        elif not isinstance(error, MaintdError):
            crash = logs.crash_fields(error)
            if is_news:
                log.error("job.crashed", database=self.target.name, **crash)
            error = MaintdError(f"maintd met an unexpected {crash['error']}.", "Please report this.")
            if place == "local":
                self._recorder = None
        lag.fell_behind(self.target, place, error)
        if is_news:
            log.warning("points.behind", database=self.target.name, place=place, message=str(error))

    def _caught_up(self, place: lag.Place) -> None:
        if self._failing.pop(place, None):
            log.info("points.caught_up", database=self.target.name, place=place)


def main() -> None:
    startup.give_large_blocks_back()
    holders.declare_ours()
    logs.setup(as_json=True)
    sys.excepthook = lambda _type, error, _trace: log.error("thread.crashed", exc_info=error)
    followers: dict[str, _Follower] = {}

    def end() -> None:
        leaving, deadline = list(followers.values()), time.monotonic() + _LAST_CAPTURE_S
        for tell, grace_s in ((_Follower.leave, 0.0), (_Follower.stop, 0.5)):
            for follower in leaving:
                tell(follower)
            for follower in leaving:
                follower.thread.join(deadline + grace_s - time.monotonic())
        for grace_s in (LAST_SEND_S, LAST_SEND_S + 1):  # the second is for an upload under way to be ended
            for follower in leaving:
                follower.sender.join(deadline + grace_s - time.monotonic())
            for follower in leaving:
                follower.stop_sending()
        os._exit(0)  # being killed anywhere is safe

    signals.handle(dict.fromkeys(signals.STOP_SIGNALS, end))
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            wanted: dict[str, Target] = {target.key: target for target in pickle.load(sys.stdin.buffer)}
            for key in [key for key, follower in followers.items() if follower.target != wanted.get(key)]:
                followers[key].stop_sending()
                followers.pop(key).stop()
            followers |= {key: _Follower(target) for key, target in wanted.items() if key not in followers}
    end()

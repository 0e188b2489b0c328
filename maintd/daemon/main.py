"""The daemon's main loop: the scheduler, signals, reloading and stopping."""

import functools
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from operator import methodcaller
from pathlib import Path

import structlog
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from maintd import __version__
from maintd.base import startup, units
from maintd.base.clock import now
from maintd.config import Config, cron, hints, load, source
from maintd.config.settings import Target
from maintd.control import Control
from maintd.daemon import presence, renewal, signals
from maintd.daemon.capturing import Capturing
from maintd.daemon.watcher import Watcher
from maintd.errors import MaintdError, UsageError
from maintd.model import Problem
from maintd.report import history
from maintd.report.status import DatabaseStatus

RUNS_AT_ONCE = 2
"""Every profile has the same slot, and the applications need the disk too. Probes and repairs do not count."""
TICK_S = 2.0
_SETTINGS = "settings"
CLOCK_JUMP_S = 5.0
TRIAL_GAP_S = 60.0
STOP_S = signals.GRACE_S + 0.3

log = structlog.get_logger()
_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Daemon:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.control = Control()
        self.watchers: dict[str, Watcher] = {}
        self._leaving: list[Watcher] = []
        self._capturing = Capturing()
        self._notifier = Notifier()
        self._turns = threading.Semaphore(RUNS_AT_ONCE)
        self._ports: dict[str, Callable[[], None]] = {}
        self._started_at = now()
        self._wake = threading.Event()
        self._reload_wanted = self._restart_wanted = self._stop_wanted = False
        self._settings = renewal.Change(lambda: self._named_file() or source.default_file())
        self._program = renewal.of_program()
        self._next_trial_s: float | None = None
        self._rejection = ""
        """Why the configuration file, as it is now, is not in force."""
        # By default APScheduler drops whatever is a second late.
        self.scheduler = BackgroundScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None, "coalesce": True})
        # It would warn of every probe that it skips because the last one is still going.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)

    def run(self) -> None:
        signals.handle({signal.SIGHUP: self._ask_to_reload} | dict.fromkeys(signals.STOP_SIGNALS, self._ask_to_stop))
        if not self.config.targets and not self.config.discover:
            raise UsageError(f"{self.config.file} says discover = false and lists no database.", "Add a [[database]].")
        self._vet(self.config)
        startup.give_large_blocks_back()
        with presence.claimed(self.config.state_home):
            self.start()
            try:
                self._loop()
            finally:
                self.stop()
        if self._restart_wanted and not self._stop_wanted:
            renewal.restart(self._notifier.handover)

    def _ask_to_stop(self) -> None:
        self._stop_wanted = True
        self.control.stop.set()
        self._wake.set()

    def _ask_to_reload(self) -> None:
        self._reload_wanted = True
        self._wake.set()

    def _vet(self, config: Config) -> None:
        if not any(scope.alerts.urls for scope in config.scopes):
            config.require_secrets()
        for missing in config.missing_secrets:  # one address must not silence the others
            log.warning("config.secret_missing", message=f"Going on without it: {missing.cause}")
        with suppress(OSError):
            history.db_statuses(config.state_home)

    def start(self) -> None:
        self._open_ports(self.config)
        log.info("daemon.started", version=__version__, pid=os.getpid(), config=self.config.file)
        if not self.config.targets:
            log.warning(
                "daemon.idle", message="There is no database yet. Hermes's stores are picked up as they appear."
            )
        self.scheduler.start()
        self._manage(self.config.targets)
        self._tell_of_rejection()
        self._plan_watchdog()
        self._notifier.send("READY=1")

    def _loop(self) -> None:
        looked_at, drift = time.monotonic(), time.time() - time.monotonic()
        while not self.control.stop.is_set():
            self._wake.wait(min(TICK_S, self.config.schedule.probe_s))
            self._wake.clear()
            if self._is_outdated():
                log.info("daemon.restarting", message="Another maintd has been installed, and takes over.")
                self._restart_wanted = True
                return
            if self._reload_wanted or self._settings.has_settled():
                self._reload_wanted = False
                self.reload()
            before, drift = drift, time.time() - time.monotonic()
            if abs(drift - before) > CLOCK_JUMP_S:
                # APScheduler sleeps through a suspend, and after a step back it would wait for the old time.
                log.info("daemon.clock_moved", by_s=round(drift - before))
                self._plan_watchdog()
                for watcher in self.watchers.values():
                    self._plan(watcher)
            if not self.control.stop.is_set():
                self._capturing.tend()
            for key, watcher in self.watchers.items():
                if watcher.wants_turn:
                    self.scheduler.add_job(watcher.start_due, executor=key, id=f"{key} turn", replace_existing=True)
            if time.monotonic() - looked_at >= self.config.schedule.probe_s:
                looked_at = time.monotonic()
                self._manage(self.config.find_targets())

    def _is_outdated(self) -> bool:
        """Our children are the new program already. But a daemon that works is better than one that cannot start."""
        is_time_to_retry = self._next_trial_s is not None and time.monotonic() >= self._next_trial_s
        if not (self._program.has_settled() or is_time_to_retry):
            return False
        self._program.take()
        if renewal.new_program_works(self._named_file()):
            return True
        if not is_time_to_retry:
            message = "The newly installed maintd does not start, so the old one goes on. See `maintd config check`."
            log.error("daemon.restart_failed", message=message)
        self._next_trial_s = time.monotonic() + TRIAL_GAP_S
        return False

    def _named_file(self) -> Path | None:
        """Also one that has vanished: going on with the defaults could prune what it kept."""
        file = self.config.file
        return file if file and (self.config.named or not os.path.lexists(file)) else None

    def reload(self) -> None:
        self._notifier.send("RELOADING=1")
        self._settings.take()
        try:
            config = load(self._named_file(), self.config.selected)
            self._refuse_emptied(config)
            self._vet(config)
            self._open_ports(config)
        except (MaintdError, OSError) as error:
            self._rejection = str(error)
            self._manage(self.config.targets)
            self._tell_of_rejection()
            log.error("config.rejected", message=f"{error} The old settings stay in force, and the weekly run waits.")
            self._notifier.send("STATUS=The configuration file is bad; the old settings stay in force")
        else:
            self.config, self._rejection = config, ""
            self._manage(config.targets)
            self._tell_of_rejection()
            log.info("config.reloaded", config=config.file)
            self._report_status()
        self._notifier.send("READY=1")

    def _refuse_emptied(self, config: Config) -> None:
        """As a full disk leaves it. Taking it would end the copying of each listed database, and the alerts too."""
        had_settings = self.config.file is not None and not self.config.is_empty
        if had_settings and config.file and not source.read_text(config.file).strip():
            raise UsageError(f"{config.file} has become empty.", "Put it back. To mean the defaults, write a comment.")

    def _tell_of_rejection(self) -> None:
        """Raise that problem for status and the alerts, or clear it."""
        for target in self.config.targets:
            detail = f"{self._rejection} It goes on copying by the old settings, and the weekly run waits."
            again = hints.command(target, "config check")
            problem = Problem("settings_rejected", "the daemon refuses the configuration", detail, again, _SETTINGS)
            raised = [problem] if self._rejection else []
            history.update(target, methodcaller("take_problems", raised, [_SETTINGS]))

    def _manage(self, targets: list[Target]) -> None:
        """Make the watchers match the targets. A run under way ends with the settings that it began with."""
        if self._rejection:  # the change may have been meant to keep what the old settings prune
            targets = [replace(target, schedule=replace(target.schedule, maintain=None)) for target in targets]
        wanted = {target.key: target for target in targets}
        changed = wanted.keys() != self.watchers.keys()
        for key in self.watchers.keys() - wanted.keys():
            watcher = self.watchers.pop(key)
            watcher.retired = True
            self._leaving = [other for other in (*self._leaving, watcher) if other.busy]
            self._unplan(key)
            self.scheduler.remove_executor(key, shutdown=False)
            log.info("database.removed", database=watcher.target.name, path=watcher.target.path)
        for key, target in wanted.items():
            if key not in self.watchers:
                self.watchers[key] = Watcher(target, self.control, self._turns)
                # A thread each, so that a database on a hung disk holds up no other.
                self.scheduler.add_executor(ThreadPoolExecutor(1), key)
                log.info("database.added", database=target.name, path=target.path)
            elif self.watchers[key].target == target:
                continue
            self.watchers[key].target = target
            self._plan(self.watchers[key])
        self._capturing.manage(targets)
        presence.announce(self.config.state_home, self._started_at, targets)
        if changed:
            self._report_status()

    def _report_status(self) -> None:
        self._notifier.send(f"STATUS=Managing {units.count(len(self.watchers), 'database')}")

    def _unplan(self, key: str) -> None:
        for job in self.scheduler.get_jobs():
            if job.executor == key:
                job.remove()

    def _plan(self, watcher: Watcher) -> None:
        key, settings = watcher.target.key, watcher.target.schedule
        self._unplan(key)
        add = functools.partial(self.scheduler.add_job, executor=key)
        add(watcher.probe, "interval", seconds=settings.probe_s, next_run_time=now(), id=f"{key} probe")
        for name, line in (("backup", settings.backup), ("maintain", settings.maintain)):
            if line:
                add(watcher.start_due, CronTrigger(line, settings.timezone), id=f"{key} {name}")

    def _plan_watchdog(self) -> None:
        """A scheduled job, so that the pings end if the scheduler does. It has the default executor to itself."""
        if seconds := self._notifier.watchdog_s:
            ping = functools.partial(self._notifier.send, "WATCHDOG=1")
            self.scheduler.add_job(
                ping, "interval", seconds=seconds / 4, next_run_time=now(), id="watchdog", replace_existing=True
            )

    def _open_ports(self, config: Config) -> None:
        wanted = {scope.metrics.listen for scope in config.scopes if scope.metrics.listen}
        for address in wanted - self._ports.keys():
            from maintd.report import metrics

            self._ports[address] = metrics.serve(address, functools.partial(self._db_statuses, address))
        for address in self._ports.keys() - wanted:
            self._ports.pop(address)()

    def _db_statuses(self, address: str) -> list[DatabaseStatus]:
        targets = [watcher.target for watcher in list(self.watchers.values())]
        return [history.db_status(target) for target in targets if target.metrics.listen == address]

    def stop(self) -> None:
        deadline = time.monotonic() + STOP_S
        self._notifier.send("RELOADING=1" if self._restart_wanted else "STOPPING=1")
        self.control.stop.set()
        self._capturing.ask_to_stop()
        self.scheduler.shutdown(wait=False)
        watchers = [*self.watchers.values(), *self._leaving]
        for child in [child for watcher in watchers for child in watcher.children]:
            child.process.terminate()
        while any(watcher.busy or watcher.probing for watcher in watchers) and time.monotonic() < deadline:
            time.sleep(0.02)
        for child in [child for watcher in watchers for child in watcher.children]:
            child.process.kill()
        self._capturing.stop(deadline)
        if self._rejection:
            self._rejection = ""
            self._tell_of_rejection()
        log.info("daemon.stopped")


class Notifier:
    """Talking to the systemd that started us, if one did."""

    def __init__(self) -> None:
        self.handover = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        """What a program that takes our place, in this process, must find in its environment."""
        # Taken out of the environment, or rclone in a child would report as the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        is_ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog_s = int(microseconds) / 1e6 if is_ours and microseconds.isdecimal() else None

    def send(self, *assignments: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(0.2)
                message = "\n".join(assignment.replace("\n", " ") for assignment in assignments)
                channel.sendto(message.encode(errors="replace"), self._address)


class CronTrigger(BaseTrigger):  # type: ignore[misc]
    """Cron lines for APScheduler, whose own parser takes weekday 0 for Monday and fires twice in autumn."""

    def __init__(self, expression: str, timezone: str | None) -> None:
        self.expression = expression
        self.timezone = timezone

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return cron.next_slot(self.expression, self.timezone, max(now, previous_fire_time or now))

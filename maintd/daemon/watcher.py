"""The daemon's care of one database: probe it, and start whatever is due."""

import threading
import time
from contextlib import suppress
from datetime import datetime

import structlog

from maintd import report, runner, state
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.control import Control
from maintd.daemon import schedule
from maintd.daemon.child import Child
from maintd.daemon.schedule import BACKUP, CHECK, FILL, REPAIR, VACUUM, Work
from maintd.errors import MaintdError
from maintd.health import moment
from maintd.model import Status
from maintd.report import history
from maintd.report.status import DatabaseStatus
from maintd.repository import lag
from maintd.sqlite.faults import SqliteError

REPAIR_PAUSE_S = 60
"""After a repair that did not heal. The runner's own back-off counts only attempts that got as far as starting."""
WAITING_PAUSE_S = 300
"""Between two tries of work that waits for its moment."""

log = structlog.get_logger()


class Watcher:
    def __init__(self, target: Target, control: Control, turns: threading.Semaphore) -> None:
        self.target = target
        self.children: list[Child] = []
        self.probing = False
        self.retired = False
        self.wants_turn = False
        self._control = control
        self._turns = turns
        self._working = threading.Lock()
        self._repairing = threading.Lock()
        self._no_repair_before = 0.0
        self._no_waiting_work_before = 0.0
        self._checked_for: datetime | None = None

    @property
    def busy(self) -> bool:
        return self._working.locked() or self._repairing.locked()

    def probe(self) -> None:
        if self._control.stop.is_set():
            return
        self.probing = True
        try:
            if not (self.busy and runner.is_at_work(self.target)):
                runner.check(self.target, self._control, quick=True, wait_s=0)
            elif self._repairing.locked() or not runner.glance(self.target, self._control):
                report.publish(self.target, None)  # the heartbeat and the reminders must go on
        finally:
            self.probing = False
        self.start_due()

    def start_due(self) -> None:
        """A repair does not wait for a run that has only its upload left."""
        self.wants_turn = False
        work = self._due()
        if work == REPAIR:
            lock, task = self._repairing, self._repair
            if self._working.locked() and runner.is_at_work(self.target):
                return
        else:
            lock, task = self._working, self._work_off
        if work and not self._repairing.locked() and lock.acquire(blocking=False):
            threading.Thread(target=task, name=f"run {self.target.name}", daemon=True).start()

    def _due(self) -> Work | None:
        if self.retired or self._control.stop.is_set():
            return None
        try:
            db_status = history.db_status(self.target)
        except (MaintdError, OSError):
            # An update falls back on memory, and says why.
            db_status = history.update(self.target, lambda _: None)
        if schedule.needs_beginning(db_status, now()):
            db_status = history.update(self.target, lambda current: schedule.begin(current, now()))
        may_repair = db_status.unhealthy and time.monotonic() >= self._no_repair_before
        if may_repair and db_status.diagnosis and runner.repair_is_due(self.target, db_status.diagnosis):
            return REPAIR
        if work := schedule.due(self.target.schedule, db_status, now()):
            return work
        if schedule.is_new_destination(self.target, db_status):
            return BACKUP
        probe_passes = db_status.diagnosis and not (db_status.unhealthy or db_status.probe_fails)
        if probe_passes and self._suspected_since() not in (None, self._checked_for):
            return CHECK
        if probe_passes and self.target.upkeep and time.monotonic() >= self._no_waiting_work_before:
            return self._waiting_work(db_status)
        return None

    def _waiting_work(self, db_status: DatabaseStatus) -> Work | None:
        """What waits for a moment and not for a time: a search index that is not full, and a full VACUUM."""
        record = state.load(self.target)
        if record.diagnosis and record.diagnosis.search_rows_left:
            return None if runner.is_at_work(self.target) else FILL
        vacuum = db_status.jobs.get("vacuum")
        with suppress(OSError, SqliteError):
            if vacuum and vacuum.status is Status.DEFERRED and moment.suits_vacuum(self.target, record):
                return VACUUM
        return None

    def _suspected_since(self) -> datetime | None:
        """A capture reads pages that a probe does not, so it can be the first to meet damage."""
        seen = lag.read(self.target, "local") if self.target.schedule.capture_s else None
        return seen.since if seen and seen.kind == "attention" else None

    def _repair(self) -> None:
        try:
            self._run(REPAIR)
        finally:
            self._repairing.release()
        self.start_due()

    def _work_off(self) -> None:
        try:
            while (work := self._due()) and work != REPAIR:
                if not self._turns.acquire(blocking=False):
                    # Waiting for a turn here would keep this database from being probed.
                    self.wants_turn = True
                    return
                try:
                    self._run(work)
                finally:
                    self._turns.release()
        finally:
            self._working.release()
        if work:
            self.start_due()

    def _run(self, work: Work) -> None:
        log.info("work.started", database=self.target.name, reason=work.reason, jobs=work.jobs)
        if work == CHECK:
            self._checked_for = self._suspected_since()
        target = self.target
        child = Child(target, work)
        self.children.append(child)
        if self._control.stop.is_set():
            child.process.terminate()
        run = child.result()
        self.children.remove(child)
        if run is None and self._control.stop.is_set():
            return
        finished = run or child.report_crash()

        def settle(db_status: DatabaseStatus) -> None:
            schedule.settle(db_status, work, finished, now())
            if "backup" in work.jobs:
                db_status.destination = schedule.destination_of(target)

        if work in (FILL, VACUUM):
            self._no_waiting_work_before = time.monotonic() + WAITING_PAUSE_S
        elif work not in (REPAIR, CHECK):
            history.update(self.target, settle)
        elif work == REPAIR and not (finished.diagnosis and finished.diagnosis.healthy):
            self._no_repair_before = time.monotonic() + REPAIR_PAUSE_S

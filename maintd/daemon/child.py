"""A long run in a process of its own, so that the daemon stays small and outlives its crash.

The settings come on standard input, not from the file, which may have changed or gone bad since the daemon read it.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import suppress

import msgspec
import structlog

from maintd import report, runner
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.control import Control
from maintd.daemon import signals
from maintd.daemon.schedule import CHECK, REPAIR, VERIFY, Work
from maintd.errors import Exit
from maintd.model import JobResult, Run, Status


class Child:
    def __init__(self, target: Target, work: Work) -> None:
        self._target, self._work, self._started_at = target, work, now()
        # In a session of its own, so that only the daemon gets what the terminal sends.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from maintd.daemon.child import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def result(self) -> Run | None:
        """Wait for the run. None means that the process ended without reporting one."""
        assert self.process.stdin and self.process.stdout
        answer = b""
        with suppress(BrokenPipeError), self.process:
            self.process.stdin.write(pickle.dumps((self._target, self._work)))
            self.process.stdin.flush()
            answer = self.process.stdout.read()
        self.process.wait()
        try:
            return msgspec.json.decode(answer, type=Run)
        except msgspec.DecodeError:
            return None

    def report_crash(self) -> Run:
        code = self.process.returncode
        how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        summary = f"The run's process {how} before it finished. The next run clears what it left."
        command = "repair" if self._work == REPAIR else "run"
        run = Run(
            run_id=uuid.uuid4().hex[:12],
            command=command,
            database=self._target.name,
            path=bytes(self._target.path).decode(errors="replace"),
            started_at=self._started_at,
            duration_s=(now() - self._started_at).total_seconds(),
            jobs=[JobResult(job=command, status=Status.FAILED, summary=summary, exit_code=Exit.FAILED)],
        )
        structlog.get_logger().error("run.crashed", run_id=run.run_id, database=run.database, message=summary)
        report.publish(self._target, run)
        return run


def _stop_with_the_daemon() -> None:
    """The daemon never writes again, so the read returns only when it has gone."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    from maintd.report import log

    log.setup(as_json=True)
    sys.excepthook = lambda _type, error, _trace: structlog.get_logger().error("thread.crashed", exc_info=error)
    control = Control()
    control.unattended = True
    signals.stop_or_exit(control.stop)
    target, work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_the_daemon, daemon=True).start()
    if work == REPAIR:
        run = runner.auto_repair(target, control)
    elif work == CHECK:
        run = runner.check(target, control, quick=False)
    elif work == VERIFY:
        run = runner.run(target, control, "verify")
    else:
        run = runner.run_jobs(target, control, work.jobs, full_check="backup" in work.jobs)
    # A run that was stopped has not served its slot.
    if not control.stop.is_set():
        sys.stdout.buffer.write(msgspec.json.encode(run))
    sys.exit(int(run.exit_code))

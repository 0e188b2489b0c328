"""Lock, run in order, record, report. The daemon and the commands both come through here."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

import structlog

from maintd import app_service, jobtable, report, state
from maintd.config import hints
from maintd.config.settings import Target
from maintd.control import Control
from maintd.doctor import routine
from maintd.errors import AttentionError, BusyError, DeferredError, Exit, MaintdError
from maintd.health import continuity, incident, preflight
from maintd.health.diagnose import diagnose, refuse_on, verdict
from maintd.jobs import clock
from maintd.model import JOBS, Diagnosis, Harm, JobResult, Run, Status
from maintd.report.log import crash_fields
from maintd.sqlite import raw
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit, visiting

Job = Callable[[Visit], JobResult]
T = TypeVar("T")
WAIT_S = 10.0


def run_jobs(
    target: Target,
    control: Control,
    jobs: Sequence[str] = JOBS,
    *,
    dry_run: bool = False,
    full_check: bool = False,
    wait_s: float = WAIT_S,
) -> Run:
    """Pruning needs a backup of the same run, so asking for one brings the other."""
    asked = jobtable.in_order(jobs)
    wanted = jobtable.in_order(asked if dry_run else jobtable.with_needs(asked))
    with _running(target, control, "run", dry_run) as run:
        if local := tuple(name for name in wanted if name not in jobtable.FOLLOWERS):
            _run_locally(run, target, control, local, full_check, wait_s)
        for row in map(jobtable.TABLE.__getitem__, jobtable.FOLLOWERS):
            implied = row.follows in wanted and target.backup.offsite and not control.stop.is_set()
            if row.name in wanted or implied:
                # After the visit: a slow remote must hold neither the database nor its run lock.
                unlocked = Visit(target, control, state.Record(), dry_run=dry_run)
                _attempt(run, target, row.name, partial(resolve_name(row.entry), unlocked))
    return run


def _run_locally(
    run: Run, target: Target, control: Control, names: tuple[str, ...], full_check: bool, wait_s: float
) -> None:
    with _opening(run, target, names[0]):
        preflight.require_file(target)
        with _visit(run, target, control, wait_s) as visit:
            visit.jobs = names
            if not run.dry_run:
                clock.observe(visit.record)
            if (
                full_check
                and _attempt(run, target, "check", lambda: _check(visit, quick=False)).exit_code is Exit.ATTENTION
            ):
                # A backup changes nothing, and judges for itself.
                names = tuple(name for name in names if name == "backup")
            for name in names:
                result = _attempt(run, target, name, partial(_job, visit, name))
                no_backup = name == "backup" and result.status is Status.FAILED
                stopped = control.stop.is_set() and result.exit_code is Exit.BUSY
                if no_backup or stopped or result.exit_code in (Exit.ATTENTION, Exit.USAGE):
                    break


def check(target: Target, control: Control, *, quick: bool, wait_s: float = WAIT_S) -> Run:
    return run(target, control, "probe" if quick else "check", lambda visit: _check(visit, quick), wait_s=wait_s)


def is_at_work(target: Target) -> bool:
    """Whether some maintd has the database's run lock."""
    try:
        with visiting(target, Control(), wait_s=0, dry_run=True):
            return False
    except (MaintdError, OSError) as error:
        return isinstance(error, BusyError)


def glance(target: Target, control: Control) -> Run | None:
    """The part of a probe that needs no connection, for while a run has the lock. None if it finds nothing."""
    with suppress(MaintdError, OSError, SqliteError):
        if findings := preflight.look(Visit(target, control, state.load(target), dry_run=True)):
            with _running(target, control, "probe", dry_run=False) as run:
                run.diagnosis = Diagnosis.of(findings, quick=True)
                failure = JobResult(status=Status.FAILED, summary=verdict(run.diagnosis), exit_code=Exit.ATTENTION)
                _finish(run, target, "probe", failure, 0)
            return run
    return None


def repair_is_due(target: Target, diagnosis: Diagnosis) -> bool:
    return incident.is_due(target.repair, diagnosis, state.load(target).incident)


def auto_repair(target: Target, control: Control) -> Run:
    from maintd.repair import ladder
    from maintd.repair.case import Options

    options = Options(allow_loss=target.repair.auto == "all", unattended=True)
    return run(target, control, "repair", lambda visit: ladder.climb(visit, options))


def run(
    target: Target,
    control: Control,
    command: str,
    job: Job,
    *,
    dry_run: bool = False,
    wait_s: float = WAIT_S,
    must_exist: bool = True,
) -> Run:
    """A run of one piece of work. It is for the work to look at the holders before it opens the database."""
    with _running(target, control, command, dry_run) as run, _opening(run, target, command):
        if must_exist:
            preflight.require_file(target)
        with _visit(run, target, control, wait_s) as visit:
            _attempt(run, target, command, lambda: job(visit))
    return run


def beside(target: Target, control: Control, command: str, job: Job, *, dry_run: bool = False) -> Run:
    """A run of work that only reads the database and its record, and so does not wait for the run lock."""
    with _running(target, control, command, dry_run) as run, _opening(run, target, command):
        preflight.require_file(target)
        _attempt(run, target, command, lambda: job(Visit(target, control, state.load(target), dry_run=dry_run)))
    if run.exit_code is Exit.ATTENTION and not dry_run:  # what it found must be on record
        check(target, control, quick=False, wait_s=0)
    return run


def consult(target: Target, control: Control, work: Callable[[Visit], T]) -> T:
    """Work that only reads, and whose answer may hold message text: it is neither logged nor recorded."""
    try:
        with visiting(target, control, wait_s=WAIT_S, dry_run=True) as visit:
            return work(visit)
    except (SqliteError, AttentionError) as error:
        failure = explain(error, target.path)
    if failure.exit_code is Exit.ATTENTION:
        check(target, control, quick=False)
    hints.aim_error(failure, target)
    raise failure


def _job(visit: Visit, name: str) -> JobResult:
    """Holders come and go during a run, so each job looks again."""
    visit.control.check()
    findings = preflight.look(visit)
    from_raw_copies = name == "backup" and not visit.dry_run
    refuse_on([finding for finding in findings if not (from_raw_copies and finding.harm is Harm.HOLDER)])
    continuity.require_history(visit)
    job: Job = resolve_name(jobtable.TABLE[name].entry)
    return job(visit)


def _check(visit: Visit, quick: bool) -> JobResult:
    diagnosis = diagnose(visit, quick=quick)
    result = JobResult(summary=verdict(diagnosis), figures={"health": diagnosis.health, **diagnosis.figures})
    result.figures["troubles"] = routine.troubles(visit.target, diagnosis) | {"start": app_service.still_stopped(visit)}
    if not diagnosis.healthy:
        result.status, result.exit_code = Status.FAILED, Exit.ATTENTION
    elif diagnosis.figures.get("write_probe") == "busy":
        result.status, result.exit_code = Status.DEFERRED, Exit.BUSY
        result.summary = "No damage was seen, but the database was too busy for the write probe. Try again later."
    elif diagnosis.figures.get("write_probe") == "blocked":
        result.status, result.exit_code = Status.FAILED, Exit.FAILED
        result.summary = f"No damage was seen, but writes are blocked. {diagnosis.notes[-1]} Run `maintd doctor`."
    return result


@contextmanager
def _running(target: Target, control: Control, command: str, dry_run: bool) -> Iterator[Run]:
    run = Run(
        run_id=uuid.uuid4().hex[:12], command=command, database=target.name, path=str(target.path), dry_run=dry_run
    )
    began = time.monotonic()
    with structlog.contextvars.bound_contextvars(run_id=run.run_id, database=target.name):
        _log(run, "run.started", command=command, path=run.path, dry_run=dry_run)
        run.bytes_before = _size(target)
        yield run
        if run.diagnosis:
            run.diagnosis.notes = [hints.aimed(note, target) for note in run.diagnosis.notes]
        run.bytes_after, run.duration_s = _size(target), round(time.monotonic() - began, 3)
        sizes = {"bytes_before": run.bytes_before, "bytes_after": run.bytes_after}
        _log(run, "run.finished", command=command, exit_code=run.exit_code, duration_s=run.duration_s, **sizes)
        if not dry_run:
            report.publish(target, run)
    if dry_run and run.exit_code is Exit.ATTENTION:  # it is not recorded, but what it found must be
        check(target, control, quick=False)


@contextmanager
def _opening(run: Run, target: Target, name: str) -> Iterator[None]:
    """A failure before or after the work is charged to the first piece of it."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  (the runner records whatever happens)
        _finish(run, target, name, _failure(run, error), 0)


@contextmanager
def _visit(run: Run, target: Target, control: Control, wait_s: float) -> Iterator[Visit]:
    with visiting(target, control, wait_s=wait_s, dry_run=run.dry_run) as visit:
        earlier = visit.record.diagnosis
        if not run.dry_run:
            app_service.resume(visit)
        yield visit
        if run.command not in ("probe", "check") and not run.dry_run and (said := app_service.still_stopped(visit)):
            left = JobResult(
                status=Status.FAILED, summary=said, figures={"troubles": {"start": said}}, exit_code=Exit.FAILED
            )
            _finish(run, target, "start", left, 0)
        # Whatever ended the work has to be on record, or status and the alerts would not know of it.
        if run.exit_code is Exit.ATTENTION and visit.record.diagnosis is earlier and not run.dry_run:
            with suppress(SqliteError, MaintdError):
                diagnose(visit, quick=False)
        if visit.record.diagnosis is not earlier:
            run.diagnosis = visit.record.diagnosis


def _attempt(run: Run, target: Target, name: str, work: Callable[[], JobResult]) -> JobResult:
    began = time.monotonic()
    try:
        result = work()
    except Exception as error:  # noqa: BLE001  (the runner records whatever happens)
        result = _failure(run, error)
    return _finish(run, target, name, result, time.monotonic() - began)


def _finish(run: Run, target: Target, name: str, result: JobResult, duration_s: float) -> JobResult:
    result.job, result.duration_s = name, round(duration_s, 3)
    result.summary = hints.aimed(result.summary, target)
    for advice in result.figures.get("advice", ()):
        advice["remedy"] = hints.aimed(advice["remedy"], target)
    run.jobs.append(result)
    fields = {"job": name, "status": result.status, "duration_s": result.duration_s, "summary": result.summary}
    _log(run, "job.finished", "error" if result.status is Status.FAILED else "info", **(result.figures | fields))
    return result


def _failure(run: Run, error: Exception) -> JobResult:
    if isinstance(error, MaintdError | SqliteError) or (isinstance(error, OSError) and error.strerror):
        error = explain(error, Path(run.path))
    else:
        crash = crash_fields(error)
        structlog.get_logger().error("job.crashed", **crash)
        error = MaintdError(
            f"maintd met an unexpected {crash['error']}.", "Run `maintd check`, and please report this."
        )
    waits = isinstance(error, DeferredError) or error.exit_code is Exit.BUSY
    # A command that was asked for one thing, and put it off, has not succeeded.
    code = Exit.BUSY if isinstance(error, DeferredError) and run.command != "run" else error.exit_code
    return JobResult(status=Status.DEFERRED if waits else Status.FAILED, summary=str(error), exit_code=code)


def _log(run: Run, event: str, level: str = "info", /, **fields: object) -> None:
    if run.command != "probe":  # of those, only a change of state is logged
        getattr(structlog.get_logger(), level)(event, **fields)


def _size(target: Target) -> int:
    try:
        return raw.total_bytes(target.path)
    except OSError:
        return 0

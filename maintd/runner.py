"""Lock, run in order, record, report. The daemon and the commands both come through here."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

import structlog

from maintd import app_service, report, state, tasks
from maintd.config import hints
from maintd.config.settings import Target
from maintd.control import Control
from maintd.doctor import routine
from maintd.errors import AttentionError, BusyError, DeferredError, Exit, MaintdError
from maintd.health import continuity, incident, preflight
from maintd.health.diagnose import diagnose, refuse_on, verdict
from maintd.model import JOBS, Diagnosis, Harm, JobResult, Run, Status
from maintd.report.log import crash_fields
from maintd.sqlite import raw
from maintd.sqlite.faults import SqliteError, explain
from maintd.tasks import Task
from maintd.visit import Visit, beside, visiting

Job = Callable[[Visit], JobResult]
Step = tuple[Task, Job]
T = TypeVar("T")
WAIT_S = 10.0


def run(
    target: Target,
    control: Control,
    command: str,
    work: Job | None = None,
    *,
    dry_run: bool = False,
    wait_s: float = WAIT_S,
) -> Run:
    """A recorded run of one task. It is for the work to look at the holders before it opens the database."""
    task = tasks.named(command)
    with _running(target, control, command, dry_run) as recorded:
        _carry_out(recorded, target, control, [(task, work or resolve_name(task.entry))], wait_s)
        is_sound = recorded.diagnosis is not None and recorded.diagnosis.healthy
        if task.replaces and is_sound and not dry_run:
            _protect(target, control, recorded.jobs[0])
    if not task.locks and task.needs_file and recorded.exit_code is Exit.ATTENTION and not dry_run:
        check(target, control, quick=False, wait_s=0)  # what it found must be on record
    return recorded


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
    asked = tasks.in_order(jobs)
    if not target.upkeep and (control.unattended or set(asked) >= set(JOBS)):
        asked = tuple(name for name in asked if not tasks.JOBS[name].upkeep)
    wanted = set(asked if dry_run else tasks.with_needs(asked))
    if target.backup.offsite:
        wanted |= {name for name in tasks.FOLLOWERS if tasks.JOBS[name].follows in wanted}
    steps: list[Step] = [(task, partial(_job, task)) for task in tasks.JOBS.values() if task.name in wanted]
    if full_check and any(task.locks for task, _ in steps):
        steps.insert(0, (tasks.named("check"), partial(_check, quick=False)))
    with _running(target, control, "run", dry_run) as recorded:
        _carry_out(recorded, target, control, steps, wait_s)
    return recorded


def job(name: str, **options: object) -> Job:
    """A routine job with options of its own, as work for `run`."""
    return partial(_job, tasks.JOBS[name], **options)


def check(target: Target, control: Control, *, quick: bool, wait_s: float = WAIT_S) -> Run:
    return run(target, control, "probe" if quick else "check", partial(_check, quick=quick), wait_s=wait_s)


def consult(target: Target, control: Control, work: Callable[[Visit], T]) -> T:
    """Work that only reads, and whose answer may hold message text: it takes no lock, and is not logged or recorded."""
    try:
        with beside(target, control, dry_run=True) as visit:
            visit.repository.settle(upgrading=False)
            return work(visit)
    except (SqliteError, AttentionError) as error:
        failure = explain(error, target.path)
    if failure.exit_code is Exit.ATTENTION:
        check(target, control, quick=False)
    hints.aim_error(failure, target)
    raise failure


def _carry_out(run: Run, target: Target, control: Control, steps: list[Step], wait_s: float) -> None:
    """Those that need the run lock share one visit. A slow remote then holds neither the database nor that lock."""
    for locks, group in groupby(steps, key=lambda step: step[0].locks):
        together = list(group)
        if run.jobs and control.stop.is_set():
            return
        with _opening(run, target, together[0][0].name):
            if any(task.needs_file for task, _ in together):
                preflight.require_file(target)
            with (
                _visit(run, target, control, wait_s) if locks else beside(target, control, dry_run=run.dry_run) as visit
            ):
                visit.jobs = tuple(task.name for task, _ in together)
                visit.run = run
                visit.repository.settle(upgrading=not run.dry_run)
                for task, work in together:
                    if _may_go_on(run, task, control) or not locks:
                        _attempt(run, target, task.name, partial(work, visit))


def _may_go_on(run: Run, task: Task, control: Control) -> bool:
    for result in run.jobs:
        if result.job == "check":  # a backup changes nothing, and judges for itself
            ends = result.exit_code is Exit.ATTENTION and task.name != "backup"
        elif result.exit_code in (Exit.ATTENTION, Exit.USAGE) or (control.stop.is_set() and result.exit_code):
            ends = True
        else:  # emptying the WAL deletes nothing, and may free the room that the backup lacked
            no_backup = result.job == "backup" and result.status is Status.FAILED
            ends = no_backup and task.name not in ("checkpoint", "truncate")
        if ends:
            return False
    return True


def _protect(target: Target, control: Control, result: JobResult) -> None:
    """Or a file that is lost before the next capture would come back as it was before the restore."""
    from maintd.jobs import capture

    try:
        with beside(target, control) as visit:
            capture.store(visit.repository)
    except (MaintdError, OSError) as error:
        cause = explain(error, target.path).cause
        result.summary += hints.aimed(f" No point of it could be stored: {cause} Run `maintd run-now backup`.", target)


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
    return target.upkeep and incident.is_due(target.repair, diagnosis, state.load(target).incident)


def auto_repair(target: Target, control: Control) -> Run:
    from maintd.repair import ladder
    from maintd.repair.case import Options

    options = Options(allow_loss=target.repair.auto == "all", unattended=True)
    return run(target, control, "repair", lambda visit: ladder.climb(visit, options))


def _job(task: Task, visit: Visit, /, **options: object) -> JobResult:
    """Holders come and go during a run, so each job looks again."""
    visit.control.check()
    if task.needs_file:
        findings = preflight.look(visit)
        from_raw_copies = task.name == "backup" and not visit.dry_run
        refuse_on([finding for finding in findings if not (from_raw_copies and finding.harm is Harm.HOLDER)])
        if task.name != "backup":
            continuity.require_history(visit)
    work: Callable[..., JobResult] = resolve_name(task.entry)
    return work(visit, **options)


def _check(visit: Visit, quick: bool) -> JobResult:
    diagnosis = diagnose(visit, quick=quick)
    result = JobResult(summary=verdict(diagnosis), figures={"health": diagnosis.health, **diagnosis.figures})
    routine.report(result, visit.target, [*routine.of_every_probe(visit.target), routine.of_start(visit)], diagnosis)
    if not diagnosis.healthy:
        result.status, result.exit_code = Status.FAILED, Exit.ATTENTION
    elif diagnosis.unfinished:
        result.status, result.exit_code, result.finished = Status.FAILED, Exit.FAILED, False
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
        run.diagnosis = hints.aimed(run.diagnosis, target)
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
            left = JobResult(status=Status.FAILED, summary=said, exit_code=Exit.FAILED)
            routine.report(left, target, [routine.of_start(visit)], None)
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
    result = hints.aimed(result, target)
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
    return JobResult(
        status=Status.DEFERRED if waits else Status.FAILED, summary=str(error), exit_code=code, finished=False
    )


def _log(run: Run, event: str, level: str = "info", /, **fields: object) -> None:
    if run.command != "probe":  # of those, only a change of state is logged
        getattr(structlog.get_logger(), level)(event, **fields)


def _size(target: Target) -> int:
    try:
        return raw.total_bytes(target.path)
    except OSError:
        return 0

"""The doctor's round: the machine, the probe, the application's settings and the past, each with a remedy."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

import msgspec

from maintd import apps
from maintd.apps.permits import Permits
from maintd.base import files, units
from maintd.base.clock import now
from maintd.doctor import routine, service, system
from maintd.doctor.system import Advice
from maintd.errors import DeferredError, Exit, MaintdError
from maintd.health import pages, preflight
from maintd.health.diagnose import NEXT_STEPS, diagnose
from maintd.model import Health, JobResult, Status
from maintd.report import history
from maintd.sqlite import holders, raw, reserved
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit

REPEAT_WINDOW = timedelta(days=90)
DEBRIS = ("corrupt*", "orphaned-*")


def examine(visit: Visit, protection: Sequence[Advice] = ()) -> JobResult:
    """`protection` is what status knows already: of the copies, the daemon, the remote and the alerts."""
    target, path = visit.target, visit.target.path
    header = raw.Header.of(path)
    found = [
        *system.of_holders(path),
        *system.of_wal(path, _pinning(visit)),
        *system.of_ownership(path),
        *system.of_space(target),
        *system.of_filesystem(path, header.valid and header.wal),
        *(system.of_library(preflight.application_sqlite(visit, header), header.wal) if header.valid else ()),
        *service.of_service(target),
        *_probe(visit),
        *_of_schema(visit),
        *_debris(visit),
        *_incidents(visit),
    ]
    advice = [*protection, *found]
    problems, warnings = (sum(item.level == level for item in advice) for level in ("problem", "warning"))
    result = JobResult(
        status=Status.FAILED if problems else Status.OK,
        exit_code=Exit.ATTENTION if problems else Exit.OK,
        summary=f"{units.count(problems, 'problem')} and {units.count(warnings, 'warning')}.",
        figures={"advice": msgspec.to_builtins(advice)},
    )
    routine.report(result, target, found, visit.record.diagnosis)
    return result


def _pinning(visit: Visit) -> list[holders.Holder]:
    """Those that are reading at every one of several looks."""
    reading = [holder for holder in holders.find(visit.target.path) if holder.reading]
    for _ in range(4):
        if reading:
            visit.control.sleep(system.PIN_LOOK_S / 4)
            still = {holder.pid for holder in holders.find(visit.target.path) if holder.reading}
            reading = [holder for holder in reading if holder.pid in still]
    return reading


def _probe(visit: Visit) -> Iterator[Advice]:
    try:
        diagnosis = diagnose(visit, quick=True)
    except (SqliteError, MaintdError) as error:
        visit.control.check()
        failure = explain(error, visit.target.path)
        if failure.exit_code is Exit.USAGE:
            raise
        yield Advice(
            "probe", "warning" if failure.exit_code is Exit.BUSY else "problem", failure.cause, failure.next_step
        )
        return
    write = diagnosis.figures.get("write_probe")
    if not diagnosis.healthy:
        damaged = diagnosis.health is Health.DAMAGED
        remedy = "Run `maintd doctor --fix`, or `maintd repair`." if damaged else NEXT_STEPS[diagnosis.health]
        yield Advice("probe", "problem", f"{diagnosis.summary()}.", remedy)
    elif write == "passed":
        yield Advice("probe", "ok", "Reading works, and nothing stands in the way of a write.")
    elif write == "busy":
        yield Advice("probe", "warning", "The write lock stayed taken.", "If that lasts, restart its holder.")
    elif write == "blocked":
        yield Advice("probe", "problem", diagnosis.notes[-1], "See to the space, owners and modes above.")
    else:
        yield Advice("probe", "ok", " ".join(["Reading works.", *diagnosis.notes]))


def _of_schema(visit: Visit) -> Iterator[Advice]:
    try:
        if preflight.look(visit):
            return
        layout = visit.layout()
        if not layout.app.stock:  # only its rows show what an unknown application overrides
            with suppress(DeferredError):
                layout = pages.surveyed(visit)
        with visit.db.read() as reader:
            of_the_app = list(layout.app.advice(visit.target, layout.stored, reader))
    except SqliteError:  # the probe has said so
        return
    for check, finding, remedy in of_the_app:
        yield Advice(check, "warning", finding, remedy)
    if reason := reserved.against_writing(visit.target.path):
        yield Advice("left_out", "ok", f"maintd leaves out every write: {reason}.")
    for refusal in Permits(layout, visit.record.breaches).refusals():
        yield Advice("left_out", "ok", f"maintd leaves out {refusal}.")


def _debris(visit: Visit) -> Iterator[Advice]:
    path = visit.target.path
    patterns = (*DEBRIS, *apps.of_file(path, visit.record.schema).debris)
    found = [
        file
        for file in sorted(path.parent.iterdir())
        if file.name.startswith(path.name) and any(file.match(f"*.{pattern}") for pattern in patterns)
    ]
    wanted = {folder.name for folder in visit.record.wanted_copies}
    found += [copy.file for copy in visit.repository.local("raw") if copy.name not in wanted]
    if found:
        size = 0
        for place in found:
            with suppress(OSError):
                size += sum(files.size_of(file) for file in (place, *place.rglob("*")) if file.is_file())
        names = ", ".join(str(file) for file in found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")
        yield Advice(
            "old_copies",
            "warning",
            f"Old copies of a damaged or replaced database take {units.size(size)}: {names}.",
            "Delete them once `maintd check` passes and you miss nothing. They may hold rows that were lost.",
        )


def _incidents(visit: Visit) -> Iterator[Advice]:
    runs = history.runs(visit.target.state_home, [visit.target], limit=history.RUNS_PER_DATABASE)
    repairs = sum(
        run.command == "repair"
        and now() - run.started_at < REPEAT_WINDOW
        and job.status is Status.OK
        and job.figures.get("rung") != "already_healthy"
        for run in runs
        for job in run.jobs
    )
    if (count := repairs + bool(visit.record.incident)) > 1:
        yield Advice(
            "incidents",
            "warning",
            f"The database has been damaged {count} times in {REPEAT_WINDOW.days} days, which points to the machine.",
            "Look for disk errors with `journalctl -k -p err` and `smartctl -a`, and for unclean shutdowns with "
            "`last -x reboot shutdown`. Keep file-sync tools away from the folder.",
        )

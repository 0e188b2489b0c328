"""Saying that a loss of history was intended."""

import os

from msgspec.structs import replace

from maintd import state
from maintd.base import units
from maintd.base.clock import now
from maintd.config import known
from maintd.errors import Exit, MaintdError, UsageError
from maintd.health import continuity
from maintd.health.diagnose import diagnose, verdict
from maintd.model import Health, JobResult, Status
from maintd.report.problems import LARGE_JUMP
from maintd.repository import pins
from maintd.visit import Visit, confirm


def accept(visit: Visit, *, yes: bool) -> JobResult:
    if not os.path.lexists(visit.target.path):
        return _accept_absence(visit, yes=yes)
    repository = visit.repository
    diagnosis = diagnose(visit, quick=True)
    noted, deletions = repository.observe(record=False), pins.deletions(repository)
    stopped, plans = noted.captures_stopped, []
    if diagnosis.health is Health.HISTORY_MISSING:
        plans.append(f"{diagnosis.summary()}. In time the copies that hold the old history are rotated away.")
    elif not diagnosis.healthy:
        return JobResult(status=Status.FAILED, summary=verdict(diagnosis), exit_code=Exit.ATTENTION)
    elif stopped:
        plans.append(f"{stopped.reason.rstrip('.')}. Captures resume, and in time the earlier points expire.")
    if deletions:
        falls = "; ".join(str(fall) for pin in deletions.values() for fall in pin.falls)
        plans.append(f"{falls}. Rotation may now remove {' and '.join(deletions)}, from before that.")
    # Only by itself: a --config that was forgotten is not to be accepted along with a loss.
    new_settings = not plans and noted.usual is not None and noted.usual.rules != repository.usual().rules
    if noted.usual and new_settings:
        plans.append(f"these settings take the place of {noted.usual.file}. Copies and rows are then deleted by them.")
    reading = noted.clock
    new_time = reading if not plans and reading and reading.doubted_s >= LARGE_JUMP.total_seconds() else None
    if new_time:
        plans.append(f"it is now {units.when(now())}. Copies and rows that are too old by that time are then deleted.")
    if noted.lost:
        plans.append("the notes on the copies were lost. Rotation resumes, and may remove a copy that was pinned.")
    if not plans:
        return JobResult(status=Status.SKIPPED, summary="No history is missing, so there is nothing to accept.")
    plan = " Also, ".join(plans)
    confirm(visit, f"This accepts that {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would accept that {plan}")
    if stopped or not diagnosis.healthy:
        pins.compare_from_next(repository)
        continuity.start_afresh(visit)
        with repository.changing_notes() as noted:
            if noted.captures_stopped or noted.missing:
                raise MaintdError(f"The alarm stays: {repository.folder} cannot be written to.", "Run `maintd doctor`.")
            noted.accepted_at = now()
        diagnose(visit, quick=True)
        visit.save()  # the end of a visit would only log that it could not
    pins.release(repository)
    with repository.changing_notes() as noted:
        noted.lost = False
        if new_settings:
            noted.usual = repository.usual()
        if new_time:
            noted.clock = replace(new_time, jumps=())
    return JobResult(summary=f"Accepted that {plan}")


def _accept_absence(visit: Visit, *, yes: bool) -> JobResult:
    """A store that was discovered, and has gone with or without its folder, is reported until now."""
    target = visit.target
    if target.listed:
        raise UsageError(
            f"{target.path} does not exist, and the configuration names it.",
            "`maintd restore` brings it back, and `maintd remove` stops managing it.",
        )
    if not (known.read(target.state_dir).path or visit.record.marks):
        raise UsageError(f"{target.path} does not exist.", "Check the path.")
    plan = f"{target.path} is gone. maintd stops looking after it, and its copies stay in {visit.repository.place}."
    confirm(visit, f"This accepts that {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would accept that {plan}")
    state.forget(target)
    known.forget(target.state_dir)
    return JobResult(summary=f"Accepted that {plan}")

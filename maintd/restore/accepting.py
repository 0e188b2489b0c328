"""Saying that a loss of history was intended."""

from maintd.errors import Exit, MaintdError
from maintd.health import continuity
from maintd.health.diagnose import diagnose, verdict
from maintd.model import Health, JobResult, Status
from maintd.repository import pins, timeline
from maintd.restore.asking import confirm
from maintd.visit import Visit


def accept(visit: Visit, *, yes: bool) -> JobResult:
    diagnosis = diagnose(visit, quick=True)
    held = timeline.hold(visit.target)
    deletions = pins.deletions(visit.target)
    afresh = bool(held) or not diagnosis.healthy
    if diagnosis.health is Health.HISTORY_MISSING:
        plan = f"{diagnosis.summary()}. Backups resume, and in time rotate away those that hold the old history."
    elif not diagnosis.healthy:
        return JobResult(status=Status.FAILED, summary=verdict(diagnosis), exit_code=Exit.ATTENTION)
    elif held:
        plan = f"{held.reason.rstrip('.')}. Captures resume, and in time the earlier points expire."
    elif deletions:
        plan = ""
    else:
        return JobResult(status=Status.SKIPPED, summary="No history is missing, so there is nothing to accept.")
    if deletions:
        falls = "; ".join(str(fall) for pin in deletions.values() for fall in pin.falls) or "rows have vanished"
        plan += f" Also, {falls}." if plan else f"{falls}."
        plan += f" Rotation may now remove {' and '.join(deletions)}, from before that."
    confirm(visit, f"This accepts that {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would accept that {plan}")
    if afresh:
        pins.expect(visit.target, None)
        continuity.start_afresh(visit)
        if timeline.hold(visit.target):
            folder = timeline.log_of(visit.target).folder
            raise MaintdError(f"Captures stay on hold: {folder} cannot be written to.", "Run `maintd doctor`.")
        diagnose(visit, quick=True)
        visit.save()  # the end of a visit would only log that it could not
    pins.release(visit.target)
    return JobResult(summary=f"Accepted that {plan}")

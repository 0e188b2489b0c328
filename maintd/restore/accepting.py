"""Saying that a loss of history was intended."""

from maintd.backups import timeline
from maintd.errors import Exit
from maintd.health import continuity
from maintd.health.diagnose import diagnose, verdict
from maintd.model import Health, JobResult, Status
from maintd.restore.asking import confirm
from maintd.visit import Visit


def accept(visit: Visit, *, yes: bool) -> JobResult:
    diagnosis = diagnose(visit, quick=True)
    held = timeline.hold(visit.target)
    if diagnosis.health is Health.HISTORY_MISSING:
        plan = f"{diagnosis.summary()}. Backups resume, and in time rotate away those that hold the old history."
    elif not diagnosis.healthy:
        return JobResult(status=Status.FAILED, summary=verdict(diagnosis), exit_code=Exit.ATTENTION)
    elif held:
        plan = f"{held.reason.rstrip('.')}. Captures resume, and in time the earlier points expire."
    else:
        return JobResult(status=Status.SKIPPED, summary="No history is missing, so there is nothing to accept.")
    confirm(visit, f"This accepts that {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would accept that {plan}")
    continuity.start_afresh(visit)
    diagnose(visit, quick=True)
    return JobResult(summary=f"Accepted that {plan}")

"""When the daemon may try a repair. A person always may."""

from pathlib import Path

from maintd.backups import raw_copies
from maintd.config.settings import RepairSettings
from maintd.model import Diagnosis, Health, now
from maintd.state import Incident
from maintd.units import HOUR, MINUTE
from maintd.visit import Visit

BACK_OFF_S = (0, 5 * MINUTE, HOUR)
"""The wait before each attempt, and so also their number."""


def is_due(settings: RepairSettings, diagnosis: Diagnosis, incident: Incident | None) -> bool:
    if settings.auto == "off" or diagnosis.health is not Health.DAMAGED:
        return False
    if incident and incident.attempts >= len(BACK_OFF_S):
        return False
    if incident is None or incident.last_attempt_at is None:
        return True
    # abs(): a clock that was set back must not put the next attempt off for years.
    return abs((now() - incident.last_attempt_at).total_seconds()) >= max(BACK_OFF_S[incident.attempts], MINUTE)


def kept_copy(visit: Visit) -> str | None:
    """The raw copy that was made for the open incident, if it is still there."""
    incident = visit.record.incident
    return incident.raw_copy if incident and incident.raw_copy and Path(incident.raw_copy).exists() else None


def keep_raw_copy(visit: Visit) -> None:
    """One for each incident, however many attempts it takes."""
    assert visit.record.incident
    if not kept_copy(visit):
        visit.record.incident.raw_copy = str(raw_copies.keep(visit, "damaged"))
        visit.save()

"""When the daemon may try a repair. A person always may."""

from maintd.config.settings import RepairSettings
from maintd.model import Diagnosis, Health, now
from maintd.state import Incident
from maintd.units import HOUR, MINUTE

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

"""Damage, from when it is first seen until a full check passes. Only this module writes that part of the record."""

from collections.abc import Iterator
from contextlib import contextmanager

from maintd.base.clock import now
from maintd.base.units import HOUR, MINUTE
from maintd.config.settings import RepairSettings
from maintd.errors import BusyError, DeferredError
from maintd.model import Diagnosis, Health
from maintd.repository import raw_copies
from maintd.state import Incident
from maintd.visit import Visit

BACK_OFF_S = (0, 5 * MINUTE, HOUR)
"""The wait before each attempt, and so also their number."""


def is_due(settings: RepairSettings, diagnosis: Diagnosis, incident: Incident | None) -> bool:
    """Whether the daemon may try a repair. A person always may."""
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
    file = visit.repository.raw_file(incident.raw_copy) if incident else None
    return str(file) if file else None


def keep_raw_copy(visit: Visit) -> None:
    """One for each incident, however many attempts it takes."""
    assert visit.record.incident
    if not kept_copy(visit):
        visit.record.incident.raw_copy = str(raw_copies.keep(visit.repository, "damaged"))
        visit.save()


def take_in(visit: Visit, diagnosis: Diagnosis) -> Diagnosis:
    """Only a full check closes an incident: a probe can pass on a database that is still damaged."""
    record = visit.record
    if diagnosis.health is Health.DAMAGED:
        record.incident = record.incident or Incident(opened_at=now())
        _note_writes(record.incident, record.diagnosis, diagnosis)
    elif diagnosis.health is not Health.UNSAFE_HOLDER and not diagnosis.quick:
        record.incident = None
    if record.incident and diagnosis.healthy:
        diagnosis.health, diagnosis.findings = Health.DAMAGED, record.incident.findings
        diagnosis.notes.append("The probe passes, but this damage stands until a full `maintd check` passes.")
    elif record.incident and diagnosis.health is Health.DAMAGED:
        record.incident.findings = diagnosis.findings
    record.diagnosis = diagnosis
    return diagnosis


def _note_writes(incident: Incident, earlier: Diagnosis | None, diagnosis: Diagnosis) -> None:
    """The figure is missing when the file does not even open."""
    if incident.unwritable_at is None and diagnosis.figures.get("write_probe", "failed") == "failed":
        incident.unwritable_at = diagnosis.checked_at
        if earlier and earlier.figures.get("write_probe") == "passed":
            incident.writable_at = earlier.checked_at


@contextmanager
def attempt(visit: Visit, *, unattended: bool) -> Iterator[None]:
    """The daemon's attempts are counted first: a repair that kills us must not be tried for ever."""
    incident = visit.record.incident
    assert incident
    earlier = incident.attempts
    incident.last_attempt_at = now()
    if unattended:
        incident.attempts += 1
    visit.save()
    try:
        yield
    except (BusyError, DeferredError):
        incident.attempts = earlier
        raise


def leave_alone(visit: Visit, raw_copy: str) -> None:
    """Somebody has brought the damage back on purpose, so the daemon must not repair it again."""
    if incident := visit.record.incident:
        incident.attempts, incident.raw_copy = len(BACK_OFF_S), raw_copy

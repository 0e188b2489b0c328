"""The doctor's findings as status and the alerts keep them, and those of its checks that go with every probe."""

from collections.abc import Sequence
from contextlib import suppress

from maintd import app_service
from maintd.config import hints
from maintd.config.settings import Target
from maintd.doctor import system
from maintd.doctor.system import Advice
from maintd.model import Diagnosis, Health, JobResult, Problem
from maintd.visit import Visit

_TOLD_ANYWAY = ("probe", "space")
"""Status has problems of its own for these."""


def of_every_probe(target: Target) -> list[Advice]:
    with suppress(OSError):
        return [*system.of_holders(target.path), *system.of_ownership(target.path)]
    return []


def of_start(visit: Visit) -> Advice:
    """Whether an application that maintd stopped has been started again."""
    said = app_service.still_stopped(visit)
    return Advice("start", "problem" if said else "ok", said)


def report(result: JobResult, target: Target, advice: Sequence[Advice], diagnosis: Diagnosis | None) -> None:
    """Each check that was made clears its earlier problem, and raises the first that it has found now."""
    is_unsafe = diagnosis is not None and diagnosis.health is Health.UNSAFE_HOLDER
    told_anyway = (*_TOLD_ANYWAY, "holders") if is_unsafe else _TOLD_ANYWAY
    for check in dict.fromkeys(item.check for item in advice):
        result.cleared.append(check)
        found = [item for item in advice if item.check == check and item.level == "problem"]
        if found and check not in told_anyway:
            result.raised.append(_as_problem(target, found[0]))


def _as_problem(target: Target, item: Advice) -> Problem:
    title = f"the doctor's {item.check.replace('_', ' ')} check has found a problem"
    if item.check == "start":
        title = "the application is still stopped"
    detail = f"{item.finding} {item.remedy}".strip()
    return Problem("surroundings", title, detail, hints.command(target, "doctor"), item.check)

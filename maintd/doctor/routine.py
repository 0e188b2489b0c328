"""The doctor's findings as status and the alerts keep them, and those of its checks that go with every probe."""

from collections.abc import Iterable
from contextlib import suppress

from maintd.config.settings import Target
from maintd.doctor import system
from maintd.doctor.system import Advice
from maintd.model import Diagnosis, Health

_TOLD_ANYWAY = ("probe", "space")
"""Status has problems of its own for these."""


def troubles(target: Target, diagnosis: Diagnosis) -> dict[str, str]:
    with suppress(OSError):
        return by_check([*system.of_holders(target.path), *system.of_ownership(target.path)], diagnosis)
    return {}


def by_check(advice: Iterable[Advice], diagnosis: Diagnosis | None) -> dict[str, str]:
    """For each check that was made: its problem and the remedy, or nothing."""
    is_unsafe = diagnosis is not None and diagnosis.health is Health.UNSAFE_HOLDER
    found: dict[str, str] = {}
    for item in advice:
        is_news = item.level == "problem" and not (item.check == "holders" and is_unsafe)
        if item.check not in _TOLD_ANYWAY and not found.get(item.check):
            found[item.check] = f"{item.finding} {item.remedy}" if is_news else ""
    return found

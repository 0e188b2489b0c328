"""Asking before a change that is hard to take back."""

from maintd.errors import UsageError
from maintd.visit import Visit


def confirm(visit: Visit, statement: str, yes: bool, *, private: str = "") -> None:
    """`private` is only shown, before the question. The statement may be logged."""
    if not (yes or visit.dry_run or visit.control.confirm(f"{private}{statement} Go ahead?")):
        raise UsageError(f"{statement} Nothing has been changed.", "Add --yes to go ahead.")

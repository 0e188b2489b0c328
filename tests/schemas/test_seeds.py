"""The quick form. `python -m tests.schemas --seed N --keep DIR` replays a seed that fails."""

import pytest

from tests.schemas import undeletion
from tests.schemas.play import DONE, LEFT_OUT, OPERATIONS, play

SEEDS = 80
LEAST_DONE = dict.fromkeys(OPERATIONS, 0.9) | {"check": 0.8, "run": 0.25, "expiry": 0.7, "repair": 0.7}
"""Refusing everything must not pass. Many of these schemas cannot be vacuumed safely, so most runs leave that out."""
LEAST_NOT_REFUSED = 0.7


def test_no_operation_harms_a_generated_database_and_most_are_done():
    results = [play(seed) for seed in range(SEEDS)]
    if wrong := [str(result) for result in results if result.cause]:
        pytest.fail("\n".join(wrong), pytrace=False)
    for name, floor in LEAST_DONE.items():
        outcomes = [result.outcomes[name] for result in results if name in result.outcomes]
        reasons = {result.reasons[name] for result in results if name in result.reasons}
        assert len(outcomes) >= SEEDS / 3, name
        assert outcomes.count(DONE) / len(outcomes) >= floor, (name, reasons)
        assert (outcomes.count(DONE) + outcomes.count(LEFT_OUT)) / len(outcomes) >= LEAST_NOT_REFUSED, (name, reasons)


@pytest.mark.parametrize(
    ("kind", "seeds", "least_done"),
    [(undeletion.Undone, 60, 0.75), (undeletion.Busy, 15, 0.7), (undeletion.Reversion, 15, 0.7)],
)
def test_rows_come_back_exactly_or_the_command_fails_and_harms_nothing(kind, seeds, least_done):
    results = [play(seed, kind=kind) for seed in range(seeds)]
    if wrong := [str(result) for result in results if result.cause]:
        pytest.fail("\n".join(wrong), pytrace=False)
    for name in kind.operations:
        outcomes = [result.outcomes[name] for result in results if name in result.outcomes]
        assert len(outcomes) >= seeds / 2 and outcomes.count(DONE) / len(outcomes) >= least_done, name

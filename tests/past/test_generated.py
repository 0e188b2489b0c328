"""The quick form. `python -m tests.past.generated --start N --seeds 1` replays a seed that fails."""

from collections import Counter

from tests.past.generated import REFUSED, SAME, check

SEEDS = 12


def test_the_past_of_generated_databases_reads_as_their_restored_files_do():
    outcomes = sum(map(check, range(SEEDS)), Counter())
    assert outcomes[SAME] > 10 * SEEDS
    assert outcomes[REFUSED] < outcomes[SAME] / 10

"""A few of the walks that `make walks` takes by the thousand, and proof that they can fail."""

import ast
from contextlib import closing
from pathlib import Path

import pytest

from tests.walks.walk import start_server, walk

SEEDS = [*range(16), 1110, 1166, 1193, 1458]
"""The last have a clock that is set back, an erased word in an index's only segment, and older files put in place."""
CAUGHT = {
    "trusting_reused_keys": (11, "in a stranger's chat"),
    "refilling_the_outbox": (67, "back in the queue"),
    "forgetting_only_the_database": (17, "the text is still in"),
    "deaf_to_lost_rows": (975, "the last from before most rows went"),
    "preferring_old_points": (182, "that time"),
    "trusting_the_clock": (101, "whose time has not come"),
}
"""For each fault, a seed that shows it, and the complaint. After a change to the walks, later seeds are tried."""


@pytest.fixture(scope="module")
def server():
    with closing(start_server()) as started:
        yield started


@pytest.mark.parametrize("seed", SEEDS)
def test_every_command_of_a_walk_does_what_it_says(server, seed):
    walked = walk(seed, server)
    assert walked.complaint is None, str(walked)


@pytest.mark.parametrize("fault", CAUGHT)
def test_an_old_fault_that_is_put_back_is_caught(server, fault):
    first, complaint = CAUGHT[fault]
    seeds = (seed for seed in range(first, first + 300) if complaint in (walk(seed, server, fault).complaint or ""))
    seed = next(seeds, None)
    assert seed is not None, "no walk has noticed"
    without_it = walk(seed, server)
    assert without_it.complaint is None, str(without_it)


def test_the_oracle_shares_no_code_with_maintd():
    def imports_maintd(file):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        return any(name.split(".")[0] == "maintd" for name in names)

    assert {file.stem for file in Path(__file__).parent.glob("*.py") if imports_maintd(file)} == {"command", "faults"}

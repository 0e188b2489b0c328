from tests.support import tools
from tests.torture import upgrading


def test_an_upgrade_that_is_killed_or_loses_power_is_finished_by_the_next_run(tmp_path):
    tools.require("strace")
    assert upgrading.campaign(tmp_path, 16) == [[]] * 16

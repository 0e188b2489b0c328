"""The first format of the report in a remote's folder."""

from pathlib import Path

from maintd.base.units import DAY
from maintd.config import carried, editing, load
from maintd.config.settings import ExpireRule
from maintd.jobs import reporting


def test_its_problems_are_read_and_its_settings_apply(home):
    report = reporting.decode(Path(__file__).with_name("report-1.json").read_bytes())
    assert (report.health, report.longest_gap_s, report.problems[0].kind) == ("damaged", DAY, "damage")
    with editing.changing(load()) as file:
        carried.unpack(file, load(), [carried.Arrival(home / "a.db", "notes", "cloud:x", report.settings, Path)])
    (target,) = load().targets
    assert (target.backup.offsite, target.backup.keep_last, target.prune.sources) == ("cloud:x", 3, {"cron": 14 * DAY})
    assert (target.prune.older_than_s, target.files, target.upkeep) == (None, ("media/",), False)
    assert target.expire == (ExpireRule("note", "at", "s", 9 * DAY),)

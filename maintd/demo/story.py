"""Maintain a sample store beside a live writer, then break it and heal it. Every step is the real one."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from maintd import runner, units
from maintd.config.settings import Target
from maintd.control import Control
from maintd.demo import sample
from maintd.demo.writer import Report, writing
from maintd.errors import Exit
from maintd.model import Run

News = str | Run


class Outcome(Struct):
    runs: list[Run]
    writer: Report
    writer_during_damage: Report
    exit_code: Exit


def play(control: Control, tell: Callable[[News], None]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="maintd-demo-") as folder:
        path = Path(folder).resolve() / "state.db"
        target = Target(path=path, name="sample", state_home=path.parent / "state")
        messages = sample.SESSIONS * sample.MESSAGES_EACH
        tell(f"1. A sample store: {sample.SESSIONS:,} sessions and {messages:,} messages over {sample.DAYS} days.")
        control.step("building the sample")
        sample.build(path)

        tell("2. The weekly run, while another process stores 20 messages a second.")
        with writing(path) as reports:
            weekly = runner.run_jobs(target, control)
        calm = reports[0]
        tell(weekly)
        tell(
            f"The writer made {calm.writes} writes: {calm.failed} failed, {calm.missing} went missing, "
            f"and the slowest write took {units.span(calm.slowest_write_s)}."
        )

        tell("3. Now the search index breaks, so that reads pass and every write fails. The probe sees it:")
        with writing(path) as reports:
            sample.break_writes(path)
            tell(probe := runner.check(target, control, quick=True))
            tell("4. The daemon would start the ladder by itself:")
            tell(repair := runner.auto_repair(target, control))
        hurt = reports[0]
        tell(
            f"{hurt.failed} of the writer's {hurt.writes} writes failed while the index was broken, and {hurt.missing} "
            f"went missing. It {'is' if hurt.last_write_worked else 'is NOT'} writing again, without a restart."
        )
    as_promised = (
        (weekly.exit_code, probe.exit_code, repair.exit_code) == (Exit.OK, Exit.ATTENTION, Exit.OK)
        and not (calm.failed or calm.missing or hurt.missing)
        and hurt.last_write_worked
    )
    return Outcome([weekly, probe, repair], calm, hurt, Exit.OK if as_promised else Exit.FAILED)

"""Maintain a sample store beside a live writer, heal it, and undelete from it. Every step is the real one."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec import Struct

from maintd import runner
from maintd.base import units
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.control import Control
from maintd.demo import sample
from maintd.demo.writer import PATIENCE_MS, Report, writing
from maintd.errors import Exit
from maintd.model import Run
from maintd.restore.undelete import undelete
from maintd.sqlite.connection import open_reader, open_writer, rows, transaction, value

News = str | Run
_CONVERSATION = "SELECT id, role, content FROM messages WHERE session_id = ?"


class Outcome(Struct):
    runs: list[Run]
    writer: Report
    writer_during_damage: Report
    exit_code: Exit
    undelete_runs: list[Run] = []


def play(control: Control, tell: Callable[[News], None]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="maintd-demo-") as folder:
        path = Path(folder).resolve() / "state.db"
        target = Target(path=path, name="sample", state_home=path.parent / "state", data_home=path.parent / "copies")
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
        rescue, recovered = _delete_and_undelete(target, control, tell)
    as_promised = (
        (weekly.exit_code, probe.exit_code, repair.exit_code) == (Exit.OK, Exit.ATTENTION, Exit.OK)
        and not (calm.failed or calm.missing or hurt.missing)
        and hurt.last_write_worked
        and recovered
    )
    return Outcome([weekly, probe, repair], calm, hurt, Exit.OK if as_promised else Exit.FAILED, rescue)


def _delete_and_undelete(target: Target, control: Control, tell: Callable[[News], None]) -> tuple[list[Run], bool]:
    tell("5. The daemon stores a point every five seconds. Here is one:")
    with writing(target.path) as reports:
        tell(point := runner.run(target, control, "capture"))
        since = now().isoformat()
        with closing(open_writer(target.path)) as db:
            db.set_busy_timeout(PATIENCE_MS)
            session = value(db, "SELECT id FROM sessions WHERE id != 'live' ORDER BY started_at DESC")
            said = rows(db, _CONVERSATION, session)
            with transaction(db, "BEGIN IMMEDIATE"):
                db.execute("DELETE FROM messages WHERE session_id = ?", (session,))
                db.execute("DELETE FROM sessions WHERE id = ?", (session,))
        tell(f"6. Somebody deletes the conversation {session} by mistake. `maintd undelete` puts it back, live:")
        work = partial(undelete, since=since, tables=(), session=None, yes=True)
        tell(rescue := runner.run(target, control, "undelete", work))
    with closing(open_reader(target.path)) as db:
        back = len(set(said).intersection(rows(db, _CONVERSATION, session)))
    writer = reports[0]
    tell(
        f"{back} of its {len(said)} messages are back. Of the writer's {writer.writes} writes meanwhile, "
        f"{writer.failed} failed and {writer.missing} went missing."
    )
    return [point, rescue], 0 < back == len(said) and not (writer.failed or writer.missing)

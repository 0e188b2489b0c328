"""A bad update is found and taken back beside a live writer; then undelete, upkeep and repair. Every step is real."""

import shlex
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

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
from maintd.past import log, sql
from maintd.past.timeline import Timeline
from maintd.restore.revert import revert
from maintd.restore.undelete import undelete
from maintd.sqlite.connection import open_reader, open_writer, rows, transaction
from maintd.visit import Visit

News = str | list[log.Change]
"""A line, or what `log` shows."""
_CONVERSATION = "SELECT id, role, content FROM messages WHERE session_id = ?"
_RECENT = "SELECT id, content FROM messages WHERE id > ? AND session_id != 'live'"
_POINT_EVERY_S = 1.1
"""More than a second, so that the times in the story are whole seconds."""


class Outcome(Struct):
    runs: list[Run]
    writer: Report
    writer_during_damage: Report
    exit_code: Exit
    undelete_runs: list[Run] = []
    revert_runs: list[Run] = []


def play(control: Control, tell: Callable[[News], None]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="maintd-demo-") as name:
        folder = Path(name).resolve()
        target = Target(path=folder / "state.db", name="sample", state_home=folder / "state", data_home=folder / "data")
        story = _Story(target, control, tell)
        story.begin()
        reverting = story.bad_update()
        undeleting = story.deleted_conversation()
        weekly, calm = story.weekly_run()
        healing, hurt = story.broken_index()
    code = Exit.OK if story.is_as_promised else Exit.FAILED
    return Outcome([weekly, *healing], calm, hurt, code, undeleting, reverting)


class _Story:
    def __init__(self, target: Target, control: Control, tell: Callable[[News], None]) -> None:
        self.is_as_promised = True
        self._target = target
        self._control = control
        self._tell = tell

    def begin(self) -> None:
        messages = sample.SESSIONS * sample.MESSAGES_EACH
        self._tell(f"A temporary sample store: {sample.SESSIONS:,} conversations and {messages:,} messages.")
        self._tell("Another process adds 20 messages a second all along, and maintd stores points.")
        self._control.step("building the sample")
        sample.build(self._target.path)

    def bad_update(self) -> list[Run]:
        first = sample.SESSIONS * sample.MESSAGES_EACH - 400
        statement = f"UPDATE messages SET content = '' WHERE id > {first} AND session_id != 'live'"
        said = self._read(_RECENT, first)
        with writing(self._target.path) as reports:
            for _ in range(4):
                self._point()
            self._tell("\n1. Somebody runs a bad update.")
            self._tell(f"   {statement}")
            self._write(statement)
            self._point()
            self._point()

            self._tell("\n2. When did it go wrong?")
            self._command("log")
            changes = runner.consult(self._target, self._control, _changes)
            self._tell(changes)
            bad = next(change for change in changes if change.unusual)
            before, after = units.when(bad.before), units.when(bad.at)

            query = f"SELECT substr(content, 1, 50) FROM messages WHERE id = {first + 1}"
            self._tell("\n3. What did it say before?")
            self._tell(f"   $ maintd sql --at '{before}' \\")
            self._tell(f'       "{query}"')
            ((text,),) = runner.consult(self._target, self._control, partial(sql.ask, at=before, sql=query)).rows
            self._tell(f"     {' '.join(text.split())}")

            self._tell("\n4. Take it back, and keep all that was written since.")
            self._command("revert", "--since", before, "--until", after)
            work = partial(revert, since=before, until=after, tables=(), where=None, yes=True)
            run = self._expect(runner.run(self._target, self._control, "revert", work))
        back = len(set(said).intersection(self._read(_RECENT, first)))
        self._tell(f"   {back} of the {len(said)} messages read as they did.")
        self.is_as_promised &= 0 < back == len(said)
        self._judge_writer(reports[0])
        return [run]

    def deleted_conversation(self) -> list[Run]:
        session = f"s{sample.SESSIONS - 1}"
        said = self._read(_CONVERSATION, session)
        with writing(self._target.path) as reports:
            point = self._point()
            since = units.when(now())
            self._tell(f"\n5. The conversation {session} is deleted by mistake.")
            self._write(
                f"DELETE FROM messages WHERE session_id = '{session}'; DELETE FROM sessions WHERE id = '{session}'"
            )
            self._command("undelete", "--since", since)
            work = partial(undelete, since=since, tables=(), session=None, yes=True)
            rescue = self._expect(runner.run(self._target, self._control, "undelete", work))
        back = len(set(said).intersection(self._read(_CONVERSATION, session)))
        self._tell(f"   {back} of its {len(said)} messages are back.")
        self.is_as_promised &= 0 < back == len(said) and not (reports[0].failed or reports[0].missing)
        return [point, rescue]

    def weekly_run(self) -> tuple[Run, Report]:
        self._tell("\n6. The weekly run backs up, then archives and deletes old conversations.")
        self._command("run-now")
        (before,) = self._read("SELECT count(*) FROM sessions")[0]
        with writing(self._target.path) as reports:
            weekly = self._expect(runner.run_jobs(self._target, self._control))
        (after,) = self._read("SELECT count(*) FROM sessions")[0]
        self._tell(f"   {before - after:,} conversations went to an archive, from which they can come back.")
        self._judge_writer(reports[0])
        return weekly, reports[0]

    def broken_index(self) -> tuple[list[Run], Report]:
        self._tell("\n7. The search index breaks, and every write fails. The daemon would heal it:")
        with writing(self._target.path) as reports:
            sample.break_writes(self._target.path)
            probe = self._expect(runner.check(self._target, self._control, quick=True), Exit.ATTENTION)
            repair = self._expect(runner.auto_repair(self._target, self._control))
        hurt = reports[0]
        again = "writes again" if hurt.last_write_worked else "does NOT write again"
        self._tell(f"   Healed in {units.span(repair.duration_s)}, and the writer {again}, without a restart.")
        self._tell(f"   {hurt.failed} of its {hurt.writes} writes failed meanwhile, and {hurt.missing} went missing.")
        self.is_as_promised &= hurt.last_write_worked and not hurt.missing
        return [probe, repair], hurt

    def _command(self, *words: str) -> None:
        self._tell(f"   $ maintd {shlex.join(words)}")

    def _point(self) -> Run:
        """As the daemon would, every five seconds."""
        run = self._expect(runner.run(self._target, self._control, "capture"))
        self._control.sleep(_POINT_EVERY_S)
        return run

    def _expect(self, run: Run, code: Exit = Exit.OK) -> Run:
        if run.exit_code is not code:
            self.is_as_promised = False
            self._tell(f"   That went wrong: {' '.join(job.summary for job in run.jobs)}")
        return run

    def _judge_writer(self, writer: Report) -> None:
        self._tell(
            f"   Of {writer.writes} writes meanwhile {writer.failed} failed, {writer.missing} were lost, "
            f"the slowest took {units.span(writer.slowest_write_s)}."
        )
        self.is_as_promised &= not (writer.failed or writer.missing)

    def _read(self, query: str, *args: Any) -> list[tuple[Any, ...]]:
        with closing(open_reader(self._target.path)) as db:
            return rows(db, query, *args)

    def _write(self, statements: str) -> None:
        with closing(open_writer(self._target.path)) as db:
            db.set_busy_timeout(PATIENCE_MS)
            with transaction(db, "BEGIN IMMEDIATE"):
                db.execute(statements)


def _changes(visit: Visit) -> list[log.Change]:
    return log.changes(visit, Timeline(visit, None, every_backup=False))

"""The one way in which rows and sessions go back into a live database: plan, ask, write, and read back."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from maintd import gate
from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.apps.permits import against_putting_back
from maintd.apps.sessions import Outcome
from maintd.base import units
from maintd.errors import AttentionError, BusyError, Exit
from maintd.model import Figures, JobResult, Status
from maintd.past import recallable
from maintd.restore import undo
from maintd.rows.put_back import RowPutBack
from maintd.rows.wanted import WANTED, Action, Change, Reason, Wanted
from maintd.sqlite import holders, raw
from maintd.sqlite.connection import Connection, attached, open_reader
from maintd.sqlite.constraints import without_checks, without_keys
from maintd.visit import Visit, confirm

_SESSIONS_NAMED = 10
_ROWS_NAMED = 20
_COUNTING_ROWS_KEPT = 50_000


@dataclass
class Tally:
    """By table."""

    added: Counter[str] = field(default_factory=Counter)
    edited: Counter[str] = field(default_factory=Counter)
    removed: Counter[str] = field(default_factory=Counter)
    sessions: dict[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.edited or self.removed or self.sessions)

    def __str__(self) -> str:
        parts = [counted(self.added)]
        if self.sessions:
            ids = ", ".join(islice(self.sessions, _SESSIONS_NAMED)) + " and more" * (
                len(self.sessions) > _SESSIONS_NAMED
            )
            messages = units.count(sum(self.sessions.values()), "message")
            parts.insert(0, f"{messages} in {units.count(len(self.sessions), 'session')} ({ids})")
        if self.edited:
            parts.append(f"earlier values in {counted(self.edited)}")
        return ", ".join(filter(None, parts)) or "nothing"


def counted(counts: Counter[str]) -> str:
    return ", ".join(f"{units.count(count, 'row')} of {table}" for table, count in counts.items())


@contextmanager
def adding(visit: Visit, layout: Layout, tables: Iterable[str], names: Iterable[str]) -> Iterator[None]:
    """`names` are the sessions or rows that pruning is to leave for a full retention period from now."""
    if layout.lost:
        raise AttentionError(f"{layout.lost[0].name} is missing, so nothing was changed.", "Run `maintd repair`.")
    with ExitStack() as stack:
        if not visit.private:
            stack.enter_context(gate.writing(visit, "add rows", tables))
        # Saved before the first write: a session that came back only in part must not be pruned either.
        restored = dict.fromkeys(names, time.time())
        visit.record.restored_sessions |= restored
        if layout.app.sessions and not visit.private:
            recallable.note_put_back(visit.repository, restored)
        undo.overtake(visit)
        visit.save()
        yield


def put_session_back(visit: Visit, layout: Layout, session: str, gathered: Path) -> Outcome:
    """Inside `adding`, unless it is a dry run."""
    assert layout.app.sessions
    context = editing.of(visit.target, visit.record, layout)
    work = layout.app.sessions.reinstatement(visit.db, context, gathered, session)
    work.plan()
    if visit.dry_run:
        return work.outcome
    if work.outcome.too_large_to_add_live and holders.find(visit.target.path):
        raise BusyError(f"{session} is too large to put in order beside Hermes.", "Stop Hermes and try again.")
    work.carry_out()
    again = layout.app.sessions.reinstatement(visit.db, context, gathered, session)
    again.plan()
    if again.outcome.session_added or again.outcome.messages:
        work.outcome.problems.append(f"The store still lacks {units.count(again.outcome.messages, 'message')} of it.")
    return work.outcome


class PutBack:
    """What cannot be written leaves the plan at once, so that the question promises no more than can be done."""

    def __init__(self, visit: Visit, layout: Layout, wanted: Wanted) -> None:
        self._visit = visit
        self._layout = layout
        self.wanted = wanted
        self._context = editing.of(visit.target, visit.record, layout)
        with visit.db.read() as reader:
            self._rows = RowPutBack(reader, self._context, wanted)
            self._leave_out(reader)
        self.tally = self._tally(wanted.changes)
        """What is planned, and after `write` what was done."""
        self.outcomes: dict[str, Outcome] = {}

    def _kind(self, change: Change) -> tuple[object, ...]:
        """Changes of one kind meet the same obstacles."""
        return change.action, change.table, *dict(change.entries), self.wanted.witnessed(change)

    def _obstacle(self, reader: Connection, change: Change) -> str | None:
        names, witnessed = (change.table, *dict(change.entries)), self.wanted.witnessed(change)
        refusals = (against_putting_back(self._layout, name, witnessed) for name in names)
        return next(filter(None, refusals), None) or self._rows.obstacle(reader, change)

    def _leave_out(self, reader: Connection) -> None:
        kinds = {self._kind(change): change for change in self.wanted.changes}
        obstacles = {kind: self._obstacle(reader, change) for kind, change in kinds.items()}
        groups, away = [], set()
        for group in self.wanted.groups:
            reason = next(filter(None, (obstacles[self._kind(change)] for change in group)), None)
            if not reason and any(parent in away for change in group for parent in change.parents):
                reason = Reason.ORPHANED
            for change in group if reason else ():
                away.add(change.ref)
                self.wanted.leave_out(change.ref, str(reason))
            if not reason:
                groups.append(group)
        self.wanted.groups = groups

    def _tally(self, changes: list[Change]) -> Tally:
        tally = Tally(sessions=dict(self.wanted.sessions))
        counts = {Action.ADD: tally.added, Action.EDIT: tally.edited, Action.REMOVE: tally.removed}
        for change in changes:
            counts[change.action][self.wanted.tables[change.table].title] += 1
        return tally

    def ask(self, statement: str, yes: bool) -> None:
        confirm(self._visit, " ".join([statement, *self._caveats()]), yes)

    def write(
        self, names: Iterable[str] = (), *, is_all: bool = False, first: Callable[[], None] | None = None
    ) -> None:
        """`first` is called just before the first write. `is_all` says that no later run is to bring the rest."""
        visit, wanted = self._visit, self.wanted
        if visit.dry_run or not self.tally:
            return
        if self._rows.too_large_to_add_live() and holders.find(visit.target.path):
            raise BusyError(
                "These rows must return in one transaction, which would keep the application waiting.",
                "Stop the application and try again.",
            )
        tables = {change.table for change in wanted.changes if not wanted.witnessed(change)}
        tables.update(self._layout.app.counted if wanted.sessions else ())
        with adding(visit, self._layout, tables, [*names, *wanted.sessions]):
            if first:
                first()
            self._write_sessions()
            self._write_rows()
        if is_all and not self.failed:
            visit.record.counting_rows = {}
        self.tally = self._tally(self._read_back())

    def _write_sessions(self) -> None:
        visit, wanted, sessions = self._visit, self.wanted, self._layout.app.sessions
        if not (wanted.sessions and sessions and wanted.sessions_file):
            return
        gathered, notes = visit.scratch("session.db"), []
        visit.control.step("putting sessions back", sum(wanted.sessions.values()))
        for session in wanted.sessions:
            raw.remove(gathered)
            sessions.gather(gathered, wanted.sessions_file, session)
            outcome = self.outcomes[session] = put_session_back(visit, self._layout, session, gathered)
            wanted.sessions[session] = outcome.messages
            notes += [f"{session}: {note}" for note in outcome.notes]
            wanted.problems += [f"{session}: {problem}" for problem in outcome.problems]
        wanted.notes += notes[:_SESSIONS_NAMED]

    def _write_rows(self) -> None:
        visit = self._visit
        if not self.wanted.groups:
            return
        counting = visit.record.counting_rows | self._rows.counting_rows()
        visit.record.counting_rows = dict(list(counting.items())[-_COUNTING_ROWS_KEPT:])
        visit.save()
        visit.control.step("putting rows back", len(self.wanted.changes))
        with visit.db.writer() as writer, attached(writer, self.wanted.path, WANTED), ExitStack() as stack:
            stack.enter_context(without_keys(writer))
            stack.enter_context(without_checks(writer))

            def steps(writer: Connection) -> Iterator[None]:
                stack.enter_context(self._rows.guarding(writer))
                for count in self._rows.steps(writer):
                    visit.control.advance(count)
                    yield

            visit.db.drain(steps, expecting=self._context.schema)
        for digest in self._rows.recounted:
            visit.record.counting_rows.pop(digest, None)

    def _read_back(self) -> list[Change]:
        """Each row was compared as it was written. This shows that a later one's triggers did not take it away."""
        done = []
        if not self._rows.done:
            return []
        with closing(open_reader(self._visit.db.path)) as reader, attached(reader, self.wanted.path, WANTED):
            for change in self._rows.done:
                self._visit.control.check()
                if self._rows.is_there(reader, change):
                    done.append(change)
                else:
                    self.wanted.leave_out(change.ref, "they were gone again at once")
        return done

    @property
    def failed(self) -> bool:
        return bool(self.wanted.left_out or self.wanted.problems)

    def _left_out(self) -> dict[str, Counter[str]]:
        found: dict[str, Counter[str]] = {}
        for (reason, table), ids in self.wanted.left_out.items():
            found.setdefault(reason, Counter())[self.wanted.tables[table].title] += len(ids)
        return found

    def _caveats(self) -> list[str]:
        wanted = self.wanted
        sentences = [f"Left out, as {reason}: {counted(counts)}." for reason, counts in self._left_out().items()]
        if wanted.pruned:
            sentences.append(f"Left alone, as maintd pruned or archived them: {counted(wanted.pruned)}.")
        return [*sentences, *wanted.problems, *wanted.notes]

    def listing(self) -> list[str]:
        """The rows that were left out, by their keys. Those may be a user's text, so this belongs in no log."""
        lines = []
        for (reason, table), ids in self.wanted.left_out.items():
            names = ", ".join(self.wanted.name((table, id)) for id in ids[:_ROWS_NAMED])
            more = f" and {len(ids) - _ROWS_NAMED:,} more" if len(ids) > _ROWS_NAMED else ""
            lines.append(f"Left out, as {reason}: {names}{more}.")
        return lines

    def result(self, opening: str, figures: Figures, way_on: str = "") -> JobResult:
        """`way_on` says where to find what was left out."""
        left_out, tally = self._left_out(), self.tally
        reused = left_out.pop(Reason.REUSED, Counter())
        counts = {"rows": tally.added, "edited": tally.edited, "pruned": self.wanted.pruned, "reused": reused}
        counts["refused"] = sum(left_out.values(), Counter())
        sentences = [opening, *self._caveats(), way_on if self.failed else ""]
        result = JobResult(summary=" ".join(filter(None, sentences)))
        result.figures = figures | {name: dict(count) for name, count in counts.items()} | {"sessions": tally.sessions}
        if self.failed:
            result.status, result.exit_code = Status.FAILED, Exit.FAILED
        elif not tally:
            result.status = Status.SKIPPED
        return result

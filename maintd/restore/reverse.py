"""The `undo` of an undelete or a revert, beside the live application.

The plan is turned round and stored with the rows that it names. Each of its steps first compares the live row, so it is
right also after a command that was cut off, and keeps whatever the application has written since.
"""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from maintd.apps.layout import Layout
from maintd.base import files, units
from maintd.errors import MaintdError, UsageError
from maintd.health import pages, preflight
from maintd.health.diagnose import refuse_on
from maintd.model import JobResult, Status
from maintd.past.changed import LIVE
from maintd.past.scope import new_file
from maintd.repository import pins, raw_copies
from maintd.restore import undo
from maintd.restore.put_back import PutBack, counted
from maintd.rows.wanted import ID, ROWID, WANTED, Action, Change, Ref, Table, Wanted
from maintd.sqlite.connection import attached, open_scratch, quote, transaction, value
from maintd.sqlite.relations import Selection
from maintd.sqlite.schema import OURS, name_list
from maintd.state import Undo
from maintd.visit import Visit

Listener = Callable[[list[str]], None]
"""Gets the keys of the rows that were left out, which are for the user's eyes only."""
_BY_TIME = "`maintd log` shows the times around it, for `maintd revert --since TIME --until TIME`."
_FILE = "rows.db"
_PLAN = f"{OURS}plan"


class _Plan(msgspec.Struct):
    """A stored format: only add."""

    columns: dict[str, list[str]]
    groups: list[list[Change]]


def write(visit: Visit, layout: Layout, work: PutBack, command: str, *, is_all: bool) -> None:
    """Carry out the plan so that `undo` can take it back."""
    with closing(_Reverse(visit, layout, work.wanted, command)) as reverse:
        work.write(is_all=is_all, first=reverse.offer)
        if work.outcomes or work.failed:
            reverse.drop({(table, id) for (_, table), ids in work.wanted.left_out.items() for id in ids})
            for session, outcome in work.outcomes.items():
                reverse.add_session(session, outcome.added)
            reverse.offer()


def hint(work: PutBack) -> str:
    return " `maintd undo` undoes that." if work.tally else ""


class _Reverse:
    """The plan that takes another back, in a file of its own."""

    def __init__(self, visit: Visit, layout: Layout, forward: Wanted, command: str) -> None:
        self._visit = visit
        self._command = command
        self._stored: Path | None = None
        self._sessions = layout.app.sessions
        with visit.db.read() as reader:
            self._file = new_file(visit, reader, _FILE)
        self._file.connection.execute(f"CREATE TABLE {_PLAN} (plan)")
        with attached(self._file.connection, forward.path, WANTED), transaction(self._file.connection):
            for group in reversed(forward.groups):
                self._file.groups.append([self._turned(forward, change) for change in reversed(group)])
        self._forward = [group[0].ref for group in reversed(forward.groups)]
        self._before = {session: self._session_row(session) for session in forward.sessions}

    def close(self) -> None:
        self._file.connection.close()

    def drop(self, unwritten: set[Ref]) -> None:
        groups = zip(self._forward, self._file.groups, strict=True)
        self._file.groups = [group for ref, group in groups if ref not in unwritten]

    def _table(self, name: str) -> Table:
        if name not in self._file.tables:
            with self._visit.db.read() as reader:
                self._file.include(Table(reader, name))
        return self._file.tables[name]

    def _copy(self, name: str, source: str, rowid: str, *args: object) -> int:
        values = {ROWID: rowid} | {column: f"old.{quote(column)}" for column in self._table(name).columns}
        return self._file.copy(name, source, values, *args)

    def _turned(self, forward: Wanted, change: Change) -> Change:
        def carried(name: str, id: int) -> int:
            return self._copy(
                name, f"{WANTED}.{forward.tables[name].in_file} AS old WHERE {ID} = ?", f"old.{ROWID}", id
            )

        written = carried(change.table, change.id)
        if change.action is Action.EDIT:
            earlier = carried(change.table, change.expected)
            return replace(change, id=earlier, expected=written, parents=())
        entries = tuple((name, carried(name, id)) for name, id in change.entries)
        return Change(Action.REMOVE, change.table, written, entries=entries)

    def _live_rows(self, selection: Selection, *args: object) -> range:
        """Their ids in the file."""
        table = self._table(selection.table)
        before = self._file.last_id(table.name)
        source = (
            f"(SELECT {table.rowid('chosen')} AS {ROWID}, {name_list(table.columns)} FROM {selection.source(LIVE)})"
        )
        with attached(self._file.connection, self._visit.db.path, LIVE, frozen=False):
            return range(before + 1, self._copy(table.name, f"{source} AS old", f"old.{ROWID}", *args) + 1)

    def _session_row(self, session: str) -> int | None:
        assert self._sessions
        name = self._sessions.table
        key = quote(dict(self._sessions.id_columns)[name])
        return next(iter(self._live_rows(Selection(name, self._table(name).shape, f"{key} = ?"), session)), None)

    def add_session(self, session: str, added: list[tuple[Selection, str]]) -> None:
        """Only once it is back is it known which ids its messages have."""
        assert self._sessions
        for selection, argument in added:
            ids = self._live_rows(selection, argument)
            self._file.groups += [[Change(Action.REMOVE, selection.table, id)] for id in ids]
        before, after, name = self._before[session], self._session_row(session), self._sessions.table
        if before and after:
            then, now = self._file.values(name, before), self._file.values(name, after)
            if columns := tuple(column for column in then if then[column] != now[column]):
                self._file.groups.append([Change(Action.EDIT, name, before, columns=columns, expected=after)])

    def offer(self) -> None:
        plan = _Plan({name: table.columns for name, table in self._file.tables.items()}, self._file.groups)
        self._file.connection.execute(f"REPLACE INTO {_PLAN} (rowid, plan) VALUES (1, ?)", (msgspec.json.encode(plan),))
        if self._stored:
            files.copy(self._file.path, self._stored, like=self._visit.target.path)
        else:
            self._stored = raw_copies.keep_files(self._visit.repository, "reverted", [self._file.path]) / _FILE
        undo.offer(self._visit, self._command, self._stored)


def take_back(visit: Visit, last: Undo, *, yes: bool, listener: Listener | None = None) -> JobResult:
    when = units.when(last.at)
    if last.command == undo.ROWS_TAKEN_BACK:
        return JobResult(status=Status.SKIPPED, summary=f"That was already taken back at {when}.")
    what = f"the {last.command} of {when}"
    if last.overtaken:
        raise UsageError(
            f"What was last done cannot be undone, nor can {what} before it. Nothing was changed.", _BY_TIME
        )
    if not Path(last.raw_copy).exists():
        raise MaintdError(f"Cannot undo {what}: {last.raw_copy} is gone.", _BY_TIME)
    refuse_on(preflight.look(visit))
    layout = pages.surveyed(visit)
    path = Path(shutil.copyfile(last.raw_copy, visit.scratch("wanted.db")))
    with closing(open_scratch(path)) as connection:
        plan = msgspec.json.decode(value(connection, f"SELECT plan FROM {_PLAN}"), type=_Plan)
        with visit.db.read() as reader:
            tables = {name: Table(reader, name) for name in plan.columns}
        if changed := [name for name, table in tables.items() if table.columns != plan.columns[name]]:
            raise MaintdError(f"Cannot undo {what}: the columns of {changed[0]} have changed since.", _BY_TIME)
        work = PutBack(visit, layout, Wanted(path, connection, tables, plan.groups))
        work.ask(f"This takes back {what}: {_described(work)}. Later changes stay.", yes)

        def first() -> None:
            pins.expect(visit.repository, work.tally.removed)
            undo.offer(visit, last.command, last.raw_copy, last.at)  # not overtaken: what is cut off can be run again

        work.write(first=first)
        if not (visit.dry_run or work.failed):
            undo.offer(visit, undo.ROWS_TAKEN_BACK, last.raw_copy)
        if listener:
            listener(work.listing())
        verb = "Would take" if visit.dry_run else "Took"
        return work.result(f"{verb} back {what}: {_described(work)}.", {"removed": dict(work.tally.removed)})


def _described(work: PutBack) -> str:
    parts = [f"the values in {counted(work.tally.edited)}"] if work.tally.edited else []
    if work.tally.removed:
        parts.append(f"the return of {counted(work.tally.removed)}")
    return " and ".join(parts) or "nothing"

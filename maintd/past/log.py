"""What changed when, from each kept state to the next, and which of those changes are unusual."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from maintd import apps
from maintd.apps.sessions import Sessions
from maintd.base import units
from maintd.errors import BadCopyError
from maintd.model import Status
from maintd.past import diff
from maintd.past.diff import TableChanges
from maintd.past.stored_rows import StoredTable, stored_table
from maintd.past.timeline import Timeline
from maintd.points import Point, materialise
from maintd.points.chain import TOKEN_BYTES
from maintd.points.frames import ROWID, Edit
from maintd.points.steps import Fold, Step
from maintd.report import history
from maintd.repository.copy import Copy
from maintd.sqlite import raw
from maintd.sqlite.connection import attached, open_frozen, quote, value
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

_MANY_ROWS = 100
_FEW_ROWS = 3
"""From here up, half of a table is many too."""
_HABIT = 50
"""What has happened to a table so often, at half the size or more, is the application's routine."""
_ROWS_AT_ONCE = 200_000
_SESSIONS_NAMED = 3
_JOBS_THAT_CHANGE_ROWS = ("prune", "repair", "restore", "undo", "undelete", "revert", "forget", "import-transcripts")


class Change(Struct, kw_only=True, gc=False):
    before: datetime
    at: datetime
    """These pick the states on either side."""
    schema_changed: bool
    tables: list[TableChanges]
    unusual: tuple[str, ...] = ()
    """Why, in words."""
    during: tuple[str, ...] = ()
    """The jobs of maintd's that wrote to the database meanwhile."""


def changes(visit: Visit, timeline: Timeline) -> list[Change]:
    """Oldest first."""
    reader = _Reader(visit, timeline)
    timeline.show(reader)
    _mark_mass_changes(reader.mass_changes)
    _note_our_jobs(visit, reader.changes)
    return reader.changes


@dataclass
class _MassChange:
    change: Change
    table: str
    kind: str
    count: int
    rows_before: int


@dataclass
class _State:
    time: datetime
    source: Point | Copy
    plain: Path | None = None
    schema: Schema | None = None
    """A point has it from the start, and a backup once it is unpacked."""


class _Reader:
    """Between two points it counts the entries that the later one drops and puts. A backup is compared in full."""

    def __init__(self, visit: Visit, timeline: Timeline) -> None:
        self.changes: list[Change] = []
        self.mass_changes: list[_MassChange] = []
        self._visit = visit
        self._timeline = timeline
        self._last: _State | None = None
        self._keys = array("Q")
        self._digests = array("Q")
        """A token is a place in these two, which hold the hashes of a row's key and of its values."""
        self._widths: dict[str, set[int]] = defaultdict(set)
        """How many fields each table's records have been seen to have."""
        self._aliases: dict[int, int] = {}
        """From the digest that a row had before columns were added, to the one it has once it is written again."""
        self._schema = Schema([])
        self._tables: dict[str, StoredTable] = {}
        self._sessions: Sessions | None = None
        self._session_names: dict[int, str] = {}
        """By the hash of the key."""
        self._hidden: set[str] = set()

    def tokens(self, fold: Fold, edit: Edit) -> bytes | None:
        self._follow_schema(fold)
        table = self._tables.get(edit.tree)
        if table is None:
            return None
        first = len(self._keys)
        if table.is_keyed_by_rowid:
            self._keys.frombytes(b"".join([entry[: ROWID.size] for entry in edit.entries]))
            self._digests.extend(map(xxh3_64_intdigest, edit.entries))
        else:
            for entry in edit.entries:
                self._keys.append(self._key(table, entry))
                self._digests.append(xxh3_64_intdigest(entry[table.record_start :]))
        self._note_aliases(table, edit, first)
        return array("Q", range(first, len(self._keys))).tobytes()

    def _note_aliases(self, table: StoredTable, edit: Edit, first: int) -> None:
        widths = self._widths[table.name]
        widths.add(table.width)
        if self._last is None:
            widths.update(map(table.width_of, edit.entries[:1]))  # the oldest rows are likely to be the narrowest
            return
        skipped = 0 if table.is_keyed_by_rowid else table.record_start
        for width in widths:
            for token, entry in enumerate(edit.entries if width < table.width else (), first):
                if earlier := table.narrowed(entry, width):
                    self._aliases[xxh3_64_intdigest(earlier[skipped:])] = self._digests[token]

    def _follow_schema(self, fold: Fold) -> None:
        if fold.schema is not self._schema:
            self._schema = fold.schema
            self._hidden = diff.hidden_tables(fold.schema)
            shown = [table for table in fold.schema.tables if table.name not in self._hidden]
            self._tables = {table.name: stored_table(table, fold.encoding) for table in shown}
            self._sessions = apps.sessions_of(fold.schema)

    def _key(self, table: StoredTable, entry: bytes) -> int:
        sessions = self._sessions
        has_title = sessions and table.name == sessions.table and sessions.title_column in table.shape.columns
        if sessions and has_title:
            *key, title = table.values(entry, [*table.key, sessions.title_column])
        else:
            key, title = table.values(entry, table.key), None
        digest = xxh3_64_intdigest(entry[: ROWID.size] if None in key else ascii(key).encode())
        if sessions and table.name == sessions.table:
            self._session_names[digest] = _session_name(key[0], title)
        return digest

    def point(self, fold: Fold, step: Step) -> None:
        self._follow_schema(fold)
        last, state = self._last, _State(step.time, Point(fold.chain, step.number, step.time), schema=fold.schema)
        self._last = state
        if last is None or not self._is_wanted(state):
            return
        if not isinstance(last.source, Point):
            try:
                self._compare(last, state)
            except BadCopyError as error:
                self._timeline.unreadable.append(error.cause)
            return
        tables, sizes, removed_sessions = [], [], []
        for name in sorted((step.dropped.keys() | step.put.keys()) - self._hidden):
            counts, removed = self._count(name, step.dropped.get(name), step.put.get(name))
            if counts.added or counts.changed or counts.removed:
                tables.append(counts)
                sizes.append(len(fold.trees.get(name, b"")) // TOKEN_BYTES - counts.added + counts.removed)
            if removed and self._sessions and name == self._sessions.table:
                removed_sessions = [self._session_names.get(key, "?") for key in removed]
        self._add(last, state, tables, sizes, removed_sessions)

    def _is_wanted(self, state: _State) -> bool:
        return self._timeline.since is None or state.time > self._timeline.since

    def _count(self, name: str, dropped: bytearray | None, put: bytearray | None) -> tuple[TableChanges, "array[int]"]:
        """With the keys of the removed rows."""
        counts, removed = TableChanges(name, 0, 0, 0), array("Q")
        if not dropped:
            counts.added = len(put or b"") // TOKEN_BYTES
            return counts, removed
        keys, digests = self._keys, self._digests
        for old_tokens, new_tokens in self._in_parts(array("Q", dropped), array("Q", put or b"")):
            old = {keys[token]: digests[token] for token in old_tokens}
            for token in new_tokens:
                digest = old.pop(keys[token], None)
                if digest is None:
                    counts.added += 1
                elif digests[token] not in (digest, self._aliases.get(digest)):
                    counts.changed += 1
            removed.extend(old)
        counts.removed = len(removed)
        return counts, removed

    def _in_parts(self, old: "array[int]", new: "array[int]") -> Iterator[tuple["array[int]", "array[int]"]]:
        """Small enough for a dictionary, with equal keys in the same part."""
        count = len(old) // _ROWS_AT_ONCE + 1
        if count == 1:
            yield old, new
            return
        parts = [(array("Q"), array("Q")) for _ in range(count)]
        for side, tokens in enumerate((old, new)):
            for token in tokens:
                parts[xxh3_64_intdigest(self._keys[token].to_bytes(8)) % count][side].append(token)
        yield from parts

    def backup(self, copy: Copy) -> None:
        last, state = self._last, _State(copy.taken_at, copy)
        if last and self._is_wanted(state):
            self._unpack(state)
            self._last = state
            self._compare(last, state)
        self._last = state

    def _unpack(self, state: _State) -> tuple[Path, Schema]:
        if state.plain is None:
            plain = self._visit.scratch(f"state-{id(state)}.db")
            if isinstance(state.source, Point):
                materialise(state.source, plain, self._visit.control)
            else:
                state.schema = self._visit.repository.open(state.source, plain).schema
            state.plain = plain
        assert state.schema
        return state.plain, state.schema

    def _compare(self, last: _State, state: _State) -> None:
        (before, old), (after, new) = self._unpack(last), self._unpack(state)
        self._visit.control.step("comparing")
        with closing(open_frozen(before)) as both, attached(both, after, diff.LATER):
            both.set_progress_handler(self._visit.control.stop.is_set, 10_000)
            tables = diff.tables(both, old, new)
            sizes = [
                value(both, f"SELECT count(*) FROM main.{quote(table.name)}") if table.changed or table.removed else 0
                for table in tables
            ]
            sessions = diff.sessions(both, old, new)
        raw.remove(before)
        if isinstance(state.source, Point):
            raw.remove(after)
            state.plain = None
        removed = [_session_name(session.id, session.title) for session in sessions.removed] if sessions else []
        self._add(last, state, tables, sizes, removed)

    def _add(
        self, last: _State, state: _State, tables: list[TableChanges], sizes: list[int], removed_sessions: list[str]
    ) -> None:
        assert last.schema
        assert state.schema
        unusual = []
        if last.schema is not state.schema:
            for kind, names in diff.definitions(last.schema, state.schema).items():
                if names:
                    unusual.append(f"schema {kind}: {_some(names, 5)}")
        schema_changed = bool(unusual)
        if not (tables or schema_changed):
            return
        if removed_sessions:
            count = units.count(len(removed_sessions), "conversation")
            unusual.append(f"{count} removed: {_some(removed_sessions, _SESSIONS_NAMED)}")
        change = Change(
            before=last.time, at=state.time, schema_changed=schema_changed, tables=tables, unusual=tuple(unusual)
        )
        self.changes.append(change)
        for table, rows_before in zip(tables, sizes, strict=True):
            for kind, rows in (("changed", table.changed), ("removed", table.removed)):
                if rows >= _MANY_ROWS or (rows >= _FEW_ROWS and 2 * rows >= rows_before):
                    self.mass_changes.append(_MassChange(change, table.name, kind, rows, rows_before))


def _session_name(id: object, title: object) -> str:
    return f"{id} ({str(title)[:60]})" if title else str(id)


def _some(names: list[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _mark_mass_changes(candidates: list[_MassChange]) -> None:
    counts: dict[tuple[str, str], list[int]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda candidate: candidate.count):
        counts[candidate.table, candidate.kind].append(candidate.count)
    for candidate in candidates:
        alike = counts[candidate.table, candidate.kind]
        if len(alike) - bisect_left(alike, candidate.count / 2) < _HABIT:
            what = "mass edit" if candidate.kind == "changed" else "mass deletion"
            share = f"{candidate.count:,} of {units.count(candidate.rows_before, 'row')}"
            candidate.change.unusual += (f"{what}: {share} of {candidate.table}",)


def _note_our_jobs(visit: Visit, changes: list[Change]) -> None:
    """So that a prune is not taken for an accident."""
    if not any(change.unusual for change in changes):
        return
    for run in history.runs(visit.target.state_home, [visit.target], limit=history.RUNS_PER_DATABASE):
        jobs = [job.job for job in run.jobs if job.job in _JOBS_THAT_CHANGE_ROWS and job.status is Status.OK]
        if run.dry_run or not jobs:
            continue
        ended_at = run.started_at + timedelta(seconds=run.duration_s)
        for change in changes[bisect_left(changes, run.started_at, key=lambda change: change.at) :]:
            if change.before > ended_at:
                break
            change.during = tuple(dict.fromkeys([*jobs, *change.during]))

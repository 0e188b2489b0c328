"""Every version of one row, or of the rows of one session."""

import csv
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec import Struct

from maintd import apps
from maintd.errors import UsageError
from maintd.model import Definition
from maintd.past import diff
from maintd.past.stored_rows import Row, StoredTable, ignores_case, key_of, shown_columns, stored_table, what_there_is
from maintd.past.timeline import Timeline
from maintd.points.chain import TOKEN_BYTES
from maintd.points.frames import ROWID, Edit
from maintd.points.steps import Fold, Step
from maintd.repository.copy import Copy
from maintd.rows.contents import records
from maintd.sqlite.connection import Connection, open_frozen, quote
from maintd.sqlite.schema import Schema, Shape
from maintd.visit import Visit

_ROW_NAME = re.compile(r'\s*(?:"((?:[^"]|"")+)"|([^:]+?))\s*:(.*)', re.DOTALL)
_SESSIONS_NAMED = 5
_Id = tuple[str, str]
"""A row's table, and its key as text."""


class Version(Struct, gc=False):
    at: datetime
    table: str
    key: str
    row: Row | None
    """None once it is deleted."""


@dataclass(frozen=True)
class _Wanted:
    """The rows of a table that have the typed values in some columns."""

    table: str
    typed: str
    column: str | None = None
    """None is the key, whose parts are typed with commas between."""
    is_start: bool = False
    """The text may go on."""


def of_row(visit: Visit, timeline: Timeline, name: str) -> list[Version]:
    """`name` is TABLE:KEY. Oldest first."""
    parts = _ROW_NAME.fullmatch(name)
    if not (parts and parts[3]):
        raise UsageError(f"{name!r} does not name a row.", "Write TABLE:KEY, as in notes:2, or give --session ID.")
    table, key = parts[2] or parts[1].replace('""', '"'), parts[3]
    reader = _read(visit, timeline, lambda schema: [_Wanted(table, key)])
    if reader.versions:
        return reader.versions
    if table.lower() not in reader.keys:
        hidden = diff.hidden_tables(reader.schema)
        tables = [table.name for table in reader.schema.tables if table.name not in hidden]
        raise timeline.not_found(f"There is no table {table}", what_there_is(table, "tables", tables))
    columns = ",".join(reader.keys[table.lower()])
    advice = f"Its key is {columns}. `maintd find TEXT` finds a row by what it holds."
    raise timeline.not_found(f"{table} has no row {key.strip()}", advice)


def of_session(visit: Visit, timeline: Timeline, typed: str) -> list[Version]:
    """`typed` is its id, the start of that, or its title. Oldest first."""

    def by_id(id: str) -> Callable[[Schema], list[_Wanted]]:
        def wanted(schema: Schema) -> list[_Wanted]:
            sessions = apps.sessions_of(schema)
            return [_Wanted(table, id, column) for table, column in sessions.id_columns] if sessions else []

        return wanted

    def by_name(schema: Schema) -> list[_Wanted]:
        sessions = apps.sessions_of(schema)
        if not sessions:
            return []
        return [_Wanted(sessions.table, typed, is_start=True), _Wanted(sessions.table, typed, sessions.title_column)]

    typed = typed.strip()
    reader = _read(visit, timeline, by_id(typed))
    if reader.versions:
        return reader.versions
    if not reader.keys:
        what = f"{visit.target.path} has no sessions that maintd knows"
        raise timeline.not_found(what, "Name a row instead: `maintd log TABLE:KEY`.")
    ids = list(dict.fromkeys(version.key for version in _read(visit, timeline, by_name).versions)) if typed else []
    if not ids:
        raise timeline.not_found(f"There is no session {typed!r}", "`maintd find TEXT` finds one.")
    if len(ids) > 1:
        some = ", ".join(ids[:_SESSIONS_NAMED])
        raise UsageError(f"{typed!r} fits {len(ids):,} sessions, such as {some}.", "Give the whole id.")
    return _read(visit, timeline, by_id(ids[0])).versions


def _read(visit: Visit, timeline: Timeline, wanted: Callable[[Schema], list[_Wanted]]) -> "_Reader":
    reader = _Reader(visit, wanted, timeline.since)
    timeline.show(reader)
    return reader


class _Reader:
    """A token is 0, or else a place in the list of wanted rows that the points have put."""

    def __init__(self, visit: Visit, wanted: Callable[[Schema], list[_Wanted]], since: datetime | None) -> None:
        self.keys: dict[str, list[str]] = {}
        """Of the wanted tables that were seen, by their names in lower case."""
        self.schema = Schema([])
        """The last that was seen."""
        self._visit = visit
        self._wanted = wanted
        self._since = since
        self._matchers: dict[str, list[_Matcher]] = {}
        self._matched_for: Schema | None = None
        self._put: list[tuple[_Id, Row]] = [(("", ""), {})]
        self._in_points: dict[_Id, Row] = {}
        self._shown: dict[_Id, Row] = {}
        self._standing: dict[_Id, Version] = {}
        self._later: list[Version] = []
        self._follows_backup = False
        self._texts: dict[str, str] = {}
        """A long text that many versions share is held once."""

    def _tables(self, schema: Schema) -> Iterator[tuple[_Wanted, Definition]]:
        self.schema = schema
        for wanted in self._wanted(schema):
            if (table := schema.get(wanted.table)) and table in schema.tables:
                yield wanted, table

    def tokens(self, fold: Fold, edit: Edit) -> bytes | None:
        if fold.schema is not self._matched_for:
            self._matched_for, self._matchers = fold.schema, {}
            for wanted, table in self._tables(fold.schema):
                matcher = _Matcher(wanted, stored_table(table, fold.encoding))
                self._matchers.setdefault(table.name, []).append(matcher)
                self.keys[table.name.lower()] = matcher.table.key
        if edit.tree not in self._matchers and edit.tree not in fold.trees:
            return None
        tokens = array("Q", bytes(TOKEN_BYTES * len(edit.entries)))
        for matcher in self._matchers.get(edit.tree, ()):
            for at in matcher.places(edit.entries):
                row = self._shared(matcher.table.row(edit.entries[at]))
                tokens[at] = len(self._put)
                self._put.append((_id(edit.tree, matcher.table.key, row), row))
        return tokens.tobytes()

    def _shared(self, row: Row) -> Row:
        return {name: self._texts.setdefault(v, v) if isinstance(v, str) else v for name, v in row.items()}

    def point(self, fold: Fold, step: Step) -> None:
        touched: dict[_Id, None] = {}
        for tokens in step.dropped.values():
            for token in filter(None, array("Q", tokens)):
                id, _ = self._put[token]
                self._in_points.pop(id, None)
                touched[id] = None
        for tokens in step.put.values():
            for token in filter(None, array("Q", tokens)):
                id, row = self._put[token]
                self._in_points[id] = row
                touched[id] = None
        if self._follows_backup:
            touched = dict.fromkeys([*self._shown, *self._in_points])
            self._follows_backup = False
        for id in touched:
            self._see(step.time, id, self._in_points.get(id))

    def backup(self, copy: Copy) -> None:
        opened = self._visit.repository.open(copy, self._visit.scratch("state.db"))
        found = {}
        with closing(open_frozen(opened.plain)) as connection:
            connection.set_progress_handler(self._visit.control.stop.is_set, 10_000)
            for wanted, table in self._tables(Schema.read(connection)):
                key = self.keys[table.name.lower()] = key_of(Shape.of(connection, table.name))
                for row in _select(connection, table.name, wanted):
                    found[_id(table.name, key, row)] = self._shared(row)
        for id in self._shown | found:
            self._see(copy.taken_at, id, found.get(id))
        self._follows_backup = True

    def _see(self, at: datetime, id: _Id, row: Row | None) -> None:
        last = self._shown.pop(id, None)
        if row is not None:
            self._shown[id] = row
        if _are_alike(last, row):
            return
        if self._since and at <= self._since:  # only the version that stood then is wanted
            self._standing.pop(id, None)
            if row is not None:
                self._standing[id] = Version(at, *id, row)
        else:
            self._later.append(Version(at, *id, row))

    @property
    def versions(self) -> list[Version]:
        return [*self._standing.values(), *self._later]


def _are_alike(one: Row | None, other: Row | None) -> bool:
    """A column that was added or dropped does not make a version."""
    if one is None or other is None:
        return one is other
    return all(one[name] == other[name] and type(one[name]) is type(other[name]) for name in one.keys() & other.keys())


def _id(table: str, key: list[str], row: Row) -> _Id:
    return table, diff.key_text([row[name] for name in key])


def _conditions(wanted: _Wanted, shape: Shape) -> dict[str, list[Any]]:
    """For each column, the values that the typed text may stand for. Empty if no row can fit."""
    columns = [wanted.column] if wanted.column else key_of(shape)
    parts = [wanted.typed]
    if len(columns) > 1:
        parts = next(csv.reader([wanted.typed.strip().replace("\n", " ")], skipinitialspace=True), [])
    if len(parts) != len(columns) or not set(columns) <= set(shown_columns(shape)):
        return {}
    return {name: _meanings(part) for name, part in zip(columns, parts, strict=True)}


def _meanings(typed: str) -> list[Any]:
    """The first is always text."""
    typed = typed.encode(errors="replace").decode()
    tidy = typed.strip()
    meanings: list[Any] = list(dict.fromkeys([tidy, typed]))
    if len(tidy) > 1 and tidy[0] == tidy[-1] and tidy[0] in "'\"":
        meanings.append(tidy[1:-1])
    if re.fullmatch(r"[-+]?[0-9]{1,19}", tidy) and -(2**63) <= int(tidy) < 2**63:
        meanings.append(int(tidy))
    elif re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", tidy):
        meanings.append(float(tidy))
    with suppress(ValueError):
        meanings.append(bytes.fromhex(re.sub(r"^[xX]'(.*)'$", r"\1", tidy).replace("-", "")))
    return meanings


def _select(connection: Connection, table: str, wanted: _Wanted) -> Iterator[Row]:
    shape = Shape.of(connection, table)
    terms, arguments = [], []
    for name, meanings in _conditions(wanted, shape).items():
        if wanted.is_start:
            terms.append(f"instr({quote(name)}, ?) = 1")
            arguments.append(meanings[0])
            continue
        # Never the application's collation, which we lack.
        collation = "NOCASE" if name in shape.columns and ignores_case(connection, table, name) else "BINARY"
        test = f"{quote(name)} COLLATE {collation} IN ({', '.join('?' * len(meanings))})"
        terms += [test, f"+{test}"]  # the first can use an index, and the second does not take the text 7 for 007
        arguments += meanings * 2
    if terms:
        for row in records(connection, table, f"WHERE {' AND '.join(terms)}", *arguments):
            yield {name: row[name] for name in shown_columns(shape)}


class _Matcher:
    """Finds among a point's entries what `_select` finds in a backup."""

    def __init__(self, wanted: _Wanted, table: StoredTable) -> None:
        self.table = table
        self._is_start = wanted.is_start
        self._conditions = _conditions(wanted, table.shape)
        self._columns = list(self._conditions)
        self._could_fit = self._quick_test()

    def places(self, entries: list[bytes]) -> list[int]:
        return [at for at, entry in enumerate(entries) if self._could_fit(entry) and self._fits(entry)]

    def _quick_test(self) -> Callable[[bytes], bool]:
        """It passes every entry that fits, and needs no decoding."""
        if not self._conditions:
            return lambda entry: False
        for name, meanings in self._conditions.items():
            numbers = [meaning for meaning in meanings if isinstance(meaning, int | float)]
            if name == self.table.shape.rowid:
                rowids = tuple(ROWID.pack(number) for number in numbers if isinstance(number, int))
                return lambda entry: entry.startswith(rowids)
            if not numbers and name not in self.table.caseless and "\ufffd" not in meanings[0]:
                needles = {m.encode(self.table.encoding) if isinstance(m, str) else m for m in meanings}
                return lambda entry: any(needle in entry for needle in needles)
        return lambda entry: True

    def _fits(self, entry: bytes) -> bool:
        values = self.table.values(entry, self._columns)
        return all(self._is_meant(name, held) for name, held in zip(self._columns, values, strict=True))

    def _is_meant(self, name: str, held: Any) -> bool:
        meanings = self._conditions[name]
        if self._is_start:
            return isinstance(held, str) and held.startswith(meanings[0])
        if isinstance(held, str) and name in self.table.caseless:  # as NOCASE, which knows only ASCII
            return held.encode().lower() in [m.encode().lower() for m in meanings if isinstance(m, str)]
        return held in meanings

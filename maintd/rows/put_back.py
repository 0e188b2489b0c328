"""Writing a plan's rows into the live database. Each is read back before it is committed, and replaces no other."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from hashlib import sha256
from typing import Any

from maintd.rows import entries, links
from maintd.rows.own_rules import UnprovedError
from maintd.rows.retention import EditContext
from maintd.rows.triggers import EVENTS, Effects, discounter, guarded
from maintd.rows.wanted import (
    ID,
    KEY,
    ROWID,
    SEEN,
    WANTED,
    Action,
    Change,
    Reason,
    Ref,
    Table,
    Wanted,
    fingerprint,
    identical,
)
from maintd.sqlite import sqltext, standins
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.constraints import compile_without_checks, savepoint
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.pacer import ROW_OVERHEAD_BYTES, STEP_BYTES, TRIGGER_STEP_BYTES
from maintd.sqlite.relations import Reference, Selection
from maintd.sqlite.schema import name_list

_LIVE_STEPS = 20
"""A transaction of this many steps takes about half a second."""
_LIVE_ROWS = 2_000
"""This many take a little longer, however small they are, since each is checked by itself."""
_LIVE_ENTRIES = 50_000
"""Of indexes that must be read through, twice, under the write lock."""
_WORTH_ANOTHER_TRY = (Reason.NOT_UNIQUE, Reason.ORPHANED, Reason.REFERENCED)
_Place = tuple[int | None, int]
"""The parameters of `Table.at`."""


class _RefusedError(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class RowPutBack:
    """The writer must have the file attached, and foreign keys and CHECK constraints off."""

    def __init__(self, live: Connection, context: EditContext, wanted: Wanted) -> None:
        self._context = context
        self._editor = context.editor
        self._wanted = wanted
        self._effects = Effects(context.schema)
        self._entries = {found.shadow: found for found in entries.find(live, context)[0]}
        self._tables = {table.name: Table(live, table.name) for table in context.schema.tables} | wanted.tables
        self._keys = links.between(live, context.schema, self._tables)
        self._keys_of: dict[str, list[Reference]] = defaultdict(list)
        for key in self._keys:
            self._keys_of[key.child].append(key)
        self._kept = {name: self._effects.kept_columns(self._tables[name]) for name in self._guarded(wanted)}
        self._add_only = [
            index
            for index in context.indexes
            if "docsize" in index.parts and all(sqltext.trigger_event(t.sql) != "DELETE" for t in index.triggers)
        ]
        self._returning = {change.table for change in wanted.changes if change.action is Action.ADD}
        self._counting: dict[tuple[str, Any], float] = {}
        """The rows that we have put back and in which triggers keep a count, each with when it was last seen."""
        self._last_states: dict[tuple[str, Any], int | None] = {}
        """And the last state that has each."""
        self._discounted: range | None = None
        """The states of the row that is being taken out of those counts."""
        self.recounted: set[str] = set()
        """Those of `counting_rows` that no longer count the rows which stayed away."""
        self._counted_before: Mapping[str, float] = context.record.counting_rows
        self._change: Change | None = None
        self._own_key: Any = None
        self._own_write_is_next = False
        self._missing: set[Ref] = set()
        self._highest_rowids: dict[str, int] = {}
        self._moved: dict[Ref, int] = {}
        """The rows that got a new rowid."""
        self.done: list[Change] = []

    def _guarded(self, wanted: Wanted) -> set[str]:
        kinds = {(change.table, EVENTS[change.action]) for change in wanted.changes}
        tables = {table for table, _ in kinds}.union(table for _, table in wanted.left_out)
        kinds |= {(table, "DELETE") for table in tables if self._effects.discounts(table)}
        written = {name for table, event in kinds for name in self._effects.of(table, event).events}
        return written.intersection(self._tables)

    def obstacle(self, live: Connection, change: Change) -> str | None:
        """What stands against this kind of change to this table. Only compiles."""
        witnessed = self._wanted.witnessed(change)
        for name in (change.table, *dict(change.entries)):
            found = self._entries.get(name)
            if type(found) is entries.Entries:
                return "maintd lacks their module"
            if isinstance(found, entries.Texts) and found.index.option("compress"):
                return f"only the application can uncompress the text of {found.name}"
            if isinstance(found, entries.Postings) and found.obstacle and found.name not in witnessed:
                return found.obstacle
            if change.action is Action.ADD and name not in witnessed:
                with Catching(Fault.UNSUPPORTED, Fault.STATEMENT) as lacking:
                    compile_without_checks(
                        live, f"INSERT INTO main.{quote(found.name if found else name)} DEFAULT VALUES"
                    )
                if cause := lacking or self._effects.lacking(name):
                    return f"they need what only the application has ({cause})"
        return None

    def too_large_to_add_live(self) -> bool:
        fed = {trigger.table.lower() for index in self._context.indexes for trigger in index.triggers}
        if any(rules.entries_read > _LIVE_ENTRIES for rules in set(self._wanted.rules.values())):
            return True
        for group in (group for group in self._wanted.groups if len(group) > 1):
            step_bytes = TRIGGER_STEP_BYTES if any(change.table.lower() in fed for change in group) else STEP_BYTES
            if len(group) > _LIVE_ROWS or sum(map(self._size_bytes, group)) > _LIVE_STEPS * step_bytes:
                return True
        return False

    def _size_bytes(self, change: Change) -> int:
        table = self._tables[change.table]
        sizes = ", ".join(f"octet_length({quote(name)})" for name in table.columns)
        (row,) = rows(self._wanted.connection, f"SELECT {sizes} FROM {table.in_file} WHERE {ID} = ?", change.id)
        return ROW_OVERHEAD_BYTES + sum(filter(None, row))

    def counting_rows(self) -> dict[str, float]:
        """The returning rows whose counts include other rows, by a digest that holds no text.

        A later run that brings more of those other rows must not count them a second time.
        """
        found = {}
        kept = {name: self._effects.kept_columns(self._tables[name]) for name in self._returning}
        for change in self._wanted.changes:
            if change.action is Action.ADD and kept[change.table]:
                counts = fingerprint(map(quote, kept[change.table]))
                query = f"SELECT {KEY}, {counts} FROM {self._tables[change.table].in_file} WHERE {ID} = ?"
                found[_digest(change.table, *rows(self._wanted.connection, query, change.id)[0])] = change.seen_s
        return found

    def guarding(self, writer: Connection) -> AbstractContextManager[None]:
        # Else SQLite would refuse even to name an index whose collation it lacks.
        if self._wanted.rules or any(change.spares_indexes for change in self._wanted.changes):
            standins.lend_collations(writer)
        return guarded(writer, [self._tables[name] for name in self._kept], self._may_write, self._effects)

    def _may_write(self, table: str, event: str, key: Any, counts: str | None) -> bool:
        if self._discounted is not None:
            if is_due := event == "UPDATE" and self._last_states.get((table, key), -1) in self._discounted:
                self.recounted.add(_digest(table, key, counts))
            return is_due
        change = self._change
        if change is None:
            return True
        if self._own_write_is_next and (table, event) == (change.table, EVENTS[change.action]):
            self._own_write_is_next = False
            return True
        if event == "UPDATE" and (table, key) == (change.table, self._own_key):
            return False
        if event == "UPDATE" and change.action is Action.ADD:
            seen_s = self._counting.get((table, key), self._counted_before.get(_digest(table, key, counts)))
            if seen_s is not None and seen_s <= change.seen_s:
                return False
        return self._effects.allows(change.action, change.table, table, event, self._returning)

    def steps(self, writer: Connection) -> Iterator[int]:
        """Yields how many rows each step has settled. One row may free a unique value for another, or be its parent."""
        waiting, before = self._wanted.groups, None
        reasons: dict[Ref, str] = {}
        while waiting and len(waiting) != before:
            before, again = len(waiting), []
            for group in waiting:
                reason = self._attempt(writer, group)
                for change in group:
                    reasons.pop(change.ref, None)
                    self._missing.discard(change.ref)
                    if reason:
                        reasons[change.ref] = reason
                        self._missing.add(change.ref)
                if reason in _WORTH_ANOTHER_TRY:
                    again.append(group)
                yield 0 if reason else len(group)
            waiting = again
        for ref, reason in reasons.items():
            self._wanted.leave_out(ref, reason)
        for (_, name), ids in self._wanted.left_out.items() if self._last_states else ():
            yield from self._discount(writer, self._tables[name], ids)

    def _discount(self, writer: Connection, table: Table, ids: list[int]) -> Iterator[int]:
        """A row has come back with the count that it had, and that includes these, which stay away."""
        if not self._effects.discounts(table.name):
            return
        statement = discounter(writer, table, self._effects)
        for id in ids:
            if states := self._wanted.deleted.get((table.name, id)):
                self._discounted = states
                with Catching(Fault.CONSTRAINT, Fault.UNSUPPORTED, Fault.STATEMENT):
                    writer.execute(statement, (id,))
                self._discounted = None
                yield 0

    def _attempt(self, writer: Connection, group: list[Change]) -> str | None:
        reason: str | None = Reason.REFUSED
        with savepoint(writer) as attempt:
            with Catching(Fault.CONSTRAINT, Fault.UNSUPPORTED, Fault.STATEMENT) as failure:
                reason = self._write_by_own_rules(writer, group)
            if failure.error and not writer.in_transaction:  # a trigger has rolled back the whole slice
                raise failure.error
            if "UNIQUE constraint" in str(failure):
                reason = Reason.NOT_UNIQUE
            elif failure.fault in (Fault.UNSUPPORTED, Fault.STATEMENT):
                reason = f"they need what only the application has ({failure})"
            attempt.stands = reason is None
        self._change = None
        if attempt.stands:
            self.done += group
        return reason

    def _write_by_own_rules(self, writer: Connection, group: list[Change]) -> str | None:
        """While they are in force, the table's key names their stand-ins for its collations."""
        found = {self._wanted.rules[change.ref] for change in group if change.ref in self._wanted.rules}
        usual = {rules.table: self._tables[rules.table] for rules in found}
        try:
            with ExitStack() as stack:
                stack.callback(self._tables.update, usual)
                for rules in found:
                    stack.enter_context(rules.in_force(writer))
                    self._tables[rules.table] = Table(writer, rules.table)
                if reason := self._write(writer, group):
                    raise _RefusedError(reason)
        except _RefusedError as refusal:
            return refusal.reason
        except UnprovedError as error:
            return str(error)
        return None

    def _write(self, writer: Connection, group: list[Change]) -> Reason | None:
        inside = {change.ref for change in group}
        if any(parent in self._missing and parent not in inside for change in group for parent in change.parents):
            return Reason.ORPHANED
        writes = {Action.ADD: self._add, Action.EDIT: self._edit, Action.REMOVE: self._remove}
        places = [writes[change.action](writer, change) for change in group]
        for change, place in zip(group, places, strict=True):
            if change.action is Action.REMOVE:
                if self._is_pointed_to(writer, change.table, change.id):
                    return Reason.REFERENCED
            elif self._dangles(writer, change, place):
                return Reason.ORPHANED
        return None

    def place(self, live: Connection, name: str, id: int) -> _Place | None:
        """Where the database has a row with this one's key."""
        table = self._tables[name]
        source = table.rows_in("main")
        both = f"{WANTED}.{table.in_file} AS old CROSS JOIN {source} AS new ON {table.twin(source)}"
        found = rows(live, f"SELECT new.{ROWID} FROM {both} WHERE old.{ID} = ?", id)
        return (found[0][0], id) if found else None

    def is_there(self, live: Connection, change: Change) -> bool:
        """Whether a row that was added or edited is there, and one that was removed is not."""
        table = self._tables[change.table]
        if change.ref in self._wanted.rules:  # we cannot look it up, and have read its indexes through
            return True
        if change.ref in self._moved:
            source = self._selection(table).source("main")
            return bool(value(live, f"SELECT 1 FROM {source}", self._moved[change.ref], change.id))
        return bool(self.place(live, change.table, change.expected or change.id)) != (change.action is Action.REMOVE)

    def _matches(self, live: Connection, table: Table, place: _Place, id: int, names: list[str]) -> bool:
        written = identical([name for name in names if name not in table.computed], "chosen", "old")
        computed = [
            f"(old.{quote(n)} IS NULL OR {identical([n], 'chosen', 'old')})" for n in table.computed if n in names
        ]
        both = f"{WANTED}.{table.in_file} AS old CROSS JOIN main.{quote(table.name)} AS chosen"
        tests = " AND ".join([f"old.{ID} = ?3", table.at("chosen"), f"({written}) IS TRUE", *computed])
        return bool(value(live, f"SELECT 1 FROM {both} WHERE {tests}", *place, id))

    def _begin(self, writer: Connection, change: Change, rowid: int | None) -> None:
        """Tell the guards which write is ours."""
        table = self._tables[change.table]
        self._change, self._own_write_is_next = change, True
        if rules := self._wanted.rules.get(change.ref):
            rules.row = change.id
        if change.table in self._kept:
            query = f"SELECT {table.key('old', '?2')} FROM {WANTED}.{table.in_file} AS old WHERE {ID} = ?1"
            self._own_key = value(writer, query, change.id, rowid)

    def _add(self, writer: Connection, change: Change) -> _Place:
        table, virtual = self._tables[change.table], self._entries.get(change.table)
        names = virtual.checked(table) if virtual else table.columns
        taken = self.place(writer, change.table, change.id)
        if taken and self._matches(writer, table, taken, change.id, names):
            return taken
        if taken and table.shape.primary_key:
            raise _RefusedError(Reason.REUSED)
        place = self._rowid_for(writer, table, change), change.id
        self._begin(writer, change, place[0])
        if virtual:
            virtual.add(writer, self._editor, self._wanted, change, place[0] or 0)
        else:
            self._insert(writer, table, place)
        if not self._matches(writer, table, place, change.id, names):
            raise _RefusedError(Reason.REFUSED)
        if self._kept.get(change.table):
            self._counting[change.table, self._own_key] = change.seen_s
            seen = f"SELECT {SEEN} FROM {WANTED}.{table.in_file} WHERE {ID} = ?"
            self._last_states[change.table, self._own_key] = value(writer, seen, change.id)
        for index, id, texts in self._wanted.texts.get(change.ref, ()):
            entries.feed(writer, self._editor, index, id, texts)
        for shadow, id in change.entries:
            self._add(writer, Change(Action.ADD, shadow, id))
        return place

    def _rowid_for(self, writer: Connection, table: Table, change: Change) -> int | None:
        """Its own, unless that is no part of its key and another row has it by now."""
        own: int | None = value(writer, f"SELECT {ROWID} FROM {WANTED}.{table.in_file} WHERE {ID} = ?", change.id)
        live = f"FROM main.{quote(table.name)} AS chosen"
        if not table.shape.hidden_rowid:
            return own
        if own is not None and not value(writer, f"SELECT 1 {live} WHERE {table.rowid('chosen')} = ?", own):
            return own
        if change.entries:  # they name it by its rowid
            raise _RefusedError(Reason.REUSED)
        if table.name not in self._highest_rowids:  # those of the rows that are still to come stay free
            self._highest_rowids[table.name] = value(writer, f"SELECT max({ROWID}) FROM {WANTED}.{table.in_file}") or 0
        highest: int = value(writer, f"SELECT max({table.rowid('chosen')}) {live}") or 0
        self._moved[change.ref] = max(highest, self._highest_rowids[table.name]) + 1
        return self._moved[change.ref]

    def _insert(self, writer: Connection, table: Table, place: _Place) -> None:
        """DO NOTHING overrules a table's own ON CONFLICT REPLACE, and leaves its triggers' clauses as they are."""
        for index in self._add_only:
            is_fed = any(trigger.table.lower() == table.name.lower() for trigger in index.insert_triggers)
            if is_fed and value(writer, f"SELECT 1 FROM main.{index.shadow('docsize')} WHERE rowid = ?", place[0]):
                raise _RefusedError(Reason.UNINDEXED)  # it would be in the index twice
        values = [*["?1"] * table.shape.hidden_rowid, *map(quote, table.shape.columns)]
        source = f"SELECT {', '.join(values)} FROM {WANTED}.{table.in_file} WHERE {ID} = ?2"
        insert = f"INSERT INTO main.{quote(table.name)} ({name_list(table.shape.everything)}) {source}"
        if not self._editor.insert(writer, table.name, f"{insert} ON CONFLICT DO NOTHING", *place):
            raise _RefusedError(Reason.NOT_UNIQUE)

    def _edit(self, writer: Connection, change: Change) -> _Place:
        table, names = self._tables[change.table], list(change.columns)
        place = self.place(writer, change.table, change.expected)
        if place and self._matches(writer, table, place, change.id, names):
            return place
        if not (place and self._matches(writer, table, place, change.expected, names)):
            raise _RefusedError(Reason.EDITED_AGAIN)
        if self._is_pointed_to(writer, change.table, change.expected, names):
            raise _RefusedError(Reason.REFERENCED)
        place = place[0], change.id
        self._begin(writer, change, place[0])
        if isinstance(virtual := self._entries.get(change.table), entries.Texts):
            virtual.edit(writer, self._editor, self._wanted, change, place[0] or 0)
        else:
            self._update(writer, table, names, place)
        if not self._matches(writer, table, place, change.id, names):
            raise _RefusedError(Reason.REFUSED)
        return place

    def _update(self, writer: Connection, table: Table, names: list[str], place: _Place) -> None:
        """An index that the application feeds has the row's present text or, if it missed the edit, the old."""
        fed = []
        for found in self._entries.values():
            if isinstance(found, entries.Postings) and table.name in found.tables and found.reads(names):
                if found.obstacle:
                    raise _RefusedError(Reason.UNINDEXED)
                id_sql = entries.id_of(found.index, table, "chosen", table.rowid("chosen"))
                id = value(writer, f"SELECT {id_sql} FROM {self._selection(table).source('main')}", *place)
                if found.has(writer, id):
                    fed.append((found, id))
                    if found.is_level(writer, id):
                        found.remove(writer, self._editor, id)
        changes = f"({name_list(names)}) = (SELECT {name_list(names)} FROM {WANTED}.{table.in_file} WHERE {ID} = ?2)"
        definition = self._context.schema.get(table.name)
        verb = "UPDATE OR ABORT" if definition and sqltext.mentions(definition.sql, "REPLACE") else "UPDATE"
        if not self._editor.update(writer, self._selection(table), changes, *place, verb=verb):
            raise _RefusedError(Reason.REFUSED)
        for found, id in fed:
            if not found.has(writer, id):
                self._editor.index(writer, found.index, [id])
            elif not found.is_level(writer, id):
                raise _RefusedError(Reason.UNINDEXED)

    def _remove(self, writer: Connection, change: Change) -> _Place:
        table, virtual = self._tables[change.table], self._entries.get(change.table)
        place = self.place(writer, change.table, change.id)
        if place is None:
            return None, change.id
        names = virtual.checked(table) if virtual else table.columns
        kept = self._kept.get(table.name, {})
        if not self._matches(writer, table, place, change.id, [name for name in names if name not in kept]):
            raise _RefusedError(Reason.EDITED_AGAIN)
        for shadow, id in change.entries:
            self._remove(writer, Change(Action.REMOVE, shadow, id))
        self._begin(writer, change, place[0])
        if virtual:
            virtual.remove(writer, self._editor, place[0] or 0)
        else:
            self._editor.delete(writer, self._selection(table), *place)
        if self.place(writer, change.table, change.id):
            raise _RefusedError(Reason.REFUSED)
        return place

    @staticmethod
    def _selection(table: Table) -> Selection:
        return Selection(table.name, table.shape, table.at("chosen"))

    def _dangles(self, writer: Connection, change: Change, place: _Place) -> bool:
        for key in self._keys_of[change.table]:
            if (
                change.writes(key.child_columns)
                and key.on_delete != links.IMPLIED
                and key.parent not in change.never_had
            ):
                filled = " AND ".join(f"chosen.{quote(name)} NOT NULL" for name in key.child_columns)
                parent = (
                    f"SELECT 1 FROM main.{quote(key.parent)} AS parent WHERE {links.joined(key, 'parent', '+chosen')}"
                )
                source = self._selection(self._tables[change.table]).source("main")
                if value(writer, f"SELECT 1 FROM {source} AND {filled} AND NOT EXISTS ({parent})", *place):
                    return True
        return False

    def _is_pointed_to(self, writer: Connection, name: str, id: int, columns: list[str] | None = None) -> bool:
        """Whether a live row points to this one of the file, by any key or by one with these columns."""
        for key in self._keys:
            if key.parent == name and (columns is None or not set(columns).isdisjoint(key.parent_columns)):
                both = f"{WANTED}.{self._tables[name].in_file} AS parent CROSS JOIN main.{quote(key.child)} AS child"
                if value(
                    writer,
                    f"SELECT 1 FROM {both} WHERE {ID} = ? AND {links.joined(key, 'parent', 'child')} LIMIT 1",
                    id,
                ):
                    return True
        return False


def _digest(table: str, key: Any, counts: str | None) -> str:
    return sha256(repr((table, key, counts)).encode()).hexdigest()[:24]

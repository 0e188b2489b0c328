"""Asking a whole copy what only the application could work out for the rows that are to go back."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from maintd.past.scope import Scope
from maintd.rows import entries, own_rules
from maintd.rows.own_rules import OwnRules, UnprovedError
from maintd.rows.wanted import ID, ROWID, SEEN, Action, Change, Ref, Table
from maintd.sqlite import fts, integrity, orderings, raw, sqltext
from maintd.sqlite.connection import Connection, among, column, listed, open_frozen, quote, rows, value
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema, name_list

_COPIES_OPENED = 6
"""Each costs as much as a restore. Running the command again goes on with the next ones."""
_NOT_NULL = 3
"""In a row of `table_xinfo`."""
_OLDER_DIGITS = "%!.15g"
"""How SQLite wrote a real number as text before 3.52."""


class Witnesses:
    def __init__(self, scope: Scope, changes: dict[Ref, Change]) -> None:
        self._scope = scope
        self._wanted = scope.wanted
        self._work = scope.wanted.connection
        self._changes = changes
        self._unreproducible = scope.context.record.unreproducible
        self._is_stock = scope.sessions is not None
        self.unproved: dict[Ref, str] = {}
        """The rows that must stay out, each with the reason."""
        self.rings: list[list[Change]] = []
        """Rows that must return in one transaction."""

    def ask(self) -> None:
        by_table = defaultdict(list)
        for change in self._changes.values():
            if change.action is Action.ADD and change.table not in self._scope.entries:
                by_table[change.table].append(change)
        by_state: dict[int, dict[str, list[Change]]] = defaultdict(lambda: defaultdict(list))
        for name, changes in by_table.items():
            table = self._wanted.tables[name]
            is_special = self._may_have_own_rules(table, changes) or any(self._indexes_of(table))
            for change in changes if is_special else self._with_nulls(table, changes):
                by_state[self._of(change, SEEN)[0]][name].append(change)
        plain = self._scope.visit.scratch("witness.db")
        for number, state in enumerate(sorted(by_state, reverse=True)):
            path = self._scope.states.open(state, plain) if number < _COPIES_OPENED else None
            if path is None:
                reason = "they need answers from more copies than one run opens, or from a damaged one"
                self.unproved |= {change.ref: reason for changes in by_state[state].values() for change in changes}
                continue
            with closing(open_frozen(path)) as copy:
                differing = integrity.examine(copy, stock=self._is_stock).unreproducible
            with closing(open_frozen(path)) as copy:
                for name, changes in by_state[state].items():
                    self._learn(copy, self._wanted.tables[name], changes, name in differing)
        raw.remove(plain)

    def _of(self, change: Change, columns: str) -> tuple[Any, ...]:
        file = f"main.{self._wanted.tables[change.table].in_file}"
        return rows(self._work, f"SELECT {columns} FROM {file} AS old WHERE {ID} = ?", change.id)[0]

    def _may_have_own_rules(self, table: Table, changes: list[Change]) -> bool:
        """The live rows may not show it: a redefined NOCASE differs from ours only beyond ASCII."""
        if table.name in self._unreproducible or self._computes_otherwise(table, changes):
            return True
        if self._is_stock:
            return False
        with self._scope.visit.db.read() as reader:
            found = [one for one in orderings.find(reader).values() if one.table == table.name]
        tests = [test for one in found for test in one.differences()]
        return bool(tests and self._any(table, changes, " OR ".join(tests)))

    def _with_nulls(self, table: Table, changes: list[Change]) -> list[Change]:
        """Those that have a NULL where the table allows none."""
        tests = [f"{quote(name)} IS NULL" for name in table.shape.columns if table.info[name][_NOT_NULL]]
        query = f"SELECT {ID} FROM main.{table.in_file} WHERE {ID} {among()} AND ({' OR '.join(tests) or 0})"
        ids = set(column(self._work, query, listed(change.id for change in changes)))
        return [change for change in changes if change.id in ids]

    def _any(self, table: Table, changes: list[Change], test: str) -> bool:
        query = f"SELECT 1 FROM main.{table.in_file} WHERE {ID} {among()} AND ({test}) LIMIT 1"
        return bool(value(self._work, query, listed(change.id for change in changes)))

    def _computes_otherwise(self, table: Table, changes: list[Change]) -> bool:
        """Whether we lack a function of a generated column, or get other values than those that were stored."""
        if len(table.info) == len(table.shape.columns):
            return False
        with self._scope.visit.db.read() as reader:
            sql = own_rules.definitions(reader, table.name)[table.name]
            spans = own_rules.generating(reader, table.name)
        for name, (start, end) in spans.items():
            expression = f"({sql[start:end]}\n)"
            test = f"{quote(name)} != {expression} COLLATE BINARY" if name in table.computed else f"0 * {expression}"
            with Catching(Fault.UNSUPPORTED, Fault.STATEMENT) as lacking:
                if self._any(table, changes, test):
                    return True
            if lacking.fault is Fault.UNSUPPORTED:
                return True
        return False

    def _indexes_of(self, table: Table) -> Iterator[SearchIndex]:
        """Those for which the table does not show what the application fed them."""
        for index in self._scope.context.indexes:
            found = self._scope.entries.get(f"{index.name}_docsize")
            if index.module != "fts5" or not index.can_tokenize or "docsize" not in index.parts:
                continue
            is_guessed = isinstance(found, entries.Postings) and found.is_contentless and table.name in found.tables
            is_mirror = (index.option("content") or "").lower() == table.name.lower() and fts.mirrors(index)
            if is_guessed or (is_mirror and index.name in self._unreproducible):
                yield index

    def _learn(self, copy: Connection, table: Table, changes: list[Change], differs: bool) -> None:
        try:
            with Catching(Fault.UNSUPPORTED, Fault.STATEMENT) as failure:
                for index in self._indexes_of(table):
                    self._learn_texts(copy, table, index, changes)
                if differs or table.name in self._unreproducible or self._computes_otherwise(table, changes):
                    self._learn_rules(copy, table, changes)
                elif with_nulls := self._with_nulls(table, changes):
                    self._learn_rules(copy, table, with_nulls)
            if failure:
                raise UnprovedError(f"{table.name} needs what only the application has ({failure})")
        except UnprovedError as error:
            self.unproved |= dict.fromkeys((change.ref for change in changes), str(error))

    def _learn_rules(self, copy: Connection, table: Table, changes: list[Change]) -> None:
        schema = self._scope.context.schema
        triggers = [t for t in schema.of_type("trigger") if t.table.lower() == table.name.lower()]
        virtual = table.info.keys() - set(table.columns)
        reads_virtual = any(sqltext.mentions(trigger.sql, name) for trigger in triggers for name in virtual)
        if (
            reads_virtual
            or table.name in self._scope.effects.of(table.name, "INSERT").events
            or table.name not in Schema.read(copy)
        ):
            raise UnprovedError(f"{table.name} and its triggers need what only the application has")
        key = ROWID if table.shape.rowid else name_list(table.shape.primary_key)
        keys = {change.id: self._of(change, key) for change in changes}
        computed = name_list(table.computed) or "NULL"
        stored = {c.id: dict(zip(table.computed, self._of(c, computed), strict=False)) for c in changes}
        rules = OwnRules(copy, table.name, keys, stored, has_nulls=bool(self._with_nulls(table, changes)))
        self._wanted.rules |= dict.fromkeys((change.ref for change in changes), rules)
        self.rings.append(changes)

    def _learn_texts(self, copy: Connection, table: Table, index: SearchIndex, changes: list[Change]) -> None:
        """The copy's index must have exactly the words that we are going to feed the live one."""
        key = entries.id_of(index, table, "old", ROWID)
        names = [quote(name) for name in index.columns]
        as_ours = ", ".join(f"CAST({name} AS TEXT)" for name in names)
        as_older = ", ".join(
            f"iif(typeof({n}) = 'real', format('{_OLDER_DIGITS}', {n}), CAST({n} AS TEXT))" for n in names
        )
        for change in changes:
            if not index.triggers and f"{index.name}_docsize" not in dict(change.entries):
                continue
            (id,) = self._of(change, key)
            candidates = (self._of(change, texts) for texts in (as_ours, as_older))
            if proved := next((texts for texts in candidates if entries.holds(copy, index, id, texts)), None):
                self._wanted.texts.setdefault(change.ref, []).append((index, id, proved))
            else:
                self.unproved[change.ref] = f"nothing shows with what words the application fed {index.name}"

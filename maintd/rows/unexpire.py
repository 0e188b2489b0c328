"""Putting expired rows back, live. What belongs together returns in one transaction, and no other row is replaced."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from maintd.rows.closure import EVERY_ROW, Row, post_order
from maintd.rows.expire_keys import clearable
from maintd.rows.expire_safety import out_of_step
from maintd.rows.expired import Expired
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.constraints import all_or_nothing, without_checks
from maintd.sqlite.pacer import STEP_BYTES, TRIGGER_STEP_BYTES
from maintd.sqlite.relations import Reference, Selection, references
from maintd.sqlite.schema import Shape, name_list

ARCHIVE = "archive"
"""The name under which the archive is attached to the writer."""
_LIVE_STEPS = 20
"""A transaction of this many steps takes about half a second."""
_LIVE_ROWS = 2_000
"""This many take a little longer, however small they are, since each is checked by itself."""
_Key = tuple[Any, ...]


class RowPutBack:
    """One archive's rows on their way back."""

    def __init__(self, live: Connection, context: EditContext, expired: Expired) -> None:
        self._context = context
        self._expired = expired
        tables = [table for table in expired.tables.shapes if table in context.schema]
        self._shapes = {table: Shape.of(live, table) for table in tables}
        self._columns = {
            table: [name for name in expired.tables.shapes[table].columns if name in shape.columns]
            for table, shape in self._shapes.items()
        }
        self._keys = references(live, context.schema)
        self._refusals = {table: self._refusal(table) for table in expired.tables.shapes}
        self._settled: set[Row] = set()
        self._restored = set(context.record.restored_sessions)
        self.groups: list[list[Row]] = []
        """What is missing, parents first."""
        self.added: Counter[str] = Counter()
        self.problems: list[str] = []

    def _refusal(self, table: str) -> str | None:
        if table not in self._shapes or not set(self._shapes[table].primary_key) <= set(self._columns[table]):
            return f"the table {table} is gone, or has another key now"
        if index := next(out_of_step(self._context, table, "INSERT"), None):
            return f"no trigger would put rows of {table} back into {index}"
        return self._context.refusal(table)

    def plan(self, live: Connection, root: Row) -> None:
        """Add the row to `groups`, with all that went with it and all that those point to. Only reads."""
        missing, seen, pending = [], {root}, [(root, False)]
        for row, only_needed in pending:  # grows as it goes
            if row in self._settled:
                continue
            if reason := self._refusals[row[0]]:
                return self._give_up(root, reason)
            place = self._place(live, row)
            if place is None:
                missing.append(row)
            elif self._differing(live, row, place):
                # Its dependants must not be hung on a stranger that has taken its key.
                if not (self._came_back(row) or (root not in missing and self._came_back(root))):
                    return self._give_up(root, f"the database has a row {self._expired.name(row)} with other values")
                continue
            elif only_needed:
                continue
            for others, needed in ((self._expired.dependants(row), False), (self._expired.needed(row), True)):
                pending += [(other, needed) for other in others if other not in seen]
                seen.update(others)
        inside = set(missing)
        self._settled |= inside
        if missing:
            self.groups.append(post_order(missing, lambda r: inside.intersection(self._expired.parents(r)), set()))
        return None

    def _came_back(self, row: Row) -> bool:
        return not self._restored.isdisjoint((self._expired.name(row), f"{row[0]}:{EVERY_ROW}"))

    def _give_up(self, root: Row, reason: str) -> None:
        self.problems.append(f"{self._expired.name(root)} stays in the archive: {reason}.")

    def too_large_to_add_live(self) -> bool:
        fed = {trigger.table.lower() for index in self._context.indexes for trigger in index.triggers}
        return any(
            len(group) > _LIVE_ROWS
            or self._expired.size_bytes(group)
            > _LIVE_STEPS * (TRIGGER_STEP_BYTES if any(table.lower() in fed for table, _ in group) else STEP_BYTES)
            for group in self.groups
        )

    def steps(self, writer: Connection) -> Iterator[None]:
        for group in self.groups:
            reason: str | None = "a constraint or a trigger refuses it"
            with without_checks(writer), all_or_nothing(writer) as attempt:
                reason = self._add(writer, group)
                attempt.stands = reason is None
            if attempt.stands:
                self.added.update(table for table, _ in group)
            else:
                self._give_up(group[0], reason or "a row that it points to is gone")
            yield

    def _add(self, writer: Connection, group: list[Row]) -> str | None:
        """Returns what stands in the way, if anything does."""
        if taken := next((row for row in group if self._place(writer, row) is not None), None):
            return f"the database has a row {self._expired.name(taken)} by now"
        places = {}
        for row in group:
            # A trigger may have made it, with its parent.
            made = self._place(writer, row) if self._shapes[row[0]].primary_key else None
            if (place := made or self._insert(writer, row)) is None:
                return f"another row has a value of {self._expired.name(row)} that must be unique"
            places[row] = place
        for row, place in reversed(places.items()):
            # A trigger that counts messages has counted them a second time.
            if changed := self._differing(writer, row, place):
                selection, args = next(self._expired.tables.select([row]))
                changes = f"({name_list(changed)}) = (SELECT {name_list(changed)} FROM {selection.source(ARCHIVE)})"
                if not self._context.editor.update(writer, self._at(row[0]), changes, *args, *place):
                    return f"a trigger changes {self._expired.name(row)}"
            for key in self._dangling(writer, row[0], place):
                cleared = ", ".join(f"{quote(name)} = NULL" for name in clearable(writer, key))
                if not (cleared and self._lets_go(key)):
                    return f"it points to a row of {key.parent} that is gone. Bring that back first"
                if not self._context.editor.update(writer, self._at(row[0]), cleared, *place):
                    return f"its link to {key.parent} cannot be cleared"
        return None

    def _lets_go(self, key: Reference) -> bool:
        """Whether the row would have lost this link, had it stayed while its parent expired."""
        return any(
            (then.child, then.child_columns) == (key.child, key.child_columns) and then.on_delete.startswith("SET")
            for then in self._expired.tables.referring.get(key.parent, ())
        )

    def _dangling(self, writer: Connection, table: str, place: _Key) -> Iterator[Reference]:
        for key in self._keys:
            if key.child == table:
                pairs = list(zip(map(quote, key.parent_columns), map(quote, key.child_columns), strict=True))
                filled = " AND ".join(f"chosen.{child} NOT NULL" for _, child in pairs)
                same = " AND ".join(f"parent.{parent} = chosen.{child}" for parent, child in pairs)
                lacking = f"NOT EXISTS (SELECT 1 FROM main.{quote(key.parent)} AS parent WHERE {same})"
                if value(writer, f"SELECT 1 FROM {self._at(table).source('main')} AND {filled} AND {lacking}", *place):
                    yield key

    def _insert(self, writer: Connection, row: Row) -> _Key | None:
        """Under its own rowid, unless that is no part of its key and another row has it by now."""
        table, shape = row[0], self._shapes[row[0]]
        selection, args = next(self._expired.tables.select([row]))
        names = self._columns[table]
        own_rowid = self._same_rowid(table) and not self._values(writer, self._at(table), shape.key, row[1])
        if own_rowid:
            names = [*shape.key, *names]
        if not self._context.editor.insert(writer, table, selection.copy(ARCHIVE, names), *args):
            return None
        if shape.primary_key:
            return self._place(writer, row)
        return row[1] if own_rowid else (value(writer, f"SELECT max({name_list(shape.key)}) FROM main.{quote(table)}"),)

    def _same_rowid(self, table: str) -> bool:
        shape = self._shapes[table]
        return shape.hidden_rowid and shape.rowid == self._expired.tables.shapes[table].rowid

    def _place(self, live: Connection, row: Row) -> _Key | None:
        """Where the database has this row: by its primary key or, if it has none, by its values."""
        table, shape = row[0], self._shapes[row[0]]
        selection, args = next(self._expired.tables.select([row]))

        def find(names: list[str]) -> _Key | None:
            stored = rows(self._expired.archive, f"SELECT {name_list(names)} FROM {selection.source('main')}", *args)[0]
            same = " AND ".join(f"{quote(name)} IS ?" for name in names)
            query = f"SELECT {name_list(shape.key)} FROM main.{quote(table)} WHERE {same} LIMIT 1"
            return next(iter(rows(live, query, *stored)), None)

        if shape.primary_key:
            return find(shape.primary_key)
        if self._same_rowid(table):
            if not self._values(live, self._at(table), shape.key, row[1]):
                return None
            if not self._differing(live, row, row[1]):
                return row[1]
        return find(self._columns[table])

    def _differing(self, live: Connection, row: Row, place: _Key) -> list[str]:
        names = self._columns[row[0]]
        selection, args = next(self._expired.tables.select([row]))
        then = self._values(self._expired.archive, selection, names, args)
        now = self._values(live, self._at(row[0]), names, place)
        return [name for name in names if then[name] != now.get(name)]

    def _at(self, table: str) -> Selection:
        shape = self._shapes[table]
        return Selection(table, shape, " AND ".join(f"{quote(name)} = ?" for name in shape.key))

    @staticmethod
    def _values(
        connection: Connection, selection: Selection, names: list[str], args: Collection[Any]
    ) -> dict[str, tuple[str, Any]]:
        """Text is read as bytes, because an application can store some that is not valid."""
        pairs = ", ".join(f"typeof({n}), iif(typeof({n}) = 'text', CAST({n} AS BLOB), {n})" for n in map(quote, names))
        found = rows(connection, f"SELECT {pairs} FROM {selection.source('main')}", *args)
        return {name: (row[2 * at], row[2 * at + 1]) for row in found for at, name in enumerate(names)}

"""Choosing from an archive an expired row and all that belongs with it. It only reads the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maintd.past.changed import LIVE, Changed
from maintd.past.migrations import Comparison, Mapping
from maintd.past.scope import new_file
from maintd.rows import links
from maintd.rows.closure import EVERY_ROW, Row, post_order
from maintd.rows.expire_safety import out_of_step
from maintd.rows.expired import Expired
from maintd.rows.retention import EditContext
from maintd.rows.wanted import ID, Action, Change, Table, identical
from maintd.sqlite.connection import attached, quote, value
from maintd.sqlite.relations import Reference
from maintd.visit import Visit

_ARCHIVE = "archive"
_NO_PARENT = "(0, -1, '')"
"""What applications that leave foreign keys off write for "none"."""


class Families:
    """Each goes back in one transaction, or stays in the archive."""

    def __init__(self, visit: Visit, context: EditContext, expired: Expired) -> None:
        self._visit = visit
        self._context = context
        self._expired = expired
        with visit.db.read() as reader:
            self._tables = {table.name: Table(reader, table.name) for table in context.schema.tables}
            self._keys = links.between(reader, context.schema, self._tables)
            self.wanted = new_file(visit, reader)
        self._work = self.wanted.connection
        self._changed = Changed(visit.db, context.schema, self.wanted, [])
        self._mappings: dict[str, Mapping | None] = {}
        self._ids: dict[Row, int] = {}
        self._restored = set(context.record.restored_sessions)
        self.missing: set[Row] = set()
        self.refused: list[tuple[Row, str, Row]] = []
        """Each root that stays, with the reason, in which {} stands for the row that is in the way."""

    @contextmanager
    def reading(self, archive: Path) -> Iterator[None]:
        with attached(self._work, self._visit.db.path, LIVE, frozen=False), attached(self._work, archive, _ARCHIVE):
            yield

    def plan(self, root: Row) -> None:
        """Add the row, with all that went with it and all that those point to."""
        missing, seen, pending = [], {root}, [(root, False)]
        for row, only_needed in pending:  # grows as it goes
            if row in self.missing:
                continue
            if reason := self._refusal(row[0]):
                return self.refused.append((root, reason, row))
            is_same = self._is_same(row)
            if is_same is None:
                missing.append(row)
            elif not is_same:
                # Its dependants must not be hung on a stranger that has taken its key.
                if not (self._came_back(row) or (root not in missing and self._came_back(root))):
                    return self.refused.append((root, "the database has {} with other values", row))
                continue
            elif only_needed:
                continue
            for others, needed in ((self._expired.dependants(row), False), (self._expired.needed(row), True)):
                pending += [(other, needed) for other in others if other not in seen]
                seen.update(others)
        inside = set(missing)
        self.missing |= inside
        ordered = post_order(missing, lambda row: inside.intersection(self._expired.parents(row)), set())
        if ordered:
            self.wanted.groups.append([self._change(row) for row in ordered])
        return None

    def _refusal(self, name: str) -> str | None:
        if name not in self._mappings:
            self._mappings[name] = None
            if table := self._tables.get(name):
                self.wanted.include(table)
                with self._changed.reading():
                    self._mappings[name] = Comparison(
                        self._work, _ARCHIVE, name, table, *self._changed.live(table)
                    ).mapping()
        if (mapping := self._mappings[name]) is None:
            return f"the table {name} is gone, or has another key now"
        if index := next(out_of_step(self._context, name, "INSERT"), None):
            return f"no trigger would put rows of {name} back into {index}"
        return mapping.doubt

    def _id(self, row: Row) -> int:
        """In the work file."""
        if row not in self._ids:
            selection, args = next(self._expired.tables.select([row]))
            mapping = self._mappings[row[0]]
            assert mapping
            source = f"{_ARCHIVE}.{quote(row[0])} AS old WHERE {selection.where}"
            self._ids[row] = self.wanted.copy(row[0], source, mapping.values, *args)
        return self._ids[row]

    def _is_same(self, row: Row) -> bool | None:
        """None if the database lacks it. A row with no key may be there under another rowid."""
        table, mapping = self._tables[row[0]], self._mappings[row[0]]
        assert mapping
        live, twin = self._changed.live(table)
        same = identical([name for name in table.shape.columns if name not in mapping.added], "new", "old")
        both = f"main.{table.in_file} AS old CROSS JOIN {live} AS new WHERE old.{ID} = ?"
        found = value(self._work, f"SELECT {same} FROM {both} AND {twin}", self._id(row))
        if found == 0 and not table.shape.primary_key:
            found = value(self._work, f"SELECT 1 FROM {both} AND {same} LIMIT 1", self._id(row))
        return None if found is None else bool(found)

    def _came_back(self, row: Row) -> bool:
        return not self._restored.isdisjoint((self._expired.name(row), f"{row[0]}:{EVERY_ROW}"))

    def _change(self, row: Row) -> Change:
        change, table = Change(Action.ADD, row[0], self._id(row)), self._tables[row[0]]
        own = f"main.{table.in_file} AS child WHERE {ID} = {change.id}"
        for key in (key for key in self._keys if key.child == row[0] and key.on_delete != links.IMPLIED):
            archived = [parent for parent in self._expired.parents(row) if parent[0] == key.parent]
            parent = f"SELECT 1 FROM {LIVE}.{quote(key.parent)} AS parent WHERE {links.joined(key, 'parent', '+child')}"
            if self.missing.intersection(archived):
                continue
            if self._lets_go(key):
                is_stranger = any(self._is_a_strangers(other) for other in archived)
                if is_stranger or not value(self._work, f"SELECT 1 FROM {own} AND EXISTS ({parent})"):
                    cleared = ", ".join(f"{quote(name)} = NULL" for name in key.child_columns)
                    self._work.execute(f"UPDATE main.{table.in_file} SET {cleared} WHERE {ID} = ?", (change.id,))
            elif value(self._work, f"SELECT {quote(key.child_columns[0])} IN {_NO_PARENT} FROM {own}"):
                change.never_had += (key.parent,)
        return change

    def _is_a_strangers(self, row: Row) -> bool:
        return not self._refusal(row[0]) and self._is_same(row) is False and not self._came_back(row)

    def _lets_go(self, key: Reference) -> bool:
        """Whether the row would have lost this link, had it stayed while its parent expired."""
        return any(
            (then.child, then.child_columns) == (key.child, key.child_columns) and then.on_delete.startswith("SET")
            for then in self._expired.tables.referring.get(key.parent, ())
        )

"""Expired rows in an archive: finding them by name, and which of them belong together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from maintd.config.settings import Target
from maintd.errors import UsageError
from maintd.rows.closure import EVERY_ROW, FOLLOWING, HOLDING, Closure, Row, Tables, label, post_order
from maintd.rows.contents import records
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.schema import Schema, name_list


@dataclass
class Name:
    """What a person asked for: KEY, TABLE:KEY or TABLE:*."""

    text: str
    likely: set[str]
    """The tables that a bare key is looked for in, in lower case. Empty means all."""

    @classmethod
    def of(cls, text: str, target: Target) -> "Name":
        return cls(text.strip(), {rule.table.lower() for rule in target.expire})


class Expired:
    def __init__(self, archive: Connection) -> None:
        self.archive = archive
        self.tables = Tables(archive, Schema.read(archive))

    def named(self, name: Name) -> list[Row]:
        """Once a bare key is found, `name` keeps to that table, so that it means the same in every archive."""
        for table in self.tables.shapes:
            if name.text.lower().startswith(f"{table.lower()}:"):
                return self._rows(table, name.text[len(table) + 1 :].strip())
        if name.text == EVERY_ROW:
            raise UsageError("* needs a table.", "Write 'TABLE:*'. `maintd archive list` shows the tables.")
        likely = [table for table in self.tables.shapes if not name.likely or table.lower() in name.likely]
        found = {table: chosen for table in likely if (chosen := self._rows(table, name.text))}
        if len(found) > 1:
            choices = " or ".join(f"{table}:{name.text}" for table in found)
            raise UsageError(f"Several tables have an expired row {name.text}.", f"Name one: {choices}.")
        for table, chosen in found.items():
            name.text = f"{table}:{name.text}"
            return chosen
        return []

    def _rows(self, table: str, key: str = EVERY_ROW) -> list[Row]:
        shape = self.tables.shapes[table]
        if not shape.key:
            return []
        query = f"SELECT {name_list(shape.key)} FROM {quote(table)}"
        if key == EVERY_ROW:
            found = rows(self.archive, query)
        else:  # `archive search` prints a space between the parts of a key
            spellings = (key, key.replace(", ", ",") if len(shape.primary_key) > 1 else key)
            found = rows(self.archive, f"{query} WHERE {label(shape)} IN (?, ?)", *spellings)
        return [(table, key) for key in found]

    def name(self, row: Row) -> str:
        selection, args = next(self.tables.select([row]))
        key = value(self.archive, f"SELECT {label(selection.shape)} FROM {selection.source('main')}", *args)
        return f"{row[0]}:{key}"

    @cached_property
    def _closure(self) -> Closure:
        linked = {table for keys in self.tables.referring.values() for key in keys for table in (key.parent, key.child)}
        return Closure(self.archive, self.tables, [row for table in sorted(linked) for row in self._rows(table)])

    @cached_property
    def _parents(self) -> dict[Row, list[tuple[Row, str]]]:
        found = defaultdict(list)
        for parent, child, key in self._closure.links():
            found[child].append((parent, key.on_delete))
        return found

    def parents(self, row: Row) -> list[Row]:
        return [parent for parent, _ in self._parents.get(row, ())]

    def needed(self, row: Row) -> list[Row]:
        """The rows that it cannot be without."""
        return [parent for parent, action in self._parents.get(row, ()) if action in (*FOLLOWING, *HOLDING)]

    def dependants(self, row: Row) -> list[Row]:
        """The rows that went because it did."""
        return self._closure.children(row, FOLLOWING)

    def size_bytes(self, chosen: list[Row]) -> int:
        known = self._closure.size_bytes
        return sum(known.get(row) or Closure(self.archive, self.tables, [row]).size_bytes[row] for row in chosen)

    def export(self, name: Name) -> Iterator[dict[str, Any]]:
        """The named rows, and then all that went with them."""
        for selection, args in self.tables.select(reversed(post_order(self.named(name), self.dependants, set()))):
            for row in records(self.archive, selection.table, f"WHERE {selection.where}", *args):
                yield {"table": selection.table, "row": row}

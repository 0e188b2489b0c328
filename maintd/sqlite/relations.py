"""Declared foreign keys, and copying or comparing chosen rows between two attached databases."""

from dataclasses import dataclass
from itertools import groupby

from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.schema import OURS, Schema, Shape, name_list

CHANGE = f"{OURS}change"
"""The first column of `differences`."""


@dataclass(frozen=True)
class Reference:
    child: str
    child_columns: list[str]
    parent: str
    parent_columns: list[str]
    on_delete: str


def references(connection: Connection, schema: Schema) -> list[Reference]:
    found = []
    for table in schema.tables:
        keys = rows(connection, f"PRAGMA main.foreign_key_list({quote(table.name)})")
        for _, group in groupby(keys, key=lambda key: key[0]):
            parts = list(group)
            if parent := schema.get(parts[0][2]):
                targets = [part[4] for part in parts if part[4]] or Shape.of(connection, parent.name).primary_key
                found.append(Reference(table.name, [part[3] for part in parts], parent.name, targets, parts[0][6]))
    return found


@dataclass(frozen=True)
class Selection:
    """Some rows of a table. In `where`, `@db.` stands for the database that they are read from."""

    table: str
    shape: Shape
    where: str

    def source(self, database: str) -> str:
        return f"{database}.{quote(self.table)} AS chosen WHERE {self.where.replace('@db.', f'{database}.')}"

    def copy(self, database: str, columns: list[str] | None = None) -> str:
        """SQL that adds to `main` those rows of `database` that it lacks."""
        names = name_list(columns or self.shape.everything)
        chosen = f"SELECT {names} FROM {self.source(database)}"
        return f"INSERT INTO main.{quote(self.table)} ({names}) {chosen} ON CONFLICT DO NOTHING"

    def archive(self, archive: Connection, database: str) -> str:
        """As `copy`, into a table of `skeleton`, which also takes the values of generated columns."""
        names = [*self.shape.everything, *Shape.of(archive, self.table).columns]
        return self.copy(database, list(dict.fromkeys(names)))

    def unsaved(self, database: str) -> str:
        """SQL that yields a row if `database` lacks an identical copy of any chosen row of `main`."""
        return f"{differences(self.table, self.shape, database, 'main', self.where, removed=False)} LIMIT 1"

    def delete(self) -> str:
        return f"DELETE FROM {self.source('main')}"


def differences(table: str, shape: Shape, before: str, after: str, where: str = "1", *, removed: bool = True) -> str:
    """SQL for how a table differs between two databases: "added", "changed" or "removed", and then the row's key.

    Rows are equal only if their values have the same types and bytes. `where` is as in a `Selection`.
    """
    selection = Selection(table, shape, where)
    keys = ", ".join(f"chosen.{name} AS {name}" for name in map(quote, shape.key))
    same_key = " AND ".join(f"twin.{name} IS chosen.{name}" for name in map(quote, shape.key))
    same_values = " AND ".join(
        f"twin.{name} IS chosen.{name} COLLATE BINARY AND typeof(twin.{name}) = typeof(chosen.{name})"
        for name in map(quote, shape.columns)
    )

    def has(database: str, condition: str) -> str:
        return f"EXISTS (SELECT 1 FROM {database}.{quote(table)} AS twin WHERE {condition})"

    query = (
        f"SELECT iif({has(before, same_key)}, 'changed', 'added') AS {CHANGE}, {keys} "
        f"FROM {selection.source(after)} AND NOT {has(before, f'{same_key} AND {same_values}')}"
    )
    if removed:
        query += f" UNION ALL SELECT 'removed', {keys} FROM {selection.source(before)} AND NOT {has(after, same_key)}"
    return query

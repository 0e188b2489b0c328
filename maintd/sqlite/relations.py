"""Declared foreign keys, and copying or comparing chosen rows between two attached databases."""

from dataclasses import dataclass
from itertools import groupby

from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.schema import Schema, Shape, name_list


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

    def unsaved(self, database: str) -> str:
        """SQL that yields a row if `database` lacks an identical copy of any chosen row of `main`."""
        same = " AND ".join(
            [f"copy.{name} = chosen.{name}" for name in map(quote, self.shape.key)]
            + [f"copy.{name} IS chosen.{name} COLLATE BINARY" for name in map(quote, self.shape.columns)]
        )
        return (
            f"SELECT 1 FROM {self.source('main')} "
            f"AND NOT EXISTS (SELECT 1 FROM {database}.{quote(self.table)} AS copy WHERE {same}) LIMIT 1"
        )

    def delete(self) -> str:
        return f"DELETE FROM {self.source('main')}"

"""Rows counted for a person: what a store holds, and what going back to another copy would cost."""

from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from maintd import apps
from maintd.base.units import when
from maintd.errors import UsageError
from maintd.health import preflight
from maintd.sqlite.connection import Connection, attached, open_scratch, quote, rows, value
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.relations import CHANGE, differences
from maintd.sqlite.schema import Schema, Shape
from maintd.visit import Visit


def row_counts(visit: Visit) -> dict[str, int]:
    counted = visit.layout().app.counted
    with visit.db.read() as reader:
        return {table: value(reader, f"SELECT count(*) FROM {quote(table)}") for table in counted}


def what_is_lost(visit: Visit, other: Path | None, since: datetime) -> tuple[str, dict[str, int] | None]:
    """In a sentence, and by table if the database can tell."""
    return describe_loss(changes_since(visit, other) if other else None, since)


def describe_loss(changes: dict[str, Counter[str]] | None, since: datetime) -> tuple[str, dict[str, int] | None]:
    if changes is None:
        return f"All that was written since {when(since)} would be lost; the file cannot tell how much that is.", None
    lost = {table: counted["added"] for table, counted in changes.items()}
    counts = " and ".join(f"{count:,} {table}" for table, count in lost.items() if count)
    if counts:
        return f"{counts} written since {when(since)} would be lost, and any edits.", lost
    return f"No row would be lost, only edits made since {when(since)}.", lost


def changes_since(visit: Visit, other: Path) -> dict[str, Counter[str]] | None:
    """The rows added, changed and removed in the database since it was as `other` is. None if it cannot tell."""
    with suppress(SqliteError, UsageError):
        if not preflight.look(visit):
            with closing(open_scratch(other)) as copy, attached(copy, visit.target.path, "live", frozen=False):
                ours = Schema.read(copy, "live")
                app = apps.detect(ours)
                shadows = {shadow for index in app.indexes(ours) for shadow in index.shadows}
                tables = app.counted or [table.name for table in ours.tables if table.name not in shadows]
                return {table: changes_in(copy, table, "main", "live") for table in tables}
    return None


def changes_in(connection: Connection, table: str, before: str, after: str) -> Counter[str]:
    """Between two attached databases, either of which may lack the table. Only columns that both have are compared."""
    if changes := changed_keys(connection, table, before, after):
        return Counter(dict(rows(connection, f"SELECT {CHANGE}, count(*) FROM ({changes.query}) GROUP BY 1")))
    counts = Counter[str]()
    for change, database in (("removed", before), ("added", after)):
        if Shape.of(connection, table, database).columns:
            counts[change] = value(connection, f"SELECT count(*) FROM {database}.{quote(table)}")
    return counts


class ChangedKeys(NamedTuple):
    query: str
    """It yields "added", "changed" or "removed", and then the row's `identity`."""
    identity: str
    """SQL for a text that tells the row called `side` from the others of its table."""


def changed_keys(connection: Connection, table: str, before: str, after: str) -> ChangedKeys | None:
    """None where the rows of the two sides cannot be paired, so that all count as removed or added."""
    then, shape = Shape.of(connection, table, before), Shape.of(connection, table, after)
    rowid = shape.rowid if shape.hidden_rowid and then.rowid == shape.rowid else None
    if shape.primary_key:  # a VACUUM of the application's may have moved the rowids
        shape = replace(shape, rowid=None)
    if not (then.columns and shape.columns and shape.key and set(shape.key) <= {*then.columns, then.rowid}):
        return None
    shape = replace(shape, columns=[name for name in shape.columns if name in then.columns] or shape.key)
    identity = _as_text(shape.key)
    can_look_up = all(_has_binary_key(connection, table, database) for database in (before, after))
    if rowid and shape.primary_key:  # many rows may have NULL in their key
        is_null = " OR ".join(f"side.{quote(name)} IS NULL" for name in shape.key)
        identity += f" || iif({is_null}, side.{rowid}, '')"
        can_look_up = can_look_up and not any(
            value(connection, f"SELECT 1 FROM {database}.{quote(table)} AS side WHERE {is_null} LIMIT 1")
            for database in (before, after)
        )
    if not can_look_up:
        return ChangedKeys(_differences_by_sorting(table, shape, identity, before, after), identity)
    changes = differences(table, shape, before, after)
    return ChangedKeys(f"SELECT {CHANGE}, {_as_text(shape.key)} FROM ({changes}) AS side", identity)


def _as_text(columns: list[str]) -> str:
    """The same text only where all these columns have the same types and bytes."""
    return " || ' ' || ".join(f"typeof(side.{name}) || hex(side.{name})" for name in map(quote, columns))


def _has_binary_key(connection: Connection, table: str, database: str) -> bool:
    """Any other order may be the application's own, in which we would not find a row that is there."""
    keys = [row[1] for row in rows(connection, f"PRAGMA {database}.index_list({quote(table)})") if row[3] == "pk"]
    columns = [row for key in keys for row in rows(connection, f"PRAGMA {database}.index_xinfo({quote(key)})")]
    return all(row[4].upper() == "BINARY" for row in columns if row[5])


def _differences_by_sorting(table: str, shape: Shape, identity: str, before: str, after: str) -> str:
    sides = " UNION ALL ".join(
        f"SELECT '{change}' AS side, {identity} AS id, {_as_text(shape.columns)} AS body "
        f"FROM {database}.{quote(table)} AS side"
        for change, database in (("removed", before), ("added", after))
    )
    change = f"iif(min(side) = max(side), side, 'changed') AS {CHANGE}"
    return f"SELECT {change}, id FROM ({sides}) GROUP BY id HAVING min(side) = max(side) OR min(body) != max(body)"

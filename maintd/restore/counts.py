"""Rows counted for a person: what a store holds, and what going back to another copy would cost."""

from contextlib import closing
from datetime import datetime
from pathlib import Path

from maintd import profiles
from maintd.errors import UsageError
from maintd.health import preflight
from maintd.sqlite.connection import attached, open_scratch, quote, value
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema, Shape, name_list
from maintd.units import when
from maintd.visit import Visit


def row_counts(visit: Visit) -> dict[str, int]:
    counted = visit.layout().profile.counted
    with visit.db.read() as reader:
        return {table: value(reader, f"SELECT count(*) FROM {quote(table)}") for table in counted}


def what_is_lost(visit: Visit, other: Path | None, since: datetime) -> tuple[str, dict[str, int] | None]:
    """In a sentence, and by table if the database can tell."""
    try:
        lost = _rows_lacking(visit, other) if other and not preflight.look(visit) else None
    except (SqliteError, UsageError):
        lost = None
    if lost is None:
        return f"All that was written since {when(since)} would be lost; the file cannot tell how much that is.", None
    counts = " and ".join(f"{count:,} {table}" for table, count in lost.items() if count)
    if counts:
        return f"{counts} written since {when(since)} would be lost, and any edits.", lost
    return f"No row would be lost, only edits made since {when(since)}.", lost


def _rows_lacking(visit: Visit, other: Path) -> dict[str, int]:
    """How many of the database's rows `other` lacks, by table."""
    lost = {}
    with closing(open_scratch(other)) as copy, attached(copy, visit.target.path, "live", frozen=False):
        theirs, ours = Schema.read(copy), Schema.read(copy, "live")
        profile = profiles.detect(ours)
        shadows = {shadow for index in profile.indexes(ours) for shadow in index.shadows}
        for table in profile.counted or [table.name for table in ours.tables if table.name not in shadows]:
            shape = Shape.of(copy, table, "live")
            key = name_list(shape.primary_key or shape.key)
            absent = f"WHERE ({key}) NOT IN (SELECT {key} FROM main.{quote(table)})" if table in theirs else ""
            lost[table] = value(copy, f"SELECT count(*) FROM live.{quote(table)} {absent}")
    return lost

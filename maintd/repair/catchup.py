"""Bringing a finished store level with a second salvage, which holds the writes that came in meanwhile."""

from contextlib import closing
from pathlib import Path

from maintd.errors import BusyError
from maintd.profiles.layout import Layout
from maintd.sqlite.connection import (
    Connection,
    attached,
    column,
    open_scratch,
    quote,
    transaction,
    without_triggers,
)
from maintd.sqlite.edits import Editor
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.relations import differences
from maintd.sqlite.schema import Schema, Shape, name_list

LATE = "late"


def catch_up(store: Path, late: Path, cuts_at_nul: bool | None) -> int:
    """The application's triggers have done their work already, so only the search indexes are ours to update."""
    with closing(open_scratch(store)) as db, attached(db, late, LATE), without_triggers(db), transaction(db):
        db.execute("PRAGMA ignore_check_constraints=ON")
        layout, tables = Layout(db, []), Schema.read(db, LATE).tables
        if not set(tables) <= set(layout.stored.tables):
            raise BusyError("The application changed its schema during the repair.", "Try again.")
        changed = {table.name: f"temp.changed{number}" for number, table in enumerate(tables)}
        count = sum(_note_changes(db, table, keys) for table, keys in changed.items())
        indexes = [
            index for index in layout.indexes if index.rebuildable and f"{index.name}_data" not in changed and count
        ]
        touched = {index: _touched(db, index, changed) for index in indexes}
        editor = Editor(indexes, cuts_at_nul)
        for index, ids in touched.items():
            editor.unindex(db, index, ids or [])
        for table, keys in changed.items():
            shape = Shape.of(db, table)
            names, chosen = name_list(shape.everything), f"{quote(table)} WHERE ({name_list(shape.key)}) IN {keys}"
            db.execute(f"DELETE FROM main.{chosen}")
            db.execute(f"INSERT INTO main.{quote(table)} ({names}) SELECT {names} FROM {LATE}.{chosen}")
        if column(db, f"SELECT 1 FROM {LATE}.sqlite_master WHERE name = 'sqlite_sequence'"):
            db.execute(
                "DELETE FROM main.sqlite_sequence; "
                f"INSERT INTO main.sqlite_sequence SELECT * FROM {LATE}.sqlite_sequence"
            )
        for index, ids in touched.items():
            table = quote(index.name)
            if ids is None:
                db.execute(f"INSERT INTO {table} ({table}) VALUES ('rebuild')")
            else:
                editor.index(db, index, ids)
    return count


def _note_changes(db: Connection, table: str, keys: str) -> int:
    shape = Shape.of(db, table)
    db.execute(f"CREATE TABLE {keys} AS SELECT {name_list(shape.key)} FROM ({differences(table, shape, 'main', LATE)})")
    return int(db.execute(f"SELECT count(*) FROM {keys}").get)


def _touched(db: Connection, index: SearchIndex, changed: dict[str, str]) -> list[int] | None:
    """The index's rows that the changes reach, or None if there is no telling."""
    source = index.source
    table = next((name for name in changed if source and name.lower() == (source.table or "").lower()), None)
    if source is None or table is None:
        return None
    chosen = f"{quote(table)} WHERE ({name_list(Shape.of(db, table).key)}) IN {changed[table]}"
    return column(
        db, f"SELECT {quote(source.key)} FROM main.{chosen} UNION SELECT {quote(source.key)} FROM {LATE}.{chosen}"
    )

"""Bringing a finished store level with the writes that came in while it was built."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from maintd.apps.layout import Layout
from maintd.control import Control
from maintd.errors import BusyError
from maintd.search import backfill
from maintd.sqlite import orderings
from maintd.sqlite.connection import (
    Connection,
    attached,
    column,
    open_scratch,
    quote,
    rows,
    transaction,
    value,
    without_triggers,
)
from maintd.sqlite.edits import Editor
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.pages import difference, image
from maintd.sqlite.pages.difference import Branches, Changes
from maintd.sqlite.pages.logs import Log
from maintd.sqlite.pages.mount import mounted
from maintd.sqlite.relations import differences
from maintd.sqlite.schema import Schema, Shape, master_rows, name_list

LATE = "late"
_COUNTERS = "sqlite_sequence"
_STORED = 3


class CannotFollowError(BusyError):
    """The store is as it was. Only a more thorough way can bring it level."""

    def __init__(self, what: str = "wrote what maintd cannot copy row by row") -> None:
        super().__init__(f"The application {what} during the repair.", "Try again.")


class MigratedError(CannotFollowError):
    def __init__(self) -> None:
        super().__init__("changed its schema")


def require_same_schema(before: Path, after: Path, control: Control) -> None:
    """Of two raw copies. The header's settings count too."""
    with image.opened(before, control) as old, image.opened(after, control) as new:
        if not difference.has_same_schema(old, new, control):
            raise MigratedError


@dataclass
class Follower:
    """Copies the rows in which two raw copies differ. Only the pages that differ are taken apart."""

    store: Path
    cuts_at_nul: bool | None
    unreproducible: Mapping[str, str]
    control: Control
    _log: Log | None = None
    _branches: Branches = field(default_factory=dict)

    def follow(self, before: Path, after: Path, salvaged: Collection[str]) -> int:
        """`salvaged` are the tables whose rows the store has from `before`. Returns the number of rows."""
        with (
            image.opened(before, self.control, earlier=self._log) as old,
            image.opened(after, self.control, earlier=old.log) as new,
        ):
            self._log = new.log
            if not difference.has_same_schema(old, new, self.control):
                raise MigratedError
            changes = difference.changed_rows(old, new, self.control, self._branches, same_file=before.samefile(after))
            if changes is None:
                raise CannotFollowError
            with closing(open_scratch(self.store)) as db, mounted(db, new, value(db, "PRAGMA encoding"), LATE):
                layout = Layout(db, [], unreproducible=self.unreproducible)
                return _apply(db, layout, _of_salvaged(changes, layout, salvaged), salvaged, self.cuts_at_nul)


def _of_salvaged(changes: Changes, layout: Layout, salvaged: Collection[str]) -> Changes:
    """Without the search indexes that we fill. Whatever else was made anew has other rows than the file."""
    for index in layout.indexes:
        written = {part for part in index.parts if f"{index.name}_{part}" in changes}
        # The check of the new store may have rebuilt an FTS3 or FTS4 index.
        if "config" in written or (written and index.module != "fts5"):
            raise CannotFollowError
    filled = {shadow for index in _filled_by_us(layout, salvaged) for shadow in index.shadows} - set(salvaged)
    changes = {table: rowids for table, rowids in changes.items() if table not in filled}
    if any(table not in salvaged and not table.startswith("sqlite_") for table in changes):
        raise CannotFollowError
    return changes


def catch_up(store: Path, late: Path, cuts_at_nul: bool | None, unreproducible: Mapping[str, str] | None = None) -> int:
    """Copy the rows in which a second salvage differs. Returns their number."""
    with closing(open_scratch(store)) as db, attached(db, late, LATE):
        layout, theirs = Layout(db, [], unreproducible=unreproducible), Schema.read(db, LATE)
        if not set(theirs.definitions) <= set(layout.stored.definitions):
            raise MigratedError
        tables = [row.definition.name for row in master_rows(db, LATE) if row.definition.type == "table"]
        return _apply(db, layout, dict.fromkeys(tables), tables, cuts_at_nul)


def _filled_by_us(layout: Layout, salvaged: Collection[str]) -> list[SearchIndex]:
    return [index for index in layout.indexes if index.rebuildable and f"{index.name}_data" not in salvaged]


def _apply(db: Connection, layout: Layout, changes: Changes, salvaged: Collection[str], cuts: bool | None) -> int:
    """The application's triggers have done their work already, so only the search indexes are ours to update."""
    with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED), without_triggers(db), transaction(db):
        db.execute("PRAGMA ignore_check_constraints=ON")
        changed, count = {}, 0
        for number, (table, rowids) in enumerate(changes.items()):
            if table != _COUNTERS and (noted := _note_changes(db, table, rowids, f"temp.changed{number}")):
                changed[table], count = f"temp.changed{number}", count + noted
        _require_reproducible(db, layout, changed)
        filled = [index for index in _filled_by_us(layout, salvaged) if not backfill.is_marked(db, index)]
        _copy_rows(db, filled if count else [], changed, cuts)
        _require_reproducible(db, layout, changed)
        _require_same_counts(db, [table for table, rowids in changes.items() if rowids is None])
        if _COUNTERS in changes:
            db.execute(f"DELETE FROM main.{_COUNTERS}; INSERT INTO main.{_COUNTERS} SELECT * FROM {LATE}.{_COUNTERS}")
        return count
    raise CannotFollowError


def _copy_rows(db: Connection, indexes: list[SearchIndex], changed: dict[str, str], cuts_at_nul: bool | None) -> None:
    editor, tables = Editor(indexes, cuts_at_nul), dict(changed)
    touched: dict[SearchIndex, list[int] | None] = {}
    for index in indexes:
        if index.source != index.own_copy():
            touched[index] = _touched(db, index, changed)
        elif keys := tables.pop(f"{index.name}_content", None):  # the index writes its own text
            late = Source(f"SELECT id, {', '.join(index.values)} FROM {LATE}.{index.shadow('content')}")
            touched[index.with_source(late)] = column(db, f"SELECT * FROM {keys}")
    for index, ids in touched.items():
        editor.unindex(db, index, ids or [])
    for table, keys in tables.items():
        shape = Shape.of(db, table)
        names, chosen = name_list(shape.everything), f"{quote(table)} WHERE ({name_list(shape.key)}) IN {keys}"
        db.execute(f"DELETE FROM main.{chosen}")
        db.execute(f"INSERT OR ABORT INTO main.{quote(table)} ({names}) SELECT {names} FROM {LATE}.{chosen}")
    for index, ids in touched.items():
        if ids is None:
            db.execute(f"INSERT INTO main.{quote(index.name)} ({quote(index.name)}) VALUES ('rebuild')")
        else:
            editor.index(db, index, ids)


def _require_reproducible(db: Connection, layout: Layout, tables: Collection[str]) -> None:
    """An insert computes stored columns and index entries by our rules."""
    for table in tables:
        info = rows(db, f"PRAGMA main.table_xinfo({quote(table)})")
        if table in layout.unreproducible or any(row[6] == _STORED for row in info):
            raise CannotFollowError
    for ordering in orderings.find(db).values() if tables and not layout.app.stock else ():
        if ordering.table in tables and (ordering.lacks or ordering.meets_differences(db)):
            raise CannotFollowError


def _require_same_counts(db: Connection, tables: list[str]) -> None:
    """A key may tell two rows apart that its columns' collation does not, and then one hides the other's deletion."""
    for table in (quote(table) for table in tables if Shape.of(db, table).rowid is None):
        if value(db, f"SELECT (SELECT count(*) FROM main.{table}) != (SELECT count(*) FROM {LATE}.{table})"):
            raise CannotFollowError


def _note_changes(db: Connection, table: str, rowids: set[int] | None, keys: str) -> int:
    shape = Shape.of(db, table)
    if not shape.key or (rowids is not None and shape.rowid is None):  # columns have taken the rowid's names
        raise CannotFollowError
    if rowids is None:
        differing = differences(table, shape, "main", LATE)
        db.execute(f"CREATE TABLE {keys} AS SELECT {name_list(shape.key)} FROM ({differing})")
    else:
        db.execute(f"CREATE TABLE {keys} (id)")
        db.executemany(f"INSERT INTO {keys} VALUES (?)", zip(rowids))
    return int(value(db, f"SELECT count(*) FROM {keys}"))


def _touched(db: Connection, index: SearchIndex, changed: dict[str, str]) -> list[int] | None:
    """The index's rows that the changes reach, or None if there is no telling."""
    source = index.source
    if source is None or source.table is None:
        return None
    table = next((name for name in changed if name.lower() == source.table.lower()), None)
    if table is None:
        return []
    chosen = f"{quote(table)} WHERE ({name_list(Shape.of(db, table).key)}) IN {changed[table]}"
    return column(
        db, f"SELECT {quote(source.key)} FROM main.{chosen} UNION SELECT {quote(source.key)} FROM {LATE}.{chosen}"
    )

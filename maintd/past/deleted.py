"""Finding the rows that some point since a moment has and the live database lacks. It only reads.

They are collected, each as it last was, in a work file with the database's tables. A row is known by its declared key,
since VACUUM moves rowids. Only a table without one goes by rowid.
"""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from maintd import apps, copying
from maintd.apps.layout import Layout
from maintd.past.pruned import archives_since
from maintd.points import Facts, Point
from maintd.points.versions import Versions, scan
from maintd.repository import timeline
from maintd.sqlite import skeleton
from maintd.sqlite.connection import among, attached, column, listed, quote, value
from maintd.sqlite.relations import references
from maintd.sqlite.schema import OURS, Schema, Shape, name_list
from maintd.visit import Visit

OLD_ROWID = f"{OURS}rowid"
"""In the work file, an extra column of each table whose rowid is not its key."""
_LIVE, _HEAP, _ARCHIVE = "live", "heap", "archive"


@dataclass
class Deleted:
    file: Path
    rows: Counter[str] = field(default_factory=Counter)
    sessions: dict[str, int] = field(default_factory=dict)
    """Each with the number of its messages that are gone."""
    pruned: Counter[str] = field(default_factory=Counter)
    reused: Counter[str] = field(default_factory=Counter)
    """Rows whose key, or whose parent's key, another row has taken."""
    notes: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    """Why some points could not be read."""


def key_of(shape: Shape) -> list[str]:
    return shape.primary_key or shape.key


def same(names: list[str], one: str, other: str) -> str:
    """SQL, which compares by the collations of `one`, and never looks a row of `other` up: it may be a heap."""
    return " AND ".join(f"{one}.{name} IS +{other}.{name}" for name in map(quote, names))


class Search:
    def __init__(self, visit: Visit, layout: Layout, tables: list[str]) -> None:
        self._visit = visit
        self._layout = layout
        self._found = Deleted(visit.scratch("deleted.db"))
        with visit.db.read() as reader:
            self._shapes = {table: Shape.of(reader, table) for table in tables}
            self._keys = references(reader, layout.stored)
            self._schema_version = value(reader, "PRAGMA schema_version")
            self._lost = copying.start_like(reader, self._found.file)
            skeleton.create(self._lost, reader, layout.stored, self._keys)
            parents = {key.parent: Shape.of(reader, key.parent) for key in self._keys if key.child in tables}
        self._watched = {table: shape for table, shape in (parents | self._shapes).items() if key_of(shape)}
        self._versions = Versions(self._watched, visit.scratch("heap.db"), visit.control)
        self._came_back: dict[str, set[int]] = {table: set() for table in self._watched}
        self._gone_tables: set[str] = set()

    def since(self, first: Point) -> Deleted:
        visit, lost, found = self._visit, self._lost, self._found
        with closing(lost), attached(lost, visit.target.path, _LIVE, frozen=False):
            for table, shape in self._shapes.items():
                if shape.hidden_rowid and shape.primary_key:
                    lost.execute(f"ALTER TABLE main.{quote(table)} ADD COLUMN {OLD_ROWID}")
            chains = timeline.log_of(visit.target).chains()
            visit.control.step("reading the points")
            later = chains[chains.index(first.chain) + 1 :] if first.chain in chains else chains
            for facts in self._versions.heaps(first, later):
                with attached(lost, visit.scratch("heap.db"), _HEAP):
                    self._take(facts)
            if any(map(self._count, self._shapes)):
                for archive in archives_since(visit, first.time):
                    with attached(lost, archive, _ARCHIVE):
                        self._leave_pruned()
            with visit.db.long_read(lost, "looking for deleted rows"):
                self._leave_reused()
                found.rows.update({table: count for table in self._shapes if (count := self._count(table))})
                if known := apps.sessions_of(self._layout.stored):
                    found.sessions = known.deleted(lost, _LIVE, self._versions.left_at)
        if self._gone_tables:
            found.notes.append(f"Tables that are gone are not made again: {', '.join(sorted(self._gone_tables))}.")
        found.damage = self._versions.damage
        return found

    def _count(self, table: str) -> int:
        return int(value(self._lost, f"SELECT count(*) FROM main.{quote(table)}"))

    def _take(self, facts: Facts) -> None:
        then = Schema(facts.schema)
        shadows = {shadow for index in apps.detect(then).indexes(then) for shadow in index.shadows}
        self._gone_tables |= {t for t, rows in facts.rows.items() if rows and t not in self._layout.stored} - shadows
        for table in [table for table in self._watched if table in facts.trees]:
            shape, old = self._watched[table], Shape.of(self._lost, table, _HEAP)
            common = [name for name in shape.columns if name in old.columns]
            if not (common and set(key_of(shape)) <= {*old.columns, old.rowid}):
                self._give_up(table, "its key has changed")
                continue
            with self._visit.db.long_read(self._lost, "looking for deleted rows"):
                source, live = scan(self._lost, _HEAP, table, "old"), f"{_LIVE}.{quote(table)} AS new"
                may_have_moved = not shape.primary_key and facts.marks.schema_version != self._schema_version
                if may_have_moved and self._has_moved(source, live, quote(shape.key[0]), same(common, "new", "old")):
                    self._give_up(table, "it has no primary key, and a VACUUM has renumbered its rows")
                    continue
                if key_of(shape) == [shape.rowid]:
                    self._note_returns(table, source, live, common)
                if table in self._shapes:
                    self._copy(table, source, live, common, old.rowid)

    def _has_moved(self, source: str, live: str, rowid: str, same_values: str) -> bool:
        in_place = f"SELECT 1 FROM {live} WHERE new.{rowid} = +old.{rowid} AND {same_values}"
        query = f"SELECT 1 FROM {source} CROSS JOIN {live} WHERE NOT EXISTS ({in_place}) AND {same_values}"
        return bool(value(self._lost, f"{query} AND +new.{rowid} < +old.{rowid} LIMIT 1"))

    def _give_up(self, table: str, reason: str) -> None:
        del self._watched[table]
        if self._shapes.pop(table, None):
            self._lost.execute(f"DELETE FROM main.{quote(table)}")
            self._found.notes.append(f"Left out {table}: {reason}. `maintd restore --at TIME --to FILE` has them.")

    def _note_returns(self, table: str, source: str, live: str, common: list[str]) -> None:
        """Rows that left, and that have come back as they were since the last point."""
        if left := self._versions.away[table]:
            key = self._watched[table].key
            back = f"EXISTS (SELECT 1 FROM {live} WHERE {same([*key, *common], 'new', 'old')})"
            query = f"SELECT old.{quote(key[0])} FROM {source} WHERE +old.{quote(key[0])} {among()} AND {back}"
            self._came_back[table].update(column(self._lost, query, listed(left)))

    def _copy(self, table: str, source: str, live: str, common: list[str], old_rowid: str | None) -> None:
        shape = self._shapes[table]
        names, values = list(common), list(common)
        if shape.hidden_rowid and old_rowid:
            names.append(OLD_ROWID if shape.primary_key else shape.key[0])
            values.append(old_rowid)
        absent = f"NOT EXISTS (SELECT 1 FROM {live} WHERE {same(key_of(shape), 'new', 'old')})"
        chosen = f"SELECT {name_list(values, 'old')} FROM {source} WHERE {absent}"
        self._lost.execute(f"REPLACE INTO main.{quote(table)} ({name_list(names)}) {chosen}")

    def _leave_pruned(self) -> None:
        for table, shape in self._shapes.items():
            theirs = Shape.of(self._lost, table, _ARCHIVE)
            if theirs.columns and set(key_of(shape)) <= {*theirs.columns, theirs.rowid}:
                twin = f"SELECT 1 FROM {_ARCHIVE}.{quote(table)} AS twin WHERE {same(key_of(shape), 'twin', 'old')}"
                self._lost.execute(f"DELETE FROM main.{quote(table)} AS old WHERE EXISTS ({twin})")
                self._found.pruned[table] += self._lost.changes()

    def _leave_reused(self) -> None:
        """The children of such a row would end up under a stranger."""
        for table, shape in self._watched.items():
            if key_of(shape) != [shape.rowid]:
                continue
            left = (self._versions.away[table].keys() - self._came_back[table]) | self._versions.reused[table]
            rowid = quote(shape.key[0])
            taken = column(
                self._lost, f"SELECT {rowid} FROM {_LIVE}.{quote(table)} WHERE {rowid} {among()}", listed(left)
            )
            if table in self._shapes:
                self._found.reused[table] += len(taken)
            for key in self._keys:
                if key.parent == table and [name.lower() for name in key.parent_columns] == [shape.key[0].lower()]:
                    orphans = f"main.{quote(key.child)} WHERE {quote(key.child_columns[0])} {among()}"
                    self._lost.execute(f"DELETE FROM {orphans}", (listed(taken),))
                    self._found.reused[key.child] += self._lost.changes()

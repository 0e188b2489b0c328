"""Gathering into the work file every version of a row that the copies have, each marked if the live row is the same.

Of such a version only the keys are kept. They show which rows were there all along.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

from maintd.past.migrations import Comparison, Mapping
from maintd.past.states import Source, States
from maintd.points.versions import scan
from maintd.rows.wanted import BORN, ID, KEY, ROWID, SAME, SEEN, Table, Wanted, identical, typed
from maintd.sqlite import fts
from maintd.sqlite.connection import attached, quote, value
from maintd.sqlite.database import Database
from maintd.sqlite.relations import Reference
from maintd.sqlite.schema import OURS, Schema, is_virtual, name_list

LIVE, _COPY = "live", "copy"
_STATES = 2**31


class _Watched(frozenset[str]):
    """All but these, so also the tables that have since been dropped or renamed."""

    def __contains__(self, name: object) -> bool:
        return not super().__contains__(name)


def _into(table: Table) -> str:
    return f"INSERT INTO main.{table.in_file} ({ROWID}, {KEY}, {BORN}, {SEEN}, {SAME}, {name_list(table.columns)})"


class Changed:
    """The live database must be attached to the work file's connection, as LIVE."""

    def __init__(self, db: Database, schema: Schema, wanted: Wanted, keys: list[Reference]) -> None:
        self._db = db
        self._schema = schema
        self._wanted = wanted
        self._work = wanted.connection
        self._keys = keys
        self._batches: dict[str, list[tuple[int, Mapping]]] = defaultdict(list)
        """By table, the last id that came from each file, with the columns that it had."""
        self._snapshots: dict[str, str] = {}
        self._indexes: set[str] = set()
        self.gone: set[str] = set()
        """The tables that had rows and no longer exist."""
        self.rekeyed: set[str] = set()
        """Those whose key has changed."""

    def gather(self, states: States) -> None:
        unwatched = {table.name for table in self._schema.tables} - self._wanted.tables.keys()
        for source in states.read(_Watched(unwatched)):
            with attached(self._work, source.path, _COPY):
                then = Schema.read(self._work, _COPY)
                for old in then.tables:
                    if old.name not in unwatched and self._has_rows(old.name):
                        self._take(source, then, old.name)
        for table in self._wanted.tables.values():
            self.index(table, [KEY])
            self._add_live_rows(table, states.now)

    def mapping(self, name: str, id: int) -> Mapping:
        """Of the file that a version came from."""
        batches = self._batches[name]
        return batches[bisect_left(batches, id, key=lambda batch: batch[0])][1]

    def index(self, table: Table, columns: list[str]) -> None:
        name = quote(f"{OURS}by {table.name} {columns}")
        if name not in self._indexes:
            self._indexes.add(name)
            self._work.execute(f"CREATE INDEX main.{name} ON {table.in_file} ({name_list(columns)}, {BORN})")

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._db.long_read(self._work, "looking for the rows"):
            yield

    def live(self, table: Table) -> tuple[str, str]:
        """What to write after FROM for the live rows, and the condition that joins them, as `new`, to `old`."""
        source = table.rows_in(LIVE)
        if not table.has_own_order:
            return source, table.twin(source)
        if table.name not in self._snapshots:  # we may not know the order of its key, so we cannot look a row up
            copy = self._snapshots[table.name] = quote(f"{OURS}now {table.name}")
            self._work.execute(table.definition(copy))
            key = ", ".join(f"{quote(name)} COLLATE BINARY" for name in table.shape.primary_key)
            for number, columns in enumerate((key, ROWID)):
                self._work.execute(
                    f"CREATE INDEX main.{quote(f'{OURS}now {number} {table.name}')} ON {copy} ({columns})"
                )
            with self.reading():
                self._work.execute(
                    f"INSERT INTO main.{copy} ({ROWID}, {name_list(table.columns)}) SELECT * FROM {source}"
                )
        source = f"main.{self._snapshots[table.name]}"
        return source, table.twin(source, by_bytes=True)

    def _has_rows(self, old: str) -> bool:
        return bool(value(self._work, f"SELECT 1 FROM {scan(self._work, _COPY, old, 'old')} LIMIT 1"))

    def _comparison(self, old: str, table: Table) -> Comparison:
        return Comparison(self._work, _COPY, old, table, *self.live(table))

    def _take(self, source: Source, then: Schema, old: str) -> None:
        now = self._schema.get(old)
        if now is None or now.type != "table" or is_virtual(now):
            table = self._successor(then, old)
        else:
            table = self._wanted.tables.get(now.name)
        if table is None:
            return
        comparison = self._comparison(old, table)
        with self.reading():
            mapping = comparison.mapping()
        if mapping is None:
            self.rekeyed.add(table.name)
        else:
            self._copy(source, old, table, mapping)

    def _successor(self, then: Schema, old: str) -> Table | None:
        """The table that this one was renamed to, if any."""
        for table in self._wanted.tables.values():
            if table.name not in then:
                comparison = self._comparison(old, table)
                with self.reading():
                    if comparison.shares_a_row():
                        return table
        owners = [d.name for d in then.definitions if is_virtual(d) and old.startswith(f"{d.name}_")]
        own_text = {f"{index.name}_content" for index in fts.describe(then) if not index.triggers}
        if old in own_text or not owners:
            self.gone.add(owners[0] if owners else old)
        return None

    def _copy(self, source: Source, old: str, table: Table, mapping: Mapping) -> None:
        lifetimes = (born * _STATES + seen for born, seen in source.lifetimes(old))
        self._work.create_scalar_function("lifetime", lambda *_: next(lifetimes), 0)
        live, twin = self.live(table)
        # LIMIT keeps SQLite from merging the queries, so that `lifetime` is called once for each row, in order.
        versions = f"SELECT lifetime() AS {BORN}, {mapping.columns} FROM {scan(self._work, _COPY, old, 'old')} LIMIT -1"
        is_there = f"new.{quote(table.shape.primary_key[0]) if not table.shape.rowid else ROWID} NOT NULL"
        is_same = identical([name for name in table.shape.columns if name not in mapping.added], "new", "old")
        compared = f"SELECT old.*, {is_there} AND {is_same} AS {SAME} FROM ({versions}) AS old "
        compared += f"LEFT JOIN {live} AS new ON {twin} LIMIT -1"
        always = self._linking_columns(table)
        kept = [f"v.{quote(n)}" if n in always else f"iif({SAME}, NULL, v.{quote(n)})" for n in table.columns]
        own = f"v.{ROWID}, {table.key('v')}, {BORN} / {_STATES}, {BORN} % {_STATES}, {SAME}"
        with self.reading():
            self._work.execute(
                f"{_into(table)} "
                f"SELECT {own}, {', '.join(kept)} FROM ({compared}) AS v WHERE {int(source.is_whole)} OR NOT {SAME}"
            )
        self._batches[table.name].append((self._wanted.last_id(table.name), mapping))

    def _linking_columns(self, table: Table) -> set[str]:
        pointing = (name for key in self._keys if key.child == table.name for name in key.child_columns)
        pointed_to = (name for key in self._keys if key.parent == table.name for name in key.parent_columns)
        return {*table.key_columns, *pointing, *pointed_to}

    def _add_live_rows(self, table: Table, now: int) -> None:
        """As the last version of each row that has had another."""
        live, twin = self.live(table)
        changed = f"SELECT * FROM main.{table.in_file} WHERE {ID} IN "
        changed += f"(SELECT max({ID}) FROM main.{table.in_file} WHERE NOT {SAME} GROUP BY {KEY})"
        with self.reading():
            self._work.execute(
                f"{_into(table)} "
                f"SELECT new.{ROWID}, old.{KEY}, {now}, {now}, 1, {name_list(table.columns, 'new')} "
                f"FROM ({changed}) AS old CROSS JOIN {live} AS new ON {twin}"
            )
        self._batches[table.name].append((self._wanted.last_id(table.name), Mapping({})))

    def was_renumbered(self, table: Table) -> bool:
        """Whether a row that has no key is now at a lower rowid, where it was not before. VACUUM does that."""
        if not table.shape.hidden_rowid:
            return False
        gone = f"main.{table.in_file} AS old WHERE NOT {SAME} AND {table.goes_by_rowid('old')}"
        query = f"SELECT {ROWID}, {SEEN}, {typed(table.shape.columns, 'old')} FROM {gone}"
        left = {hash(tuple(values)): (rowid, seen) for rowid, seen, *values in self._work.execute(query)}
        if not left:
            return False
        since = f"SELECT min({BORN}) FROM main.{table.in_file} WHERE {KEY} = {table.key('new')} AND {SAME}"
        query = f"SELECT {ROWID}, ({since}), {typed(table.shape.columns, 'new')} FROM {self.live(table)[0]} AS new"
        with self.reading(), closing(self._work.execute(query)) as present:
            for rowid, born, *values in present:
                old_rowid, seen = left.get(hash(tuple(values)), (rowid, 0))
                if rowid < old_rowid and (born is None or born > seen):
                    return True
        return False

"""The work file of rows that are to go back, and the plan of what to do with each.

Whichever copy a row comes from, it lies here with the columns that the live table has now. Values never pass through
Python on their way back, so every byte of them is kept.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from maintd.rows.own_rules import OwnRules
from maintd.sqlite import skeleton, standins
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import OURS, Shape, name_list
from maintd.sqlite.standins import BUILT_IN_COLLATIONS

WANTED = "wanted"
"""The name under which the file is attached to a connection of the live database."""
ID, ROWID, KEY = f"{OURS}id", f"{OURS}rowid", f"{OURS}key"
BORN, SEEN, SAME = f"{OURS}born", f"{OURS}seen", f"{OURS}same"
"""Of a version: the first and the last state that has it, and whether the live row is the same."""
Ref = tuple[str, int]
"""A table, and a row of it in the file."""
_STORED = 3


def typed(names: Iterable[str], alias: str) -> str:
    """SQL for each column's type and value. Text is read as bytes, as an application can store some that is invalid."""
    columns = (f"{alias}.{quote(name)}" for name in names)
    return ", ".join(f"typeof({c}), iif(typeof({c}) = 'text', CAST({c} AS BLOB), {c})" for c in columns)


def identical(names: Iterable[str], one: str, other: str) -> str:
    """SQL that is true if two rows have the same types and bytes in these columns."""
    tests = [
        f"{one}.{name} IS +{other}.{name} COLLATE BINARY AND typeof({one}.{name}) = typeof({other}.{name})"
        for name in map(quote, names)
    ]
    while len(tests) > 1:  # a balanced tree, since SQLite limits the depth of an expression
        tests = [f"({' AND '.join(tests[at : at + 2])})" for at in range(0, len(tests), 2)]
    return tests[0] if tests else "1"


def fingerprint(expressions: Iterable[str]) -> str:
    """SQL for one plain text that stands for several values."""
    return " || ".join(f"typeof({sql}) || hex({sql}) || ','" for sql in expressions) or "''"


class Table:
    """A live table, and how a row of it is recognised: by its declared key, since VACUUM moves rowids."""

    def __init__(self, live: Connection, name: str, also_key: Sequence[str] = ()) -> None:
        self.name = self.title = name
        """The title of a shadow table is the name of its virtual table."""
        self.shape = shape = Shape.of(live, name)
        self.info = {row[1]: row for row in rows(live, f"PRAGMA main.table_xinfo({quote(name)})")}
        self.computed = [column for column, row in self.info.items() if row[6] == _STORED]
        """SQLite makes these itself. The file has them too, to check that ours makes the same."""
        self.columns = [*shape.columns, *self.computed]
        self.in_file = quote(f"{OURS}of_{name}")
        self.also_key = list(also_key)
        self.by_rowid = shape.primary_key in ([], [shape.rowid])
        self.is_numbered = self.by_rowid and not also_key
        """SQLite may give the key of a deleted row to the next new one."""
        self.collations = {c: live.column_metadata("main", name, c)[1] for c in self.columns}
        self.unique: list[list[str]] = []
        self._key_collations: dict[str, str] = {}
        for _, index, is_unique, origin, partial in rows(live, f"PRAGMA main.index_list({quote(name)})"):
            keys = [row for row in rows(live, f"PRAGMA main.index_xinfo({quote(index)})") if row[5]]
            if origin == "pk":
                self._key_collations = {row[2]: row[4] for row in keys}
            elif is_unique and not partial and all(row[2] in self.columns for row in keys):
                self.unique.append([row[2] for row in keys])

    @property
    def key_columns(self) -> list[str]:
        return [*self.shape.primary_key, *self.also_key]

    @property
    def has_own_order(self) -> bool:
        """Whether its key rests on a collation that the application has, or may have redefined."""
        return any(name.upper() != "BINARY" for name in self._key_collations.values())

    def rowid(self, alias: str) -> str:
        return f"{alias}.{quote(self.shape.rowid)}" if self.shape.rowid else "NULL"

    def rows_in(self, database: str) -> str:
        """What to write after FROM to read the live table under the file's names for its columns."""
        columns = f"{self.rowid('t')} AS {ROWID}, {name_list(self.columns, 't')}"
        return f"(SELECT {columns} FROM {database}.{quote(self.name)} AS t)"

    def goes_by_rowid(self, alias: str) -> str:
        """SQL. An ordinary primary key may be NULL, and then names no row."""
        if self.by_rowid or not self.shape.rowid:
            return str(int(self.by_rowid))
        return f"({' OR '.join(f'{alias}.{quote(name)} IS NULL' for name in self.shape.primary_key)})"

    def key(self, alias: str, rowid: str = "") -> str:
        """SQL for one value that names a row."""
        rowid = rowid or f"{alias}.{ROWID}"
        if self.is_numbered:
            return rowid
        parts = [f"{alias}.{quote(name)}" for name in self.key_columns]
        return fingerprint([*parts, f"iif({self.goes_by_rowid(alias)}, {rowid}, NULL)"])

    def twin(self, source: str, *, by_bytes: bool = False) -> str:
        """SQL that is true where `new`, a row of `source`, has the key of `old`. It never looks `old` up."""

        def same_key(alias: str) -> str:
            return " AND ".join(
                f"{alias}.{quote(name)} IS +old.{quote(name)} COLLATE {'BINARY' if by_bytes else quote(collation)}"
                for name, collation in self._key_collations.items()
            )

        if self.by_rowid:
            found = f"new.{ROWID} = +old.{ROWID}"
        elif not self.shape.rowid:
            found = same_key("new")
        else:
            by_key = f"SELECT named.{ROWID} FROM {source} AS named WHERE {same_key('named')}"
            place = f"iif({self.goes_by_rowid('old')}, old.{ROWID}, ({by_key}))"
            found = f"new.{ROWID} = {place} AND ({same_key('new')}) IS TRUE"
        return f"{found} AND {identical(self.also_key, 'new', 'old')}"

    def at(self, alias: str) -> str:
        """SQL that picks a live row by ?1, its rowid, or else by the key of the row ?2 in the file."""
        if self.shape.rowid:
            return f"{self.rowid(alias)} = ?1 AND ?2 NOT NULL"
        in_file = f"FROM {WANTED}.{self.in_file} WHERE {ID} = ?2"
        return " AND ".join(
            f"{alias}.{quote(name)} = (SELECT +{quote(name)} {in_file}) COLLATE {quote(collation)}"
            for name, collation in self._key_collations.items()
        )

    def label(self, alias: str) -> str:
        """SQL for the bytes of a row's key as people type it."""
        names = [f"{alias}.{quote(name)}" for name in self.shape.primary_key] or [f"{alias}.{ROWID}"]
        parts = (f"iif(typeof({n}) = 'blob', lower(hex({n})), ifnull(CAST({n} AS TEXT), ''))" for n in names)
        joined = " || ',' || ".join(parts)
        return f"CAST({joined} AS BLOB)"

    def default(self, name: str) -> str:
        """SQL for what a migration gave the rows that were there when it added this column."""
        text = self.info[name][4] or "NULL"
        is_bare_word = text.isidentifier() and not text.upper().startswith(("NULL", "TRUE", "FALSE", "CURRENT_"))
        return f"'{text}'" if is_bare_word else f"({text})"

    def definition(self, name: str) -> str:
        """Of a table that holds its rows as they are, and compares them as it does as far as we can."""
        parts = [f"{ID} INTEGER PRIMARY KEY", f"{ROWID} INT", KEY, BORN, SEEN, SAME]
        for column in self.columns:
            collation = self.collations[column].upper()
            known = collation if collation in BUILT_IN_COLLATIONS else "BINARY"
            parts.append(f"{quote(column)} {skeleton.affinity(self.info[column][2])} COLLATE {known}")
        return f"CREATE TABLE main.{name} ({', '.join(parts)})"


class Action(StrEnum):
    ADD = "add"
    EDIT = "edit"
    REMOVE = "remove"


@dataclass(slots=True)
class Change:
    action: Action
    table: str
    id: int
    """The row in the file that has the values to write or, for REMOVE, those that the live row must still have."""
    seen_s: float = 0.0
    """When a copy last had the row. A count in a row that was last seen no later includes this one."""
    columns: tuple[str, ...] = ()
    expected: int = 0
    """For EDIT: the row in the file whose values the live one must still have in `columns`."""
    parents: tuple[Ref, ...] = ()
    """The rows of the plan without which it must not return."""
    never_had: tuple[str, ...] = ()
    """The tables in which it pointed to no row even then."""
    entries: tuple[Ref, ...] = ()
    """Its entries in search indexes that the application feeds itself."""
    spares_indexes: bool = False
    """For EDIT: nothing of its table's is computed from these columns, so the application's own rules do not matter."""

    @property
    def ref(self) -> Ref:
        return self.table, self.id

    def writes(self, columns: Iterable[str]) -> bool:
        """Any of these."""
        return self.action is Action.ADD or not set(self.columns).isdisjoint(columns)


class Reason(StrEnum):
    """Why a row stays as it is. Each ends a sentence that begins "Left out, as"."""

    REUSED = "later rows have, or may have, taken their keys or their parents'"
    ORPHANED = "their parents are gone"
    NOT_UNIQUE = "later rows have their unique values"
    REFUSED = "a constraint or a trigger refuses or changes them"
    UNINDEXED = "a search index that the application feeds itself could not be kept in step with them"
    EDITED_AGAIN = "they were edited again later"
    REFERENCED = "other rows point to them"


@dataclass
class Wanted:
    """The file, while it is being filled, and then the plan."""

    path: Path
    connection: Connection
    tables: dict[str, Table] = field(default_factory=dict)
    groups: list[list[Change]] = field(default_factory=list)
    """In order. Each is written in one transaction, or not at all."""
    left_out: dict[tuple[str, str], list[int]] = field(default_factory=lambda: defaultdict(list))
    """By reason and table, the rows that were asked for and cannot go back."""
    deleted: dict[Ref, range] = field(default_factory=dict)
    """For each row that was deleted, whether it can go back or not, the states that have it."""
    problems: list[str] = field(default_factory=list)
    """Whatever else was asked for and cannot be done, in sentences."""
    notes: list[str] = field(default_factory=list)
    boxes: dict[Ref, tuple[float, ...]] = field(default_factory=dict)
    """The coordinates of entries of R-trees."""
    rules: dict[Ref, OwnRules] = field(default_factory=dict)
    texts: dict[Ref, list[tuple[SearchIndex, int, tuple[str | None, ...]]]] = field(default_factory=dict)
    """What a copy has shown that we could not work out: a row's place in indexes, and the words of its entries."""
    pruned: Counter[str] = field(default_factory=Counter)
    sessions: dict[str, int] = field(default_factory=dict)
    """For an application that has them: each with the number of its messages that are gone."""
    sessions_file: Path | None = None
    """It holds each of those whole."""

    def __post_init__(self) -> None:
        standins.lend_collations(self.connection)

    def include(self, table: Table) -> None:
        self.tables[table.name] = table
        self.connection.execute(table.definition(table.in_file))

    def copy(self, name: str, source: str, values: dict[str, str], *args: Any) -> int:
        """Add the rows of `source`, whose alias is `old`. `values` has SQL by column. Returns the last one's id."""
        table = self.tables[name]
        chosen = ", ".join(f"{sql} AS {quote(column)}" for column, sql in values.items())
        query = f"SELECT {table.key('v')}, * FROM (SELECT {chosen} FROM {source}) AS v"
        self.connection.execute(f"INSERT INTO main.{table.in_file} ({KEY}, {name_list(values)}) {query}", args)
        return self.last_id(name)

    def last_id(self, name: str) -> int:
        return value(self.connection, f"SELECT max({ID}) FROM main.{self.tables[name].in_file}") or 0

    def values(self, name: str, id: int) -> dict[str, tuple[str, Any]]:
        """Each column's type and value, for comparing."""
        table = self.tables[name]
        query = f"SELECT {typed(table.columns, 'old')} FROM main.{table.in_file} AS old WHERE {ID} = ?"
        (row,) = rows(self.connection, query, id)
        return dict(zip(table.columns, zip(row[::2], row[1::2], strict=True), strict=True))

    def name(self, ref: Ref) -> str:
        """TABLE:KEY. A key may be a user's text, so it belongs in no log."""
        table = self.tables[ref[0]]
        label = value(
            self.connection, f"SELECT {table.label('old')} FROM {table.in_file} AS old WHERE {ID} = ?", ref[1]
        )
        return f"{table.title}:{label.decode(value(self.connection, 'PRAGMA encoding'), 'replace')}"

    def witnessed(self, change: Change) -> frozenset[str]:
        """The table and the search indexes for which a copy has given this row's answers, or none are needed."""
        indexes = [index.name for index, _, _ in self.texts.get(change.ref, ())]
        return frozenset([*indexes, change.table] if change.ref in self.rules or change.spares_indexes else indexes)

    def leave_out(self, ref: Ref, reason: str) -> None:
        self.left_out[reason, ref[0]].append(ref[1])

    @property
    def changes(self) -> list[Change]:
        return [change for group in self.groups for change in group]

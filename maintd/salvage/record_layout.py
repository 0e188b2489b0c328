"""How a table's definition says its rows and index entries lie in records."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from maintd.apps.recovery import Row
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.pages.record import BLOB, INTEGER, NULL, REAL, TEXT, Record, Value
from maintd.sqlite.schema import Shape

ABSENT = "?"
"""The kind of a field that a source does not have. The column gets its default."""
ANY = NULL + INTEGER + REAL + TEXT + BLOB
VIRTUAL, STORED = 2, 3


@dataclass(frozen=True)
class Field:
    name: str
    possible: str
    """The kinds that SQLite can store in it."""
    usual: str
    """The kinds that its declared type suggests."""
    writable: bool
    required: bool = False
    """A row that lacks it cannot be written: it has no default, or the application's SQLite would compute it."""


@dataclass(frozen=True)
class Index:
    """One that lists every row of a table with rowids."""

    name: str
    fields: tuple[int | None, ...]
    """For each column before the rowid, its place in the table's record. None where it has none."""
    ordered: int
    """How many leading columns are fields in ascending BINARY order."""
    unique: bool

    def fits(self, record: Record) -> bool:
        return len(record.kinds) == len(self.fields) + 1 and record.kinds[-1] == INTEGER


@dataclass(frozen=True)
class Table:
    name: str
    shape: Shape
    fields: tuple[Field, ...]
    least_fields: int
    """Rows are shorter than the table only by columns that `ADD COLUMN` could have added."""
    has_rowids: bool
    ordered: int
    """Without rowids: how many leading key fields are in ascending BINARY order."""
    autoincrement: bool
    indexes: tuple[Index, ...]
    encoding: str
    key: tuple[tuple[str, bool], ...] = ()
    """Without rowids: for each key field, its collation and whether it descends."""

    @classmethod
    def of(cls, connection: Connection, name: str, encoding: str, *, breached: bool = False) -> "Table":
        """`breached` is for a table whose values are known to break NOT NULL or their columns' types."""
        shape = Shape.of(connection, name)
        info = rows(connection, f"PRAGMA main.table_xinfo({quote(name)})")
        has_rowids = not rows(connection, f"PRAGMA main.table_list({quote(name)})")[0][4]
        listed = {
            index: rows(connection, f"PRAGMA main.index_xinfo({quote(index[1])})")
            for index in rows(connection, f"PRAGMA main.index_list({quote(name)})")
        }
        order, ordered = [row[0] for row in info if row[6] != VIRTUAL], 0
        sorting: tuple[tuple[str, bool], ...] = ()
        if not has_rowids:
            key = next(columns for index, columns in listed.items() if index[3] == "pk")
            order = [column[1] for column in key if info[column[1]][6] != VIRTUAL]
            sorting = tuple((column[4].upper(), bool(column[3])) for column in key if column[5])
            ordered = len(list(takewhile(lambda column: column[5] and _ascending(column), key)))
        constrained = {column[1] for index, columns in listed.items() if index[3] != "c" for column in columns}

        fields, least, places = [], 1, {}
        for at, (number, column, declared, not_null, default, key_part, hidden) in enumerate(info[n] for n in order):
            possible, usual = _kinds(declared.upper())
            if column == shape.rowid:
                possible = usual = NULL
            else:
                places[number] = at
                possible = ANY if breached else possible.replace(NULL, "") if not_null else possible
            if key_part or hidden == STORED or (not_null and default is None) or (has_rowids and number in constrained):
                least = at + 1
            required = column != shape.rowid and (hidden == STORED or bool(not_null and default is None))
            fields.append(Field(column, possible, usual, column != shape.rowid, required))

        indexes = [
            Index(
                index[1],
                tuple(places.get(column[1]) for column in columns[:-1]),
                len(list(takewhile(lambda column: column[1] in places and _ascending(column), columns))),
                bool(index[2]),
            )
            for index, columns in listed.items()
            if has_rowids and not index[4]
        ]
        sql = value(connection, "SELECT sql FROM main.sqlite_master WHERE type = 'table' AND name = ?", name)
        counts = any(token.word == "AUTOINCREMENT" for token in sqltext.tokenize(sql))
        return cls(name, shape, tuple(fields), least, has_rowids, ordered, counts, tuple(indexes), encoding, sorting)

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return {}

    def fits(self, record: Record) -> bool:
        verdict = self._verdicts.get(record.kinds)
        if verdict is None:
            if len(self._verdicts) > 4096:
                self._verdicts.clear()
            verdict = self._verdicts[record.kinds] = self.least_fields <= len(record.kinds) <= len(self.fields) and all(
                kind in field.possible for kind, field in zip(record.kinds, self.fields, strict=False)
            )
        return verdict

    def fits_but_for_nulls(self, record: Record) -> bool:
        kinds = zip(record.kinds, self.fields, strict=False)
        return self.least_fields <= len(record.kinds) <= len(self.fields) and all(
            kind == NULL or kind in field.possible for kind, field in kinds
        )

    def likeness(self, record: Record) -> tuple[bool, bool]:
        """Tells apart tables that a record fits: whether its types are the declared ones, and its length full."""
        usual = all(kind in field.usual for kind, field in zip(record.kinds, self.fields, strict=False))
        return usual, len(record.kinds) == len(self.fields)

    def row(self, record: Record) -> dict[str, object]:
        row: dict[str, object] = {}
        for field, kind, held in zip(self.fields, record.kinds, record.values, strict=False):
            if kind == TEXT and isinstance(held, bytes):
                with suppress(UnicodeDecodeError):  # UTF-16 of odd length
                    row[field.name] = held.decode(self.encoding, self._errors)
            elif kind != ABSENT:
                row[field.name] = held
        return row

    def record(self, row: Row) -> Record:
        kinds, values = "", list[Value]()
        for field in self.fields:
            given = row.get(field.name)
            if isinstance(given, str):
                kinds += TEXT
                values.append(given.encode(self.encoding, self._errors))
            else:
                # Only text needs telling apart when a row is written.
                kinds += BLOB if field.name in row else ABSENT
                values.append(given if isinstance(given, int | float | bytes) else None)
        return Record(kinds, values)

    def condition(self, row: Row) -> tuple[str, list[Value]]:
        """SQL that picks the rows with these values, and its bindings."""
        record = self.record(row)
        given = [at for at, kind in enumerate(record.kinds) if kind != ABSENT]
        terms = (f"{quote(self.fields[at].name)} = {mark(record.kinds[at])} COLLATE BINARY" for at in given)
        return " AND ".join(terms) or "1", [record.values[at] for at in given]

    @property
    def _errors(self) -> str:
        return "surrogateescape" if self.encoding == "UTF-8" else "surrogatepass"


def mark(kind: str) -> str:
    """The SQL parameter for a value as a record holds it."""
    return "CAST(? AS TEXT)" if kind == TEXT else "?"


def comparable(column: str) -> str:
    """SQL for a column's value as a record holds it: text as its bytes."""
    return f"iif(typeof({column}) = 'text', CAST({column} AS BLOB), {column})"


def _ascending(column: tuple[int, int, str, int, str, int]) -> bool:
    return not column[3] and column[4].upper() == "BINARY"


def _kinds(declared: str) -> tuple[str, str]:
    """By SQLite's rules of affinity."""
    if "INT" not in declared and any(word in declared for word in ("CHAR", "CLOB", "TEXT")):
        return NULL + TEXT + BLOB, NULL + TEXT
    if any(word in declared for word in ("INT", "REAL", "FLOA", "DOUB")):
        return ANY, NULL + INTEGER + REAL
    return ANY, NULL + BLOB if "BLOB" in declared else ANY

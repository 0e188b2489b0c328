"""How a table in a copy answers to the live one, after whatever migrations lie between them."""

from collections import Counter
from dataclasses import dataclass, field

from maintd.points.versions import scan
from maintd.rows.wanted import ROWID, Table, identical
from maintd.sqlite import skeleton
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import Shape

_SAMPLE_ROWS = 500
_VIRTUAL = 2


@dataclass
class Mapping:
    values: dict[str, str]
    """For each column of the work file, SQL that gives its value from the copy's row, `old`."""
    added: frozenset[str] = frozenset()
    """The columns that the copy lacks. They get their defaults."""
    dropped: list[str] = field(default_factory=list)
    converted: frozenset[str] = frozenset()
    doubt: str | None = None
    """Why a row of the copy would not come back as the migration would have left it."""

    @property
    def columns(self) -> str:
        """What to write after SELECT."""
        return ", ".join(f"{sql} AS {quote(name)}" for name, sql in self.values.items())


class Comparison:
    """`live` is what to write after FROM for the live table's rows, and `twin` joins them to the copy's."""

    def __init__(self, work: Connection, database: str, name: str, table: Table, live: str, twin: str) -> None:
        self._work = work
        self._table = table
        self._live = live
        self._twin = twin
        self._source = scan(work, database, name, "old")
        self._shape = Shape.of(work, name, database)
        listed = rows(work, f"PRAGMA {database}.table_xinfo({quote(name)})")
        self._info = {row[1]: row for row in listed if row[6] != _VIRTUAL}
        by_name = {name.lower(): name for name in self._info}
        self._names = {name: by_name[name.lower()] for name in table.columns if name.lower() in by_name}
        """The copy's name for each live column that it has."""

    def mapping(self) -> Mapping | None:
        """None if its rows cannot be recognised, because the key has changed."""
        table = self._table
        old_key, key = self._shape.primary_key, table.shape.primary_key
        for name, old in zip(key, old_key, strict=False):
            if name not in self._names and old in self._vanished() and self._is_declared_alike(name, old):
                self._names[name] = old
        if not set(table.key_columns) <= self._names.keys() or not (key or self._shape.rowid) or not self._names:
            return None
        retyped = [name for name, old in self._names.items() if self._affinity_differs(name, old)]
        if set(retyped).intersection(key) and not self._survivors() and self._has_live_rows():
            return None
        for name in table.shape.columns:
            if name not in self._names and (earlier := self._renamed_from(name)):
                self._names[name] = earlier
        added = [name for name in table.columns if name not in self._names]
        doubts = [self._against_default(name) for name in added if name not in table.computed]
        converted = [name for name in retyped if self._was_converted(name)]
        doubts += [f"a migration has converted the values of {name}" for name in converted]
        doubt = next(filter(None, doubts), None)
        return Mapping(self._values(), frozenset(added), self._vanished(), frozenset(converted), doubt)

    def shares_a_row(self) -> bool:
        """Whether a table of another name is this one: it has the same columns, and some row is in both."""
        names = list(self._names)
        if len(names) < len(self._info) or not set(self._table.key_columns) <= set(names):
            return False
        return bool(self._survivors(identical(names, "new", "old"))[True])

    def _values(self) -> dict[str, str]:
        table = self._table
        values = {name: f"old.{quote(old)}" for name, old in self._names.items()}
        rowid = f"old.{quote(self._shape.rowid)}" if self._shape.rowid and table.shape.rowid else "NULL"
        values[ROWID] = values.get(table.shape.rowid or "", rowid)
        for name in table.columns:
            if name not in values:
                values[name] = table.default(name) if self._can_evaluate(table.default(name)) else "NULL"
        return values

    def _can_evaluate(self, expression: str) -> bool:
        with Catching(Fault.UNSUPPORTED, Fault.STATEMENT) as lacking:
            value(self._work, f"SELECT {expression}")
        return not lacking

    def _vanished(self) -> list[str]:
        return [name for name in self._info if name not in self._names.values()]

    def _is_declared_alike(self, name: str, old: str) -> bool:
        """In the same place, with the same type, default and constraints, as RENAME COLUMN leaves it."""
        mine, theirs = self._table.info[name], self._info[old]
        return bool(mine[0] == theirs[0] and mine[2:] == theirs[2:])

    def _affinity_differs(self, name: str, old: str) -> bool:
        return skeleton.affinity(self._table.info[name][2]) != skeleton.affinity(self._info[old][2])

    def _has_live_rows(self) -> bool:
        return bool(value(self._work, f"SELECT 1 FROM {self._live} LIMIT 1"))

    def _survivors(self, test: str = "1", extra: str = "NULL") -> Counter[bool]:
        """Of some rows that both have, how many pass the test and how many fail. It can read `extra` as `old.extra`."""
        columns = Mapping(self._values()).columns
        both = f"(SELECT {columns}, {extra} AS {ROWID}_extra FROM {self._source} LIMIT -1) AS old "
        both += f"CROSS JOIN {self._live} AS new ON {self._twin}"
        results = rows(self._work, f"SELECT ({test}) IS TRUE FROM {both} LIMIT {_SAMPLE_ROWS}")
        return Counter(bool(passes) for (passes,) in results)

    def _renamed_from(self, name: str) -> str | None:
        """The rows decide. RENAME COLUMN rewrites none, so a file of row versions may have none to ask."""
        vanished = self._vanished()
        for old in sorted(vanished, key=lambda old: not self._is_declared_alike(name, old)):
            is_alike = self._is_declared_alike(name, old)
            test = f"new.{quote(name)} {'IS' if is_alike else '='} +old.{ROWID}_extra COLLATE BINARY"
            agree = self._survivors(test, f"old.{quote(old)}")
            # A column that was dropped would have let those after it move up.
            is_inside = any(self._info[kept][0] > self._info[old][0] for kept in self._names.values())
            if is_alike and not agree and (is_inside or self._has_live_rows()):
                return old
            if agree[True] > (0 if is_alike and is_inside else agree[False]):
                return old
        return None

    def _against_default(self, name: str) -> str | None:
        default = self._table.default(name)
        if not self._can_evaluate(default):
            return f"the default of its new column {name} needs what only the application has"
        if "CURRENT_" in default.upper() or "(" in default[1:]:
            return None  # each row gets a value of its own
        sample = f"(SELECT {quote(name)} FROM {self._live} LIMIT {_SAMPLE_ROWS})"
        counts = f"SELECT count(*), total({quote(name)} IS {default} COLLATE BINARY) FROM {sample}"
        total, with_default = rows(self._work, counts)[0]
        if (vanished := self._vanished()) and 2 * with_default <= total:
            return f"a migration may have made its column {name} from {', '.join(vanished)}"
        if total and not with_default:
            return f"a migration has filled its new column {name} in a way of its own"
        return None

    def _was_converted(self, name: str) -> bool:
        agree = self._survivors(f"new.{quote(name)} IS +old.{quote(name)} COLLATE BINARY")
        return agree[False] > agree[True]

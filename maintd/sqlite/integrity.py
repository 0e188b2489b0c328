"""SQLite's own check of b-trees, the free list, indexes and R-trees, turned into findings that name what is hurt."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from maintd.model import Finding, Harm
from maintd.sqlite import orderings, standins
from maintd.sqlite.connection import Connection, quote, value
from maintd.sqlite.faults import Catching, Fault, catching_damage
from maintd.sqlite.orderings import Ordering
from maintd.sqlite.schema import OURS, is_virtual, master_rows, module_of

MAX_COMPLAINTS = 2**31 - 1
"""An index of the application's own making draws one for each row, and must not use them up."""
_EVERYTHING = f"({MAX_COMPLAINTS})"
_GAVE_UP = "database disk image is malformed"
"""SQLite says this as an error or, of some garbled records, as a line of its answer."""
_STRAY_SHARE = 0.1
"""Damage spoils a few of an index's entries. Where more differ, it was made by other rules than ours."""


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    unreproducible: dict[str, str] = field(default_factory=dict)
    """By table: why our SQLite cannot reproduce its key or one of its indexes. That is no damage."""
    breaches: list[str] = field(default_factory=list)
    """The tables with rows that break a constraint, as a migration or an import can leave them."""


def check(connection: Connection, derived_tables: Collection[str] = ()) -> list[Finding]:
    return examine(connection, derived_tables).findings


def examine(connection: Connection, derived_tables: Collection[str] = (), *, stock: bool = False) -> Verdict:
    """Reads every page. Give it a connection of its own: it cannot use virtual tables afterwards.

    With their modules gone, SQLite leaves the search indexes alone. It would judge them by our NUL
    rule and take ten times as long. A `stock` application overrides nothing and keeps its constraints.
    """
    standins.lend_collations(connection, lenient=True)
    connection.execute("PRAGMA ignore_check_constraints=ON")
    reader = _Complaints(connection, derived_tables, stock)
    reader.check_rtrees()
    if reader.findings:  # SQLite would try again to open an R-tree that it has half opened
        tolerant = value(connection, "PRAGMA writable_schema")
        connection.execute(f"PRAGMA writable_schema=RESET; PRAGMA writable_schema={tolerant}")
    connection.drop_modules(None)
    if failure := reader.run(_EVERYTHING):
        # A bad page ended the pass early, so ask table by table.
        reader.astray.clear()
        for table in reader.tables:
            if (said := reader.run(f"({quote(table)})")) and not reader.blames(table):
                reader.add(table, said)
        if not reader.findings:
            reader.add("sqlite_master", failure)
    return reader.conclude()


class _Complaints:
    def __init__(self, connection: Connection, derived_tables: Collection[str], stock: bool) -> None:
        self._connection = connection
        self._derived = set(derived_tables)
        self._stock = stock
        self._master = master_rows(connection)
        trees = [row for row in self._master if row.root_page and not is_virtual(row.definition)]
        self._roots = {row.root_page: row.definition.name for row in trees}
        self._indexes = {row.definition.name: row.definition.table for row in trees if row.definition.type == "index"}
        self.tables = [row.definition.name for row in trees if row.definition.type == "table"]
        self.findings: dict[str, Finding] = {}
        self.astray: Counter[str] = Counter()
        """By index or WITHOUT ROWID table: the rows that are not where our SQLite looks for them."""
        self._miscounted: list[str] = []
        self._breaches: dict[str, None] = {}
        self._has_standins = False

    def check_rtrees(self) -> None:
        for table in (row.definition for row in self._master if module_of(row.definition) in ("rtree", "rtree_i32")):
            with catching_damage() as damage:
                said = value(self._connection, "SELECT rtreecheck('main', ?)", table.name)
            if damage or said != "ok":
                self.add(table.name, f"this R-tree is broken ({damage or said.splitlines()[0]})")

    def run(self, argument: str) -> str:
        """Returns what SQLite said if it could not finish."""
        pragma = f"PRAGMA main.integrity_check{argument}"
        with Catching(Fault.DAMAGE) as damage:
            if not self._has_standins:
                standins.execute(self._connection, f"EXPLAIN {pragma}", lenient=True)
                self._has_standins = argument == _EVERYTHING
            for (text,) in self._connection.execute(pragma):
                for line in text.splitlines():
                    if line == _GAVE_UP:
                        return _GAVE_UP
                    if line != "ok" and not line.startswith("***"):
                        self._read(line)
        return str(damage)

    def blames(self, table: str) -> bool:
        return any(table in (name, self._indexes.get(name)) for name in (*self.findings, *self.astray))

    def _read(self, line: str) -> None:
        astray = r"missing from index (.+)|of index (.+?) for row|^index (.+?) stores|KEY order for (.+)"
        if tree := re.match(r"Tree (\d+) ", line):
            detail = re.sub(r": btreeInitPage.*", " is unreadable", line.removeprefix(tree[0]))
            self.add(self._roots.get(int(tree[1]), "sqlite_master"), detail)
        elif index := re.search(astray, line):
            self.astray[next(filter(None, index.groups()))] += 1
        elif line.startswith("wrong # of entries in index "):
            self._miscounted.append(line.removeprefix("wrong # of entries in index "))
        elif line.startswith("Freelist"):
            self.findings.setdefault("free list", Finding(Harm.FREELIST, "free list", line.removeprefix("Freelist: ")))
        elif "never used" in line:
            self.findings.setdefault("file", Finding(Harm.PAGES, "file", "some pages belong to nothing"))
        elif twice := re.match(r"non-unique entry in index (.+)", line):
            if self._stock:
                self.astray[twice[1]] += 1
            self._breaches[self._indexes.get(twice[1], twice[1])] = None
        elif column := re.search(r"value in (.+?)\.[^.]*$", line):
            if self._stock:
                self.add(column[1], line)
            self._breaches[column[1]] = None
        else:
            self.add("sqlite_master", line)

    def add(self, name: str, detail: str) -> None:
        if name in self._indexes or name in self._derived or name.startswith((OURS, "sqlite_stat")):
            finding = Finding(Harm.PAGES, name, detail)
        else:
            finding = Finding(Harm.FILE if name == "sqlite_master" else Harm.TABLE, name, detail, rows_affected=True)
        self.findings.setdefault(name, finding)

    def conclude(self) -> Verdict:
        verdict = Verdict()
        for ordering in orderings.find(self._connection).values():
            if reason := self._against_judging(ordering):
                verdict.unreproducible.setdefault(ordering.table, reason)
                del self.astray[ordering.name]
                if ordering.partial and ordering.name in self._miscounted:
                    self._miscounted.remove(ordering.name)
        for name in self.astray:
            if name in self._indexes:
                self.findings.setdefault(name, Finding(Harm.INDEX, name, "the index does not match its table"))
            else:
                self.add(name, "its rows are out of order")
        for index in self._miscounted:
            table = self._indexes.get(index, index)
            if index not in self.findings and table not in self.findings:
                # Every row is in the index, and yet the counts differ: the table may have lost rows.
                self.add(table, f"its index {index} lists a different number of rows")
        # An index cannot match a table that cannot be read; that is not the index's fault.
        hurt = {name for name, finding in self.findings.items() if finding.rows_affected}
        found = [f for f in self.findings.values() if f.harm is not Harm.INDEX or self._indexes.get(f.name) not in hurt]
        verdict.findings = sorted(found, key=lambda finding: not finding.rows_affected)
        verdict.breaches = [table for table in self._breaches if table not in verdict.unreproducible]
        return verdict

    def _against_judging(self, ordering: Ordering) -> str | None:
        what = "its key" if ordering.name == ordering.table else f"its index {ordering.name}"
        if ordering.lacks:
            return f"{what} needs {ordering.lacks}, which only the application has"
        astray = self.astray[ordering.name]
        differs = astray or (ordering.partial and ordering.name in self._miscounted)
        if not differs or ordering.name in self.findings or ordering.table in self.findings:
            return None
        with catching_damage():
            rows = value(self._connection, f"SELECT count(*) FROM main.{quote(ordering.table)} NOT INDEXED")
            widespread = not self._stock and astray > max(2, _STRAY_SHARE * rows)
            if widespread or ordering.meets_differences(self._connection, in_text=not self._stock):
                return f"{what} was made by other rules for text or numbers than those of maintd's SQLite"
        return None

"""SQLite's own check of b-trees, the free list and indexes, turned into findings that name what is hurt."""

import re
from collections.abc import Collection

from maintd.model import Finding, Harm
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.faults import Fault, SqliteError, classify, describe
from maintd.sqlite.schema import OURS, is_virtual, master_rows

MAX_COMPLAINTS = 100_000


def check(connection: Connection, derived_tables: Collection[str] = ()) -> list[Finding]:
    """Reads every page. Give it a connection of its own: it cannot use virtual tables afterwards.

    With their modules gone, SQLite leaves the search indexes alone. It would judge them by our NUL
    rule and take ten times as long.
    """
    connection.drop_modules(None)
    connection.execute("PRAGMA ignore_check_constraints=ON")
    reader = _Complaints(connection, derived_tables)
    if failure := reader.run(f"({MAX_COMPLAINTS})"):
        # A bad page ended the pass early, so ask table by table.
        for table in reader.tables:
            if (said := reader.run(f"({quote(table)})")) and not reader.blames(table):
                reader.add(table, said)
        if not reader.findings:
            reader.add("sqlite_master", failure)
    return reader.conclude()


class _Complaints:
    def __init__(self, connection: Connection, derived_tables: Collection[str]) -> None:
        self._connection = connection
        self._derived = set(derived_tables)
        master = [row for row in master_rows(connection) if row.root_page and not is_virtual(row.definition)]
        self._roots = {row.root_page: row.definition.name for row in master}
        self._indexes = {row.definition.name: row.definition.table for row in master if row.definition.type == "index"}
        self.tables = [row.definition.name for row in master if row.definition.type == "table"]
        self.findings: dict[str, Finding] = {}
        self._miscounted: list[str] = []
        self._pragma = "integrity_check"

    def run(self, argument: str) -> str | None:
        """Returns what SQLite said if it could not finish."""
        try:
            for (text,) in self._connection.execute(f"PRAGMA main.{self._pragma}{argument}"):
                for line in text.splitlines():
                    if line != "ok" and not line.startswith("***"):
                        self._read(line)
        except SqliteError as error:
            if classify(error) is Fault.UNSUPPORTED and self._pragma != "quick_check":
                # Without the application's collations and functions, index order cannot be judged. Pages can.
                self._pragma = "quick_check"
                self._connection.collation_needed(
                    lambda db, name: db.create_collation(name, lambda a, b: (a > b) - (a < b))
                )
                return self.run(argument)
            if classify(error) is not Fault.DAMAGE:
                raise
            return describe(error)
        return None

    def blames(self, table: str) -> bool:
        return any(table in (name, self._indexes.get(name)) for name in self.findings)

    def _read(self, line: str) -> None:
        if tree := re.match(r"Tree (\d+) ", line):
            detail = re.sub(r": btreeInitPage.*", " is unreadable", line.removeprefix(tree[0]))
            self.add(self._roots.get(int(tree[1]), "sqlite_master"), detail)
        elif index := re.search(
            r"(?:missing from|non-unique entry in) index (.+)|of index (.+?) for row|^index (.+?) stores", line
        ):
            name = index[1] or index[2] or index[3]
            self.findings.setdefault(name, Finding(Harm.INDEX, name, "the index does not match its table"))
        elif line.startswith("wrong # of entries in index "):
            self._miscounted.append(line.removeprefix("wrong # of entries in index "))
        elif line.startswith("Freelist"):
            self.findings.setdefault("free list", Finding(Harm.FREELIST, "free list", line.removeprefix("Freelist: ")))
        elif "never used" in line:
            self.findings.setdefault("file", Finding(Harm.PAGES, "file", "some pages belong to nothing"))
        else:
            named = re.search(r"(?:value in|order for) (.+?)(?:\.[^.]*)?$", line)
            self.add(named[1] if named else "sqlite_master", line)

    def add(self, name: str, detail: str) -> None:
        if name in self._indexes or name in self._derived or name.startswith((OURS, "sqlite_stat")):
            finding = Finding(Harm.PAGES, name, detail)
        else:
            finding = Finding(Harm.FILE if name == "sqlite_master" else Harm.TABLE, name, detail, rows_affected=True)
        if name not in self.findings or self.findings[name].harm is Harm.INDEX:
            self.findings[name] = finding

    def conclude(self) -> list[Finding]:
        for index in self._miscounted:
            table = self._indexes.get(index, index)
            if index not in self.findings and table not in self.findings:
                # Every row is in the index, and yet the counts differ: the table may have lost rows.
                self.add(table, f"its index {index} lists a different number of rows")
        # An index cannot match a table that cannot be read; that is not the index's fault.
        hurt = {name for name, finding in self.findings.items() if finding.rows_affected}
        found = [f for f in self.findings.values() if f.harm is not Harm.INDEX or self._indexes.get(f.name) not in hurt]
        return sorted(found, key=lambda finding: not finding.rows_affected)

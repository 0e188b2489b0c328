"""A table's old indexes as evidence: which rows existed, and what some of their values were."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from maintd.salvage.record_layout import ABSENT, Index, Table, comparable
from maintd.sqlite.connection import Connection, column, quote, rows, value
from maintd.sqlite.pages.record import AFTER_ALL, INTEGER, Record, Value
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree


@dataclass
class Witness:
    index: Index
    tree: Tree
    entries: str
    """The work table of its entries: `key`, `kinds`, and `c0` and up."""
    intact: bool = False

    @property
    def shared(self) -> list[tuple[int, int]]:
        """Each column that is also a field of the table: its place here, and its place there."""
        return [(at, field) for at, field in enumerate(self.index.fields) if field is not None]

    def may_have_listed(self, record: Record) -> bool:
        """Whether the row's entry would have lain on one of the pages that this index has lost."""
        if self.intact or not self.tree.holes:
            return not self.intact
        known = [at for at, kind in enumerate(record.kinds[: len(record.values)]) if kind != ABSENT]
        fields = list(takewhile(known.__contains__, (field for _, field in self.shared[: self.index.ordered])))
        # An entry's key goes on after the fields that we know.
        key = record.sort_key(fields)
        return any(self.tree.holes_over(key, (*key, AFTER_ALL)))


class Witnesses:
    """Their entries are kept in the work database, so memory does not grow with the table."""

    def __init__(self, table: Table, trees: list[tuple[Index, Tree]], survey: Survey, store: Connection) -> None:
        self._table = table
        self._store = store
        self._rows = f"main.{quote(table.name)}"
        self._rowid = quote(table.shape.rowid or "")
        heard = (self._hear(index, tree, survey) for index, tree in trees if table.shape.rowid)
        self.all = [witness for witness in heard if witness]
        self._intact = [witness for witness in self.all if witness.intact]

    def _hear(self, index: Index, tree: Tree, survey: Survey) -> Witness | None:
        witness = Witness(index, tree, f"work.entries_{tree.id}", tree.intact)
        names = "".join(f"c{at}, " for at in range(len(index.fields)))

        def entries() -> Iterator[list[Value | str]]:
            for page in filter(None, map(survey.image.page, tree.pages)):
                survey.control.check()
                for cell in page.cells:
                    if tree.is_table:  # a search index's list of its documents
                        yield [cell[0], INTEGER]
                        continue
                    record, _ = survey.read(tree, page, cell)
                    if record and record.whole and index.fits(record):
                        yield [*record.values, record.kinds]
                    else:
                        witness.intact = False

        self._store.execute(f"CREATE TABLE {witness.entries} ({names}key INTEGER, kinds)")
        self._store.executemany(f"INSERT INTO {witness.entries} VALUES ({'?, ' * len(index.fields)}?, ?)", entries())
        self._store.execute(f"CREATE INDEX {witness.entries}_by_key ON entries_{tree.id} (key)")
        count, distinct = rows(self._store, f"SELECT count(*), count(DISTINCT key) FROM {witness.entries}")[0]
        witness.intact &= count == distinct
        return witness if count or witness.intact else None

    def listed(self, first: int, last: int) -> set[int]:
        query = "SELECT key FROM {} WHERE key BETWEEN ? AND ?"
        return {key for witness in self.all for key in column(self._store, query.format(witness.entries), first, last)}

    def refute(self, record: Record) -> bool:
        """For a row that no index lists: whether one of them would, if the row still existed."""
        return not all(witness.may_have_listed(record) for witness in self.all)

    def _entries(self, witness: Witness, rowid: int) -> list[Record]:
        found = rows(self._store, f"SELECT * FROM {witness.entries} WHERE key = ?", rowid)
        return [Record(kinds, values) for *values, _, kinds in found]

    def agree(self, rowid: int, record: Record) -> bool:
        """Whether some index lists this rowid with this record's values."""
        return any(
            all(
                field >= len(record.values) or record.kinds[field] == ABSENT or entry.values[at] == record.values[field]
                for at, field in witness.shared
            )
            for witness in self.all
            for entry in self._entries(witness, rowid)
        )

    def all_agree(self, rowid: int, record: Record) -> bool:
        """Whether every intact index lists this rowid with this record's values."""
        return all(
            [[entry.values[at] for at, _ in witness.shared] for entry in self._entries(witness, rowid)]
            == [[record.values[field] for _, field in witness.shared]]
            for witness in self._intact
        )

    def remains(self, rowid: int) -> Record:
        """The values that the indexes hold of a row."""
        kinds, values = [ABSENT] * len(self._table.fields), list[Value]([None] * len(self._table.fields))
        for witness in sorted(self.all, key=lambda witness: witness.intact):
            for entry in self._entries(witness, rowid):
                for at, field in witness.shared:
                    kinds[field], values[field] = entry.kinds[at], entry.values[at]
        return Record("".join(kinds), values)

    def unmet(self) -> Iterator[int]:
        """The rowids that some index lists and the new table lacks."""
        absent = f"WHERE key NOT IN (SELECT {self._rowid} FROM {self._rows})"
        if query := " UNION ".join(f"SELECT DISTINCT key FROM {witness.entries} {absent}" for witness in self.all):
            yield from (key for (key,) in self._store.execute(query))

    def unanimous(self, rowid: int) -> bool:
        """Whether the intact indexes all list a row. If one does not, a sound table is right and the rest are stale."""
        return bool(self._intact) and all(self._entries(witness, rowid) for witness in self._intact)

    @property
    def any_intact(self) -> bool:
        return bool(self._intact)

    def list_every_row(self) -> bool:
        """Whether some intact index lists all the rows that the new table has, and so can be taken as a full count."""
        query = f"SELECT 1 FROM {self._rows} WHERE {self._rowid} NOT IN "
        return any(not value(self._store, f"{query} (SELECT key FROM {w.entries}) LIMIT 1") for w in self._intact)

    def disputed(self) -> Iterator[int]:
        """The rowids with a value that an intact index contradicts and no index confirms. Either may be wrong."""
        for witness in self._intact:
            held = [comparable(f"t.{quote(self._table.fields[field].name)}") for _, field in witness.shared]
            differs = " OR ".join(f"{sql} IS NOT e.c{at}" for sql, (at, _) in zip(held, witness.shared, strict=True))
            if not differs:
                continue
            query = f"""SELECT e.key, {", ".join(held)} FROM {self._rows} AS t
                CROSS JOIN {witness.entries} AS e ON e.key = t.{self._rowid} WHERE {differs}"""
            for rowid, *values in self._store.execute(query):
                confirmed = {
                    (field, entry.values[at])
                    for other in self.all
                    for entry in self._entries(other, rowid)
                    for at, field in other.shared
                }
                if not confirmed.issuperset(zip((field for _, field in witness.shared), values, strict=True)):
                    yield rowid

    @property
    def highest(self) -> int:
        return max((value(self._store, f"SELECT max(key) FROM {w.entries}") or 0 for w in self._intact), default=0)

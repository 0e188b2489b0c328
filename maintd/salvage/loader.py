"""Moving one table's rows into the new store, and judging whether they are all of them."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from maintd.apps.recovery import Row
from maintd.salvage.context import Context
from maintd.salvage.record_layout import ABSENT, Index, Table, mark
from maintd.salvage.report import TableReport
from maintd.salvage.witness import Witnesses
from maintd.sqlite.connection import quote, rows, transaction, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.pages.btree import Cell, Page
from maintd.sqlite.pages.record import Record, Value, decode
from maintd.sqlite.pages.tree import Hole, Tree
from maintd.sqlite.schema import name_list

_LONG_ROW_BYTES = 1 << 22


class Loader:
    def __init__(self, context: Context, table: Table, tree: Tree, indexes: list[tuple[Index, Tree]]) -> None:
        self.context = context
        self.table = table
        self.tree = tree
        self._indexes = indexes
        self.report = TableReport()
        self.copied = False
        """SQLite found the table sound and in step with its indexes, and copied it."""
        self.refilled: set[Hole] = set()
        """The holes in which an orphaned page found its place."""
        self.adopted: list[tuple[Record, Record]] = []
        """Without rowids: the first and last rows of each orphaned leaf that found its place."""
        self.unread: set[int] = set()
        """The fields whose values nothing needs while the store is filled."""
        self.abridged: dict[int | None, tuple[int, Cell]] = {}
        """By rowid: where the rows lie that went in without their long values."""
        self.supplied: set[tuple[Value, ...]] = set()
        """The rowids or keys of the rows that do not come from the damaged file."""
        self.name = f"main.{quote(table.name)}"
        self._statement = lru_cache(maxsize=256)(self._prepare)

    @cached_property
    def witnesses(self) -> Witnesses:
        return Witnesses(self.table, self._indexes, self.context.survey, self.context.store)

    def adopt(self, count: int, *, sound: bool) -> bool:
        """For a table whose pages are in the new store already. False, and it is empty, if its rows break an index."""
        store = self.context.store
        if not sound:
            with catching_damage() as refused:
                for (index,) in rows(store, "SELECT name FROM pragma_index_list(?, 'main')", self.table.name):
                    store.execute(f"REINDEX main.{quote(index)}")
            if refused:
                store.execute(f"DELETE FROM {self.name}")
                return False
        self.report.kept = count
        # SQLite's check does not ask a search index's list of its documents.
        self.copied = sound and not any(tree.is_table for _, tree in self._indexes)
        return True

    def load(self, *, through_sql: bool = False) -> None:
        """The rows that the table's own tree leads to. `through_sql` has no effect."""
        context = self.context
        if self.table.has_rowids and not self.table.shape.rowid:
            context.doubt(f"the rows of {self.table.name} get new rowids, because its columns take every name for them")
        if self.tree.contested:
            context.doubt(f"a page of {self.table.name} is claimed by another table too")
        with transaction(context.store):
            for page in filter(None, map(context.survey.image.page, self.tree.pages)):
                context.survey.control.advance(1)
                if not page.sound:
                    context.doubt(f"a page of {self.table.name} is partly overwritten")
                self.take(page, page.cells)

    def take(self, page: Page, cells: list[Cell]) -> None:
        """Insert these cells' rows, or set them aside."""
        read, tree, fits = self.context.survey.read, self.tree, self.table.fits
        for cell in cells:
            if cell[1] > _LONG_ROW_BYTES and self._take_abridged(page, cell):
                continue
            record, spliced = read(tree, page, cell)
            if record is None:
                reason = "unreadable"
            elif not (fits(record) or (page.sound and self.table.fits_but_for_nulls(record))):
                reason = "does not fit the table"
            elif not record.whole or (spliced and not self._believe(cell[0], record)):
                reason = "cut"
            elif not page.sound and self._is_stray(cell[0], record):
                reason = "deleted, or garbled"
            elif self.insert(cell[0], record):
                self.report.kept += 1
                continue
            else:
                reason = "breaks a constraint"
            self._reject(page, cell, reason, record)

    def _take_abridged(self, page: Page, cell: Cell) -> bool:
        """Without its long values, which the store later gets page by page."""
        found = self.context.survey.abridge(self.tree, page, cell, _LONG_ROW_BYTES // 8) if self.unread else None
        if not (found and self.table.fits(found[0]) and found[1] <= self.unread and self.insert(cell[0], found[0])):
            return False
        self.report.kept += 1
        self.abridged[cell[0]] = (page.number, cell)
        return True

    def _believe(self, rowid: int, record: Record) -> bool:
        """A spliced chain is probably right, but the page with the broken pointer may be wrong in other ways."""
        row = self.table.row(record)
        verdict = self.context.recovery.confirms(self.table.name, rowid, row, self.context.find)
        if verdict is None:
            self.context.doubt(f"a long row of {self.table.name} was pieced together, and nothing confirms it")
            self.context.affect(self.table, row)
        return verdict is not False

    def _is_stray(self, rowid: int, record: Record) -> bool:
        if not self.table.has_rowids:
            return False
        if not self.in_hole(rowid):
            return True
        return not self.witnesses.listed(rowid, rowid) and self.witnesses.refute(record)

    def _reject(self, page: Page, cell: Cell, reason: str, record: Record | None) -> None:
        context, rowid = self.context, cell[0] if self.table.has_rowids else None
        self.report.rejected += 1
        context.rejects.add(self.table.name, rowid, page.number, reason, record)
        if record and self.table.fits(record):
            context.affect(self.table, self.table.row(record))
        if rowid is None:
            self.report.lost += 1
        else:
            context.store.execute(
                "INSERT OR IGNORE INTO work.rejected VALUES (?, ?, ?, ?)", (self.tree.id, rowid, page.number, cell[2])
            )

    def insert(self, rowid: int | None, record: Record) -> bool:
        sql, fields = self._statement(record.kinds)
        values = record.values
        bindings = [values[at] for at in fields]
        if self.table.shape.rowid:
            bindings.append(rowid)
        with catching_damage() as refused:
            self.context.store.execute(sql, bindings)
        return not refused

    def supply(self, rowid: int | None, record: Record) -> bool:
        """Insert a row that comes from elsewhere."""
        if any(field.required and kind == ABSENT for field, kind in zip(self.table.fields, record.kinds, strict=True)):
            return False
        if inserted := self.insert(rowid, record):
            self.supplied.add(self.identity(rowid, record))
        return inserted

    def identity(self, rowid: int | None, record: Record) -> tuple[Value, ...]:
        return (rowid,) if self.table.has_rowids else tuple(record.values[: len(self.table.key)])

    def withdraw(self, rowid: int | None, record: Record, reason: str) -> None:
        """Move a row from the new store to the side file."""
        table, report = self.table, self.report
        if table.shape.rowid:
            self.context.store.execute(f"DELETE FROM {self.name} WHERE {quote(table.shape.rowid)} = ?", (rowid,))
        else:
            key = zip(table.fields[: len(table.key)], record.kinds, strict=False)
            terms = " AND ".join(f"{quote(field.name)} = {mark(kind)} COLLATE BINARY" for field, kind in key)
            self.context.store.execute(f"DELETE FROM {self.name} WHERE {terms}", record.values[: len(table.key)])
        self.context.rejects.add(table.name, rowid, 0, reason, record)
        self.context.affect(table, table.row(record))
        self.abridged.pop(rowid, None)
        report.rejected += 1
        if self.identity(rowid, record) in self.supplied:
            report.from_backup = max(report.from_backup - 1, 0)
        else:
            report.kept -= 1

    def _prepare(self, kinds: str) -> tuple[str, list[int]]:
        """Columns that the record lacks are not named, and so get their defaults, as they would when read."""
        places = {
            field.name: at
            for at, (field, kind) in enumerate(zip(self.table.fields, kinds, strict=False))
            if field.writable and kind != ABSENT
        }
        names = list(places)
        marks = [mark(kinds[at]) for at in places.values()]
        if self.table.shape.rowid:
            names, marks = [*names, self.table.shape.rowid], [*marks, "?"]
        # OR ABORT overrides an ON CONFLICT clause, which would silently replace or skip a row.
        sql = f"INSERT OR ABORT INTO {self.name} ({name_list(names)}) VALUES ({', '.join(marks)})"
        return sql, list(places.values())

    def in_hole(self, key: Any) -> bool:
        return any(self.tree.holes_over(key, key))

    def has_rows(self, first: int, last: int) -> bool:
        if not self.table.shape.rowid:
            return False
        query = f"SELECT 1 FROM {self.name} WHERE {quote(self.table.shape.rowid)} BETWEEN ? AND ? LIMIT 1"
        return bool(value(self.context.store, query, first, last))

    def has_values(self, row: Row) -> bool:
        condition, bindings = self.table.condition(row)
        return bool(value(self.context.store, f"SELECT 1 FROM {self.name} WHERE {condition} LIMIT 1", *bindings))

    def missing(self) -> Iterator[int]:
        """The rowids known to have existed that the new table lacks. Rows may be inserted meanwhile."""
        if self.copied or not self.table.shape.rowid:
            return
        store, witnesses = self.context.store, self.witnesses
        notes = f"work.missing_{self.tree.id}"
        store.execute(f"CREATE TABLE IF NOT EXISTS {notes} (key INTEGER PRIMARY KEY); DELETE FROM {notes}")
        listed = (key for key in witnesses.unmet() if self.in_hole(key) or witnesses.unanimous(key))
        store.executemany(f"INSERT INTO {notes} VALUES (?)", ((key,) for key in listed))
        # A rejected cell that an intact index does not list is a deleted row, or has a garbled rowid.
        rejected = (
            key
            for (key,) in store.execute("SELECT key FROM work.rejected WHERE tree = ?", (self.tree.id,))
            if not self.has_rows(key, key) and (witnesses.listed(key, key) or not witnesses.any_intact)
        )
        store.executemany(f"INSERT OR IGNORE INTO {notes} VALUES (?)", ((key,) for key in rejected))
        if not witnesses.any_intact:
            partly = ((key,) for key in self._partly_listed() if not self.has_rows(key, key))
            store.executemany(f"INSERT OR IGNORE INTO {notes} VALUES (?)", partly)
        yield from (key for (key,) in store.execute(f"SELECT key FROM {notes}"))

    def _partly_listed(self) -> Iterator[int]:
        """The rowids in its intact partial indexes."""
        context = self.context
        for _, name, _, _, partial in rows(context.store, f"PRAGMA main.index_list({quote(self.table.name)})"):
            tree = context.index_trees.get(name)
            for payload in filter(None, context.survey.in_order(tree)) if partial and tree and tree.intact else ():
                if (entry := decode(payload, len(payload))) and isinstance(rowid := entry.values[-1], int):
                    yield rowid

    def remains(self, rowid: int) -> dict[str, object]:
        """The values that are left of a missing row: in its indexes, and before the cut."""
        row: dict[str, object] = {}
        survey = self.context.survey
        query = "SELECT page, start FROM work.rejected WHERE tree = ? AND key = ?"
        for number, start in rows(self.context.store, query, self.tree.id, rowid):
            if page := survey.image.page(number):
                records = (survey.read(self.tree, page, cell)[0] for cell in page.cells if cell[2] == start)
                row = next((self.table.row(r) for r in records if r and self.table.fits(r)), {})
        return row | self.table.row(self.witnesses.remains(rowid))

    def is_counted(self) -> bool:
        """Whether an intact index says which rows there should be."""
        if self.copied:
            return bool(self._indexes)
        return self.witnesses.list_every_row()

    def note_disputes(self) -> None:
        if self.copied:
            return
        for rowid in self.witnesses.disputed():
            self.context.doubt(f"rows of {self.table.name} differ from their index entries, and either may be wrong")
            self.context.affect(self.table, self.table.row(self.witnesses.remains(rowid)))

"""The new database. Trees that are intact go in page for page; the others start empty, to be filled row by row."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from maintd.base import files
from maintd.model import Definition
from maintd.salvage import graft, sequences
from maintd.salvage.backup import Backup
from maintd.salvage.plan import STATISTICS, Plan
from maintd.sqlite import integrity, raw, standins
from maintd.sqlite.connection import Connection, column, open_scratch, quote, transaction
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.btree import Cell
from maintd.sqlite.pages.master import ENCODINGS
from maintd.sqlite.pages.mount import SCHEMA_FORMAT
from maintd.sqlite.pages.tree import Tree
from maintd.sqlite.pagewriter import LARGEST_ROOT, first_page
from maintd.sqlite.schema import OURS, surgery

PROGRESS_OPS = 100_000
USER_VERSION, INCREMENTAL_VACUUM, APPLICATION_ID = 60, 64, 68
_FORMAT, _CACHE_SIZE, _ENCODING = 44, 48, 56
_UNREADABLE = "disk image is malformed"
_ANY = f"{OURS}any"
"""Under this name, any tree can be written to without regard to what its records mean."""
_ANY_INDEX = Definition("table", _ANY, _ANY, f"CREATE TABLE {_ANY} (k PRIMARY KEY) WITHOUT ROWID")
_ANY_TABLE = Definition("table", _ANY, _ANY, f"CREATE TABLE {_ANY} (a, b)")
_OWN_TABLES = {sequences.NAME: "name,seq", **STATISTICS}


class Store:
    def __init__(self, path: Path, plan: Plan, backup: Backup) -> None:
        self.path, self._plan = path, plan
        self._control = plan.survey.control
        self._models = plan.catalog.models
        self._first_page = _first_page(plan, backup)
        self._own = [
            Definition("table", name, name, f"CREATE TABLE {name}({columns})")
            for name, columns in _OWN_TABLES.items()
            if name in plan.others
        ]
        self.roots: dict[str, int] = {}
        self.grafted: dict[str, int] = {}
        """The trees that were copied, each with the number of its records."""
        self.sound: set[str] = set()
        """The tables that were copied with all their indexes, and that SQLite finds in step with them."""

    def lay_out(self) -> None:
        """A tree can be intact and still hold what is wrong. It is then left out of a second attempt."""
        self._graft(())
        if suspects := self._examine():
            self._graft(suspects)

    def _graft(self, suspects: Collection[str]) -> None:
        plan, wanted = self._plan, dict[str, Tree]()
        self.sound = set()
        for name, model in self._models.items():
            table, tree = plan.trees[name]
            if not tree.intact or name in suspects or name.lower() in plan.catalog.borrowed:
                continue
            indexes = {d.name: found for d in model.indexes if (found := plan.others.get(d.name)) and found.intact}
            # With part of the schema gone, SQLite could pass a table without having seen its indexes.
            if plan.master.intact and len(indexes) == len(model.indexes):
                wanted |= {name: tree, **indexes}
                self.sound.add(name)
            elif table.has_rowids and _records_fit(plan, tree):
                wanted[name] = tree
        wanted |= {d.name: plan.others[d.name] for d in self._own if plan.others[d.name].intact}
        wanted = {name: tree for name, tree in wanted.items() if name not in suspects}

        raw.remove(self.path)
        with files.create(self.path) as file:
            file.write(self._first_page)
        self._control.step("Copying pages", sum(len(tree.pages) for tree in wanted.values()))
        with graft.writing(self.path) as writer:
            for definition in self._definitions(self._models):
                is_table = definition.type == "table" and (
                    definition.name in _OWN_TABLES or plan.trees[definition.name][0].has_rowids
                )
                self.roots[definition.name] = writer.add_root(is_table=is_table)
            image = plan.survey.image
            self.grafted = {
                name: graft.copy_tree(writer, self.roots[name], image, tree.root, self._control)
                for name, tree in wanted.items()
            }

    def _examine(self) -> set[str]:
        self._control.step("Checking the copied tables")
        definitions = self._definitions([name for name in self._models if name in self.sound])
        with closing(self._open()) as db:
            self._define(db, definitions)
            findings = integrity.examine(db, stock=self._plan.catalog.app.stock).findings
            blamed = {finding.name for finding in findings}
            if any(_UNREADABLE in finding.detail for finding in findings):  # SQLite does not say of which table
                blamed.update(d.name for d in definitions if d.type == "table" and _is_unreadable(db, d.name))
        tables = {d.name: d.table if d.type == "index" else d.name for d in definitions}
        names = {name.lower(): name for name in self.grafted}
        return {names[table] for name in blamed if (table := tables.get(name, "").lower()) in names}

    def _definitions(self, tables: Iterable[str], *, obedient: bool = False) -> list[Definition]:
        found = []
        for name in tables:
            model = self._models[name]
            definition = model.definition
            if obedient and name not in self.sound:
                fields = self._plan.trees[name][0].fields if name in self._plan.hints.breaches else ()
                untyped = [field.name for field in fields if field.writable]
                sql = model.obedient(keep_not_null=self._plan.catalog.app.stock, untyped=untyped)
                definition = Definition("table", name, name, sql)
            found += [definition, *model.indexes]
        return found + self._own

    def _define(self, db: Connection, definitions: list[Definition], roots: Mapping[str, int] | None = None) -> None:
        """Make this the whole schema. The trees stay as they are."""
        rows = [(d.type, d.name, d.table, (roots or self.roots)[d.name], d.sql or None) for d in definitions]
        with transaction(db), surgery(db):
            db.execute("DELETE FROM main.sqlite_master")
            db.executemany("INSERT INTO main.sqlite_master VALUES (?, ?, ?, ?, ?)", rows)

    def _open(self) -> Connection:
        db = open_scratch(self.path)
        db.set_progress_handler(self._control.stop.is_set, PROGRESS_OPS)
        db.execute("PRAGMA foreign_keys=OFF; PRAGMA ignore_check_constraints=ON")
        return db

    @contextmanager
    def filling(self) -> Iterator[Connection]:
        """With `work` attached, for notes.

        Stand-ins take the place of the application's collations and functions. The trees that rest on them come
        out wrong, and must be replaced in `finish`.
        """
        work = self.path.with_name(f"{self.path.name}.work")
        raw.remove(work)
        files.create(work).close()
        try:
            with closing(self._open()) as db:
                db.collation_needed(_lend_any_order)
                self._define(db, self._definitions(self._models, obedient=True))
                for name in (name for name in self._models if name not in self.sound):
                    standins.execute(db, f"EXPLAIN INSERT INTO main.{quote(name)} DEFAULT VALUES", lenient=True)
                db.execute("ATTACH ? AS work", (work.absolute().as_uri(),))
                db.execute(
                    """PRAGMA work.synchronous=OFF; PRAGMA work.cache_size=-32000;
                    CREATE TABLE work.rejected (tree, key, page, start, PRIMARY KEY (tree, key)) WITHOUT ROWID;
                    CREATE TABLE work.spans (tree, low, high, PRIMARY KEY (tree, low)) WITHOUT ROWID"""
                )
                yield db
        finally:
            raw.remove(work)

    def finish(
        self, replaced: Mapping[str, list[bytes]], long_rows: Mapping[str, Collection[tuple[int, Cell]]]
    ) -> None:
        """Give some trees other records, the abridged rows their own, and every table its own definition."""
        with closing(self._open()) as db:
            for name in replaced:
                self._define(db, [_ANY_INDEX], {_ANY: self.roots[name]})
                db.execute(f"DELETE FROM {_ANY}")
            for name, cells in long_rows.items():
                self._define(db, [_ANY_TABLE], {_ANY: self.roots[name]})
                blanks = ((rowid, *_blank(size)) for _, (rowid, size, *_) in cells)
                db.executemany(f"REPLACE INTO {_ANY} (rowid, a, b) VALUES (?, ?, zeroblob(?))", blanks)
            self._define(db, self._definitions(self._models))
        with graft.writing(self.path) as writer:
            for name, payloads in replaced.items():
                writer.fill_index(self.roots[name], payloads)
            for name, cells in long_rows.items():
                for page, cell in cells:
                    graft.copy_record(writer, self.roots[name], self._plan.survey.image, page, cell, self._control)

    def add_checksums(self) -> None:
        with graft.writing(self.path) as writer:
            graft.add_checksums(writer, self._control)


def _is_unreadable(db: Connection, table: str) -> bool:
    with catching_damage():
        return any(_UNREADABLE in line for line in column(db, f"PRAGMA main.integrity_check({quote(table)})"))
    return True


def _blank(size: int) -> tuple[int | None, int]:
    """A first value and the length of a blob, which make a record of that size. SQLite streams such a blob."""
    return next(
        (first, length)
        for first, width in ((None, 0), (2, 1))
        for length in range(size - 8, size)
        if 2 + -(-(2 * length + 12).bit_length() // 7) + width + length == size
    )


def _lend_any_order(db: Connection, collation: str) -> None:
    if collation.upper() not in standins.BUILT_IN_COLLATIONS:
        db.create_collation(collation, lambda one, other: (one > other) - (one < other))


def _records_fit(plan: Plan, tree: Tree) -> bool:
    survey = plan.survey
    assert tree.fits
    for page in filter(None, map(survey.image.page, tree.pages)):
        survey.control.check()
        if not all((record := survey.outline(page, cell)) and tree.fits(record) for cell in page.cells):
            return False
    return True


def _first_page(plan: Plan, backup: Backup) -> bytes:
    """Of an empty database with the damaged one's settings. Without a header, those come from the backup."""
    source, auto_vacuum = plan.survey.image, plan.survey.auto_vacuum
    if source.header:
        known = source.header.data
    else:
        known = raw.Header.of(backup.path).data if backup.connection and backup.path else bytes(raw.HEADER_BYTES)
    fields = {at: btree.u32(known, at) for at in (_FORMAT, _CACHE_SIZE, USER_VERSION, APPLICATION_ID)}
    if not 1 <= fields[_FORMAT] <= SCHEMA_FORMAT:
        fields[_FORMAT] = SCHEMA_FORMAT
    is_full = btree.u32(known, LARGEST_ROOT) and not btree.u32(known, INCREMENTAL_VACUUM)
    fields |= {
        LARGEST_ROOT: auto_vacuum,
        INCREMENTAL_VACUUM: auto_vacuum and not is_full,
        _ENCODING: ENCODINGS.index(plan.master.encoding or ENCODINGS[0]) + 1,
    }
    return first_page(source.page_size, source.usable, fields)

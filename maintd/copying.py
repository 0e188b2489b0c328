"""One consistent copy of a database: page for page, slim without the search indexes, or only what is to be pruned."""

import os
from contextlib import closing
from pathlib import Path

from maintd.apps.layout import Layout
from maintd.base import files
from maintd.errors import DeferredError
from maintd.model import Definition
from maintd.rows.retention import BACKUP, Retention
from maintd.sqlite import leftovers, reserved, skeleton, wiping
from maintd.sqlite.connection import (
    Connection,
    attached,
    cap_growth,
    column,
    literal,
    open_frozen,
    open_scratch,
    quote,
    transaction,
    value,
)
from maintd.sqlite.database import Database
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import CREATION_ORDER, Schema, Shape, define, is_virtual, name_list

HEADER_PRAGMAS = ("page_size", "auto_vacuum", "application_id", "user_version")
STATISTICS = ("sqlite_stat1", "sqlite_stat4")


def copy_pages(db: Database, out: Path) -> None:
    """The open read transaction keeps the copy from starting over at each of the application's commits."""
    with (
        closing(open_scratch(out, like=db.path)) as copy,
        db.read() as reader,
        db.long_read(reader, "copying the database") as stall,
    ):
        page_size, pages = value(reader, "PRAGMA page_size"), value(reader, "PRAGMA page_count")
        files.need_space(out.parent, page_size * pages, "a copy of the database")
        db.control.step("copying", pages)
        step, gentle = files.FLUSH_BYTES // page_size, db.wal and not db.private
        with out.open("rb") as file, copy.backup("main", reader, "main") as backup:
            while not backup.step(step):
                stall.check()
                db.control.advance(step)
                if gentle:  # in rollback-journal mode, speed matters more: the application is waiting
                    os.fsync(file.fileno())
    with closing(open_scratch(out)) as copy:
        value(copy, "PRAGMA journal_mode=DELETE")
        for kind, name in leftovers.find(copy):
            copy.execute(f"DROP {kind} {quote(name)}")


def drop_deleted_text(db: Database, layout: Layout, copy_path: Path) -> None:
    """From a copy of pages that have passed their check. It stays in free space, and in an index until a merge.

    An index that cannot be merged stays as it is: that is no reason to go without a backup.
    """
    if reserved.against_writing(copy_path):
        return
    db.control.step("dropping deleted text")
    with closing(open_scratch(copy_path)) as copy, db.stalling(copy, "merging", None):
        cap_growth(copy, copy_path)
        for index in left_out(layout):
            with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED, Fault.FULL), transaction(copy):
                index.prepare_merge(copy, wiping=True)
                copy.execute(f"INSERT INTO {quote(index.name)} ({quote(index.name)}) VALUES ('optimize')")
    wiping.wipe_unused(copy_path, db.control)


def left_out(layout: Layout) -> list[SearchIndex]:
    return [index for index in layout.indexes if index.derived and not index.left_alone]


def copy_rows(db: Database, layout: Layout, out: Path) -> None:
    """Values never pass through Python, so every byte of them is kept."""
    omitted = [definition for index in left_out(layout) for definition in index.objects(layout.schema)]
    schema = layout.stored.minus(omitted)
    with db.read() as reader:
        copy = start_like(reader, out)
    db.control.step("copying", len(schema.tables))
    with closing(copy):
        with (
            attached(copy, db.path, "live", frozen=False),
            db.long_read(copy, "copying the database"),
            transaction(copy),
        ):
            if Schema.read(copy, "live").definitions != layout.stored.definitions:
                raise DeferredError("The application changed its schema as the backup began.", "Try again.")
            for table in schema.tables:
                define(copy, table)
                _copy_table(copy, table.name)
                db.control.advance(1)
            _copy_internal_tables(copy)
        with db.stalling(copy, "indexing the copy", None), transaction(copy):
            for definition in sorted(schema.definitions, key=_creation_rank):
                if definition.type != "table" or is_virtual(definition):
                    define(copy, definition)


def start_like(model: Connection, out: Path) -> Connection:
    """A new scratch database with the header fields of another."""
    settings = [f"PRAGMA encoding={literal(value(model, 'PRAGMA encoding'))}"]
    settings += [f"PRAGMA {name}={value(model, f'PRAGMA main.{name}')}" for name in HEADER_PRAGMAS]
    copy = open_scratch(out, "; ".join(settings))
    try:
        copy.execute("PRAGMA ignore_check_constraints=ON")
        cap_growth(copy, out)
    except BaseException:
        copy.close(force=True)
        raise
    return copy


def copy_planned(db: Database, retention: Retention, source: Path, out: Path) -> None:
    """A plain archive of what `retention` has planned on `source`."""
    with (
        closing(open_frozen(source)) as model,
        closing(start_like(model, out)) as archive,
        attached(archive, source, BACKUP),
        db.stalling(archive, "archiving", None),
        transaction(archive),
    ):
        skeleton.create(archive, model, Schema.read(model), retention.keys(model))
        retention.archive(archive)


def _creation_rank(definition: Definition) -> int:
    return CREATION_ORDER.index(definition.type)


def _copy_table(copy: Connection, table: str) -> None:
    # With the columns named, SQLite reads the table itself and carries over no index, which might be damaged.
    names = name_list(Shape.of(copy, table, "live").everything)
    copy.execute(
        f"INSERT OR ABORT INTO main.{quote(table)} ({names}) SELECT {names} FROM live.{quote(table)} NOT INDEXED"
    )


def _copy_internal_tables(copy: Connection) -> None:
    def present(database: str) -> set[str]:
        return set(
            column(copy, f"SELECT name FROM {database}.sqlite_master WHERE type = 'table' AND name GLOB 'sqlite_*'")
        )

    if present("live").intersection(STATISTICS):
        copy.execute("ANALYZE main.sqlite_master")  # creates the tables, empty
    for table in present("main"):
        copy.execute(f"DELETE FROM main.{table}")
        if table in present("live"):
            _copy_table(copy, table)
        elif table in STATISTICS:
            copy.execute(f"DROP TABLE main.{table}")

"""One salvage from start to finish."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from maintd import files
from maintd.control import Control
from maintd.errors import AttentionError
from maintd.model import Definition
from maintd.salvage import gaps, plan, sequences
from maintd.salvage.backup import Backup
from maintd.salvage.catalog import LEND
from maintd.salvage.loader import Loader
from maintd.salvage.orphans import Orphanage
from maintd.salvage.plan import Plan
from maintd.salvage.rejects import Rejects
from maintd.salvage.report import SalvageReport, TableReport
from maintd.salvage.site import Site
from maintd.sqlite import raw
from maintd.sqlite.connection import Connection, open_scratch, transaction
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.pages import foreign, image
from maintd.sqlite.pages.mount import mounted
from maintd.sqlite.schema import Schema

PROGRESS_OPS = 100_000
USER_VERSION, INCREMENTAL_VACUUM, APPLICATION_ID = 60, 64, 68


def salvage(
    copy: Path,
    out: Path,
    *,
    known: Sequence[Definition],
    backup: Callable[[], Path | None],
    rejects: Path,
    control: Control,
) -> SalvageReport:
    """Build `out` from a private copy of a damaged database, which is only read.

    `out` gets the application's tables and ordinary indexes; views, triggers and search indexes are left to the
    caller. It is not created if the file holds nothing, and is removed on failure. `known` lends definitions
    that are gone. `backup` is called at most once, and only if something is missing.
    """
    with image.opened(copy, control) as source, closing(Backup(backup)) as older:
        foreign_wal = foreign.is_foreign(source, control)

        def lenders() -> Iterator[Schema]:
            yield Schema(known)
            yield older.schema

        surveyed = plan.make(source.bare() if foreign_wal else source, lenders, control)
        if surveyed is None:
            return SalvageReport(Schema(known).definitions)
        try:
            report = _build(surveyed, out, older, rejects)
        except BaseException as error:
            raw.remove(out)
            if isinstance(error, SqliteError):
                control.check()
            raise
    report.foreign_wal = foreign_wal
    return report


def _build(surveyed: Plan, out: Path, backup: Backup, side_file: Path) -> SalvageReport:
    survey, catalog, encoding = surveyed.survey, surveyed.catalog, surveyed.master.encoding or "UTF-8"
    precious = {surveyed.trees[table.name][1].id for table in catalog.tables} | {0}
    precious |= {tree.id for indexes in surveyed.indexes.values() for _, tree in indexes}
    pages = sum(survey.owners.count(owner) for owner in precious)
    files.need_space(out.parent, 1.2 * pages * survey.image.page_size, "the salvaged database")

    with ExitStack() as stack:
        store = stack.enter_context(_new_store(out, surveyed, encoding, backup))
        rejects = stack.enter_context(closing(Rejects(side_file, encoding)))
        site = Site(survey, store, rejects, catalog.profile.recovery, surveyed.trees, dict.fromkeys(catalog.doubts))
        loaders = [Loader(site, *surveyed.trees[t.name], surveyed.indexes[t.name]) for t in catalog.tables]

        survey.control.step("Copying rows", sum(len(loader.tree.pages) for loader in loaders))
        # With part of the schema gone, SQLite could pass a table without having seen its indexes.
        mount = mounted(store, survey.image, encoding, "damaged") if surveyed.master.intact else nullcontext(False)
        with mount as attached:
            for loader in loaders:
                loader.load(through_sql=attached and loader.table.name.lower() not in catalog.borrowed)
        with transaction(store):
            report = _complete(surveyed, site, loaders, backup)
        # Some indexes are switched off by a note in the data, so the profile has the last word only now.
        schema = catalog.schema.plus(catalog.profile.lost_definitions(catalog.schema, store))

    report.schema = schema.definitions
    report.dropped = [d.name for d in catalog.dropped if not schema.counterpart(d) and d.type != "table"]
    report.wal = survey.image.header.wal if survey.image.header else (survey.image.log.is_wal or None)
    return report


def _complete(surveyed: Plan, site: Site, loaders: list[Loader], backup: Backup) -> SalvageReport:
    """Find the rows that the trees did not lead to, and judge the result."""
    master, control = surveyed.master, site.survey.control
    control.step("Placing orphaned pages")
    leftovers = Orphanage(site, loaders).place()
    if leftovers.shapeless and (surveyed.catalog.borrowed or not master.intact):
        raise AttentionError(f"{leftovers.shapeless:,} pages hold rows that fit no definition that maintd has.", LEND)
    # A table that vanished along with its definition would have left two pages unexplained: its own and the schema's.
    if not master.intact and leftovers.unexplained > master.reassembled:
        site.doubt("part of the schema is destroyed, and whole tables may have gone with it")
        if site.survey.image.header is None and any(loader.refilled for loader in loaders):
            site.doubt("the free list may be lost too, so rows that had been deleted may be back")
    if site.survey.image.log.stranded:
        site.doubt("the WAL is damaged, and the commits behind the damage cannot be read")

    control.step("Filling gaps")
    for loader in loaders:
        loader.note_disputes()
    gaps.fill(loaders, backup, leftovers)
    placeholders = sum(gaps.add_placeholders(loader) for loader in loaders)
    sequences.carry_over(site, surveyed.sequence, loaders, backup)

    tables = {loader.table.name: loader.report for loader in loaders}
    whole = all(table == TableReport(table.kept) for table in tables.values())
    return SalvageReport(
        [],
        tables=tables,
        affected_sessions=sorted(site.sessions),
        placeholders=placeholders,
        lossless=whole and not (site.doubts or leftovers.unplaced),
        survivors=sum(table.kept for table in tables.values()),
        unplaced=leftovers.unplaced,
        doubts=list(site.doubts),
    )


@contextmanager
def _new_store(out: Path, surveyed: Plan, encoding: str, backup: Backup) -> Iterator[Connection]:
    """Empty tables with their indexes in place, so that a row that breaks one is turned away alone."""
    source = surveyed.survey.image
    if source.header:
        version, application = (_signed(source.field(at)) for at in (USER_VERSION, APPLICATION_ID))
        vacuum = surveyed.survey.auto_vacuum + (surveyed.survey.auto_vacuum and source.field(INCREMENTAL_VACUUM) > 0)
    else:
        version, application = backup.pragma("user_version"), backup.pragma("application_id")
        vacuum = surveyed.survey.auto_vacuum and (backup.pragma("auto_vacuum") or 2)

    work = out.with_name(f"{out.name}.work")
    raw.remove(work)
    files.create(work).close()
    try:
        with closing(open_scratch(out)) as store:
            store.set_progress_handler(surveyed.survey.control.stop.is_set, PROGRESS_OPS)
            store.execute(
                f"""PRAGMA page_size={source.page_size}; PRAGMA encoding='{encoding}'; PRAGMA auto_vacuum={vacuum:d};
                PRAGMA user_version={version}; PRAGMA application_id={application}; PRAGMA foreign_keys=OFF"""
            )
            with transaction(store):
                for definition in surveyed.catalog.created:
                    store.execute(definition.sql)
            store.execute("ATTACH ? AS work", (work.absolute().as_uri(),))
            store.execute(
                """PRAGMA work.synchronous=OFF; PRAGMA work.cache_size=-32000;
                CREATE TABLE work.rejected (tree, key, page, start, PRIMARY KEY (tree, key)) WITHOUT ROWID;
                CREATE TABLE work.spans (tree, low, high, PRIMARY KEY (tree, low)) WITHOUT ROWID"""
            )
            yield store
    finally:
        raw.remove(work)


def _signed(field: int) -> int:
    return field - (field >> 31 << 32)

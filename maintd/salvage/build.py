"""One salvage from start to finish."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from maintd.base import files
from maintd.control import Control
from maintd.errors import AttentionError, MaintdError
from maintd.model import Definition
from maintd.salvage import gaps, habits, plan, sequences, virtual
from maintd.salvage.backup import Backup
from maintd.salvage.context import Context
from maintd.salvage.definitions import LEND
from maintd.salvage.hints import Hints
from maintd.salvage.loader import Loader
from maintd.salvage.models import index_columns
from maintd.salvage.orders import Orders, has_foreign_order
from maintd.salvage.orphans import Leftovers, Orphanage
from maintd.salvage.plan import Plan
from maintd.salvage.rejects import Rejects
from maintd.salvage.report import SalvageReport
from maintd.salvage.store import Store
from maintd.sqlite import raw, reserved, sqltext
from maintd.sqlite.connection import Connection, transaction
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.pages import btree, foreign, image
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree
from maintd.sqlite.schema import Schema


def salvage(
    copy: Path,
    out: Path,
    *,
    known: Sequence[Definition],
    backup: Callable[[], Path | None],
    rejects: Path,
    control: Control,
    hints: Hints | None = None,
) -> SalvageReport:
    """Build `out` from a private copy of a damaged database, which is only read.

    `out` gets the application's tables and ordinary indexes; views, triggers and virtual tables are left to the
    caller. It is not created if the file holds nothing, and is removed on failure. `known` lends definitions
    that are gone. `backup` is called at most once, and only if something is missing.
    """
    hints = hints or Hints()
    with image.opened(copy, control) as source, closing(Backup(backup, hints.backup_is_point)) as older:
        foreign_wal = foreign.is_foreign(source, control)

        def lenders() -> Iterator[Schema]:
            yield Schema(known)
            yield older.schema

        pages = source.bare() if foreign_wal else source
        _heed_reserved_bytes(pages)
        surveyed = plan.make(pages, lenders, control, hints)
        if surveyed and (as_data := habits.against_reproducing(surveyed)):
            surveyed = plan.make(
                pages, lenders, control, replace(hints, unreproducible={**hints.unreproducible, **as_data})
            )
        if surveyed is None:
            return SalvageReport(Schema(known).definitions)
        try:
            report = _build(surveyed, out, older, rejects)
        except BaseException as error:
            raw.remove(out)
            if isinstance(error, SqliteError):
                control.check()
            if isinstance(error, MemoryError) or (isinstance(error, SqliteError) and "out of memory" in str(error)):
                raise MaintdError(
                    "Salvage ran out of memory. A long row that is cut, indexed or taken from the backup needs "
                    "three times its size. No row has been changed.",
                    "Run `maintd repair` with more memory, or `maintd restore`.",
                ) from None
            raise
    report.foreign_wal = foreign_wal
    return report


def _heed_reserved_bytes(source: Image) -> None:
    use = source.reserved_use()
    if use is reserved.Use.UNKNOWN:
        raise AttentionError(
            "An extension that maintd lacks keeps data of its own at the end of every page, which salvage cannot make.",
            "Run `maintd restore`.",
        )
    source.verifying = use is reserved.Use.CHECKSUMS


def _build(surveyed: Plan, out: Path, backup: Backup, side_file: Path) -> SalvageReport:
    survey, catalog, encoding = surveyed.survey, surveyed.catalog, surveyed.master.encoding or "UTF-8"
    precious = {surveyed.trees[table.name][1].id for table in catalog.tables} | {0}
    precious |= {tree.id for tree in surveyed.others.values()}
    pages = sum(owner in precious for owner in survey.owners)
    files.need_space(out.parent, 1.2 * pages * survey.image.page_size, "the salvaged database")

    store = Store(out, surveyed, backup)
    store.lay_out()
    with store.filling() as db, closing(Rejects(side_file, encoding)) as rejects:
        context = Context(survey, db, rejects, catalog.app.recovery, surveyed.trees, dict.fromkeys(catalog.doubts))
        context.index_trees = surveyed.others
        loaders = [Loader(context, *surveyed.trees[t.name], surveyed.indexes[t.name]) for t in catalog.tables]
        survey.control.step("Copying rows", sum(len(loader.tree.pages) for loader in loaders))
        for loader in loaders:
            name = loader.table.name
            if name in store.grafted and loader.adopt(store.grafted[name], sound=name in store.sound):
                survey.control.advance(len(loader.tree.pages))
            else:
                loader.unread = _unread_fields(surveyed, loader, db)
                loader.load()
            if has_foreign_order(surveyed, loader):
                context.foreign_orders.add(name)
        with transaction(db):
            leftovers, placeholders = _complete(surveyed, context, loaders, backup)
            sequences.carry_over(context, surveyed.sequence, loaders, backup, grafted=sequences.NAME in store.grafted)
        replaced: dict[str, list[bytes]] = {}
        for loader in (loader for loader in loaders if loader.table.name not in store.sound):
            replaced |= Orders(surveyed, store, loader, backup).replacements()
        tables = virtual.mend(surveyed, context, loaders, backup)
        # Some indexes are switched off by a note in the data, so the profile has the last word only now.
        schema = catalog.schema.plus(catalog.app.lost_definitions(catalog.schema, db))
    store.finish(replaced, {loader.table.name: loader.abridged.values() for loader in loaders if loader.abridged})
    if survey.image.verifying:
        store.add_checksums()

    return SalvageReport(
        schema.definitions,
        wal=survey.image.header.wal if survey.image.header else (survey.image.log.is_wal or None),
        tables=tables,
        affected_sessions=sorted(context.sessions),
        placeholders=placeholders,
        dropped=[d.name for d in catalog.dropped if not schema.counterpart(d) and d.type != "table"],
        lossless=all(table.whole for table in tables.values()) and not (context.doubts or leftovers.unplaced),
        survivors=sum(table.kept for table in tables.values()),
        unplaced=leftovers.unplaced,
        doubts=list(context.doubts),
        search_settings=habits.settings(surveyed),
    )


def _unread_fields(surveyed: Plan, loader: Loader, db: Connection) -> set[int]:
    """Those that no index holds. None of a table from which salvage itself may have to build a search index."""
    table, catalog = loader.table, surveyed.catalog
    built_here = (index for index in catalog.searches if index.shadows[-1] in catalog.models)
    sources = {(index.option("content") or f"{index.name}_content").lower() for index in built_here}
    if not table.shape.rowid or table.name.lower() in sources:
        return set()
    model = catalog.models[table.name]
    read = {name for ordering in model.orderings.values() for name in ordering.columns}
    for index in model.indexes:
        read.update(filter(None, index_columns(db, index.name)), (t.name for t in sqltext.tokenize(index.sql)))
    read = {name.lower() for name in read}
    return {at for at, field in enumerate(table.fields) if field.name.lower() not in read}


def _complete(surveyed: Plan, context: Context, loaders: list[Loader], backup: Backup) -> tuple[Leftovers, int]:
    """Find the rows that the trees did not lead to. The number is that of the placeholders."""
    master, control = surveyed.master, context.survey.control
    control.step("Placing orphaned pages")
    leftovers = Orphanage(context, loaders, _under_second_definitions(surveyed)).place()
    if leftovers.shapeless and (surveyed.catalog.borrowed or not master.intact):
        raise AttentionError(f"{leftovers.shapeless:,} pages hold rows that fit no definition that maintd has.", LEND)
    # A table that vanished along with its definition would have left two pages unexplained: its own and the schema's.
    if not master.intact and leftovers.unexplained > master.reassembled:
        context.doubt("part of the schema is destroyed, and whole tables may have gone with it")
        if context.survey.image.header is None and any(loader.refilled for loader in loaders):
            context.doubt("the free list may be lost too, so rows that had been deleted may be back")
    if context.survey.image.log.stranded:
        context.doubt("the WAL is damaged, and the commits behind the damage cannot be read")

    for page in filter(None, map(context.survey.image.unverified, sorted(context.survey.image.failed_checksums))):
        for cell in page.cells if page.kind == btree.TABLE_LEAF else ():
            context.rejects.add(None, cell[0], page.number, "fails its checksum", context.survey.outline(page, cell))
            leftovers.unplaced += 1

    control.step("Filling gaps")
    for loader in loaders:
        gaps.settle_disputes(loader, backup)
        loader.note_disputes()
    gaps.fill(loaders, backup, leftovers)
    return leftovers, sum(gaps.add_placeholders(loader) for loader in loaders)


def _under_second_definitions(surveyed: Plan) -> set[int]:
    pages: set[int] = set()
    for row in surveyed.master.rows:
        first = surveyed.catalog.roots.get(row.definition.name.lower(), row.root_page)
        if row.definition.type == "table" and row.root_page not in (0, first):
            aside = Survey(surveyed.survey.image, surveyed.survey.control)
            pages.update(aside.walk(Tree(row.root_page, is_table=None)).pages)
    return pages

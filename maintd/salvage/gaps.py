"""Filling what is missing: from the backup where the row is known to have still existed, then with stand-ins.

A backup also holds the rows that were deleted after it was made, so being in it is no evidence.
"""

from maintd.apps.recovery import Row
from maintd.salvage import keys
from maintd.salvage.backup import Backup, read_records
from maintd.salvage.loader import Loader
from maintd.salvage.orphans import Leftovers
from maintd.salvage.record_layout import ABSENT
from maintd.sqlite.connection import column, quote, rows, value
from maintd.sqlite.pages.record import Record
from maintd.sqlite.pages.tree import Hole

SMALLEST, LARGEST = -(2**63), 2**63 - 1
NEIGHBOURS = 8
_OUTVOTED = "its index and the backup have another version"

Parent = tuple[Loader, dict[str, str]]
"""A table that a foreign key points to, and for each of its columns the child's."""


def fill(loaders: list[Loader], backup: Backup, leftovers: Leftovers) -> None:
    """Parents first, since a row that they do not get back is evidence against its children."""
    by_name = {loader.table.name.lower(): loader for loader in loaders}
    parents = {loader: _parents(loader, by_name) for loader in loaders if not loader.copied}
    waiting = list(parents)
    while waiting:
        ready = (loader for loader in waiting if not any(parent in waiting for parent, _ in parents[loader]))
        loader = next(ready, waiting[0])
        _fill_table(loader, backup, leftovers, [parent for parent in parents[loader] if parent[0] not in waiting])
        waiting.remove(loader)


def settle_disputes(loader: Loader, backup: Backup) -> None:
    """Where a row differs from its index entries and the backup has their values, the row is the damaged one."""
    for rowid in [] if loader.copied else sorted(set(loader.witnesses.disputed())):
        old = next((record for _, record in list(backup.records(loader.table, (rowid, rowid)))), None)
        if old and ABSENT not in old.kinds and loader.witnesses.all_agree(rowid, old):
            ((_, record),) = read_records(loader.context.store, "main", loader.table, span=(rowid, rowid))
            loader.withdraw(rowid, record, _OUTVOTED)
            loader.report.lost += not _restore(loader, rowid, old)


def _parents(child: Loader, loaders: dict[str, Loader]) -> list[Parent]:
    found: dict[int, Parent] = {}
    query = f"PRAGMA main.foreign_key_list({quote(child.table.name)})"
    for number, part, name, own, theirs, *_ in rows(child.context.store, query):
        if (parent := loaders.get(name.lower())) and parent is not child:
            named = [field.name for field in parent.table.fields if field.name.lower() == (theirs or "").lower()]
            for target in named if theirs else parent.table.shape.primary_key[part : part + 1]:
                found.setdefault(number, (parent, {}))[1][target] = own
    return list(found.values())


def _went_with_its_parent(row: Row, parents: list[Parent], backup: Backup) -> bool:
    for parent, columns in parents:
        key = {target: row.get(own) for target, own in columns.items()}
        if not parent.has_values(key) and list(backup.records(parent.table, equal=key)):
            return True
    return False


def _fill_table(loader: Loader, backup: Backup, leftovers: Leftovers, parents: list[Parent]) -> None:
    """Also counts what stays lost."""
    context, table, report = loader.context, loader.table, loader.report
    holes = [] if loader.is_counted() else _open_holes(loader, leftovers)
    report.maybe_more_lost = bool(holes)
    for rowid in loader.missing():
        context.survey.control.check()
        remains = loader.remains(rowid)
        context.affect(table, remains)
        old = _old_version(loader, backup, rowid, remains)
        if old and _restore(loader, rowid, old):
            continue
        stand_in = context.recovery.rebuild(table.name, rowid, remains, context.find)
        if stand_in and loader.supply(rowid, table.record(stand_in)):
            report.rebuilt += 1
        else:
            report.lost += 1
    holes = [hole for hole in holes if _is_lost_page(loader, hole, leftovers)]
    if table.has_rowids:
        for hole in holes:
            _fill_rowids(loader, backup, hole, parents)
    else:
        _fill_keys(loader, backup, holes, parents)


def _is_lost_page(loader: Loader, hole: Hole, leftovers: Leftovers) -> bool:
    if not hole.page:
        # A table whose root is unknown may simply have been empty.
        return not leftovers.empty_roots
    # What a damaged page that is still there does not show was as likely deleted as lost.
    survey = loader.context.survey
    page = survey.image.page(hole.page)
    return survey.owner(hole.page) != loader.tree.id or page is None or page.sound


def _open_holes(loader: Loader, leftovers: Leftovers) -> list[Hole]:
    """Those that may have held rows that were not found.

    With every page of the file accounted for, a destroyed page whose place orphans have taken was their
    parent, and only in a table without rowids does a parent hold rows.
    """
    if leftovers.unexplained:
        return loader.tree.holes
    survey, tree = loader.context.survey, loader.tree
    return [
        hole
        for hole in tree.holes
        if hole.page
        and not (hole in loader.refilled and (loader.table.has_rowids or survey.owner(hole.page) == tree.id))
    ]


def _old_version(loader: Loader, backup: Backup, rowid: int, remains: dict[str, object]) -> Record | None:
    """Only AUTOINCREMENT makes a rowid mean the same row for ever. Others are reused, and moved by VACUUM."""
    table, witnesses = loader.table, loader.witnesses
    if table.shape.hidden_rowid:
        for index in (index for index in table.indexes if index.unique and None not in index.fields):
            key = {table.fields[at].name: remains.get(table.fields[at].name) for at in index.fields if at is not None}
            if None not in key.values():
                return next((record for _, record in list(backup.records(table, equal=key))), None)
    for _, record in list(backup.records(table, (rowid, rowid))):
        if not witnesses.listed(rowid, rowid):
            return None if witnesses.refute(record) else record
        if table.autoincrement or witnesses.agree(rowid, record):
            return record
    return None


def _restore(loader: Loader, rowid: int | None, record: Record) -> bool:
    if inserted := loader.supply(rowid, record):
        loader.report.from_backup += 1
        loader.context.affect(loader.table, loader.table.row(record))
    return inserted


def _fill_rowids(loader: Loader, backup: Backup, hole: Hole, parents: list[Parent]) -> None:
    witnesses = loader.witnesses
    if not loader.table.shape.rowid or (hole in loader.refilled and not (witnesses.all or backup.knows_deletions)):
        # Nothing tells the rows of a lost page from those deleted between two surviving pages.
        return
    span = (SMALLEST if hole.low is None else min(hole.low, LARGEST), LARGEST if hole.high is None else hole.high)
    if loader.table.shape.hidden_rowid and _renumbered(loader, backup, span):
        return
    below = "SELECT high FROM work.spans WHERE tree = ? AND low <= ? ORDER BY low DESC LIMIT 1"
    for rowid, record in backup.records(loader.table, span):
        assert rowid is not None
        loader.context.survey.control.check()
        if loader.has_rows(rowid, rowid) or witnesses.listed(rowid, rowid) or witnesses.refute(record):
            continue
        adopted_to = value(loader.context.store, below, loader.tree.id, rowid)
        on_lost_page = adopted_to is None or adopted_to < rowid
        if on_lost_page and not _went_with_its_parent(loader.table.row(record), parents, backup):
            _restore(loader, rowid, record)


def _renumbered(loader: Loader, backup: Backup, span: tuple[int, int]) -> bool:
    """Whether a VACUUM may have moved the rowids since the backup: no row near the hole is the same in both."""
    rowid = quote(loader.table.shape.rowid or "")
    near = f"SELECT {rowid} FROM {loader.name} WHERE {rowid} {{}} ? ORDER BY 1 {{}} LIMIT {NEIGHBOURS}"
    neighbours = column(loader.context.store, near.format("<", "DESC"), span[0])
    neighbours += column(loader.context.store, near.format(">", "ASC"), span[1])
    same = [
        all(kind == ABSENT or then == now for kind, then, now in zip(old.kinds, old.values, new.values, strict=False))
        for key in neighbours
        if (new := loader.context.survey.find(loader.tree, key))
        for _, old in backup.records(loader.table, (key, key))
    ]
    return bool(same) and not any(same)


def _fill_keys(loader: Loader, backup: Backup, holes: list[Hole], parents: list[Parent]) -> None:
    """An index says best which rows there were. One that lacks a row of the table may be out of date itself."""
    table, report, listings = loader.table, loader.report, keys.listings(loader)
    if listings:
        _settle_keyed_disputes(loader, backup, listings)
        present, listed = keys.present(loader), set.intersection(*map(set, listings))
        missing = listed - present
        for _, record in backup.records(table) if missing else ():
            loader.context.survey.control.check()
            if loader.identity(None, record) in missing:
                _restore(loader, None, record)
        unmet = len(missing - loader.supplied)
        if listed >= present:
            report.lost, report.maybe_more_lost = unmet, False
            return
        report.lost = max(report.lost, unmet)
    for record in keys.in_gaps(loader, backup) if holes else ():
        if not _went_with_its_parent(table.row(record), parents, backup):
            _restore(loader, None, record)


def _settle_keyed_disputes(loader: Loader, backup: Backup, listings: list[keys.Listing]) -> None:
    """As `settle_disputes`, for a table without rowids."""

    def is_as_listed(record: Record) -> bool:
        entries = (listing.get(loader.identity(None, record), {}) for listing in listings)
        return all(record.values[at] == value for entry in entries for at, value in entry.items())

    found = (record for _, record in read_records(loader.context.store, "main", loader.table))
    disputed = {loader.identity(None, record): record for record in found if not is_as_listed(record)}
    for _, old in backup.records(loader.table) if disputed else ():
        if ABSENT not in old.kinds and is_as_listed(old) and (record := disputed.pop(loader.identity(None, old), None)):
            loader.withdraw(None, record, _OUTVOTED)
            _restore(loader, None, old)
    if disputed:
        loader.context.doubt(f"rows of {loader.table.name} differ from their index entries, and either may be wrong")


def add_placeholders(loader: Loader) -> int:
    """A reference that dangled before the damage is the application's business, so a whole table gets none."""
    context, table, count = loader.context, loader.table, 0
    if loader.report.lost or loader.report.maybe_more_lost:
        for row in context.recovery.placeholders(table.name, context.store):
            context.affect(table, row)
            count += loader.supply(None, table.record(row))
    return count

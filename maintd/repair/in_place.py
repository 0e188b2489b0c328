"""The mild rungs, which mend the file where it lies and change none of the application's rows unasked."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from maintd import apps
from maintd.base import files
from maintd.errors import AttentionError
from maintd.health import definitions, incident
from maintd.health.doubts import BACKUP, Mismatch, versions
from maintd.model import Definition, Harm
from maintd.repair.case import Case, Rung
from maintd.repository import raw_copies
from maintd.restore import undo
from maintd.restore.writeback import require_alone
from maintd.search import mending
from maintd.sqlite import fts, integrity, raw
from maintd.sqlite.connection import attached, open_reader, quote, value, without_triggers
from maintd.sqlite.faults import Catching, Fault, catching_damage
from maintd.sqlite.pages import wal_is_foreign
from maintd.sqlite.schema import MasterRow, Schema, master_rows, surgery, tolerating

REINDEX_ROWS_PER_S = 500_000


def _has_foreign_wal(case: Case) -> bool:
    path = case.visit.target.path
    return files.size_of(raw.sidecar(path, "-wal")) > 0 and raw.Header.of(path).valid and wal_is_foreign(path)


def _set_wal_aside(case: Case) -> None:
    visit, path = case.visit, case.visit.target.path
    require_alone(visit)
    with raw.alone_with(path):
        if not wal_is_foreign(path):
            return
        # A WAL is set aside, never just deleted, and the incident's copy may be older than this one.
        kept = incident.kept_copy(visit)
        if not (kept and raw.same(path, Path(kept))):
            case.figures["raw_copy"] = kept = str(raw_copies.keep(visit.repository, "damaged"))
            if not case.options.no_backup:
                undo.offer(visit, "repair", kept)
        for suffix in ("-shm", "-wal"):
            raw.sidecar(path, suffix).unlink(missing_ok=True)
        files.sync(path.parent)


def _master(case: Case) -> list[MasterRow]:
    """The schema's rows, provided that they are what is wrong and the pages under them are sound."""
    if case.diagnosis.harms != {Harm.SCHEMA}:
        return []
    with catching_damage(), closing(open_reader(case.visit.target.path)) as reader, tolerating(reader):
        with case.visit.db.long_read(reader, "checking the database"):
            findings = integrity.check(reader)
        # The pages of a table that does not parse seem to belong to nothing.
        if all(f.harm is Harm.INDEX or (f.harm, f.name) == (Harm.PAGES, "file") for f in findings):
            return master_rows(reader)
    return []


def _spare_duplicates(case: Case) -> list[MasterRow]:
    """A second definition of one of the application's tables, on other pages, may hold rows: that is for salvage."""
    master = _master(case)
    later = definitions.duplicates(master)
    roots = {row.root_page for row in master if row not in later}
    shadows = {name for index in fts.describe(Schema(row.definition for row in master)) for name in index.shadows}
    return [
        row
        for row in later
        if row.root_page in roots or row.definition.type != "table" or row.definition.name in shadows
    ]


def _replacements(case: Case) -> dict[MasterRow, Definition | None]:
    """For each garbled row that can be mended in place: its true text, or None if it can only be removed."""
    master = _master(case)
    bad = definitions.garbled(master)
    sound = Schema(row.definition for row in master if row not in bad)
    inferred = Schema(apps.detect(sound).lost_definitions(sound))
    mended: dict[MasterRow, Definition | None] = {}
    for row in bad:
        good = case.known.counterpart(row.definition)
        # A table's text of another length has other columns, and would misread the rows.
        if good and (good.type != "table" or not row.root_page or len(good.sql) == len(row.definition.sql)):
            mended[row] = good
        elif not row.root_page:
            mended[row] = inferred.counterpart(row.definition)
    return {row: good for row, good in mended.items() if good or row.definition.type != "table"}


def _edit(case: Case, changes: dict[MasterRow, Definition | None]) -> None:
    db = case.visit.db
    with db.writer() as writer, tolerating(writer), db.slice(), surgery(writer):
        present = master_rows(writer)
        for row, good in changes.items():
            if row in present and good:
                update = "UPDATE sqlite_master SET sql = ?, tbl_name = ? WHERE rowid = ?"
                writer.execute(update, (good.sql, good.table, row.rowid))
            elif row in present:
                writer.execute("DELETE FROM sqlite_master WHERE rowid = ?", (row.rowid,))


def _deduplicate(case: Case) -> None:
    _edit(case, dict.fromkeys(_spare_duplicates(case)))


def _restore_definitions(case: Case) -> None:
    changes = _replacements(case)
    _edit(case, changes)
    for row in (row for row, good in changes.items() if good is None):
        case.figures.setdefault("dropped", []).append(row.definition.name)
        case.remarks.append(
            f"No good definition of the {row.definition.type} {row.definition.name} is known, so it was removed."
        )


def _pages_are_sound(case: Case) -> bool:
    return case.diagnosis.harms <= {Harm.SEARCH, Harm.INDEX, Harm.HISTORY} and case.visit.page_findings is not None


def _hurt(case: Case, harm: Harm) -> set[str]:
    return (
        {finding.name for finding in case.diagnosis.findings if finding.harm is harm}
        if _pages_are_sound(case)
        else set()
    )


def _reindex(case: Case) -> None:
    """Where the backup sides with the index, its entries are the last trace of the true rows: that is for salvage."""
    for name in sorted(_hurt(case, Harm.INDEX)):
        if case.comparison.is_of_keyed_table(name) and case.comparison.backup:
            continue
        if case.comparison.backup and (doubt := case.comparison.about_index(name)):
            case.remarks.append(f"The backup sided with the index {name} on these rows: {doubt}.")
            continue
        doubt = case.comparison.about_index(name, unsettled=True)
        work = f"Rebuilding the index {name}"
        with case.stalling(_reindex_s(case, name), work):
            db = case.visit.db
            with db.slice() as writer, db.stalling(writer, work, None if case.writes_fail else db.max_stall_s):
                writer.execute(f"REINDEX main.{quote(name)}")
        _note_doubt(case, doubt)


def _reindex_s(case: Case, index: str) -> float:
    """An estimate, so that work which would have to be given up is not begun again and again."""
    with case.visit.db.read() as reader:
        table = value(reader, "SELECT tbl_name FROM sqlite_master WHERE type = 'index' AND name = ?", index)
        return float(value(reader, f"SELECT count(*) FROM {quote(table)} NOT INDEXED")) / REINDEX_ROWS_PER_S


def _note_doubt(case: Case, doubt: Mismatch | None, why: str = "no backup says which is right") -> None:
    if doubt:
        case.figures.setdefault("rows_in_doubt", {})[doubt.index] = doubt.rowids[:1000]
        case.remarks.append(f"{doubt.index} had another version of these rows, and {why}: {doubt}.")


def _search_doubts(case: Case, *, unsettled: bool = False) -> list[Mismatch]:
    """An index that has lost a trigger has missed the application's edits, so it is no witness."""
    if not _hurt(case, Harm.SEARCH) or (layout := case.visit.layout()).lost:
        return []
    indexes = [index for index in mending.fitting(layout, _hurt(case, Harm.SEARCH)) if index.reproducible]
    ask = case.comparison.unsettled_in_search if unsettled else case.comparison.about_search
    return list(filter(None, map(ask, indexes)))


def _restore_rows(case: Case) -> None:
    suspects = _search_doubts(case)
    with case.visit.db.read() as reader:
        seen = {doubt.index: versions(reader, doubt) for doubt in suspects}
    # The application may have written to a row behind the first scan. The second one shows that, and `seen` all later.
    doubts = {str(doubt): doubt for doubt in _search_doubts(case) if doubt.index in seen}.values()
    for doubt in doubts:
        news = f"{doubt.index} and the backup agree with each other, and not with these rows: {doubt}."
        if not case.consents(f"{news} Take the backup's version of them?"):
            raise AttentionError(
                f"{news} The rows themselves seem to be damaged. Nothing has been changed.",
                "Run `maintd repair --allow-loss` to take the backup's version of them.",
            )
    for doubt in doubts:
        _put_back(case, doubt, seen[doubt.index])


def _put_back(case: Case, doubt: Mismatch, before: dict[int, tuple[object, ...]]) -> None:
    """A row that the application has changed or deleted since we looked is its own again."""
    db, backup = case.visit.db, case.comparison.backup
    assert backup
    with (
        Catching(Fault.CONSTRAINT) as refused,
        db.writer() as writer,
        attached(writer, backup, BACKUP),
        without_triggers(writer),
        db.slice(),
    ):
        now = versions(writer, doubt)
        doubt = replace(doubt, rowids=[id for id in doubt.rowids if now.get(id) == before.get(id)])
        case.comparison.put_back(writer, doubt)
    if refused:
        _note_doubt(case, doubt, "a constraint refuses the backup's")
    elif doubt.rowids:
        restored = case.figures.setdefault("rows_from_backup", {})
        restored[doubt.table] = [*restored.get(doubt.table, []), *doubt.rowids][:1000]
        case.remarks.append(f"These rows have the backup's version again: {doubt}.")


def _rebuild_search(case: Case) -> None:
    doubts = _search_doubts(case, unsettled=True)
    mending.mend(case.visit, _rebuildable(case))
    for doubt in doubts:
        _note_doubt(case, doubt)


def _rebuildable(case: Case) -> set[str]:
    """Not an index that has lost text of its own: a rebuild would wipe the last trace of that."""
    return _hurt(case, Harm.SEARCH) - {finding.name for finding in case.diagnosis.findings if finding.rows_affected}


def _search_fits(case: Case) -> bool:
    return bool(_rebuildable(case) and mending.fitting(case.visit.layout(), _rebuildable(case)))


RUNGS = (
    # First, because any write would checkpoint the foreign pages into the file.
    Rung("set_wal_aside", _has_foreign_wal, _set_wal_aside),
    Rung("dedup_schema", lambda case: bool(_spare_duplicates(case)), _deduplicate),
    Rung("restore_definitions", lambda case: bool(_replacements(case)), _restore_definitions),
    # Before the search indexes, whose sources may be read through these.
    Rung("reindex", lambda case: bool(_hurt(case, Harm.INDEX)), _reindex),
    Rung("restore_rows", lambda case: bool(_search_doubts(case) and case.comparison.backup), _restore_rows),
    Rung("rebuild_fts", _search_fits, _rebuild_search),
)

"""Keep each search index compact: merge one that is sound, and rebuild one that is not from its source rows."""

from maintd import gate
from maintd.apps.layout import Layout
from maintd.base import units
from maintd.errors import DeferredError, NoSpaceError
from maintd.health import fts_full, fts_quick, pages
from maintd.health.diagnose import diagnose, refuse_on
from maintd.health.doubts import BackupComparison
from maintd.model import Finding, Harm, JobResult, Status
from maintd.search import backfill, freshness, mending, notes
from maintd.search.merge import merge
from maintd.search.patch import level
from maintd.search.rebuild import rebuild
from maintd.sqlite import leftovers
from maintd.sqlite.connection import value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.tasks import WEEKLY
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    filled = _fill_in(visit)
    layout = visit.layout()
    if layout.indexes and not layout.app.stock:
        layout = pages.surveyed(visit)
    held = {index.name: index.left_alone for index in layout.indexes if index.left_alone}
    fresh = [index.name for index in layout.indexes if not index.left_alone and _is_fresh(visit, layout, index)]
    due = [index for index in layout.indexes if not index.left_alone and index.name not in fresh]
    rebuilt = to_rebuild(visit, layout, due)
    merged = [index for index in due if index not in rebuilt]
    rows: dict[str, int] = {}
    if not visit.dry_run:
        rows, unproven = _work(visit, layout, rebuilt, merged)
        held |= {index.name: "maintd could not prove it sound" for index in unproven}
        merged = [index for index in merged if index not in unproven]

    said = [f"{'Would fill' if visit.dry_run else 'Filled'} in the rest of {' and '.join(filled)}."] if filled else []
    if rebuilt:
        sized = [f"{i.name} ({units.count(rows[i.name], 'row')})" if rows else i.name for i in rebuilt]
        said.append(f"{'Would rebuild' if visit.dry_run else 'Rebuilt'} {' and '.join(sized)}.")
    if merged:
        said.append(f"{'Would merge' if visit.dry_run else 'Merged'} {' and '.join(i.name for i in merged)}.")
    if fresh:
        said.append(f"Little has changed in {' and '.join(fresh)} since it was last made compact.")
    said += [f"Left {name} alone: {reason}." for name, reason in held.items()]
    names = {"rebuilt": [i.name for i in rebuilt], "merged": [i.name for i in merged], "fresh": fresh, "held": held}
    return JobResult(
        status=Status.OK if rebuilt or merged or filled else Status.DEFERRED if held else Status.SKIPPED,
        summary=" ".join(said) or "There is no search index.",
        figures=names | {"rows": rows},
    )


def _fill_in(visit: Visit) -> list[str]:
    """Go on where a restore or a repair was cut off."""
    names = [index.name for index in backfill.unfilled(visit.layout())]
    if names and not visit.dry_run:
        with gate.writing(visit, "rebuild"):
            backfill.finish(visit)
        visit.checked_indexes.clear()
        diagnose(visit, quick=True)  # so that status knows at once
    return names


def to_rebuild(visit: Visit, layout: Layout, indexes: list[SearchIndex]) -> list[SearchIndex]:
    """A rebuild changes the schema, which the application may notice. So it is kept for an index that is not sound."""
    derived = [index for index in indexes if index.derived and not index.left_alone]
    if visit.record.incident or layout.lost or "fts" not in visit.jobs:
        return derived
    if visit.dry_run or not derived:
        return []
    gate.require(visit, "rebuild")
    try:
        sound = fts_full.passing(visit, layout, derived)
    except (DeferredError, NoSpaceError):  # the check needs one long read, and room for the whole file
        if gate.may_change_schema(visit):
            return derived
        raise
    return [index for index in derived if index not in sound]


def _is_routine(visit: Visit, layout: Layout) -> bool:
    """A run of every job on a healthy database. Whoever names this job gets every index checked and merged."""
    return set(WEEKLY) <= set(visit.jobs) and not (visit.record.incident or layout.lost)


def _work(
    visit: Visit, layout: Layout, rebuilt: list[SearchIndex], merged: list[SearchIndex]
) -> tuple[dict[str, int], list[SearchIndex]]:
    """Returns the rows in each rebuilt index, and the indexes that could not be merged after all."""
    with visit.db.read() as reader:
        if not (rebuilt or merged or leftovers.find(reader)):
            return {}, []
    with gate.writing(visit, "rebuild"):
        _require_agreement(visit, layout, rebuilt)
        if rebuilt and "fts" in visit.jobs:
            mending.renew(visit, layout, rebuilt)
        elif rebuilt:
            rebuild(visit, layout, rebuilt)
        sound = _merge(visit, merged) if merged else []
        if all(index in rebuilt + sound for index in layout.indexes if index.inline and index.derived):
            notes.settle_debt(visit.record)
    rows = {}
    for index in (index for index in rebuilt + sound if index.derived):
        with visit.db.read() as reader, visit.db.long_read(reader, "reading the new index"):
            notes.note_rebuilt(visit.record, index, freshness.fingerprint(reader, index))
            if index in rebuilt:
                rows[index.name] = value(reader, f"SELECT count(*) FROM {index.rows}")
    return rows, [index for index in merged if index not in sound]


def _merge(visit: Visit, indexes: list[SearchIndex]) -> list[SearchIndex]:
    """Only those that have passed their check in this run, which it returns."""
    layout = visit.layout()
    if unproven := {index.name for index in indexes if not visit.checked_indexes.get(index.definition)}:
        refuse_on(fts_full.check(visit, spare={index.name for index in layout.indexes} - unproven))
    sound = fts_full.passing(visit, layout, [index for index in indexes if index in layout.indexes])
    for index in sound:
        if index.derived:
            level(visit, index, layout.stored)
        merge(visit.db, index)
    return sound


def _require_agreement(visit: Visit, layout: Layout, indexes: list[SearchIndex]) -> None:
    """Where an index has another text than a row, the row may be the damaged one. That is for the ladder to ask."""
    if visit.record.incident and not layout.lost:
        comparison = BackupComparison(visit)
        doubts = filter(None, map(comparison.about_search, indexes))
        refuse_on([Finding(Harm.SEARCH, doubt.index, f"it has another version of {doubt}") for doubt in doubts])
    for index in indexes if not (visit.record.incident or layout.lost) else ():
        with catching_damage(), visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
            if strays := fts_quick.strays(reader, index, index_debt=visit.record.index_debt):
                detail = f"it holds {units.count(len(strays), 'row')} that the table has lost"
                refuse_on([Finding(Harm.SEARCH, index.name, detail)])
    witness = next((index for index in indexes if index.inline), None)
    if witness and not layout.lost:
        with catching_damage(), visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
            if differing := fts_quick.differing_text(reader, witness):
                detail = f"its text differs from that of {units.count(len(differing), 'row')}"
                refuse_on([Finding(Harm.SEARCH, witness.name, detail)])


def _is_fresh(visit: Visit, layout: Layout, index: SearchIndex) -> bool:
    record = visit.record
    if not _is_routine(visit, layout) or fts_quick.parts(index, layout.stored):
        return False
    if visit.checked_indexes.get(index.definition) is False:
        return False
    with catching_damage(), visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
        if index.module == "fts5" and fts_quick.structure(reader, index):
            return False
        if not index.derived:
            return freshness.is_compact(reader, index)
        if (record.index_debt and index.inline) or not freshness.is_compact(reader, index):
            return False
        if fts_quick.coverage(reader, index):
            return False
        # A large segment that is not as we made it may be damaged.
        as_made = record.rebuilt.get(index.name)
        return not as_made or freshness.fingerprint(reader, index) in (as_made, None)
    return False

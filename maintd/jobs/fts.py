"""Rebuild each search index from its source rows, online. One without a source of its own is merged instead."""

from maintd import gate, units
from maintd.health import fts_full, fts_quick, pages
from maintd.health.diagnose import refuse_on
from maintd.health.doubts import Inquiry
from maintd.jobtable import WEEKLY
from maintd.model import Finding, Harm, JobResult, Status
from maintd.profiles.layout import Layout
from maintd.search import freshness, leftovers, notes
from maintd.search.merge import merge
from maintd.search.rebuild import rebuild
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    layout = visit.layout()
    if layout.indexes and not layout.profile.stock:
        layout = pages.surveyed(visit)
    held = {index.name: index.hold for index in layout.indexes if index.hold}
    fresh = [index.name for index in layout.indexes if not index.hold and _is_fresh(visit, layout, index)]
    due = [index for index in layout.indexes if not index.hold and index.name not in fresh]
    derived, others = [i for i in due if i.derived], [i for i in due if not i.derived]
    rows = {} if visit.dry_run else _work(visit, layout, derived, others)

    said = []
    if derived:
        sized = [f"{i.name} ({units.count(rows[i.name], 'row')})" if rows else i.name for i in derived]
        said.append(f"{'Would rebuild' if visit.dry_run else 'Rebuilt'} {' and '.join(sized)}.")
    if others:
        said.append(f"{'Would merge' if visit.dry_run else 'Merged'} {' and '.join(i.name for i in others)}.")
    if fresh:
        said.append(f"Little has changed in {' and '.join(fresh)} since it was last made compact.")
    said += [f"Left {name} alone: {reason}." for name, reason in held.items()]
    names = {"rebuilt": [i.name for i in derived], "merged": [i.name for i in others], "fresh": fresh, "held": held}
    return JobResult(
        status=Status.OK if due else Status.DEFERRED if held else Status.SKIPPED,
        summary=" ".join(said) or "There is no search index.",
        figures=names | {"rows": rows},
    )


def _work(visit: Visit, layout: Layout, derived: list[SearchIndex], others: list[SearchIndex]) -> dict[str, int]:
    with visit.db.read() as reader:
        if not (derived or others or leftovers.find(reader)):
            return {}
    with gate.writing(visit, "rebuild"):
        _require_agreement(visit, layout, derived)
        rows = rebuild(visit, layout, derived) if derived else {}
        if not any(index.inline and index.hold for index in layout.indexes):
            notes.settle_debt(visit.record)
        if others:  # a merge that meets a bad leaf makes the application's writes fail
            refuse_on(fts_full.check(visit, {index.name for index in layout.indexes if index not in others}))
        for index in others:
            merge(visit.db, index)
    for index in derived:
        with visit.db.read() as reader, visit.db.long_read(reader, "reading the new index"):
            notes.note_rebuilt(visit.record, index, freshness.fingerprint(reader, index))
    return rows


def _require_agreement(visit: Visit, layout: Layout, indexes: list[SearchIndex]) -> None:
    """Where an index has another text than a row, the row may be the damaged one. That is for the ladder to ask."""
    if visit.record.incident and not layout.lost:
        inquiry = Inquiry(visit)
        doubts = filter(None, map(inquiry.about_search, indexes))
        refuse_on([Finding(Harm.SEARCH, doubt.index, f"it has another version of {doubt}") for doubt in doubts])
    witness = next((index for index in indexes if index.inline), None)
    if witness and not layout.lost:
        with catching_damage(), visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
            if differing := fts_quick.differing_text(reader, witness):
                detail = f"its text differs from that of {units.count(len(differing), 'row')}"
                refuse_on([Finding(Harm.SEARCH, witness.name, detail)])


def _is_fresh(visit: Visit, layout: Layout, index: SearchIndex) -> bool:
    """Only a run of every job may pass an index over. Whoever names this job gets a rebuild."""
    record = visit.record
    if not set(WEEKLY) <= set(visit.jobs) or record.incident or layout.lost or fts_quick.parts(index, layout.stored):
        return False
    with catching_damage(), visit.db.read() as reader, visit.db.long_read(reader, "reading the index"):
        if index.module == "fts5" and fts_quick.structure(reader, index):
            return False
        if not index.derived:
            return freshness.is_compact(reader, index)
        if (record.index_debt and index.inline) or fts_quick.coverage(reader, index):
            return False
        # A large segment that is not as we made it may be damaged.
        as_made = record.rebuilt.get(index.name)
        if as_made and freshness.fingerprint(reader, index) not in (as_made, None):
            return False
        return freshness.is_compact(reader, index)
    return False

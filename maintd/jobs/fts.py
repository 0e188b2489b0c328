"""Rebuild each search index from its source rows, online. One without a source of its own is merged instead."""

from maintd import units
from maintd.health import pages
from maintd.model import JobResult, Status
from maintd.search import leftovers
from maintd.search.merge import merge
from maintd.search.rebuild import rebuild
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    layout = visit.layout()
    held = {index.name: index.hold for index in layout.indexes if index.hold}
    derived = [index for index in layout.indexes if index.derived and not index.hold]
    others = [index for index in layout.indexes if not index.derived and not index.hold]
    rows: dict[str, int] = {}
    if (derived or others) and not visit.dry_run:
        pages.require_sound(visit, layout)
        with layout.profile.locking(visit.target.path, "rebuild", visit.control):
            if derived:
                rows = rebuild(visit, layout, derived)
                visit.record.index_debt &= bool(held)
            for index in others:
                merge(visit.db, index)
    elif not visit.dry_run:
        with visit.db.read() as reader:
            abandoned = leftovers.find(reader)
        if abandoned:
            pages.require_sound(visit, layout)
            leftovers.sweep(visit.db)

    said = []
    if derived:
        sized = [f"{i.name} ({units.count(rows[i.name], 'row')})" if rows else i.name for i in derived]
        said.append(f"{'Would rebuild' if visit.dry_run else 'Rebuilt'} {' and '.join(sized)}.")
    if others:
        said.append(f"{'Would merge' if visit.dry_run else 'Merged'} {' and '.join(i.name for i in others)}.")
    said += [f"Left {name} alone: {reason}." for name, reason in held.items()]
    return JobResult(
        status=Status.OK if derived or others else Status.DEFERRED if held else Status.SKIPPED,
        summary=" ".join(said) or "There is no search index.",
        figures={"rebuilt": [i.name for i in derived], "merged": [i.name for i in others], "held": held, "rows": rows},
    )

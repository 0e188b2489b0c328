"""The check of every page: b-trees, the free list and ordinary indexes. It also learns what we cannot reproduce."""

from contextlib import closing

from maintd.apps.layout import Layout
from maintd.errors import AttentionError
from maintd.model import Finding
from maintd.search import notes, observed
from maintd.sqlite import integrity, raw
from maintd.sqlite.connection import open_reader
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.visit import Visit


def findings(visit: Visit, layout: Layout) -> list[Finding]:
    """Done once a run, however many jobs ask. A layout read before it may call too much derived."""
    if visit.page_findings is None:
        visit.control.step("checking pages")
        if not visit.private:
            raw.warm(visit.target.path, visit.control)
        unreproducible = _unreproducible_indexes(visit)
        derived = layout.derived_tables - {s for i in layout.indexes if i.name in unreproducible for s in i.shadows}
        with closing(open_reader(visit.target.path)) as reader, visit.db.long_read(reader, "checking the database"):
            verdict = integrity.examine(reader, derived, stock=layout.app.stock)
        record = visit.record
        if verdict.findings:  # damage hides rows, and salvage needs what they showed last time
            unreproducible = record.unreproducible | unreproducible
            verdict.breaches = list(dict.fromkeys(record.breaches + verdict.breaches))
        record.unreproducible, record.breaches = unreproducible | verdict.unreproducible, verdict.breaches
        visit.page_findings = verdict.findings
    return visit.page_findings


def surveyed(visit: Visit) -> Layout:
    """The layout, with what the rows have shown."""
    findings(visit, visit.layout())
    return visit.layout()


def _unreproducible_indexes(visit: Visit) -> dict[str, str]:
    """Where damage hides the rows, what they showed last time stands."""
    unreproducible = {}
    with visit.db.read() as reader, visit.db.long_read(reader, "reading the search indexes"):
        layout = Layout(reader, visit.record.schema)
        notes.learn_settings(visit.record, reader, layout.indexes)
        for index in () if layout.app.stock else layout.indexes:
            reason = visit.record.unreproducible.get(index.name)
            with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED):
                reason = observed.against_reproducing(reader, index)
            if reason:
                unreproducible[index.name] = reason
    return unreproducible


def require_sound(visit: Visit, layout: Layout) -> None:
    """A write into a file with a bad b-tree or free list can overwrite a page that is in use."""
    if found := findings(visit, layout):
        raise AttentionError(
            f"{visit.target.path} is damaged ({found[0]}), so nothing was changed.", "Run `maintd repair`."
        )

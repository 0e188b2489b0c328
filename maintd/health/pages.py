"""The check of every page: b-trees, the free list and ordinary indexes."""

from contextlib import closing

from maintd.errors import AttentionError
from maintd.model import Finding
from maintd.profiles.layout import Layout
from maintd.sqlite import integrity, raw
from maintd.sqlite.connection import open_reader
from maintd.visit import Visit


def findings(visit: Visit, layout: Layout) -> list[Finding]:
    """Done once a run, however many jobs ask."""
    if visit.page_findings is None:
        visit.control.step("checking pages")
        if not visit.private:
            raw.warm(visit.target.path, visit.control)
        with closing(open_reader(visit.target.path)) as reader, visit.db.long_read(reader, "checking the database"):
            visit.page_findings = integrity.check(reader, layout.derived_tables)
    return visit.page_findings


def require_sound(visit: Visit, layout: Layout) -> None:
    """A write into a file with a bad b-tree or free list can overwrite a page that is in use."""
    if found := findings(visit, layout):
        raise AttentionError(
            f"{visit.target.path} is damaged ({found[0]}), so nothing was changed.", "Run `maintd repair`."
        )

"""Where a database's bytes are, and about how many of them pruning would free."""

from collections import Counter

from msgspec import Struct

from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.base import files
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.repository.copy import PACKS
from maintd.rows.contents import Entry
from maintd.sqlite import raw
from maintd.sqlite.connection import quote, rows, value
from maintd.visit import Visit


class Part(Struct):
    name: str
    kind: str
    size_bytes: int
    table: str


class Source(Struct):
    source: str
    sessions: int
    messages: int
    size_bytes: int


class Size(Struct, kw_only=True):
    database: str
    path: str
    file_bytes: int
    wal_bytes: int
    free_bytes: int
    """Pages inside the file that hold nothing."""
    backups_bytes: int
    archives_bytes: int
    copies_bytes: dict[str, int]
    """By kind."""
    parts: list[Part]
    sources: list[Source]
    largest_sessions: list[Entry]
    prunable_rows: dict[str, int] = {}
    prunable_bytes: int = 0
    prunable_sessions: list[Entry] = []
    """Only on request."""


def measure(visit: Visit, top: int, *, prunable: bool = False) -> Size:
    """Each long read is a snapshot of its own, so that in rollback-journal mode the application gets in between."""
    refuse_on(preflight.look(visit))
    target, db, layout = visit.target, visit.db, visit.layout()
    parts = _parts(visit, layout)
    with db.read() as reader, db.long_read(reader, "measuring the sessions"):
        free_bytes = value(reader, "PRAGMA freelist_count") * value(reader, "PRAGMA page_size")
        sessions = sorted(layout.app.contents.sessions(reader), key=lambda entry: -(entry.size_bytes or 0))
    sources: dict[str, Source] = {}
    for entry in sessions:
        source = sources.setdefault(entry.source, Source(entry.source, 0, 0, 0))
        source.sessions += 1
        source.messages += entry.rows
        source.size_bytes += entry.size_bytes or 0
    copies_bytes: Counter[str] = Counter(backup=0, archive=0)
    for copy in visit.repository.local():
        copies_bytes["files" if copy.kind in PACKS else copy.kind] += copy.size_bytes
    size = Size(
        database=target.name,
        path=str(target.path),
        file_bytes=files.size_of(target.path),
        wal_bytes=files.size_of(raw.sidecar(target.path, "-wal")),
        free_bytes=free_bytes,
        backups_bytes=copies_bytes["backup"],
        archives_bytes=copies_bytes["archive"],
        copies_bytes=dict(copies_bytes),
        parts=parts,
        sources=sorted(sources.values(), key=lambda source: -source.size_bytes),
        largest_sessions=sessions[:top],
    )
    if retention := layout.app.retention(editing.of(target, visit.record, layout)):
        with db.read() as reader, db.long_read(reader, "planning the prune"):
            retention.plan(reader)
            size.prunable_rows = dict(+retention.planned)
            going = set(retention.sessions() if prunable else ())
            size.prunable_sessions = [entry for entry in sessions if entry.id in going]
            for table, count in size.prunable_rows.items():
                # Taking the rows to be of average size, in the table and in all that indexes it.
                share = count / value(reader, f"SELECT count(*) FROM {quote(table)}")
                size.prunable_bytes += round(
                    share * sum(p.size_bytes for p in parts if p.table.lower() == table.lower())
                )
    return size


def _parts(visit: Visit, layout: Layout) -> list[Part]:
    owners = {shadow: index for index in layout.indexes for shadow in index.shadows}
    with visit.db.read() as reader:
        trees = rows(reader, "SELECT name, type, tbl_name FROM sqlite_master WHERE rootpage > 0")
    sizes: Counter[tuple[str, str, str]] = Counter()
    visit.control.step("measuring", len(trees) + 1)
    for name, kind, table in [("sqlite_schema", "table", "sqlite_schema"), *trees]:
        with visit.db.read() as reader, visit.db.long_read(reader, "measuring the tables"):
            size = value(reader, "SELECT pgsize FROM dbstat WHERE name = ? AND aggregate = 1", name) or 0
        if index := owners.get(table):
            name, kind, table = index.name, "search index", index.triggers[0].table if index.triggers else index.name
        sizes[name, kind, table] += size
        visit.control.advance(1)
    return [Part(name, kind, size, table) for (name, kind, table), size in sizes.most_common()]

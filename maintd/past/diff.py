"""What was added, changed and removed between two states of a database. It only reads."""

from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from maintd import apps
from maintd.apps.sessions import SessionChanges
from maintd.base.clock import now
from maintd.config import moments
from maintd.errors import UsageError
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.past.counts import changes_in
from maintd.repository import catalog, sources
from maintd.repository.sources import Origin
from maintd.sqlite.connection import Connection, attached, open_frozen, transaction
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


class _Side(Struct):
    name: str
    at: datetime


class _TableChanges(Struct):
    name: str
    added: int
    changed: int
    removed: int


class Difference(Struct, kw_only=True):
    database: str
    path: str
    before: _Side
    after: _Side
    tables: list[_TableChanges]
    """Only those that differ."""
    definitions: dict[str, list[str]]
    """The names of the tables, indexes, views and triggers that were added, changed and removed."""
    sessions: SessionChanges | None


def between(visit: Visit, first: str, second: str | None) -> Difference:
    """Each is a time or a backup, as a person typed it. Without `second`, the live database."""
    if second is None:
        refuse_on(preflight.look(visit))
    before = _opened(visit, first, visit.scratch("before.db"))
    after = None if second is None else _opened(visit, second, visit.scratch("after.db"))
    visit.control.step("comparing")
    with ExitStack() as stack:
        both = stack.enter_context(closing(open_frozen(before.plain)))
        stack.enter_context(attached(both, after.plain if after else visit.target.path, "later", frozen=bool(after)))
        stack.enter_context(visit.db.stalling(both, "", None) if after else visit.db.long_read(both, "comparing"))
        stack.enter_context(transaction(both))
        old, new = before.schema, after.schema if after else Schema.read(both, "later")
        known = apps.sessions_of(old) and apps.sessions_of(new)
        return Difference(
            database=visit.target.name,
            path=str(visit.target.path),
            before=_Side(before.title, before.created_at),
            after=_Side(after.title, after.created_at) if after else _Side("the database now", now()),
            tables=_tables(both, old, new),
            definitions=_definitions(old, new),
            sessions=known.changes(both, "main", "later") if known else None,
        )


def _opened(visit: Visit, text: str, plain: Path) -> Origin:
    file = Path(text).expanduser().absolute()
    if not (file.is_file() or text.endswith(catalog.SUFFIX) or "/" in text):
        return sources.open_copy(visit, sources.point_at(visit, moments.parse(text, now())), plain)
    named = sources.find(visit, "backup", file if file.is_file() else Path(text))
    if ("/" in text and not file.is_file()) or (copy := next(named, None)) is None:
        raise UsageError(f"There is no backup {text}.", "`maintd backups list` shows them.")
    return sources.open_copy(visit, copy, plain)


def _tables(both: Connection, old: Schema, new: Schema) -> list[_TableChanges]:
    """An index's own tables say nothing to a person, but for the text of one that holds the only copy."""
    hidden = {
        shadow
        for schema in (old, new)
        for index in apps.detect(schema).indexes(schema)
        for shadow in index.shadows
        if index.derived or shadow != f"{index.name}_content"
    }
    found = []
    for name in sorted({table.name.lower(): table.name for table in (*old.tables, *new.tables)}.values()):
        if name not in hidden and (counts := +changes_in(both, name, "main", "later")):
            found.append(_TableChanges(name, counts["added"], counts["changed"], counts["removed"]))
    return found


def _definitions(old: Schema, new: Schema) -> dict[str, list[str]]:
    return {
        "added": [d.name for d in new.definitions if not old.counterpart(d)],
        "changed": [d.name for d in new.definitions if old.counterpart(d) not in (None, d)],
        "removed": [d.name for d in old.definitions if not new.counterpart(d)],
    }

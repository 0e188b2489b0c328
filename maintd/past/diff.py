"""What was added, changed and removed between two states of a database. It only reads."""

import base64
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from itertools import islice
from typing import Any

from msgspec import Struct

from maintd import apps
from maintd.apps.sessions import SessionChanges
from maintd.base.clock import now
from maintd.errors import UsageError
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.past.counts import changed_keys, changes_in
from maintd.past.spool import Spool
from maintd.past.stored_rows import Row, json_value, key_of, shown_columns, what_there_is
from maintd.sqlite.connection import Connection, attached, open_frozen, quote, transaction, value
from maintd.sqlite.schema import OURS, Schema, Shape, name_list
from maintd.visit import Visit

LATER = "later"
"""The name under which the second state is attached to the first."""
_CHANGED, _OLD = f"temp.{OURS}changed", f"temp.{OURS}old"


class _Side(Struct):
    name: str
    at: datetime


class TableChanges(Struct, gc=False):
    name: str
    added: int
    changed: int
    removed: int


class Difference(Struct, kw_only=True, omit_defaults=True):
    database: str
    path: str
    before: _Side
    after: _Side
    tables: list[TableChanges]
    """Only those that differ."""
    definitions: dict[str, list[str]]
    """The names of the tables, indexes, views and triggers that were added, changed and removed."""
    sessions: SessionChanges | None
    rows: Spool | None = None
    """If asked for: each one's `table`, `key`, and its values `before` and `after`, of which one may be None."""


def between(
    visit: Visit,
    first: str,
    second: str | None,
    *,
    only: Sequence[str] = (),
    with_rows: bool = False,
    rows_per_table: int | None = None,
) -> Difference:
    """Each is a time or a copy, as a person typed it. Without `second`, the live database. `only` names tables."""
    if second is None:
        refuse_on(preflight.look(visit))
    before = visit.repository.pick(first, visit.scratch("before.db"))
    after = None if second is None else visit.repository.pick(second, visit.scratch("after.db"))
    visit.control.step("comparing")
    with ExitStack() as stack:
        both = stack.enter_context(closing(open_frozen(before.plain)))
        stack.enter_context(attached(both, after.plain if after else visit.target.path, LATER, frozen=bool(after)))
        stack.enter_context(visit.db.stalling(both, "", None) if after else visit.db.long_read(both, "comparing"))
        stack.enter_context(transaction(both))
        old, new = before.schema, after.schema if after else Schema.read(both, LATER)
        difference = Difference(
            database=visit.target.name,
            path=str(visit.target.path),
            before=_Side(before.title, before.taken_at),
            after=_Side(after.title, after.taken_at) if after else _Side("the database now", now()),
            tables=tables(both, old, new, only),
            definitions=definitions(old, new),
            sessions=None if only else sessions(both, old, new),
        )
        if with_rows:
            difference.rows = Spool(before.plain.parent)
            for table in difference.tables:
                with closing(_rows(both, table.name)) as rows:
                    for row in islice(rows, rows_per_table):
                        difference.rows.append(row)
        return difference


def hidden_tables(schema: Schema) -> set[str]:
    """An index's own tables say nothing to a person, but for the text of one that holds the only copy."""
    return {
        shadow
        for index in apps.detect(schema).indexes(schema)
        for shadow in index.shadows
        if index.derived or shadow != f"{index.name}_content"
    }


def tables(both: Connection, old: Schema, new: Schema, only: Sequence[str] = ()) -> list[TableChanges]:
    hidden = hidden_tables(old) | hidden_tables(new)
    names = {table.name.lower(): table.name for table in (*old.tables, *new.tables) if table.name not in hidden}
    for name in only:
        if name.lower() not in names:
            raise UsageError(f"Neither side has a table {name}.", what_there_is(name, "tables", list(names.values())))
    found = []
    for name in sorted({names[name.lower()] for name in only} or names.values()):
        if counts := +changes_in(both, name, "main", LATER):
            found.append(TableChanges(name, counts["added"], counts["changed"], counts["removed"]))
    return found


def definitions(old: Schema, new: Schema) -> dict[str, list[str]]:
    return {
        "added": [d.name for d in new.definitions if not old.counterpart(d)],
        "changed": [d.name for d in new.definitions if old.counterpart(d) not in (None, d)],
        "removed": [d.name for d in old.definitions if not new.counterpart(d)],
    }


def sessions(both: Connection, old: Schema, new: Schema) -> SessionChanges | None:
    known = apps.sessions_of(old) and apps.sessions_of(new)
    return known.changes(both, "main", LATER) if known else None


def key_text(parts: list[Any]) -> str:
    """From JSON values, as `log TABLE:KEY` takes it."""
    texts = [base64.b64decode(part["base64"]).hex() if isinstance(part, dict) else str(part) for part in parts]
    if len(texts) == 1:
        return texts[0]
    return ",".join(quote(text) if "," in text or '"' in text or text != text.strip() else text for text in texts)


class _Values:
    """Reads one side of a table. Text comes as bytes, because an application can store some that is not valid."""

    def __init__(self, both: Connection, table: str, database: str) -> None:
        shape = Shape.of(both, table, database)
        self.source = f"{database}.{quote(table)}"
        self.key = key_of(shape) if shape.columns else []
        self.columns = shown_columns(shape) if shape.columns else []
        self._encoding = value(both, "PRAGMA encoding")

    def row(self, selected: Sequence[Any]) -> Row:
        pairs = zip(selected[::2], selected[1::2], strict=True)
        values = [held.decode(self._encoding, "replace") if is_text else json_value(held) for is_text, held in pairs]
        return dict(zip(self.columns, values, strict=True))


def _rows(both: Connection, table: str) -> Generator[dict[str, Any], None, None]:
    """The changed ones first, then the removed and the added."""
    old, new = _Values(both, table, "main"), _Values(both, table, LATER)

    def entry(before: Row | None, after: Row | None) -> dict[str, Any]:
        key = [after[name] for name in new.key] if after else [(before or {})[name] for name in old.key]
        return {"table": table, "key": key_text(key), "before": before, "after": after}

    removed = added = "1"
    if changes := changed_keys(both, table, "main", LATER):
        both.execute(f"DROP TABLE IF EXISTS {_CHANGED}; DROP TABLE IF EXISTS {_OLD}")
        both.execute(f"CREATE TABLE {_CHANGED} (change, id); INSERT INTO {_CHANGED} {changes.query}")
        id = changes.identity
        changed, removed, added = (
            f"{id} IN (SELECT id FROM {_CHANGED} WHERE change = '{change}')"
            for change in ("changed", "removed", "added")
        )
        # The earlier rows wait under their keys as text, since a key may need the application's collation.
        slots = [f"c{number}" for number in range(len(old.columns))]
        both.execute(f"CREATE TABLE {_OLD} (id TEXT PRIMARY KEY, {', '.join(slots)})")
        earlier = f"SELECT {id}, {name_list(old.columns, 'side')} FROM {old.source} AS side WHERE {changed}"
        both.execute(f"INSERT OR IGNORE INTO {_OLD} {earlier}")
        pairs = f"{new.source} AS side CROSS JOIN {_OLD} AS old ON old.id = {id}"
        width = 2 * len(slots)
        for row in both.execute(f"SELECT {_typed(slots, 'old')}, {_typed(new.columns, 'side')} FROM {pairs}"):
            yield entry(old.row(row[:width]), new.row(row[width:]))
    if old.columns:
        for row in both.execute(f"SELECT {_typed(old.columns, 'side')} FROM {old.source} AS side WHERE {removed}"):
            yield entry(old.row(row), None)
    if new.columns:
        for row in both.execute(f"SELECT {_typed(new.columns, 'side')} FROM {new.source} AS side WHERE {added}"):
            yield entry(None, new.row(row))


def _typed(columns: list[str], alias: str) -> str:
    """SQL for what `_Values.row` reads."""
    names = [name_list([name], alias) for name in columns]
    return ", ".join(f"typeof({n}) = 'text', iif(typeof({n}) = 'text', CAST({n} AS BLOB), {n})" for n in names)

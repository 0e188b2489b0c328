"""Whether a table's rows can be deleted from outside without breaking what the application keeps beside them."""

from collections.abc import Iterator

from maintd.rows import cascades
from maintd.rows.closure import FOLLOWING, HOLDING, Tables
from maintd.rows.retention import EditContext
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.constraints import compile_with_keys
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import Schema, is_virtual


def objection(connection: Connection, context: EditContext, tables: Tables, table: str) -> str | None:
    """Why a rule for this table cannot be proved safe, if it cannot."""
    emptied, edited = _reach(context.schema, tables, table)
    for name in (*emptied, *edited):
        if reason := context.refusal(name):
            return f"maintd cannot change {name}: {reason}"
    for name in emptied:
        for member in (name, *(key.child for key in tables.referring[name])):
            if not tables.shapes[member].key:
                return f"the rows of {member} have no key that maintd can name"
        with Catching(Fault.UNSUPPORTED, Fault.STATEMENT) as refusal:
            compile_with_keys(connection, f"DELETE FROM main.{quote(name)} WHERE 1")
        if refusal:
            return f"maintd's SQLite cannot delete from {name} ({refusal})"
    events = [*((name, "DELETE") for name in emptied), *((name, "UPDATE") for name in _unlinked(tables, emptied))]
    return cascades.objection(connection, context.schema, events, tables.keys)


def _unlinked(tables: Tables, emptied: list[str]) -> list[str]:
    keys = (key for name in emptied for key in tables.referring[name])
    return [key.child for key in keys if key.on_delete not in (*FOLLOWING, *HOLDING)]


def broken_index(context: EditContext, tables: Tables, table: str) -> str | None:
    """Which index a rule for this table would leave with entries for rows that are gone, if any."""
    for name in _reach(context.schema, tables, table)[0]:
        if index := next(out_of_step(context, name, "DELETE"), None):
            return (
                f"no trigger takes deleted rows of {name} out of {index}, so the rule would break that index. "
                "Remove the rule, and delete them with the application"
            )
    return None


def _reach(schema: Schema, tables: Tables, table: str) -> tuple[list[str], list[str]]:
    """The tables that may lose rows with this one's, by keys or triggers, and those that may be changed otherwise."""
    emptied = [table]
    edited: list[str] = []
    for name in emptied:  # grows as it goes
        changed = [
            (key.child, key.on_delete in FOLLOWING) for key in tables.referring[name] if key.on_delete not in HOLDING
        ]
        for trigger in schema.of_type("trigger"):
            if trigger.table.lower() == name.lower() and sqltext.trigger_event(trigger.sql) == "DELETE":
                written = filter(None, map(schema.get, sorted(sqltext.written_tables(trigger.sql))))
                changed += [(t.name, _deletes_from(trigger.sql, t.name)) for t in written if t.name in tables.shapes]
        for other, loses_rows in changed:
            found = emptied if loses_rows else edited
            if other not in found:
                found.append(other)
    return emptied, edited


def _deletes_from(sql: str, table: str) -> bool:
    names = [token.name.lower() for token in sqltext.tokenize(sql)]
    return any(names[at : at + 3] == ["delete", "from", table.lower()] for at in range(len(names)))


def out_of_step(context: EditContext, table: str, event: str) -> Iterator[str]:
    """The virtual tables that are seen to hold entries for this table's rows, and that no trigger tells of `event`."""
    schema = context.schema
    contents = {index.name: index.option("content") for index in context.indexes}
    for virtual in filter(is_virtual, schema.definitions):
        triggers = [t for t in schema.of_type("trigger") if virtual.name.lower() in sqltext.written_tables(t.sql)]
        feeders = [contents.get(virtual.name) or "", *(trigger.table for trigger in triggers)]
        told = any(t.table.lower() == table.lower() and sqltext.trigger_event(t.sql) == event for t in triggers)
        if not told and _reads(schema, feeders, table):
            yield virtual.name


def _reads(schema: Schema, names: list[str], table: str) -> bool:
    """Whether one of these is the table, or a view that rests on it."""
    seen = [name.lower() for name in names]
    for name in seen:  # grows as it goes
        view = schema.get(name)
        if view and view.type == "view":
            seen += {token.name.lower() for token in sqltext.tokenize(view.sql)}.difference(seen)
    return table.lower() in seen

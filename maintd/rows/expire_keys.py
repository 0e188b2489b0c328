"""What each foreign key does when the row that it points to expires."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from maintd.rows.closure import FOLLOWING, SPARE, UNLINK, Tables
from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.relations import Reference
from maintd.sqlite.schema import Shape

_BARE = "NO ACTION"
_MOST_CAREFUL_FIRST = (SPARE, UNLINK, _BARE)


def settle(connection: Connection, tables: Tables, settings: Iterable[tuple[str, str | None]]) -> None:
    """Give each key that declares no action the one that the rules ask for. `settings` has (table, `references`).

    A setting holds for all that goes with the rule's rows, down to the next table that has a rule of its own.
    """
    pending = list(settings)
    ruled = {table for table, _ in pending}
    asked: dict[str, set[str | None]] = defaultdict(set)
    while pending:
        table, setting = pending.pop()
        if setting not in asked[table]:
            asked[table].add(setting)
            for key in tables.referring[table]:
                if key.child not in ruled and _action(connection, key, setting) in FOLLOWING:
                    pending.append((key.child, setting))
    for table, wishes in asked.items():
        for at, key in enumerate(tables.referring[table]):
            if key.on_delete == _BARE:
                action = min((_action(connection, key, wish) for wish in wishes), key=_MOST_CAREFUL_FIRST.index)
                tables.referring[table][at] = replace(key, on_delete=action)


def as_declared(key: Reference) -> Reference:
    """In SQL's words, so that an archive tells which of its rows went with which."""
    return replace(key, on_delete={SPARE: "RESTRICT", UNLINK: "SET NULL"}.get(key.on_delete, key.on_delete))


def clearable(connection: Connection, key: Reference) -> list[str]:
    """The key's columns that can be set to NULL."""
    shape = Shape.of(connection, key.child)
    return [name for name in _nullable(connection, key) if name in shape.columns and name not in shape.primary_key]


def _nullable(connection: Connection, key: Reference) -> list[str]:
    wanted, rowid = {name.lower() for name in key.child_columns}, Shape.of(connection, key.child).rowid
    columns = rows(connection, f"PRAGMA main.table_xinfo({quote(key.child)})")
    return [name for _, name, _, not_null, *_ in columns if name.lower() in wanted and not not_null and name != rowid]


def _action(connection: Connection, key: Reference, setting: str | None) -> str:
    if key.on_delete != _BARE or setting == "cascade":
        return key.on_delete
    if setting != "spare" and not _nullable(connection, key):
        return _BARE
    return UNLINK if setting == "unlink" and clearable(connection, key) else SPARE

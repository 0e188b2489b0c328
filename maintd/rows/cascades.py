"""Rows that the application's triggers delete along with others. Retention archives them too, or deletes neither."""

from collections.abc import Collection, Iterable, Iterator

from maintd.model import Definition
from maintd.sqlite import skeleton, sqltext
from maintd.sqlite.connection import Connection
from maintd.sqlite.relations import Reference
from maintd.sqlite.schema import Schema, Shape
from maintd.sqlite.sqltext import Token

_Statement = tuple[Token, ...]


def followed(connection: Connection, schema: Schema, declared: Collection[Reference]) -> list[Reference]:
    """A key for each trigger that does just what ON DELETE CASCADE would, where none is declared."""
    keys = {_columns(key): key for key in declared}
    for trigger in schema.of_type("trigger"):
        for _, statement in _deletions(schema, trigger):
            if key := _as_key(connection, schema, trigger, statement):
                keys.setdefault(_columns(key), key)
    return [key for key in keys.values() if key not in declared]


def objection(
    connection: Connection, schema: Schema, events: Iterable[tuple[str, str]], keys: Collection[Reference]
) -> str | None:
    """Which trigger would delete rows that these keys do not lead to. `events` are such as (table, "DELETE")."""
    known = {_columns(key) for key in keys if not key.on_delete.startswith("SET")}
    pending = [(table.lower(), event) for table, event in events]
    for happening in pending:  # grows as it goes
        for trigger in schema.of_type("trigger"):
            if (trigger.table.lower(), sqltext.trigger_event(trigger.sql)) != happening:
                continue
            for table, statement in _deletions(schema, trigger):
                key = _as_key(connection, schema, trigger, statement)
                if key is None or _columns(key) not in known:
                    return f"the trigger {trigger.name} would delete rows of {table} that no archive would have"
            pending += sorted({(table, event) for event, table, _ in sqltext.writes(trigger.sql)}.difference(pending))
    return None


def _columns(key: Reference) -> tuple[object, ...]:
    pairs = zip(key.child_columns, key.parent_columns, strict=False)
    return key.child, key.parent, frozenset((child.lower(), parent.lower()) for child, parent in pairs)


def _deletions(schema: Schema, trigger: Definition) -> Iterator[tuple[str, _Statement]]:
    """Its statements that delete from an ordinary table, each with that table."""
    tokens, ordinary = sqltext.tokenize(trigger.sql), {table.name.lower(): table.name for table in schema.tables}
    body = tokens[(sqltext.find(tokens, "BEGIN") or 0) + 1 :]
    for statement in sqltext.split(body, ";"):
        if statement[0].word == "DELETE" and (table := ordinary.get(statement[2].name.lower())):
            yield table, statement


def _as_key(connection: Connection, schema: Schema, trigger: Definition, statement: _Statement) -> Reference | None:
    """Of `DELETE FROM child WHERE a = old.b [AND ...]`, in a trigger that fires for every deleted row."""
    tokens, parent, child = sqltext.tokenize(trigger.sql), schema.get(trigger.table), schema.get(statement[2].name)
    is_always = all(token.word != "WHEN" for token in tokens[: sqltext.find(tokens, "BEGIN")])
    has_condition = [token.word for token in statement[3:4]] == ["WHERE"]
    if not (parent in schema.tables and is_always and has_condition and sqltext.trigger_event(trigger.sql) == "DELETE"):
        return None
    assert parent and child
    pairs = []
    for test in sqltext.split((token for token in statement[4:] if token.text not in ("(", ")")), "AND"):
        sides = [[token.name.lower() for token in side] for side in sqltext.split(test, "=")]
        match sorted(sides, key=lambda side: side[0] == "old"):
            case [[*prefix, own], ["old", ".", old]] if prefix in ([], [child.name.lower(), "."]):
                pairs.append((_column(connection, child.name, own), _column(connection, parent.name, old)))
            case _:
                return None
    if not all(own and old and _compare_alike(connection, (child.name, own), (parent.name, old)) for own, old in pairs):
        return None
    return Reference(child.name, [own for own, _ in pairs], parent.name, [old for _, old in pairs], "CASCADE")


def _column(connection: Connection, table: str, name: str) -> str:
    """As the table spells it. Empty if it has none such."""
    shape = Shape.of(connection, table)
    known = {"rowid": shape.rowid or ""} if shape.rowid in shape.columns else {}
    return (known | {column.lower(): column for column in shape.columns}).get(name, "")


def _compare_alike(connection: Connection, child: tuple[str, str], parent: tuple[str, str]) -> bool:
    """Whether a join finds every row that the trigger does. That goes by the child's collation and type alone."""
    (own_type, own_order, *_), (old_type, old_order, *_) = (
        connection.column_metadata("main", *column) for column in (child, parent)
    )
    is_converted = skeleton.affinity(own_type or "") == "TEXT" and not skeleton.affinity(old_type or "")
    return own_order.upper() == old_order.upper() and not is_converted

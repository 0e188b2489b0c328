"""What the application's triggers may do while rows go back.

A row that returns is not new. So a trigger may undo what the row's deletion did, such as lowering a count, and keep a
search index in step. It may not send a welcome mail again, stamp the row with today's date or delete other rows.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from maintd.rows.purpose import is_passing
from maintd.rows.wanted import ID, ROWID, WANTED, Action, Table, fingerprint
from maintd.sqlite import sqltext, standins
from maintd.sqlite.connection import Connection, literal, open_memory, quote
from maintd.sqlite.constraints import compile_without_checks
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import OURS, Schema, is_virtual, name_list

EVENTS = {Action.ADD: "INSERT", Action.EDIT: "UPDATE", Action.REMOVE: "DELETE"}
_DISCOUNTED = f"{OURS}discounted"
_ASK = f"{OURS}may_write"


@dataclass
class _Writes:
    """All that the triggers of one event on one table may write, with those that they set off."""

    events: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    columns: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Those that they update, in lower case."""


class Effects:
    """Read from the schema alone."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._triggers = defaultdict(list)
        for trigger in schema.of_type("trigger"):
            self._triggers[trigger.table.lower(), sqltext.trigger_event(trigger.sql)].append(trigger)
        self._known: dict[tuple[str, str], _Writes] = {}

    def of(self, table: str, event: str) -> _Writes:
        if (table, event) not in self._known:
            writes = self._known[table, event] = _Writes()
            pending = [(table, event)]
            for name, happening in pending:  # grows as it goes
                for trigger in self._triggers[name.lower(), happening]:
                    for kind, written, columns in sqltext.writes(trigger.sql):
                        if target := self._schema.get(written):
                            writes.events[target.name].add(kind)
                            writes.columns[target.name] |= columns
                            if (target.name, kind) not in pending:
                                pending.append((target.name, kind))
        return self._known[table, event]

    def discounts(self, table: str) -> list[str]:
        """Of each trigger that updates rows as one of this table's goes: its WHEN clause, and a body of only that."""
        found = []
        for trigger in self._triggers[table.lower(), "DELETE"]:
            tokens = sqltext.tokenize(trigger.sql)
            begin = sqltext.find(tokens, "BEGIN") or 0
            when = next((at for at in range(begin) if tokens[at].word == "WHEN"), begin)
            updates = [one for one in sqltext.split(tokens[begin + 1 :], ";") if one[0].word == "UPDATE"]
            if body := "".join(f"{sqltext.text_of(trigger.sql, one)};" for one in updates):
                found.append(f"{sqltext.text_of(trigger.sql, tokens[when : begin + 1])} {body} END")
        return found

    def lacking(self, table: str) -> str | None:
        """What the triggers of an insert need and we lack. A read-only connection would not compile them."""
        if not self._triggers[table.lower(), "INSERT"]:
            return None
        with closing(open_memory()) as model:
            for definition in sorted(
                self._schema.definitions, key=lambda one: (one.type == "trigger", not is_virtual(one))
            ):
                # A shadow table is there already, and what rests on a table that is not there fails with it.
                with Catching(Fault.UNSUPPORTED, Fault.STATEMENT):
                    if definition.type != "index":
                        standins.execute(model, definition.sql)
            with Catching(Fault.UNSUPPORTED) as lacking:
                compile_without_checks(model, f"INSERT INTO {quote(table)} DEFAULT VALUES")
        return str(lacking) if lacking else None

    def kept_columns(self, table: Table) -> dict[str, set[str]]:
        """Its columns that triggers keep up as other rows come and go, such as counts, each with those rows' tables."""
        found = defaultdict(set)
        for other in self._schema.tables:
            for event in ("DELETE",) if other.name == table.name else EVENTS.values():
                updated = self.of(other.name, event).columns.get(table.name, ())
                for name in table.columns:
                    if name.lower() in updated:
                        found[name].add(other.name)
        return dict(found)

    def stamped_columns(self, table: Table) -> set[str]:
        """Those that a trigger sets whenever the row is edited, such as the time of the last edit."""
        updated = self.of(table.name, "UPDATE").columns.get(table.name, ())
        return {name for name in table.columns if name.lower() in updated}

    def allows(self, action: Action, table: str, target: str, event: str, returning: Collection[str]) -> bool:
        """Whether our write to `table` may set off `event` on `target`. Rows of `returning` come from the copies."""
        if action is Action.EDIT:
            return not (event == "INSERT" and is_passing(target))
        opposite = self.of(table, "DELETE" if action is Action.ADD else "INSERT").events.get(target, set())
        if event == "DELETE":
            return "INSERT" in opposite
        if opposite & {"INSERT", "UPDATE"}:  # a count, a summary, or a log of both events
            return True
        return event == "INSERT" and bool(opposite) and target not in returning


@contextmanager
def guarded(
    writer: Connection, tables: Collection[Table], ask: Callable[..., bool], effects: Effects
) -> Iterator[None]:
    """Skip each write to these tables for which `ask(table, event, key, kept values)` is false.

    Temporary triggers belong to our connection alone, and fire before the application's.
    """
    names: list[str] = []
    writer.create_scalar_function(_ASK, ask)
    try:
        for table in tables:
            kept = fingerprint(f"old.{quote(name)}" for name in effects.kept_columns(table))
            for event in EVENTS.values():
                row = f"{table.key('old', table.rowid('old'))}, {kept}" if event == "UPDATE" else "NULL, NULL"
                name = f"{OURS}guard_{len(names)}"
                writer.execute(
                    f"CREATE TEMP TRIGGER {name} BEFORE {event} ON main.{quote(table.name)} "
                    f"WHEN NOT {_ASK}({literal(table.name)}, '{event}', {row}) BEGIN SELECT RAISE(IGNORE); END"
                )
                names.append(name)
        yield
    finally:
        writer.execute(f"DROP VIEW IF EXISTS temp.{_DISCOUNTED}")
        for name in names:
            writer.execute(f"DROP TRIGGER IF EXISTS temp.{name}")
        writer.create_scalar_function(_ASK, None)


def discounter(writer: Connection, table: Table, effects: Effects) -> str:
    """SQL that lowers counts as the deletion of the work file's row ?1 would. Only inside `guarded`."""
    rowid = "" if "rowid" in map(str.lower, table.columns) else f", {ROWID} AS rowid"
    source = f"SELECT {ID}, {name_list(table.columns)}{rowid} FROM {WANTED}.{table.in_file}"
    writer.execute(f"DROP VIEW IF EXISTS temp.{_DISCOUNTED}; CREATE TEMP VIEW {_DISCOUNTED} AS {source}")
    for number, rest in enumerate(effects.discounts(table.name)):
        writer.execute(f"CREATE TEMP TRIGGER {_DISCOUNTED}_{number} INSTEAD OF DELETE ON {_DISCOUNTED} {rest}")
    return f"DELETE FROM temp.{_DISCOUNTED} WHERE {ID} = ?1"

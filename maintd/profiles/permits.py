"""What may be done to a schema: each operation on each object is allowed, or refused with a reason."""

from collections.abc import Iterable
from contextlib import closing
from enum import StrEnum

from maintd.errors import DeferredError
from maintd.profiles.layout import Layout
from maintd.sqlite.connection import Connection, open_memory, quote
from maintd.sqlite.faults import Catching, Fault, catching_damage
from maintd.sqlite.schema import CREATION_ORDER, is_virtual

WHOLE = "the database"


class Operation(StrEnum):
    COPY_ROWS = "copying row by row"
    VACUUM = "a full VACUUM"
    CHANGE_ROWS = "adding or deleting rows"


class Permits:
    """Whatever the survey has not come across is refused."""

    def __init__(self, layout: Layout) -> None:
        self._verdicts: dict[tuple[Operation, str], str | None] = {}
        with closing(open_memory()) as model:
            lacking = _build(model, layout)
            for operation in (Operation.COPY_ROWS, Operation.VACUUM):
                self._verdicts[operation, WHOLE] = next(iter(lacking.values()), None)
            for table in layout.stored.tables:
                self._verdicts[Operation.CHANGE_ROWS, table.name] = _against_changes(model, layout, table.name, lacking)

    def refusal(self, operation: Operation, name: str = WHOLE) -> str | None:
        return self._verdicts.get((operation, name), f"maintd does not know {name}")

    def require(self, operation: Operation, names: Iterable[str] = (WHOLE,)) -> None:
        for name in names:
            if reason := self.refusal(operation, name):
                raise DeferredError(f"Left out {operation} in {name}: {reason}.", "Only the application can do that.")

    def refusals(self) -> list[tuple[Operation, str, str]]:
        return [(operation, name, reason) for (operation, name), reason in self._verdicts.items() if reason]


def _build(model: Connection, layout: Layout) -> dict[str, str]:
    """Make the schema, empty. Returns what the tables and their indexes need that we lack, by table."""
    lacking = {}
    for definition in sorted(layout.stored.definitions, key=lambda d: CREATION_ORDER.index(d.type)):
        # A shadow table is there already, and what rests on a table that is not there fails with it.
        with Catching(Fault.UNSUPPORTED) as missing, catching_damage():
            model.execute(definition.sql)
        if missing and not is_virtual(definition):
            lacking[definition.table] = f"{definition.name} needs an extension of the application's ({missing})"
    return lacking


def _against_changes(model: Connection, layout: Layout, table: str, lacking: dict[str, str]) -> str | None:
    for index in layout.indexes:
        if any(trigger.table.lower() == table.lower() for trigger in index.triggers) and not index.can_tokenize:
            return f"it feeds {index.name}, and {index.hold}"
    with Catching(Fault.UNSUPPORTED) as missing, catching_damage():
        model.execute(f"EXPLAIN DELETE FROM {quote(table)}").fetchall()
    return f"a trigger needs an extension of the application's ({missing})" if missing else lacking.get(table)

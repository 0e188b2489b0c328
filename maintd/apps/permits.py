"""What may be done to a schema: each operation on each object is allowed, or refused with a reason."""

from collections.abc import Collection, Iterable
from contextlib import closing
from enum import StrEnum

from maintd.apps.layout import Layout
from maintd.errors import DeferredError
from maintd.rows.triggers import EVENTS, Effects
from maintd.sqlite.connection import Connection, open_memory, quote, rows, tables_written_by
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault, catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import CREATION_ORDER, is_virtual

WHOLE = "the database"
_STORED = 3


class Operation(StrEnum):
    COPY_ROWS = "backing up row by row"
    VACUUM = "a full VACUUM"
    CHANGE_ROWS = "adding or deleting rows"
    PUT_BACK = "putting rows back"
    REBUILD = "rebuilding from the source"


class Permits:
    """Whatever the survey has not come across is refused."""

    def __init__(self, layout: Layout, breaches: Collection[str] = ()) -> None:
        """`breaches` are the tables with rows that break a constraint."""
        self._layout = layout
        self._verdicts: dict[tuple[Operation, str], str | None] = {}
        self._shadows = {shadow for index in layout.indexes for shadow in index.shadows}
        tables = [table.name for table in layout.stored.tables]
        with closing(open_memory()) as model:
            troubles = _build(model, layout) | {
                name: f"in {name}, {why}" for name, why in layout.unreproducible.items()
            }
            of_tables = [troubles[name] for name in tables if name in troubles]
            self._verdicts[Operation.VACUUM, WHOLE] = next(iter(of_tables), None)
            of_tables += [f"rows of {name} break its constraints" for name in breaches]
            of_tables += [f"{name} stores values that were computed" for name in tables if _computes(model, name)]
            self._verdicts[Operation.COPY_ROWS, WHOLE] = next(iter(of_tables), None)

            for index in (index for index in layout.indexes if not index.can_tokenize):
                feeders = [index.name, *(trigger.table for trigger in index.triggers)]
                troubles |= dict.fromkeys(feeders, f"it feeds {index.name}, and {index.left_alone}")
            troubles = {name.lower(): reason for name, reason in troubles.items()}
            for name in tables:
                self._verdicts[Operation.CHANGE_ROWS, name] = _against_changes(model, name, troubles)
        for index in layout.indexes:
            self._verdicts[Operation.REBUILD, index.name] = _against_rebuilding(index)

    def refusal(self, operation: Operation, name: str = WHOLE) -> str | None:
        if operation is Operation.PUT_BACK and name in self._layout.stored:
            return against_putting_back(self._layout, name)
        return self._verdicts.get((operation, name), f"maintd does not know {name}")

    def require(self, operation: Operation, names: Iterable[str] = (WHOLE,)) -> None:
        for name in names:
            if reason := self.refusal(operation, name):
                raise DeferredError(
                    f"Left out {_about(operation, name)}: {reason}.", "Only the application can do that."
                )

    def refusals(self) -> list[str]:
        """For people."""
        return [
            f"{_about(operation, name)}: {reason}"
            for (operation, name), reason in self._verdicts.items()
            if reason and name not in self._shadows
        ]


def _about(operation: Operation, name: str) -> str:
    return operation if name == WHOLE else f"{operation} in {name}"


def _build(model: Connection, layout: Layout) -> dict[str, str]:
    """Make the schema, empty. Returns what the tables and their indexes need that we lack, by table."""
    lacking = {}
    ordered = sorted(layout.stored.definitions, key=lambda d: (CREATION_ORDER.index(d.type), not is_virtual(d)))
    for definition in ordered:
        # A shadow table is there already, and what rests on a table that is not there fails with it.
        with Catching(Fault.UNSUPPORTED) as missing, catching_damage():
            model.execute(definition.sql)
        if missing and not is_virtual(definition):
            lacking[definition.table] = f"{definition.name} needs an extension of the application's ({missing})"
    model.execute("PRAGMA foreign_keys=ON")
    return lacking


def _computes(model: Connection, table: str) -> bool:
    """An insert would compute a stored generated column again, by our rules."""
    return any(row[6] == _STORED for row in rows(model, f"PRAGMA table_xinfo({quote(table)})"))


def _against_changes(model: Connection, table: str, troubles: dict[str, str]) -> str | None:
    """Triggers and foreign keys carry a change to other tables, and each of those must bear it too."""
    reached = {table}
    with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED) as failure:
        reached |= tables_written_by(model, f"DELETE FROM {quote(table)}")
    if known := [troubles[name.lower()] for name in sorted(reached) if name.lower() in troubles]:
        return known[0]
    return f"its triggers or keys need what maintd lacks ({failure})" if failure else None


def against_putting_back(layout: Layout, table: str, witnessed: Collection[str] = ()) -> str | None:
    """Only what SQLite would get wrong in silence. A function or collation that it lacks fails the statement.

    `witnessed` are the tables and search indexes for which a copy supplies what we cannot work out.
    """
    troubles = {name: f"in {name}, {why}" for name, why in layout.unreproducible.items() if name not in witnessed}
    troubles |= {i.name: f"they feed {i.name}, and {i.left_alone}" for i in layout.indexes if not i.can_tokenize}
    effects = Effects(layout.stored)
    reached = [table, *(name for event in EVENTS.values() for name in effects.of(table, event).events)]
    reached += [index.name for index in layout.indexes if table in index.shadows]
    return next((troubles[name] for name in reached if name in troubles), None)


def _against_rebuilding(index: SearchIndex) -> str | None:
    if index.left_alone or index.unreproducible:
        return index.left_alone or index.unreproducible
    if index.reproducible:
        return None
    return "the application feeds it in a way of its own, so it is kept as data"

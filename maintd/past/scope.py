"""Which tables a request to put rows back is about, and the work file with every version of their rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from graphlib import CycleError, TopologicalSorter

from maintd import apps, copying
from maintd.config.values import suggestion
from maintd.errors import UsageError
from maintd.past.changed import LIVE, Changed
from maintd.past.states import States
from maintd.past.stories import Stories
from maintd.rows import entries, links, purpose
from maintd.rows.retention import EditContext
from maintd.rows.triggers import Effects
from maintd.rows.wanted import ID, ROWID, Table, Wanted
from maintd.sqlite import raw, sqltext
from maintd.sqlite.connection import Connection, attached, column, quote
from maintd.sqlite.constraints import compile_strictly
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import name_list
from maintd.visit import Visit


@dataclass(frozen=True)
class Request:
    tables: Sequence[str] = ()
    """None means all that hold the application's data."""
    only_sessions: bool = False
    edits: bool = False
    """Edits are taken back too, and a row returns as it first was, not as it last was."""
    until: datetime | None = None
    where: str | None = None
    into_the_past: bool = False
    """The database is the older of the two. A row gets the default in a column that it lacks, whatever others have."""


def new_file(visit: Visit, live: Connection, name: str = "wanted.db") -> Wanted:
    path = visit.scratch(name)
    raw.remove(path)
    return Wanted(path, copying.start_like(live, path))


class Scope:
    def __init__(self, visit: Visit, context: EditContext, states: States, request: Request) -> None:
        self.visit = visit
        self.context = context
        self.states = states
        self.request = request
        self.until = states.now if request.until is None else states.at(request.until)
        self.effects = Effects(context.schema)
        self.sessions = apps.sessions_of(context.schema)
        self._stories: dict[str, Stories] = {}
        with visit.db.read() as reader:
            found, shadows = entries.find(reader, context)
            self.entries = {one.shadow: one for one in found}
            self.family = self.sessions.tables(reader) if self.sessions else []
            """The tables whose rows return session by session."""
            tables = {t.name: self._table(reader, t.name) for t in context.schema.tables}
            ordinary = {name: table for name, table in tables.items() if name not in shadows}
            self.keys = links.between(reader, context.schema, ordinary)
            self.chosen = self._parents_first(self._choose(list(ordinary)))
            self.wanted = new_file(visit, reader)
        for one in found:
            tables[one.shadow].title = one.name
        for name in filter(tables.__contains__, self._watched()):
            self.wanted.include(tables[name])
        self.keys = [key for key in self.keys if {key.child, key.parent} <= self.wanted.tables.keys()]
        self.changed = Changed(visit.db, context.schema, self.wanted, self.keys)

    def _table(self, reader: Connection, name: str) -> Table:
        table = Table(reader, name)
        owner = dict(self.sessions.id_columns).get(name) if self.sessions else None
        # After a restore, the id of a message may be that of one in another session.
        return Table(reader, name, [owner]) if owner and owner not in table.shape.primary_key else table

    def _choose(self, ordinary: list[str]) -> list[str]:
        path, request = self.context.target.path, self.request
        standing_alone = [one for one in self.entries.values() if not isinstance(one, entries.Postings)]
        if request.only_sessions and not self.sessions:
            raise UsageError(f"{path} is not a Hermes store, so it has no sessions.", "Use --table.")
        by_title = {name: [name] for name in ordinary}
        for one in standing_alone:
            by_title.setdefault(one.name, []).append(one.shadow)
        chosen = []
        for name in request.tables:
            title = next((title for title in by_title if title.lower() == name.lower()), None)
            if title is None:
                raise UsageError(f"{path} has no ordinary table {name}.", suggestion(name, list(by_title)))
            chosen += by_title[title]
        if request.only_sessions or (self.family and not chosen):
            return list(dict.fromkeys([*self.family, *chosen]))  # locks and routes describe a moment that is over
        if not chosen:
            chosen = [
                name for title, names in by_title.items() if not purpose.lists_migrations(title) for name in names
            ]
        if request.where and len(chosen) > 1:
            raise UsageError("--where is a condition on the rows of one table.", "Name that with --table.")
        return list(dict.fromkeys(chosen))

    def _parents_first(self, names: list[str]) -> list[str]:
        """A table in which triggers keep a summary comes before the tables that it sums up."""
        before: dict[str, list[str]] = {name: [] for name in names}
        for name in names:
            before[name] += [key.parent for key in self.keys if key.child == name and key.on_delete != links.IMPLIED]
            before[name] += [
                other for other, events in self.effects.of(name, "INSERT").events.items() if "UPDATE" in events
            ]
        try:
            graph = {name: [other for other in others if other != name] for name, others in before.items()}
            return [name for name in TopologicalSorter(graph).static_order() if name in before]
        except CycleError:
            return names

    def _watched(self) -> list[str]:
        """With their parents, and the other children of those, which show whether a parent is the same row."""
        watched = [*self.chosen, *(self.family if set(self.family).intersection(self.chosen) else ())]
        watched += [key.parent for key in self.keys if key.child in self.chosen]
        watched += [key.child for key in self.keys if key.parent in watched and key.parent not in self.family]
        for one in self.entries.values():
            feeders = one.tables if isinstance(one, entries.Postings) else [one.shadow]
            if set(feeders).intersection(self.chosen) or not (self.request.tables or self.family):
                watched += one.watched
        return list(dict.fromkeys(watched))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        with attached(self.wanted.connection, self.visit.db.path, LIVE, frozen=False):
            if self.request.where is not None:
                self.matching(self.chosen[0])  # bad SQL is refused before any copy is read
            self.changed.gather(self.states)
            yield

    def stories(self, name: str) -> Stories:
        if name not in self._stories:
            table = self.wanted.tables[name]
            found = self._stories[name] = Stories(self.wanted, self.changed, self.states, table)
            is_plain = name not in self.entries or isinstance(self.entries[name], entries.Texts)
            if table.is_numbered and is_plain:
                children = [k for k in self.keys if k.parent == name and k.parent_columns == table.shape.primary_key]
                found.judge(
                    self.context.schema,
                    self.effects,
                    children,
                    trusting=self.is_narrowed(name),
                    backwards=self.request.into_the_past,
                )
        return self._stories[name]

    def is_named(self, name: str) -> bool:
        return self.wanted.tables[name].title.lower() in map(str.lower, self.request.tables)

    def is_narrowed(self, name: str) -> bool:
        return self.request.where is not None and name == self.chosen[0]

    def matching(self, name: str) -> set[int] | None:
        """The versions that `where` is true of. None if it is not about this table."""
        if self.request.where is None or not self.is_narrowed(name):
            return None
        table, work = self.wanted.tables[name], self.wanted.connection
        if not sqltext.is_one_expression(self.request.where):
            raise UsageError("--where is not one SQL expression.", "An example: --where \"id = 7 OR owner = 'ann'\".")
        titles = table.columns
        if isinstance(one := self.entries.get(name), entries.Texts):
            titles = [table.columns[0], *one.index.columns]
        columns = [f"{quote(stored)} AS {quote(title)}" for stored, title in zip(table.columns, titles, strict=False)]
        source = f"(SELECT {ID}, {', '.join(columns)}, {ROWID} AS rowid FROM main.{table.in_file})"
        query = f"SELECT {ID} FROM {source} AS {quote(table.title)} WHERE ({self.request.where}\n)"
        with Catching(Fault.STATEMENT, Fault.UNSUPPORTED, Fault.OTHER) as refusal, self.changed.reading():
            compile_strictly(work, query)
            return set(column(work, query))
        # What SQLite quotes of it may be a user's text.
        cause = str(refusal).partition(":")[0]
        raise UsageError(f"--where is refused: {cause}.", f"The columns of {table.title} are {name_list(titles)}.")

"""One read-only query on a moment or a copy.

A copy lacks the indexes that a restore builds again. A query that meets one fails, and is run again once it is built.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from maintd import apps
from maintd.apps.layout import Layout
from maintd.errors import BadCopyError, UsageError
from maintd.past.spool import Spool
from maintd.past.stored_rows import what_there_is
from maintd.points import on_demand
from maintd.repository.copy import Copy
from maintd.search import notes
from maintd.search.complete import complete
from maintd.sqlite import faults, fts
from maintd.sqlite.connection import Connection, open_frozen, open_scratch, transaction
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.query import Query
from maintd.sqlite.schema import Schema, Shape
from maintd.visit import Visit

_PROGRESS_OPS = 10_000


@dataclass
class Answer:
    copy: str
    at: datetime
    columns: list[str]
    rows: Spool
    passed_over: list[str]
    """Damage that may have hidden a state nearer to the time."""


def ask(visit: Visit, at: str, sql: str) -> Answer:
    """`at` is a time, a name or a file, as a person typed it."""
    repository = visit.repository
    for copy in repository.choose(at):
        asking = _Asking(visit, copy, sql)
        try:
            columns, rows = asking.answer()
        except BadCopyError as error:
            repository.unreadable[copy.name] = error.cause
        else:
            return Answer(asking.copy.title, asking.copy.taken_at, columns, rows, list(repository.unreadable.values()))
    causes = " ".join(list(repository.unreadable.values())[-3:])
    raise BadCopyError(causes, "`maintd backups list` shows what can be read.")


@dataclass
class _Source:
    schema: Schema
    unfilled: list[SearchIndex]
    """They are defined, and must not be read."""
    file: Path | None = None
    point: on_demand.PointDatabase | None = None

    def connect(self) -> Connection:
        if self.point:
            return self.point.connect()
        assert self.file
        return open_frozen(self.file)


class _Asking:
    def __init__(self, visit: Visit, copy: Copy, sql: str) -> None:
        self._visit = visit
        self.copy = copy
        self._sql = sql
        self._plain = visit.scratch("queried.db")
        self._needed: set[str] = set()
        """The search indexes that the query has been seen to read."""

    def answer(self) -> tuple[list[str], Spool]:
        while True:
            with self._opened() as source:
                if found := self._answer_from(source):
                    return found

    def _answer_from(self, source: _Source) -> tuple[list[str], Spool] | None:
        """None if it needs a search index that this source lacks."""
        unfilled = {table: index.name for index in source.unfilled for table in _tables_of(index)}
        while True:
            self._visit.control.step("querying")
            rows = Spool(self._plain.parent)
            with closing(source.connect()) as connection:
                connection.set_progress_handler(self._visit.control.stop.is_set, _PROGRESS_OPS)
                query = Query(connection, self._sql, set(unfilled))
                failure = None
                try:
                    for row in query.rows():
                        rows.append(row)
                    self._refuse_partial_index(connection, source.schema, query.tables)
                except faults.SqliteError as error:
                    failure = error
                missed = {name.lower() for name in source.point.missed} if source.point else set()
                if lacking := (query.tables | missed) & unfilled.keys():
                    self._needed |= {unfilled[table] for table in lacking}
                    return None
                if not (source.point and missed):
                    if failure:
                        raise self._explain(failure, connection, source.schema, query.tables)
                    return query.columns, rows
            source.point.fill_missed()

    @contextmanager
    def _opened(self) -> Iterator[_Source]:
        with ExitStack() as stack:
            if self.copy.point and not self._needed:
                point = stack.enter_context(on_demand.opened(self.copy.point, self._plain.parent, self._visit.control))
                schema = Schema(point.facts.schema)
                left_out = [index for index in fts.describe(schema) if index.name in point.facts.left_out]
                yield _Source(schema, left_out, point=point)
            else:
                yield self._unpacked()

    def _unpacked(self) -> _Source:
        """With the search indexes that are needed, built as a restore builds them. The others are empty."""
        opened = self._visit.repository.open(self.copy, self._plain)
        self.copy = opened.copy
        with closing(open_frozen(self._plain)) as copy:
            stored = Schema.read(copy)
        if opened.is_archive:
            return _Source(stored, [], file=self._plain)
        indexes = apps.detect(opened.schema).indexes(opened.schema)
        left_out = [index for index in indexes if index.derived and index.name not in stored]
        unfilled = [index for index in left_out if index.name not in self._needed]
        with closing(open_scratch(self._plain)) as copy, transaction(copy):
            for index in unfilled:  # a point keeps its settings, and `complete` would take those for what is left of it
                copy.execute(f"DROP TABLE IF EXISTS {index.shadow('config')}")
        if self._needed:
            with self._visit.to_copy(self._plain) as private:
                notes.assume_nul_rule(private.record, opened.cuts_at_nul)
                if opened.search_settings:
                    notes.take_settings(private.record, opened.search_settings)
                complete(private, opened.schema.minus(d for index in unfilled for d in index.objects(opened.schema)))
        with closing(open_scratch(self._plain)) as copy, transaction(copy):
            for definition in (d for index in unfilled for d in (index.definition, *index.triggers)):
                if not Schema.read(copy).counterpart(definition):
                    copy.execute(definition.sql)
        return _Source(opened.schema, unfilled, file=self._plain)

    def _refuse_partial_index(self, connection: Connection, schema: Schema, tables: set[str]) -> None:
        """The copy holds such an index as the application had it."""
        if not any(index.name.lower() in tables for index in fts.describe(schema)):
            return
        layout = Layout(connection, [])
        for index in layout.indexes:
            is_partial = index.switched_off or (index.left_alone and layout.app.backfill_pending(connection))
            if is_partial and index.name.lower() in tables:
                raise UsageError(
                    f"In {self.copy.title}, the search index {index.name} is incomplete: {index.left_alone}.",
                    "Search the table itself with LIKE, or choose another time.",
                )

    def _explain(self, error: faults.SqliteError, connection: Connection, schema: Schema, read: set[str]) -> Exception:
        fault = faults.classify(error)
        said = str(error)[:300]
        if fault is faults.Fault.DAMAGE:
            return BadCopyError(f"The database in {self.copy.title} is damaged: {faults.describe(error)}.")
        for index in fts.describe(schema):
            if index.option("uncompress") and index.name.lower() in read and said == "SQL logic error":
                fault, said = faults.Fault.UNSUPPORTED, f"{index.name} needs the function {index.option('uncompress')}"
        if fault is faults.Fault.UNSUPPORTED:
            return UsageError(
                f"The query cannot be answered: {said}.",
                "maintd lacks the application's own functions, collations and modules. COLLATE BINARY may do instead.",
            )
        if fault not in (faults.Fault.STATEMENT, faults.Fault.CONSTRAINT):
            return faults.explain(error, self._plain.parent)
        shadows = {shadow for index in fts.describe(schema) for shadow in index.shadows}
        tables = [d.name for d in schema.definitions if d.type in ("table", "view") and d.name not in shadows]
        cause = f"The query fails on {self.copy.title}: {said}."
        if said.startswith("no such table: "):
            return UsageError(cause, what_there_is(said.removeprefix("no such table: "), "tables", tables))
        words = self._sql.lower()
        if words.lstrip().startswith((".", "\\", "show ")):  # another program's way to list them
            return UsageError(cause, f"Only SQL is understood here. {what_there_is('', 'tables', tables)}")
        named = [table.name for table in schema.tables if table.name in tables and table.name.lower() in words]
        if said.startswith("no such column: ") and named:
            columns = [name for table in named for name in Shape.of(connection, table).columns]
            wrong = said.removeprefix("no such column: ").rpartition(".")[2]
            return UsageError(cause, what_there_is(wrong, f"columns of {', '.join(named)}", columns))
        return UsageError(cause, "Correct the query: it is SQLite's SQL.")


def _tables_of(index: SearchIndex) -> list[str]:
    """In lower case. SQLite reads the settings merely to list an index's columns."""
    return [name.lower() for name in (index.name, *index.shadows) if name != f"{index.name}_config"]

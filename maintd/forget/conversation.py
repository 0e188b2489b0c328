"""A conversation to erase. Its parts may lie in different copies, and in none but those."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from maintd import apps, gate
from maintd.apps import editing
from maintd.apps.sessions import Sessions
from maintd.base import files
from maintd.errors import MaintdError
from maintd.forget import statistics
from maintd.forget.records import RecordFilter
from maintd.forget.task import EARLIER, FrameFilter, Reading, Task
from maintd.points import Facts
from maintd.points.facts import MASTER
from maintd.repository.notes import Notes
from maintd.rows.contents import Scan
from maintd.rows.erasure import Erasure, Field, Key
from maintd.sqlite import fts
from maintd.sqlite.connection import Connection, among, listed, quote, value
from maintd.sqlite.relations import differences
from maintd.sqlite.schema import Schema, Shape
from maintd.visit import Visit

_QUOTATIONS = 12
"""Each costs a pass over every byte of every copy."""
_QUOTATION_BYTES = 48
_MOST_TEXT_BYTES = 16_000_000
_SHORTEST_TELLING = 10
"""Fewer characters than this are found by chance."""


class Conversation:
    def __init__(self, application: Sessions, session: str, noted: list[str]) -> None:
        """`noted` are the sessions that an earlier run found."""
        self.name = session
        self.titles: dict[str, str] = {}
        """The newest that each had. They are for the question alone."""
        self._application = application
        self._parts = application.conversation(session)
        self._noted = noted
        self._every_title: set[str] = set()
        self._every_session: set[str] = set()
        self._quotations: list[bytes] = []
        self._texts: set[bytes] = set()
        self._texts_bytes = 0
        self._lasting: dict[Field, set[Key]] = defaultdict(set)

    @property
    def sessions(self) -> list[str]:
        return list(dict.fromkeys([*self._noted, *self._parts.members()]))

    @property
    def private(self) -> list[str]:
        return sorted(title for title in self._every_title if len(title) >= _SHORTEST_TELLING)

    @property
    def needles(self) -> list[bytes]:
        return [*(title.encode(errors="replace") for title in self.private), *self._quotations]

    @property
    def proofs(self) -> list[bytes]:
        return []

    @property
    def hints(self) -> list[bytes]:
        return [*self.needles, *(id.encode(errors="replace") for id in self.sessions)]

    @property
    def texts(self) -> list[bytes] | None:
        return None if self._texts_bytes > _MOST_TEXT_BYTES else list(self._texts)

    def may_be_in(self, schema: Schema) -> bool:
        return apps.sessions_of(schema) is not None

    def owns_file(self, name: str) -> bool:
        self._every_session.update(self.sessions)
        return self._application.owner_of(Path(name), self._every_session) in self.sessions

    def erase_in_file(self, path: Path) -> bool:
        return False

    def learn(self, copy: Connection, scan: Scan) -> bool:
        held, titles = self._parts.held_by(copy), self._application.titles(copy, scan)
        self._every_session.update(titles)
        its_titles = {id: titles[id] for id in held if titles.get(id)}
        self.titles = its_titles | self.titles
        self._every_title.update(its_titles.values())
        if not (held or (apps.sessions_of(Schema.read(copy)) and self._application.holds_messages(copy, self.name))):
            return False
        doomed = self._read([(copy, scan)])
        for field in doomed.ties.lasting:
            self._lasting[field] |= doomed.keys[field]
        self._learn_texts(doomed, copy, scan)
        if not self._quotations:
            texts = doomed.beginnings(copy, scan, _QUOTATION_BYTES)
            texts = [text for text in texts if len(text) >= 2 * _SHORTEST_TELLING]
            self._quotations = texts[:: len(texts) // _QUOTATIONS + 1]
        return True

    def _learn_texts(self, doomed: Erasure, copy: Connection, scan: Scan) -> None:
        for table in doomed.ties.tables:
            columns = map(quote, Shape.of(copy, table).columns)
            texts = ", ".join(f"iif(typeof({name}) IN ('text', 'blob'), CAST({name} AS BLOB), x'')" for name in columns)
            query = f"SELECT {texts} FROM {scan(table)} WHERE {doomed.where(table)}"
            for row in copy.execute(query, (doomed.parameter,)):
                if self._texts_bytes <= _MOST_TEXT_BYTES:
                    self._texts_bytes += sum(map(len, set(row) - self._texts))
                    self._texts.update(row)

    def begin(self, notes: Notes) -> None:
        notes.forgotten[self.name] = self.sessions

    def finish(self, notes: Notes) -> None:
        """The note stays: an id says nothing of the text."""

    def _erasure(self) -> Erasure:
        doomed = self._application.erasure(self.sessions)
        doomed.condemn(self._lasting)
        return doomed

    def _read(self, readings: Iterable[Reading]) -> Erasure:
        doomed = self._erasure()
        for copy, scan in readings:
            doomed.read(copy, scan)
        return doomed

    def count(self, readings: Iterable[Reading]) -> int:
        doomed, count = self._erasure(), 0
        for copy, scan in readings:
            doomed.read(copy, scan)
            count += doomed.count(copy, scan)
        return count

    def may_be_sampled(self, copy: Connection, scan: Scan) -> bool:
        return bool(statistics.samples(copy, scan))

    def erase(self, visit: Visit) -> None:
        layout = visit.layout()
        if not layout.app.sessions:
            with visit.db.read() as reader:
                if not any(value(reader, f"SELECT 1 FROM {quote(table.name)}") for table in layout.stored.tables):
                    return
            raise MaintdError("It is not a store of this application's.")
        context = editing.of(visit.target, visit.record, layout)
        with visit.db.read() as reader:
            doomed = self._read([(reader, quote)])
        with nullcontext() if visit.private else gate.writing(visit, "forget", doomed.ties.tables):
            visit.control.step("deleting the conversation")
            visit.db.wiping = not visit.private
            visit.db.drain(lambda writer: self._application.erase(writer, context, doomed), expecting=layout.stored)
            statistics.drop_samples(visit.db)

    def erase_beside(self, task: Task) -> None:
        every_file = self._application.session_files(task.visit.target.path)
        for file in (file for file in every_file if self.owns_file(str(file))):
            with task.trying(str(file)):
                file.unlink(missing_ok=True)
                files.sync(file.parent)

    def flaw(self, after: Connection, before: Connection, chain: Iterable[Reading], /) -> str | None:
        doomed, schema = self._read(chain), Schema.read(before)
        doomed.read(before)
        if doomed.count(after):
            return "still has rows of it"
        derived = {shadow for index in fts.describe(schema) for shadow in index.shadows}
        for table in schema.tables:
            if table.name not in derived and _lacks_rows(after, table.name, doomed):
                return f"lacks other rows of {table.name}"
        return None

    def frame_filter(self, readings: Iterable[Reading], schemas: dict[int, Facts]) -> FrameFilter | None:
        return RecordFilter(self._read(readings), schemas)

    def rejected_row(self, line: bytes) -> bytes:
        with suppress(ValueError, LookupError, TypeError):
            row = json.loads(line)
            if any(id in row.get("values", ()) for id in self.sessions):
                return b""
            # A row of these tables names its session before any of its text.
            if "values" not in row or row["table"] in dict(self._application.id_columns):
                return line
        raise MaintdError("maintd cannot tell whose text is in the rows that salvage set aside.")

    def is_repeated(self, table: str, copy: Connection) -> bool:
        shadows = {shadow for index in fts.describe(Schema.read(copy)) for shadow in index.shadows}
        return table in (MASTER, *shadows, *self._erasure().tables_of(copy))


def _lacks_rows(new: Connection, table: str, doomed: Erasure) -> bool:
    shape, stays = Shape.of(new, table), f"NOT ifnull({doomed.where(table)}, 0)"
    links = [field.column for field in doomed.ties.unlinked if field.table == table]
    rest = replace(shape, columns=[name for name in shape.columns if name not in links])
    if value(new, f"{differences(table, rest, 'main', EARLIER, stays, removed=False)} LIMIT 1", doomed.parameter):
        return True
    for link in links:
        others = f"{stays} AND NOT ifnull({quote(link)} {among('?2')}, 0)"
        query = differences(table, replace(shape, columns=[link]), "main", EARLIER, others, removed=False)
        if value(new, f"{query} LIMIT 1", doomed.parameter, listed(doomed.sessions)):
            return True
    return False

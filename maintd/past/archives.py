"""Looking into the archives. None of this opens the database."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any

import msgspec

from maintd import apps
from maintd.apps.base import App
from maintd.base import files
from maintd.errors import UsageError
from maintd.repository.opening import OpenedCopy
from maintd.repository.repository import unsearched
from maintd.rows.contents import records
from maintd.rows.expired import Expired, Name
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


class Archives:
    def __init__(self, visit: Visit, *, offsite: bool) -> None:
        self._visit = visit
        self._offsite = offsite
        self.repository = visit.repository

    def _each(self) -> Iterator[tuple[OpenedCopy, App]]:
        if not self._offsite:
            self.repository.require_disk()
        for copy in self.repository.each(
            [*self.repository.local("archive"), *(self.repository.only_offsite("archive") if self._offsite else ())]
        ):
            yield copy, apps.detect(Schema.read(copy.connection))

    def _labelled(self, copy: OpenedCopy, items: Iterable[msgspec.Struct]) -> Iterator[dict[str, Any]]:
        for item in items:
            yield {"database": self._visit.target.name, "archive": copy.name, **msgspec.structs.asdict(item)}

    def entries(self) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        for copy, app in self._each():
            entries += self._labelled(copy, app.contents.entries(copy.connection))
        return entries

    def search(self, text: str, limit: int) -> list[dict[str, Any]]:
        hits: list[dict[str, Any]] = []
        for copy, app in self._each():
            hits += self._labelled(copy, islice(app.contents.search(copy.connection, text), limit - len(hits)))
            if len(hits) == limit:
                break
        return hits

    def unsearched(self) -> str | None:
        return None if self._offsite else unsearched(self.repository, "archive")

    def export(self, id: str) -> IO[bytes]:
        """JSON Lines in a nameless file, which outlives the visit: a slow reader must not hold the run lock."""
        gathered = self._visit.scratch("session.db")
        out = tempfile.TemporaryFile(dir=gathered.parent)  # noqa: SIM115
        try:
            for row in self._rows(id):
                line = msgspec.json.encode(row) + b"\n"
                files.need_space(gathered.parent, len(line), "the export")
                out.write(line)
            if not out.tell():
                raise UsageError(f"No archive holds {id}.{self.repository.caveat()}", "See `maintd archive list`.")
        except BaseException:
            out.close()
            raise
        out.seek(0)
        return out

    def _rows(self, id: str) -> Iterator[dict[str, Any]]:
        gathered = self._visit.scratch("session.db")
        found, name = None, Name.of(id, self._visit.target)
        for copy, app in self._each():
            if app.sessions and app.sessions.holds(copy.connection, id):
                found = app.sessions
                found.gather(gathered, copy.plain, id)
            elif table := Schema.read(copy.connection).get(id):
                yield from records(copy.connection, table.name)
            elif not app.sessions or id.partition(":")[0].lower() in name.likely:
                yield from Expired(copy.connection).export(name)
        if found:
            with closing(open_frozen(gathered)) as session:
                yield from found.export(session)

"""Looking into the archives. None of this opens the database."""

import heapq
import tempfile
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

import msgspec

from maintd import apps
from maintd.apps.base import App
from maintd.base import files
from maintd.errors import UsageError
from maintd.past.finding import CopySearch
from maintd.repository.opening import OpenedCopy
from maintd.repository.repository import unsearched
from maintd.rows.contents import records
from maintd.rows.expired import Expired, Name
from maintd.rows.matching import Query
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

    def entries(self) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        for copy, app in self._each():
            label = {"database": self._visit.target.name, "archive": copy.name}
            entries += [label | msgspec.structs.asdict(entry) for entry in app.contents.entries(copy.connection)]
        return entries

    def search(self, query: Query, limit: int) -> list[dict[str, Any]]:
        """`find` over the archives alone, with an answer for each row. The best first, and then the newest."""
        if not self._offsite:
            self.repository.require_disk()
        search = CopySearch(self._visit, query)
        sightings = search.sightings("archive", offsite=self._offsite)
        best = heapq.nlargest(limit, sightings, key=lambda seen: (seen.hit.score, seen.hit.time_s or 0))
        return [
            {
                "database": self._visit.target.name,
                "archive": seen.place.name,
                "id": seen.hit.id,
                "row": seen.hit.row,
                "excerpt": seen.hit.excerpt,
                "kind": seen.hit.kind,
                "title": search.titles.get(seen.hit.id, "") if seen.hit.kind == "session" else "",
                "time_s": seen.hit.time_s,
            }
            for seen in best
        ]

    def unsearched(self) -> str | None:
        return None if self._offsite else unsearched(self.repository, "archive")

    def export(self, id: str) -> IO[bytes]:
        """JSON Lines in a nameless file, which outlives the visit, so that a slow reader leaves no work folder."""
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

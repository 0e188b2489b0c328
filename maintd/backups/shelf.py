"""Reading through the copies of a database, local or off-site, with one of them unpacked at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from maintd.backups import catalog, container, offsite
from maintd.backups.catalog import Kind
from maintd.errors import BadCopyError
from maintd.sqlite.connection import Connection, open_frozen
from maintd.visit import Visit


@dataclass(frozen=True)
class Opened:
    """Valid until the next one is asked for."""

    name: str
    plain: Path
    connection: Connection


class Shelf:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self.unreadable: list[str] = []
        """The copies that were passed over."""

    def local(self, kind: Kind, only: str | None = None) -> Iterator[Opened]:
        """Newest first."""
        for copy in catalog.backups(self._visit.target, kind):
            if only in (None, copy.path.name):
                yield from self.file(copy.path)

    def remote(self, kind: Kind, only: str | None = None) -> Iterator[Opened]:
        """Those of which there is no good local copy."""
        visit = self._visit
        here = {copy.path.name for copy in catalog.backups(visit.target, kind) if copy.good} - set(self.unreadable)
        for copy in offsite.copies(visit.target, visit.control, kind):
            if copy.name not in here and only in (None, copy.name):
                fetched = offsite.fetch(visit, copy)
                yield from self.file(fetched)
                fetched.unlink()

    def file(self, path: Path) -> Iterator[Opened]:
        plain = self._visit.scratch("shelf.db")
        try:
            container.unpack(path, plain, self._visit.control)
        except BadCopyError:
            self.unreadable.append(path.name)
            return
        with closing(open_frozen(plain)) as connection:
            yield Opened(path.name, plain, connection)

    def caveat(self) -> str:
        return f" Could not be read: {', '.join(self.unreadable)}." if self.unreadable else ""

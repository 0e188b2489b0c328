"""Reading through the copies of a database, local or off-site, with one of them unpacked at a time."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from maintd.errors import BadCopyError
from maintd.repository import catalog, sources
from maintd.repository.catalog import Kind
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

    def each(self, copies: Iterable[sources.Copy]) -> Iterator[Opened]:
        plain = self._visit.scratch("shelf.db")
        for copy in copies:
            try:
                sources.open_copy(self._visit, copy, plain)
            except BadCopyError:
                self.unreadable.append(sources.name_of(copy))
                continue
            with closing(open_frozen(plain)) as connection:
                yield Opened(sources.name_of(copy), plain, connection)

    def local(self, kind: Kind, only: str | None = None) -> Iterator[Opened]:
        """Newest first."""
        if only is None:
            self.unreadable += [copy.path.name for copy in catalog.backups(self._visit.target, kind) if not copy.good]
        return self.each(sources.find(self._visit, kind, Path(only) if only else None, ["local"]))

    def remote(self, kind: Kind, only: str | None = None) -> Iterator[Opened]:
        """Those of which there is no good local copy."""
        return self.each(sources.find(self._visit, kind, Path(only) if only else None, ["offsite"]))

    def caveat(self) -> str:
        return f" Could not be read: {', '.join(self.unreadable)}." if self.unreadable else ""

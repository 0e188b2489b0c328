"""What salvage asks a profile. Of an unknown application nothing can be said."""

from collections.abc import Callable, Iterator, Mapping

from maintd.sqlite.connection import Connection

Row = Mapping[str, object]
"""Those values of a row that are known, by column."""
Find = Callable[[str, int], Row | None]
"""Looks a rowid up in a table of the damaged file, shadow tables included."""


class Recovery:
    def session_of(self, table: str, row: Row) -> str | None:
        """The session that is the poorer for losing this row."""
        return None

    def confirms(self, table: str, rowid: int, row: Row, find: Find) -> bool | None:
        """Whether a second copy agrees with a row that was pieced together. None if there is none to ask."""
        return None

    def rebuild(self, table: str, rowid: int, remains: Row, find: Find) -> Row | None:
        """A stand-in for a lost row, from its remains and a second copy. It must say that it is one."""
        return None

    def placeholders(self, table: str, connection: Connection) -> Iterator[Row]:
        """For a table that has lost rows: a bare row for each one that surviving rows depend on."""
        return iter(())

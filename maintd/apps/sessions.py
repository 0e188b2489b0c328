"""What a profile offers if its application keeps history in sessions that can be brought back one by one."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from maintd.rows.contents import Scan
from maintd.rows.erasure import Erasure
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.database import Database
from maintd.sqlite.relations import Selection


@dataclass
class Outcome:
    session_added: bool = False
    messages: int = 0
    files: int = 0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What could not come back."""
    added: list[tuple[Selection, str]] = field(default_factory=list)
    """The rows that did, children first, each selection with its parameter."""
    unmarked: bool = False
    """The application had marked it as deleted, and would refuse to continue it."""
    too_large_to_add_live: bool = False
    """So many stored messages must make way that the application would be kept waiting."""


class Session(Struct, frozen=True):
    id: str
    title: str
    messages: int
    """How many were added or removed."""


class SessionChanges(Struct):
    added: list[Session]
    removed: list[Session]
    shortened: list[Session]


class _Reinstating(Protocol):
    outcome: Outcome

    def plan(self) -> None:
        """Only reads the store. Fills `outcome` with what is missing."""

    def carry_out(self) -> None:
        """Takes nothing away, so it can be run again."""


@dataclass
class PastRows:
    """The versions of a table's rows in one copy."""

    connection: Connection
    source: str
    """What to write after FROM. It takes no condition."""
    lifetimes: Iterator[tuple[int, int]]
    """For each, in that order, the first and the last of the copy's states that has it."""


Past = Callable[[str], Iterator[PastRows]]
"""Gives them for a table, one copy at a time."""


class Unsaved(Protocol):
    """Messages of one session that the application has left in a file beside the database."""

    session: str
    has_row: bool
    count: int
    added: int
    too_large_to_add_live: bool

    def steps(self, writer: Connection) -> Iterator[None]: ...


class Conversation(Protocol):
    """The sessions that the application shows, or deletes, together with one."""

    def held_by(self, copy: Connection) -> list[str]:
        """Those of them that a copy holds. Give the newest first."""

    def members(self) -> list[str]:
        """All that are known so far, in the order in which to restore them."""


class Sessions(Protocol):
    table: str
    """That of the sessions themselves."""
    title_column: str
    id_columns: tuple[tuple[str, str], ...]
    """The tables that hold a conversation, each with its column for the session id."""

    def is_bookkeeping(self, table: str, column: str) -> bool:
        """Whether the application keeps this column of a session's rows up to date as the session goes on."""

    def titles(self, copy: Connection, scan: Scan = quote) -> dict[str, str]: ...

    def conversation(self, session: str) -> Conversation: ...

    def holds_messages(self, copy: Connection, session: str) -> bool: ...

    def holds(self, copy: Connection, session: str) -> bool: ...

    def gather(self, out: Path, plain: Path, session: str) -> None:
        """Add what one copy holds of a session to `out`. Give the newest first."""

    def export(self, gathered: Connection) -> Iterator[dict[str, Any]]: ...

    def reinstatement(self, db: Database, context: EditContext, gathered: Path, session: str) -> _Reinstating: ...

    def unsaved(self, db: Database, context: EditContext, past: Past) -> Iterator[Unsaved]: ...

    def changes(self, connection: Connection, before: str, after: str) -> SessionChanges:
        """Between two attached databases."""

    def tables(self, connection: Connection) -> list[str]:
        """Those whose rows come back with a session."""

    def deleted(self, lost: Connection, live: str, left_at: Mapping[str, Mapping[int, int]]) -> dict[str, int]:
        """The sessions of which `lost` has rows, parents first, each with the number of its messages there.

        Afterwards `lost` holds each of them whole, for `gather`. `left_at` orders the deletions.
        """

    def erasure(self, sessions: list[str]) -> Erasure: ...

    def erase(self, writer: Connection, context: EditContext, doomed: Erasure) -> Iterator[None]:
        """Delete in small steps, with the application's triggers. Any yield may be a commit."""

    def session_files(self, database: Path) -> list[Path]:
        """Those beside the database that hold a session's text."""

    def owner_of(self, file: Path, sessions: Collection[str]) -> str | None:
        """The one of these sessions whose file it is, by its path alone. None where several could claim it."""

    def other_places(self, database: Path) -> list[Path]:
        """Where the application may have repeated what was said."""

"""What is being erased, and how far that has got."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from maintd.errors import DeferredError, Exit, MaintdError
from maintd.points import Facts
from maintd.points.frames import Body
from maintd.repository.notes import Notes
from maintd.repository.repository import Repository
from maintd.rows.contents import Scan
from maintd.sqlite.connection import Connection
from maintd.sqlite.faults import SqliteError, explain
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

Reading = tuple[Connection, Scan]
"""The rows of a file, or the versions of rows that a chain has under one schema."""
EARLIER = "earlier"
"""The name under which a copy is attached to its replacement."""


class FrameFilter(Protocol):
    """It is given every frame of a chain, in order."""

    def sift(self, number: int, body: Body, *, closes: bool) -> Body:
        """`number` is that of the frame's point."""


class Subject(Protocol):
    """A conversation or a secret. It knows rows and bytes, and no kind of copy."""

    @property
    def name(self) -> str:
        """For notes and problems. It gives none of the text away."""

    @property
    def needles(self) -> list[bytes]:
        """What the last search must not find."""

    @property
    def proofs(self) -> list[bytes]:
        """Those of the needles that nothing else could have put there."""

    @property
    def hints(self) -> list[bytes]:
        """Where rows cannot be read, any of these means that it may be there."""

    @property
    def private(self) -> list[str]:
        """What maintd's own records and messages must not quote."""

    @property
    def texts(self) -> list[bytes] | None:
        """All that was learned of it. None if that is too much to keep."""

    def may_be_in(self, schema: Schema) -> bool:
        """Whether a database among the application's other files could have rows of it."""

    def owns_file(self, name: str) -> bool:
        """Whether the whole of one of the application's files goes."""

    def erase_in_file(self, path: Path) -> bool:
        """From a file that stays, in place. Says whether that changed."""

    def learn(self, copy: Connection, scan: Scan) -> bool:
        """Before anything is changed, newest first. Says whether that copy has rows of it."""

    def begin(self, notes: Notes) -> None:
        """Note what a second run would need to know, once the rows are gone."""

    def finish(self, notes: Notes) -> None: ...

    def count(self, readings: Iterable[Reading]) -> int:
        """How many rows of one file, or of one chain, have to change."""

    def may_be_sampled(self, copy: Connection, scan: Scan) -> bool:
        """Whether the statistics of ANALYZE may quote it."""

    def erase(self, visit: Visit) -> None:
        """From the rows of the live database or of a private copy, with the search indexes kept level."""

    def erase_beside(self, task: "Task") -> None:
        """From the application's transcript files."""

    def flaw(self, after: Connection, before: Connection, among: Iterable[Reading], /) -> str | None:
        """How a replacement differs from its original in more than this. `after` has that attached as EARLIER.

        A point is judged `among` the others of its chain, any of which may share a row with it.
        """

    def frame_filter(self, readings: Iterable[Reading], schemas: dict[int, Facts]) -> FrameFilter | None:
        """None if each point has to be made into a database. `schemas` are by the first point that has each."""

    def rejected_row(self, line: bytes) -> bytes:
        """A line of what salvage set aside, as it may stay. Raises if that cannot be told."""

    def is_repeated(self, table: str, copy: Connection) -> bool:
        """Whether a needle in that table is the text of somebody else, which has to stay."""


@dataclass
class Task:
    visit: Visit
    subject: Subject
    rewritten: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """What may still hold the text, and why."""
    not_ours: list[str] = field(default_factory=list)
    """Places that may hold it, and that no run of ours could change."""
    exit_code: Exit = Exit.OK

    @property
    def repository(self) -> Repository:
        return self.visit.repository

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """One copy's failure does not keep the text in the others."""
        try:
            yield
        except (MaintdError, SqliteError, OSError) as error:
            self.visit.control.check()
            if isinstance(error, OSError):
                self.leave(name, MaintdError(f"{error.filename or name}: {error.strerror}."))
            else:
                self.leave(name, error if isinstance(error, MaintdError) else explain(error, Path(name)))

    def leave(self, name: str, reason: MaintdError) -> None:
        self.left.setdefault(self.masked(name), self.masked(str(reason)))
        waits = isinstance(reason, DeferredError) or reason.exit_code is Exit.BUSY
        self.exit_code = Exit.BUSY if waits and self.exit_code is not Exit.FAILED else Exit.FAILED

    def masked(self, text: str) -> str:
        for private in self.subject.private:
            text = text.replace(private, "[forgotten]")
        return text

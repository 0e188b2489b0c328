"""What is being erased, and how far that has got."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from maintd.apps.sessions import Sessions
from maintd.errors import DeferredError, Exit, MaintdError
from maintd.rows.erasure import Erasure
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit


@dataclass
class Task:
    visit: Visit
    application: Sessions
    sessions: list[str]
    rewritten: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """What may still hold the text, and why."""
    exit_code: Exit = Exit.OK

    def erasure(self) -> Erasure:
        return self.application.erasure(self.sessions)

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """One copy's failure does not keep the text in the others."""
        try:
            yield
        except (MaintdError, SqliteError, OSError) as error:
            self.visit.control.check()
            if isinstance(error, OSError):
                failure = MaintdError(f"{error.filename or name}: {error.strerror}.")
            else:
                failure = error if isinstance(error, MaintdError) else explain(error, Path(name))
            self.left[name] = str(failure)
            waits = isinstance(failure, DeferredError) or failure.exit_code is Exit.BUSY
            self.exit_code = Exit.BUSY if waits and self.exit_code is not Exit.FAILED else Exit.FAILED

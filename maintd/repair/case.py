"""What every rung is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from maintd import app_service
from maintd.base import units
from maintd.errors import DeferredError
from maintd.health.doubts import BackupComparison
from maintd.model import Diagnosis, Figures
from maintd.sqlite import holders
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


@dataclass(frozen=True)
class Options:
    check_only: bool = False
    no_backup: bool = False
    allow_loss: bool = False
    schema_from: Path | None = None
    unattended: bool = False


@dataclass
class Case:
    visit: Visit
    options: Options
    known: Schema
    """The last good schema, or the one that was lent."""
    diagnosis: Diagnosis
    figures: Figures = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    nothing_survived: bool = False
    written_back: bool = False

    @cached_property
    def comparison(self) -> BackupComparison:
        return BackupComparison(self.visit)

    @contextmanager
    def stalling(self, expected_s: float, work: str, let_go: Callable[[], None] = lambda: None) -> Iterator[None]:
        """For work that holds the write lock to its end. Past the stall limit, the application is stopped or we wait.

        One whose writes fail anyway has nothing to lose. `let_go` ends our own reads before it is stopped.
        """
        visit, target = self.visit, self.visit.target
        if expected_s <= target.vacuum.max_stall_s or not holders.is_open(target.path):
            yield
        elif app_service.can_stop(target):
            let_go()
            with app_service.stopped(visit):
                yield
        elif self.writes_fail:
            yield
        else:
            raise DeferredError(
                f"{target.path} is damaged: {self.diagnosis.summary()}. {work} would keep "
                f"{holders.names(holders.find(target.path))} waiting for about {units.span(expected_s)}, "
                f"more than vacuum.max_stall ({units.span(target.vacuum.max_stall_s)}).",
                "Stop the application and run `maintd repair`, or raise that limit.",
            )

    @property
    def writes_fail(self) -> bool:
        """The figure is missing when the file does not even open."""
        return bool(self.diagnosis.figures.get("write_probe", "failed") == "failed")

    def consents(self, question: str) -> bool:
        return self.options.allow_loss or self.visit.control.confirm(question)


@dataclass(frozen=True)
class Rung:
    name: str
    fits: Callable[[Case], bool]
    apply: Callable[[Case], str | None]
    """Returns the name of what it did, if that is not its own."""

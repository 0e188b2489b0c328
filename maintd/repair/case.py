"""What every rung is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from maintd.health.doubts import BackupComparison
from maintd.model import Diagnosis, Figures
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

    def consents(self, question: str) -> bool:
        return self.options.allow_loss or self.visit.control.confirm(question)


@dataclass(frozen=True)
class Rung:
    name: str
    fits: Callable[[Case], bool]
    apply: Callable[[Case], str | None]
    """Returns the name of what it did, if that is not its own."""

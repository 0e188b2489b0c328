"""The records that every layer shares. Their fields are the JSON output and the stored formats: only add."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from maintd import tasks
from maintd.base.clock import now
from maintd.errors import Exit, worst_exit

JOBS = tasks.WEEKLY

Figures = dict[str, Any]
"""What a job measured, as JSON values. Units go in the names."""
SearchSettings = dict[str, dict[str, int | float | str]]
"""By FTS5 index, what the application has stored in it, such as its ranking."""


class Definition(Struct, frozen=True):
    """One row of `sqlite_master`, less its root page."""

    type: str
    name: str
    table: str
    sql: str


class Counters(Struct, frozen=True):
    """What only moves forward in a database that keeps its history."""

    sequences: dict[str, int] = {}
    tables: list[str] = []
    has_rows: bool = False
    application_id: int = 0
    inode: int = 0
    schema_version: int = 0
    highest: dict[str, int] = {}
    """The highest id in each table that has a sequence."""
    filled: list[str] = []
    """The tables that have rows."""
    used_pages: int = 0
    least_pages: int = 0
    """The file cannot become shorter than this, short of a change to its schema. 0 with auto-vacuum."""
    changes: int = 0
    """The change counter in the file's header."""
    history_missing: str | None = None
    """In a copy that was taken while that alarm stood: what was found."""


class Harm(StrEnum):
    """What a finding is about, which decides the rung that fits."""

    SEARCH = "search"  # a full-text index, its definition or its triggers
    SCHEMA = "schema"  # a duplicate or garbled row of sqlite_master
    INDEX = "index"  # an ordinary index whose pages are sound
    PAGES = "pages"  # the b-tree of something that can be derived again, or pages that nothing owns
    FREELIST = "freelist"
    TABLE = "table"  # the application's own rows
    FILE = "file"  # the header, the size or the schema's own b-tree
    HISTORY = "history"  # the database was emptied, recreated or rolled back
    HOLDER = "holder"  # a process holds the file in a way that makes opening it unsafe


class Finding(Struct, frozen=True):
    harm: Harm
    name: str
    """The table, index or file that is hurt."""
    detail: str
    rows_affected: bool = False
    """Whether the application's own rows are affected, not only what is derived from them."""

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


class Health(StrEnum):
    HEALTHY = "healthy"
    DAMAGED = "damaged"
    HISTORY_MISSING = "history_missing"
    UNSAFE_HOLDER = "unsafe_holder"


class Diagnosis(Struct, kw_only=True):
    health: Health
    quick: bool
    checked_at: datetime
    findings: list[Finding] = []
    notes: list[str] = []
    """What could not be checked, and what is worth knowing but is no damage."""
    figures: Figures = {}
    search_rows_left: int | None = None
    """While a restore or a repair fills the search indexes in: at most how many rows they still lack."""
    unfinished: str | None = None
    """Why a full check could not be finished. It then counts as quick: `healthy` says only that no harm was seen."""

    @classmethod
    def of(cls, findings: list[Finding], *, quick: bool) -> "Diagnosis":
        harms = {finding.harm for finding in findings}
        if Harm.HOLDER in harms:
            health = Health.UNSAFE_HOLDER
        elif harms - {Harm.HISTORY}:
            health = Health.DAMAGED
        else:
            health = Health.HISTORY_MISSING if harms else Health.HEALTHY
        first: dict[tuple[Harm, str], Finding] = {}
        for finding in findings:
            first.setdefault((finding.harm, finding.name), finding)
        return cls(health=health, quick=quick, checked_at=now(), findings=list(first.values()))

    @property
    def healthy(self) -> bool:
        return self.health is Health.HEALTHY

    @property
    def harms(self) -> set[Harm]:
        return {finding.harm for finding in self.findings}

    def summary(self) -> str:
        more = f"; and {len(self.findings) - 3} more" if len(self.findings) > 3 else ""
        return "; ".join(map(str, self.findings[:3])) + more


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"  # there was nothing to do
    DEFERRED = "deferred"  # there is something to do, but not now
    FAILED = "failed"


class Problem(Struct, frozen=True):
    """Something that needs a person's attention."""

    kind: str
    title: str
    detail: str
    command: str
    """What to run next."""
    job: str = ""
    """The job or check that found it, where a kind can have several."""

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.job}" if self.job else self.kind


class JobResult(Struct, kw_only=True):
    job: str = ""
    """One of JOBS, or the command: probe, check, repair, restore, undo, accept and so on."""
    status: Status = Status.OK
    summary: str = ""
    """One line for people: what was done, or the cause and the next step."""
    figures: Figures = {}
    """Output only: what maintd acts on has a field of its own."""
    duration_s: float = 0.0
    exit_code: Exit = Exit.OK
    finished: bool = True
    """False if it was cut short, so that trying again could tell more."""
    raised: list[Problem] = []
    """Status and the alerts keep each until a later result clears its `job`."""
    cleared: list[str] = []
    """The checks that were made, by the `job` that their problems have. What is raised again stays."""


class Run(Struct, kw_only=True):
    """One visit to one database. Logs, history, alerts and metrics all derive from it."""

    run_id: str
    command: str
    database: str
    path: str
    started_at: datetime = field(default_factory=now)
    duration_s: float = 0.0
    dry_run: bool = False
    bytes_before: int = 0
    bytes_after: int = 0
    jobs: list[JobResult] = []
    diagnosis: Diagnosis | None = None

    @property
    def exit_code(self) -> Exit:
        return worst_exit([result.exit_code for result in self.jobs])

"""How one database stands: all its runs so far, folded into what status, alerts, metrics and the schedule need."""

from datetime import datetime, timedelta

from msgspec import Struct, field

from maintd.errors import Exit
from maintd.model import Diagnosis, JobResult, Problem, Run, Status
from maintd.repository.lag import Lag, Place
from maintd.repository.notes import CapturesStopped, CopyNote

TREND_DAYS = 31


class Outcome(Struct, kw_only=True):
    """The latest result of one job."""

    status: Status
    exit_code: Exit
    summary: str
    duration_s: float
    at: datetime
    since: datetime
    """When the job first ended this way, without a break."""
    last_ok_at: datetime | None = None


class Notice(Struct):
    """A problem that alerts know about."""

    since: datetime
    told_at: datetime | None = None


class Alert(Struct, kw_only=True):
    id: str
    severity: str
    title: str
    body: str
    raised_at: datetime
    delivered_to: list[str] = []
    """Digests, because the URLs are secret."""
    attempts: int = 0
    attempted_at: datetime | None = None


class Retry(Struct):
    at: datetime
    count: int
    set_at: datetime


class Measures(Struct):
    is_missing: bool = False
    size_bytes: int = 0
    free_bytes: int | None = None
    """On the fuller of the database's and the backups' filesystems."""
    backup_at: datetime | None = None
    backup_bytes: int = 0
    bad_copies: list[str] = []
    """Archives that failed verification, and such backups and points until a good one has been taken since."""
    points: dict[Place, Lag] = {}
    hold: CapturesStopped | None = None
    history_missing: str | None = None
    """A capture can find that before any probe does."""
    notes_lost: bool = False
    usual_file: str | None = None
    """Set if these settings delete by other rules than the file under which the copies are taken."""
    doubted_s: float = 0
    """How far the clock has lately jumped ahead."""
    deletions: dict[str, CopyNote] = {}
    """The backups that are kept from before a mass deletion, by name."""


class DatabaseStatus(Struct, kw_only=True):
    database: str
    path: str
    first_seen_at: datetime
    seen_at: datetime
    diagnosis: Diagnosis | None = None
    health_since: datetime | None = None
    jobs: dict[str, Outcome] = {}
    measures: Measures = field(default_factory=Measures)
    sizes: list[tuple[datetime, int]] = []
    """One sample a day, oldest first."""
    problems: list[str] = []
    textfile: str | None = None
    notices: dict[str, Notice] = {}
    outbox: list[Alert] = []
    heartbeat_at: datetime | None = None
    slots: dict[str, datetime] = {}
    """When the daemon last served each line of the schedule."""
    destination: str = ""
    """A digest of the remote and the keys under which the daemon last ran a backup."""
    retries: dict[str, Retry] = {}
    raised: dict[str, Problem] = {}
    """What tasks have found, by the check that clears it."""
    troubles: dict[str, str] = {}
    """The same as earlier releases stored it, with only the text."""
    verified_offsite_at: datetime | None = None
    ran_unusually: bool = False
    """The last routine run was made under other settings than the usual ones."""
    failed_urls: list[str] = []
    """Digests of those that failed `alerts test`, until something reaches them."""

    @property
    def unhealthy(self) -> bool:
        return self.diagnosis is not None and not self.diagnosis.healthy

    @property
    def probe_fails(self) -> bool:
        """For a reason other than damage: the file is missing, say, or cannot be written."""
        return "probe" in self.jobs and self.jobs["probe"].exit_code in (Exit.FAILED, Exit.USAGE)

    def absorb(self, run: Run, *, incident_open: bool) -> bool:
        """Take a run in, and say whether the health, or our ability to probe it, has changed."""
        before = self._state()
        self._forget_what_is_over(run)
        for result in run.jobs:
            self._note(result, run.started_at)
            self.take_problems(result.raised, result.cleared)
            if "verify_offsite" in result.cleared and "verify_offsite" not in self.raised:
                self.verified_offsite_at = run.started_at
        # A probe cannot see all that a full check found, so its word does not end an incident.
        diagnosis = run.diagnosis
        if diagnosis and not (diagnosis.quick and diagnosis.healthy and incident_open and self.unhealthy):
            if self.diagnosis is None or self.diagnosis.health is not diagnosis.health:
                self.health_since = run.started_at
            self.diagnosis = diagnosis
        return self._state() != before

    def take_problems(self, raised: list[Problem], cleared: list[str]) -> None:
        for check in cleared:
            self.raised.pop(check, None)
            self.troubles.pop(check, None)
        self.raised |= {problem.job: problem for problem in raised}

    def _forget_what_is_over(self, run: Run) -> None:
        """Drop failures that this run disproves, although it has no result by the same name."""
        named = {result.job for result in run.jobs}
        for job, outcome in list(self.jobs.items()):
            could_not_look = job == "probe" or outcome.exit_code is Exit.USAGE
            is_over = (could_not_look and run.diagnosis is not None) or job == run.command == "run"
            if is_over and job not in named and outcome.status is not Status.OK:
                del self.jobs[job]

    def _state(self) -> tuple[object, bool]:
        return self.diagnosis and self.diagnosis.health, self.probe_fails

    def _note(self, result: JobResult, at: datetime) -> None:
        last = self.jobs.get(result.job)
        # Being kept from trying again does not make a failure go away.
        if last and result.exit_code is Exit.BUSY and last.exit_code in (Exit.FAILED, Exit.USAGE):
            return
        same = last and (last.status, last.exit_code) == (result.status, result.exit_code)
        done = result.status in (Status.OK, Status.SKIPPED)
        self.jobs[result.job] = Outcome(
            status=result.status,
            exit_code=result.exit_code,
            summary=result.summary,
            duration_s=result.duration_s,
            at=at,
            since=last.since if last and same else at,
            last_ok_at=at if done else last.last_ok_at if last else None,
        )

    def note_measures(self, measures: Measures, at: datetime) -> None:
        self.measures, self.seen_at = measures, at
        self.sizes = [sample for sample in self.sizes if timedelta() <= at - sample[0] <= timedelta(days=TREND_DAYS)]
        if measures.size_bytes and (not self.sizes or at - self.sizes[-1][0] >= timedelta(days=1)):
            self.sizes.append((at, measures.size_bytes))

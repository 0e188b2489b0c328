"""Storing a point, if the database is fit to become the state to restore. It needs no run lock."""

import time
from contextlib import suppress
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from maintd import apps, state
from maintd.apps.layout import Layout, less_unreproducible
from maintd.base import units
from maintd.base.clock import now
from maintd.errors import AttentionError, Exit, MaintdError, NoSpaceError, worst_exit
from maintd.health import continuity, loss, preflight
from maintd.health.diagnose import SECOND_LOOK_S, refuse_on
from maintd.model import Counters, JobResult, Status
from maintd.points import Captured, Capturer, UnwrittenChangeError
from maintd.points.chain import describe
from maintd.points.facts import Facts
from maintd.repository import identity, lag, pins, upgrades
from maintd.repository.notes import CapturesStopped, Notes
from maintd.repository.repository import Repository
from maintd.search import observed
from maintd.sqlite.connection import Connection
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.sqlite.schema import Schema
from maintd.state import Record
from maintd.visit import Visit

_TIDY_BYTES = 4_000_000
_NOT_STORED = "No point was stored."


class _WentBackError(AttentionError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"History went missing: {reason}.", continuity.NEXT_STEP)
        self.reason = reason


class Recorder:
    """The one way in which a managed database is captured. Keep it from one capture to the next."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._target = repository.target
        self._control = repository.control
        self._is_prepared = False
        self._tidied_at = float("-inf")
        self._untidy_bytes = 0
        self._before: Facts | None = None
        """Of the newest point, as the last capture began."""
        self._begin(0)

    def _begin(self, era: int) -> None:
        log, max_stall_s = self._repository.points, self._target.vacuum.max_stall_s
        self._capturer = Capturer(log, self._control, max_stall_s=max_stall_s, era=era)
        self._surveyed: tuple[int, dict[str, str]] | None = None

    def watch(self) -> None:
        self._capturer.watch()

    def due(self) -> bool:
        return self._capturer.due()

    def capture(self) -> Captured:
        try:
            return self._try()
        except NoSpaceError:
            if not self._repository.tidy("points"):
                raise
        except _WentBackError:
            # An application that is migrating its schema passes through states that look like a wipe.
            self._control.sleep(SECOND_LOOK_S)
        try:
            return self._try()
        except _WentBackError as error:
            pins.keep_for_missing_history(self._repository, error.reason, self._capturer.era)
        return self._try()

    def tidy(self) -> int:
        """Remove the chains that are due to go, if enough has changed for any to be. Returns how many."""
        repository = self._repository
        rest_s = units.MINUTE if self._target.backup.max_size_bytes or repository.lacking_bytes() > 0 else units.HOUR
        if time.monotonic() < self._tidied_at + rest_s and self._untidy_bytes < _TIDY_BYTES:
            return 0
        self._tidied_at, self._untidy_bytes = time.monotonic(), 0
        return len(repository.tidy("points"))

    def _try(self) -> Captured:
        repository = self._repository
        if not self._is_prepared:
            repository.settle()
        # Both are read before the database is, so that neither can know of a later state than we see.
        noted = repository.notes()
        record = _require_fit(repository, noted)
        if not (self._is_prepared and (repository.folder / identity.FILE).exists()):
            repository.prepare("points")
            repository.observe()
            self._is_prepared = True
        if (noted.era, repository.points.folder) != (self._capturer.era, self._capturer.log.folder):
            self._begin(noted.era)
        # The chain from before the loss ends there, so that it can stay and its last point is the one to go back to.
        last = self._capturer.last_facts() if record.history_missing else None
        new_base = last is not None and not last.marks.history_missing
        try:
            judge = partial(self._judge, record)
            captured = self._capturer.capture(judge, cuts_at_nul=record.cuts_at_nul, new_base=new_base)
        except UnwrittenChangeError as error:
            self._stop(error.cause)
            raise
        self._untidy_bytes += captured.stored_bytes
        if captured.stored_bytes:
            self._notice_upgrade(captured.point.time)
        return captured

    def _notice_upgrade(self, at: datetime) -> None:
        """Looking at the earlier copies costs too much to do at every capture."""
        before, facts = self._before, self._capturer.last_facts()
        if facts and not (before and (before.schema, before.header) == (facts.schema, facts.header)):
            upgrades.notice(self._repository, facts.schema, facts.header.user_version, at)

    def _stop(self, reason: str) -> None:
        with suppress(OSError), self._repository.changing_notes() as noted:  # or else the next capture finds it again
            noted.stopped = CapturesStopped(self._capturer.era, "damage", reason, now())

    def _judge(self, record: Record, reader: Connection) -> Counters:
        layout = Layout(reader, [], unreproducible=record.unreproducible)
        marks = continuity.read_counters(reader, layout, self._target.path)
        self._before = self._capturer.last_facts()
        if record.history_missing:
            marks = replace(marks, history_missing=record.history_missing)
        else:
            self._require_history(record, reader, marks, layout.app.counted)
        layout.indexes = less_unreproducible(layout.indexes, self._unreproducible(reader, layout, marks.schema_version))
        self._capturer.layout = layout
        return marks

    def _require_history(self, record: Record, reader: Connection, marks: Counters, essential: tuple[str, ...]) -> None:
        """By the last point of this era or, without one, by the last probe."""
        last, count = self._before, partial(continuity.count_rows, reader)
        reason = None
        if last and last.era == self._capturer.era:
            essential = essential or apps.detect(Schema(last.schema)).counted
            reason = loss.went_backwards(last.marks, marks, essential, lambda: last.rows, count)
        elif record.marks:
            rows_before = partial(continuity.last_counted, self._repository)
            if reason := loss.went_backwards(record.marks, marks, essential, rows_before, count):
                # The alarm is left to the probe, which has the run lock: a restore may be about to save the record.
                raise AttentionError(f"History went missing: {reason}. {_NOT_STORED}", continuity.NEXT_STEP)
        if reason:
            raise _WentBackError(reason)

    def _unreproducible(self, reader: Connection, layout: Layout, schema_version: int) -> dict[str, str]:
        """The record knows these only after a check of pages, and a point must not leave them out before."""
        if self._surveyed is None or self._surveyed[0] != schema_version:
            found = {}
            for index in () if layout.app.stock else layout.indexes:
                with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED):
                    if index.derived and (reason := observed.against_reproducing(reader, index)):
                        found[index.name] = reason
            self._surveyed = schema_version, found
        return self._surveyed[1]


def _require_fit(repository: Repository, noted: Notes) -> Record:
    """All that can be told without opening the database. Returns its record."""
    visit = Visit(repository.target, repository.control, state.load(repository.target), dry_run=True)
    visit.repository = repository
    refuse_on(preflight.look(visit))
    repository.require_disk()
    record, held = visit.record, noted.captures_stopped
    if held and held.about == "damage":
        raise AttentionError(f"{held.reason} {_NOT_STORED}", "Run `maintd restore --at latest`, or `maintd accept`.")
    refuse_on([finding for finding in record.incident.findings if finding.rows_affected] if record.incident else [])
    return record


def store(repository: Repository) -> Captured:
    """One point, outside the daemon."""
    began = now()
    try:
        captured = Recorder(repository).capture()
    except MaintdError as error:
        lag.fell_behind(repository.target, "local", error)
        raise
    lag.caught_up(repository.target, "local", began)
    return captured


def run(visit: Visit) -> JobResult:
    """One point, and the upkeep that the daemon does between its own."""
    repository = visit.repository
    if visit.dry_run:
        _require_fit(repository, repository.notes())
        return JobResult(summary=f"Would store a point in {repository.place}.")
    captured = store(repository)
    figures = {
        "point_at": captured.point.time.isoformat(),
        "stored_bytes": captured.stored_bytes,
        "expired_chains": len(repository.tidy("points")),
    }
    if captured.stored_bytes:
        result = JobResult(summary=f"Stored a point of {units.size(captured.stored_bytes)}.", figures=figures)
    else:
        summary = f"Nothing has changed since {units.when(captured.point.time)}."
        result = JobResult(status=Status.SKIPPED, summary=summary, figures=figures)
    if repository.placed:
        result.summary += f" The copies lie beside the database, in {repository.folder}, because {repository.placed}."
    if reason := describe(captured.point).marks.history_missing:
        result.summary += f" {continuity.alarm(reason)}"
        result.exit_code = Exit.ATTENTION
    if visit.target.backup.offsite:
        from maintd.jobs import offsite

        try:
            figures["sent_bytes"] = offsite.send(repository, ("points",), thorough=False).sent_bytes
        except MaintdError as error:
            result.status, result.exit_code = Status.FAILED, worst_exit([result.exit_code, error.exit_code])
            result.summary += f" {error}"
    return result

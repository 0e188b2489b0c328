"""Storing a point, if the database is fit to become the state to restore. It needs no run lock."""

from functools import partial

from maintd import apps, state
from maintd.apps.layout import Layout, less_unreproducible
from maintd.base import units
from maintd.base.clock import now
from maintd.config import moments
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import AttentionError, MaintdError
from maintd.health import continuity, preflight
from maintd.health.diagnose import SECOND_LOOK_S, refuse_on
from maintd.model import Counters, JobResult, Status
from maintd.points import Captured, Capturer, Facts, UnwrittenChangeError
from maintd.repository import catalog, lag, offsite_points, timeline
from maintd.repository.timeline import Hold
from maintd.search import observed
from maintd.sqlite.connection import Connection, quote, value
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.sqlite.schema import Schema
from maintd.state import Record
from maintd.visit import Visit

_NOT_STORED = "No point was stored."


class _WentBackError(AttentionError):
    def __init__(self, reason: str) -> None:
        super().__init__(*_went_back(reason))
        self.reason = reason


class Recorder:
    """The one way in which a managed database is captured. Keep it from one capture to the next."""

    def __init__(self, target: Target, control: Control) -> None:
        self._target = target
        self._control = control
        self._begin(timeline.era(target))

    def _begin(self, era: int) -> None:
        log, max_stall_s = timeline.log_of(self._target), self._target.vacuum.max_stall_s
        self._capturer = Capturer(log, self._control, max_stall_s=max_stall_s, era=era)
        self._surveyed: tuple[int, dict[str, str]] | None = None

    def watch(self) -> None:
        self._capturer.watch()

    def due(self) -> bool:
        return self._capturer.due()

    def capture(self) -> Captured:
        try:
            return self._try()
        except _WentBackError:
            # An application that is migrating its schema passes through states that look like a wipe.
            self._control.sleep(SECOND_LOOK_S)
        try:
            return self._try()
        except _WentBackError as error:
            timeline.put_hold(self._target, Hold(self._capturer.era, "history", error.reason, now()))
            raise

    def _try(self) -> Captured:
        # Both are read before the database is, so that neither can know of a later state than we see.
        if (era := timeline.era(self._target)) != self._capturer.era:
            self._begin(era)
        record = _require_fit(self._target, self._control)
        try:
            return self._capturer.capture(partial(self._judge, record), cuts_at_nul=record.cuts_at_nul)
        except UnwrittenChangeError as error:
            timeline.put_hold(self._target, Hold(era, "damage", error.cause, now()))
            raise

    def _judge(self, record: Record, reader: Connection) -> Counters:
        layout = Layout(reader, [], unreproducible=record.unreproducible)
        marks, essential = continuity.read_counters(reader, layout, self._target.path), layout.app.counted
        last = self._capturer.last_facts()
        if last and last.era == self._capturer.era:
            essential = essential or apps.detect(Schema(last.schema)).counted
            if reason := continuity.went_backwards(last.marks, marks, essential) or _replaced(reader, last, marks):
                raise _WentBackError(reason)
        elif record.marks and (reason := continuity.went_backwards(record.marks, marks, essential)):
            # With no hold: the probe judges by the record too, and a restore may be just about to save it.
            raise AttentionError(*_went_back(reason))
        layout.indexes = less_unreproducible(layout.indexes, self._unreproducible(reader, layout, marks.schema_version))
        self._capturer.layout = layout
        return marks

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


def _replaced(reader: Connection, last: Facts, marks: Counters) -> str | None:
    """For a database with no sequence to show it. Only VACUUM shortens a file, and that raises the schema's version."""
    before = last.marks
    shortened = not last.header.auto_vacuum and value(reader, "PRAGMA page_count") < before.used_pages
    if marks.schema_version < before.schema_version or (marks.schema_version == before.schema_version and shortened):
        had = sum(last.rows.get(table, 0) for table in before.tables)
        has = sum(value(reader, f"SELECT count(*) FROM {quote(table)} NOT INDEXED") for table in marks.tables)
        if has < had:
            return f"it was replaced by a file with {units.count(has, 'row')} in place of {had:,}"
    return None


def _require_fit(target: Target, control: Control) -> Record:
    """All that can be told without opening the database. Returns its record."""
    visit = Visit(target, control, state.load(target), dry_run=True)
    refuse_on(preflight.look(visit))
    catalog.require_disk(target)
    record, held = visit.record, timeline.hold(target)
    if record.history_missing:
        raise AttentionError(*_went_back(record.history_missing))
    if held:
        raise AttentionError(f"{held.reason} {_NOT_STORED}", "Run `maintd restore --at latest`, or `maintd accept`.")
    refuse_on([finding for finding in record.incident.findings if finding.rows_affected] if record.incident else [])
    return record


def _went_back(reason: str) -> tuple[str, str]:
    return f"History went missing: {reason}. {_NOT_STORED}", continuity.NEXT_STEP


def run(visit: Visit) -> JobResult:
    """One point, and the upkeep that the daemon does between its own."""
    target, control, began = visit.target, visit.control, now()
    if visit.dry_run:
        _require_fit(target, control)
        return JobResult(summary=f"Would store a point in {timeline.log_of(target).folder}.")
    try:
        captured = Recorder(target, control).capture()
    except MaintdError as error:
        lag.fell_behind(target, "local", error)
        raise
    lag.caught_up(target, "local", began)
    figures = {
        "point_at": captured.point.time.isoformat(),
        "stored_bytes": captured.stored_bytes,
        "expired_chains": len(timeline.expire(target, control)),
    }
    if captured.stored_bytes:
        result = JobResult(summary=f"Stored a point of {units.size(captured.stored_bytes)}.", figures=figures)
    else:
        summary = f"Nothing has changed since {moments.written(captured.point.time)}."
        result = JobResult(status=Status.SKIPPED, summary=summary, figures=figures)
    if target.backup.offsite:
        try:
            figures["sent_bytes"] = offsite_points.send(target, control)
        except MaintdError as error:
            result.status, result.exit_code = Status.FAILED, error.exit_code
            result.summary += f" {error}"
    return result

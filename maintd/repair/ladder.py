"""The ladder: the mildest rung that fits, then check again, until the check passes or no rung is left."""

from contextlib import closing
from pathlib import Path

import structlog

from maintd import gate
from maintd.base import units
from maintd.errors import AttentionError, BadCopyError, DeferredError, Exit, NoSpaceError, UsageError
from maintd.health import continuity, incident, preflight
from maintd.health.diagnose import diagnose, verdict
from maintd.model import Figures, Health, JobResult, Status
from maintd.past.counts import row_counts
from maintd.repair import in_place, on_copy
from maintd.repair.case import Case, Options, Rung
from maintd.restore import undo
from maintd.search import backfill
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen, open_reader
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

RUNGS = (*in_place.RUNGS, *on_copy.RUNGS)
MAX_TRIES = 12


def climb(visit: Visit, options: Options) -> JobResult:
    lent = _lent_schema(options.schema_from) if options.schema_from else None
    planning = options.check_only or visit.dry_run
    diagnosis = diagnose(visit, quick=False, agreement_check="always" if planning else "last")
    if diagnosis.health is not Health.DAMAGED:
        if diagnosis.healthy and diagnosis.quick:
            raise DeferredError(f"No damage was seen, and nothing was changed. {diagnosis.notes[-1]}")
        if diagnosis.healthy and diagnosis.search_rows_left and not planning:
            with gate.writing(visit, "rebuild"):
                backfill.finish(visit)
            result = climb(visit, options)
            result.summary = "Filled in the rest of the search index; the full check passes."
            return result
        if diagnosis.healthy:
            return JobResult(
                summary="Already healthy; nothing was changed.", figures={"rung": "already_healthy"} | row_counts(visit)
            )
        raise AttentionError(verdict(diagnosis))
    case = Case(visit, options, lent or Schema(visit.record.schema), diagnosis)
    if planning:
        names = [rung.name for rung in RUNGS if rung.fits(case)]
        summary = f"{verdict(diagnosis)} It would try, in this order: {', '.join(names)}."
        return JobResult(status=Status.FAILED, summary=summary, figures={"rungs": names}, exit_code=Exit.ATTENTION)

    work = "repair without a copy" if options.no_backup else "repair"
    with incident.attempt(visit, unattended=options.unattended), gate.writing(visit, work):
        visit.repairing = True
        return _climb(case)


def _climb(case: Case) -> JobResult:
    visit = case.visit
    _offer_undo(case)
    _tell_of_failed_writes(case)
    tried: dict[tuple[str, object], str] = {}
    obstacle = ""
    try:
        while case.diagnosis.health is Health.DAMAGED and len(tried) < MAX_TRIES:
            symptoms = frozenset((finding.harm, finding.name) for finding in case.diagnosis.findings)
            # A mild rung may be tried again on other symptoms. One that writes a whole store back gets one try.
            keys = {rung: (rung.name, symptoms if rung in in_place.RUNGS else None) for rung in RUNGS}
            rung = next((rung for rung, key in keys.items() if key not in tried and rung.fits(case)), None)
            if rung is None:
                break
            tried[keys[rung]] = rung.name
            try:
                with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED) as failure:
                    tried[keys[rung]] = _apply(case, rung)
                reason = str(failure)
            except BadCopyError as error:
                reason = error.cause
            if reason:
                obstacle = f" {rung.name} failed: {reason.rstrip('.')}."
                structlog.get_logger().warning("rung.failed", rung=rung.name, reason=reason)
    except (AttentionError, NoSpaceError) as error:
        return _failed(case, str(error), list(tried.values()), error.exit_code)
    if case.diagnosis.health is Health.DAMAGED:
        summary = f"{visit.target.path} is still damaged: {case.diagnosis.summary()}.{obstacle} Run `maintd restore`."
        if case.diagnosis.quick and not obstacle:  # a restore would give up rows that may be sound by now
            summary = (
                f"{visit.target.path} counts as damaged, because the check after the repair could not finish. "
                "Run `maintd check` with the application stopped, and with room on the disk for a copy."
            )
        return _failed(case, summary, list(tried.values()), Exit.ATTENTION)
    if not case.diagnosis.healthy:
        return _failed(case, verdict(case.diagnosis), list(tried.values()), Exit.ATTENTION)

    rungs, counts = list(tried.values()), row_counts(visit)
    said = [f"Repaired by {' and '.join(dict.fromkeys(rungs))}; the full check passes.", *case.remarks]
    if counts:
        said.append(f"It holds {' and '.join(f'{count:,} {table}' for table, count in counts.items())}.")
    if "raw_copy" in case.figures:
        said.append(f"Raw copy: {case.figures['raw_copy']}.")
    held = visit.held()
    if held:
        said.append(preflight.app_of(visit).restart_advice)
    return JobResult(
        summary=" ".join(said), figures={"rung": rungs[-1], "rungs": rungs, "held": held} | counts | case.figures
    )


def _apply(case: Case, rung: Rung) -> str:
    visit, was_written = case.visit, case.written_back
    visit.control.step(f"rung {rung.name}")
    name = rung.apply(case) or rung.name
    fresh = case.written_back and not was_written
    if name in ("set_wal_aside", "restore_backup"):  # of the first, we may have recorded what the foreign WAL claimed
        continuity.accept_loss(visit, of_everything=True)
    elif fresh and not case.figures["salvage"]["lossless"]:
        continuity.accept_loss(visit, of_everything=False)
    if not case.nothing_survived or fresh:
        case.diagnosis = diagnose(visit, quick=False, agreement_check="done" if fresh else "last")
    if case.diagnosis.healthy and case.diagnosis.search_rows_left:
        visit.save()
        backfill.finish(visit)
        case.diagnosis = diagnose(visit, quick=False)
    structlog.get_logger().info("rung.finished", rung=name, health=case.diagnosis.health)
    return name


def _offer_undo(case: Case) -> None:
    visit = case.visit
    assert visit.record.incident
    if kept := incident.kept_copy(visit):
        case.figures["raw_copy"] = kept
    undo.offer(visit, "repair", kept, visit.record.incident.opened_at)


def _tell_of_failed_writes(case: Case) -> None:
    """No repair brings back what was never stored."""
    damage = case.visit.record.incident
    if damage and damage.unwritable_at:
        said = f"Writes were failing when probed at {units.when(damage.unwritable_at)}"
        case.figures["unwritable_at"] = damage.unwritable_at.isoformat()
        if damage.writable_at:
            said += f", and had last worked at {units.when(damage.writable_at)}"
            case.figures["writable_at"] = damage.writable_at.isoformat()
        case.remarks.append(f"{said}: what the application wrote until this repair may never have been stored.")


def _failed(case: Case, summary: str, rungs: list[str], code: Exit) -> JobResult:
    figures: Figures = {"rung": None, "rungs": rungs}
    return JobResult(status=Status.FAILED, summary=summary, figures=figures | case.figures, exit_code=code)


def _lent_schema(path: Path) -> Schema:
    if not path.is_file() or not raw.Header.of(path).valid:
        raise UsageError(f"{path} is not an SQLite database.", "Give --schema-from a database of the same application.")
    with closing(open_reader(path) if raw.sidecar(path, "-wal").exists() else open_frozen(path)) as lender:
        return Schema.read(lender)

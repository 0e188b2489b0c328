"""Restore, undo and accept: the commands that decide where a database's history stands."""

import os
from contextlib import closing
from pathlib import Path

from maintd import app_service, gate
from maintd.backups import raw_copies
from maintd.errors import AttentionError, Exit, MaintdError, UsageError
from maintd.health import continuity, incident, set_aside
from maintd.health.diagnose import diagnose, verdict
from maintd.model import Figures, Health, JobResult, Status
from maintd.restore import origins
from maintd.restore.counts import changes_since, describe_loss, row_counts, what_is_lost
from maintd.restore.undo import offer
from maintd.restore.writeback import create, replace_store, require_alone
from maintd.search import notes
from maintd.sqlite import overwrite, raw
from maintd.sqlite.connection import open_scratch, value
from maintd.sqlite.faults import catching_damage
from maintd.units import when
from maintd.visit import Visit


def restore(visit: Visit, backup: Path | None, to: Path | None, *, yes: bool) -> JobResult:
    path = visit.target.path
    if to is None and not visit.dry_run:
        _refuse_if_held(visit)
    if to is not None and (os.path.lexists(to) or not to.parent.is_dir()):
        problem = "already exists" if to.parent.is_dir() else "lies in a folder that does not exist"
        raise UsageError(f"{to} {problem}.", "Give --to a new file in an existing folder.")
    plain = visit.scratch("restored.db")
    origin = origins.origin(visit, backup, plain)
    if origin is None:
        raise MaintdError(
            f"There is no good backup of {path} in {visit.target.backup_dir}.", "Name one: `maintd restore FILE`."
        )
    figures: Figures = {"backup": str(origin.path), "backup_created_at": origin.created_at.isoformat()}
    plan = f"the backup of {when(origin.created_at)} to {to or path}."
    changes, better = None, "".join(f" {text}" for text in ([] if backup else set_aside.advice(visit)))
    if to is None and path.exists():
        changes = changes_since(visit, plain)
        cost, figures["lost"] = describe_loss(changes, origin.created_at)
        plan += f" {cost}{better}"
        _confirm(visit, f"This restores {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would restore {plan}", figures=figures)

    origins.make_whole(visit, plain, origin.schema, origin.cuts_at_nul, search_settings=origin.search_settings)
    if to is not None:
        create(visit, plain, to, origin.wal)
        return JobResult(summary=f"Restored {plan} It passes the full check.", figures=figures | {"file": str(to)})
    notes.assume_nul_rule(visit.record, origin.cuts_at_nul)
    # A restore that repeats the last, perhaps one cut off after its commit, changes no row.
    # Undo must still reach what the first replaced.
    last, same = visit.record.undo, changes is not None and not any(changes.values())
    repeated = last if last and last.command == "restore" and same else None
    kept = replace_store(visit, plain, "restore", wal_mode=origin.wal, pending=repeated)
    kept = Path(repeated.raw_copy) if repeated and kept else kept
    continuity.forget_schema(visit)
    diagnosis = diagnose(visit, quick=False, agreement_check="done")
    if not diagnosis.healthy:
        raise AttentionError(f"The backup was restored, but the result fails its check. {verdict(diagnosis)}")
    summary = f"Restored the backup of {when(origin.created_at)} to {path}; the full check passes.{better}"
    if kept:
        summary += f" What it replaced is in {kept}: `maintd undo` brings that back."
    return JobResult(summary=summary, figures=figures | row_counts(visit) | {"replaced_copy": kept and str(kept)})


def undo(visit: Visit, *, yes: bool) -> JobResult:
    last, path = visit.record.undo, visit.target.path
    if last and last.command == "undo":
        # Whoever was cut off just before hearing that it worked will run it again, and does not mean "redo".
        summary = f"That was already taken back at {when(last.at)}. `maintd restore {last.raw_copy}` would redo it."
        return JobResult(status=Status.SKIPPED, summary=summary, figures={"replaced_copy": last.raw_copy})
    if last is None or not Path(last.raw_copy).exists():
        reason = f"its raw copy, {last.raw_copy}, is gone" if last else "no repair or restore is on record"
        raise MaintdError(
            f"There is nothing to undo for {path}: {reason}.", "`maintd backups list` shows what can be restored."
        )
    if not visit.dry_run:
        _refuse_if_held(visit)
    earlier = visit.scratch("earlier.db")
    raw.copy(Path(last.raw_copy), earlier, visit.control)
    opens = _fold_logs_in(earlier)
    cost, lost = what_is_lost(visit, earlier if opens else None, last.at)
    plan = f"the {last.command} of {when(last.at)}. {cost}"
    if last.command == "repair":
        plan += " The damage comes back."
    _confirm(visit, f"This takes back {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would take back {plan}", figures={"lost": lost})

    # The record changes last: an undo that is cut off and run again must finish, and not take itself back.
    if opens:
        kept = replace_store(visit, earlier, "undo", wal_mode=bool(visit.record.wal), pending=last)
    else:
        with app_service.stopped(visit), gate.writing(visit, "replace"):
            require_alone(visit)
            kept = raw_copies.keep(visit, "replaced")
            overwrite.overwrite_bytes(path, Path(last.raw_copy))
            continuity.start_afresh(visit)
    if last.command != "repair":
        continuity.forget_schema(visit)
    diagnosis = diagnose(visit, quick=False)
    incident.leave_alone(visit, last.raw_copy)
    offer(visit, "undo", kept)
    summary = f"Took back the {last.command} of {when(last.at)}. What that replaced is in {kept}. {verdict(diagnosis)}"
    return JobResult(summary=summary, figures={"lost": lost, "replaced_copy": str(kept), "health": diagnosis.health})


def accept(visit: Visit, *, yes: bool) -> JobResult:
    diagnosis = diagnose(visit, quick=True)
    if diagnosis.healthy:
        return JobResult(status=Status.SKIPPED, summary="No history is missing, so there is nothing to accept.")
    if diagnosis.health is not Health.HISTORY_MISSING:
        return JobResult(status=Status.FAILED, summary=verdict(diagnosis), exit_code=Exit.ATTENTION)
    plan = f"{diagnosis.summary()}. Backups resume, and in time rotate away those that hold the old history."
    _confirm(visit, f"This accepts that {plan}", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would accept that {plan}")
    continuity.start_afresh(visit)
    diagnose(visit, quick=True)
    return JobResult(summary=f"Accepted that {plan}")


def _refuse_if_held(visit: Visit) -> None:
    if not visit.target.service:
        require_alone(visit)


def _confirm(visit: Visit, statement: str, yes: bool) -> None:
    if not (yes or visit.dry_run or visit.control.confirm(f"{statement} Go ahead?")):
        raise UsageError(f"{statement} Nothing has been changed.", "Add --yes to go ahead.")


def _fold_logs_in(copy: Path) -> bool:
    """Make a raw copy one plain file. False if SQLite cannot open it."""
    if not raw.Header.of(copy).valid:
        return False
    with catching_damage() as damage, closing(open_scratch(copy)) as db:
        value(db, "PRAGMA journal_mode=DELETE")
    return not damage

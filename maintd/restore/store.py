"""Restore and undo: the commands that decide where a database's history stands."""

import os
import shlex
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path

import msgspec
import structlog

from maintd import app_service, gate
from maintd.base import workfiles
from maintd.base.units import count, when
from maintd.errors import AttentionError, BusyError, DeferredError, MaintdError, NoSpaceError, UsageError
from maintd.health import continuity, incident, set_aside
from maintd.health.diagnose import diagnose, verdict
from maintd.model import Diagnosis, Figures, JobResult, Status
from maintd.past.counts import changes_since, describe_loss, row_counts, what_is_lost
from maintd.points import describe
from maintd.repository import opening, pins, raw_copies
from maintd.repository.copy import named
from maintd.repository.opening import OpenedCopy
from maintd.restore import files, origins, reverse
from maintd.restore.undelete import add_new_rows
from maintd.restore.undo import FILES_RESTORED, FILES_TAKEN_BACK, OF_ROWS, add_files, of_whole_store, offer
from maintd.restore.writeback import create, make_place, replace_store, require_alone
from maintd.search import notes
from maintd.search.complete import fill_in
from maintd.sqlite import overwrite, raw
from maintd.sqlite.connection import attached, open_frozen, open_scratch, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema
from maintd.visit import Visit, confirm


def restore(
    visit: Visit,
    backup: Path | str | None,
    to: Path | None,
    *,
    yes: bool,
    at: str | None = None,
    keep_new_rows: bool = False,
    listener: reverse.Listener | None = None,
) -> JobResult:
    """Either of `backup` and `at` is a time, a name or a file, as a person typed it."""
    path, repository = visit.target.path, visit.repository
    if at is not None and not at.strip():
        raise UsageError("--at is empty.", "Give a time, or leave it out.")
    wanted = str(backup) if backup else at
    if to is None and (replaced_files := files.kept_at(visit, wanted)):
        return files.restore_kept(visit, replaced_files, yes=yes)
    if to is None and not visit.dry_run:
        _refuse_if_held(visit)
    if to is not None and (os.path.lexists(to) or not to.parent.is_dir()):
        problem = "already exists" if to.parent.is_dir() else "lies in a folder that does not exist"
        raise UsageError(f"{to} {problem}.", "Give --to a new file in an existing folder.")
    plain = visit.scratch("restored.db")
    origin = origins.origin(visit, wanted, plain)
    figures: Figures = {"backup": str(_where(visit, origin)), "backup_created_at": origin.taken_at.isoformat()}
    if origin.point:
        figures["point_at"] = origin.taken_at.isoformat()
    if to is None and path.exists():
        origins.refuse_if_anothers(visit, origin)
    is_from_here = origin.source is None or (origin.host, origin.source) == (socket.gethostname(), str(path))
    whose = "" if is_from_here else f" It was made of {origin.source} on {origin.host}."
    plan = f"{origin.title} to {to or path}.{whose}"
    changes, better = None, "".join(f" {text}" for text in _caveats(visit, origin))
    if to is None and path.exists():
        changes = changes_since(visit, plain)
    if keep_new_rows and changes is None:
        raise UsageError(f"{path} cannot be read, so it has no new rows to keep.", "Leave out --keep-new-rows.")
    with_files = files.WithStore(visit, None if to else origin.copy)
    if to is None and path.exists():
        cost, figures["lost"] = _cost(changes, origin, keep_new_rows)
        plan += f" {cost}"
        confirm(visit, f"This restores {plan}{with_files.plan}{better}", yes)
    if visit.dry_run:
        return with_files.report(JobResult(summary=f"Would restore {plan}{better}", figures=figures))

    origins.make_whole(
        visit,
        plain,
        origin.schema,
        origin.cuts_at_nul,
        donor=None if changes is None else path,
        donor_is_sound=True,
        later=to is None and visit.target.upkeep and not keep_new_rows,  # or nobody would go on after a kill
        search_settings=origin.search_settings,
    )
    if to is not None:
        create(visit, plain, to, origin.wal)
        summary = f"Restored {plan} It passes the full check.{better}"
        return JobResult(summary=summary, figures=figures | {"file": str(to)})
    notes.assume_nul_rule(visit.record, origin.cuts_at_nul)
    result = JobResult()
    with repository.captures_paused(), app_service.stopped(visit):
        require_alone(visit)
        if keep_new_rows:  # only now can no more be added
            result = add_new_rows(visit, plain, listener)
            changes = changes_since(visit, plain)
        is_same = changes is not None and not any(changes.values()) and _has_same_schema(path, plain)
        kept = _put_in_place(visit, origin, with_files, is_same=is_same)
    if origin.copy.inherited and origin.copy.offsite:
        repository.go_on_from_remote()
    continuity.forget_schema(visit)
    diagnosis = diagnose(visit, quick=False, agreement_check="done")
    if diagnosis.healthy and diagnosis.search_rows_left:
        diagnosis = _fill_search_in(visit, plain)
    if not diagnosis.healthy:
        raise AttentionError(f"The backup was restored, but the result fails its check. {verdict(diagnosis)}")
    if diagnosis.unfinished:
        raise MaintdError(f"{origin.title} was restored to {path}. {verdict(diagnosis)}")
    summary = f"Restored {origin.title} to {path}; the full check passes.{whose}{better}"
    if kept:
        summary += f" What it replaced is in {kept}: `maintd undo` brings that back."
    result.summary = f"{summary} {result.summary}".strip()
    result.figures |= figures | row_counts(visit) | {"replaced_copy": kept and str(kept)}
    return with_files.report(result)


def _cost(changes: dict[str, Counter[str]] | None, origin: OpenedCopy, keep_new_rows: bool) -> tuple[str, object]:
    if not (keep_new_rows and changes):
        return describe_loss(changes, origin.taken_at)
    added = sum(counted["added"] for counted in changes.values())
    edits = {table: counted - Counter(added=counted["added"]) for table, counted in changes.items()}
    cost, lost = describe_loss(edits, origin.taken_at)
    return f"It keeps the {count(added, 'row')} added since, where the old tables can take them. {cost}", lost


def _has_same_schema(path: Path, plain: Path) -> bool:
    with closing(open_scratch(plain)) as copy, attached(copy, path, "live", frozen=False):
        return set(Schema.read(copy).definitions) == set(Schema.read(copy, "live").definitions)


def _put_in_place(visit: Visit, origin: OpenedCopy, with_files: files.WithStore, *, is_same: bool) -> Path | None:
    """While the application is stopped. Returns the raw copy that `undo` goes back to."""
    with closing(open_frozen(origin.plain)) as copy:
        pins.expect_going_back(visit.repository, origin.taken_at, opening.count_rows(copy))
    since = None if origin.copy.kind == "file" else origin.taken_at
    put = partial(replace_store, visit, origin.plain, "restore", wal_mode=origin.wal, since=since)
    if not visit.target.path.exists():  # the files first: whoever finds the database there takes all to be back
        make_place(visit)
        offer(visit, "restore", None)
        with_files.write()
        return put(pending=visit.record.undo)
    # A restore that repeats the last, perhaps one cut off after its commit, changes no row.
    # Undo must still reach what the first replaced.
    last = visit.record.undo
    repeated = last if last and last.command == "restore" and is_same and _is_as_left(visit, origin, last.at) else None
    kept = put(pending=repeated)
    with_files.write()
    return Path(repeated.raw_copy) if repeated and kept else kept


def _is_as_left(visit: Visit, origin: OpenedCopy, restored_at: datetime) -> bool:
    """Whether it holds nothing that was written after that restore. Each restore stores a point, in a new era."""
    if origin.point is None:
        return origin.taken_at <= restored_at
    eras = set()
    for point in visit.repository.points.points():
        if restored_at < point.time <= origin.taken_at:
            if (era := describe(point).era) in eras:
                return False
            eras.add(era)
    return True


def _fill_search_in(visit: Visit, plain: Path) -> Diagnosis:
    """The database is in place and has every row. A kill from here on leaves the rest to the next run."""
    visit.save()
    news = f"{visit.target.path} is back, and the application can start now. Search is being filled in."
    structlog.get_logger().warning("restore.writable", message=news)
    try:
        with gate.writing(visit, "rebuild"):
            fill_in(visit, plain)
    except (BusyError, DeferredError, NoSpaceError) as error:
        raise MaintdError(
            f"{visit.target.path} is restored and can be used, but search does not find its older rows yet. {error}",
            "Run `maintd run-now fts` to go on with that.",
        ) from None
    workfiles.discard(plain)
    return diagnose(visit, quick=False)


def _where(visit: Visit, origin: OpenedCopy) -> Path:
    """Its path, or only its name if it was fetched."""
    here = visit.repository.folder / origin.copy.key
    return (
        origin.copy.path if origin.copy.path and not origin.point else here if here.exists() else Path(origin.copy.name)
    )


def _caveats(visit: Visit, origin: OpenedCopy) -> Iterator[str]:
    """Where more may be had than the copy that was chosen holds."""
    if origin.copy.kind != "file" and visit.target.path.parent.is_dir():
        yield from set_aside.advice(visit)
    for name, cause in visit.repository.unreadable.items():
        yield f"Later points may be lost: {cause}" if named("points", name) else f"Passed over {name}: {cause}"


def undo(visit: Visit, *, yes: bool, whole_store: bool = False, listener: reverse.Listener | None = None) -> JobResult:
    last, path = of_whole_store(visit) if whole_store else visit.record.undo, visit.target.path
    if last and (file := visit.repository.raw_file(last.raw_copy)):
        last = msgspec.structs.replace(last, raw_copy=str(file))
    if last and last.command in OF_ROWS:
        return reverse.take_back(visit, last, yes=yes, listener=listener)
    if last and last.command == FILES_RESTORED:
        return files.take_back(visit, last, yes=yes)
    if last and last.command in ("undo", FILES_TAKEN_BACK):
        # Whoever was cut off just before hearing that it worked will run it again, and does not mean "redo".
        copies = dict.fromkeys(filter(None, (last.raw_copy, last.files)))
        redo = " and ".join(f"`maintd restore {shlex.quote(copy)}`" for copy in copies)
        summary = f"That was already taken back at {when(last.at)}. {redo} would redo it."
        return JobResult(status=Status.SKIPPED, summary=summary, figures={"replaced_copy": last.raw_copy})
    if last is None or not Path(last.raw_copy).exists():
        reason = f"its raw copy, {last.raw_copy}, is gone" if last else "no repair or restore is on record"
        raise MaintdError(
            f"There is nothing to undo for {path}: {reason}.", "`maintd backups list` shows what can be restored."
        )
    if last.overtaken and not whole_store:
        raise UsageError(
            "What was last done, such as a forget or bringing back a session, cannot be undone. Undo would return "
            f"all of {path} to before the {last.command} of {when(last.at)}. Nothing was changed.",
            "If you do mean all of it: `maintd undo --whole-store`.",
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
    with_files = files.TakingBack(visit, last)
    confirm(visit, f"This takes back {plan}{with_files.plan}", yes)
    if visit.dry_run:
        return with_files.report(JobResult(summary=f"Would take back {plan}", figures={"lost": lost}))

    # The record changes last: an undo that is cut off and run again must finish, and not take itself back.
    with visit.repository.captures_paused(), app_service.stopped(visit):
        if opens:
            kept = replace_store(visit, earlier, "undo", wal_mode=bool(visit.record.wal), pending=last)
        else:
            with gate.writing(visit, "replace"):
                require_alone(visit)
                kept = raw_copies.keep(visit.repository, "replaced")
                overwrite.overwrite_bytes(path, Path(last.raw_copy))
                continuity.start_afresh(visit)
        with_files.write()
    if last.command != "repair":
        continuity.forget_schema(visit)
    diagnosis = diagnose(visit, quick=False)
    incident.leave_alone(visit, last.raw_copy)
    offer(visit, "undo", kept)
    if with_files.replaced:
        add_files(visit, with_files.replaced)
    summary = f"Took back the {last.command} of {when(last.at)}. What that replaced is in {kept}. {verdict(diagnosis)}"
    figures: Figures = {"lost": lost, "replaced_copy": str(kept), "health": diagnosis.health}
    return with_files.report(JobResult(summary=summary, figures=figures))


def _refuse_if_held(visit: Visit) -> None:
    if not app_service.can_stop(visit.target):
        with visit.repository.captures_paused():
            require_alone(visit)


def _fold_logs_in(copy: Path) -> bool:
    """Make a raw copy one plain file. False if SQLite cannot open it."""
    if not raw.Header.of(copy).valid:
        return False
    with catching_damage() as damage, closing(open_scratch(copy)) as db:
        value(db, "PRAGMA journal_mode=DELETE")
    return not damage

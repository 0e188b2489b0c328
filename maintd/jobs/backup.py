"""Take a copy, verify it, publish it, and only then rotate."""

import os
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from maintd import copying
from maintd.apps.layout import Layout
from maintd.apps.permits import Operation, Permits
from maintd.base import files, units
from maintd.base.clock import now
from maintd.errors import AttentionError, BusyError, DeferredError, Exit, UsageError
from maintd.health import continuity, fts_full, incident, pages
from maintd.health.diagnose import NEXT_STEPS
from maintd.jobs import files as other_files
from maintd.jobs import vanished
from maintd.model import Counters, Diagnosis, Figures, Finding, Health, JobResult, Status
from maintd.repository import container, lag, opening, pins, upgrades
from maintd.repository.copy import FILE_KINDS, Label
from maintd.search import notes
from maintd.sqlite import access, holders, nul, raw
from maintd.sqlite.connection import open_frozen, value
from maintd.sqlite.faults import Catching, Fault, catching_damage
from maintd.visit import Visit

UNTOUCHED = "No backup was taken, and none was rotated away."
_Beginning = tuple[datetime, tuple[int, int] | None]
_LOCK_LOOKS = 40
_LOCK_LOOK_S = 0.025


def run(visit: Visit, label: Label | None = None) -> JobResult:
    if visit.dry_run:
        return _plan(visit, label)
    repository = visit.repository
    repository.prepare("backup")
    _look_after_points(visit)
    files.need_space(repository.folder, 0, "the backup")
    try:
        if unsafe := holders.unsafe(visit.target.path):
            return _beside_unsafe_holders(visit, unsafe, label)
        if reason := _against_reading(visit):
            result = _from_raw_copy(visit, {}, label)
            result.summary += f" It was made from raw copies, because {reason}."
            return result
        return _back_up(visit, visit, label)
    except DeferredError as error:
        # Other work can wait quietly. Going without a backup is something that the caller must hear of.
        return JobResult(status=Status.DEFERRED, summary=str(error), exit_code=Exit.BUSY)


def _look_after_points(visit: Visit) -> None:
    """They give way to the backup. And a capture only appends, so it would never notice that its chain has rotted."""
    with suppress(BusyError, UsageError, OSError):
        lag.clear_partials(visit.target)
        for chain in visit.repository.local("points")[:1]:
            visit.repository.verify_chain(chain)
        visit.repository.tidy("points")
    visit.control.check()


def _plan(visit: Visit, label: Label | None) -> JobResult:
    layout = visit.layout()
    _require_whole(visit, visit, layout)
    layout = pages.surveyed(visit)
    slim = _is_slim(visit, layout) and _can_copy_rows(visit, layout)
    names = [index.name for index in copying.left_out(layout)] if slim else []
    without = f", without {' and '.join(names)}" if names else ""
    summary = f"Would back up to {visit.repository.place}{without}" + (f", as {label.name}." if label else ".")
    summary += other_files.plan(visit, layout.schema.definitions)
    return _with_alarm(visit, JobResult(summary=summary, figures={"left_out": names}))


def _against_reading(visit: Visit) -> str | None:
    """Why no connection can read a file that is otherwise in order."""
    path = visit.target.path
    if reason := access.against_opening(path):
        return reason
    if raw.journal_header(path) and not os.access(path, os.W_OK):
        return "it is read-only, and has a journal that may need rolling back"
    for _ in range(_LOCK_LOOKS):
        with raw.reading(path) as file:
            if file:
                return None
        visit.control.sleep(_LOCK_LOOK_S)
    return "the application keeps the database locked"


def _beside_unsafe_holders(visit: Visit, unsafe: list[holders.Holder], label: Label | None) -> JobResult:
    """The newest rows are in the holder's own WAL, wherever that is."""
    path, next_step = visit.target.path, NEXT_STEPS[Health.UNSAFE_HOLDER]
    for holder in unsafe:
        if holder.elsewhere and "-wal" not in holder.sidecars and raw.Header.of(path).wal:
            raise AttentionError(f"The newest rows are out of reach: {holder} {holder.danger}. {UNTOUCHED}", next_step)
    with_own = [holder for holder in unsafe if holder.sidecars]
    chosen = max(with_own, key=lambda holder: _written_at(holder.sidecars.get("-wal")), default=None)
    sidecars = chosen.sidecars if chosen else {}
    wals = [raw.sidecar(path, "-wal"), *(holder.sidecars["-wal"] for holder in with_own if "-wal" in holder.sidecars)]
    several = len({wal.stat().st_ino for wal in wals if files.size_of(wal)}) > 1
    if "-wal" in sidecars and not files.size_of(sidecars["-wal"]):
        sidecars = {suffix: place for suffix, place in sidecars.items() if suffix == "-journal"}
    result = _from_raw_copy(visit, sidecars, label)
    caveat = f" There is more than one WAL, and only that of {chosen} is in it." if several else ""
    result.summary += f" It was made from raw copies, because a holder is unsafe.{caveat} {next_step}"
    result.exit_code = Exit.ATTENTION
    return result


def _written_at(wal: Path | None) -> int:
    return wal.stat().st_mtime_ns if wal and files.size_of(wal) else 0


def _beginning(visit: Visit) -> _Beginning:
    """A backup is placed just before the moment that it shows, so that no later point passes for the older."""
    point = visit.repository.points.newest()
    if point is None:  # it comes before all of the next chain
        return now(), (visit.repository.notes().serials.get("points", 0) + 1, -1)
    return now(), (point.chain.serial, point.number)


def _from_raw_copy(visit: Visit, sidecars: dict[str, Path], label: Label | None) -> JobResult:
    """The database cannot or must not be opened, so we open a copy of its bytes."""
    path, began = visit.scratch("raw.db"), _beginning(visit)
    visit.control.step("copying bytes")
    steady = raw.copy(visit.target.path, path, visit.control, sidecars=sidecars)
    if not steady or ("-wal" in sidecars and not sidecars["-wal"].exists()):
        raise BusyError(f"{visit.target.path} kept changing while it was copied.", "Try again.")
    with visit.to_copy(path) as copy:
        return _back_up(visit, copy, label, began)


def _require_whole(visit: Visit, source: Visit, layout: Layout) -> Counters:
    _refuse_on(visit, pages.findings(source, layout))
    with source.db.read() as reader:
        marks = continuity.read_counters(reader, layout, visit.target.path)
    _judge_history(visit, source, layout, marks)
    return marks


def _refuse_on(visit: Visit, findings: list[Finding]) -> None:
    """Damage to what can be derived again does not stop a backup, but it must be heard of."""
    if findings:
        incident.take_in(visit, Diagnosis.of(findings, quick=True))
    if hurt := [finding for finding in findings if finding.rows_affected]:
        raise AttentionError(f"{visit.target.path} is damaged ({hurt[0]}). {UNTOUCHED}", "Run `maintd repair`.")


def _judge_history(visit: Visit, source: Visit, layout: Layout, marks: Counters) -> None:
    """Missing history pins the earlier copies. It stops no backup, which would leave the new writes without one."""
    if lost := continuity.judge(visit, marks, layout.app.counted, source):
        incident.take_in(visit, Diagnosis.of(lost, quick=True))
        visit.save()


def _verify(visit: Visit, layout: Layout, plain: Path) -> dict[str, int]:
    findings, rows = opening.inspect(plain, visit.control)
    if findings:
        raise AttentionError(f"The snapshot is damaged ({findings[0]}). {UNTOUCHED}", "Run `maintd repair`.")
    derived = {index.name for index in layout.indexes if index.derived}
    if len(derived) < len(layout.indexes):  # what the others hold exists nowhere else
        with visit.to_copy(plain) as copy:
            _refuse_on(visit, fts_full.check(copy, spare=derived))
    return rows


def _back_up(visit: Visit, source: Visit, label: Label | None, beginning: _Beginning | None = None) -> JobResult:
    repository = visit.repository
    target, plain = visit.target, visit.scratch("backup.db")
    live = _require_whole(visit, source, source.layout())
    layout = pages.surveyed(source)
    began, last_point = beginning or _beginning(visit)
    left_out = _take_snapshot(source, layout, plain)
    rows = _verify(visit, layout, plain)
    with closing(open_frozen(plain)) as copy:
        marks = continuity.read_counters(copy, layout, target.path)
        user_version = value(copy, "PRAGMA user_version")
    marks = replace(marks, schema_version=live.schema_version, used_pages=live.used_pages, least_pages=live.least_pages)
    _judge_history(visit, source, layout, marks)
    marks = replace(marks, history_missing=visit.record.history_missing)
    _learn_nul_rule(visit, source, layout, plain)

    fallen = vanished.find_and_pin(visit, layout, plain, rows, began)
    _pin_for_incident(visit)
    upgrades.notice(repository, layout.schema.definitions, user_version, began)
    upgrades.make_snapshots(repository, began)
    path, manifest = repository.next_container(
        "backup",
        created_at=began,
        label=label,
        stayed=repository.notes().stayed,
        last_point=last_point,
        rows=rows,
        schema=layout.schema.definitions,
        left_out=left_out,
        wal=source.db.wal,
        cuts_at_nul=visit.record.cuts_at_nul,
        marks=marks,
        search_settings=source.record.search_settings,
    )
    manifest = container.pack(plain, path, manifest, visit.control, like=target.path)
    continuity.remember(visit, layout, marks)
    visit.plain_backup = plain

    if visit.control.unattended:
        with repository.changing_notes() as noted:
            noted.on(path.name).scheduled = True
    result = other_files.save(visit, manifest, is_snapshot=label is not None)

    visit.control.step("rotating")
    rotated = sum(copy.kind == "backup" for copy in repository.tidy("backup", "raw", *FILE_KINDS))
    kept = sum(not copy.inherited for copy in repository.local("backup"))
    counted = {table: rows[table] for table in layout.app.counted if table in rows}
    figures: Figures = {
        "file": str(path),
        "size_bytes": files.size_of(path),
        "plain_bytes": manifest.plain_bytes,
        "rows": sum(rows.values()),
        "left_out": left_out,
        "kept": kept,
        "rotated": rotated,
    }
    summary = f"Verified {path.name}, {units.size(figures['size_bytes'])}; {kept} kept"
    summary += f", {rotated} rotated away." if rotated else "."
    if repository.placed:
        summary += f" The copies lie beside the database, in {repository.folder}, because {repository.placed}."
    if fallen:
        summary += f" Rows have vanished: {'; '.join(map(str, fallen))}. The backup before stays until `maintd accept`."
        figures["vanished"] = {fall.table: fall.before - fall.after for fall in fallen}
    result.summary, result.figures = summary + result.summary, figures | counted | result.figures
    return _with_alarm(visit, result)


def _pin_for_incident(visit: Visit) -> None:
    """Keep the last backup from before damage that still stands."""
    damage, backups = visit.record.incident, visit.repository.local("backup")
    before = (backup for backup in backups if damage and backup.good and backup.taken_at <= damage.opened_at)
    pins.keep_for_incident(visit.repository, next(before, None))


def _with_alarm(visit: Visit, result: JobResult) -> JobResult:
    if reason := visit.record.history_missing:
        result.summary += f" {continuity.alarm(reason)}"
        result.exit_code = Exit.ATTENTION
    return result


def _take_snapshot(source: Visit, layout: Layout, plain: Path) -> list[str]:
    """Returns the indexes left out. Row by row is also the way past damage to anything that can be derived."""
    left_out = [index.name for index in copying.left_out(layout)]
    wanted = source.page_findings or (left_out and _is_slim(source, layout))
    if wanted and _can_copy_rows(source, layout):
        with Catching(Fault.CONSTRAINT, Fault.STATEMENT):  # old rows can break a newer constraint
            copying.copy_rows(source.db, layout, plain)
            return left_out
        raw.remove(plain)
    copying.copy_pages(source.db, plain)
    if not source.page_findings:
        copying.drop_deleted_text(source.db, layout, plain)
    return []


def _is_slim(source: Visit, layout: Layout) -> bool:
    """A backup that was only unpacked has to work for its application."""
    return layout.app.builds_missing_search and not source.target.backup.indexes


def _can_copy_rows(source: Visit, layout: Layout) -> bool:
    plain_pages = not raw.Header.of(source.target.path).reserved_bytes
    return plain_pages and not Permits(layout, source.record.breaches).refusal(Operation.COPY_ROWS)


def _learn_nul_rule(visit: Visit, source: Visit, layout: Layout, plain: Path) -> None:
    """A restore must index as the application does, and only the live index can tell how that is."""
    for index in filter(nul.affects, copying.left_out(layout)):
        with catching_damage():
            with closing(open_frozen(plain)) as copy:
                ids = nul.find_rows(copy, index)
            with source.db.read() as reader:
                notes.learn_nul_rule(visit.record, reader, index, ids)

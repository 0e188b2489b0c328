"""Delete what has expired, but only rows that this run's verified backup holds exactly as they are."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from maintd import copying, gate
from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.base import files, units, workfiles
from maintd.config.settings import Target
from maintd.errors import DeferredError, Exit, MaintdError
from maintd.model import Figures, JobResult, Status
from maintd.past import recallable
from maintd.repository import container, keep, opening, pins
from maintd.repository.notes import Notes
from maintd.rows.retention import BACKUP, Retention
from maintd.search import merge
from maintd.sqlite.connection import Connection, attached, open_frozen
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    target, layout, repository = visit.target, visit.layout(), visit.repository
    archives = tuple(archive.name for archive in repository.local("archive") if archive.good)
    noted = repository.observe(record=not visit.dry_run)
    assert noted.clock
    context = editing.of(target, visit.record, layout, archives)
    retention = layout.app.retention(replace(context, now_s=context.now_s - noted.clock.doubted_s))
    if retention is None:
        return JobResult(status=Status.SKIPPED, summary="No retention rule applies.")
    _require_usual_rules(target, noted)
    if visit.dry_run:
        with visit.db.read() as reader, visit.db.long_read(reader, "planning the prune"):
            retention.plan(reader)
        result = _result("Would prune", retention.planned, retention, {})
        sessions = retention.sessions()
        if sessions or target.prune.older_than_s is not None:  # a young store's owner must hear of it too
            result.summary = f"{result.summary} {retention.cost()}".rstrip()
        if sessions:
            result.figures["sessions"] = sessions
        return result
    gate.require(visit, "prune")
    assert visit.plain_backup
    return _prune(visit, layout, retention, visit.plain_backup)


def _require_usual_rules(target: Target, noted: Notes) -> None:
    usual = noted.usual
    if usual and not (usual.rules and usual.rules.pruning == keep.rules_of(target).pruning):
        raise DeferredError(
            f"This database is usually maintained under {usual.file}, and these settings would prune by other rules.",
            "Give that file to --config. If these settings are the ones you mean, run `maintd accept`.",
        )


def _prune(visit: Visit, layout: Layout, retention: Retention, backup: Path) -> JobResult:
    visit.control.step("choosing what to prune")
    with closing(open_frozen(backup)) as copy, visit.db.stalling(copy, "planning", None):
        retention.plan(copy)
    figures: Figures = {"archives_expired": len(visit.repository.tidy("archive"))}
    if not retention.planned.total():
        figures |= _archive(visit, retention, backup)
        return _result("Pruned", retention.deleted, retention, figures | retention.finish())
    if layout.lost:
        raise DeferredError(
            f"{layout.lost[0].name} is missing.", "The next run prunes, once the index has been rebuilt."
        )
    pins.expect(visit.repository, +retention.planned)
    with gate.writing(visit, "prune", +retention.planned), recallable.pruning(visit.repository, retention):
        figures |= _archive(visit, retention, backup)
        _delete(visit, layout, retention, backup)
        visit.control.step("removing pruned files")
        return _result("Pruned", retention.deleted, retention, figures | retention.finish())


def _delete(visit: Visit, layout: Layout, retention: Retention, backup: Path) -> None:
    retention.begin()
    if visit.record.doomed_files:
        visit.save()
    visit.control.step("pruning", retention.planned.total())
    with (
        visit.db.writer() as writer,
        attached(writer, backup, BACKUP),
        closing(retention.delete(writer)) as steps,
    ):

        def with_progress(_: Connection) -> Iterator[None]:
            done = 0
            for _step in merge.keeping_up(writer, layout.indexes, steps):
                visit.control.advance(retention.deleted.total() - done)
                done = retention.deleted.total()
                yield

        visit.db.drain(with_progress, expecting=layout.stored)


def _archive(visit: Visit, retention: Retention, backup: Path) -> Figures:
    if not (visit.target.prune.archive and retention.planned + retention.preserved):
        retention.note_archive(None)
        return {}
    path = _write_archive(visit, retention, backup)
    retention.note_archive(path.name)
    return {"archive": str(path), "archive_bytes": files.size_of(path)}


def _write_archive(visit: Visit, retention: Retention, backup: Path) -> Path:
    visit.control.step("archiving")
    target, plain = visit.target, visit.scratch("archive.db")
    copying.copy_planned(visit.db, retention, backup, plain)
    expected = retention.planned + retention.preserved
    findings, rows = opening.inspect(plain, visit.control)
    if findings or any(rows.get(table, 0) < count for table, count in expected.items() if table in rows):
        raise MaintdError("The archive failed its check, so nothing was pruned.", "Run `maintd doctor`.")
    stayed = recallable.only_preserved(visit.repository, plain, retention)
    path, manifest = visit.repository.next_container(
        "archive", rows=rows, cuts_at_nul=visit.record.cuts_at_nul, stayed=stayed
    )
    container.pack(plain, path, manifest, visit.control, like=target.path)
    workfiles.discard(plain)
    return path


def _result(verb: str, counts: Counter[str], retention: Retention, figures: Figures) -> JobResult:
    gone = " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count)
    spared = ", ".join(
        f"{count:,} {reason.replace('_', ' ')} ({retention.release(reason)})"
        for reason, count in (+retention.spared).most_common()
    )
    held_back = retention.left_out or retention.notes or +retention.preserved
    summary = f"{verb} {gone}." if gone else "Nothing to prune." if held_back else "Nothing is old enough to prune."
    for noun, count in (+retention.preserved).items():
        summary += f" For the archive only, until the application deletes them: {count:,} {noun}."
    if "archive" in figures:
        summary += f" Archived in {units.size(figures['archive_bytes'])}."
    if spared:
        summary += f" Spared: {spared}."
    left_out = [f"Left out {table}: {reason}." for table, reason in retention.left_out.items()]
    summary = " ".join([summary, *left_out, *retention.notes])
    if retention.left_out:
        figures["left_out"] = retention.left_out
    if +retention.preserved:
        figures["archived_only"] = dict(+retention.preserved)
    status = Status.OK if gone or +retention.preserved else Status.SKIPPED
    if left_out and not gone:
        status = Status.DEFERRED
    totals = dict.fromkeys(retention.planned, 0) | dict(counts)
    figures = {"deleted": totals, "spared": dict(+retention.spared), **figures}
    if retention.refused:
        return JobResult(status=Status.FAILED, exit_code=Exit.USAGE, summary=summary, figures=figures)
    return JobResult(status=status, summary=summary, figures=figures)

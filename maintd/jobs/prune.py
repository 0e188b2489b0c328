"""Delete what has expired, but only rows that this run's verified backup holds exactly as they are."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from maintd import files, gate, units, workfiles
from maintd.backups import catalog, container, snapshot, verify
from maintd.errors import DeferredError, MaintdError
from maintd.jobs import clock
from maintd.model import Figures, JobResult, Status, now
from maintd.profiles.layout import Layout
from maintd.profiles.retention import BACKUP, Circumstances, Retention
from maintd.search import notes
from maintd.sqlite.connection import Connection, attached, open_frozen, transaction
from maintd.sqlite.schema import Schema, define
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    target, layout = visit.target, visit.layout()
    retention = layout.profile.retention(
        Circumstances(target, visit.record, layout.stored, layout.indexes, time.time())
    )
    if retention is None:
        return JobResult(status=Status.SKIPPED, summary="No retention rule applies.")
    if clock.take_jump(visit.record):
        raise DeferredError("The clock has jumped since the last run.", "If it is right now, the next run will prune.")
    if visit.dry_run:
        with visit.db.read() as reader, visit.db.long_read(reader, "planning the prune"):
            retention.plan(reader)
        return _result("Would prune", retention.planned, retention, {})
    gate.require(visit, "prune")
    assert visit.plain_backup
    return _prune(visit, layout, retention, visit.plain_backup)


def _prune(visit: Visit, layout: Layout, retention: Retention, backup: Path) -> JobResult:
    visit.control.step("choosing what to prune")
    with closing(open_frozen(backup)) as copy, visit.db.stalling(copy, "planning", None):
        retention.plan(copy)
    figures: Figures = {"archives_expired": _expire_archives(visit)}
    if not retention.planned.total():
        return _result("Pruned", retention.deleted, retention, figures | retention.finish())
    if layout.lost:
        raise DeferredError(
            f"{layout.lost[0].name} is missing.", "The next run prunes, once the index has been rebuilt."
        )
    with gate.writing(visit, "prune", +retention.planned):
        if visit.target.prune.archive:
            archive = _archive(visit, retention, backup)
            figures |= {"archive": str(archive), "archive_bytes": files.size_of(archive)}
        _delete(visit, layout, retention, backup)
        visit.control.step("removing pruned files")
        return _result("Pruned", retention.deleted, retention, figures | retention.finish())


def _delete(visit: Visit, layout: Layout, retention: Retention, backup: Path) -> None:
    bypass = "fts" in visit.jobs and retention.can_bypass()
    if bypass:
        notes.owe_rebuild(visit.record)
    retention.begin()
    if bypass or visit.record.doomed_files:
        visit.save()
    visit.control.step("pruning", retention.planned.total())
    with (
        visit.db.writer() as writer,
        attached(writer, backup, BACKUP),
        closing(retention.delete(writer, bypass=bypass)) as steps,
    ):

        def with_progress(_: Connection) -> Iterator[None]:
            done = 0
            for _step in steps:
                visit.control.advance(retention.deleted.total() - done)
                done = retention.deleted.total()
                yield

        visit.db.drain(with_progress, expecting=layout.stored)


def _archive(visit: Visit, retention: Retention, backup: Path) -> Path:
    visit.control.step("archiving")
    target, plain = visit.target, visit.scratch("archive.db")
    catalog.prepare(target, "archive")
    with closing(open_frozen(backup)) as model:
        archive = snapshot.start_like(model, plain)
        schema = Schema.read(model)
    with (
        closing(archive),
        attached(archive, backup, BACKUP),
        visit.db.stalling(archive, "archiving", None),
        transaction(archive),
    ):
        for table in schema.tables:
            define(archive, table)
        retention.archive(archive)
    findings, rows = verify.inspect(plain, visit.control)
    if findings or any(rows.get(table, 0) < count for table, count in retention.planned.items() if table in rows):
        raise MaintdError("The archive failed its check, so nothing was pruned.", "Run `maintd doctor`.")
    path, manifest = catalog.next_copy(target, "archive", rows=rows, cuts_at_nul=visit.record.cuts_at_nul)
    container.pack(plain, path, manifest, visit.control, like=target.path)
    workfiles.discard(plain)
    return path


def _expire_archives(visit: Visit) -> int:
    limit = visit.target.prune.keep_archives_s
    archives = catalog.backups(visit.target, "archive") if limit is not None else []
    expired = [a for a in archives if a.ours and limit is not None and (now() - a.created_at).total_seconds() > limit]
    for archive in expired:
        archive.remove()
    return len(expired)


def _result(verb: str, counts: Counter[str], retention: Retention, figures: Figures) -> JobResult:
    gone = " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count)
    spared = ", ".join(
        f"{count:,} {reason.replace('_', ' ')}" for reason, count in retention.spared.most_common() if count
    )
    summary = f"{verb} {gone}." if gone else "Nothing is old enough to prune."
    if "archive" in figures:
        summary += f" Archived in {units.size(figures['archive_bytes'])}."
    if spared:
        summary += f" Spared: {spared}."
    totals = dict.fromkeys(retention.planned, 0) | dict(counts)
    figures = {"deleted": totals, "spared": dict(+retention.spared), **figures}
    return JobResult(status=Status.OK if gone else Status.SKIPPED, summary=summary, figures=figures)

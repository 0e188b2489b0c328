"""Move the WAL's pages into the database without ever waiting: `checkpoint` passively, `truncate` to empty it."""

from maintd import gate
from maintd.base import files, units
from maintd.model import Figures, JobResult, Status
from maintd.sqlite import holders, raw, wal
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    if skipped := _not_needed(visit, "Would checkpoint"):
        return skipped
    with gate.writing(visit, "checkpoint"):
        frames, moved, pinned = wal.checkpoint(visit.db)
    figures: Figures = {"wal_frames": frames, "checkpointed_frames": moved, "wal_bytes": _wal_bytes(visit)}
    if pinned:
        return _pinned(visit, f"{frames - moved:,} of {frames:,} pages stay in the WAL", figures)
    return JobResult(summary=f"Checkpointed {units.count(moved, 'page')}.", figures=figures)


def truncate(visit: Visit) -> JobResult:
    if skipped := _not_needed(visit, "Would truncate"):
        return skipped
    before = _wal_bytes(visit)
    if not before:  # starting it afresh would still fail a transaction that has read and then writes
        return JobResult(summary="The WAL is empty.", figures={"wal_bytes_before": 0, "wal_bytes": 0})
    with gate.writing(visit, "checkpoint"):
        emptied = wal.truncate(visit.db)
    figures: Figures = {"wal_bytes_before": before, "wal_bytes": _wal_bytes(visit)}
    if not emptied:
        return _pinned(visit, f"The WAL stays at {units.size(before)}", figures)
    return JobResult(summary=f"Truncated a WAL of {units.size(before)}.", figures=figures)


def _wal_bytes(visit: Visit) -> int:
    return files.size_of(raw.sidecar(visit.target.path, "-wal"))


def _not_needed(visit: Visit, plan: str) -> JobResult | None:
    if not visit.db.wal:
        return JobResult(status=Status.SKIPPED, summary="There is no WAL in rollback-journal mode.")
    if visit.db.replicated:
        return JobResult(status=Status.SKIPPED, summary="Litestream manages this database's checkpoints.")
    if visit.dry_run:
        size = _wal_bytes(visit)
        return JobResult(summary=f"{plan} a WAL of {units.size(size)}.", figures={"wal_bytes": size})
    return None


def _pinned(visit: Visit, outcome: str, figures: Figures) -> JobResult:
    readers = [holder for holder in holders.find(visit.target.path) if holder.reading]
    return JobResult(
        status=Status.DEFERRED,
        summary=f"{outcome}: {holders.names(readers)} is in a transaction. If that never ends, restart that process.",
        figures=figures | {"pinned_by": [holder.pid for holder in readers]},
    )

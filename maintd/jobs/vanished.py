"""At each backup: ask `health.loss` which tables have fallen, rule out what explains it, and pin the copies before."""

from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.config.settings import PruneSettings, Target
from maintd.errors import MaintdError
from maintd.health import loss
from maintd.report import history
from maintd.repository import pins, verify
from maintd.repository.copy import BEFORE_UPGRADE, Copy
from maintd.repository.notes import Notes, RowLoss
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

_PUTTING_BACK = ("restore", "undelete", "revert", "undo")


def find_and_pin(visit: Visit, layout: Layout, plain: Path, rows: dict[str, int], at: datetime) -> list[RowLoss]:
    """`plain` is the new backup, with its `rows`. Call it before that is stored: after a kill, it would be compared."""
    repository, found = visit.repository, []
    noted = repository.notes()
    # What is kept from before an upgrade is made later, and so has no note of the rows that went on purpose between.
    good = [backup for backup in repository.local("backup") if backup.good and backup.label != BEFORE_UPGRADE]
    backups = _comparable(visit, noted, good)
    reported = {fall.table for note in noted.copies.values() for fall in note.falls}
    for place, falls in loss.falls([_as_earlier(backup, noted) for backup in backups], layout, rows).items():
        backup = backups[place]
        falls = [fall for fall in falls if not (place and fall.table in reported)]
        falls = [fall for fall in falls if layout.app.counted or not _refills(visit, noted, good, fall.table)]
        if falls := falls and _less_aged_out(visit, layout, backup, plain, falls):
            _pin(visit, good[good.index(backup) :], falls, at)
            found += falls
    return found


def _comparable(visit: Visit, noted: Notes, backups: list[Copy]) -> list[Copy]:
    """Those whose rows should still be there. The ones on the other side of missing history have their own alarm."""
    undo, is_missing = visit.record.undo, bool(visit.record.history_missing)
    if backups and undo and undo.command == "undo" and undo.at > backups[0].taken_at:
        pins.compare_from_next(visit.repository)  # what it went back to may have been too damaged to count
        return []
    since = pins.compared_from(visit.repository)
    return [
        backup
        for backup in backups
        if backup.manifest and backup.lacks_history == is_missing
        if backup.serial >= since and (not backup.inherited or backup is backups[0])
    ]


def _as_earlier(backup: Copy, noted: Notes) -> loss.Earlier:
    assert backup.manifest
    return loss.Earlier(backup.manifest.rows, noted.of(backup.key).gone, Schema(backup.manifest.schema))


def _pin(visit: Visit, backups: list[Copy], falls: list[RowLoss], at: datetime) -> None:
    """The first of `backups`, and the points since, which have the rows that came after it."""
    for backup in backups:  # a rotten one stays too, as its off-site twin may heal it
        pins.keep_for_falls(visit.repository, backup, falls, at)
        if not verify.is_rotten(visit.repository, backup):
            break
    pins.keep_points_since(visit.repository, backups[0].taken_at)


def _refills(visit: Visit, noted: Notes, backups: list[Copy], table: str) -> bool:
    """Whether the backups show that it has emptied before and filled up again, neither by our hand."""
    if visit.target.expire and any(table in noted.of(backup.key).gone for backup in backups):
        return False
    manifests = [backup.manifest for backup in backups if backup.manifest]
    place = loss.emptied_and_refilled([manifest.rows.get(table, 0) for manifest in manifests])
    return place is not None and not _put_back_since(visit.target, manifests[place].created_at)


def _put_back_since(target: Target, moment: datetime) -> bool:
    with suppress(MaintdError, OSError):
        runs = history.runs(target.state_home, [target], limit=history.RUNS_PER_DATABASE)
        return any(run.command in _PUTTING_BACK and run.started_at > moment for run in runs)
    return False


def _less_aged_out(visit: Visit, layout: Layout, backup: Copy, plain: Path, falls: list[RowLoss]) -> list[RowLoss]:
    """What the application's own pruning does not explain. What it does is noted, so that it is worked out once."""
    aged_out = _aged_out(visit, layout, backup, plain)
    with visit.repository.changing_notes() as noted:
        note = noted.on(backup.key)
        gone = Counter(note.gone) | aged_out
        note.gone = dict(gone)
    return [fall for fall in falls if loss.has_fallen(fall.before - gone[fall.table], fall.after)]


def _aged_out(visit: Visit, layout: Layout, backup: Copy, plain: Path) -> Counter[str]:
    """The rows of the sessions that were old enough for the application's own pruning, and have gone."""
    if (age_s := layout.app.own_retention_s(visit.target.path, layout.stored)) is None:
        return Counter()
    theirs = replace(visit.target, prune=PruneSettings(older_than_s=age_s, archive=False, abandoned=True), expire=())

    def due(file: Path) -> tuple[Counter[str], set[str]]:
        with closing(open_frozen(file)) as copy:
            retention = layout.app.retention(editing.of(theirs, visit.record, Layout(copy, [])))
            assert retention
            retention.plan(copy)
            return retention.planned, set(retention.sessions())

    old = visit.scratch("before.db")
    try:
        with suppress(MaintdError, OSError, SqliteError):  # in doubt the old backup stays, and the new one is taken
            were, then = due(visit.repository.open(backup, old).plain)
            are, now = due(plain)
            if then - now:
                return were - are
    finally:
        raw.remove(old)
    visit.control.check()
    return Counter()

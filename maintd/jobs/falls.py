"""Tables that lost most of their rows between one backup and the next, with nothing to account for it."""

import re
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.config.settings import PruneSettings, Target
from maintd.errors import MaintdError
from maintd.report import history
from maintd.repository import pins
from maintd.repository.container import Manifest
from maintd.repository.copy import Copy
from maintd.repository.notes import RowLoss
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema, is_virtual
from maintd.visit import Visit

_MIN_ROWS = 1000
_PASSING = re.compile(r"(?i)(?<![a-z])(cache|queue|outbox|spool|temp|tmp)s?(?![a-z])")
"""Words in the name of a table whose rows are not meant to stay."""
_PUTTING_BACK = ("restore", "undelete", "undo")


def find(visit: Visit, layout: Layout, earlier: list[Copy], plain: Path, rows: dict[str, int]) -> list[RowLoss]:
    """`plain` is the new snapshot, with its `rows`, and `earlier` the good backups, newest first."""
    if not (earlier and (manifest := earlier[0].manifest)):
        return []
    if (undo := visit.record.undo) and undo.command == "undo" and undo.at > manifest.created_at:
        return []  # what it went back to may have been too damaged to count
    rows = rows | dict.fromkeys(_dropped(manifest, layout, rows), 0)
    pruned = Counter(pins.expected(visit.repository, earlier[0]))
    falls = [
        RowLoss(table, before, rows[table])
        for table, before in manifest.rows.items()
        if table in rows and _halved(before - pruned[table], rows[table])
        if _is_history(visit, layout, earlier, table) and not _follows(layout, table, +pruned)
    ]
    if falls:
        pruned |= _aged_out(visit, layout, earlier[0], plain)
    return [fall for fall in falls if _halved(fall.before - pruned[fall.table], fall.after)]


def _dropped(manifest: Manifest, layout: Layout, rows: dict[str, int]) -> list[str]:
    """The ordinary tables that are gone, unless new ones hold half as many rows: a migration renames and splits."""
    then = Schema(manifest.schema)
    moved = sum(count for table, count in rows.items() if table not in then)
    gone = [table for table in manifest.rows if table not in layout.stored and _owner(then, table) == table]
    return [table for table in gone if _halved(manifest.rows[table], moved)]


def _halved(before: int, after: int) -> bool:
    return before >= _MIN_ROWS and 2 * after < before


def _is_history(visit: Visit, layout: Layout, earlier: list[Copy], table: str) -> bool:
    if layout.app.counted:
        return table in layout.app.counted
    if table.startswith("sqlite_") or table in layout.derived_tables:
        return False
    if (owner := _owner(layout.stored, table)) != table and table != f"{owner}_content":
        return False  # a merge or a repacking halves these
    return not (_PASSING.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", table)) or _refills(visit, earlier, table))


def _owner(schema: Schema, table: str) -> str:
    """The virtual table of which it is a shadow, or else itself."""
    owners = (other.name for other in schema.of_type("table") if is_virtual(other))
    return max((name for name in owners if table.startswith(f"{name}_")), key=len, default=table)


def _refills(visit: Visit, earlier: list[Copy], table: str) -> bool:
    """Whether the backups show that it has emptied before and filled up again, neither by our hand."""
    if any(table in pins.expected(visit.repository, backup) for backup in earlier if visit.target.expire):
        return False
    manifests = [backup.manifest for backup in earlier if backup.manifest]
    latest = manifests[0].rows[table]
    for newer, older in pairwise(manifests):
        after, before = newer.rows.get(table, 0), older.rows.get(table, 0)
        if 2 * after < min(before, latest) and 2 * before > latest:
            return not _put_back_since(visit.target, newer.created_at)
    return False


def _put_back_since(target: Target, moment: datetime) -> bool:
    with suppress(MaintdError, OSError):
        runs = history.runs(target.state_home, [target], limit=history.RUNS_PER_DATABASE)
        return any(run.command in _PUTTING_BACK and run.started_at > moment for run in runs)
    return False


def _follows(layout: Layout, table: str, pruned: Counter[str]) -> bool:
    """Whether a trigger may have taken its rows along with those that we pruned. Nobody counts these."""
    name = re.compile(rf"(?i)\bDELETE\s+FROM\W+{re.escape(_owner(layout.stored, table))}\b")
    return any(trigger.table in pruned and name.search(trigger.sql) for trigger in layout.stored.of_type("trigger"))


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

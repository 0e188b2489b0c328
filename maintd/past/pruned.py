"""What maintd has pruned since some moment, which `undelete` leaves alone."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from maintd import copying
from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.model import Run
from maintd.past.migrations import Comparison
from maintd.past.scope import Scope
from maintd.report import history
from maintd.rows.wanted import Table
from maintd.sqlite import raw
from maintd.sqlite.connection import attached, column, open_frozen, quote
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

_ARCHIVE = "archive"


def keys_since(scope: Scope, tables: list[Table]) -> Iterator[tuple[str, list[Any], datetime]]:
    """For each archive and table: its name, the keys of its rows there, and when the archive was made."""
    work = scope.wanted.connection
    for archive, moment in _archives_since(scope.visit, scope.states.all[0].time):
        with attached(work, archive, _ARCHIVE):
            held = Schema.read(work, _ARCHIVE)
            for table in (table for table in tables if table.name in held):
                with scope.changed.reading():
                    mapping = Comparison(work, _ARCHIVE, table.name, table, *scope.changed.live(table)).mapping()
                if mapping:
                    source = f"SELECT {mapping.columns} FROM {_ARCHIVE}.{quote(table.name)} AS old"
                    yield table.name, column(work, f"SELECT {table.key('v')} FROM ({source}) AS v"), moment


def _archives_since(visit: Visit, moment: datetime) -> Iterator[tuple[Path, datetime]]:
    """Each unpacked in turn. For a prune whose archive was not kept, the archive that it would have made."""
    repository, plain, unarchived = visit.repository, visit.scratch("archive.db"), []
    archives = {archive.name: archive for archive in repository.known("archive") if archive.good}
    wanted = {name for name, archive in archives.items() if archive.taken_at >= moment}
    for run in history.runs(visit.target.state_home, [visit.target], limit=history.RUNS_PER_DATABASE):
        prune = next((result for result in run.jobs if result.job == "prune"), None)
        if prune and run.started_at + timedelta(seconds=run.duration_s) >= moment:
            if (name := Path(prune.figures.get("archive") or "").name) in archives:
                wanted.add(name)  # it is made before the first row goes
            elif any(prune.figures.get("deleted", {}).values()):
                unarchived.append(run)
    for name in wanted:
        yield repository.open(archives[name], plain).plain, archives[name].taken_at
    for run in unarchived:
        if _plan_again(visit, run, max(moment, run.started_at), plain):
            yield plain, run.started_at + timedelta(seconds=run.duration_s)


def _plan_again(visit: Visit, run: Run, moment: datetime, out: Path) -> bool:
    opened = visit.repository.first_good(visit.repository.at(moment), visit.scratch("unpruned.db"))
    if opened is None:
        return False
    before = opened.plain
    raw.remove(out)
    with closing(open_frozen(before)) as model:
        layout = Layout(model, [])
        context = editing.of(visit.target, visit.record, layout)
        retention = layout.app.retention(replace(context, now_s=run.started_at.timestamp() + run.duration_s))
        if retention is None:
            return False
        retention.plan(model)
    copying.copy_planned(visit.db, retention, before, out)
    return True

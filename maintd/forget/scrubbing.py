"""A deleted row stays in the live database: in its search indexes, its free space and its log."""

from maintd import gate
from maintd.errors import DeferredError
from maintd.forget import free_space
from maintd.forget.task import Task
from maintd.jobs import fts, vacuum
from maintd.sqlite import wal
from maintd.sqlite.connection import quote
from maintd.sqlite.fts import SearchIndex
from maintd.visit import Visit

INDEXES, FREE_SPACE, LOG = PLACES = ("the search indexes", "the database's free space", "the database's log")


def scrub(task: Task, *, knows_the_text: bool) -> None:
    """Only if it `knows_the_text`, all that the free space could have, can a search spare it some of the work."""
    visit = task.visit
    with task.trying(INDEXES):
        _scrub_indexes(visit)
    with task.trying(FREE_SPACE):
        try:
            vacuum.rewrite(visit)
        except DeferredError:
            if not free_space.clear_gently(visit, task.subject.texts if knows_the_text else None):
                raise
    with task.trying(LOG):
        if visit.db.wal and visit.db.replicated:
            raise DeferredError("Litestream manages it, and has copies of its own.")
        with gate.writing(visit, "checkpoint"):
            if visit.db.wal and not wal.truncate(visit.db):
                raise DeferredError("Another process is in a transaction.", "If that never ends, restart it.")


def _scrub_indexes(visit: Visit) -> None:
    if not gate.may_change_schema(visit):
        visit.jobs = (*visit.jobs, "fts")  # as that job does it: a sound index is merged, and not rebuilt
    visit.db.wiping = True
    figures = fts.run(visit).figures
    for index in visit.layout().indexes:
        if index.name in figures["merged"] and index.module != "fts5":
            _optimize(visit, index)
    if kept := figures["held"]:
        raise DeferredError(f"maintd cannot build {' or '.join(kept)} again.", "`maintd run-now fts` says why.")


def _optimize(visit: Visit, index: SearchIndex) -> None:
    """FTS3 and FTS4 merge in steps only within a level, and drop a deleted row only when all levels are merged."""
    name, limit_s = quote(index.name), visit.target.vacuum.max_stall_s
    work = f"Merging {index.name}"
    with gate.writing(visit, "rebuild"), visit.db.slice() as writer, visit.db.stalling(writer, work, limit_s):
        writer.execute(f"INSERT INTO {name} ({name}) VALUES ('optimize')")

"""`forget`: ask, erase from the live database, then from each copy, and say what is left.

The live database comes first, so that no new copy can take the text in. Every step can be run again.
"""

from contextlib import suppress

from maintd import gate
from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.apps.permits import Operation, Permits
from maintd.base import files
from maintd.errors import AttentionError, DeferredError, Exit, MaintdError, UsageError
from maintd.forget import chains, copies, places, remote, survey
from maintd.forget.task import Task
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.jobs import fts, vacuum
from maintd.model import Figures, JobResult, Status
from maintd.report.problems import UNERASED
from maintd.repository import catalog, offsite, raw_copies, timeline
from maintd.restore.asking import confirm
from maintd.sqlite import raw, wal
from maintd.visit import Visit


def forget(visit: Visit, session: str, *, yes: bool, one_of_many: bool = False) -> JobResult:
    """`session` is a whole id. Among several databases, one that knows nothing of it is skipped."""
    refuse_on(preflight.look(visit))
    layout, session = visit.layout(), session.strip()
    if (application := layout.app.sessions) is None:
        return _unknown(f"{visit.target.path} is not a Hermes store, so it has no sessions.", one_of_many)
    catalog.require_disk(visit.target)
    found = survey.survey(Task(visit, application, []), session)
    unread = "".join(f" Could not read {name}: {why}" for name, why in found.unread.items())
    if not found.sessions:
        return _unknown(f"Neither {visit.target.path} nor a copy of it has the session {session}.{unread}", one_of_many)

    task = Task(visit, application, found.sessions)
    _require_erasable(task, layout)
    others = [id for id in task.sessions if id != session]
    what = f"{session}, with the other parts of its conversation ({', '.join(others)})," if others else session
    stored = [name for name in found.holders if name != str(visit.target.path)]
    plan = f"{what} from {visit.target.path} and all its copies, {len(stored):,} of which have rows of it."
    beyond = _beyond_reach(task, layout)
    caveat = f" Not maintd's to change, and may hold it: {', '.join(beyond)}." if beyond else ""
    figures: Figures = {"sessions": task.sessions, "held_by": found.holders, "not_ours": beyond}
    if visit.dry_run:
        return JobResult(summary=f"Would erase {plan} There is no undo.{unread}{caveat}", figures=figures)
    titles = "".join(f"{id} is {title!r}.\n" for id, title in found.titles.items())
    confirm(visit, f"This erases {plan} There is no undo.{unread}", yes, private=titles)

    survey.note(visit.target, session, task.sessions)
    _delete_rows(task)
    _scrub_live(task)
    visit.reopen()  # the copies can take long, and need no connection
    for target in places.of(visit.target):
        copies.erase_local(task, target)
        chains.erase_local(task, target)
    remote.erase(task)
    with task.trying("the rows"):
        _require_gone(task)
    with task.trying("the deleted files"):
        _sync_removals(visit)

    troubles = {UNERASED + id: "" for id in task.sessions}
    if task.left:
        troubles[UNERASED + session] = f"These may still hold the text of {session}: {', '.join(task.left)}."
    figures |= {"rewritten": task.rewritten, "left": task.left, "troubles": troubles}
    done = f"rewrote {len(task.rewritten):,} of its copies"
    if not task.left:
        return JobResult(summary=f"Erased {what} from the database, and {done}.{caveat}", figures=figures)
    left = "".join(f"\n{name}: {why}" for name, why in task.left.items())
    return JobResult(
        status=Status.DEFERRED if task.exit_code is Exit.BUSY else Status.FAILED,
        exit_code=task.exit_code,
        summary=f"Deleted {what} from the database, and {done}. These may still hold its text:{left}\n"
        f"Remove the cause, or delete a copy that you can do without, and run this again.{caveat}",
        figures=figures,
    )


def _unknown(cause: str, one_of_many: bool) -> JobResult:
    if one_of_many:
        return JobResult(status=Status.SKIPPED, summary=cause)
    raise UsageError(cause, "Give a whole id. `maintd find TEXT` shows them.")


def _require_erasable(task: Task, layout: Layout) -> None:
    """Before anybody is asked."""
    if layout.lost:
        raise AttentionError(f"{layout.lost[0].name} is missing, so nothing was changed.", "Run `maintd repair`.")
    gate.require(task.visit, "forget")
    Permits(layout).require(Operation.CHANGE_ROWS, layout.app.counted)


def _delete_rows(task: Task) -> None:
    visit, doomed = task.visit, task.erasure()
    layout = visit.layout()
    context = editing.of(visit.target, visit.record, layout)
    with visit.db.read() as reader:
        doomed.read(reader)
        others = task.application.titles(reader)
    with gate.writing(visit, "forget", doomed.ties.tables):
        visit.control.step("deleting the conversation")
        visit.db.drain(lambda writer: task.application.erase(writer, context, doomed), expecting=layout.stored)
    for file in task.application.files_of(visit.target.path, task.sessions, others):
        with task.trying(str(file)):
            file.unlink(missing_ok=True)
            files.sync(file.parent)


def _scrub_live(task: Task) -> None:
    """A deleted row stays in the search indexes until they are rebuilt, and in its pages until those are."""
    visit = task.visit
    with task.trying("the search indexes"):
        figures = fts.run(visit).figures
        if kept := [*figures["held"], *figures["merged"]]:
            raise DeferredError(f"maintd cannot build {' or '.join(kept)} again.", "`maintd run-now fts` says why.")
    with task.trying("the database's free space"):
        vacuum.rewrite(visit)
    with task.trying("the database's log"):
        if visit.db.wal and visit.db.replicated:
            raise DeferredError("Litestream manages it, and has copies of its own.")
        with gate.writing(visit, "checkpoint"):
            if visit.db.wal and not wal.truncate(visit.db):
                raise DeferredError("Another process is in a transaction.", "If that never ends, restart it.")


def _require_gone(task: Task) -> None:
    doomed = task.erasure()
    with task.visit.db.read() as reader, task.visit.db.long_read(reader, "looking for the conversation"):
        doomed.read(reader)
        if doomed.count(reader):
            raise MaintdError("The application has stored some again. End the conversation there first.")


def _sync_removals(visit: Visit) -> None:
    """Or a power cut could bring back the text with a work file, an old copy, a journal, or a file's old length."""
    target = visit.target
    visit.close()
    raw.sync(target.path)
    stored = []
    for place in places.of(target):
        stored += [catalog.folder(place, kind) for kind in offsite.KINDS]
        stored += [raw_copies.folder(place), timeline.log_of(place).folder]
    for path in (raw.sidecar(target.path, "-wal"), target.path.parent, target.state_dir, *stored):
        with suppress(FileNotFoundError):
            files.sync(path)  # SQLite keeps no lock on the WAL itself


def _beyond_reach(task: Task, layout: Layout) -> list[str]:
    path = task.visit.target.path
    debris = [file for pattern in layout.app.debris for file in path.parent.glob(f"*.{pattern}")]
    theirs = [*task.application.other_places(path), *layout.app.own_backups(path), *sorted(debris)]
    was_sent = not task.visit.target.backup.offsite and offsite.sent(task.visit.target)
    return [*map(str, theirs), *(["the remote that backup.offsite used to name"] if was_sent else [])]

"""Adding history to a live store: one session from a copy, or messages from transcript files."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.apps.sessions import Outcome, Sessions
from maintd.base import units
from maintd.errors import Exit, UsageError
from maintd.health import past_rows, preflight
from maintd.health.diagnose import refuse_on
from maintd.model import JobResult, Status
from maintd.past.gathering import Gathering
from maintd.restore.put_back import adding, put_session_back
from maintd.restore.rows import restore_rows
from maintd.rows.retention import EditContext
from maintd.sqlite import holders
from maintd.visit import Visit


def restore_session(visit: Visit, session: str, backup: Path | str | None) -> JobResult:
    """`session` is an id, a title, the start of either, or an expired row.

    `backup` is a time, a name or a file.
    """
    refuse_on(preflight.look(visit))
    sessions, session = visit.layout().app.sessions, session.strip()
    if sessions is None or any(session.lower().startswith(f"{rule.table.lower()}:") for rule in visit.target.expire):
        visit.reopen()
        return restore_rows(visit, session, backup)
    with visit.db.read() as reader:
        live = sessions.titles(reader)
    visit.reopen()  # fetching and unpacking can take long, and need no connection
    found = Gathering(visit, sessions, backup)
    session = found.find(session, live)

    outcomes = {}
    for id, gathered in found.files.items():
        # The other parts that the store has are left as they are, unless an earlier restore may have been cut off.
        if id == session or id not in live or id in visit.record.restored_sessions:
            outcomes[id] = _reinstate(visit, id, gathered)
    restored = [id for id, o in outcomes.items() if o.session_added or o.messages or o.files or o.unmarked]
    messages, files = sum(o.messages for o in outcomes.values()), sum(o.files for o in outcomes.values())
    summary = f"{session} is already whole."
    if restored:
        counts = f"{units.count(messages, 'message')} and {units.count(files, 'transcript file')}"
        summary = (
            f"{'Would restore' if visit.dry_run else 'Restored'} {session} from {', '.join(found.used)}: {counts}."
        )
    if others := [id for id in restored if id != session]:
        summary += f" That includes the other parts of its conversation, and delegated work: {', '.join(others)}."
    notes = dict.fromkeys(note for outcome in outcomes.values() for note in outcome.notes)
    figures = {"session": session, "from": found.used, "messages": messages, "transcript_files": files}
    problems = [problem for outcome in outcomes.values() for problem in outcome.problems]
    return JobResult(
        status=Status.FAILED if problems else Status.OK if restored else Status.SKIPPED,
        exit_code=Exit.FAILED if problems else Exit.OK,
        summary=" ".join([summary, *problems, *notes]) + visit.repository.caveat(),
        figures=figures | {"sessions": restored},
    )


def _reinstate(visit: Visit, session: str, gathered: Path) -> Outcome:
    layout = _open(visit)[0]
    with nullcontext() if visit.dry_run else adding(visit, layout, layout.app.counted, [session]):
        visit.control.step("restoring the session")
        return put_session_back(visit, layout, session, gathered)


def import_transcripts(visit: Visit, *, missing_sessions: bool, one_of_many: bool = False) -> JobResult:
    if one_of_many and not preflight.look(visit) and not visit.layout().app.sessions:
        return JobResult(status=Status.SKIPPED, summary="Only Hermes has transcript files.")
    layout, sessions, context = _open(visit)
    added: dict[str, int] = {}
    orphans, put_off = [], []
    visit.control.step("comparing transcripts")
    for gap in sessions.unsaved(visit.db, context, partial(past_rows.read, visit)):
        if not (gap.has_row or missing_sessions):
            orphans.append(gap.session)
        elif visit.dry_run:
            added[gap.session] = gap.count
        elif gap.too_large_to_add_live and holders.find(visit.target.path):
            put_off.append(gap.session)
        else:
            with adding(visit, layout, layout.app.counted, [gap.session]):
                visit.db.drain(gap.steps, expecting=layout.stored)
            if gap.added:
                added[gap.session] = gap.added
            if gap.added < gap.count:
                put_off.append(gap.session)

    counts = f"{units.count(sum(added.values()), 'message')} into {units.count(len(added), 'session')}"
    verb = "Would import" if visit.dry_run else "Imported"
    result = JobResult(
        status=Status.OK if added else Status.SKIPPED,
        summary=f"{verb} {counts}." if added else "Nothing was imported.",
        figures={"messages": sum(added.values()), "sessions": added, "missing_sessions": orphans, "put_off": put_off},
    )
    if orphans:
        result.summary += f" Left out, as they may have been deleted on purpose: {', '.join(orphans[:10])}."
        result.summary += " --missing-sessions brings those back."
    if put_off:
        result.summary += f" In use, or too large to put in order beside Hermes: {', '.join(put_off[:10])}."
        result.summary += " Stop Hermes and try again."
        result.status, result.exit_code = Status.DEFERRED, Exit.BUSY
    return result


def _open(visit: Visit) -> tuple[Layout, Sessions, EditContext]:
    refuse_on(preflight.look(visit))
    layout = visit.layout()
    sessions = layout.app.sessions
    if sessions is None:
        raise UsageError(
            f"{visit.target.path} is not a Hermes store, so maintd knows of no sessions in it.",
            "Choose another with --db PATH.",
        )
    return layout, sessions, editing.of(visit.target, visit.record, layout)

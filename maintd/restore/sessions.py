"""Adding history to a live store: one session from a copy, or messages from transcript files."""

from collections.abc import Iterator
from pathlib import Path

from maintd import profiles, units
from maintd.backups.shelf import Opened, Shelf
from maintd.errors import Exit, UsageError
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.model import JobResult, Status
from maintd.profiles import circumstances
from maintd.profiles.layout import Layout
from maintd.profiles.retention import Circumstances
from maintd.profiles.sessions import Sessions
from maintd.restore.adding import adding, named_copy
from maintd.restore.rows import restore_rows
from maintd.sqlite import holders
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def restore_session(visit: Visit, session: str, backup: Path | None) -> JobResult:
    """`backup` is a file or, if it is not absolute, the name of a backup or archive."""
    refuse_on(preflight.look(visit))
    has_sessions = visit.layout().profile.sessions is not None
    visit.reopen()  # fetching and unpacking can take long, and need no connection
    if not has_sessions or any(session.lower().startswith(f"{r.table.lower()}:") for r in visit.target.expire):
        return restore_rows(visit, session, backup)
    shelf, gathered = Shelf(visit), visit.scratch("session.db")
    if backup:
        used = gather(named_copy(visit, shelf, backup), session, gathered)
    else:
        used = (
            gather(shelf.local("archive"), session, gathered)
            or gather(shelf.local("backup"), session, gathered, first=True)
            or gather(shelf.remote("archive"), session, gathered)
            or gather(shelf.remote("backup"), session, gathered, first=True)
        )
    if not used:
        where = f"{backup} does not hold" if backup else "No archive or backup holds"
        raise UsageError(f"{where} the session {session}.{shelf.caveat()}", "`maintd archive list` shows the ids.")

    layout, sessions, given = _open(visit)
    work = sessions.reinstatement(visit.db, given, gathered, session)
    work.plan()
    outcome = work.outcome
    lacking = outcome.session_added or outcome.messages or outcome.files
    if not visit.dry_run:
        with adding(visit, layout, layout.profile.counted, [session]):
            visit.control.step("restoring the session", outcome.messages)
            work.carry_out()
    counts = f"{units.count(outcome.messages, 'message')} and {units.count(outcome.files, 'transcript file')}"
    verb = "Would restore" if visit.dry_run else "Restored"
    summary = f"{verb} {session} from {', '.join(used)}: {counts}." if lacking else f"{session} is already whole."
    return JobResult(
        status=Status.OK if lacking else Status.SKIPPED,
        summary=" ".join([summary, *outcome.notes]) + shelf.caveat(),
        figures={"session": session, "from": used, "messages": outcome.messages, "transcript_files": outcome.files},
    )


def gather(copies: Iterator[Opened], session: str, out: Path, *, first: bool = False) -> list[str]:
    """Returns the names of the copies that held the session. An interrupted prune leaves it in two archives."""
    used = []
    for copy in copies:
        sessions = profiles.detect(Schema.read(copy.connection)).sessions
        if sessions and sessions.holds(copy.connection, session):
            sessions.gather(out, copy.plain, session)
            used.append(copy.name)
            if first:
                break
    return used


def import_transcripts(visit: Visit, *, missing_sessions: bool, one_of_many: bool = False) -> JobResult:
    if one_of_many and not preflight.look(visit) and not visit.layout().profile.sessions:
        return JobResult(status=Status.SKIPPED, summary="Only Hermes has transcript files.")
    layout, sessions, given = _open(visit)
    added: dict[str, int] = {}
    orphans, put_off = [], []
    visit.control.step("comparing transcripts")
    for gap in sessions.unsaved(visit.db, given):
        if not (gap.has_row or missing_sessions):
            orphans.append(gap.session)
        elif visit.dry_run:
            added[gap.session] = gap.count
        elif gap.too_large_to_add_live and holders.find(visit.target.path):
            put_off.append(gap.session)
        else:
            with adding(visit, layout, layout.profile.counted, [gap.session]):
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


def _open(visit: Visit) -> tuple[Layout, Sessions, Circumstances]:
    refuse_on(preflight.look(visit))
    layout = visit.layout()
    sessions = layout.profile.sessions
    if sessions is None:
        raise UsageError(
            f"{visit.target.path} is not a Hermes store, so maintd knows of no sessions in it.",
            "Choose another with --db PATH.",
        )
    return layout, sessions, circumstances.of(visit.target, visit.record, layout)

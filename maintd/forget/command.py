"""`forget`: ask, erase from the live database, then from each copy, search for what is left, and say so.

The live database comes first, so that no new copy can take the text in. Every step can be run again.
"""

import shlex
import stat
from pathlib import Path

from maintd import gate
from maintd.apps.layout import Layout
from maintd.apps.permits import Operation, Permits
from maintd.base import units
from maintd.config import hints
from maintd.config.discovery.other_files import list_files, rules_for
from maintd.errors import AttentionError, BadCopyError, Exit, UsageError
from maintd.forget import checking, copies, scrubbing, search
from maintd.forget.conversation import Conversation
from maintd.forget.secret import Secret
from maintd.forget.task import Subject, Task
from maintd.health import preflight
from maintd.health.diagnose import refuse_on
from maintd.model import Figures, JobResult, Problem, Status
from maintd.report.problems import UNERASED
from maintd.restore import undo
from maintd.sqlite.connection import quote
from maintd.visit import Visit, confirm

WHOLE_ID = "Give a whole id. `maintd find TEXT` shows them."
AS_STORED = (
    "Give it exactly as it was stored. If the application has deleted it, a search index may still have its words, "
    "until `maintd run-now fts vacuum truncate`."
)


def forget(visit: Visit, session: str, *, yes: bool, one_of_many: bool = False) -> JobResult:
    """`session` is a whole id. Among several databases, one that knows nothing of it is skipped."""
    refuse_on(preflight.look(visit))
    layout, session, path = visit.layout(), session.strip(), visit.target.path
    if (application := layout.app.sessions) is None:
        cause = f"{path} is not a Hermes store, so it has no sessions."
        return _unknown(cause, "`maintd forget --text` erases one secret from any database.", one_of_many)
    noted = visit.repository.notes().forgotten.get(session, [])
    conversation = Conversation(application, session, noted)
    holders, unread = _survey(visit, conversation)
    if not (holders or noted):
        return _unknown(f"Neither {path} nor a copy of it has the session {session}.{unread}", WHOLE_ID, one_of_many)
    _require_erasable(visit, layout)
    Permits(layout).require(Operation.CHANGE_ROWS, layout.app.counted)

    task = Task(visit, conversation, not_ours=list(map(str, _beyond_reach(path, layout))))
    others = [id for id in conversation.sessions if id != session]
    what = f"{session}, with the other parts of its conversation ({', '.join(others)})," if others else session
    plan = f"{what} from {_extent(path, holders)}. There is no undo.{unread}"
    figures: Figures = {"sessions": conversation.sessions, "held_by": holders, "not_ours": task.not_ours}
    if visit.dry_run:
        return JobResult(summary=f"Would erase {plan}{_caveat(task)}", figures=figures)
    titles = "".join(f"{id} is {title!r}. " for id, title in conversation.titles.items())
    confirm(visit, f"This erases {plan}", yes, private=titles)
    result = _carry_out(task, what, ["forget", "--session", session], figures)
    result.cleared = [UNERASED + id for id in conversation.sessions]
    return result


def forget_text(visit: Visit, text: str, *, yes: bool, one_of_many: bool = False) -> JobResult:
    """`text` comes from `secret.checked`."""
    refuse_on(preflight.look(visit))
    layout, path = visit.layout(), visit.target.path
    secret = Secret(text, visit.repository.notes().texts)
    with visit.db.read() as reader, visit.db.long_read(reader, "looking for the text"):
        values = secret.count([(reader, quote)])
    secret.require_telling(values)
    holders, unread = _survey(visit, secret)
    task = Task(visit, secret)
    _name_files_with(task, secret, layout)
    if not (holders or unread or secret.is_unfinished):
        return _unknown(f"Neither {path} nor a copy of it has that text.{_caveat(task)}", AS_STORED, one_of_many)
    _require_erasable(visit, layout)

    plan = (
        f"that text from {_extent(path, holders)}. In {units.count(values, 'value')} of the database "
        f"it becomes {secret.shown_marker} There is no undo.{unread}"
    )
    task.not_ours = list(map(task.masked, task.not_ours))
    figures: Figures = {"values": values, "held_by": holders, "not_ours": task.not_ours}
    if visit.dry_run:
        return JobResult(summary=f"Would erase {plan}{_caveat(task)}", figures=figures)
    confirm(visit, f"This erases {plan}", yes)
    return _carry_out(task, "that text", ["forget", "--text"], figures)


def _unknown(cause: str, remedy: str, one_of_many: bool) -> JobResult:
    if one_of_many:
        return JobResult(status=Status.SKIPPED, summary=cause)
    raise UsageError(cause, remedy)


def _survey(visit: Visit, subject: Subject) -> tuple[list[str], str]:
    """Only reads. Returns the names of what has it, and a sentence for each copy that could not be read."""
    visit.repository.require_disk()
    task, path = Task(visit, subject), visit.target.path
    with visit.db.read() as reader:
        has_rows = subject.learn(reader, quote)
    holders = [str(path)] if has_rows or search.in_database(task, path, subject.proofs) else []
    visit.reopen()  # the copies can take long, and need no connection
    holders += copies.survey(task)
    return holders, "".join(f" Could not read {name}: {why}" for name, why in task.left.items())


def _extent(path: Path, holders: list[str]) -> str:
    stored = [name for name in holders if name != str(path)]
    return f"{path} and all its copies, {len(stored):,} of which {'has' if len(stored) == 1 else 'have'} it"


def _require_erasable(visit: Visit, layout: Layout) -> None:
    """Before anybody is asked."""
    if layout.lost:
        raise AttentionError(f"{layout.lost[0].name} is missing, so nothing was changed.", "Run `maintd repair`.")
    gate.require(visit, "forget")


def _beyond_reach(path: Path, layout: Layout) -> list[Path]:
    debris = [file for pattern in layout.app.debris for file in path.parent.glob(f"*.{pattern}")]
    theirs = layout.app.sessions.other_places(path) if layout.app.sessions else []
    return [*theirs, *layout.app.own_backups(path), *sorted(debris)]


def _name_files_with(task: Task, secret: Secret, layout: Layout) -> None:
    """Only the transcripts are changed: in any other file of the application's, it may be a key in use."""
    target, control, sessions = task.visit.target, task.visit.control, layout.app.sessions
    rules = rules_for(target, layout.stored.definitions)
    saved = [rules.folder / one.name for one in list_files(rules, control).entries if stat.S_ISREG(one.status.st_mode)]
    transcripts = set(sessions.session_files(target.path) if sessions else ())
    task.visit.reopen()  # one of them may be the database by another name
    for place in (*_beyond_reach(target.path, layout), *(file for file in saved if file not in transcripts)):
        try:
            if place.suffix == ".zip" or search.under(task, place, secret.needles):
                task.not_ours.append(f"{place} (which the next backup saves again)" if place in saved else str(place))
        except (OSError, BadCopyError):
            task.not_ours.append(str(place))


def _caveat(task: Task) -> str:
    places = ", ".join(dict.fromkeys(task.not_ours))
    return f" Not maintd's to change, and may hold it: {task.masked(places)}." if places else ""


def _carry_out(task: Task, what: str, again: list[str], figures: Figures) -> JobResult:
    visit, subject = task.visit, task.subject
    task.repository.prepare()
    with task.repository.changing_notes() as noted:
        knows_the_text = subject.name not in noted.forgotten or subject.name in noted.scrubbed
        noted.scrubbed = [name for name in noted.scrubbed if name != subject.name]
        subject.begin(noted)
    undo.overtake(visit)
    visit.save()
    with task.trying("the rows"):
        subject.erase(visit)
    subject.erase_beside(task)
    scrubbing.scrub(task, knows_the_text=knows_the_text)
    if task.left.keys().isdisjoint(["the rows", scrubbing.INDEXES, scrubbing.FREE_SPACE]):
        with task.repository.changing_notes() as noted:
            noted.scrubbed += [subject.name] if subject.name in noted.forgotten else []
    visit.reopen()  # the copies can take long, and need no connection
    copies.erase_here(task)
    checking.erase_from_records(task)
    last_search = checking.Search(task)
    last_search.database(is_scrubbed=task.left.keys().isdisjoint(scrubbing.PLACES))
    visit.reopen()
    last_search.copies()
    copies.erase_offsite(task, last_search)
    checking.clear_work_folders(task)
    last_search.the_rest()
    with task.trying("the deleted files"):
        checking.sync_removals(task)
    if not task.left:
        with task.repository.changing_notes() as noted:
            subject.finish(noted)
    figures |= {"rewritten": task.rewritten, "left": task.left, "repeated_in": sorted(last_search.repeating)}
    return _result(task, what, again, figures, is_repeated=bool(last_search.repeating))


def _result(task: Task, what: str, again: list[str], figures: Figures, *, is_repeated: bool) -> JobResult:
    check, caveat = UNERASED + task.subject.name, _caveat(task)
    if is_repeated:
        caveat = f" Other conversations repeat some of its text, and keep it.{caveat}"
    done = f"rewrote {len(task.rewritten):,} of its copies"
    if not task.left:
        return JobResult(
            summary=f"Erased {what} from the database, and {done}.{caveat}", figures=figures, cleared=[check]
        )
    if "the rows" in task.left:
        did = f"Could not erase all of {what} from the database, but {done}."
    else:
        did = f"Deleted {what} from the database, and {done}."
    left = "".join(f" {name}: {why}" for name, why in task.left.items())
    detail = (
        f"These may still hold {what if again[-1] == '--text' else f'the text of {again[-1]}'}: {', '.join(task.left)}."
    )
    title = f"{'a secret' if again[-1] == '--text' else 'a conversation'} is not wholly erased"
    return JobResult(
        status=Status.DEFERRED if task.exit_code is Exit.BUSY else Status.FAILED,
        exit_code=task.exit_code,
        summary=f"{did} These may still hold its text:{left} Remove the cause, and run this again.{caveat}",
        figures=figures,
        raised=[Problem("job_failed", title, detail, hints.command(task.visit.target, shlex.join(again)), check)],
        cleared=[check],
    )

"""Putting back what was deleted since a moment, or what an older copy lacks. It only adds, so it can be run again."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from maintd import copying
from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.base import units
from maintd.errors import UsageError
from maintd.health import pages, preflight
from maintd.health.diagnose import refuse_on
from maintd.model import JobResult
from maintd.past import deleted, states
from maintd.past.gathering import meant
from maintd.past.scope import Request
from maintd.past.states import State, States
from maintd.repository.copy import of_file
from maintd.restore import reverse
from maintd.restore.put_back import PutBack
from maintd.restore.reverse import Listener
from maintd.rows.wanted import Wanted
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen
from maintd.visit import Visit


@contextmanager
def collected(visit: Visit, found: States, request: Request) -> Iterator[tuple[Layout, Wanted]]:
    refuse_on(preflight.look(visit))
    layout = pages.surveyed(visit)
    wanted = deleted.collect(visit, editing.of(visit.target, visit.record, layout), found, request)
    with closing(wanted.connection):
        yield layout, wanted


def where_to_look(found: States) -> str:
    return f"`maintd restore --at '{units.when(found.all[0].time)}' --to FILE` writes the database as it was."


def undelete(
    visit: Visit, since: str, tables: Sequence[str], session: str | None, *, yes: bool, listener: Listener | None = None
) -> JobResult:
    moment = states.moment_of(visit, since)
    found = states.since(visit, moment)
    first = found.all[0].time
    ago = f"deleted since {units.when(first)}"
    with collected(visit, found, Request(tables, only_sessions=session is not None)) as (layout, wanted):
        if first > moment:
            wanted.notes.append("No copy is older than that.")
        if session is not None:
            _keep_to(visit, layout, wanted, session.strip(), ago)
        work = PutBack(visit, layout, wanted)
        if work.tally:
            work.ask(f"This puts back {work.tally}, {ago}.", yes)
            opening = f"Would put back {work.tally}, {ago}."
            if not visit.dry_run:
                reverse.write(visit, layout, work, "undelete", is_all=not tables)
                opening = f"Put back {work.tally}, {ago}.{reverse.hint(work)}"
        elif work.failed or wanted.pruned or wanted.notes:
            opening = f"Nothing that was {ago} is put back."
        else:
            opening = f"Nothing was {ago}."
        if listener:
            listener(work.listing())
        return work.result(opening, {"since": first.isoformat()}, where_to_look(found))


def _keep_to(visit: Visit, layout: Layout, wanted: Wanted, text: str, ago: str) -> None:
    """`text` may be a title, so no message repeats it."""
    assert layout.app.sessions
    with visit.db.read() as reader:
        live = layout.app.sessions.titles(reader)
    titles = {}
    if wanted.sessions_file:
        with closing(open_frozen(wanted.sessions_file)) as lost:
            titles = {id: title for id, title in layout.app.sessions.titles(lost).items() if id in wanted.sessions}
    session = text if text in titles or text in live else meant(text, titles, live) or meant(text, live, {})
    if session is None and not (wanted.problems or wanted.pruned):
        raise UsageError(f"No such session was {ago}.", "`maintd undelete --session ID` looks through every copy.")
    wanted.sessions = {id: count for id, count in wanted.sessions.items() if id == session}
    if session is None:
        wanted.problems.append(
            "No such session is among the others: `maintd undelete --session ID` reads the archives."
        )


def add_new_rows(visit: Visit, older: Path, listener: Listener | None = None) -> JobResult:
    """Add to `older`, a private and whole copy from an earlier time, the rows that the live database has and it lacks.

    The live database is only read. The result fails if any row had to be left out, and its summary says which.
    """
    present = visit.scratch("present.db")
    raw.remove(present)
    copying.copy_pages(visit.db, present)
    request = Request(into_the_past=True)
    with (
        visit.to_copy(older) as copy,
        collected(copy, States(copy, [State(of_file(present))]), request) as (layout, wanted),
    ):
        work = PutBack(copy, layout, wanted)
        work.write()
        if listener:
            listener(work.listing())
        result = work.result(f"Kept what was added since: {work.tally}.", {})
    raw.remove(present)
    return result

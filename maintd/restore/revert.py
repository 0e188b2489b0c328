"""Taking back the edits and deletions of a span of time, beside the live application."""

from collections.abc import Sequence

from maintd.base import units
from maintd.base.clock import now
from maintd.errors import UsageError
from maintd.model import JobResult
from maintd.past import states
from maintd.past.scope import Request
from maintd.restore import reverse
from maintd.restore.put_back import PutBack
from maintd.restore.undelete import collected, where_to_look
from maintd.visit import Visit


def revert(
    visit: Visit,
    since: str,
    until: str | None = None,
    tables: Sequence[str] = (),
    where: str | None = None,
    *,
    yes: bool,
    listener: reverse.Listener | None = None,
) -> JobResult:
    present = now()
    start, end = states.moment_of(visit, since), None if until is None else states.moment_of(visit, until)
    end = end if end and end < present else None
    if end and end <= start:
        raise UsageError("--until is not later than --since.", "`maintd log` shows the times around each change.")
    found = states.since(visit, start)
    first = found.all[0].time
    if end and found.at(end) < 0:
        raise UsageError(f"No copy is as old as --until. The oldest is of {units.when(first)}.", "See `maintd log`.")
    last = found.all[found.at(end)].time if end else None
    span = f"from {units.when(first)} to {units.when(last)}" if last else f"since {units.when(first)}"
    with collected(visit, found, Request(tables, edits=True, until=end, where=where)) as (layout, wanted):
        if first > start:
            wanted.notes.append("No copy is older than that.")
        if end and found.at(end) == found.now - 1 and (end - found.all[-1].time).total_seconds() > 1:
            wanted.notes.append("The newest copy is older than --until, and later changes stay.")
        work = PutBack(visit, layout, wanted)
        opening = f"No edit or deletion {span} is taken back."
        if work.tally:
            work.ask(f"This takes back the edits and deletions {span}, and so puts back {work.tally}.", yes)
            opening = f"Would take back the edits and deletions {span}, and so put back {work.tally}."
        if work.tally and not visit.dry_run:
            reverse.write(visit, layout, work, "revert", is_all=not tables)
            opening = f"Took back the edits and deletions {span}, and so put back {work.tally}.{reverse.hint(work)}"
        if listener:
            listener(work.listing())
        figures = {"since": first.isoformat(), "until": last and last.isoformat()}
        return work.result(opening, figures, where_to_look(found))

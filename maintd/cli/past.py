"""log, diff and sql."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import msgspec
import structlog

from maintd import runner
from maintd.base import units
from maintd.cli import long_output, past_text, restoring
from maintd.cli.common import Invocation, common_options
from maintd.config.settings import Target
from maintd.errors import Exit, MaintdError, NotHeldError, UsageError
from maintd.past import diff as comparing
from maintd.past import history
from maintd.past import log as logging
from maintd.past import sql as querying
from maintd.past.stored_rows import json_value
from maintd.past.timeline import Timeline
from maintd.visit import Visit


@dataclass
class _Log:
    target: Target
    timeline: Timeline
    changes: list[logging.Change] | None = None
    versions: list[history.Version] | None = None


@click.command()
@click.argument("row", metavar="[TABLE:KEY]", required=False)
@click.option("--session", metavar="ID", help="One conversation: its id, the start of that, or its title.")
@click.option("--since", metavar="TIME", help="Only from this time or copy on.")
@click.option("--all", "unfolded", is_flag=True, help="A line for each change, routine ones too.")
@click.option("--backups", "every_backup", is_flag=True, help="Read every backup, however long that takes.")
@common_options
def log(
    invocation: Invocation, row: str | None, session: str | None, since: str | None, unfolded: bool, every_backup: bool
) -> None:
    """Show when what changed, with the unusual marked; or every version of one row or conversation.

    A row is named by its table and key, as in notes:2, with commas between the parts of a key.
    Each time that it prints can be given to `sql`, `diff`, `revert` and `restore`.
    """
    if row is not None and session is not None:
        raise UsageError("A row and --session cannot be shown together.", "Give one of them.")

    def read(visit: Visit) -> _Log:
        timeline = Timeline(visit, since, every_backup=every_backup)
        if row is not None:
            return _Log(visit.target, timeline, versions=history.of_row(visit, timeline, row))
        if session is not None:
            return _Log(visit.target, timeline, versions=history.of_session(visit, timeline, session))
        return _Log(visit.target, timeline, changes=logging.changes(visit, timeline))

    logs: list[_Log] = []
    lacking: list[MaintdError] = []
    for target in invocation.targets:
        try:
            logs.append(runner.consult(target, invocation.control, read))
        except NotHeldError as error:  # another database may have it
            lacking.append(error)
    if not logs:
        raise lacking[0]
    for absence in lacking if row is None and session is None else ():
        structlog.get_logger().warning("log.nothing_kept", message=absence.cause)
    code = Exit.FAILED if any(found.timeline.unreadable for found in logs) else Exit.OK
    invocation.clear_progress()
    if invocation.json:
        long_output.print_json({"databases": [_log_document(found) for found in logs], "exit_code": code})
    else:
        long_output.print_lines(_with_gaps([_log_lines(found, folded=not unfolded) for found in logs]))
    invocation.exit(code)


def _log_document(found: _Log) -> dict[str, Any]:
    times = found.timeline.times
    document: dict[str, Any] = {
        "database": found.target.name,
        "path": str(found.target.path),
        "first": times[0] if times else None,
        "last": times[-1] if times else None,
        "backups_not_read": found.timeline.backups_not_read,
        "only_offsite": found.timeline.only_offsite,
        "unreadable": found.timeline.unreadable,
    }
    if found.versions is not None:
        return document | {"versions": map(msgspec.structs.asdict, found.versions)}
    return document | {"changes": iter(found.changes or ())}


def _log_lines(found: _Log, *, folded: bool) -> Iterator[str]:
    timeline = found.timeline
    when = past_text.Times(timeline.times)
    yield f"{found.target.name}  {found.target.path}"
    if found.versions:
        yield from past_text.version_lines(found.versions, when, timeline.times[0])
    elif found.changes:
        yield from past_text.change_lines(found.changes, when, folded=folded)
        yield from past_text.next_steps(found.changes, when, found.target)
    elif timeline.since and timeline.times:
        yield f"  Nothing has changed since then in what is kept, which ends at {when(timeline.times[-1])}."
    else:
        yield f"  Nothing changed in what is kept, {timeline.span()}."
    if timeline.since and timeline.times and timeline.since < timeline.times[0]:
        yield f"  Nothing is kept from before {when(timeline.times[0])}."
    if timeline.backups_not_read:
        yield f"  Left unread to save time: {units.count(timeline.backups_not_read, 'backup')}. --backups reads all."
    if timeline.only_offsite:
        yield "  Not read: what only the remote has. `sql` and `diff` reach that too."
    for cause in timeline.unreadable:
        yield long_output.Marked(f"  Not read: {cause}")


def _with_gaps(blocks: list[Iterator[str]]) -> Iterator[str]:
    for number, block in enumerate(blocks):
        if number:
            yield ""
        yield from block


@click.command()
@click.argument("first", metavar="FROM")
@click.argument("second", metavar="[TO]", required=False)
@click.option("--rows", "with_rows", is_flag=True, help="Also show the rows, before and after.")
@click.option("--table", "only", metavar="NAME", multiple=True, help="Only this table. Repeatable.")
@common_options
def diff(invocation: Invocation, first: str, second: str | None, with_rows: bool, only: tuple[str, ...]) -> None:
    """Count the rows added, changed and removed between two times or copies. TO defaults to the live database.

    For Hermes it also names the sessions. A time is as for `restore --at`; quote one that has spaces.
    """
    rows_per_table = None if invocation.json else past_text.ROWS_SHOWN
    work = partial(
        comparing.between, first=first, second=second, only=only, with_rows=with_rows, rows_per_table=rows_per_table
    )
    targets = restoring.having_snapshot(invocation, invocation.targets, first)
    found = [runner.consult(target, invocation.control, work) for target in targets]
    invocation.clear_progress()
    if invocation.json:
        long_output.print_json({"databases": [_difference_document(difference) for difference in found]})
    else:
        long_output.print_lines(_with_gaps([past_text.difference_lines(difference) for difference in found]))


def _difference_document(difference: comparing.Difference) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(difference, rows=None))
    return document if difference.rows is None else document | {"rows": iter(difference.rows)}


@click.command()
@click.argument("query")
@click.option("--at", metavar="TIME", required=True, help="A time as for `restore --at`, or the name of a copy.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, in which no text can pass for a formula.")
@common_options
def sql(invocation: Invocation, query: str, at: str, as_csv: bool) -> None:
    """Run one read-only query on the database as it was at some time.

    The database itself is not opened. A query that uses a full-text index waits until that is built again.
    """
    if as_csv and invocation.json:
        raise UsageError("--csv and --json cannot be printed together.", "Give one of them.")
    target = restoring.one_having(invocation, at)
    answer = runner.consult(target, invocation.control, partial(querying.ask, at=at, sql=query))
    invocation.clear_progress()
    for cause in answer.passed_over:
        structlog.get_logger().warning("copy.passed_over", message=f"{cause} The answer is from {answer.copy}.")
    if as_csv:
        long_output.print_csv(answer.columns, answer.rows)
    elif invocation.json:
        names = _distinct(answer.columns)
        rows = (dict(zip(names, map(json_value, row), strict=True)) for row in answer.rows)
        about = {"database": target.name, "path": str(target.path), "copy": answer.copy, "at": answer.at}
        long_output.print_json(about | {"passed_over": answer.passed_over, "columns": names, "rows": rows})
    else:
        long_output.print_lines([f"{target.name}: {units.count(len(answer.rows), 'row')} from {answer.copy}"])
        long_output.print_lines(long_output.table_lines(answer.columns, answer.rows))


def _distinct(columns: list[str]) -> list[str]:
    """A second `id` becomes `id:1`, as in a view, so that an object keeps both."""
    names: list[str] = []
    for column in columns:
        name, number = column, 0
        while name in names or (number and name in columns):
            number += 1
            name = f"{column}:{number}"
        names.append(name)
    return names

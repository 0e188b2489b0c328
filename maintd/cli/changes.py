"""diff and undelete."""

from functools import partial

import click
from rich.console import Console

from maintd import runner
from maintd.base import units
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.cli.recover import yes_option
from maintd.past import diff as comparing
from maintd.restore import undelete as undeleting

_SESSIONS_SHOWN = 20


@click.command()
@click.argument("first", metavar="FROM")
@click.argument("second", metavar="[TO]", required=False)
@common_options
def diff(invocation: Invocation, first: str, second: str | None) -> None:
    """Count the rows added, changed and removed between two times or backups. TO defaults to the live database.

    For Hermes it also names the sessions. A time is as for `restore --at`; quote one that has spaces.
    """
    work = partial(comparing.between, first=first, second=second)
    found = [runner.consult(target, invocation.control, work) for target in invocation.targets]
    invocation.emit({"databases": found}, output.each(found, _render))


def _render(console: Console, difference: comparing.Difference) -> None:
    console.print(f"{difference.database}: from {difference.before.name} to {difference.after.name}")
    rows = output.table("table", "added", "changed", "removed", indent=2)
    for table in difference.tables:
        rows.add_row(table.name, *(f"{count:,}" for count in (table.added, table.changed, table.removed)))
    console.print(rows if difference.tables else "  No row differs.")
    for change, names in difference.definitions.items():
        if names:
            console.print(f"  Definitions {change}: {', '.join(names)}")
    if changes := difference.sessions:
        rows = output.table("", "", "", "", indent=2)
        for change, sessions in (
            ("removed", changes.removed),
            ("shortened", changes.shortened),
            ("added", changes.added),
        ):
            for session in sessions[-_SESSIONS_SHOWN:]:
                messages = units.count(session.messages, "message")
                rows.add_row(change, session.id, f"by {messages}" if change == "shortened" else messages, session.title)
            if len(sessions) > _SESSIONS_SHOWN:
                rows.add_row(change, f"{len(sessions) - _SESSIONS_SHOWN:,} older ones", "", "--json lists them all")
        if rows.rows:
            console.line()
            console.print(rows)


@click.command()
@click.option("--since", metavar="TIME", required=True, help="As for `restore --at`.")
@click.option("--table", "tables", metavar="NAME", multiple=True, help="Only rows of this table. Repeatable.")
@click.option("--session", metavar="ID", help="Only this session: its id, the start of that, or its title.")
@yes_option
@dry_run_option
@common_options
def undelete(
    invocation: Invocation, since: str, tables: tuple[str, ...], session: str | None, yes: bool, dry_run: bool
) -> None:
    """Put back what was deleted since a time, and keep all that came after. The application may keep running.

    It says first what it would do. It overwrites nothing, and leaves what maintd pruned in the archives.
    """
    work = partial(undeleting.undelete, since=since, tables=tables, session=session, yes=yes)
    invocation.finish([runner.run(invocation.one_target(), invocation.control, "undelete", work, dry_run=dry_run)])

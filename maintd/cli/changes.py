"""undelete and revert."""

from functools import partial

import click

from maintd import runner
from maintd.cli import recover, restoring
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.cli.recover import yes_option
from maintd.errors import UsageError
from maintd.restore import revert as reverting
from maintd.restore import undelete as undeleting

table_option = click.option(
    "--table", "tables", metavar="NAME", multiple=True, help="Only rows of this table. Repeatable."
)


@click.command()
@click.option("--since", metavar="TIME", help="As for `restore --at`.")
@table_option
@click.option("--session", metavar="ID", help="Only this session: its id, the start of that, or its title.")
@yes_option
@dry_run_option
@common_options
def undelete(
    invocation: Invocation, since: str | None, tables: tuple[str, ...], session: str | None, yes: bool, dry_run: bool
) -> None:
    """Put back what was deleted since a time, and keep all that came after. The application may keep running.

    It says first what it would do. It overwrites nothing, and leaves what maintd pruned in the archives.

    --session needs no --since: it then looks through every copy, archives too, as `restore --session` does.
    """
    if since is None:
        if session is None or tables:
            raise UsageError("undelete needs --since TIME, or only --session ID.", "`maintd log` shows what went when.")
        common = {"config_file": invocation.config_file, "databases": invocation.databases, "as_json": invocation.json}
        click.get_current_context().invoke(recover.restore, session=session, yes=yes, dry_run=dry_run, **common)
        return
    left_out: list[str] = []
    work = partial(undeleting.undelete, since=since, tables=tables, session=session, yes=yes, listener=left_out.extend)
    run = runner.run(restoring.one_having(invocation, since), invocation.control, "undelete", work, dry_run=dry_run)
    invocation.finish([run], notes=left_out)


@click.command()
@click.option("--since", metavar="TIME", required=True, help="When all was still well. As for `restore --at`.")
@click.option("--until", metavar="TIME", help="When the mistake had been made. The default is now.")
@table_option
@click.option("--where", metavar="SQL", help="Only the rows of that table of which this was or is true.")
@yes_option
@dry_run_option
@common_options
def revert(
    invocation: Invocation,
    since: str,
    until: str | None,
    tables: tuple[str, ...],
    where: str | None,
    yes: bool,
    dry_run: bool,
) -> None:
    """Take back the edits and deletions of a span of time. The application may keep running.

    It says first what it would do. Added rows stay. A value that was edited again after --until stays, and is listed.
    `undo` takes it back, and `log` shows the times around each change.
    """
    left_out: list[str] = []
    work = partial(
        reverting.revert, since=since, until=until, tables=tables, where=where, yes=yes, listener=left_out.extend
    )
    run = runner.run(restoring.one_having(invocation, since), invocation.control, "revert", work, dry_run=dry_run)
    invocation.finish([run], notes=left_out)

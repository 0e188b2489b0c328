"""forget."""

from functools import partial

import click

from maintd import runner
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.cli.recover import yes_option
from maintd.errors import UsageError
from maintd.forget import command
from maintd.model import Status


@click.command()
@click.option("--session", metavar="ID", required=True, help="Its whole id, as `find` shows it.")
@yes_option
@dry_run_option
@common_options
def forget(invocation: Invocation, session: str, yes: bool, dry_run: bool) -> None:
    """Erase a conversation from the database and from every copy. There is no undo.

    It asks first, keeps all else in each copy, and names what it could not reach. Hermes may keep running.
    If it is cut off, run it again.
    """
    work = partial(command.forget, session=session, yes=yes, one_of_many=len(invocation.targets) > 1)
    runs = [runner.run(target, invocation.control, "forget", work, dry_run=dry_run) for target in invocation.targets]
    if all(run.jobs[0].status is Status.SKIPPED for run in runs):
        causes = " ".join(run.jobs[0].summary for run in runs)
        raise UsageError(causes, "Give a whole id. `maintd find TEXT` shows them.")
    invocation.finish(runs)

"""forget."""

import getpass
import sys
from functools import partial

import click

from maintd import runner
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.cli.recover import yes_option
from maintd.errors import StoppedError, UsageError
from maintd.forget import command, secret
from maintd.model import Status


@click.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@click.option("--session", metavar="ID", help="A conversation, by its whole id, as `find` shows it.")
@click.option("--text", is_flag=True, help="One secret, read from standard input or a hidden prompt.")
@yes_option
@dry_run_option
@common_options
def forget(invocation: Invocation, session: str | None, text: bool, yes: bool, dry_run: bool) -> None:
    """Erase a conversation, or one secret, from the database and every copy. There is no undo.

    It asks first, keeps all else, searches for what is left, and names what it could not reach. The application may
    keep running. If it is cut off, run it again.
    """
    if click.get_current_context().args:  # click would quote them
        raise UsageError(
            "forget takes no other arguments or options than those of `maintd forget --help`.",
            "--text asks for the secret, or reads standard input. If you typed one here, clear your shell's history.",
        )
    if text == (session is not None):
        raise UsageError("Say what to erase.", "Give either --session ID or --text.")
    one_of_many = len(invocation.targets) > 1
    if session is None:
        work = partial(command.forget_text, text=secret.checked(_read_secret()), yes=yes, one_of_many=one_of_many)
    else:
        work = partial(command.forget, session=session, yes=yes, one_of_many=one_of_many)
    runs = [runner.run(target, invocation.control, "forget", work, dry_run=dry_run) for target in invocation.targets]
    if all(run.jobs[0].status is Status.SKIPPED for run in runs):
        causes = " ".join(run.jobs[0].summary for run in runs)
        raise UsageError(causes, command.AS_STORED if text else command.WHOLE_ID)
    invocation.finish(runs)


def _read_secret() -> bytes:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(secret.MAX_BYTES + 1)
    try:
        return getpass.getpass("The text to erase (it is not shown): ").encode(errors="surrogateescape")
    except (KeyboardInterrupt, EOFError):
        raise StoppedError from None

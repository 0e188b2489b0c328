"""snapshot."""

import shutil
import subprocess
import sys
from functools import partial
from typing import NoReturn

import click
from rich.console import Console

from maintd import runner
from maintd.base import umask
from maintd.cli import output, restoring
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import hints
from maintd.config.settings import Target
from maintd.daemon import signals
from maintd.errors import MaintdError, UsageError, worst_exit
from maintd.jobs import snapshot as snapshots
from maintd.model import JobResult, Run, Status

_KILLED_BY = 128
"""Plus the signal's number, as a shell has it."""


class _WithCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes = args[args.index("--") + 1 :] if "--" in args else []
        rest = super().parse_args(ctx, list(args))
        if list(ctx.params.get("command") or ()) != after_dashes and not ctx.resilient_parsing:
            raise click.UsageError("NAME is one word, and a command goes after `--`.", ctx)
        return rest


@click.command(cls=_WithCommand)
@click.argument("name")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@click.option("--keep", metavar="AGE", help="Keep it for that long, such as 30d, and not for ever.")
@click.option("--remove", is_flag=True, help="Remove the snapshots of that name, here and off-site.")
@click.option("--yes", is_flag=True, help="Do not ask before removing.")
@dry_run_option
@common_options
def snapshot(
    invocation: Invocation,
    name: str,
    command: tuple[str, ...],
    keep: str | None,
    remove: bool,
    yes: bool,
    dry_run: bool,
) -> None:
    """Take a named backup, with the application's other files, that rotation leaves.

    COMMAND runs only if that worked. maintd then says what has changed and how to go back, and exits with its code.

    For example: maintd snapshot before-v42 -- ./manage.py migrate
    """
    if remove:
        restoring.refuse_beside("--remove", {"a COMMAND": command, "--keep": keep})
        _remove(invocation, name, yes=yes, dry_run=dry_run)
    label = snapshots.label_of(name, keep)
    if command and not shutil.which(command[0]):
        raise UsageError(f"There is no program {command[0]} to run.", "Nothing was done.")
    targets, work = invocation.targets, runner.job("backup", label=label)
    runs = [runner.run(target, invocation.control, "backup", work, dry_run=dry_run) for target in targets]
    if dry_run or any(run.exit_code for run in runs):
        invocation.finish(runs, notes=[f"{command[0]} was not run."] if command else [])

    invocation.control.check()
    code = _run(invocation, command) if command else None
    for target, run in zip(targets, runs, strict=True):
        if command and not invocation.control.stop.is_set():
            run.jobs.append(_changes(invocation, target, name))
        _mirror(invocation, target, run)  # not before: the command would have to wait
    notes = [f"{command[0]} exited with {code}."] if command else []
    notes += [_way_back(target, name) for target in targets]
    _finish(invocation, runs, notes, code)


def _mirror(invocation: Invocation, target: Target, run: Run) -> None:
    if target.backup.offsite and not (run.dry_run or run.exit_code or invocation.control.stop.is_set()):
        run.jobs += runner.run_jobs(target, invocation.control, ["offsite"]).jobs


def _remove(invocation: Invocation, name: str, *, yes: bool, dry_run: bool) -> NoReturn:
    runs, work = [], partial(snapshots.remove, name=name, yes=yes)
    for target in restoring.having_snapshot(invocation, invocation.targets, name):
        runs.append(runner.run(target, invocation.control, "remove-snapshot", work, dry_run=dry_run))
        _mirror(invocation, target, runs[-1])
    invocation.finish(runs)


def _run(invocation: Invocation, command: tuple[str, ...]) -> int:
    """No lock is held meanwhile."""
    invocation.clear_progress()
    try:
        process = subprocess.Popen(command, stdout=sys.stderr if invocation.json else None, umask=umask.inherited())
    except OSError as error:
        raise MaintdError(f"The snapshot was taken, but {command[0]} could not be run: {error.strerror}.") from None
    with signals.left_to_child(process.terminate):
        code = process.wait()
    return code if code >= 0 else _KILLED_BY - code


def _changes(invocation: Invocation, target: Target, name: str) -> JobResult:
    try:
        return runner.consult(target, invocation.control, partial(snapshots.changes, name=name))
    except MaintdError as error:
        return JobResult(job="changes", status=Status.FAILED, summary=f"What has changed cannot be told. {error}")


def _way_back(target: Target, name: str) -> str:
    return hints.aimed(
        f"To go back: `maintd restore {name}`. With --keep-new-rows, rows added since then stay.", target
    )


def _finish(invocation: Invocation, runs: list[Run], notes: list[str], command_code: int | None) -> None:
    def render(console: Console) -> None:
        output.each(runs, output.render_run)(console)
        console.print(output.lines("", *notes))

    code = worst_exit([run.exit_code for run in runs]) if command_code is None else command_code
    invocation.emit({"runs": runs, "exit_code": code, "notes": notes}, render)
    raise click.exceptions.Exit(code)

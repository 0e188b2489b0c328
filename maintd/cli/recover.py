"""repair, restore, undo and accept."""

from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from maintd import runner
from maintd.backups import container
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import discovery
from maintd.config.settings import Target
from maintd.errors import BadCopyError, UsageError
from maintd.repair import ladder
from maintd.restore import sessions
from maintd.restore import store as restoring

FILE = click.Path(path_type=Path, dir_okay=False)
yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")


@click.command()
@click.option("--check-only", is_flag=True, help="Print the diagnosis and the rungs that would be tried.")
@click.option("--no-backup", is_flag=True, help="Do not keep a raw copy first. There is then no undo.")
@click.option("--allow-loss", is_flag=True, help="Go ahead even if some rows cannot be brought back.")
@click.option("--schema-from", type=FILE, metavar="DB", help="A database that lends definitions which are gone.")
@dry_run_option
@common_options
def repair(
    invocation: Invocation, check_only: bool, no_backup: bool, allow_loss: bool, schema_from: Path | None, dry_run: bool
) -> None:
    """Heal a damaged database by the mildest means that works. The application may keep running."""
    work = partial(ladder.climb, options=ladder.Options(check_only, no_backup, allow_loss, schema_from))
    _attend(invocation, invocation.targets, "repair", work, dry_run=dry_run or check_only)


@click.command()
@click.argument("backup", required=False)
@click.option("--at", metavar="TIME", help="Return to the newest point at or before this time, or to the `latest`.")
@click.option("--to", type=FILE, metavar="PATH", help="Write a new file there, and leave the database alone.")
@click.option(
    "--session",
    metavar="ID",
    help="Bring back, live, one session (its id, the start of that, or its title) or expired row (TABLE:KEY).",
)
@yes_option
@dry_run_option
@common_options
def restore(
    invocation: Invocation,
    backup: str | None,
    at: str | None,
    to: Path | None,
    session: str | None,
    yes: bool,
    dry_run: bool,
) -> None:
    """Return to a moment, or to BACKUP: a file or a name from `backups list`.

    With neither, a lost, wiped or damaged database gets its last good point, and a sound one its newest backup.
    TIME is ISO 8601, 14:05, "yesterday 18:00" or "2h ago", and local unless it names a zone.

    What it replaces is kept, for `undo`. The application must be stopped, unless its `service` is configured.
    """
    if backup and at is not None:
        raise UsageError(f"Both the backup {backup} and --at were given.", "Give one. Quote a time that has spaces.")
    file = Path(backup).expanduser().absolute() if backup else None
    target = _target_of(invocation, file) if file and file.is_file() else invocation.one_target()
    if backup and file and not file.is_file():
        if "/" in backup:
            raise UsageError(f"There is no backup {backup}.", "`maintd backups list` shows them.")
        file = Path(backup)  # the name of a copy, here or off-site
    if session is not None:
        if to:
            raise UsageError("--session restores into the database itself.", "`maintd archive export` prints one.")
        work = partial(sessions.restore_session, session=session, backup=file)
        if at is not None:
            work = partial(restoring.restore_session_at, session=session, at=at)
        _attend(invocation, [target], "restore-session", work, dry_run=dry_run)
    work = partial(restoring.restore, backup=file, to=to.expanduser().absolute() if to else None, yes=yes, at=at)
    _attend(invocation, [target], "restore-to" if to else "restore", work, dry_run=dry_run, must_exist=False)


def _target_of(invocation: Invocation, backup: Path) -> Target:
    """On a new machine, or among several databases, the backup says whose it is."""
    config = invocation.config
    if invocation.databases:
        return invocation.one_target()
    try:
        manifest = container.read_manifest(backup)
    except BadCopyError:
        return (
            invocation.one_target() if config.targets else config.target_for(discovery.hermes_home() / discovery.STORE)
        )
    source = Path(manifest.source)
    for matches in (lambda t: t.path == source, lambda t: t.name == manifest.database):
        if target := next(filter(matches, config.targets), None):
            return target
    is_main_hermes = manifest.database == "hermes" and source.name == discovery.STORE
    return config.target_for(discovery.hermes_home() / discovery.STORE if is_main_hermes else source)


@click.command()
@yes_option
@dry_run_option
@common_options
def undo(invocation: Invocation, yes: bool, dry_run: bool) -> None:
    """Take back the last repair or restore. It says first what that would cost."""
    _attend(invocation, [invocation.one_target()], "undo", partial(restoring.undo, yes=yes), dry_run=dry_run)


@click.command()
@yes_option
@dry_run_option
@common_options
def accept(invocation: Invocation, yes: bool, dry_run: bool) -> None:
    """Say that a reset of the database was intended, so that backups resume."""
    _attend(invocation, invocation.targets, "accept", partial(restoring.accept, yes=yes), dry_run=dry_run)


def _attend(invocation: Invocation, targets: list[Target], command: str, work: runner.Job, **options: bool) -> NoReturn:
    invocation.finish([runner.attend(target, invocation.control, command, work, **options) for target in targets])

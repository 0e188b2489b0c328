"""repair, restore, undo and accept."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from maintd import runner
from maintd.cli import lost_machine, restoring
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import discovery
from maintd.config.settings import Access, Target
from maintd.errors import BadCopyError, MaintdError, NotHeldError, UsageError
from maintd.model import Status
from maintd.repair import ladder
from maintd.repair.case import Options
from maintd.repository import container, encryption
from maintd.restore import accepting, new_machine, sessions, store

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
    work = partial(ladder.climb, options=Options(check_only, no_backup, allow_loss, schema_from))
    _attend(invocation, invocation.targets, "repair", work, dry_run=dry_run or check_only)


@click.command()
@click.argument("backup", required=False)
@click.option("--at", metavar="TIME", help="Return to the newest state at or before this time, or to the `latest`.")
@click.option(
    "--to",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Write a new file there, and leave the database alone. With --all, rehearse in that folder.",
)
@click.option(
    "--session",
    metavar="ID",
    help="Bring back, live, one session (its id, the start of that, or its title) or expired row (TABLE:KEY).",
)
@click.option("--keep-new-rows", is_flag=True, help="Keep the rows that have been added since.")
@click.option(
    "--file",
    "other_files",
    metavar="PATH",
    multiple=True,
    help="Only this one of the application's other files, or this folder. Repeatable.",
)
@click.option("--if-missing", is_flag=True, help="For a container's start: only if the database is gone. Never asks.")
@click.option("--all", "everything", is_flag=True, help="Every database of a lost machine, with files and settings.")
@click.option("--from", "remote", metavar="REMOTE", help="Take the copies from there. It needs no configuration.")
@click.option("--host", metavar="NAME", help="Whose off-site copies, if there are several: as the refusal lists them.")
@click.option("--identity", type=FILE, metavar="FILE", help="The age secret key for encrypted off-site copies.")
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
    everything: bool = False,
    remote: str | None = None,
    host: str | None = None,
    identity: Path | None = None,
    keep_new_rows: bool = False,
    other_files: tuple[str, ...] = (),
    if_missing: bool = False,
) -> None:
    """Return to a moment, or to BACKUP: a snapshot's name, `before-upgrade`, a file, or a name from `backups list`.

    With neither, the database gets its newest good state, whether a point or a backup has it.
    TIME is ISO 8601, 14:05, "yesterday 18:00" or "2h ago", and local unless it names a zone.

    Those of the application's other files that are missing come back too. A snapshot also replaces those that differ.

    What it replaces is kept, for `undo`. The application must be stopped, unless its `service` is configured.

    On a new machine: maintd restore --all --from REMOTE
    """
    if backup == "":  # a script's unset variable must not stand for the newest backup
        raise UsageError("BACKUP is empty.", "Name one, or leave it out.")
    if backup and at is not None:
        raise UsageError(f"Both the backup {backup} and --at were given.", "Give one. Quote a time that has spaces.")
    if session is not None and to:
        raise UsageError("--session restores into the database itself.", "`maintd archive export` prints one.")
    modes = {"--file": other_files, "--if-missing": if_missing, "--keep-new-rows": keep_new_rows}
    if mode := next((name for name, given in modes.items() if given), None):
        others = {"--to": to, "--session": session is not None, "--all": everything} | modes | {mode: False}
        restoring.refuse_beside(mode, others | ({"BACKUP": backup, "--at": at is not None} if if_missing else {}))
    control, address = invocation.control, None if remote is None else lost_machine.address_of(remote)
    keys = encryption.read_identities(identity) if identity else ()
    access = Access(keys, host, only_offsite=bool(everything or address or host))
    if everything:
        if backup or session is not None or invocation.databases:
            raise UsageError("--all takes no BACKUP, --session or --db.", "Leave it out to restore one database.")
        lost_machine.restore_all(invocation, address, access, at, to, yes=yes, dry_run=dry_run)

    targets = [replace(target, access=access) for target in _candidates(invocation, backup, address, if_missing)]
    if if_missing:
        invocation.finish([restoring.restore_if_missing(invocation, target, dry_run=dry_run) for target in targets])
    if other_files:
        restoring.restore_files(invocation, targets, other_files, backup or at, yes=yes, dry_run=dry_run)
    targets = restoring.having_snapshot(invocation, targets, backup or at)
    if session is not None:
        work = partial(sessions.restore_session, session=session, backup=backup or at)
        target = targets[0] if len(targets) == 1 else _holder_of(invocation, targets, session, work)
        _attend(invocation, [target], "restore-session", work, dry_run=dry_run)
    target = targets[0] if len(targets) == 1 else invocation.one_target()
    was_missing = not target.path.exists()
    left_out: list[str] = []
    to = to and to.expanduser().absolute()
    work = partial(
        store.restore, backup=backup, to=to, yes=yes, at=at, keep_new_rows=keep_new_rows, listener=left_out.extend
    )
    run = runner.run(target, control, "restore-to" if to else "restore", work, dry_run=dry_run)
    if was_missing and not (run.exit_code or backup):
        run.jobs[-1].summary += lost_machine.what_else(invocation, target)
    invocation.finish([run], notes=left_out)


def _candidates(invocation: Invocation, backup: str | None, address: str | None, if_missing: bool) -> list[Target]:
    """On a new machine, or among several databases, the backup says whose it is."""
    config, file = invocation.config, Path(backup).expanduser().absolute() if backup else None
    is_file = file is not None and file.is_file()
    if config.targets or not (is_file or address or if_missing):
        targets = [invocation.one_target()] if invocation.databases else invocation.targets
    else:
        targets = [config.target_for(discovery.hermes_home() / discovery.STORE)]
    if file and not invocation.databases:
        if is_file:
            with suppress(BadCopyError):
                manifest = container.read_manifest(file)
                targets = [new_machine.target_of(config, manifest.database, Path(manifest.source))]
        else:
            targets = [
                target for target in targets if target.name == file.name.partition("@")[0].rsplit("-", 2)[0]
            ] or targets
    return [new_machine.looking_at(target, address) for target in targets] if address else targets


def _holder_of(invocation: Invocation, targets: list[Target], session: str, work: runner.Job) -> Target:
    """By a dry run on each. A whole id beats a title or a start, and a database that lacks it one that has it."""
    found: dict[tuple[bool, bool], list[Target]] = defaultdict(list)
    failures = []
    for target in targets:
        try:
            result = runner.consult(target, invocation.control, work)
            found[result.figures["session"] == session.strip(), result.status is not Status.SKIPPED].append(target)
        except NotHeldError:
            continue
        except MaintdError as error:
            invocation.control.check()
            failures.append(error)
    best = max(found, default=(False, False))
    if failures and not best[0]:
        raise failures[0]
    if len(found[best]) == 1:
        return found[best][0]
    names = ", ".join(target.name for target in found[best] or targets)
    if found[best]:
        raise UsageError(f"{session} fits a session in each of these: {names}.", "Choose with --db NAME.")
    raise UsageError(f"No copy of {names} holds the session {session}.", "`maintd find TEXT` looks for one by a word.")


@click.command()
@click.option("--whole-store", is_flag=True, help="Take back the last repair or restore, whatever has come back since.")
@yes_option
@dry_run_option
@common_options
def undo(invocation: Invocation, yes: bool, dry_run: bool, whole_store: bool = False) -> None:
    """Take back the last repair, restore, undelete or revert. It says first what that would cost."""
    left_out: list[str] = []
    work = partial(store.undo, yes=yes, whole_store=whole_store, listener=left_out.extend)
    run = runner.run(invocation.one_target(), invocation.control, "undo", work, dry_run=dry_run)
    invocation.finish([run], notes=left_out)


@click.command()
@yes_option
@dry_run_option
@common_options
def accept(invocation: Invocation, yes: bool, dry_run: bool) -> None:
    """Say that a loss of rows or history was intended.

    The copies from before a reset or a mass deletion may then rotate away. A store that has vanished is no longer
    looked after, and its copies stay.
    """
    _attend(invocation, invocation.targets, "accept", partial(accepting.accept, yes=yes), dry_run=dry_run)


def _attend(
    invocation: Invocation, targets: list[Target], command: str, work: runner.Job, *, dry_run: bool
) -> NoReturn:
    invocation.finish([runner.run(target, invocation.control, command, work, dry_run=dry_run) for target in targets])

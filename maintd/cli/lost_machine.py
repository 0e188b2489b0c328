"""restore --all and --from."""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from maintd import runner
from maintd.base import files, units
from maintd.base.clock import now
from maintd.cli.adding import ask, tell_daemon
from maintd.cli.common import Invocation
from maintd.config import Config, carried, editing, load, moments, secrets
from maintd.config.carried import Arrival, Carried
from maintd.config.settings import Access, Target
from maintd.errors import BadCopyError, MaintdError, UsageError
from maintd.jobs import reporting
from maintd.report.log import printable
from maintd.repository import encryption
from maintd.repository.encryption import LockedError
from maintd.repository.stored import Stored
from maintd.restore import new_machine


def address_of(typed: str) -> str:
    try:
        return secrets.remote(typed, Path.cwd())
    except ValueError as error:
        raise UsageError(f"--from {error}") from None


def restore_all(
    invocation: Invocation,
    address: str | None,
    access: Access,
    at: str | None,
    to: Path | None = None,
    *,
    yes: bool,
    dry_run: bool,
) -> NoReturn:
    config = editing.load_or_defaults(invocation.config_file)
    folder = to and _empty_folder(to)
    if at is not None:
        moments.parse(at, now())  # a mistyped time must change nothing
    found = _on_the_remote(invocation, config, address, access)
    host = access.host or _only_host(invocation, found)
    chosen = [one for one in found if one.fits(host)]
    if not chosen:
        raise UsageError(f"The remote has no backup from {host}. It has {_hosts(found)}.", "Give one to --host.")
    if len(new_machine.machines(chosen)) > 1:
        host = _only_host(invocation, chosen)
        chosen = [one for one in chosen if one.fits(host)]
    chosen.sort(key=lambda one: one.name)
    targets = [new_machine.rehearsal_of(one, folder, access) if folder else _place(config, one) for one in chosen]
    _require_a_place_each(chosen, targets)
    notes = []
    if left := sorted({one.name for one in found} - {one.name for one in chosen}):
        notes.append(f"The remote also has, from another host or under an earlier name: {', '.join(left)}.")
    work = partial(new_machine.bring_back, yes=yes, at=at)
    if folder:
        _rehearse(invocation, folder, targets, work, notes, dry_run=dry_run)

    places = ", ".join(f"{one.name} to {target.path}" for one, target in zip(chosen, targets, strict=True))
    if not dry_run:
        ask(invocation, f"This restores from {host}, with maintd's settings: {places}.", yes=yes)
        # First, so that no run can meet a restored database under settings that would prune it.
        notes += _bring_settings(invocation, config, chosen, targets, access)
        config = load(invocation.config_file)
    runs = []
    for one, before in zip(chosen, targets, strict=True):
        target = new_machine.looking_at(config.target_for(before.path), one.address)
        # The lost machine's way to stop the application may not work here yet.
        stopping = {key: getattr(before, key) for key in ("service", "stop_command", "start_command")}
        target = replace(target, access=replace(access, host=one.key), **stopping)
        runs.append(runner.run(target, invocation.control, "restore", work, dry_run=dry_run))
    if not dry_run:
        said, _ = tell_daemon(config)
        notes.append(said or "`maintd install` starts the daemon, which goes on protecting them.")
    invocation.finish(runs, notes=notes)


def _empty_folder(typed: Path) -> Path:
    folder = Path(os.path.realpath(typed.expanduser()))
    if not folder.parent.is_dir():
        raise UsageError(f"There is no folder {folder.parent}.", "Check the path given with --to.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} is there already, and is not an empty folder.", "Give --to a new one.")
    return folder


def _place(config: Config, one: Stored) -> Target:
    assert one.identity
    return new_machine.target_of(config, one.name, Path(one.identity.path), one.identity.home)


def _require_a_place_each(chosen: list[Stored], targets: list[Target]) -> None:
    first: dict[Path, Stored] = {}
    for one, target in zip(chosen, targets, strict=True):
        if (other := first.setdefault(target.path, one)) is not one:
            raise UsageError(
                f"Both {other.key} and {one.key} would go to {target.path}. Nothing was changed.",
                "Restore each by itself, with its name as --host and its place as --db.",
            )


def _rehearse(
    invocation: Invocation, folder: Path, targets: list[Target], work: runner.Job, notes: list[str], *, dry_run: bool
) -> NoReturn:
    was_there = folder.exists()
    files.make_folder(folder)
    try:
        runs = [runner.run(target, invocation.control, "restore", work, dry_run=dry_run) for target in targets]
    finally:
        shutil.rmtree(folder / new_machine.REHEARSAL_FOLDER, ignore_errors=True)
        if not (was_there or any(folder.iterdir())):
            folder.rmdir()
    if not dry_run:
        notes.append(
            f"That was a rehearsal: nothing outside {folder} has changed, and what is in it is not managed. "
            "An application that is started there may act at once, with the lost machine's jobs and logins."
        )
    invocation.finish(runs, notes=notes)


def _bring_settings(
    invocation: Invocation, config: Config, chosen: list[Stored], targets: list[Target], access: Access
) -> list[str]:
    """Returns what the user should know of them."""
    reports = new_machine.small_files(chosen, reporting.FILE, access, invocation.control)
    names = {target.name.casefold(): target.path for target in map(config.target_for, _listed_or_found(config))}
    arrivals, unknown = [], []
    for one, target, data in zip(chosen, targets, reports, strict=True):
        assert one.identity
        if report := reporting.decode(data) if data else None:
            settings = report.settings
        else:
            settings = _cautious_settings(one, access)
            unknown.append(one.name)
        is_free = names.setdefault(one.name.casefold(), target.path) == target.path
        name = one.name if is_free else f"{one.name[:70]}-{target.key[:6]}"
        moved = partial(new_machine.in_new_home, old_home=one.identity.home)
        arrivals.append(Arrival(target.path, name, one.address, settings, moved))
    with editing.changing(config) as file:
        notes = carried.unpack(file, config, arrivals)
    if unknown:
        notes.append(
            f"The remote does not have the settings of {', '.join(unknown)}. Unless this machine says otherwise, "
            'nothing is pruned until you change prune.older_than = "never". Set alerts and any other keys again.'
        )
    return [f"maintd's settings are in {editing.file_of(config)}.", *notes]


def _listed_or_found(config: Config) -> list[Path]:
    return [*(entry["path"] for entry in config.entries), *(target.path for target in config.targets)]


def _cautious_settings(one: Stored, access: Access) -> Carried:
    """In place of those that were never sent, as by an earlier release."""
    values: carried.Values = {carried.OFFSITE: "this remote", "prune.older_than": "never"}
    if any(file.encrypted for file in one.files):
        keys = encryption.require_identities(access.secret_keys, one.name)
        values["backup.encrypt_to"] = [encryption.public_key(key) for key in keys]
    return Carried(shared=values)


def _on_the_remote(invocation: Invocation, config: Config, address: str | None, access: Access) -> list[Stored]:
    """Each has an identity."""
    addresses = [address] if address else sorted({s.backup.offsite for s in config.scopes if s.backup.offsite})
    if not addresses:
        raise UsageError("--all needs to know where the copies are.", "Add --from REMOTE, as backup.offsite had it.")
    stored = [one for place in addresses for one in new_machine.repositories(place, access, invocation.control)]
    found = [one for one in stored if one.identity]
    is_chosen = access.host and any(one.fits(access.host) for one in found)
    if not is_chosen and (locked := next((one.locked for one in stored if one.locked), None)):
        others = f" If it is another's, choose with --host: {_hosts(found)}." if found else ""
        raise LockedError(locked.cause, locked.next_step + others)
    if not is_chosen and (unread := [one.name for one in stored if not one.identity]):
        next_step = f"To restore the others, name their machine with --host: {_hosts(found)}." if found else ""
        raise BadCopyError(f"No off-site copy of {', '.join(unread)} can be read. Nothing was changed.", next_step)
    if not found:
        shown = ", ".join(map(secrets.mask, addresses))
        raise UsageError(f"There is no backup of maintd's in {shown}.", "Give --from what backup.offsite was.")
    return found


def _hosts(found: list[Stored]) -> str:
    return "; ".join(f"{host} (last heard from {units.when(at)})" for host, at in new_machine.machines(found).items())


def _only_host(invocation: Invocation, found: list[Stored]) -> str:
    hosts = list(new_machine.machines(found))
    if len(hosts) == 1:
        return hosts[0]
    several = f"The remote has the backups of several machines: {_hosts(found)}."
    if sys.stdin.isatty() and sys.stderr.isatty():
        invocation.clear_progress()
        click.echo(printable(several), err=True)
        for host in hosts:
            if invocation.control.confirm(f"Restore those of {host}?"):
                return host
    raise UsageError(several, "Choose one with --host NAME.")


def what_else(invocation: Invocation, restored: Target) -> str:
    """After one database has come back: a sentence on those that the remote has and this machine does not."""
    if restored.backup.offsite:
        with suppress(MaintdError):
            here = {restored.name, *(t.name for t in invocation.config.find_targets() if t.path.exists())}
            there = new_machine.repositories(restored.backup.offsite, restored.access, invocation.control, deeper=False)
            if names := sorted({one.name for one in there} - here):
                return f" The remote also has {', '.join(names)}: --all brings back every database and its archives."
    return ""

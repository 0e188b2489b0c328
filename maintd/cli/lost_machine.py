"""restore --all and --from."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from maintd import runner
from maintd.base import units
from maintd.cli.common import Invocation
from maintd.config import discovery, secrets
from maintd.config.settings import Access, Target
from maintd.errors import BadCopyError, MaintdError, UsageError
from maintd.report.log import printable
from maintd.repository.encryption import LockedError
from maintd.repository.stored import Stored
from maintd.restore import new_machine


def address_of(typed: str) -> str:
    try:
        return secrets.remote(typed, Path.cwd())
    except ValueError as error:
        raise UsageError(f"--from {error}") from None


def restore_all(
    invocation: Invocation, address: str | None, access: Access, at: str | None, *, yes: bool, dry_run: bool
) -> NoReturn:
    config, control = invocation.config, invocation.control
    found = _on_the_remote(invocation, address, access)
    host = access.host or _only_host(invocation, found)
    chosen = [one for one in found if one.fits(host)]
    if not chosen:
        raise UsageError(f"The remote has no backup from {host}. It has {_hosts(found)}.", "Give one to --host.")
    if len(new_machine.machines(chosen)) > 1:
        host = _only_host(invocation, chosen)
        chosen = [one for one in chosen if one.fits(host)]
    plan: dict[Path, Target] = {}
    for one in chosen:
        assert one.identity
        target = new_machine.target_of(config, one.name, Path(one.identity.path))
        if target.path in plan:
            raise UsageError(
                f"Both {plan[target.path].access.host} and {one.key} would go to {target.path}. Nothing was changed.",
                "Restore each by itself, with its name as --host and its place as --db.",
            )
        target = replace(new_machine.looking_at(target, one.address), access=replace(access, host=one.key))
        plan[target.path] = replace(target, name=one.name) if target.ad_hoc else target
    places = ", ".join(sorted(f"{target.name} to {path}" for path, target in plan.items()))
    statement = f"This restores from {host}: {places}."
    if not (yes or dry_run or control.confirm(f"{statement} Go ahead?")):
        raise UsageError(f"{statement} Nothing has been changed.", "Add --yes to go ahead.")

    work = partial(new_machine.bring_back, yes=yes, at=at)
    targets = sorted(plan.values(), key=lambda target: target.name)
    runs = [runner.run(target, control, "restore", work, dry_run=dry_run) for target in targets]
    notes = []
    if left := sorted({one.name for one in found} - {one.name for one in chosen}):
        notes.append(f"The remote also has, from another host or under an earlier name: {', '.join(left)}.")
    if any(one.identity and new_machine.in_hermes_home(one.name, Path(one.identity.path)) for one in chosen):
        notes.append(new_machine.NEVER_HAD)
    if not config.backup.offsite:
        notes.append("maintd's own configuration was not kept: set backup.offsite again, and any backup.encrypt_to.")
    invocation.finish(runs, notes=notes)


def _on_the_remote(invocation: Invocation, address: str | None, access: Access) -> list[Stored]:
    """Each has an identity."""
    config, control = invocation.config, invocation.control
    addresses = [address] if address else sorted({s.backup.offsite for s in config.scopes if s.backup.offsite})
    if not addresses:
        raise UsageError("--all needs to know where the copies are.", "Add --from REMOTE, as backup.offsite had it.")
    like = replace(config.target_for(discovery.hermes_home() / discovery.STORE), access=access)
    stored = [one for place in addresses for one in new_machine.repositories(like, place, control)]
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
            there = new_machine.repositories(restored, restored.backup.offsite, invocation.control, deeper=False)
            if names := sorted({one.name for one in there} - here):
                return f" The remote also has {', '.join(names)}: --all brings back every database and its archives."
    return ""

"""restore --all and --from."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from maintd import runner
from maintd.base import units
from maintd.cli.common import Invocation
from maintd.config import discovery, secrets
from maintd.config.settings import Target
from maintd.errors import BadCopyError, MaintdError, UsageError
from maintd.report.log import printable
from maintd.repository import makers
from maintd.repository.encryption import LockedError
from maintd.restore import new_machine
from maintd.restore.new_machine import Found


def address_of(typed: str) -> str:
    try:
        return secrets.remote(typed, Path.cwd())
    except ValueError as error:
        raise UsageError(f"--from {error}") from None


def restore_all(invocation: Invocation, address: str | None, at: str | None, *, yes: bool, dry_run: bool) -> NoReturn:
    config, control = invocation.config, invocation.control
    found = _on_the_remote(invocation, address)
    host = control.host or _only_host(invocation, found)
    chosen = [one for one in found if makers.fits(one.maker, host)]
    if not chosen:
        raise UsageError(f"The remote has no backup from {host}. It has {_hosts(found)}.", "Give one to --host.")
    if len(new_machine.machines(chosen)) > 1:
        host = _only_host(invocation, chosen)
        chosen = [one for one in chosen if makers.fits(one.maker, host)]
    plan: dict[Path, tuple[Found, Target]] = {}
    for one in sorted(chosen, key=lambda one: one.last_at):  # of two that want one place, the later has it
        target = new_machine.target_of(config, one.name, Path(one.maker[1]))
        plan[target.path] = one, new_machine.looking_at(target, one.address, one.name)
    places = ", ".join(sorted(f"{one.name} to {path}" for path, (one, _) in plan.items()))
    statement = f"This restores from {host}: {places}."
    if not (yes or dry_run or control.confirm(f"{statement} Go ahead?")):
        raise UsageError(f"{statement} Nothing has been changed.", "Add --yes to go ahead.")

    runs, work = [], partial(new_machine.bring_back, yes=yes, at=at)
    for one, target in sorted(plan.values(), key=lambda pair: pair[0].name):
        control.host = ":".join(one.maker)
        runs.append(runner.run(target, control, "restore", work, dry_run=dry_run, must_exist=False))
    notes = []
    if left := sorted({one.name for one in found} - {one.name for one, _ in plan.values()}):
        notes.append(f"The remote also has, from another host or under an earlier name: {', '.join(left)}.")
    if any(one.is_hermes for one in chosen):
        notes.append(new_machine.NEVER_HAD)
    if not config.backup.offsite:
        notes.append("maintd's own configuration was not kept: set backup.offsite again, and any backup.encrypt_to.")
    invocation.finish(runs, notes=notes)


def _on_the_remote(invocation: Invocation, address: str | None) -> list[Found]:
    config, control = invocation.config, invocation.control
    addresses = [address] if address else sorted({s.backup.offsite for s in config.scopes if s.backup.offsite})
    if not addresses:
        raise UsageError("--all needs to know where the copies are.", "Add --from REMOTE, as backup.offsite had it.")
    like = config.target_for(discovery.hermes_home() / discovery.STORE)
    found: list[Found] = []
    locked: list[LockedError] = []
    unread = []
    for place, name in (pair for one in addresses for pair in new_machine.databases(like, one, control)):
        more, lock = runner.consult(new_machine.looking_at(like, place, name), control, new_machine.survey)
        found += more
        locked += [lock] if lock else []
        unread += [] if more or lock else [name]
    if locked and not (control.host and any(makers.fits(one.maker, control.host) for one in found)):
        others = f" If it is another's, choose with --host: {_hosts(found)}." if found else ""
        raise LockedError(locked[0].cause, locked[0].next_step + others)
    if unread:
        next_step = "Restore the others one by one, with --from and --db."
        raise BadCopyError(f"No off-site copy of {', '.join(unread)} can be read. Nothing was changed.", next_step)
    if not found:
        shown = ", ".join(map(secrets.mask, addresses))
        raise UsageError(f"There is no backup of maintd's in {shown}.", "Give --from what backup.offsite was.")
    return found


def _hosts(found: list[Found]) -> str:
    return "; ".join(f"{host} (last backup {units.when(at)})" for host, at in new_machine.machines(found).items())


def _only_host(invocation: Invocation, found: list[Found]) -> str:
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
            there = new_machine.databases(restored, restored.backup.offsite, invocation.control, deeper=False)
            if names := [name for _, name in there if name not in here]:
                return f" The remote also has {', '.join(names)}: --all brings back every database and its archives."
    return ""

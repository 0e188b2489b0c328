"""`daemon`, `install` and `uninstall`."""

import os
import sys
import time

import click
from rich.console import Console

from maintd.base import units
from maintd.base.clock import now
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import cron
from maintd.config.settings import Target
from maintd.daemon import installation, overview, presence, protection, schedule
from maintd.daemon.overview import Overview
from maintd.errors import Exit, UsageError
from maintd.model import Problem
from maintd.report import alerts, history, log
from maintd.report.problems import sentence

FIRST_BACKUP_S = 1800

system_option = click.option("--system", is_flag=True, help="The system's unit, not this user's. Needs root.")


@click.command()
@common_options
def daemon(invocation: Invocation) -> None:
    """Run the schedule in the foreground.

    Probes every database, takes the daily backup, does the weekly upkeep and repairs what it may.
    It takes up a changed configuration file and a newly installed maintd by itself; SIGHUP makes it read the
    file at once. SIGTERM stops its work within 5 seconds, and it then sends its last points off-site.
    """
    from maintd.daemon.main import Daemon

    _require_named_databases(invocation)
    log.setup(as_json=True)
    Daemon(invocation.config).run()
    invocation.emit({"exit_code": 0}, lambda _: None)
    # A probe stuck on a dead disk would keep the interpreter from ending.
    sys.stdout.flush()
    os._exit(0)


def _require_named_databases(invocation: Invocation) -> None:
    """A path that was never there is a typing mistake. One that was is a loss, for the daemon to report."""
    for target in invocation.config.targets if invocation.databases else []:
        if not (target.path.exists() or target.state_dir.exists()):
            raise UsageError(f"{target.path} does not exist.", "Check the path given with --db.")


@click.command()
@system_option
@click.option("--user", "account", metavar="NAME", help="With --system: whom to run as. Default: who ran sudo.")
@click.option("--recall/--no-recall", default=None, help="Let Hermes search what is pruned, or not. Default: ask.")
@dry_run_option
@common_options
def install(invocation: Invocation, system: bool, account: str | None, recall: bool | None, dry_run: bool) -> None:
    """Install the systemd unit and start the daemon.

    Waits for each database's first backup, and says what the first weekly run will prune. Exits 1 if a database is
    left unprotected, or the daemon would stop at logout. With --dry-run, prints the unit instead.
    """
    from maintd.cli import mcp

    if account and not system:
        raise UsageError("--user applies only to a system unit.", "Add --system, or leave --user out.")
    if system:
        account = account or os.environ.get("SUDO_USER") or installation.login()
        installation.become(account)
    config, manager = invocation.config, installation.Manager(system)
    config.require_secrets()
    _require_named_databases(invocation)
    unit = installation.unit_for(config, account, name_the_file=invocation.config_file is not None)
    document = {"unit_file": manager.unit_file, "unit": unit.text(), "dry_run": dry_run}
    if dry_run:
        invocation.emit(document, lambda console: console.print(output.verbatim(unit.text()), soft_wrap=True))
        return

    alerts.require_valid_urls(config)
    manager.require()
    targets = config.targets if config.discover else invocation.targets
    first_prune = {target.name: _first_prune(invocation, target) for target in targets}
    variables = installation.variables_for(config)
    for target in targets:
        if history.db_status(target).slots and _lacks_a_copy(target, overview.gather(target, presence.Presence())):
            history.update(target, schedule.back_up_at_once)
    manager.install(unit, variables)
    lingering = system or installation.linger()
    recall_lines, recall_code = mcp.registered(invocation, targets, agreed=recall)
    seen = [_once_backed_up(invocation, target) for target in targets]
    verdict = protection.verdict(seen)

    def render(console: Console) -> None:
        lines = [f"Installed {manager.unit_file}.", "The daemon is running and ready."]
        if variables:
            lines.append(f"Copied {', '.join(variables)} from this shell to {manager.environment_file}.")
        for name in filter(variables.__contains__, installation.PASSING):
            lines.append(f"{name} may end with this login. For lasting access, give rclone a key of its own.")
        for database in seen:
            lines += ["", f"{database.database}  {database.path}", f"  {first_prune[database.database]}"]
            lines += [f"  {sentence(problem)} Next: {problem.command}" for problem in _threats(database)]
        lines.append("")
        if targets:
            lines.append(
                'To keep more, set prune.older_than (or "never") in the file that `maintd config init` writes.'
            )
        else:
            lines.append("There is no database yet. Hermes's stores are picked up as they appear.")
        lines += recall_lines
        if not lingering:
            command = f"sudo loginctl enable-linger {installation.login()}"
            lines.append(f"Lingering could not be turned on, so the daemon stops when you log out. Run `{command}`.")
        console.print(output.lines(*lines, f"{verdict}. Next: `maintd status`."), soft_wrap=True)

    facts = {"ready": True, "lingering": lingering, "first_prune": first_prune, "variables": list(variables)}
    is_protected = all(database.watched and not _threats(database) for database in seen)
    code = recall_code if lingering and is_protected else Exit.FAILED
    invocation.emit(document | facts | {"recall": recall_lines, "verdict": verdict, "exit_code": code}, render)
    invocation.exit(code)


def _once_backed_up(invocation: Invocation, target: Target) -> Overview:
    """Wait for the daemon's first backup, here and off-site, or for a reason why there will be none."""
    invocation.control.step(f"waiting for the first backup of {target.name}")
    deadline = time.monotonic() + FIRST_BACKUP_S
    while True:
        seen = overview.gather(target, presence.look(target.state_home))
        is_coming = "backup" in seen.next_runs and seen.next_runs["backup"] <= now()
        if not (is_coming and _lacks_a_copy(target, seen)) or time.monotonic() > deadline:
            return seen
        invocation.control.sleep(0.5)


def _lacks_a_copy(target: Target, seen: Overview) -> bool:
    is_overdue = any(problem.kind == "backup_overdue" for problem in seen.problems)
    return is_overdue or (target.backup.offsite is not None and not seen.offsite)


def _threats(seen: Overview) -> list[Problem]:
    """Lingering has a line of its own."""
    return [problem for problem in seen.problems if problem.kind not in overview.NO_THREAT and problem.job != "linger"]


def _first_prune(invocation: Invocation, target: Target) -> str:
    from maintd import runner

    if not target.schedule.maintain:
        return 'Nothing will be pruned: schedule.maintain is "never".'
    run = runner.run_jobs(target, invocation.control, ["prune"], dry_run=True)
    invocation.control.check()
    results = [result for result in run.jobs if result.job == "prune"] or run.jobs
    slot = cron.next_slot(target.schedule.maintain, target.schedule.timezone, now())
    return f"The next weekly run is on {units.when(slot, weekday=True)}. As of now: {results[-1].summary}"


@click.command()
@system_option
@dry_run_option
@common_options
def uninstall(invocation: Invocation, system: bool, dry_run: bool) -> None:
    """Stop the daemon and remove the systemd unit.

    Databases, backups, archives, the history and the configuration all stay.
    """
    manager = installation.Manager(system)
    if not manager.unit_file.exists():
        other = "Leave --system out for a user's unit." if system else "Add --system for the system's unit."
        raise UsageError(f"There is no unit at {manager.unit_file}.", other)
    if dry_run:
        said = f"Would stop the daemon and remove {manager.unit_file}."
    else:
        manager.require()
        manager.uninstall()
        said = f"Stopped the daemon and removed {manager.unit_file}. Backups, history and settings are untouched."
    document = {"unit_file": manager.unit_file, "dry_run": dry_run}
    invocation.emit(document, lambda console: console.print(said, soft_wrap=True))

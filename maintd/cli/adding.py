"""`add` and `remove`."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click
import tomlkit
from msgspec import Struct
from rich.console import Console
from rich.text import Text

from maintd import runner
from maintd.apps import finding
from maintd.apps.finding import Findings, Found
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import Config, discovery, display, editing, hints, load, names, values
from maintd.config import known as settled
from maintd.config.discovery import known
from maintd.config.editing import SettingsFile
from maintd.config.settings import Target
from maintd.daemon import presence
from maintd.errors import Exit, MaintdError, UsageError, worst_exit
from maintd.jobs import reporting
from maintd.model import Run
from maintd.report import history
from maintd.report.status import DatabaseStatus
from maintd.repository.repository import Repository

NAMES_SHOWN = 8
yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")


class Addition(Struct, kw_only=True):
    name: str
    path: Path
    application: str | None
    new: bool
    """It had no [[database]], or one that said `managed = false`."""
    upkeep: bool
    files: list[str]
    uncovered: list[str]
    """What lies beside it."""
    elsewhere: list[str]
    """What else its application needs."""
    offered_rules: list[dict[str, str]]


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(), metavar="[PATH]...")
@click.option("--name", help="What to call it, if there is one. It cannot be changed later.")
@click.option("--upkeep", is_flag=True, help="Also let maintd shrink, expire and repair it unasked.")
@yes_option
@dry_run_option
@common_options
def add(
    invocation: Invocation, paths: tuple[str, ...], name: str | None, upkeep: bool, yes: bool, dry_run: bool
) -> None:
    """Find databases, write them into the configuration, and take a first backup of each.

    PATH is a database, or a folder to search by content. With none, it looks in the usual places of the applications
    that it knows. Other than Hermes's, a database is only copied and checked unless you give --upkeep.
    """
    if "" in paths:
        raise UsageError("PATH is empty.", "Name a database or a folder, or leave it out.")
    config, control = editing.load_or_defaults(invocation.config_file), invocation.control
    places = [*map(Path, paths), *invocation.databases]
    findings = finding.find(config, places, control)
    _require_some(findings, places)
    plan = _plan(config, findings.databases, _checked_name(name, findings), upkeep=upkeep)
    runs: list[Run] = []
    notes = [f"Left out {path}: {why}." for path, why in findings.left_out.items()]
    notes += [f"Could not add or search {path}: {why}." for path, why in findings.failed.items()]
    codes = [Exit.FAILED] if findings.failed else []

    if not dry_run:
        listed = ", ".join(f"{one.name} ({one.path}{', with upkeep' if one.upkeep else ''})" for one in plan)
        if name or upkeep or any(one.new for one in plan):
            ask(invocation, f"This adds to {editing.file_of(config)}: {listed}.", yes=yes)
        with editing.changing(config) as settings:
            for one in plan:
                _write(settings, one)
        config = load(invocation.config_file)
        try:
            for one in plan:
                target = config.target_for(one.path)
                if one.new or not history.db_status(target).measures.backup_at:
                    runs.append(runner.run_jobs(target, control, ["backup"]))
        finally:
            said, told = tell_daemon(config, takes=[config.target_for(one.path) for one in plan])
        notes.append(said or "No daemon is running, so no more copies are made until `maintd install` starts it.")
        codes.append(told)
    code = worst_exit([*codes, *(run.exit_code for run in runs)])

    def render(console: Console) -> None:
        for one in plan:
            _render(console, one, [run for run in runs if run.path == str(one.path)], dry_run=dry_run)
        for note in notes:
            console.print(note)

    document = {"file": editing.file_of(config), "dry_run": dry_run, "databases": plan, "runs": runs, "notes": notes}
    invocation.emit(document | {"exit_code": code}, render)
    invocation.exit(code)


def ask(invocation: Invocation, statement: str, *, yes: bool) -> None:
    if not (yes or invocation.control.confirm(f"{statement} Go ahead?")):
        raise UsageError(f"{statement} Nothing has been changed.", "Add --yes to go ahead.")


def tell_daemon(config: Config, takes: Sequence[Target] = (), drops: Sequence[Target] = ()) -> tuple[str, Exit]:
    """What came of it, in a sentence that is empty if none is running."""
    followed = presence.ask_to_reload(config.state_home, takes, drops)
    if followed is False:
        said = "The running daemon has not followed: see its log, and whether it was given another --config or --db."
        return said, Exit.FAILED
    return "The running daemon has been told." if followed else "", Exit.OK


def _require_some(findings: Findings, places: list[Path]) -> None:
    if findings.databases:
        return
    where = f"under {', '.join(map(str, places))}" if places else "in the usual places of the applications it knows"
    others = [f" {path}: {why}." for path, why in (findings.failed | findings.left_out).items()]
    cause = f"maintd found no database to add {where}.{''.join(others[:NAMES_SHOWN])}"
    raise UsageError(cause, "Name the file, or a folder to search.")


def _checked_name(name: str | None, findings: Findings) -> str | None:
    if name is None:
        return None
    if len(findings.databases) > 1:
        raise UsageError(f"--name is for one database, and {len(findings.databases)} were found.", "Name its file.")
    try:
        return values.file_name(name)
    except ValueError as error:
        raise UsageError(f"--name {error}") from None


def _plan(config: Config, databases: list[Found], name: str | None, *, upkeep: bool) -> list[Addition]:
    entries = {config.target_for(entry["path"]).path: entry for entry in config.entries}
    stores = [config.target_for(store) for store in discovery.hermes_stores()]
    given = {Path(one.path): one.name for one in settled.every(config.state_home) if not names.says_nothing(one.name)}
    given = {path: name for path, name in given.items() if os.path.lexists(path)}
    given |= {target.path: target.name for target in (*stores, *map(config.target_for, entries))}
    managed = {*entries, *(found.path for found in databases)}
    plan = []
    for found in databases:
        target, application = config.target_for(found.path), found.application
        entry = entries.get(target.path)
        taken = {other.casefold() for path, other in given.items() if path != target.path}
        if name and entry and entry.get("name", name) != name:
            raise UsageError(f"{target.path} is called {target.name} already.", "Leave --name out.")
        if name and name.casefold() in taken:
            raise UsageError(f"Another database is called {name}.", "Choose another name.")
        earlier = given.get(target.path, "")
        is_free = earlier and earlier.casefold() not in taken
        given[target.path] = name or (earlier if is_free or entry else finding.name_for(found, taken))
        by_default = target.upkeep if entry else bool(application and application.upkeep)
        plan.append(
            Addition(
                name=given[target.path],
                path=target.path,
                application=application.name if application else None,
                new=not entry or not entry.get("managed", True),
                upkeep=upkeep or by_default,
                files=[pattern.removeprefix("/") for pattern in found.rules.patterns],
                uncovered=finding.uncovered(found, managed),
                elsewhere=list(application.elsewhere) if application else [],
                offered_rules=list(application.expire) if application and not target.expire else [],
            )
        )
    return plan


def _write(settings: SettingsFile, one: Addition) -> None:
    numbers = settings.entries_for(one.path)
    if not numbers:
        settings.add_database({"path": display.written_path(one.path), "name": one.name, "upkeep": one.upkeep})
    for number in numbers:
        settings.set_in_database(number, "managed", None)
        if one.upkeep and "upkeep" in settings.databases[number]:
            settings.set_in_database(number, "upkeep", True)
    if numbers and not any("name" in settings.databases[number] for number in numbers):
        settings.set_in_database(numbers[0], "name", one.name)


def _some(words: list[str]) -> str:
    more = f" and {len(words) - NAMES_SHOWN:,} more" if len(words) > NAMES_SHOWN else ""
    return ", ".join(words[:NAMES_SHOWN]) + more


def _render(console: Console, one: Addition, runs: list[Run], *, dry_run: bool) -> None:
    state = ("would be added" if dry_run else "added") if one.new else "managed already"
    console.print(Text.assemble((one.name, "bold"), f"  {one.path}  ({state})"), soft_wrap=True)
    rows = output.table("", "", indent=2)
    if one.application:
        rows.add_row("application", known.applications()[one.application].title)
    if one.upkeep:
        rows.add_row("upkeep", "on: maintd prunes, shrinks and repairs it. `maintd run-now --dry-run` shows how.")
    else:
        rows.add_row("upkeep", "off: it is only copied and checked")
    if wanted := [pattern for pattern in one.files if not pattern.startswith("!")]:
        rows.add_row("saved with it", "its folder, but for what is left out" if "*" in wanted else _some(wanted))
    if one.uncovered:
        advice = "To save more, list all that is wanted as `files` in its [[database]]."
        rows.add_row(Text("not covered", "yellow"), output.lines(_some(one.uncovered), advice))
    for need in one.elsewhere:
        rows.add_row(Text("not covered", "yellow"), need)
    for result in (result for run in runs for result in run.jobs):
        rows.add_row(Text(result.job, output.STYLES[result.status]), result.summary)
    if one.offered_rules:
        rules = tomlkit.dumps({"database": {"expire": one.offered_rules}}).strip()
        advice = "To expire old rows, turn upkeep on and put this under its [[database]]:"
        rows.add_row("retention", output.lines(advice, *rules.splitlines()))
    console.print(rows)
    console.line()


@click.command()
@click.argument("which", metavar="NAME_OR_PATH", required=False)
@yes_option
@dry_run_option
@common_options
def remove(invocation: Invocation, which: str | None, yes: bool, dry_run: bool) -> None:
    """Stop managing a database. The database and its copies stay."""
    config = invocation.config
    named = [*([Path(which)] if which else []), *invocation.databases]
    if len(named) != 1:
        raise UsageError("`remove` takes one database.", "Give its name or its path.")
    (target,) = load(invocation.config_file, named).targets
    if target.path not in {managed.path for managed in config.targets}:
        managed = _some([managed.name for managed in config.targets]) or "none"
        raise UsageError(f"maintd manages no database {str(named[0])!r}.", f"It manages {managed}.")
    again = hints.command(target, "restore")
    notes = [f"Its copies stay, and `{again}` still finds them."]
    code = Exit.OK
    if not dry_run:
        ask(invocation, f"This ends the backups and checks of {target.name} ({target.path}).", yes=yes)
        with editing.changing(config) as settings:
            _strike_out(settings, target, is_discovered=config.discover and _is_a_store(config, target))
        said, code = tell_daemon(config, drops=[target])
        notes += [said] if said else []
        history.update(target, _leave_the_metrics)
        if failure := _tell_remote(invocation, target):
            notes.append(failure)
            code = Exit.FAILED
    said = f"maintd {'would no longer manage' if dry_run else 'no longer manages'} {target.name} ({target.path})."
    document = {"name": target.name, "path": target.path, "dry_run": dry_run, "notes": notes, "exit_code": code}
    invocation.emit(document, lambda console: console.print(" ".join([said, *notes])))
    invocation.exit(code)


def _leave_the_metrics(db_status: DatabaseStatus) -> None:
    """Or the text file would show it for a week as one that nobody visits."""
    db_status.textfile = None


def _tell_remote(invocation: Invocation, target: Target) -> str | None:
    """Or it would count as silent there. Returns a sentence if that fails."""
    try:
        with closing(Repository(replace(target, managed=False), invocation.control)) as repository:
            if target.backup.offsite and repository.exists and repository.mirror.sent():
                with repository.mirror.locked():
                    reporting.send(repository)
    except MaintdError as error:
        invocation.control.check()
        return f"The remote was not told, so `maintd status --from` will call it silent. {error.cause}"
    return None


def _is_a_store(config: Config, target: Target) -> bool:
    """Also of the usual home, which a daemon without this shell's $HERMES_HOME would find."""
    stores = {config.target_for(store).path for store in discovery.hermes_stores()}
    return target.path in stores or target.path.is_relative_to(discovery.USUAL_STORE.parent.expanduser())


def _strike_out(settings: SettingsFile, target: Target, *, is_discovered: bool) -> None:
    """An entry stays, switched off, if the store would be found again or the entry says where the copies are."""
    numbers = settings.entries_for(target.path)
    sections = [settings.databases[number].get("backup", {}) for number in numbers]
    if not numbers:
        settings.add_database({"path": display.written_path(target.path), "managed": False})
    elif is_discovered or any({"dir", "offsite"} & section.keys() for section in sections):
        for number in numbers:
            settings.set_in_database(number, "managed", False)
    else:
        for number in reversed(numbers):
            settings.remove_database(number)

"""`status` and `history`."""

import json
from pathlib import Path

import click
from rich.console import Console, RenderableType
from rich.text import Text

from maintd.base import units
from maintd.base.clock import now
from maintd.cli import output, picture
from maintd.cli.common import Invocation, common_options
from maintd.daemon import overview, presence, protection
from maintd.daemon.overview import Overview, Points
from maintd.daemon.reach import Reach
from maintd.errors import Exit, UsageError
from maintd.model import Health, Run, Status
from maintd.report import history as past
from maintd.report.problems import sentence
from maintd.repository.lag import Lag

FULL_VIEW_UP_TO = 3
"""With more databases than this, each gets one line, so that all fit the screen."""


@click.command()
@click.option("--from", "remote", metavar="REMOTE", help="Show every machine and database that sends there instead.")
@click.option("--identity", type=click.Path(path_type=Path), metavar="FILE", help="The recovery sheet, for --from.")
@common_options
def status(invocation: Invocation, remote: str | None, identity: Path | None) -> None:
    """Show how each database stands, without opening it.

    Exits 3 when something needs attention, so it serves as a monitoring check.
    """
    if remote is not None:
        from maintd.cli import fleet

        fleet.status(invocation, remote, identity)
    if identity:
        raise UsageError("--identity opens what is on a remote.", "Add --from REMOTE.")
    daemon = presence.look(invocation.config.state_home)
    databases = [overview.gather(target, daemon) for target in invocation.targets]
    for target, seen in zip(invocation.targets, databases, strict=True):
        if invocation.databases and not (target.path.exists() or seen.checked_at or seen.last_backup_at):
            raise UsageError(f"{target.path} does not exist.", "Check the path given with --db.")
    code = Exit.ATTENTION if any(database.problems for database in databases) else Exit.OK
    verdict = protection.verdict(databases)

    def render(console: Console) -> None:
        is_green = all(database.protected and database.watched for database in databases)
        console.print(Text(f"{verdict}.", "bold red" if code else "bold green" if is_green else "bold yellow"))
        if daemon.alive and daemon.started_at:
            console.print(f"The daemon is running, as process {daemon.pid}, since {units.when(daemon.started_at)}.")
        else:
            console.print(Text("The daemon is not running. `maintd install` starts it.", "yellow"))
        if len(databases) > FULL_VIEW_UP_TO:
            _render_brief(console, databases)
        for database in databases:
            if len(databases) <= FULL_VIEW_UP_TO or database.problems or _is_not_captured(database):
                _render_database(console, database, daemon_alive=daemon.alive)
            else:
                for label, line in _waiting(database):
                    console.print(Text.assemble((database.database, "bold"), (f" {label} ", "yellow"), line))

    about = {"alive": daemon.alive, "pid": daemon.pid if daemon.alive else None, "started_at": daemon.started_at}
    invocation.emit({"verdict": verdict, "daemon": about, "databases": databases, "exit_code": code}, render)
    invocation.exit(code)


def _is_not_captured(database: Overview) -> bool:
    return bool(database.points and database.points.local and database.points.local.trouble)


def _waiting(database: Overview) -> list[tuple[str, str]]:
    """Work that is not done yet, and needs nobody's attention."""
    lines = [("deferred", f"{job}: {reason}") for job, reason in database.deferred.items()]
    if left := database.search_rows_left:
        lines.append(("search", f"still being filled in: up to {units.count(left, 'older row')} cannot be found yet"))
    return lines


def _health(database: Overview) -> Text:
    if not (database.health and database.checked_at):
        return Text("never checked", "yellow")
    style = "green" if database.health is Health.HEALTHY else "bold red"
    return Text.assemble(
        (database.health.replace("_", " "), style), f", checked {output.distance(database.checked_at)}"
    )


def _render_brief(console: Console, databases: list[Overview]) -> None:
    rows = output.table("database", "health", "size", "backup", "points", "off-site", "next run", "deferred")
    for database in databases:
        backup = output.distance(database.last_backup_at) if database.last_backup_at else "none"
        upcoming = next(map(output.distance, database.next_runs.values()), "")
        size = units.size(database.size_bytes)
        local = (database.points and database.points.local) or Lag()
        points = output.distance(local.current_at) if local.current_at else "none"
        copies = (backup, points, Text("yes") if database.offsite else Text("no", "yellow"))
        rows.add_row(database.database, _health(database), size, *copies, upcoming, " ".join(database.deferred))
    console.line()
    console.print(rows)


def _render_database(console: Console, database: Overview, *, daemon_alive: bool) -> None:
    rows = output.table("", "", indent=2)
    rows.add_row("health", _health(database))
    trend = ""
    if database.growth_bytes is not None and database.growth_since:
        change = f"{'up' if database.growth_bytes >= 0 else 'down'} {units.size(abs(database.growth_bytes))}"
        trend = f", {change} since {output.distance(database.growth_since)}"
    rows.add_row("size", units.size(database.size_bytes) + trend)
    if at := database.last_backup_at:
        rows.add_row("last backup", f"{output.moment(at)}, {units.size(database.last_backup_bytes)}")
    else:
        rows.add_row("last backup", "none yet")
    if points := database.points:
        rows.add_row("points", _points(points))
        if points.offsite:
            rows.add_row("off-site", _lag(points.offsite))
    if database.reach and database.reach.backups:
        rows.add_row("verified", _verified(database.reach))
    if protection.lie_beside(database):
        rows.add_row("copies", Text(f"beside the database, in {database.copies_in}", "yellow"))
    if run := database.last_run:
        rows.add_row("last run", Text.assemble(f"{output.moment(run.started_at)}: ", _result(run)))
    if database.next_runs:
        rows.add_row("next", output.lines(*(f"{output.moment(at)}: {job}" for job, at in database.next_runs.items())))
    elif daemon_alive and not database.watched:
        rows.add_row("next", "nothing: the daemon does not manage this database")
    for label, line in picture.lines(database.reach or Reach(), now(), ascii_only=console.options.ascii_only):
        rows.add_row(label, line)
    for label, line in _waiting(database):
        rows.add_row(Text(label, "yellow"), line)
    for problem in database.problems:
        rows.add_row(Text("attention", "bold red"), output.lines(sentence(problem), f"Next: {problem.command}"))
    console.line()
    console.print(Text.assemble((database.database, "bold"), f"  {database.path}"), soft_wrap=True)
    console.print(rows)


def _verified(reach: Reach) -> str:
    here = f"all on this machine {output.distance(reach.verified_at)}" if reach.verified_at else "each when it was made"
    if not reach.offsite_backups:
        return here
    at = reach.verified_offsite_at
    return f"{here}; off-site {output.distance(at) if at else 'when sent'}"


def _points(points: Points) -> RenderableType:
    if points.local is None:
        return Text("none yet" if points.interval_s else 'none: schedule.capture is "never"')
    if points.first_at is None:
        return Text.assemble("none", (f": {points.local.trouble}" if points.local.trouble else "", "yellow"))
    return _lag(points.local, f"from {units.when(points.first_at)}, {units.size(points.size_bytes)}; ")


def _lag(lag: Lag, opening: str = "") -> RenderableType:
    lines = [Text(opening + (f"up to {output.distance(lag.current_at)}" if lag.current_at else "no points yet"))]
    if lag.interval_s:
        lines.append(Text(f"Captured only every {lag.interval_s:.0f} s: more often would cost too much.", "yellow"))
    if lag.trouble:
        lines.append(Text(lag.trouble, "yellow"))
    return output.lines(*lines)


def _result(run: Run) -> Text:
    """The jobs that did not end well or, if all did, what was done."""
    parts = [
        Text(f"{', '.join(jobs)} {outcome}", output.STYLES[outcome])
        for outcome in (Status.FAILED, Status.DEFERRED)
        if (jobs := [result.job for result in run.jobs if result.status is outcome])
    ]
    done = [result.job for result in run.jobs]
    return Text("; ").join(parts) or Text(f"{', '.join(done) if len(done) < 4 else f'{len(done)} jobs'} ok", "green")


@click.command()
@click.argument("run_id", required=False)
@click.option("--limit", type=click.IntRange(1, past.RUNS_IN_ALL), default=20, help="How many to list. Default: 20.")
@common_options
def history(invocation: Invocation, run_id: str | None, limit: int) -> None:
    """List past runs, newest first, or show one in full.

    RUN_ID may be shortened, and "last" is the newest. A probe is kept only when it found a change.
    """
    targets = invocation.targets if invocation.databases else None
    prefix = "" if run_id in (None, "last") else ascii(run_id)[1:-1]
    runs = past.runs(invocation.config.state_home, targets, id_prefix=prefix, limit=2 if run_id else limit)
    if run_id is None:
        invocation.emit({"runs": runs}, lambda console: _render_list(console, runs))
    elif not runs:
        raise UsageError(f"No run in the history matches {run_id!r}.", "Run `maintd history` to list them.")
    elif len(runs) > 1 and run_id != "last":
        raise UsageError(f"Several runs start with {run_id!r}.", "Give more of the id.")
    else:
        invocation.emit({"runs": runs[:1]}, lambda console: _render_in_full(console, runs[0]))


def _render_list(console: Console, runs: list[Run]) -> None:
    rows = output.table("run", "started", "database", "command", "took", "result")
    for run in runs:
        started = units.when(run.started_at)
        result = Text(run.diagnosis.health.replace("_", " ")) if run.command == "probe" and run.diagnosis else None
        rows.add_row(run.run_id, started, run.database, run.command, units.span(run.duration_s), result or _result(run))
    console.print(rows if runs else "No runs yet. `maintd run-now` starts one.")


def _render_in_full(console: Console, run: Run) -> None:
    took = units.span(run.duration_s)
    console.print(f"{run.command} {run.run_id}, {output.moment(run.started_at)}, {took}, exit code {run.exit_code:d}")
    output.render_run(console, run)
    rows = output.table("", "", "", indent=2)
    for result in run.jobs:
        for number, (name, value) in enumerate(result.figures.items()):
            rows.add_row("" if number else result.job, name, json.dumps(value, ensure_ascii=False))
    if rows.rows:
        console.line()
        console.print(rows)

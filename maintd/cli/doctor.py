"""doctor and size."""

from functools import partial

import click
from rich.console import Console
from rich.text import Text

from maintd import runner
from maintd.base import units
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.daemon import overview, presence, protection
from maintd.doctor.examine import examine
from maintd.doctor.size import Size, measure
from maintd.model import Run
from maintd.repair import ladder
from maintd.repair.case import Options

STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}
SHOWN_SHARE = 0.005


@click.command()
@click.option("--fix", is_flag=True, help="First run `repair`, which loses nothing without asking.")
@dry_run_option
@common_options
def doctor(invocation: Invocation, fix: bool, dry_run: bool) -> None:
    """Look around the database, and give a remedy for each finding. Exits 3 on a problem, 0 on a warning."""
    runs: list[Run] = []
    for target in invocation.targets:
        control = invocation.control
        if fix:
            runs.append(runner.run(target, control, "repair", lambda v: ladder.climb(v, Options()), dry_run=dry_run))
        seen = overview.gather(target, presence.look(target.state_home))
        work = partial(examine, protection=protection.advice(target, seen))
        runs.append(runner.run(target, control, "doctor", work, dry_run=dry_run))
    invocation.finish(runs, _render_advice)


def _render_advice(console: Console, run: Run) -> None:
    if not (advice := run.jobs[0].figures.get("advice")):
        output.render_run(console, run)
        return
    console.print(Text.assemble((run.database, "bold"), f"  {run.path}"), soft_wrap=True)
    table = output.table("", "", "", indent=2)
    for item in advice:
        text = output.lines(*filter(None, [item["finding"], item["remedy"]]))
        table.add_row(item["check"].replace("_", " "), Text(item["level"], STYLES[item["level"]]), text)
    console.print(table)
    console.print(f"  {run.jobs[0].summary}")


@click.command()
@click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="How many sessions to list.")
@click.option("--prunable", is_flag=True, help="Also list every session that the next prune would delete.")
@common_options
def size(invocation: Invocation, top: int, prunable: bool) -> None:
    """Show the bytes by table, index and session source, the largest sessions, and what pruning would free."""
    work = partial(measure, top=top, prunable=prunable)
    sizes = [runner.consult(t, invocation.control, work) for t in invocation.targets]
    invocation.emit({"databases": sizes}, output.each(sizes, _render_size))


def _render_size(console: Console, size: Size) -> None:
    console.print(Text.assemble((size.database, "bold"), f"  {size.path}"), soft_wrap=True)
    names = {"backup": "backups", "archive": "archives", "raw": "raw copies", "files": "other files"}
    copies = [f"{names.get(kind, kind)} {units.size(count)}" for kind, count in size.copies_bytes.items()]
    console.print(", ".join([f"  File {units.size(size.file_bytes)}", f"WAL {units.size(size.wal_bytes)}", *copies]))
    total = sum(part.size_bytes for part in size.parts) + size.free_bytes
    shown = [(p.name, p.kind, p.size_bytes) for p in size.parts if p.size_bytes >= SHOWN_SHARE * total]
    if rest := size.parts[len(shown) :]:
        shown.append((f"{len(rest)} smaller", "", sum(part.size_bytes for part in rest)))
    tables = [output.table("Part", "Kind", "Size", "Share", indent=2)]
    for name, kind, size_bytes in [*shown, ("free pages", "", size.free_bytes)]:
        tables[-1].add_row(name, kind, units.size(size_bytes), f"{size_bytes / total:.0%}")
    tables.append(output.table("Source", "Sessions", "Messages", "Size", indent=2))
    for source in size.sources:
        tables[-1].add_row(source.source, f"{source.sessions:,}", f"{source.messages:,}", units.size(source.size_bytes))
    for heading, entries in (("Largest sessions", size.largest_sessions), ("To be pruned", size.prunable_sessions)):
        tables.append(output.table(heading, "Source", "Messages", "Size", "Title", indent=2))
        for entry in entries:
            room = units.size(entry.size_bytes or 0)
            tables[-1].add_row(entry.id, entry.source, f"{entry.rows:,}", room, entry.title)
    for table in tables:
        if table.row_count:
            console.line()
            console.print(table)
    console.line()
    if counts := " and ".join(f"{count:,} {table}" for table, count in size.prunable_rows.items()):
        console.print(f"  Pruning {counts} would free about {units.size(size.prunable_bytes)}.")
    else:
        console.print("  Nothing is old enough to prune.")

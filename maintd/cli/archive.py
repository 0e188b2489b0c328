"""archive list, search and export, and import-transcripts."""

import shutil
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import IO, Any

import click
import msgspec
from rich.console import Console

from maintd import runner
from maintd.base import units
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.errors import BadCopyError
from maintd.model import JobResult
from maintd.past.archives import Archives
from maintd.restore import sessions
from maintd.rows.matching import Query
from maintd.visit import Visit

Rows = list[dict[str, Any]]
offsite_option = click.option("--offsite", is_flag=True, help="Also fetch the archives that only the remote has.")


@click.group()
def archive() -> None:
    """What has been pruned. `restore --session ID` brings a session, or an expired row, back."""


def _collect(invocation: Invocation, offsite: bool, read: Callable[[Archives], Rows]) -> tuple[Rows, list[str]]:
    found: Rows = []
    unreadable: list[str] = []

    def work(visit: Visit) -> None:
        archives = Archives(visit, offsite=offsite)
        found.extend(read(archives))
        unreadable.extend(archives.repository.unreadable)

    for target in invocation.targets:
        runner.consult(target, invocation.control, work)
    return found, unreadable


def _require_all_read(unreadable: list[str]) -> None:
    if unreadable:
        raise BadCopyError(f"This leaves out {', '.join(unreadable)}: unreadable.", "Run `maintd backups verify`.")


@archive.command("list")
@offsite_option
@common_options
def list_entries(invocation: Invocation, offsite: bool) -> None:
    """List the archived sessions or, for other applications, the tables with expired rows."""
    entries, unreadable = _collect(invocation, offsite, Archives.entries)

    def render(console: Console) -> None:
        table = output.table("Database", "Session or table", "Last active", "Source", "Rows", "Title")
        for entry in entries:
            last = units.when(datetime.fromtimestamp(entry["last_active_s"], UTC)) if entry["last_active_s"] else ""
            table.add_row(entry["database"], entry["id"], last, entry["source"], f"{entry['rows']:,}", entry["title"])
        console.print(table if entries else "Nothing has been archived.")

    invocation.emit({"entries": entries, "unreadable": unreadable}, render)
    _require_all_read(unreadable)


@archive.command()
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True, help="Matches for each database.")
@offsite_option
@common_options
def search(invocation: Invocation, words: tuple[str, ...], limit: int, offsite: bool) -> None:
    """Find TEXT as `find` does, in the archives alone, and list each row that has it."""
    query = Query(" ".join(words))
    unsearched: list[str] = []

    def read(archives: Archives) -> Rows:
        unsearched.extend(filter(None, [archives.unsearched()]))
        return archives.search(query, limit)

    hits, unreadable = _collect(invocation, offsite, read)

    def render(console: Console) -> None:
        table = output.table("Database", "Session or table", "Row", "Text")
        for hit in hits:
            table.add_row(hit["database"], hit["id"], hit["row"], hit["excerpt"])
        console.print(table if hits else f"No archive {'on this machine ' if unsearched else ''}holds that text.")
        for note in unsearched:
            console.print(note)
        if len(hits) >= limit:
            console.print(f"Stopped at {units.count(len(hits), 'result')}; --limit shows more.")

    invocation.emit({"hits": hits, "unreadable": unreadable, "remote": unsearched}, render)
    _require_all_read(unreadable)


@archive.command()
@click.argument("id")
@offsite_option
@common_options
def export(invocation: Invocation, id: str, offsite: bool) -> None:
    """Print as JSON Lines one session, one table's expired rows, or one expired row with all that went with it."""

    def work(visit: Visit) -> tuple[IO[bytes], list[str]]:
        archives = Archives(visit, offsite=offsite)
        return archives.export(id), list(archives.repository.unreadable)

    lines, unreadable = runner.consult(invocation.one_target(), invocation.control, work)
    invocation.clear_progress()
    with lines:
        if invocation.json:
            output.print_json({"rows": [msgspec.Raw(line) for line in lines], "unreadable": unreadable})
        else:
            shutil.copyfileobj(lines, sys.stdout.buffer)
    _require_all_read(unreadable)


@click.command("import-transcripts")
@click.option("--missing-sessions", is_flag=True, help="Also create the sessions of which only a file is left.")
@dry_run_option
@common_options
def import_transcripts(invocation: Invocation, missing_sessions: bool, dry_run: bool) -> None:
    """Add the messages that Hermes left only in sessions/ID.jsonl, once and in order. Hermes may keep running."""
    several = len(invocation.targets) > 1

    def work(visit: Visit) -> JobResult:
        return sessions.import_transcripts(visit, missing_sessions=missing_sessions, one_of_many=several)

    control = invocation.control
    invocation.finish([runner.run(t, control, "import-transcripts", work, dry_run=dry_run) for t in invocation.targets])

"""backups list and backups verify."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from maintd import apps, runner
from maintd.base import units
from maintd.cli import output
from maintd.cli.common import Invocation, common_options
from maintd.config import hints
from maintd.config.settings import Target
from maintd.errors import MaintdError, UsageError
from maintd.repository.container import Manifest
from maintd.repository.copy import NOUNS, PACKS, Copy
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

_TABLE_WIDTH = 160


@dataclass
class _Listing:
    target: Target
    folder: Path
    copies: list[dict[str, Any]] = field(default_factory=list)
    points: list[dict[str, Any]] = field(default_factory=list)
    failure: MaintdError | None = None


@click.group()
def backups() -> None:
    """What can be restored, and proof that it can."""


@backups.command("list")
@click.option("--local", is_flag=True, help="Do not ask the off-site remote.")
@common_options
def list_backups(invocation: Invocation, local: bool) -> None:
    """List every copy, here and off-site, and why it is kept. Exits 1 if either place is out of reach."""
    found = [runner.consult(t, invocation.control, partial(_listing, offsite=not local)) for t in invocation.targets]
    copies = [copy for listing in found for copy in listing.copies]
    document = {
        "backups": [copy for copy in copies if copy["kind"] == "backup"],
        "points": [kept for listing in found for kept in listing.points],
        "copies": copies,
    }
    invocation.emit(document, output.each(found, _render))
    if failure := next((listing.failure for listing in found if listing.failure), None):
        raise failure


def _listing(visit: Visit, *, offsite: bool) -> _Listing:
    repository, target = visit.repository, visit.target
    listing, copies = _Listing(target, repository.place), repository.local()
    reasons = repository.reasons(copies, repository.observe(record=False))
    try:
        repository.require_disk()
        copies = repository.copies(offsite=offsite)
    except MaintdError as error:
        visit.control.check()
        listing.failure = error
    for copy in sorted(copies, key=lambda copy: copy.kind != "backup"):
        kept_as = reasons.get(copy, "due to go") if copy.path else "off-site only"
        listing.copies.append({"database": target.name, **_described(copy), "kept_as": kept_as})

    spans: list[tuple[str, datetime, datetime | None]] = []
    if kept := repository.points.kept():
        spans.append(("local", kept[0].time, kept[1].time))
    if starts := [copy.taken_at for copy in copies if copy.kind == "points" and copy.offsite]:
        spans.append(("offsite", min(starts) + timedelta(seconds=1), None))  # its end cannot be told without fetching
    listing.points = [{"database": target.name, "place": place, "first_at": a, "last_at": z} for place, a, z in spans]
    return listing


def _described(copy: Copy) -> dict[str, Any]:
    manifest = copy.manifest
    return {
        "kind": copy.kind,
        "name": copy.name,
        "snapshot": copy.label,
        "kept_until": copy.kept_until,
        "file": str(copy.path) if copy.path else None,
        "created_at": copy.taken_at,
        "size_bytes": copy.size_bytes,
        "good": copy.good if copy.path else None,
        "problem": copy.problem,
        "rows": manifest.rows if manifest else None,
        "offsite": bool(copy.offsite),
        "host": manifest.host if manifest else None,
        "counted": _counted(manifest) if manifest else None,
    }


def _counted(manifest: Manifest) -> dict[str, int]:
    """The tables that people care about, where those are known."""
    if manifest.kind == "files" or manifest.kind in PACKS:
        return {"entries": manifest.rows.get("files", 0) + manifest.rows.get("contents", 0)}
    tables = apps.detect(Schema(manifest.schema)).counted
    return {table: manifest.rows.get(table, 0) for table in tables} or {"rows": sum(manifest.rows.values())}


def _render(console: Console, listing: _Listing) -> None:
    target, count = listing.target, sum(copy["kind"] == "backup" for copy in listing.copies)
    also = " and off-site" if any(copy["offsite"] for copy in listing.copies) else ""
    console.print(f"{target.name}: {units.count(count, 'backup')} in {listing.folder}{also}")
    packs = [copy for copy in listing.copies if copy["kind"] in PACKS and copy["good"] is not False]
    if shown := [copy for copy in listing.copies if copy not in packs]:
        _print_copies(console, shown)
    if packs:
        size = units.size(sum(pack["size_bytes"] for pack in packs))
        console.print(f"The contents of the application's other files: {size} in {units.count(len(packs), 'pack')}.")
    if not count:
        console.print(hints.aimed("Take one with `maintd run-now backup`.", target))
    for kept in listing.points:
        last = f"to {units.when(kept['last_at'])}" if kept["last_at"] else "on"
        console.print(f"Points, {kept['place']}: from {units.when(kept['first_at'])} {last}.")


def _print_copies(console: Console, copies: list[dict[str, Any]]) -> None:
    """Where the columns would not fit, each takes two lines, so that no name is cut."""
    table = output.table("Name", "Taken", "Size", "State", "Kind", "Where", "Host", "Rows", "Kept as", indent=2)
    lines = []
    for copy in copies:
        state = {True: "good", False: "BAD", None: "not fetched"}[copy["good"]]
        where = ", ".join(place for place, key in (("local", "file"), ("off-site", "offsite")) if copy[key])
        rows = ", ".join(f"{count:,} {noun}" for noun, count in (copy["counted"] or {}).items())
        kind = NOUNS.get(copy["kind"], copy["kind"])
        about = (copy["name"], units.when(copy["created_at"]), units.size(copy["size_bytes"]), state)
        table.add_row(*about, kind, where, copy["host"] or "", rows, copy["kept_as"])
        more = (f"{kind}, kept: {copy['kept_as']}", where, copy["host"], rows)
        lines += ["  " + "  ".join(about), "    " + "; ".join(filter(None, more))]
    console.print(table if console.width >= _TABLE_WIDTH else output.lines(*lines))


@backups.command("verify")
@click.option("--offsite", is_flag=True, help="Also read every copy on the off-site remote.")
@click.option("--heal", is_flag=True, help="Replace a bad copy with its good twin from the other side.")
@click.option("--drill", is_flag=True, help="Also restore the newest backup in full, to a file that is thrown away.")
@common_options
def verify_backups(invocation: Invocation, offsite: bool, heal: bool, drill: bool) -> None:
    """Check every backup, archive and point.

    Exits 1 if any is bad and stays so, or there is none.
    """
    from maintd.jobs import verify

    if offsite and not any(target.backup.offsite for target in invocation.targets):
        raise UsageError("There is no remote to read.", "Set backup.offsite, or leave out --offsite.")
    work = partial(verify.run, offsite=offsite, heal=heal, drill=drill)
    invocation.finish([runner.run(target, invocation.control, "verify", work) for target in invocation.targets])

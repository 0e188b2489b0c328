"""backups list and backups verify."""

from datetime import datetime
from typing import Any

import click
from rich.console import Console

from maintd import apps, runner
from maintd.base import units
from maintd.cli import output
from maintd.cli.common import Invocation, common_options
from maintd.config import hints, moments
from maintd.config.settings import Target
from maintd.errors import MaintdError, UsageError
from maintd.jobs import verify
from maintd.jobs.backup import rotation_of
from maintd.points import Chain
from maintd.repository import catalog, offsite, offsite_points, pins, timeline
from maintd.repository.container import Manifest
from maintd.sqlite.schema import Schema

_TABLE_WIDTH = 160


@click.group()
def backups() -> None:
    """What can be restored, and proof that it can."""


@backups.command("list")
@click.option("--local", is_flag=True, help="Do not ask the off-site remote.")
@common_options
def list_backups(invocation: Invocation, local: bool) -> None:
    """List the backups and the points, here and off-site. Exits 1 if either place is out of reach."""
    found, failures = [], []
    for target in invocation.targets:
        remote, chains = [], []
        try:
            remote = [] if local else offsite.copies(target, invocation.control)
            chains = [] if local else offsite_points.chains(target, invocation.control)
            catalog.require_disk(target)
        except MaintdError as error:
            failures.append(error)
        found.append((target, _describe(target, remote), _describe_points(target, chains)))

    def render(console: Console) -> None:
        for target, copies, points in found:
            also = " and off-site" if any(copy["offsite"] for copy in copies) else ""
            console.print(f"{target.name}: {units.count(len(copies), 'backup')} in {target.backup_dir}{also}")
            if copies:
                _print_copies(console, copies)
            else:
                console.print(hints.aimed("Take one with `maintd run-now backup`.", target))
            for kept in points:
                last = f"to {moments.written(kept['last_at'])}" if kept["last_at"] else "on"
                console.print(f"Points, {kept['place']}: from {moments.written(kept['first_at'])} {last}.")

    listed = [copy for _, copies, _ in found for copy in copies]
    invocation.emit({"backups": listed, "points": [kept for *_, points in found for kept in points]}, render)
    if failures:
        raise failures[0]


def _print_copies(console: Console, copies: list[dict[str, Any]]) -> None:
    """Where the columns would not fit, each takes two lines, so that no name is cut."""
    table = output.table("Name", "Taken", "Size", "State", "Where", "Host", "Rows", "Kept as", indent=2)
    lines = []
    for copy in copies:
        state = {True: "good", False: "BAD", None: "not fetched"}[copy["good"]]
        where = ", ".join(place for place, key in (("local", "file"), ("off-site", "offsite")) if copy[key])
        rows = ", ".join(f"{count:,} {noun}" for noun, count in (copy["counted"] or {}).items())
        about = (copy["name"], units.when(copy["created_at"]), units.size(copy["size_bytes"]), state)
        table.add_row(*about, where, copy["host"] or "", rows, copy["kept_as"])
        more = (f"kept as {copy['kept_as']}", where, copy["host"], rows)
        lines += ["  " + "  ".join(about), "    " + "; ".join(filter(None, more))]
    console.print(table if console.width >= _TABLE_WIDTH else "\n".join(lines))


def _describe(target: Target, remote: list[offsite.RemoteCopy]) -> list[dict[str, Any]]:
    """The local ones first, in the order in which `restore` would try them all."""
    elsewhere = {copy.name: copy for copy in remote}
    rotation = rotation_of(target)
    reasons = {copy.path: why for copy, why in rotation.keep} | {copy.path: "due to go" for copy in rotation.remove}
    here = [
        {
            "database": target.name,
            "name": copy.path.name,
            "file": str(copy.path),
            "created_at": copy.created_at,
            "size_bytes": copy.size_bytes,
            "good": copy.good,
            "problem": copy.problem,
            "rows": copy.manifest.rows if copy.manifest else None,
            "offsite": elsewhere.pop(copy.path.name, None) is not None,
            "host": copy.manifest.host if copy.manifest else None,
            "counted": _counted(copy.manifest) if copy.manifest else None,
            "kept_as": reasons.get(copy.path) or pins.reason(target, copy.path.name) or "inherited",
        }
        for copy in catalog.backups(target)
    ]
    unknown: dict[str, Any] = dict.fromkeys(("file", "good", "problem", "rows", "host", "counted"))
    unknown |= {"database": target.name, "offsite": True, "kept_as": "off-site only"}
    return here + [
        {"name": copy.name, "created_at": copy.created_at, "size_bytes": copy.size_bytes, **unknown}
        for copy in elsewhere.values()
    ]


def _counted(manifest: Manifest) -> dict[str, int]:
    """The tables that people care about, where those are known."""
    tables = apps.detect(Schema(manifest.schema)).counted
    return {table: manifest.rows.get(table, 0) for table in tables} or {"rows": sum(manifest.rows.values())}


def _describe_points(target: Target, remote: list[Chain]) -> list[dict[str, Any]]:
    """The remote's last point cannot be told without fetching it."""
    ranges: list[tuple[str, datetime, datetime | None]] = []
    if kept := timeline.log_of(target).kept():
        ranges.append(("local", kept[0].time, kept[1].time))
    if remote:
        ranges.append(("offsite", remote[-1].based_by, None))
    return [{"database": target.name, "place": place, "first_at": a, "last_at": z} for place, a, z in ranges]


@backups.command("verify")
@click.option("--offsite", "remote", is_flag=True, help="Also read every copy on the off-site remote.")
@click.option("--heal", is_flag=True, help="Replace a bad copy with its good twin from the other side.")
@click.option("--drill", is_flag=True, help="Also restore the newest backup in full, to a file that is thrown away.")
@common_options
def verify_backups(invocation: Invocation, remote: bool, heal: bool, drill: bool) -> None:
    """Check every backup, archive and point.

    Exits 1 if any is bad and stays so, or there is none.
    """
    if remote and not any(target.backup.offsite for target in invocation.targets):
        raise UsageError("There is no remote to read.", "Set backup.offsite, or leave out --offsite.")
    runs = []
    for target in invocation.targets:
        rest = verify.begin(target, invocation.control, offsite=remote, heal=heal, drill=drill)
        runs.append(runner.run(target, invocation.control, "verify", rest, must_exist=False))
    invocation.finish(runs)

"""backups list and backups verify."""

from datetime import datetime
from typing import Any

import click
from rich.console import Console

from maintd import runner, units
from maintd.backups import catalog, offsite, offsite_points, proof, timeline
from maintd.cli import output
from maintd.cli.common import Invocation, common_options
from maintd.config import moments
from maintd.config.settings import Target
from maintd.errors import MaintdError
from maintd.points import Chain


@click.group()
def backups() -> None:
    """What can be restored, and proof that it can."""


@backups.command("list")
@click.option("--local", is_flag=True, help="Do not ask the off-site remote.")
@common_options
def list_backups(invocation: Invocation, local: bool) -> None:
    """List the backups and the points, here and off-site. Exits 1 if the remote cannot be listed."""
    found, failures = [], []
    for target in invocation.targets:
        remote, chains = [], []
        try:
            remote = [] if local else offsite.copies(target, invocation.control)
            chains = [] if local else offsite_points.chains(target, invocation.control)
        except MaintdError as error:
            failures.append(error)
        found.append((target, _describe(target, remote), _describe_points(target, chains)))

    def render(console: Console) -> None:
        for target, copies, points in found:
            places = f"{target.backup_dir}{' and off-site' * any(copy['offsite'] for copy in copies)}"
            console.print(f"{target.name}: {units.count(len(copies), 'backup')} in {places}")
            table = output.table("Name", "Taken", "Size", "State", "Where", indent=2)
            for copy in copies:
                state = {True: "good", False: "BAD", None: "not fetched"}[copy["good"]]
                where = ", ".join(["local"] * bool(copy["file"]) + ["off-site"] * copy["offsite"])
                table.add_row(
                    copy["name"], units.when(copy["created_at"]), units.size(copy["size_bytes"]), state, where
                )
            console.print(table if copies else "Take one with `maintd run-now backup`.")
            for kept in points:
                last = f"to {moments.written(kept['last_at'])}" if kept["last_at"] else "on"
                console.print(f"Points, {kept['place']}: from {moments.written(kept['first_at'])} {last}.")

    listed = [copy for _, copies, _ in found for copy in copies]
    invocation.emit({"backups": listed, "points": [kept for *_, points in found for kept in points]}, render)
    if failures:
        raise failures[0]


def _describe(target: Target, remote: list[offsite.RemoteCopy]) -> list[dict[str, Any]]:
    """The local ones first, in the order in which `restore` would try them all."""
    elsewhere = {copy.name: copy for copy in remote}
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
        }
        for copy in catalog.backups(target)
    ]
    unknown = {"database": target.name, **dict.fromkeys(("file", "good", "problem", "rows")), "offsite": True}
    return here + [
        {"name": copy.name, "created_at": copy.created_at, "size_bytes": copy.size_bytes, **unknown}
        for copy in elsewhere.values()
    ]


def _describe_points(target: Target, remote: list[Chain]) -> list[dict[str, Any]]:
    """The remote's last point cannot be told without fetching it."""
    ranges: list[tuple[str, datetime, datetime | None]] = []
    if kept := timeline.log_of(target).kept():
        ranges.append(("local", kept[0].time, kept[1].time))
    if remote:
        ranges.append(("offsite", remote[-1].based_by, None))
    return [{"database": target.name, "place": place, "first_at": a, "last_at": z} for place, a, z in ranges]


@backups.command("verify")
@common_options
def verify_backups(invocation: Invocation) -> None:
    """Unpack and check every backup and archive, and read the points. Exits 1 if any is bad, or there is none."""
    control = invocation.control
    invocation.finish(
        [runner.attend(t, control, "verify", proof.of_everything, must_exist=False) for t in invocation.targets]
    )

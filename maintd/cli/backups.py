"""backups list and backups verify."""

from typing import Any

import click
from rich.console import Console
from rich.table import Table

from maintd import runner, units
from maintd.backups import catalog, verify
from maintd.backups.catalog import Backup
from maintd.cli.common import Invocation, common_options
from maintd.repair.restore import when


@click.group()
def backups() -> None:
    """What can be restored, and proof that it can."""


@backups.command("list")
@common_options
def list_backups(invocation: Invocation) -> None:
    """List the backups, newest first."""
    found = [(target, catalog.backups(target)) for target in invocation.targets]

    def render(console: Console) -> None:
        for target, copies in found:
            console.print(f"{target.name}: {units.count(len(copies), 'backup')} in {target.backup_dir}")
            table = Table("Name", "Taken", "Size", "State", box=None)
            for copy in copies:
                table.add_row(
                    copy.path.name, when(copy.created_at), units.size(copy.size_bytes), "good" if copy.good else "BAD"
                )
            console.print(table if copies else "Take one with `maintd run-now backup`.")

    invocation.emit({"backups": [_describe(target.name, copy) for target, copies in found for copy in copies]}, render)


def _describe(database: str, copy: Backup) -> dict[str, Any]:
    return {
        "database": database,
        "name": copy.path.name,
        "file": str(copy.path),
        "created_at": copy.created_at,
        "size_bytes": copy.size_bytes,
        "good": copy.good,
        "problem": copy.problem,
        "rows": copy.manifest.rows if copy.manifest else None,
    }


@backups.command("verify")
@common_options
def verify_backups(invocation: Invocation) -> None:
    """Unpack every backup and archive and check the database in it. Exits 1 if any is bad, or there is none."""
    control = invocation.control
    invocation.finish(
        [runner.attend(t, control, "verify", verify.every_copy, must_exist=False) for t in invocation.targets]
    )

"""`status --from REMOTE`: every machine and database that sends there."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import NoReturn

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from maintd.base import units
from maintd.base.clock import now
from maintd.cli import lost_machine, output
from maintd.cli.common import Invocation
from maintd.config import secrets
from maintd.config.settings import Access
from maintd.errors import Exit, UsageError
from maintd.jobs import reporting
from maintd.jobs.reporting import Report, Trouble
from maintd.model import Health
from maintd.report.problems import BACKUP_GRACE
from maintd.repository import encryption, remotes
from maintd.repository.stored import Stored
from maintd.restore import new_machine


class Heard(Struct, kw_only=True):
    machine: str | None
    """As `--host` takes it. None without the key."""
    database: str
    repository: str
    path: str | None
    last_heard_at: datetime | None
    silent: bool
    managed: bool = True
    encrypted: bool = False
    """No key at hand opens it, so only when it was last heard from is known."""
    health: Health | None = None
    size_bytes: int | None = None
    last_backup_at: datetime | None = None
    problems: list[Trouble] = []


def status(invocation: Invocation, typed: str, identity: Path | None) -> NoReturn:
    if invocation.databases:
        raise UsageError("--from shows every database that sends there.", "Leave --db out.")
    keys = encryption.read_identities(identity) if identity else ()
    address, access = lost_machine.address_of(typed), Access(keys)
    found = new_machine.repositories(address, access, invocation.control)
    if not found:
        raise UsageError(f"There is no backup of maintd's in {secrets.mask(address)}.", "Check the address.")
    if keys and all(one.locked for one in found) and (locked := found[0].locked):
        raise locked
    reports = new_machine.small_files(found, reporting.FILE, access, invocation.control)
    lines = [_heard(one, found, data) for one, data in zip(found, reports, strict=True)]
    lines.sort(key=lambda line: (line.machine or "", line.database))
    code = Exit.ATTENTION if any(line.silent or line.problems for line in lines) else Exit.OK
    invocation.emit({"databases": lines, "exit_code": code}, lambda console: _render(console, lines))
    invocation.exit(code)


def _heard(one: Stored, among: list[Stored], data: bytes | None) -> Heard:
    report: Report | None = reporting.decode(data) if data else None
    # The remote's times may be coarse. One in the future says nothing of when it was written.
    times = [at for at in (one.last_at, report.written_at if report else None) if at and at < now() + BACKUP_GRACE]
    last_at = max(times, default=None)
    patience = timedelta(seconds=report.longest_gap_s if report else units.DAY) + BACKUP_GRACE
    heard = Heard(
        machine=remotes.label(one, among) if one.identity else None,
        database=one.name,
        repository=one.key,
        path=one.identity.path if one.identity else None,
        last_heard_at=last_at,
        silent=last_at is None or now() - last_at > patience,
        encrypted=one.locked is not None,
    )
    if report and report.settings.own.get("managed") is False:
        heard.managed, heard.silent = False, False
    elif report:
        heard.health, heard.problems = report.health, report.problems
        heard.size_bytes, heard.last_backup_at = report.size_bytes, report.last_backup_at
    elif not one.locked and any(file.name == reporting.FILE for file in one.files):
        heard.problems = [Trouble("bad_report", "its report cannot be read")]
    return heard


def _render(console: Console, lines: list[Heard]) -> None:
    rows = output.table("machine", "database", "last heard from", "backup", "size", "state")
    for line in lines:
        rows.add_row(
            line.machine or "?",
            line.database if line.machine else line.repository,
            output.distance(line.last_heard_at) if line.last_heard_at else "unknown",
            output.distance(line.last_backup_at) if line.last_backup_at else "",
            units.size(line.size_bytes) if line.size_bytes else "",
            _state(line),
        )
    console.print(rows)
    if any(line.encrypted for line in lines):
        console.print("\nOf what is encrypted, --identity SHEET shows the machine and its problems too.")


def _state(line: Heard) -> Text:
    if troubles := [*(["silent"] if line.silent else []), *(problem.title for problem in line.problems)]:
        return Text("; ".join(troubles), "bold red")
    if line.encrypted or not line.managed:
        return Text("encrypted" if line.encrypted else "removed", "dim")
    return Text("no problems", "green") if line.size_bytes is not None else Text("sends no report", "yellow")

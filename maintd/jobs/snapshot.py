"""A snapshot's name, its removal, and what has changed since it was taken."""

import re
from datetime import timedelta

from maintd.base import clock, units
from maintd.config import values
from maintd.config.discovery.other_files import rules_for
from maintd.errors import NotHeldError, UsageError
from maintd.model import JobResult, Status
from maintd.past.counts import changes_since
from maintd.repository import file_lists
from maintd.repository.app_folder import listing
from maintd.repository.copy import BEFORE_UPGRADE, FILE_KINDS, LABEL_PATTERN, Label
from maintd.repository.repository import is_label
from maintd.repository.upgrades import own_tables
from maintd.restore.file_writing import Writing
from maintd.visit import Visit, confirm

_MAX_NAME_BYTES = 60
_LONGEST_KEEP_S = 1000 * 365 * units.DAY


def label_of(name: str, keep: str | None) -> Label:
    """`restore NAME` must be able to mean nothing else."""
    other = "Nothing was done. Choose another, such as before-v42."
    if not re.fullmatch(LABEL_PATTERN, name) or len(name.encode()) > _MAX_NAME_BYTES:
        rule = f"up to {_MAX_NAME_BYTES} letters, digits, dots, dashes and underscores"
        raise UsageError(
            f"{name!r} cannot be a snapshot's name: that has {rule}, and starts with no dot or dash.", other
        )
    if name == BEFORE_UPGRADE:
        raise UsageError(f"{name} is the name of the snapshots that maintd takes by itself.", other)
    if not is_label(name):
        raise UsageError(f"{name!r} cannot be a snapshot's name: it reads as a time, or as a file of maintd's.", other)
    try:
        keep_s = None if keep is None else values.retention(keep)
    except ValueError as error:
        raise UsageError(f"--keep {keep!r} {error}") from None
    if keep_s is None or keep_s > _LONGEST_KEEP_S:
        return Label(name)
    return Label(name, clock.now() + timedelta(seconds=keep_s))


def remove(visit: Visit, name: str, *, yes: bool) -> JobResult:
    """Let go of every snapshot of that name. `keep` then decides, here and on the remote."""
    repository = visit.repository
    named = [copy for copy in repository.known("backup") if copy.label == name and not copy.inherited]
    if not named:
        raise NotHeldError(f"{visit.target.name} has no snapshot {name}.", "`maintd backups list` shows them.")
    titles = " and ".join(copy.title for copy in named)
    confirm(visit, f"This removes {titles}.", yes)
    if visit.dry_run:
        return JobResult(summary=f"Would remove {titles}.")
    with repository.changing_notes() as noted:
        noted.released = sorted({*noted.released, *(copy.key for copy in named)})
    repository.tidy("backup", *FILE_KINDS)
    staying = repository.reasons(repository.local(), repository.observe())
    if reason := next((staying[copy] for copy in named if copy in staying), None):
        return JobResult(summary=f'{name} is no longer a snapshot. It stays for now, kept as "{reason}".')
    return JobResult(summary=f"Removed {titles}.")


def changes(visit: Visit, name: str) -> JobResult:
    """It only reads."""
    opened = visit.repository.pick(name, visit.scratch("snapshot.db"))
    counts = changes_since(visit, opened.plain) if visit.target.path.exists() else None
    if counts is None:
        summary = f"{visit.target.path} cannot be read now, so what has changed cannot be told."
        return JobResult(job="changes", status=Status.FAILED, summary=summary)
    before = {table.name: table.sql for table in own_tables(opened.schema.definitions)}
    after = {table.name: table.sql for table in own_tables(visit.layout().schema.definitions)}
    tables = {
        "added": sorted(after.keys() - before.keys()),
        "removed": sorted(before.keys() - after.keys()),
        "altered": sorted(table for table in before.keys() & after.keys() if before[table] != after[table]),
    }
    rows = {table: dict(+counted) for table, counted in counts.items() if +counted}
    said = [f"Tables {what}: {listing(names)}." for what, names in tables.items() if names]
    for table, counted in rows.items():
        said.append(f"Rows of {table}: {', '.join(f'{number:,} {what}' for what, number in sorted(counted.items()))}.")

    repository, changed_files = visit.repository, []
    if found := next(file_lists.up_to(repository, repository.local("files"), opened.copy), None):
        folder = rules_for(visit.target, opened.schema.definitions).folder
        going_back = Writing(visit, folder, found.entries, replacing=True)
        changed_files = [entry.name for entry in going_back.differing] + going_back.missing_names
    if changed_files:
        said.append(f"Files changed or removed: {listing(changed_files)}.")
    figures = {"tables": tables, "rows": rows, "files": len(changed_files)}
    return JobResult(job="changes", summary=" ".join(said) or "Nothing has changed.", figures=figures)

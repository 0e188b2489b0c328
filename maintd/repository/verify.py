"""Proof that a backup or archive can be restored."""

from contextlib import closing
from pathlib import Path

from maintd import copying
from maintd.base import units
from maintd.control import Control
from maintd.errors import BadCopyError, Exit, MaintdError, UsageError
from maintd.model import Figures, Finding, JobResult, Status
from maintd.repository import catalog, container, timeline
from maintd.repository.catalog import Backup
from maintd.repository.container import Manifest
from maintd.sqlite import integrity
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.faults import catching_damage
from maintd.visit import Visit


def inspect(plain: Path, control: Control) -> tuple[list[Finding], dict[str, int]]:
    """What is wrong with a plain copy and, if nothing is, the rows in each of its tables."""
    control.step("checking the copy")
    with closing(open_frozen(plain)) as copy:
        copy.set_progress_handler(control.stop.is_set, 10_000)
        findings = integrity.check(copy)
        return findings, {} if findings else copying.count_rows(copy)


def open_copy(path: Path, plain: Path, control: Control) -> Manifest:
    """Unpack to `plain`, and check the database that comes out."""
    manifest = container.unpack(path, plain, control)
    with catching_damage() as damage:
        findings, rows = inspect(plain, control)
    if damage:
        raise BadCopyError(f"{path} holds a damaged database: {damage}.")
    if findings:
        raise BadCopyError(f"{path} holds a damaged database: {findings[0]}.")
    if rows != manifest.rows:
        raise BadCopyError(f"{path} does not hold the rows that its manifest lists.")
    return manifest


def open_backup(backup: Backup, plain: Path, control: Control) -> Manifest:
    """As `open_copy`, and the verdict is remembered."""
    try:
        manifest = open_copy(backup.path, plain, control)
    except BadCopyError as error:
        backup.set_verdict(error.cause)
        raise
    backup.set_verdict(None)
    return manifest


def is_rotten(backup: Backup, control: Control) -> bool:
    """Reads every byte, and needs no room."""
    try:
        container.unpack(backup.path, None, control)
    except (FileNotFoundError, UsageError):  # rotated away meanwhile, or in a newer format
        return False
    except (BadCopyError, OSError):
        return True
    return False


def every_copy(visit: Visit) -> JobResult:
    catalog.require_disk(visit.target)
    backups, archives = catalog.backups(visit.target), catalog.backups(visit.target, "archive")
    if not (backups or timeline.log_of(visit.target).chains()):
        raise MaintdError(f"There is no backup in {visit.target.backup_dir}.", "Take one with `maintd run-now backup`.")
    bad, unmarked = {}, []
    for copy in (*backups, *archives):
        if problem := _problem(visit, copy):
            # An archive can have the name of the backup that it was made from.
            bad[f"archives/{copy.path.name}" if copy.path.name in bad else copy.path.name] = problem
            if not copy.mark.exists():
                unmarked.append(problem)
    figures: Figures = {"backups": len(backups), "archives": len(archives), "bad": bad}
    if unmarked:
        figures["troubles"] = {"verify": " ".join(unmarked[:3])}
    if bad:
        summary = f"{' '.join(bad.values())} Take a fresh backup with `maintd run-now backup`, and run `maintd doctor`."
        return JobResult(status=Status.FAILED, summary=summary, figures=figures, exit_code=Exit.FAILED)
    counts = f"{units.count(len(backups), 'backup')} and {units.count(len(archives), 'archive')}"
    return JobResult(summary=f"Unpacked and checked {counts}: all good.", figures=figures)


def _problem(visit: Visit, copy: Backup) -> str | None:
    plain = visit.scratch("verify.db")
    try:
        open_backup(copy, plain, visit.control)
    except (BadCopyError, UsageError) as error:
        return error.cause
    except OSError as error:  # it gets no mark: a share may come back, and rotation removes what is marked
        return f"{copy.path} could not be unpacked: {error.strerror}."
    return None

"""Choosing the copy that a store comes back from, and making a whole store of it."""

import shlex
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import structlog

from maintd.errors import BadCopyError, MaintdError, UsageError
from maintd.health import set_aside
from maintd.health.diagnose import diagnose
from maintd.model import Harm, SearchSettings
from maintd.repository import catalog, makers, provenance, sources, timeline
from maintd.repository.sources import Origin
from maintd.salvage import salvage
from maintd.salvage.hints import Hints
from maintd.search import mending, notes
from maintd.search.complete import complete
from maintd.sqlite import raw
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def origin(visit: Visit, wanted: Path | None, plain: Path) -> Origin | None:
    """The backup asked for, or else the best copy. The remote is asked only for what this machine lacks.

    To go back from a sound database is to go back to a backup. For any other, the least is lost with the last point.
    """
    if wanted and wanted.is_absolute() and visit.target.path.parent.is_dir() and wanted in set_aside.find(visit):
        return _salvaged(visit, wanted, plain)
    if visit.control.only_offsite and wanted is None:
        return _first_good(visit, sources.freshest(visit, ["offsite"]), plain)
    copies = sources.find(visit, "backup", wanted)
    if wanted is None:
        has_points = visit.target.backup.offsite or timeline.log_of(visit.target).chains()
        backup = None if has_points and _needs_its_last_point(visit) else _first_good(visit, copies, plain)
        return backup or (_first_good(visit, sources.freshest(visit), plain) if has_points else None)
    failure: MaintdError = UsageError(f"There is no backup {wanted}.", "`maintd backups list` shows them.")
    for copy in copies:
        try:
            return _open_backup(visit, copy, plain)
        except BadCopyError as error:
            failure = error
    raise failure


def refuse_if_anothers(visit: Visit, found: Origin) -> None:
    """For a copy that a person has named, before it replaces a database."""
    target, source, wanted = visit.target, found.source, visit.control.host
    if any(copy.path == found.path for copy in catalog.backups(target)):
        return
    if wanted and found.host and source and makers.fits((found.host, source), wanted):
        return
    if source is None:  # only its place says whose it is
        homes = (folder.parent for folder in found.path.parents if folder.name in ("backups", "state-snapshots"))
        source = str(home / target.path.name) if (home := next(homes, None)) and found.path.suffix != ".zip" else None
    if source and provenance.is_anothers(target, source):
        raise UsageError(
            f"{found.path.name} is a copy of {source}, and not of {target.path}. Nothing was changed.",
            "Choose its own database with --db, or unpack it with --to FILE and restore that file.",
        )


def _needs_its_last_point(visit: Visit) -> bool:
    if timeline.hold(visit.target):
        return True
    try:
        return not diagnose(visit, quick=False, agreement_check="done").healthy
    except UsageError:  # there is no database at that path
        return True
    finally:
        visit.reopen()


def newest(
    visit: Visit, plain: Path, *, also_the_applications: bool, offsite: bool = False, points: bool = False
) -> Origin | None:
    """The newest copy that passes its check. A remote that cannot be reached counts as empty."""

    def copies(*places: sources.Place) -> Iterable[sources.Copy]:
        return sources.freshest(visit, places) if points else sources.find(visit, "backup", places=places)

    places: list[sources.Place] = ["local", "application"] if also_the_applications else ["local"]
    found = _first_good(visit, copies(*places), plain)
    if found or not offsite:
        return found
    try:
        return _first_good(visit, copies("offsite"), plain)
    except MaintdError as error:
        visit.control.check()
        structlog.get_logger().warning("backup.unusable", file="off-site", reason=error.cause)
        return None


def _salvaged(visit: Visit, path: Path, plain: Path) -> Origin:
    def backup() -> Path | None:
        found = newest(visit, visit.scratch("backup.db"), also_the_applications=True)
        return found.plain if found else None

    raw.remove(plain)
    rejects = visit.scratch("rejected.jsonl")
    known, hints = visit.record.schema, Hints(visit.record.unreproducible, visit.record.breaches)
    report = salvage(path, plain, known=known, backup=backup, rejects=rejects, control=visit.control, hints=hints)
    if not report.lossless:
        repair = shlex.join(["maintd", "repair", "--allow-loss", "--db", str(path)])
        raise BadCopyError(f"{path} is damaged. {report.summary()}", f"Run `{repair}`, and then restore it.")
    written = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    wal = bool(visit.record.wal if report.wal is None else report.wal)
    return Origin(path, plain, written, Schema(report.schema), wal, search_settings=report.search_settings)


def _first_good(visit: Visit, copies: Iterable[sources.Copy], plain: Path) -> Origin | None:
    for copy in copies:
        try:
            return _open_backup(visit, copy, plain)
        except BadCopyError as error:
            structlog.get_logger().warning("backup.unusable", file=sources.name_of(copy), reason=error.cause)
    return None


def _open_backup(visit: Visit, copy: sources.Copy, plain: Path) -> Origin:
    found = sources.open_copy(visit, copy, plain)
    if found.kind != "backup":
        raise BadCopyError(
            f"{found.path} is an archive of pruned rows, not a backup.", "Use `maintd restore --session ID`."
        )
    return found


def make_whole(
    visit: Visit,
    plain: Path,
    schema: Schema,
    cuts_at_nul: bool | None = None,
    *,
    donor: Path | None = None,
    search_settings: SearchSettings | None = None,
) -> None:
    """Give a private copy its search indexes, views and triggers, and put it through the full check."""
    with visit.to_copy(plain) as copy:
        notes.assume_nul_rule(copy.record, cuts_at_nul)
        if search_settings:
            notes.take_settings(copy.record, search_settings)
        complete(copy, schema, donor)
        diagnosis = diagnose(copy, quick=False)
        only_derived = not any(finding.rows_affected for finding in diagnosis.findings)
        if diagnosis.harms == {Harm.SEARCH} and only_derived:  # the indexes that it came with, or was given, are bad
            mending.mend(copy, {finding.name for finding in diagnosis.findings})
            diagnosis = diagnose(copy, quick=False)
    if not diagnosis.healthy or diagnosis.quick:
        said = diagnosis.summary() or " ".join(diagnosis.notes)
        raise BadCopyError(f"The new store fails its check ({said}), so it was not used.")

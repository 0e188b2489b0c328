"""Choosing the copy that a store comes back from, and making a whole store of it."""

import shlex
from contextlib import suppress
from pathlib import Path

import structlog

from maintd import apps
from maintd.base.clock import now
from maintd.errors import BadCopyError, MaintdError, NotHeldError, UsageError
from maintd.health import preflight, set_aside
from maintd.health.diagnose import diagnose
from maintd.model import Harm, SearchSettings
from maintd.repository import identity, remotes, upgrades
from maintd.repository.copy import BEFORE_UPGRADE, of_file
from maintd.repository.opening import OpenedCopy
from maintd.salvage import salvage
from maintd.salvage.hints import Hints
from maintd.search import backfill, mending, notes
from maintd.search.complete import complete
from maintd.sqlite import raw
from maintd.sqlite.connection import value
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def origin(visit: Visit, wanted: str | None, plain: Path) -> OpenedCopy:
    """The copy that a time, a name or a file stands for. With none of those, the newest good state."""
    file = Path(wanted).expanduser().absolute() if wanted else None
    if file and visit.target.path.parent.is_dir() and file in set_aside.find(visit):
        return _salvaged(visit, file, plain)
    if wanted == BEFORE_UPGRADE:
        _notice_upgrade(visit)
    try:
        found = visit.repository.pick(wanted or "latest", plain)
    except NotHeldError as error:
        raise error if wanted else MaintdError(error.cause, "Name one: `maintd restore FILE`.") from None
    if found.is_archive:
        raise BadCopyError(
            f"{found.name} is an archive of pruned rows, not a backup.", "Use `maintd restore --session ID`."
        )
    return found


def _notice_upgrade(visit: Visit) -> None:
    """One that has come since the last copy, which no capture has seen."""
    with suppress(SqliteError, MaintdError):
        if visit.target.path.exists() and not preflight.look(visit):
            definitions = visit.layout().schema.definitions
            with visit.db.read() as reader:
                user_version = value(reader, "PRAGMA user_version")
            upgrades.notice(visit.repository, definitions, user_version, now())
    visit.reopen()


def refuse_if_anothers(visit: Visit, found: OpenedCopy) -> None:
    """For a file that a person has named, before it replaces a database."""
    if found.copy.kind != "file":
        return
    target, source, path = visit.target, found.source, found.copy.file
    if source is None:  # only its place says whose it is
        homes = (folder.parent for folder in path.parents if folder.name in ("backups", "state-snapshots"))
        source = str(home / target.path.name) if (home := next(homes, None)) and path.suffix != ".zip" else None
        owners = (said.path for folder in path.parents if (said := identity.read(folder)))
        source = next(owners, source)
    if source and remotes.is_another_database(target, source):
        raise UsageError(
            f"{path.name} is a copy of {source}, and not of {target.path}. Nothing was changed.",
            "Choose its own database with --db, or unpack it with --to FILE and restore that file.",
        )


def newest(visit: Visit, plain: Path, *, offsite: bool = False) -> OpenedCopy | None:
    """The newest copy that passes its check, the application's own included. A remote out of reach counts as empty."""
    repository, path = visit.repository, visit.target.path
    theirs = apps.of_file(path, visit.record.schema).own_backups(path)
    found = repository.first_good(repository.at(None, offsite=False, also=theirs), plain)
    if found or not offsite:
        return found
    try:
        return repository.first_good(repository.at(None), plain)
    except MaintdError as error:
        visit.control.check()
        structlog.get_logger().warning("backup.unusable", file="off-site", reason=error.cause)
        return None


def _salvaged(visit: Visit, path: Path, plain: Path) -> OpenedCopy:
    def backup() -> Path | None:
        found = newest(visit, visit.scratch("backup.db"))
        return found.plain if found else None

    raw.remove(plain)
    rejects = visit.scratch("rejected.jsonl")
    known, hints = visit.record.schema, Hints(visit.record.unreproducible, visit.record.breaches)
    report = salvage(path, plain, known=known, backup=backup, rejects=rejects, control=visit.control, hints=hints)
    if not report.lossless:
        repair = shlex.join(["maintd", "repair", "--allow-loss", "--db", str(path)])
        raise BadCopyError(f"{path} is damaged. {report.summary()}", f"Run `{repair}`, and then restore it.")
    wal = bool(visit.record.wal if report.wal is None else report.wal)
    return OpenedCopy(of_file(path), plain, Schema(report.schema), wal, search_settings=report.search_settings)


def make_whole(
    visit: Visit,
    plain: Path,
    schema: Schema,
    cuts_at_nul: bool | None = None,
    *,
    donor: Path | None = None,
    donor_is_sound: bool = False,
    later: bool = False,
    search_settings: SearchSettings | None = None,
) -> None:
    """Give a private copy its search indexes, views and triggers, and put it through the full check.

    `donor` and `later` are as for `complete`.
    """
    with visit.to_copy(plain) as copy:
        notes.assume_nul_rule(copy.record, cuts_at_nul)
        if search_settings:
            notes.take_settings(copy.record, search_settings)
        complete(copy, schema, donor, donor_is_sound=donor_is_sound, later=later)
        layout = copy.layout()
        has_nothing_to_compare = later and backfill.unfilled(layout) == layout.indexes
        diagnosis = diagnose(copy, quick=False, agreement_check="done" if has_nothing_to_compare else "always")
        only_derived = not any(finding.rows_affected for finding in diagnosis.findings)
        if diagnosis.harms == {Harm.SEARCH} and only_derived:  # the indexes that it came with, or was given, are bad
            mending.mend(copy, {finding.name for finding in diagnosis.findings})
            diagnosis = diagnose(copy, quick=False)
    if not diagnosis.healthy or diagnosis.quick:
        said = diagnosis.summary() or " ".join(diagnosis.notes)
        raise BadCopyError(f"The new store fails its check ({said}), so it was not used.")

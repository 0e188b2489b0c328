"""The copies that a store can come back from: our backups, and the application's own."""

import shutil
import zipfile
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import structlog

from maintd import files, profiles
from maintd.backups import catalog, offsite, verify
from maintd.errors import BadCopyError, UsageError
from maintd.health.diagnose import diagnose
from maintd.model import Harm
from maintd.search.complete import complete
from maintd.search.rebuild import rebuild
from maintd.sqlite import raw
from maintd.sqlite.connection import open_scratch, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


@dataclass(frozen=True)
class Origin:
    """A verified copy, unpacked."""

    path: Path
    plain: Path
    created_at: datetime
    schema: Schema
    wal: bool
    cuts_at_nul: bool | None = None


def newest(visit: Visit, plain: Path, *, also_the_applications: bool) -> Origin | None:
    """The newest copy that passes its check."""
    ours = [(backup.created_at, backup.path) for backup in catalog.backups(visit.target) if backup.good]
    theirs = profiles.every_own_backup(visit.target.path) if also_the_applications else []
    candidates = [path for _, path in ours]
    for path in reversed(theirs):  # ours keep their order, which does not depend on the clock
        newer = [at for at, (created_at, _) in enumerate(ours) if created_at >= _modified(path)]
        candidates.insert(candidates.index(ours[newer[-1]][1]) + 1 if newer else 0, path)
    for path in candidates:
        try:
            return unpack(visit, path, plain)
        except BadCopyError as error:
            structlog.get_logger().warning("backup.unusable", file=str(path), reason=error.cause)
    return None


def unpack(visit: Visit, path: Path, plain: Path) -> Origin:
    raw.remove(plain)
    if not (raw.Header.of(path).valid or (path.suffix == ".zip" and zipfile.is_zipfile(path))):
        listed = next((backup for backup in catalog.backups(visit.target) if backup.path == path), None)
        manifest = (
            verify.open_backup(listed, plain, visit.control) if listed else verify.open_copy(path, plain, visit.control)
        )
        if manifest.kind != "backup":
            raise BadCopyError(
                f"{path} is an archive of pruned rows, not a backup.", "Use `maintd restore --session ID`."
            )
        return Origin(path, plain, manifest.created_at, Schema(manifest.schema), manifest.wal, manifest.cuts_at_nul)
    try:
        with catching_damage() as damage:
            return _unpack_foreign(visit, path, plain)
        raise BadCopyError(f"{path} holds a damaged database: {damage}.")
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError):
        raise BadCopyError(f"{path} holds no readable {visit.target.path.name}.") from None


def _unpack_foreign(visit: Visit, path: Path, plain: Path) -> Origin:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo(visit.target.path.name)
            files.need_space(plain.parent, member.file_size, f"unpacking {path.name}")
            with archive.open(member) as source, files.create(plain) as file:
                shutil.copyfileobj(source, file, raw.CHUNK_BYTES)
    elif not raw.copy(path, plain, visit.control):
        raise BadCopyError(f"{path} is being written to.")
    wal = raw.Header.of(plain).wal
    with closing(open_scratch(plain)) as copy:
        value(copy, "PRAGMA journal_mode=DELETE")
        schema = Schema.read(copy)
    findings, rows = verify.inspect(plain, visit.control)
    if findings or not any(rows.values()):
        raise BadCopyError(f"{path} holds a damaged database: {findings[0] if findings else 'it is empty'}.")
    return Origin(path, plain, _modified(path), schema, wal)


def make_whole(
    visit: Visit, plain: Path, schema: Schema, cuts_at_nul: bool | None = None, *, donor: Path | None = None
) -> None:
    """Give a private copy its search indexes, views and triggers, and put it through the full check."""
    with visit.to_copy(plain) as copy:
        if copy.record.cuts_at_nul is None:
            copy.record.cuts_at_nul = cuts_at_nul
        complete(copy, schema, donor)
        diagnosis = diagnose(copy, quick=False)
        if diagnosis.harms == {Harm.SEARCH}:  # the indexes that it came with, or was given, are bad
            layout = copy.layout()
            rebuild(copy, layout, [i for i in layout.indexes if i.rebuildable and not i.off_limits], compact=False)
            diagnosis = diagnose(copy, quick=False)
    if not diagnosis.healthy or diagnosis.quick:
        said = diagnosis.summary() or " ".join(diagnosis.notes)
        raise BadCopyError(f"The new store fails its check ({said}), so it was not used.")


def _modified(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)


def origin(visit: Visit, wanted: Path | None, plain: Path) -> Origin | None:
    """The backup asked for, or the newest good one. The remote is asked only for what this machine lacks."""
    if wanted and wanted.is_absolute():
        return unpack(visit, wanted, plain)
    if not wanted and (local := newest(visit, plain, also_the_applications=False)):
        return local
    for copy in offsite.copies(visit.target, visit.control):
        if wanted is None or copy.name == str(wanted):
            try:
                return replace(unpack(visit, offsite.fetch(visit, copy), plain), path=Path(copy.name))
            except BadCopyError as error:
                if wanted:
                    raise
                structlog.get_logger().warning("backup.unusable", file=copy.name, reason=error.cause)
            finally:
                visit.scratch(copy.name).unlink(missing_ok=True)
    if wanted:
        raise UsageError(f"There is no backup {wanted}.", "`maintd backups list` shows them.")
    return None

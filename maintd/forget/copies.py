"""Rewriting backups, archives and raw copies. Each is replaced by one rename, once its replacement is proven."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import msgspec

from maintd.base import files
from maintd.config.settings import Target
from maintd.errors import MaintdError
from maintd.forget import places, plain
from maintd.forget.task import Task
from maintd.repository import catalog, container, offsite, raw_copies, sources
from maintd.repository.rclone import sha256_of
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen, open_scratch, open_writer, rows, value


def rewrite_packed(task: Task, copy: catalog.Backup | Path) -> bool:
    """False if it needs no change."""
    visit, path = task.visit, copy if isinstance(copy, Path) else copy.path
    origin = sources.open_copy(visit, copy, visit.scratch("copy.db"))
    manifest = container.read_manifest(path)
    # A copy made page by page has the free pages too, and what was deleted before it may be in those.
    row_by_row = manifest.kind == "archive" or bool(manifest.left_out)
    if row_by_row and not plain.may_hold(task, origin.plain):
        return False
    clean, counts = plain.without(task, origin.plain)
    if isinstance(copy, catalog.Backup):
        copy.note_rewritten(sha256_of(clean))
    container.pack(clean, path, msgspec.structs.replace(manifest, rows=counts), visit.control, like=visit.target.path)
    return True


def holds(task: Task, packed: Path) -> bool:
    """Whether it has rows that go."""
    origin, doomed = sources.open_copy(task.visit, packed, task.visit.scratch("copy.db")), task.erasure()
    with closing(open_frozen(origin.plain)) as copy:
        doomed.read(copy)
        return bool(doomed.count(copy))


def erase_local(task: Task, target: Target) -> None:
    for kind in offsite.KINDS:
        if catalog.folder(target, kind).exists():
            with task.trying(str(catalog.folder(target, kind))):
                catalog.clear_partials(target, kind)
        for copy in catalog.backups(target, kind):
            with task.trying(str(copy.path)):
                if rewrite_packed(task, copy):
                    task.rewritten.append(str(copy.path))
    shutil.rmtree(raw_copies.folder(target) / f".{target.key}{files.PARTIAL}", ignore_errors=True)
    for folder in places.raw_folders(target):
        file = folder / target.path.name
        ours = {files.partial_of(file), *(raw.sidecar(file, suffix) for suffix in ("", *raw.SIDECARS))}
        with task.trying(str(folder)):
            if raw.total_bytes(file):
                _rewrite_raw(task, file)
                task.rewritten.append(str(folder))
            if others := sorted(path.name for path in set(folder.iterdir()) - ours):
                raise MaintdError(f"maintd cannot tell whose text is in {', '.join(others)}.")


def _rewrite_raw(task: Task, file: Path) -> None:
    visit, status = task.visit, file.stat()
    origin = sources.open_copy(visit, file, visit.scratch("copy.db"))
    clean, _ = plain.without(task, origin.plain)
    if origin.wal:
        with closing(open_scratch(clean)) as copy:
            value(copy, "PRAGMA journal_mode=WAL")
    files.need_space(file.parent, files.size_of(clean), "the rewritten copy")
    _settle_logs(file)
    with files.publishing(file, like=visit.target.path) as partial:
        with clean.open("rb") as source, partial.open("wb") as out:
            while chunk := source.read(raw.CHUNK_BYTES):
                files.write_gently(out, chunk)
        if not raw.same(clean, partial):
            raise MaintdError("Its replacement came back from the disk changed, so it was left as it was.")
        os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))  # which dates the copy


def _settle_logs(file: Path) -> None:
    """They would be played over the new file. SQLite first moves them into the old one, safely against a kill."""
    if any(files.size_of(raw.sidecar(file, suffix)) for suffix in raw.LOGS):
        with closing(open_writer(file)) as copy:
            value(copy, "SELECT 1 FROM sqlite_master")
            if rows(copy, "PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise MaintdError("Another process is reading it.")
        files.sync(file)
    for suffix in raw.SIDECARS:
        raw.sidecar(file, suffix).unlink(missing_ok=True)
    files.sync(file.parent)

"""How each kind of copy is read and rewritten. Each is replaced by one rename, once its replacement is proven."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec

from maintd.base import files
from maintd.errors import BadCopyError, MaintdError
from maintd.forget import bundles, chains, plain, search
from maintd.forget.task import Reading, Task
from maintd.repository import bundle, container, opening
from maintd.repository.copy import FILE_KINDS, Copy
from maintd.repository.opening import OpenedCopy, open_copy
from maintd.sqlite import fts, raw
from maintd.sqlite.connection import open_scratch, open_writer, rows, value
from maintd.sqlite.faults import catching_damage

DELETE_IT = "Delete it once you can do without it."


@dataclass(frozen=True)
class Rewriter:
    """Each is given a copy that is on this disk: in a repository, or fetched to the work folder."""

    readings: Callable[[Task, Copy], Iterator[Reading]]
    """The application's rows in it."""
    rewrite: Callable[[Task, Copy], Copy | None]
    """Returns the copy that has taken its place, or None if it needs no change."""
    bundle: Callable[[Task, Copy], Path | None] = lambda _task, _copy: None
    """The bundle of the application's other files that it is, as a plain file to read."""


def _opened(task: Task, copy: Copy) -> OpenedCopy:
    visit = task.visit
    return open_copy(copy, visit.scratch("copy.db"), visit.target.path, visit.control)


def _read_whole(task: Task, copy: Copy) -> Iterator[Reading]:
    return plain.readings(_opened(task, copy).plain)


def _rewrite_container(task: Task, copy: Copy) -> Copy | None:
    opened = _opened(task, copy)
    manifest = container.read_manifest(copy.file)
    # A copy made page by page has the free pages too, and what was deleted before it may be in those.
    row_by_row = manifest.kind == "archive" or bool(manifest.left_out)
    if row_by_row and not plain.may_hold(task, opened.plain):
        return None
    clean, counts = plain.without(task, opened.plain)
    return _repack(task, copy, clean, counts)


def _repack(task: Task, copy: Copy, clean: Path, counts: dict[str, int]) -> Copy | None:
    manifest, sha256 = container.read_manifest(copy.file), files.sha256_of(clean)
    if sha256 == manifest.sha256:
        return None
    with task.repository.changing_notes(copy) as noted:
        noted.on(copy.key).rewritten = sha256
    manifest = msgspec.structs.replace(manifest, rows=counts)
    container.pack(clean, copy.file, manifest, task.visit.control, like=task.visit.target.path)
    return copy


def _unpacked_bundle(task: Task, copy: Copy) -> Path:
    return _opened(task, copy).plain


def _read_bundle(task: Task, copy: Copy) -> Iterator[Reading]:
    return bundles.readings(task, _unpacked_bundle(task, copy))


def _rewrite_bundle(task: Task, copy: Copy) -> Copy | None:
    clean = bundles.without(task, _unpacked_bundle(task, copy))
    return _repack(task, copy, clean, _checked_rows(task, clean)) if clean else None


def _checked_rows(task: Task, clean: Path) -> dict[str, int]:
    findings, counts = opening.inspect(clean, task.visit.control)
    if findings:
        raise MaintdError(f"Its replacement fails its check ({findings[0]}), so it was left as it was.")
    return counts


def _raw_bundle(task: Task, copy: Copy) -> Path | None:
    """What a restore has replaced."""
    return next(filter(bundle.is_bundle, copy.file.glob("[!.]*")), None) if copy.name.startswith("files") else None


def _raw_database(task: Task, copy: Copy) -> Path | None:
    """It has the name that the database had at the time."""
    if copy.name.startswith(("orphaned", "rejected", "reverted")):
        return None
    named = copy.file / task.visit.target.path.name
    others = (file for file in sorted(copy.file.glob("[!.]*")) if not file.name.endswith(raw.SIDECARS))
    return named if named.exists() else next(others, None)


def _open_raw(task: Task, file: Path) -> tuple[Path, bool]:
    """As one plain file, and whether it was in WAL mode. Unlike one that is to be restored, it may be empty."""
    folded, control = task.visit.scratch("copy.db"), task.visit.control
    raw.remove(folded)
    raw.copy(file, folded, control)
    wal = raw.Header.of(folded).wal
    with catching_damage(), closing(open_scratch(folded)) as copy:
        value(copy, "PRAGMA journal_mode=DELETE")
        if not opening.inspect(folded, control)[0]:
            return folded, wal
    raise BadCopyError(f"{file} is damaged, so a rewrite could lose rows of it.", DELETE_IT)


def _read_raw(task: Task, copy: Copy) -> Iterator[Reading]:
    if packed := _raw_bundle(task, copy):
        yield from bundles.readings(task, packed)
    elif (file := _raw_database(task, copy)) and raw.total_bytes(file):
        yield from plain.readings(_open_raw(task, file)[0])


def _rewrite_replaced_files(task: Task, packed: Path) -> bool:
    working = task.visit.scratch("copy.db")
    raw.remove(working)
    raw.copy(packed, working, task.visit.control)
    if clean := bundles.without(task, working):
        _checked_rows(task, clean)
        files.copy(clean, packed, like=task.visit.target.path)
    return bool(clean)


def _rewrite_raw(task: Task, copy: Copy) -> Copy | None:
    for partial in copy.file.glob(f".*{files.PARTIAL}"):
        partial.unlink()
    if packed := _raw_bundle(task, copy):
        return copy if _rewrite_replaced_files(task, packed) else None
    if copy.name.startswith("reverted"):  # only `undo` reads those rows, and it cannot go back past a forget
        task.repository.remove(copy)
        return copy
    database, changed = _raw_database(task, copy), False
    if database and raw.total_bytes(database):
        _rewrite_database(task, database)
        changed = True
    for file in sorted(copy.file.iterdir()):
        if file.suffix == ".jsonl":
            changed = _rewrite_rejected(task, file) or changed
        elif file != database:
            require_unrelated(task, file)
    return copy if changed else None


def require_unrelated(task: Task, file: Path) -> None:
    """Of a log without its database, which cannot be rewritten. No search finds a text among an index's pages."""
    if not files.size_of(file) or "-shm" in file.name:
        return
    if fts.describe(task.visit.layout().schema) or search.under(task, file, task.subject.hints):
        raise MaintdError(f"maintd cannot tell whose text is in {file.name}.", DELETE_IT)


def _rewrite_rejected(task: Task, file: Path) -> bool:
    changed, clean = False, task.visit.scratch("rejected.jsonl")
    with file.open("rb") as lines, clean.open("wb") as out:
        for line in lines:
            kept = task.subject.rejected_row(line)
            changed = changed or kept != line
            out.write(kept)
    if changed:
        files.copy(clean, file, like=task.visit.target.path)
    return changed


def _rewrite_database(task: Task, file: Path) -> None:
    status, (folded, wal) = file.stat(), _open_raw(task, file)
    clean, _ = plain.without(task, folded)
    plain.set_journal_mode(clean, wal=wal)
    files.need_space(file.parent, files.size_of(clean), "the rewritten copy")
    _settle_logs(file)
    with files.publishing(file, like=task.visit.target.path) as partial:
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


REWRITERS: dict[str, Rewriter] = {
    "backup": Rewriter(_read_whole, _rewrite_container),
    "archive": Rewriter(_read_whole, _rewrite_container),
    "points": Rewriter(chains.readings, chains.rewrite),
    "raw": Rewriter(_read_raw, _rewrite_raw, _raw_bundle),
    **dict.fromkeys(FILE_KINDS, Rewriter(_read_bundle, _rewrite_bundle, _unpacked_bundle)),
}


def of(copy: Copy) -> Rewriter:
    if copy.kind not in REWRITERS:
        raise MaintdError(f"maintd cannot rewrite a copy of the kind {copy.kind}.", DELETE_IT)
    return REWRITERS[copy.kind]


def in_files(task: Task, copy: Copy, needles: Collection[bytes]) -> dict[str, set[bytes]]:
    """The needles in each of the application's other files that it holds."""
    packed = of(copy).bundle(task, copy) if needles else None
    return bundles.found(task, packed, needles) if packed else {}


def has_proof(task: Task, copy: Copy) -> bool:
    proofs = task.subject.proofs
    return bool(search.under(task, copy.file, proofs) or in_files(task, copy, proofs))

"""Doing without a VACUUM, which the running application would notice.

What forget deletes is zeroed as it goes. But the application may have left older versions in the free pages, which are
zeroed here, and in the gaps of pages that are in use, which only a VACUUM reaches. So those are searched.
"""

from collections.abc import Iterator
from pathlib import Path

from maintd import copying, gate
from maintd.base import files, workfiles
from maintd.forget.task import Task
from maintd.health import moment
from maintd.jobs import vacuum
from maintd.sqlite import raw, wiping
from maintd.sqlite.connection import value
from maintd.sqlite.database import AUTO_VACUUM_INCREMENTAL
from maintd.sqlite.schema import OURS
from maintd.visit import Visit

_PIECE_BYTES = 8
_MOST_PIECES = 500_000
_FILLER = f"{OURS}zeros"
_LARGEST_BLOB_BYTES = 100_000_000


def clear_gently(task: Task) -> bool:
    """Whether no byte that is out of use has a piece of the text afterwards."""
    visit, texts = task.visit, task.subject.texts
    if texts is None:
        return False
    snapshot = visit.scratch("snapshot.db")
    try:
        copying.copy_pages(visit.db, snapshot)
        # Nothing shows whose words the pages of a search index have.
        if any(page.is_free and any(map(_folded, page.pieces)) for page in wiping.unused(snapshot, visit.control)):
            if not _zero_free_pages(visit):
                return False
            raw.remove(snapshot)
            copying.copy_pages(visit.db, snapshot)
        return not _pieces_left(visit, snapshot, _pieces_of(texts))
    finally:
        workfiles.discard(snapshot)


def _zero_free_pages(visit: Visit) -> bool:
    """A table takes them all and is dropped again. The schema is then as it was, and so keeps its version."""
    space, limit_s = vacuum.Space.of(visit), visit.target.vacuum.max_stall_s
    visit.db.wiping = True
    if space.auto_vacuum == AUTO_VACUUM_INCREMENTAL:
        vacuum.run(visit)
        return True
    if space.auto_vacuum != vacuum.AUTO_VACUUM_NONE or space.free_bytes / moment.BYTES_PER_S > limit_s:
        return False
    files.need_space(visit.target.path.parent, 2 * space.free_bytes, "zeroing the free pages")
    visit.control.step("zeroing the free pages")
    with gate.writing(visit, "shrink"), visit.db.slice() as writer:
        version, page_size = value(writer, "PRAGMA schema_version"), value(writer, "PRAGMA page_size")
        writer.execute(f"CREATE TABLE {_FILLER} (zeros)")
        while free_pages := value(writer, "PRAGMA freelist_count"):
            size_bytes = min(free_pages * (page_size - 4), _LARGEST_BLOB_BYTES)
            writer.execute(f"INSERT INTO {_FILLER} VALUES (zeroblob(?))", (size_bytes,))
        writer.execute(f"DROP TABLE {_FILLER}; PRAGMA schema_version={version}")
    visit.reopen()
    return True


def _pieces_left(visit: Visit, snapshot: Path, pieces: set[int]) -> set[int]:
    """One that the rows which stay have too gives nothing away."""
    left: set[int] = set()
    for page in wiping.unused(snapshot, visit.control):
        left.update(*map(pieces.intersection, _windows(_folded(b"".join(page.pieces)))))
    if left:
        wiping.wipe_unused(snapshot, visit.control)
        for chunk in raw.chunks(snapshot):
            visit.control.check()
            left.difference_update(*_windows(_folded(chunk)))
            if not left:
                break
    return left


def _pieces_of(texts: list[bytes]) -> set[int]:
    """Every one, or of a long conversation one in every few bytes."""
    step = sum(map(len, texts)) // _MOST_PIECES + 1
    return {piece for text in texts for window in _windows(_folded(text)) for piece in window[::step]}


def _folded(data: bytes) -> bytes:
    """A search index has words in lower case, and UTF-16 has zeros among them."""
    return data.replace(b"\0", b"").lower()


def _windows(data: bytes) -> Iterator[memoryview]:
    """Between them they have the eight bytes at every offset, as numbers."""
    for start in range(min(_PIECE_BYTES, len(data) - _PIECE_BYTES + 1)):
        count = (len(data) - start) // _PIECE_BYTES
        yield memoryview(data)[start : start + count * _PIECE_BYTES].cast("Q")

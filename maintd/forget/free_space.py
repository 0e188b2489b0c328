"""Doing the work of a VACUUM without a change of schema, which the running application would notice.

What forget deletes is zeroed as it goes. But older versions may lie in the free pages, and in the gaps of pages that
are in use. With `secure_delete` SQLite zeroes each page that it frees, so a table is emptied and filled again, and the
free pages are taken and given back. In a large database, a search says for which tables that is needed.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from maintd import copying, gate
from maintd.apps.permits import Operation, Permits
from maintd.base import files, workfiles
from maintd.forget.replacing import tables_with_text
from maintd.health import moment
from maintd.jobs import vacuum
from maintd.sqlite import raw, wiping
from maintd.sqlite.connection import Connection, column, open_frozen, quote, rows, value, without_triggers
from maintd.sqlite.database import AUTO_VACUUM_INCREMENTAL
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import OURS, Schema, Shape, name_list
from maintd.visit import Visit

SMALL_BYTES = 10_000_000
"""Up to this size every table is written afresh, which needs no search."""
_COST_OF_ROWS = 3
"""Against that of a VACUUM."""
_PIECE_BYTES = 8
_FEW_POINTERS_BYTES = 32
_MOST_PIECES = 500_000
_ASIDE = f"{OURS}aside"
_LARGEST_BLOB_BYTES = 100_000_000


@dataclass(frozen=True)
class _Work:
    tables: list[str]
    size_bytes: int
    """Theirs, with their indexes."""
    zeroes_free_pages: bool


def clear_gently(visit: Visit, texts: list[bytes] | None) -> bool:
    """Says whether it has been done. `texts` are all that must go, if that is known."""
    visit.db.wiping = True
    if vacuum.Space.of(visit).auto_vacuum == AUTO_VACUUM_INCREMENTAL:
        vacuum.run(visit)
    space = vacuum.Space.of(visit)
    if texts is None or space.used_bytes + space.free_bytes <= SMALL_BYTES:
        with visit.db.read() as reader:
            work = _Work(list(_owners(reader, "table")), space.used_bytes, zeroes_free_pages=True)
    else:
        work = _needed(visit, _pieces_of(texts))
    if not (work.tables or work.zeroes_free_pages):
        return True
    free_bytes = space.free_bytes if work.zeroes_free_pages else 0
    stall_s = (_COST_OF_ROWS * work.size_bytes + free_bytes) / moment.BYTES_PER_S
    if stall_s > visit.target.vacuum.max_stall_s or Permits(visit.layout()).refusal(Operation.COPY_ROWS):
        return False
    files.need_space(visit.target.path.parent, 2 * (work.size_bytes + free_bytes), "clearing the free space")
    try:
        with Catching(Fault.CONSTRAINT, Fault.UNSUPPORTED) as refusal:
            _carry_out(visit, work)
    finally:
        visit.reopen()
    return not refusal


def _owners(connection: Connection, *kinds: str) -> dict[str, str]:
    """The table of each b-tree of these kinds."""
    trees = rows(connection, "SELECT type, name, tbl_name FROM sqlite_master WHERE rootpage")
    return {name: name if kind == "table" else table for kind, name, table in trees if kind in kinds}


def _carry_out(visit: Visit, work: _Work) -> None:
    """In one transaction, or the application could carry old bytes from one table to another that is done."""
    db = visit.db
    db.wiping = True
    visit.control.step("clearing the free space")
    with gate.writing(visit, "vacuum"), db.writer() as writer:
        rows(writer, "PRAGMA foreign_keys=OFF; PRAGMA ignore_check_constraints=ON")
        with db.slice(), db.stalling(writer, "Clearing it", db.max_stall_s), without_triggers(writer):
            if work.zeroes_free_pages:
                _zero_free_pages(writer)
            # Inserting a row can move its table's sequence, so that is put back last.
            counted = "sqlite_sequence" in _owners(writer, "table")
            sequences = rows(writer, "SELECT rowid, name, seq FROM sqlite_sequence") if counted else []
            for table in work.tables:
                _write_afresh(writer, table)
            if counted:
                writer.execute("DELETE FROM sqlite_sequence")
                writer.executemany("INSERT INTO sqlite_sequence (rowid, name, seq) VALUES (?, ?, ?)", sequences)


def _zero_free_pages(writer: Connection) -> None:
    """A table takes them all and is dropped again. The schema is then as it was, and so keeps its version."""
    version, page_size = value(writer, "PRAGMA schema_version"), value(writer, "PRAGMA page_size")
    writer.execute(f"CREATE TABLE main.{_ASIDE} (zeros)")
    while free_pages := value(writer, "PRAGMA freelist_count"):
        size_bytes = min(free_pages * (page_size - 4), _LARGEST_BLOB_BYTES)
        writer.execute(f"INSERT INTO main.{_ASIDE} VALUES (zeroblob(?))", (size_bytes,))
    writer.execute(f"DROP TABLE main.{_ASIDE}; PRAGMA schema_version={version}")


def _write_afresh(writer: Connection, table: str) -> None:
    """Each row keeps its rowid, and its values never pass through Python or a column with a type."""
    names, name = Shape.of(writer, table).everything, f"main.{quote(table)}"
    writer.execute(f"CREATE TABLE temp.{_ASIDE} ({', '.join(f'c{at}' for at in range(len(names)))})")
    writer.execute(f"INSERT INTO temp.{_ASIDE} SELECT {name_list(names)} FROM {name} NOT INDEXED")
    writer.execute(f"DELETE FROM {name}")
    writer.execute(f"INSERT OR ABORT INTO {name} ({name_list(names)}) SELECT * FROM temp.{_ASIDE}")
    writer.execute(f"DROP TABLE temp.{_ASIDE}")


def _needed(visit: Visit, pieces: set[int]) -> _Work:
    snapshot = visit.scratch("snapshot.db")
    try:
        copying.copy_pages(visit.db, snapshot)
        by_tree: dict[str, set[int]] = defaultdict(set)
        with closing(open_frozen(snapshot)) as copy:
            schema = Schema.read(copy)
        of_words = {table.name for table in schema.tables} - set(tables_with_text(schema))
        written: set[str | None] = set()  # nothing shows whose words a search index had in these, or a free page
        for page in wiping.unused(snapshot, visit.control):
            unused = _folded(b"".join(page.pieces))
            if page.tree:
                by_tree[page.tree].update(*map(pieces.intersection, _windows(unused)))
            if (page.tree is None or page.tree in of_words) and _may_have_words(page, unused):
                written.add(page.tree)
        telling = _not_in_rows(visit, snapshot, set[int]().union(*by_tree.values()))
        with closing(open_frozen(snapshot)) as copy:
            owners = _owners(copy, "table", "index")
            tables = sorted(
                {owners.get(tree, tree) for tree, found in by_tree.items() if found & telling or tree in written}
            )
            copy.execute("CREATE VIRTUAL TABLE temp.sizes USING dbstat(main, 1)")
            query = "SELECT pgsize FROM temp.sizes WHERE name = ?"
            sizes = [size for tree, table in owners.items() if table in tables for size in column(copy, query, tree)]
        return _Work([table for table in tables if table in owners], sum(sizes), None in written)
    finally:
        workfiles.discard(snapshot)


def _may_have_words(page: wiping.Unused, unused: bytes) -> bool:
    """Old pointers are none: those to a few cells, or those to free pages, whose first byte is zero."""
    start = page.spans[0][0]
    if page.tree is None and start and not any(page.data[start::4]):
        return False
    return len(unused) > _FEW_POINTERS_BYTES or bool(re.search(rb"[a-z0-9]{3}", unused))


def _not_in_rows(visit: Visit, snapshot: Path, pieces: set[int]) -> set[int]:
    """One that the rows which stay have too gives nothing away."""
    if pieces:
        wiping.wipe_unused(snapshot, visit.control)
        for chunk in raw.chunks(snapshot):
            visit.control.check()
            pieces.difference_update(*_windows(_folded(chunk)))
            if not pieces:
                break
    return pieces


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

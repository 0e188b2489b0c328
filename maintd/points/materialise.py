"""Making a plain SQLite file of a point, in the shape of a slim backup."""

import errno
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, BinaryIO

from maintd.base import files
from maintd.control import Control
from maintd.errors import NoSpaceError
from maintd.points.chain import Point, replay
from maintd.points.facts import MASTER, Facts, Header
from maintd.points.frames import ROWID
from maintd.sqlite import faults, raw, standins
from maintd.sqlite.connection import Connection, cap_growth, open_scratch, quote, rows, transaction, value
from maintd.sqlite.pages import record
from maintd.sqlite.pages.master import ENCODINGS
from maintd.sqlite.pages.record import pack_varint
from maintd.sqlite.pagewriter import LARGEST_ROOT, PageWriter, first_page
from maintd.sqlite.schema import OURS, surgery

_LENGTH_BYTES = 4
_PROGRESS_ENTRIES = 1_000
_PROGRESS_OPS = 10_000
_SIX_BYTE_INTEGER = 5
_INCREMENTAL = 2


def materialise(point: Point, out: Path, control: Control, *, like: Path | None = None) -> Facts:
    """Create `out`, which must not exist: private, owned like `like` or its folder, and in rollback-journal mode.

    It has all but the search indexes in `left_out`, which `search.complete` adds given `Schema(facts.schema)`.
    It is not flushed, and an error removes it. For a while its folder holds the rows a second time.
    """
    file = files.create(out, like)
    try:
        with file, tempfile.TemporaryFile(dir=out.parent) as scratch:
            spill = Spill(scratch, out.parent, control)
            control.step("reading the points")
            facts, trees = replay(point, spill.put, control)
            control.step("writing the rows", sum(facts.entries.values()))
            unfilled = write_trees(file, out.parent, facts, trees, spill)
        control.step("indexing", len(unfilled))
        _fill_indexes(out, unfilled, control)
    except BaseException as error:
        raw.remove(out)
        if isinstance(error, faults.SqliteError):
            raise faults.explain(error, out) from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpaceError(f"The disk filled up while writing {out}.", "Free some space and try again.") from None
        raise
    return facts


class Spill:
    """Entries wait on disk while the deltas are folded. An entry's token is its offset."""

    def __init__(self, file: IO[bytes], folder: Path, control: Control) -> None:
        self._file = file
        self._folder = folder
        self._control = control
        self._size = self._checked_size = 0
        self._reading = False

    def put(self, entries: list[bytes]) -> bytes:
        offsets = array("Q")
        if self._reading:  # a seek flushes
            self._file.seek(self._size)
            self._reading = False
        for entry in entries:
            if self._size + len(entry) > self._checked_size:
                files.need_space(self._folder, len(entry) + files.FLUSH_BYTES, "the restored database")
                self._checked_size = self._size + len(entry) + files.FLUSH_BYTES
            offsets.append(self._size)
            self._size += self._file.write(len(entry).to_bytes(_LENGTH_BYTES)) + self._file.write(entry)
        return offsets.tobytes()

    def get(self, tokens: bytearray) -> Iterator[bytes]:
        offsets = memoryview(tokens).cast("Q")
        for start in range(0, len(offsets), _PROGRESS_ENTRIES):
            batch = offsets[start : start + _PROGRESS_ENTRIES]
            yield from map(self.at, batch)
            self._control.advance(len(batch))

    def at(self, offset: int) -> bytes:
        self._reading = True
        self._file.seek(offset)
        return self._file.read(int.from_bytes(self._file.read(_LENGTH_BYTES)))


def write_trees(file: BinaryIO, folder: Path, facts: Facts, trees: dict[str, bytearray], spill: Spill) -> list[str]:
    """Into an empty file. Returns the names of the indexes that it left empty."""
    file.write(header_page(facts.header))
    writer = PageWriter(file, folder)
    omitted = set(facts.omitted)
    roots = write_master(
        writer,
        spill.get(trees[MASTER]),
        facts.header.encoding,
        add_root=lambda name: writer.add_root(is_table=facts.trees.get(name, False)),
        is_omitted=lambda rowid, name, table: rowid in omitted,
    )
    for tree, number in roots.items():
        entries = spill.get(trees.get(tree, bytearray()))
        if facts.trees.get(tree):
            writer.fill_table(number, table_rows(entries))
        else:
            writer.fill_index(number, entries)
    writer.finish()
    return [name for name in roots if name not in facts.trees]


def write_master(
    writer: PageWriter,
    entries: Iterable[bytes],
    encoding: str,
    add_root: Callable[[str], int],
    is_omitted: Callable[[int, str, str], bool],
) -> dict[str, int]:
    """Fill `sqlite_master`, and return the new root pages. `is_omitted` is given a row's rowid, name and table."""
    master, roots = [], {}
    for entry in entries:
        row = record.decode(entry[ROWID.size :], len(entry) - ROWID.size)
        assert row
        name, table = (text.decode(encoding, "replace") if isinstance(text, bytes) else "" for text in row.values[1:3])
        if is_omitted(ROWID.unpack_from(entry)[0], name, table):
            continue
        if row.values[3]:
            roots[name] = add_root(name)
            entry = entry[: ROWID.size] + _master_record(row, roots[name])
        master.append(entry)
    writer.fill_table(1, table_rows(master))
    return roots


def table_rows(entries: Iterable[bytes]) -> Iterator[tuple[int, memoryview]]:
    return ((ROWID.unpack_from(entry)[0], memoryview(entry)[ROWID.size :]) for entry in entries)


def header_page(header: Header) -> bytes:
    fields = {
        24: 1,  # the change counter, which must equal that at 92 for the page count to hold
        40: 1,  # the schema cookie
        44: header.schema_format,
        LARGEST_ROOT: bool(header.auto_vacuum),
        56: ENCODINGS.index(header.encoding) + 1,
        60: header.user_version,
        64: header.auto_vacuum == _INCREMENTAL,
        68: header.application_id,
        92: 1,
    }
    return first_page(header.page_size, header.page_size - header.reserved_bytes, fields)


def _master_record(row: record.Record, root: int) -> bytes:
    """A row of `sqlite_master` with another root page. Its texts keep their bytes."""
    serials, body = b"", b""
    for field in (*row.values[:3], root, *row.values[4:]):
        if isinstance(field, bytes):
            serials += pack_varint(2 * len(field) + 13)
            body += field
        elif field is None:
            serials += pack_varint(0)
        else:
            serials += pack_varint(_SIX_BYTE_INTEGER)
            body += root.to_bytes(6)
    return pack_varint(1 + len(serials)) + serials + body


def _fill_indexes(path: Path, names: list[str], control: Control) -> None:
    with closing(open_scratch(path)) as copy:
        cap_growth(copy, path)
        copy.set_progress_handler(control.stop.is_set, _PROGRESS_OPS)
        for name in names:
            fill_index(copy, name)
            control.advance(1)


def fill_index(copy: Connection, name: str) -> None:
    """One that a point leaves empty. It compares only bytes, but its table may name the application's collations."""
    standins.lend_collations(copy)
    try:
        copy.execute(f"REINDEX main.{quote(name)}")
    except faults.SqliteError as error:
        if faults.classify(error) is not faults.Fault.CONSTRAINT:
            raise
        _fill_despite_duplicates(copy, name)


def _fill_despite_duplicates(copy: Connection, name: str) -> None:
    """The source had rows that break this UNIQUE index, so it gets the b-tree of an index that is not unique."""
    table = value(copy, "SELECT tbl_name FROM sqlite_master WHERE type = 'index' AND name = ?", name)
    keys = [
        f"{quote(column)} COLLATE {collation} {'DESC' if descending else 'ASC'}"
        for _, _, column, descending, collation, is_key in rows(copy, f"PRAGMA index_xinfo({quote(name)})")
        if is_key
    ]
    stand_in, chosen = f"{OURS}stand_in", "WHERE type = 'index' AND name IN (?1, ?2)"
    copy.execute(f"CREATE INDEX {stand_in} ON {quote(table)} ({', '.join(keys)})")
    both = value(copy, f"SELECT sum(rootpage) FROM sqlite_master {chosen}", name, stand_in)
    with transaction(copy), surgery(copy):
        copy.execute(f"UPDATE sqlite_master SET rootpage = ?3 - rootpage {chosen}", (name, stand_in, both))
    copy.execute(f"DROP INDEX {stand_in}")

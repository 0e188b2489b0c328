"""A database whose b-trees are written only as far as SQLite reads them.

A page that stands for many entries becomes an interior page whose children stand for a quarter each. So the leaves of
one tree lie at different depths, which only an integrity check minds. The files have no name, and end with the process.
"""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import apsw

from maintd.base import files
from maintd.sqlite import standins
from maintd.sqlite.connection import Connection
from maintd.sqlite.pagewriter import PageWriter

PAGE_BYTES = 65_536
_OUR_PAGES = 2**30
"""The size that SQLite is told. Pages that it adds come after these, and go to a file of their own."""
_OUR_BYTES = _OUR_PAGES * PAGE_BYTES
_CHILDREN = 4
"""Any three index entries fit on a page."""
_PIECE_BYTES = 1_000_000
"""About so much of a tree is written at once."""
_LEAST_PIECE = 2 * _CHILDREN


@dataclass(frozen=True)
class Tree:
    has_rowids: bool
    count: int
    mean_entry_bytes: int
    entries: Callable[[int, int], Iterator[tuple[int, bytes | memoryview]]]
    """From one position up to another: each entry's rowid, or 0, and its record."""


class OnDemandDatabase:
    """Give it page 1, add every root, fill `sqlite_master` through `writer`, and then connect."""

    def __init__(self, folder: Path, first_page: bytes) -> None:
        self._folder = folder
        self._stack = ExitStack()
        ours = self._stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115 (until `close`)
        self._added = self._stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        ours.write(first_page)
        self.writer = PageWriter(ours, folder)
        self.writer.state_page_count(_OUR_PAGES)
        self._ours = ours
        self._pending: dict[int, tuple[Tree, int, int]] = {}
        self._absent: dict[int, str] = {}
        self.missed: set[str] = set()
        """The absent trees that SQLite has tried to read. It found them damaged, and so took no row from them."""
        self._name = f"maintd-{uuid.uuid4().hex}"
        self._stack.callback(_FileSystem(self._name, self).unregister)

    def close(self) -> None:
        self._stack.close()

    def add_root(self, name: str, tree: Tree | None) -> int:
        """Without a tree it is absent."""
        number = self.writer.allocate()
        if tree is None:
            self._absent[number] = name
        else:
            self._pending[number] = (tree, 0, tree.count)
        return number

    def make_empty(self, index: str) -> None:
        """Turn an absent index into an empty one. Fill it before anything else connects."""
        number = next(number for number, name in self._absent.items() if name == index)
        del self._absent[number]
        self.writer.fill_index(number, [])

    def connect(self, *, writable: bool = False) -> Connection:
        """Nothing is locked, so close each connection before opening the next."""
        flags = apsw.SQLITE_OPEN_READWRITE if writable else apsw.SQLITE_OPEN_READONLY
        connection = Connection(f"/{self._name}", flags=flags, vfs=self._name)
        standins.lend_collations(connection)
        if writable:
            connection.execute("PRAGMA journal_mode=MEMORY").fetchall()
        return connection

    def read(self, amount: int, offset: int) -> bytes:
        number = offset // PAGE_BYTES + 1
        if number in self._absent:
            self.missed.add(self._absent[number])
            return bytes(amount)
        if number in self._pending:
            self._write_page(number, *self._pending[number])
            del self._pending[number]
        descriptor, offset = self._place(offset)
        return os.pread(descriptor, amount, offset).ljust(amount, b"\0")

    def write(self, data: bytes, offset: int) -> None:
        if offset % files.FLUSH_BYTES < PAGE_BYTES:
            files.need_space(self._folder, files.FLUSH_BYTES, "an index")
        descriptor, offset = self._place(offset)
        if os.pwrite(descriptor, data, offset) < len(data):
            raise apsw.FullError

    def size_bytes(self) -> int:
        return _OUR_BYTES + os.fstat(self._added.fileno()).st_size

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._added.fileno(), size_bytes - _OUR_BYTES)

    def _place(self, offset: int) -> tuple[int, int]:
        if offset < _OUR_BYTES:
            return self._ours.fileno(), offset
        return self._added.fileno(), offset - _OUR_BYTES

    def _write_page(self, number: int, tree: Tree, start: int, end: int) -> None:
        count = end - start
        if count > _LEAST_PIECE and count * tree.mean_entry_bytes > _PIECE_BYTES:
            self._divide(number, tree, start, end)
        elif tree.has_rowids:
            self.writer.fill_table(number, tree.entries(start, end))
        else:
            self.writer.fill_index(number, (record for _, record in tree.entries(start, end)))

    def _divide(self, number: int, tree: Tree, start: int, end: int) -> None:
        """The last entry of each part but the last divides it from the next. In an index it leaves its part."""
        bounds = [start + (end - start) * part // _CHILDREN for part in range(_CHILDREN + 1)]
        children = []
        dividers: list[tuple[int, bytes | memoryview]] = []
        for low, high in pairwise(bounds):
            has_divider = high != end
            if has_divider:
                dividers += tree.entries(high - 1, high)
            children.append(self.writer.allocate())
            self._pending[children[-1]] = (tree, low, high - 1 if has_divider and not tree.has_rowids else high)
        self.writer.write_interior(number, children, dividers, is_table=tree.has_rowids)


class _File:
    """The methods that SQLite calls on a database that no other process sees."""

    def __init__(self, database: OnDemandDatabase) -> None:
        self.xRead = database.read
        self.xWrite = database.write
        self.xFileSize = database.size_bytes
        self.xTruncate = database.truncate

    def xFileControl(self, operation: int, pointer: int) -> bool:
        return False

    def xCheckReservedLock(self) -> bool:
        return False

    def xDeviceCharacteristics(self) -> int:
        return 0

    def xSectorSize(self) -> int:
        return PAGE_BYTES

    def _nothing(self, *_: int) -> None:
        """There is nothing to lock, to flush or to close."""

    xLock = xUnlock = xSync = xClose = _nothing


class _FileSystem(apsw.VFS):
    def __init__(self, name: str, database: OnDemandDatabase) -> None:
        super().__init__(name, "")
        self._file = _File(database)

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        if not flags[0] & apsw.SQLITE_OPEN_MAIN_DB:  # a sorter's, or a temporary table's
            return apsw.VFSFile("", name, flags)
        flags[1] = flags[0]
        return self._file

    def xAccess(self, pathname: str, flags: int) -> bool:
        """It has no journal and no WAL."""
        return False

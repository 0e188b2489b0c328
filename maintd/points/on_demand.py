"""A point as a database that can be queried at once. Its rows stay in the chain until SQLite asks for them."""

import os
import sys
import tempfile
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points.chain import TOKEN_BYTES, Point
from maintd.points.facts import MASTER, Facts
from maintd.points.frames import Edit, Frame
from maintd.points.materialise import Spill, fill_index, header_page, table_rows, write_master
from maintd.points.steps import Fold
from maintd.sqlite.connection import Connection
from maintd.sqlite.on_demand import PAGE_BYTES, OnDemandDatabase, Tree
from maintd.sqlite.schema import OURS

_IN_BASE = 2**62
"""From here up, a token is an entry's number in the base. Below, it is an offset among the deltas' entries."""
_CACHE_BYTES = 16_000_000
"""Of frames that were unpacked. The last one stays, however large."""
_PROGRESS_OPS = 10_000


class PointDatabase:
    """It has every definition of the application's, but neither its ordinary indexes nor those in `facts.left_out`.

    A statement that reads one of those fails. `fill_missed` then builds the ordinary ones, and it can be run again.
    """

    def __init__(self, facts: Facts, database: OnDemandDatabase, control: Control) -> None:
        self.facts = facts
        self._database = database
        self._control = control

    def connect(self) -> Connection:
        self._database.missed.clear()
        return self._database.connect()

    @property
    def missed(self) -> set[str]:
        """The b-trees that the last connection needed and did not get."""
        return self._database.missed

    def fill_missed(self) -> None:
        """Of ordinary indexes only. Close the connection first."""
        for name in sorted(self.missed):
            assert name not in (d.name for d in self.facts.schema if d.type == "table")
            self._control.step(f"indexing {name}")
            self._database.make_empty(name)
            with closing(self._database.connect(writable=True)) as writer:
                writer.set_progress_handler(self._control.stop.is_set, _PROGRESS_OPS)
                fill_index(writer, name)


@contextmanager
def opened(point: Point, folder: Path, control: Control) -> Iterator[PointDatabase]:
    """Checks every byte that the point rests on. `folder` takes nameless files: the deltas, and what is read."""
    with ExitStack() as stack:
        control.step("reading the points")
        fold = Fold(point.chain, control)
        spill = Spill(stack.enter_context(tempfile.TemporaryFile(dir=folder)), folder, control)
        entries = stack.enter_context(closing(_Entries(fold, spill, control)))
        for step in fold.steps(entries.tokens):
            entries.base_is_read = True
            if step.number == point.number:
                break
        else:
            raise BadCopyError(f"{point.chain.path} ends before point {point.number:,}.")
        facts = fold.facts()
        header = replace(facts.header, page_size=PAGE_BYTES, reserved_bytes=0, auto_vacuum=0)
        database = stack.enter_context(closing(OnDemandDatabase(folder, header_page(header))))

        def add_root(name: str) -> int:
            return database.add_root(name, entries.tree(name, facts.trees[name]) if name in facts.trees else None)

        master = entries.each(fold.trees[MASTER])
        write_master(database.writer, master, header.encoding, add_root, _is_ours)
        yield PointDatabase(facts, database, control)


def _is_ours(rowid: int, name: str, table: str) -> bool:
    return name.startswith(OURS) or table.startswith(OURS)


class _Entries:
    """Those of the base are read from it again, a frame at a time. Those of the deltas are scattered, so they wait."""

    def __init__(self, fold: Fold, spill: Spill, control: Control) -> None:
        self.base_is_read = False
        self._fold = fold
        self._spill = spill
        self._control = control
        self._path = fold.chain.segment(0)
        try:
            self._base = os.open(self._path, os.O_RDONLY)  # it may rotate away meanwhile
        except OSError as error:
            raise BadCopyError(f"{self._path} cannot be read: {error.strerror}.") from None
        self._next_token = _IN_BASE
        self._first_tokens: list[int] = []
        """Of each frame of the base."""
        self._frames: list[tuple[int, int, int]] = []
        """Where each of those ends, its length and its hash."""
        self._seen_bytes = Counter[str]()
        self._seen_entries = Counter[str]()
        self._cache: dict[int, tuple[list[bytes], int]] = {}
        """Each frame's entries and their size, the last used last."""

    def close(self) -> None:
        os.close(self._base)

    def tokens(self, edit: Edit) -> bytes:
        self._seen_bytes[edit.tree] += sum(map(len, edit.entries))
        self._seen_entries[edit.tree] += len(edit.entries)
        if self.base_is_read:
            return self._spill.put(edit.entries)
        frame = self._fold.frame
        assert frame
        if not self._frames or self._frames[-1][0] != frame.end:
            self._frames.append((frame.end, len(frame.packed), xxh3_64_intdigest(frame.packed)))
            self._first_tokens.append(self._next_token)
        first = self._next_token
        self._next_token += len(edit.entries)
        return array("Q", range(first, self._next_token)).tobytes()

    def tree(self, name: str, has_rowids: bool) -> Tree:
        tokens = self._fold.trees[name]
        mean_bytes = self._seen_bytes[name] // max(self._seen_entries[name], 1)
        return Tree(has_rowids, len(tokens) // TOKEN_BYTES, mean_bytes, partial(self._between, tokens, has_rowids))

    def each(self, tokens: bytearray) -> Iterator[bytes]:
        first = end = _IN_BASE
        held: list[bytes] = []
        for token in array("Q", tokens):
            if token < _IN_BASE:
                yield self._spill.at(token)
                continue
            if not first <= token < end:
                number = bisect_right(self._first_tokens, token) - 1
                held = self._frame_entries(number)
                first = self._first_tokens[number]
                end = first + len(held)
            yield held[token - first]

    def _between(
        self, tokens: bytearray, has_rowids: bool, start: int, end: int
    ) -> Iterator[tuple[int, bytes | memoryview]]:
        self._control.check()
        entries = self.each(tokens[start * TOKEN_BYTES : end * TOKEN_BYTES])
        return table_rows(entries) if has_rowids else ((0, entry) for entry in entries)

    def _frame_entries(self, number: int) -> list[bytes]:
        cached = self._cache.pop(number, None)
        if cached is None:
            while sum(size_bytes for _, size_bytes in self._cache.values()) > _CACHE_BYTES:
                del self._cache[next(iter(self._cache))]
            entries = self._read_frame(number)
            cached = entries, sum(map(sys.getsizeof, entries))
        self._cache[number] = cached
        return cached[0]

    def _read_frame(self, number: int) -> list[bytes]:
        end, length, digest = self._frames[number]
        packed = os.pread(self._base, length, end - length)
        if xxh3_64_intdigest(packed) != digest:
            raise BadCopyError(f"{self._path} changed while it was read.", "Try again.")
        return [entry for edit in Frame(0, 0, packed, end).body().edits for entry in edit.entries]

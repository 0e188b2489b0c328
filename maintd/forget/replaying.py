"""The slow way to rewrite a chain: each point is made into a database, erased from, and compared with the one before.

It is for text in a key or in a search index that the points keep, where a change moves other entries too.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import groupby
from pathlib import Path

from xxhash import xxh3_64_digest

from maintd.errors import BadCopyError
from maintd.forget import plain
from maintd.forget.task import Task
from maintd.points import Chain, Point, materialise
from maintd.points.chain import TOKEN_BYTES, apply
from maintd.points.facts import MASTER, Flat
from maintd.points.frames import ROWID, Body, Edit
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen, rows
from maintd.sqlite.pages import image

_FRAME_BYTES = 1_000_000


class Replay:
    def __init__(self, task: Task, chain: Chain) -> None:
        self._task = task
        self._chain = chain
        self._trees: dict[str, bytearray] = defaultdict(bytearray)
        """The hash of each entry that the new chain has so far."""
        self._stated: Flat = {}

    def frames(self) -> Iterator[tuple[int, Body, datetime | None]]:
        """The points from before the text's first sign stay as they are."""
        first = self._first_with_a_sign()
        for (segment, number), its_frames in groupby(self._chain.frames(), key=lambda found: found[:2]):
            for _, _, frame in its_frames:
                body = frame.body()
                edits = [edit for edit in body.edits if number < first or edit.tree == MASTER]
                for edit in edits:
                    apply(edit, b"".join(map(xxh3_64_digest, edit.entries)), self._trees[edit.tree])
                if edits:
                    yield segment, Body(edits, {}), None
            if number >= first:
                for edit in self._edits(Point(self._chain, number, frame.time)):
                    yield segment, Body([edit], {}), None
            yield segment, Body([], self._facts(body.facts)), frame.time

    def _first_with_a_sign(self) -> int:
        hints = self._task.subject.hints
        for _, number, frame in self._chain.frames():
            if any(hint in entry for edit in frame.body().edits for entry in edit.entries for hint in hints):
                return number
        return 0

    def _facts(self, old: Flat) -> Flat:
        kept = old.get("trees") or self._stated["trees"]
        for name in self._trees.keys() - kept.keys():
            del self._trees[name]
        counts = {f"entries.{name}": len(self._trees[name]) // TOKEN_BYTES for name in kept}
        facts = {key: fact for key, fact in old.items() if not key.startswith("entries.")}
        facts |= {key: count for key, count in counts.items() if self._stated.get(key) != count}
        self._stated |= facts
        return facts

    def _edits(self, point: Point) -> Iterator[Edit]:
        visit = self._task.visit
        working = visit.scratch("replayed.db")
        raw.remove(working)
        facts = materialise(point, working, visit.control)
        plain.erase(self._task, working)
        roots = _roots(working)
        with image.opened(working, visit.control) as pages:
            for name in sorted(facts.trees.keys() - {MASTER}):
                yield from self._difference(name, _entries(pages, roots[name]))

    def _difference(self, tree: str, entries: Iterator[bytes]) -> Iterator[Edit]:
        """Both versions are in key order, so what they share comes in the same order."""
        old, new = bytes(self._trees[tree]), bytearray()
        places = {old[at : at + TOKEN_BYTES]: at // TOKEN_BYTES for at in range(0, len(old), TOKEN_BYTES)}
        edit, size_bytes, passed = Edit(tree, [], []), 0, 0
        for entry in entries:
            token, position = xxh3_64_digest(entry), len(new) // TOKEN_BYTES
            new += token
            if (place := places.get(token, -1)) >= passed:
                edit.splices += [(position, place - passed, 0)] if place > passed else []
                passed = place + 1
                continue
            edit.splices.append((position, 0, 1))
            edit.entries.append(entry)
            size_bytes += len(entry)
            if size_bytes >= _FRAME_BYTES:
                yield edit
                edit, size_bytes = Edit(tree, [], []), 0
        if rest := len(old) // TOKEN_BYTES - passed:
            edit.splices.append((len(new) // TOKEN_BYTES, rest, 0))
        if edit.splices:
            yield edit
        self._trees[tree] = new


def _roots(file: Path) -> dict[str, int]:
    with closing(open_frozen(file)) as copy:
        return dict(rows(copy, "SELECT name, rootpage FROM sqlite_master WHERE rootpage"))


def _entries(pages: image.Image, number: int) -> Iterator[bytes]:
    """Those of one b-tree, in key order and in the form in which a point stores them."""
    page = pages.page(number)
    if page is None or not page.sound:
        raise BadCopyError("A point in it holds a damaged database.")
    for at, cell in enumerate(page.cells):
        if not page.is_leaf:
            yield from _entries(pages, page.children[at])
        if page.is_leaf or not page.is_table:
            payload = pages.payload(page, cell, pages.chain(cell, {})[0])
            yield ROWID.pack(cell[0]) + payload if page.is_table else payload
    if not page.is_leaf:
        yield from _entries(pages, page.children[-1])

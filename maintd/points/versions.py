"""Every version that rows have had since some point: what `undelete` chooses from.

They come as files of row versions: SQLite files with the schema of their time, whose tables hold the versions oldest
first. So keys repeat and are out of order, and the indexes are empty. Read such a file only by `scan`.
"""

import tempfile
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from maintd.base import files
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points.chain import TOKEN_BYTES, Chain, Point, apply
from maintd.points.facts import MASTER, Facts, Flat, unflatten
from maintd.points.frames import Edit, Frame
from maintd.points.materialise import Spill, write_trees
from maintd.sqlite import raw
from maintd.sqlite.connection import Connection, quote, rows

_Trees = dict[str, bytearray]


def scan(connection: Connection, database: str, table: str, alias: str) -> str:
    """What to write after FROM. Put no condition on its key."""
    if not rows(connection, f"PRAGMA {database}.index_xinfo({quote(table)})"):
        return f"{database}.{quote(table)} AS {alias} NOT INDEXED"
    # Of a WITHOUT ROWID table, NOT INDEXED would still read any index that has the columns.
    indexes = rows(connection, f"PRAGMA {database}.index_list({quote(table)})")
    key = next(name for _, name, _, origin, _ in indexes if origin == "pk")
    return f"{database}.{quote(table)} AS {alias} INDEXED BY {quote(key)}"


class Versions:
    def __init__(self, tables: Collection[str], path: Path, control: Control) -> None:
        self._tables = tables
        self._path = path
        self._control = control
        self.damage: list[str] = []
        self._highest_tokens: list[int] = []
        """For each point of the chain. Tokens only grow, so this tells with which point a version came."""
        self._runs: dict[str, list[tuple[bytearray, int]]] = defaultdict(list)
        """By table, the file's versions in order, each run with the last point that has it."""

    def lifetimes(self, table: str) -> Iterator[tuple[int, int]]:
        """For each version in the file written last, in the order of `scan`: its first and last point, by number."""
        for tokens, last in self._runs[table]:
            for token in array("Q", tokens):
                yield bisect_left(self._highest_tokens, token), last

    def written(self, first: Point, later: Collection[Chain] = ()) -> Iterator[Facts]:
        """Write a file for each chain and schema, to the same path. Each comes with the facts of its first point."""
        for chain in (first.chain, *later):
            with tempfile.TemporaryFile(dir=self._path.parent) as scratch:
                spill = Spill(scratch, self._path.parent, self._control)
                for facts, trees in self._fold(chain, first.number if chain == first.chain else 0, spill):
                    raw.remove(self._path)
                    with files.create(self._path) as file:
                        write_trees(file, self._path.parent, facts, trees, spill)
                    yield facts
        raw.remove(self._path)

    def _fold(self, chain: Chain, first: int, spill: Spill) -> Iterator[tuple[Facts, _Trees]]:
        flat: Flat = {}
        trees: _Trees = defaultdict(bytearray)
        facts, versions = None, trees
        dropped: _Trees = defaultdict(bytearray)
        highest, self._highest_tokens = -1, []
        for number, frame in self._frames(chain):
            body = frame.body()
            for edit in body.edits:
                if edit.tree == MASTER or edit.tree in self._tables:
                    tokens = spill.put(edit.entries)
                    _apply(edit, tokens, trees[edit.tree], dropped[edit.tree])
                    highest = array("Q", tokens[-TOKEN_BYTES:])[0] if tokens else highest
            flat |= body.facts
            if not frame.time_us:
                continue
            for name in trees.keys() - flat["trees"].keys():
                dropped[name] += trees.pop(name)
            self._highest_tokens.append(highest)
            for name in dropped.keys() - {MASTER} if facts else ():
                versions[name] += dropped[name]
                self._runs[name].append((dropped[name], number - 1))
            if facts and body.facts.keys() & {"schema", "header"}:
                yield facts, versions
                facts = None
            if facts is None and number >= first:
                facts, versions = unflatten(flat), defaultdict(bytearray, {MASTER: trees[MASTER].copy()})
                self._runs.clear()
            dropped = defaultdict(bytearray)
        if facts:  # the rows of the last point may be gone by now too
            for name in trees.keys() - {MASTER}:
                versions[name] += trees[name]
                self._runs[name].append((trees[name], number))
            yield facts, versions

    def _frames(self, chain: Chain) -> Iterator[tuple[int, Frame]]:
        """Those of whole points."""
        last = -1
        try:
            for point in chain.points():
                last = point.number
        except BadCopyError as error:
            self.damage.append(error.cause)
        for _, number, frame in chain.frames() if last >= 0 else ():
            self._control.check()
            yield number, frame
            if number == last and frame.time_us:
                return


def _apply(edit: Edit, tokens: bytes, tree: bytearray, dropped: bytearray) -> None:
    shift = 0
    for position, gone, put in edit.splices:
        start = (position - shift) * TOKEN_BYTES
        dropped += tree[start : start + gone * TOKEN_BYTES]
        shift += put - gone
    apply(edit, tokens, tree)

"""Going through a chain point by point, and seeing what each one drops and puts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec

from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.model import Definition
from maintd.points.chain import TOKEN_BYTES, Chain, apply
from maintd.points.facts import Facts, Flat, unflatten
from maintd.points.frames import Edit, Frame
from maintd.sqlite.schema import Schema

Trees = dict[str, bytearray]
Tokens = Callable[[Edit], bytes | None]
"""Gives a token for each entry that an edit puts, or always None for a tree that is of no interest."""


class Step(NamedTuple):
    """One point. A row that it changes is both dropped and put, and so may be one that it does not."""

    number: int
    time: datetime
    dropped: Trees
    put: Trees


class Fold:
    """The state of one chain's trees. While a point's edits are turned into tokens, the schema is already its own."""

    def __init__(self, chain: Chain, control: Control) -> None:
        self.chain = chain
        self.trees: Trees = defaultdict(bytearray)
        self.schema = Schema([])
        self.encoding = "UTF-8"
        self.frame: Frame | None = None
        """The one that is being read."""
        self._control = control
        self._flat: Flat = {}

    def steps(self, tokens: Tokens) -> Iterator[Step]:
        """Raises BadCopyError where damage begins."""
        dropped: Trees = {}
        put: Trees = {}
        known = -1
        for segment, number, frame in self.chain.frames():
            self._control.check()
            body = frame.body()
            if known != number:
                facts = body.facts if frame.time_us else self._look_ahead(segment, number)
                if facts is None:  # a kill has left the last point unfinished
                    return
                dropped = self._learn(facts)
                known = number
            self.frame = frame
            for edit in body.edits:
                fresh = tokens(edit)
                if fresh is not None:
                    self._apply(edit, fresh, dropped, put)
            if frame.time_us:
                yield Step(number, frame.time, dropped, put)
                put = {}

    def facts(self) -> Facts:
        """Of the last step."""
        facts = unflatten(self._flat)
        if any(len(self.trees[name]) != count * TOKEN_BYTES for name, count in facts.entries.items()):
            raise BadCopyError(f"The rows in {self.chain.path} do not add up to their counts.")
        return facts

    def _look_ahead(self, segment: int, wanted: int) -> Flat | None:
        """The facts of a point of several frames are in its last."""
        for _, number, frame in self.chain.frames(segment):
            self._control.check()
            if number == wanted and frame.time_us:
                return frame.body().facts
        return None

    def _learn(self, facts: Flat) -> Trees:
        """Returns the trees that are gone."""
        self._flat |= facts
        if "schema" in facts:
            self.schema = Schema(msgspec.convert(facts["schema"], list[Definition]))
        if "header" in facts:
            self.encoding = facts["header"]["encoding"]
        if "trees" not in facts:
            return {}
        return {name: self.trees.pop(name) for name in self.trees.keys() - facts["trees"].keys()}

    def _apply(self, edit: Edit, fresh: bytes, dropped: Trees, put: Trees) -> None:
        tree = self.trees[edit.tree]
        shift = 0
        for position, dropped_count, put_count in edit.splices:
            if dropped_count:
                start = (position - shift) * TOKEN_BYTES
                dropped.setdefault(edit.tree, bytearray()).extend(tree[start : start + dropped_count * TOKEN_BYTES])
            shift += put_count - dropped_count
        put.setdefault(edit.tree, bytearray()).extend(fresh)
        apply(edit, fresh, tree)

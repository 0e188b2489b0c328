"""What a walk has learnt about one b-tree."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from maintd.sqlite.pages.record import Record


@dataclass(frozen=True, slots=True)
class Hole:
    """A range of keys whose page is gone or is not to be believed. Both ends belong to it; None is no bound."""

    low: Any
    high: Any
    page: int
    """Where the tree pointed."""


@dataclass(eq=False)
class Tree:
    root: int
    """0 where it is unknown."""
    is_table: bool | None
    """Whether rowids are its keys; None leaves that to the root page."""
    fits: Callable[[Record], bool] | None = None
    """Whether a record could be one of its own."""
    ordered_by: range = range(0)
    """The leading fields of an index whose order we can tell."""
    skimmed: bool = False
    """Nobody wants its records, so its leaves are only counted."""
    id: int = 0
    """Its number in the survey."""
    pages: "array[int]" = field(default_factory=lambda: array("I"))
    """Those that hold its records."""
    holes: list[Hole] = field(default_factory=list)
    frayed: bool = False
    """Some record on those pages cannot be read in full."""
    contested: bool = False
    """Another tree has as good a claim to one of its pages."""
    cut_chains: list[tuple[int, int]] = field(default_factory=list)
    """The last page of each overflow chain that ends too soon, and how many pages are missing."""

    @property
    def intact(self) -> bool:
        return not (self.holes or self.frayed or self.contested)

    def holes_over(self, first: Any, last: Any) -> Iterator[Hole]:
        """The holes that overlap a range of keys. For use once the walk is over."""
        holes, reach = self._ordered_holes
        for at in range(bisect_left(reach, (0, first)), len(holes)):
            hole = holes[at]
            if hole.low is not None and hole.low > last:
                break
            if hole.high is None or first <= hole.high:
                yield hole

    @cached_property
    def _ordered_holes(self) -> tuple[list[Hole], list[tuple[int, Any]]]:
        """By their lower end, and with each the highest key that it or an earlier one reaches."""
        holes = sorted(self.holes, key=lambda hole: (-1, 0) if hole.low is None else (0, hole.low))
        return holes, list(accumulate(((1, 0) if hole.high is None else (0, hole.high) for hole in holes), max))

"""The story of each key that has changed, and whether it has named one row throughout.

SQLite gives the highest free rowid to the next new row. So where a row went and another came between two states, the
copies show what looks like an edit. Only other rows can tell the two apart.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from typing import Any

from maintd.past.changed import Changed
from maintd.past.states import States
from maintd.rows import purpose
from maintd.rows.triggers import Effects
from maintd.rows.wanted import BORN, ID, KEY, SAME, SEEN, Table, Wanted
from maintd.sqlite import sqltext
from maintd.sqlite.connection import quote, value
from maintd.sqlite.relations import Reference
from maintd.sqlite.schema import Schema

_SECONDS_IN_1990 = 631_152_000
_NULL = ("null", None)
_SPANS = f"{BORN} <= ?1 AND ({SEEN} >= ?2 OR {SAME})"
"""SQL that is true of a version that was there in the state ?1, and still in ?2."""


@dataclass(slots=True)
class Version:
    id: int
    """The row of the work file that has its values."""
    born: int
    seen: int
    is_another_row: bool = False
    """The one before it was, or probably was, deleted."""
    may_be_another_row: bool = False


@dataclass(slots=True)
class Story:
    key: Any
    versions: list[Version] = field(default_factory=list)
    """Oldest first. If the key is in use, the last is the live row."""
    is_live: bool = False

    def lives(self) -> list[list[Version]]:
        """The versions of each row that has had the key."""
        found: list[list[Version]] = []
        for version in self.versions:
            if version.is_another_row or not found:
                found.append([])
            found[-1].append(version)
        return found

    def at(self, state: int) -> Version | None:
        return next((version for version in reversed(self.versions) if version.born <= state), None)


class Stories:
    """Of one table."""

    def __init__(self, wanted: Wanted, changed: Changed, states: States, table: Table) -> None:
        self._wanted = wanted
        self._work = wanted.connection
        self._changed = changed
        self._states = states
        self._table = table
        self._running: set[str] = set()
        self._highest_anchor = cache(self._find_highest_anchor)
        file = f"main.{table.in_file}"
        query = (
            f"SELECT {KEY}, {ID}, {BORN}, {SEEN}, {SAME} FROM {file} "
            f"WHERE {KEY} IN (SELECT {KEY} FROM {file} WHERE NOT {SAME}) ORDER BY {KEY}, {BORN}, {ID}"
        )
        grouped = groupby(self._work.execute(query), key=lambda row: row[0])
        stories = (self._story(key, [row[1:] for row in found]) for key, found in grouped)
        self.by_key = {story.key: story for story in stories if story.versions}

    def _story(self, key: Any, found: list[tuple[int, int, int, int]]) -> Story:
        """Copies repeat versions. One that is the same as the live row has no values of its own."""
        story = Story(key, is_live=found[-1][1] == self._states.now)
        for id, born, seen, is_same in found:
            if is_same and not story.is_live:  # it went while we were reading
                continue
            version = Version(found[-1][0] if is_same else id, born, seen)
            last = story.versions[-1] if story.versions else None
            if last and seen <= last.seen:
                continue
            if last and not self._states.any_between(last.seen, born) and not self.differing(last, version):
                last.id, last.seen = version.id, seen
            else:
                story.versions.append(version)
        return story

    def differing(self, one: Version, other: Version) -> list[str]:
        """Of the columns that both had."""
        if one.id == other.id:
            return []
        name = self._table.name
        unknown = self._changed.mapping(name, one.id).added | self._changed.mapping(name, other.id).added
        first, second = self._wanted.values(name, one.id), self._wanted.values(name, other.id)
        return [c for c in self._table.shape.columns if c not in unknown and first[c] != second[c]]

    def is_same_row(self, story: Story, state: int) -> bool:
        """Whether the row that had the key in this state is sure to be the one that had it last."""
        then, last = story.at(state), story.versions[-1]
        if then is None or not self._telling(then, last):
            return True
        return not any(version.may_be_another_row for version in story.versions if version.born > then.born)

    def judge(
        self, schema: Schema, effects: Effects, children: list[Reference], *, trusting: bool, backwards: bool = False
    ) -> None:
        """Mark each version that is, or may be, another row than the one before it. `trusting` asks for proof.

        `backwards` is for states that come latest first: what has gone in them was added, and frees no key.
        """
        table, definition = self._table, schema.get(self._table.name)
        assert definition
        self._running = {name for name in table.columns if purpose.is_running(name)}
        self._running |= effects.kept_columns(table).keys() | effects.stamped_columns(table)
        never_reuses = sqltext.mentions(definition.sql, "AUTOINCREMENT")
        highest_gone: dict[int, int] = {}
        for story in self.by_key.values():
            if not story.is_live:
                highest_gone[story.versions[-1].seen] = story.key  # they come in order
        suspects = []
        for story in self.by_key.values():
            for before, after in pairwise(story.versions):
                restarted = self._states.restarted_between(before.seen, after.born)
                differing = self._telling(before, after)
                is_dated_anew = _is_dated_anew(differing)  # an older file puts even a sequence back
                if not differing or (never_reuses and not (restarted or is_dated_anew)):
                    continue
                is_unlike = self._is_unlike(before, after, differing)
                if self._states.any_between(before.seen, after.born) or (restarted and is_unlike):
                    after.is_another_row = after.may_be_another_row = True
                elif not self._stayed(story.key, before, after, children, restarted):
                    after.may_be_another_row = not backwards
                    lost_its_neighbours = not backwards and highest_gone.get(before.seen, story.key) > story.key
                    is_unlike = is_unlike or is_dated_anew
                    if restarted or (is_unlike and (len(differing) > 1 or lost_its_neighbours)):
                        values = self._wanted.values(table.name, (before if backwards else after).id)
                        suspects.append((after, (after.born, *(values[name] for name in differing))))
        # Several rows that took the same values at once have met an UPDATE without its WHERE.
        alike = Counter(edit for _, edit in suspects)
        for version, edit in suspects:
            version.is_another_row = alike[edit] == 1 and not trusting
            version.may_be_another_row |= version.is_another_row
        if not trusting:
            self._mark_returns()

    def _mark_returns(self) -> None:
        """With an older file, a row comes back in the place of one that had taken its key, and seems to have stayed."""
        for versions in (story.versions for story in self.by_key.values()):
            for first, between, last in zip(versions, versions[1:], versions[2:], strict=False):
                if not self.differing(first, last) and _is_dated_anew(self._telling(first, between)):
                    for version in (between, last):
                        version.is_another_row = version.may_be_another_row = True

    def _telling(self, one: Version, other: Version) -> list[str]:
        """The columns that differ, if that says anything. An unchanged unique value or date shows the same row."""
        differing = [name for name in self.differing(one, other) if name not in self._running]
        if differing and self._table.unique:
            values = self._wanted.values(self._table.name, one.id)
            for names in self._table.unique:
                if all(values[name] != _NULL and name not in differing and name not in self._running for name in names):
                    return []
        if differing and self._has_same_date(one, differing) and not self._is_unlike(one, other, differing):
            return []
        return differing

    def _has_same_date(self, one: Version, differing: list[str]) -> bool:
        """Of its making. A new row has a later one, unless that names only the day."""
        dates = [name for name in self._table.shape.columns if purpose.dates_its_row(name)]
        values = self._wanted.values(self._table.name, one.id) if dates else {}
        return set(dates).isdisjoint(differing) and any(_has_time_of_day(values[name][1]) for name in dates)

    def _is_unlike(self, one: Version, other: Version, differing: list[str]) -> bool:
        """Whether most of what either says is different."""
        table = self._table
        first, second = (self._wanted.values(table.name, version.id) for version in (one, other))
        telling = set(table.shape.columns) - self._running - set(table.key_columns)
        return 2 * len(differing) > sum(not first[name] == second[name] == _NULL for name in telling)

    def _stayed(self, key: int, before: Version, after: Version, children: list[Reference], restarted: bool) -> bool:
        """Whether a row with a higher key, or a child of this one, was there both before and after."""
        has_anchors = not (restarted or self._states.refilled_between(before.seen, self._states.now))
        highest = self._highest_anchor(before.seen, after.born) if has_anchors else None
        if highest is not None and highest > key:
            return True
        kept_some = []
        for reference in children:
            child = self._wanted.tables[reference.child]
            self._changed.index(child, reference.child_columns)
            own = f"SELECT 1 FROM main.{child.in_file} WHERE {quote(reference.child_columns[0])} = ?3 AND {_SPANS}"
            if value(self._work, f"{own} LIMIT 1", before.seen, before.seen, key):
                kept_some.append(value(self._work, f"{own} LIMIT 1", before.seen, after.born, key))
        # With foreign keys off, an application may delete the children in one table and forget those in another.
        return bool(kept_some) and all(kept_some)

    def _find_highest_anchor(self, before: int, after: int) -> int | None:
        query = f"SELECT {KEY} FROM main.{self._table.in_file} WHERE {_SPANS} ORDER BY {KEY} DESC LIMIT 1"
        highest: int | None = value(self._work, query, before, after)
        return highest


def _is_dated_anew(differing: list[str]) -> bool:
    return len(differing) > 1 and any(map(purpose.dates_its_row, differing))


def _has_time_of_day(date: object) -> bool:
    return date > _SECONDS_IN_1990 if isinstance(date, int | float) else isinstance(date, bytes) and b":" in date

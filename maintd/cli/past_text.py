"""The past in words: changes, the versions of rows, and differences."""

import base64
import json
import os
import shlex
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from maintd.base import units
from maintd.cli.long_output import Marked, blob_text
from maintd.config import hints
from maintd.config.settings import Target
from maintd.past.diff import Difference, TableChanges
from maintd.past.history import Version
from maintd.past.log import Change
from maintd.past.stored_rows import Row

ROWS_SHOWN = 20
_SESSIONS_SHOWN = 20
_LEAST_FOLDED = 3
_TABLES_NAMED = 6
_TEXT_SHOWN = 100
_TEXT_BEFORE_A_DIFFERENCE = 20


class Times:
    """Writes the time of a state so that, typed back, it picks that state and not a later one."""

    def __init__(self, states: Iterable[datetime]) -> None:
        self._states = sorted(states)

    def __call__(self, at: datetime) -> str:
        following = bisect_right(self._states, at)
        gap = self._states[following] - at if following < len(self._states) else timedelta.max
        for step_us, precision in ((1_000_000, ""), (1_000, "milliseconds")):
            rounding = timedelta(microseconds=-at.microsecond % step_us)
            if rounding < gap:
                return (at + rounding).astimezone().isoformat(" ", precision) if precision else units.when(at)
        return at.astimezone().isoformat(" ")


def change_lines(changes: list[Change], when: Times, *, folded: bool) -> Iterator[str]:
    groups = list(_folded(changes) if folded else ([change] for change in changes))
    spans = [(when(group[0].before), when(group[-1].at)) for group in groups]
    before_width, after_width = (max(map(len, side)) for side in zip(*spans, strict=True))
    yield f"  {'before':{before_width}}  after"
    for group, (before, after) in zip(groups, spans, strict=True):
        times = f"{before:{before_width}}  {after:{after_width}}"
        if len(group) > 1:
            yield f"  {times}  {_counts(t for c in group for t in c.tables)} ({len(group):,} changes)"
            continue
        (change,) = group
        summary = _counts(change.tables) or "no row changed"
        if change.during:
            summary += f" (maintd ran {', '.join(change.during)})"
        yield Marked(f"! {times}  {summary}") if change.unusual else f"  {times}  {summary}"
        for reason in change.unusual:
            yield f"      {reason}"


def _folded(changes: list[Change]) -> Iterator[list[Change]]:
    """Each day's routine changes together, as far as no unusual one lies between them."""
    for (is_unusual, _), run in groupby(changes, lambda change: (bool(change.unusual), change.at.astimezone().date())):
        together = list(run)
        if is_unusual or len(together) < _LEAST_FOLDED:
            yield from ([change] for change in together)
        else:
            yield together


def _counts(tables: Iterable[TableChanges]) -> str:
    totals: dict[str, Counter[str]] = {}
    for table in tables:
        total = totals.setdefault(table.name, Counter())
        total["added"] += table.added
        total["changed"] += table.changed
        total["removed"] += table.removed
    busiest = sorted(totals, key=lambda name: -totals[name].total())
    parts = [
        f"{name}: {', '.join(f'{count:,} {kind}' for kind, count in totals[name].items() if count)}"
        for name in busiest[:_TABLES_NAMED]
    ]
    if len(busiest) > _TABLES_NAMED:
        parts.append(f"and {units.count(len(busiest) - _TABLES_NAMED, 'more table')}")
    return "; ".join(parts)


def next_steps(changes: list[Change], when: Times, target: Target) -> Iterator[str]:
    """For the last unusual change of rows that was not maintd's own."""
    change = next((c for c in reversed(changes) if c.unusual and c.tables and not c.during), None)
    if change is None:
        return
    before, after = when(change.before), when(change.at)

    def command(*words: str) -> str:
        return hints.aimed(f"`maintd {shlex.join(words)}`", target).strip("`")

    yield ""
    yield f"  To see the last unusual change: {command('diff', '--rows', before, after)}"
    if not change.schema_changed:
        yield f"  To take it back: {command('revert', '--since', before, '--until', after)}"


def version_lines(versions: list[Version], when: Times, first_state: datetime) -> Iterator[str]:
    """`first_state` is the time of the first that was read, in which a row may be much older."""
    last: dict[tuple[str, str], Row | None] = {}
    width = max(len(when(version.at)) for version in versions)
    has_several_rows = len({(version.table, version.key) for version in versions}) > 1
    for version in versions:
        before = last.get((version.table, version.key))
        last[version.table, version.key] = version.row
        if version.row is None:
            said = "deleted"
        elif before:
            said = f"changed  {_edits(before, version.row)}"
        else:
            said = f"{'was    ' if version.at <= first_state else 'added  '}  {_values(version.row)}"
        name = f"{version.table}:{version.key}  " if has_several_rows else ""
        yield f"  {when(version.at):{width}}  {name}{said}"


def difference_lines(difference: Difference) -> Iterator[str]:
    yield f"{difference.database}: from {difference.before.name} to {difference.after.name}"
    counts = [[t.name, *(f"{count:,}" for count in (t.added, t.changed, t.removed))] for t in difference.tables]
    yield from _aligned([["table", "added", "changed", "removed"], *counts]) if counts else ["  No row differs."]
    for change, names in difference.definitions.items():
        if names:
            yield f"  Definitions {change}: {', '.join(names)}"
    if sessions := list(_session_cells(difference)):
        yield ""
        yield from _aligned(sessions)
    totals = {table.name: table.added + table.changed + table.removed for table in difference.tables}
    for table, rows in groupby(difference.rows or (), lambda row: row["table"]):
        yield ""
        for row in rows:
            yield f"  {table}:{row['key']}  {_row_change(row['before'], row['after'])}"
        if totals[table] > ROWS_SHOWN:
            yield f"  and {totals[table] - ROWS_SHOWN:,} more in {table}; --json lists them all, in full"


def _session_cells(difference: Difference) -> Iterator[list[str]]:
    if not (changes := difference.sessions):
        return
    for change, sessions in (("removed", changes.removed), ("shortened", changes.shortened), ("added", changes.added)):
        for session in sessions[-_SESSIONS_SHOWN:]:
            messages = units.count(session.messages, "message")
            yield [change, session.id, f"by {messages}" if change == "shortened" else messages, session.title]
        if len(sessions) > _SESSIONS_SHOWN:
            yield [change, f"{len(sessions) - _SESSIONS_SHOWN:,} older ones", "", "--json lists them all"]


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))


def _row_change(before: Row | None, after: Row | None) -> str:
    if before and after:
        return f"changed  {_edits(before, after)}"
    return f"added    {_values(after)}" if after else f"removed  {_values(before or {})}"


def _values(row: Row) -> str:
    return ", ".join(f"{name} = {_shown(value)}" for name, value in row.items() if value is not None)


def _edits(before: Row, after: Row) -> str:
    edits = []
    for name, new in after.items():
        old = before.get(name, new)
        if old != new or type(old) is not type(new):
            start = _where_to_start(old, new)
            edits.append(f"{name}: {_shown(old, start)} -> {_shown(new, start)}")
    return ", ".join(edits) or "in bytes that are not valid text"


def _where_to_start(old: Any, new: Any) -> int:
    """So that what is shown of two long texts includes their first difference."""
    if not (isinstance(old, str) and isinstance(new, str)) or max(len(old), len(new)) <= _TEXT_SHOWN:
        return 0
    shared = os.path.commonprefix([old, new])  # noqa: RUF071 (they are texts, not paths)
    return max(len(shared) - _TEXT_BEFORE_A_DIFFERENCE, 0)


def _shown(value: Any, start: int = 0) -> str:
    if isinstance(value, dict):
        return blob_text(base64.b64decode(value["base64"]))
    if not isinstance(value, str):
        return "NULL" if value is None else str(value)
    quoted = json.dumps(value[start : start + _TEXT_SHOWN], ensure_ascii=False)
    return f"{'…' if start else ''}{quoted}{'…' if len(value) > start + _TEXT_SHOWN else ''}"

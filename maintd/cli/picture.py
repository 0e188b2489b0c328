"""How far back a database's copies reach, drawn on one axis of time. It fits 80 columns, and needs no colour."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from maintd.base import units
from maintd.daemon.reach import Reach

_WIDTH = 40
_SHORTEST = timedelta(hours=1)
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.,-~=*#"


class _Axis:
    def __init__(self, start: datetime, end: datetime) -> None:
        self.start, self._span = min(start, end - _SHORTEST), max(end - start, _SHORTEST)

    def column(self, at: datetime) -> int:
        return min(max(int(_WIDTH * ((at - self.start) / self._span)), 0), _WIDTH - 1)

    def copies(self, backups: Iterable[datetime], points: Iterable[tuple[datetime, datetime]]) -> str:
        cells = ["."] * _WIDTH
        for first, last in points:
            for column in range(self.column(first), self.column(last) + 1):
                cells[column] = "="
        for at in backups:
            cells[self.column(at)] = "o" if cells[self.column(at)] in ".o" else "#"
        return "".join(cells)

    def trend(self, samples: Sequence[tuple[datetime, int]], bars: str, drops: Iterable[datetime] = ()) -> str:
        """Bars start from zero, and each lasts until the next sample."""
        cells, highest = [" "] * _WIDTH, max(count for _, count in samples) or 1
        for at, count in samples:
            column = self.column(at)
            cells[column:] = bars[round((len(bars) - 1) * count / highest)] * (_WIDTH - column)
        for at in drops:
            cells[self.column(at)] = "!"
        return "".join(cells)


def lines(reach: Reach, now: datetime, *, ascii_only: bool) -> Iterator[tuple[str, str]]:
    """Each with its label. None while there is no copy."""
    starts = [*reach.backups, *(reach.offsite_backups or ()), *(first for first, _ in reach.points)]
    if not starts:
        return
    axis, bars = _Axis(min(starts), now), _ASCII_BARS if ascii_only else _BARS
    yield "", f"{units.when(axis.start):{_WIDTH - 3}}now"
    yield "here", f"{axis.copies(reach.backups, reach.points)}  {units.count(len(reach.backups), 'backup')}"
    if reach.offsite_backups is None:
        yield "elsewhere", "nothing: backup.offsite is not set"
    else:
        count = units.count(len(reach.offsite_backups), "backup")
        yield "elsewhere", f"{axis.copies(reach.offsite_backups, reach.offsite_points)}  {count}"
    if reach.rows:
        yield "rows", f"{axis.trend(reach.rows, bars, [drop.at for drop in reach.drops])}  {reach.rows[-1][1]:,}"
    if reach.sizes:
        yield "bytes", f"{axis.trend(reach.sizes, bars)}  {units.size(reach.sizes[-1][1])}"
    yield "", "o backup   = any moment   # both"
    for drop in reach.drops[-2:]:
        yield "", f"! from {drop.before:,} to {drop.after:,} rows by {units.when(drop.at)}"

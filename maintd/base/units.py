"""Sizes, times and counts, written for people."""

from datetime import datetime, timedelta

MINUTE, HOUR, DAY = 60, 3_600, 86_400


def size(count_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count_bytes) >= scale:
            return f"{count_bytes / scale:.{0 if abs(count_bytes) >= 100 * scale else 1}f} {unit}"
    return f"{count_bytes:.0f} B"


def span(seconds: float) -> str:
    for unit, scale in (("days", DAY), ("h", HOUR), ("min", MINUTE)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def when(moment: datetime, *, weekday: bool = False, zone: bool = False) -> str:
    """A local time that can be typed back. In an hour that the clocks repeat, it has its offset from UTC.

    It is rounded up to the second, so that it picks the copy of that moment and not the one before.
    """
    local = (moment + timedelta(microseconds=999_999)).astimezone().replace(microsecond=0)
    on_the_wall = local.replace(tzinfo=None)
    is_repeated = on_the_wall.replace(fold=0).timestamp() != on_the_wall.replace(fold=1).timestamp()
    written = (local if zone or is_repeated else on_the_wall).isoformat(" ")
    return f"{local:%a} {written}" if weekday else written


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "x")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"

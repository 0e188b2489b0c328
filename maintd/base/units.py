"""Sizes, times and counts, written for people."""

from datetime import datetime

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


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "x")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"

"""Times as people type them, and as we print them to be typed back."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from maintd.config import values
from maintd.errors import UsageError

_EXAMPLES = "Write 2026-03-01T14:05:00, 14:05, 'yesterday 18:00', '2h ago' or latest."
_CLOCK = re.compile(r"(\d{1,2})(?::(\d\d)(?::(\d\d))?)? ?(am|pm)?")
_DAYS_BACK = {"today": 0, "yesterday": 1}
_SLACK = timedelta(seconds=2)
"""`written` rounds up."""


def parse(text: str, now: datetime) -> datetime | None:
    """None is `latest`. A time without a zone is local."""
    words = " ".join(text.lower().split())
    if words in ("latest", "now"):
        return None
    moment = None
    if words.endswith(" ago"):
        try:
            moment = now - timedelta(seconds=values.duration(re.sub(r"^an? ", "1 ", words.removesuffix(" ago"))))
        except ValueError as error:
            raise UsageError(f"The time {text!r} {error}") from None
    else:
        with suppress(ValueError, OverflowError, OSError):
            moment = _absolute(words, now).astimezone(UTC)
    if moment is None:
        raise UsageError(f"{text!r} is not a time that maintd understands.", _EXAMPLES)
    if moment > now + _SLACK:
        raise UsageError(f"{text!r} is in the future: it is now {written(now)}.", _EXAMPLES)
    return moment


def _absolute(words: str, now: datetime) -> datetime:
    words, in_utc = re.subn(r" ?(utc|gmt|z)$", "", words)
    zone = UTC if in_utc else None
    day, _, rest = words.replace(" at ", " ").partition(" ")
    today = now.astimezone(zone).date()
    if day in _DAYS_BACK:
        if not rest:
            raise UsageError(f"{day!r} is a whole day.", f"Add the time, as in '{day} 18:00'.")
        return _on(today - timedelta(days=_DAYS_BACK[day]), rest, zone)
    with suppress(ValueError):
        return _on(today, words, zone)
    with suppress(ValueError):
        return _on(date.fromisoformat(day), rest, zone)
    return datetime.fromisoformat(re.sub(r" (?=[+-])", "", words.upper()) + ("Z" if in_utc else ""))


def _on(day: date, clock: str, zone: tzinfo | None) -> datetime:
    found = _CLOCK.fullmatch(clock)
    if found is None and ":" in clock:
        given = time.fromisoformat(clock.replace(" ", ""))
        return datetime.combine(day, given, given.tzinfo or zone)
    if found is None or not (found[2] or found[4]):
        raise ValueError
    hour = int(found[1])
    if found[4]:
        if hour > 12:
            raise ValueError
        hour = hour % 12 + (12 if found[4] == "pm" else 0)
    return datetime.combine(day, time(hour, int(found[2] or 0), int(found[3] or 0)), zone)


def written(moment: datetime) -> str:
    """Rounded up to the second, so that `--at` finds the point of that moment and not the one before."""
    return f"{(moment + timedelta(microseconds=999_999)).astimezone():%Y-%m-%d %H:%M:%S}"

"""Times as people type or paste them. What could mean two moments is refused, with both ways to write it."""

import calendar
import re
import time as system_time
from datetime import UTC, date, datetime, time, timedelta, timezone

from maintd.base import units
from maintd.config import values
from maintd.errors import UsageError

_EXAMPLES = "Write 2026-03-01T14:05:00, 14:05, 'yesterday 18:00', '2h ago' or latest."
_SLACK = timedelta(seconds=2)
"""A printed time is rounded up."""
_LONGEST = 100
_DAYS_BACK = {"today": 0, "yesterday": 1}
_MONTHS = {name.lower(): n for n in range(1, 13) for name in (calendar.month_name[n], calendar.month_abbr[n])}
_WEEKDAYS = {name.lower(): n for n in range(7) for name in (calendar.day_name[n], calendar.day_abbr[n])}
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)[t ](\d\d)(\d\d)(\d\d)?")
_CLOCK = re.compile(
    r"""(?<!\S) (?P<hour>\d{1,2})
        (?: (?P<mark>[:.h]) (?P<minute>\d\d) (?: (?P=mark) (?P<second>[0-5]\d) (?P<fraction>\.\d{1,9})? )? )?
        \ ? (?P<half>am|pm)?
        \ ? (?P<utc>z|utc|gmt)?
        \ ? (?P<offset>[+-]\d{1,2} (?: :? (?:00|30|45) )? )?
        (?!\S)""",
    re.VERBOSE,
)


class _UnclearError(ValueError):
    """Its text is the rest of a sentence that begins with what was typed."""


def parse(text: str, now: datetime) -> datetime | None:
    """None is `latest`. A time without a zone is local."""
    words = _tidied(text)
    if words in ("latest", "now"):
        return None
    if words.endswith(" ago"):
        try:
            return now - timedelta(seconds=values.duration(re.sub(r"^an? ", "1 ", words.removesuffix(" ago"))))
        except ValueError as error:
            raise UsageError(f"The time {text!r} {error}") from None
    try:
        readings = _readings(words, now)
    except _UnclearError as error:
        raise UsageError(f"{text!r} {error}") from None
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"{text!r} is not a time that maintd understands.", _EXAMPLES) from None
    past = [moment for moment in readings if moment <= now + _SLACK]
    if not past:
        raise UsageError(f"{text!r} is in the future: it is now {units.when(now)}.", _EXAMPLES)
    if len(past) > 1:
        either = " or ".join(repr(units.when(moment)) for moment in past)
        raise UsageError(f"{text!r} is ambiguous: the clocks went back, so that time came twice.", f"Write {either}.")
    return past[0]


def _tidied(text: str) -> str:
    """In lower case and single spaces, without what clings to a time that was copied from a sentence."""
    if len(text) > _LONGEST:
        raise UsageError(f"That time has over {_LONGEST} characters.", _EXAMPLES)
    words = re.sub(r"(?<=\d) ?\([^()]* ago\)|[()]", " ", text.lower())  # `status` adds how long ago it was
    words = re.sub(r"(?<=:\d\d) (\d{4}) ([+-]\d{4})", r" \2 \1", words)  # Git puts the year before the zone
    words = re.sub(r"(?<=:\d\d),(?=\d{3,9}\b)", ".", words).replace(",", " ")
    words = re.sub(r"\b([ap])\.m\b\.?", r"\1m", words).strip().rstrip(".:;")
    words = _COMPACT.sub(lambda parts: "{}-{}-{} {}:{}:{}".format(*parts.groups("00")), words)
    words = re.sub(r"(?<=-\d\d)[t_](?=\d)", " ", words)
    return " ".join(word for word in words.split() if word not in ("at", "on"))


def _readings(words: str, now: datetime) -> list[datetime]:
    """One moment in UTC, or two in an hour that the clocks repeat."""
    found = next((found for found in _CLOCK.finditer(words) if found["minute"] or found["half"]), None)
    rest = (words.replace(found[0], " ", 1) if found else words).split()
    zone = _zone(found) if found else None
    local_names = [word for word in rest if word.upper() in system_time.tzname]
    rest = [word for word in rest if word not in local_names]
    if not found and len(rest) == 1 and rest[0] in _DAYS_BACK | _WEEKDAYS:
        raise _UnclearError(f"is a whole day. Add the time, as in '{rest[0]} 18:00'.")
    if not (found or rest):
        raise ValueError
    if found and not rest and re.fullmatch(r"\d\d?\.(0[1-9]|1[0-2])", found[0].strip()):
        raise _UnclearError("could be a time or a date. Write a time as 14:05, and a date as 2026-03-01.")
    day = _day(rest, now.astimezone(zone).date())
    moment = datetime.combine(day, _time(found) if found else time(), zone)
    if zone:
        return [moment.astimezone(UTC)]
    readings = _local(moment)
    if local_names:
        readings = [each for each in readings if each.astimezone().tzname() == local_names[0].upper()]
        if not readings:
            raise _UnclearError(f"names {local_names[0].upper()}, which was not in force then. Leave the zone out.")
    return readings


def _local(on_the_wall: datetime) -> list[datetime]:
    passes = sorted({on_the_wall.replace(fold=fold).astimezone(UTC) for fold in (0, 1)})
    real = [moment for moment in passes if moment.astimezone().replace(tzinfo=None) == on_the_wall]
    if not real:
        raise _UnclearError("never came: the clocks went forward past it. Write a time before or after that hour.")
    return real


def _time(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if hour > 12:
            raise ValueError
        hour = hour % 12 + (12 if found["half"] == "pm" else 0)
    microseconds = int((found["fraction"] or ".")[1:7].ljust(6, "0"))
    return time(hour, int(found["minute"] or 0), int(found["second"] or 0), microseconds)


def _zone(found: re.Match[str]) -> timezone | None:
    if not (offset := found["offset"]):
        return UTC if found["utc"] else None
    if re.fullmatch(r"\d\d?[:.h]\d\d ?- ?\d\d?(:\d\d)?", found.string.removeprefix("yesterday ")):
        raise _UnclearError("could be a span of time, or a time with its zone. Write one time, with its date.")
    digits = offset[1:].replace(":", "")
    hours, minutes = (digits, "0") if len(digits) <= 2 else (digits[:-2], digits[-2:])
    distance = timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if offset[0] == "-" else 1)
    if not timedelta(hours=-12) <= distance <= timedelta(hours=14):
        raise ValueError
    return timezone(distance)


def _day(words: list[str], today: date) -> date:
    weekday = _WEEKDAYS.get(words[0]) if words else None
    if weekday is None:
        return _date(words, today)
    if len(words) == 1:
        if weekday == today.weekday():
            raise _UnclearError("could be today or a week ago. Write 'today', or the date.")
        return today - timedelta(days=(today.weekday() - weekday) % 7)
    day = _date(words[1:], today)
    if day.weekday() != weekday:
        raise _UnclearError(f"contradicts itself: {day} is a {day:%A}. Correct one of the two.")
    return day


def _date(words: list[str], today: date) -> date:
    written = " ".join(words) or "today"
    if written in _DAYS_BACK:
        return today - timedelta(days=_DAYS_BACK[written])
    if parts := re.fullmatch(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)", written):
        return date(int(parts[1]), int(parts[3]), int(parts[4]))
    if parts := re.fullmatch(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})", written):
        return _year_last(int(parts[1]), int(parts[3]), int(parts[4]), day_first=parts[2] == ".")
    months = [word for word in words if word in _MONTHS]
    numbers = " ".join(word for word in words if word not in _MONTHS)
    if len(months) == 1 and (parts := re.fullmatch(r"(\d\d?)(?:st|nd|rd|th|\.)?(?: (\d{4}))?", numbers)):
        month, day = _MONTHS[months[0]], int(parts[1])
        # The journal gives no year, and in January its December is last year's.
        return date(int(parts[2] or today.year - (month > today.month)), month, day)
    return date.fromisoformat(written)


def _year_last(first: int, second: int, year: int, *, day_first: bool) -> date:
    if day_first or first > 12 or first == second:
        return date(year, second, first)
    if second > 12:
        return date(year, first, second)
    either = f"{date(year, second, first)} or {date(year, first, second)}"
    raise _UnclearError(f"is ambiguous: the day or the month could come first. Write {either}.")


def written(moment: datetime) -> str:
    return units.when(moment)

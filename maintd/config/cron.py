"""Cron expressions, read as cron reads them."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
FORM = 'Write minute, hour, day of month, month and weekday, as in "17 2 * * SUN", or "@daily", "@weekly" or "never".'


def normalize(text: str) -> str:
    """The five fields with single spaces. Raises ValueError for a line that is wrong or would never fire."""
    expression = " ".join(text.split())
    expression = NICKNAMES.get(expression.lower(), expression)
    # A sixth field is the second to some schedulers and the year to others.
    if len(expression.split()) != 5 or len(expression) > 500:
        raise ValueError(f"is not a cron line of five fields. {FORM}")
    try:
        fires = next(CronSim(expression, datetime.now(UTC)), None)
    except CronSimError as error:
        raise ValueError(f"would never fire: {str(error).lower()}. {FORM}") from None
    if fires is None:
        raise ValueError(f"would never fire. {FORM}")
    return expression


def zone(name: str | None) -> tzinfo:
    """The named time zone, or the machine's."""
    if name:
        return ZoneInfo(name)
    import tzlocal

    try:
        return tzlocal.get_localzone()
    except (LookupError, ValueError, OSError):
        # TZ holds a POSIX rule such as "CET-1", which has no entry in the zone database.
        return datetime.now(UTC).astimezone().tzinfo or UTC


def next_slot(expression: str, timezone: str | None, after: datetime) -> datetime:
    """The first time strictly later than `after`, in UTC. A time that the clocks skip or repeat comes once."""
    # Started inside the repeated hour, cronsim offers that hour's first pass, which is already over.
    slots = (slot.astimezone(UTC) for slot in CronSim(expression, after.astimezone(zone(timezone))))
    return next(slot for slot in slots if slot > after)

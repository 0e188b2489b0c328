"""One value of the file, as people write it.

Each reader raises ValueError with the rest of a sentence that begins with the key and its value.
"""

import difflib
import ipaddress
import os
import re
import unicodedata
import zoneinfo
from collections.abc import Callable, Iterable
from pathlib import Path

from maintd.base.units import DAY, HOUR, MINUTE
from maintd.config import cron

NEVER = ("never", "off")
SHARES = ("//", "\\")
"""How the address of a network share starts."""
MAX_SECONDS = 1000 * 365 * DAY
SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("ms millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("min mins minute minutes", MINUTE),
        ("h hr hrs hour hours", HOUR),
        ("d day days", DAY),
        ("w wk wks week weeks", 7 * DAY),
        ("mo month months", 30 * DAY),
        ("y yr yrs year years", 365 * DAY),
    )
    for spelling in spellings.split()
}
BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]+)\s*")
_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)")
_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")


class UnsetError(ValueError):
    """The value is well formed, but refers to something that this process cannot see."""

    def __init__(self, problem: str, instead: dict[str, object] | None = None) -> None:
        super().__init__(problem)
        self.instead = instead or {}
        """The settings to go on with, by attribute name."""


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100].lower().replace("-", "_"), list(known), n=1)
    return f"Did you mean `{close[0]}`?" if close else ""


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("is not text. Put it in double quotes.")
    if not value.strip() or "\0" in value:
        raise ValueError("is empty or holds NUL. Give a value, or remove the line.")
    return value.strip()


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("is neither true nor false. Write one of those.")
    return word in ("true", "yes", "on", "1")


def at_least(minimum: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        match = re.fullmatch(r"(\d{1,9})(\.0)?", str(value).strip())
        if not match or int(match[1]) < minimum:
            raise ValueError(f"is not a whole number of {minimum} or more. Write one, such as 8.")
        return int(match[1])

    return read


def one_of(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = "off" if value is False else str(value).strip().lower()
        if word not in choices:
            listed = ", ".join(f'"{choice}"' for choice in choices)
            raise ValueError(f"is not one of {listed}. {suggestion(word, choices) or 'Choose one of those.'}")
        return word

    return read


def _quantities(value: object, noun: str, examples: str) -> list[tuple[float, str]]:
    written = str(value).strip().lower()
    if written.startswith(("-", "\N{MINUS SIGN}")):
        raise ValueError(f"is negative. Write {examples}.")
    if re.fullmatch(r"[\d.]+", written):
        raise ValueError(f"has no unit. Write {examples}.")
    if not written or len(written) > 100 or _QUANTITY.sub("", written):
        raise ValueError(f"is not {noun}. Write {examples}.")
    if grouped := _THOUSANDS.search(written):
        either = f"{grouped[0].replace('.', '')} or {grouped[0]}0"
        raise ValueError(f"is ambiguous: the point could mark thousands or a fraction. Write {either}.")
    return [(float(number), unit) for number, unit in _QUANTITY.findall(written)]


def duration(value: object) -> float:
    examples = 'a number and a unit, such as "30s", "5min", "12h" or "60d"'
    seconds = 0.0
    for number, unit in _quantities(value, "a duration", examples):
        if unit == "m":
            raise ValueError(
                f'is ambiguous: "m" could be minutes or months. Write "{number:g}min" or "{number * 30:g}d".'
            )
        if unit not in SECONDS:
            raise ValueError(f"has an unknown unit. Write {examples}.")
        seconds += number * SECONDS[unit]
    if seconds > MAX_SECONDS:
        raise ValueError(f"is over a thousand years. Write {examples}.")
    return seconds


def interval(value: object) -> float:
    if not 0.1 <= (seconds := duration(value)) <= DAY:
        raise ValueError('is out of range. Write something between "100ms" and "1d".')
    return seconds


def interval_or_never(value: object) -> float | None:
    return None if value is False or str(value).strip().lower() in NEVER else interval(value)


def span(value: object) -> float:
    """How far back points reach. They cannot be kept for ever, and another key turns them off."""
    if str(value).strip().lower() in (*NEVER, "forever") or (seconds := duration(value)) == 0:
        raise ValueError('is not a length of time. Write one such as "7d"; schedule.capture = "never" keeps no points.')
    return seconds


def retention(value: object) -> float | None:
    if str(value).strip().lower() in (*NEVER, "forever"):
        return None
    if (seconds := duration(value)) == 0:
        raise ValueError('is ambiguous: zero could mean at once or never. Write "never", or an age such as "1d".')
    return seconds


def size(value: object) -> int:
    examples = 'a number and a unit, such as "500MB" or "5GB"'
    (number, unit), *more = _quantities(value, "a size", examples)
    if more or unit not in BYTES or number * BYTES[unit] < 1:
        raise ValueError(f"is not a size above zero. Write {examples}.")
    return round(number * BYTES[unit])


def cron_line(value: object) -> str | None:
    return None if text(value).lower() in NEVER else cron.normalize(text(value))


def timezone(value: object) -> str:
    name = text(value)
    try:
        return zoneinfo.ZoneInfo(name).key
    except (LookupError, ValueError, OSError):
        known = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
        if found := known.get(name.lower().replace(" ", "_")):
            return found
        close = difflib.get_close_matches(name[:100].lower(), known, n=1)
        example = known[close[0]] if close else "Europe/Berlin"
        raise ValueError(f'is not a time zone known here. Write a name such as "{example}".') from None


def loopback_address(value: object) -> str:
    host, _, port = str(value).strip().rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65_536:
        raise ValueError('is not an address and a port. Write something like "127.0.0.1:9791".')
    host = "127.0.0.1" if host.lower() in ("", "localhost") else host
    try:
        is_loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        raise ValueError(f'is not a loopback address, and the port has no password. Write "127.0.0.1:{port}".')
    return f"{host}:{int(port)}"


def file_name(value: object) -> str:
    if not re.fullmatch(r"\w[\w. -]{0,79}", name := unicodedata.normalize("NFC", text(value))):
        raise ValueError("cannot be part of a file name. Use letters, digits, dots, dashes and underscores.")
    return name


def unit_name(value: object) -> str:
    if not re.fullmatch(r"\w[\w.@:\\-]{0,254}", name := text(value)):
        raise ValueError('is not the name of a systemd unit. Write something like "hermes-gateway".')
    return name


def command(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not value or not all(isinstance(word, str) for word in value):
        raise ValueError('is not a list of words, and no shell will split it. Write ["docker", "stop", "hermes"].')
    if not value[0].strip() or any("\0" in word for word in value):
        raise ValueError("names no program, or holds NUL. Start the list with the program.")
    return tuple(value)


def expand(written: str) -> str:
    """Replace $VAR and ${VAR}; $$ is a dollar sign. An unset variable is never taken for empty."""

    def replace(match: re.Match[str]) -> str:
        name = match[2] or match[3]
        if found := match[1] or os.environ.get(name):
            return found
        # What follows a dollar sign in a URL may be the rest of a password.
        shown = f"${name}" if match[3] or match.start() == 0 or "://" not in written else "a variable"
        raise UnsetError(f"uses {shown}, which is not set. Set it, or write $$ for a dollar sign.")

    return _VARIABLE.sub(replace, written)


def path(value: object) -> Path:
    """Still relative, if it was written so."""
    try:
        return Path(expand(text(value))).expanduser()
    except RuntimeError:
        raise ValueError("names the home folder of an unknown user. Write the full path.") from None


def folder_here(value: object) -> Path:
    """A remote written in this key would quietly become a folder beside the configuration file."""
    written = expand(text(value))
    if names_a_remote(written) or written.startswith(SHARES):
        raise ValueError(
            "names a remote or a share, and this key takes a folder on this machine. "
            "Put a remote in backup.offsite; give a share by the folder where it is mounted."
        )
    return path(value)


def names_a_remote(place: str) -> bool:
    """As rclone reads it: a name, perhaps with options, and then a colon."""
    return re.match(r"[^/~]*:|[^/~]*,.*:", place) is not None

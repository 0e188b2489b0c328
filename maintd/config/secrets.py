"""Values that may hold credentials: where they come from, and how they are shown."""

import re
from pathlib import Path

from maintd.config import source, values
from maintd.errors import UsageError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://")


def resolve(value: object, folder: Path) -> list[str]:
    """The value with its variables replaced; for "file:PATH", the lines of that file."""
    written = values.text(value)
    if re.fullmatch(r"env:\w+", written):
        written = f"${written.removeprefix('env:')}"
    if not written.startswith("file:"):
        return [values.expand(written).strip()]
    file = folder / values.path(written.removeprefix("file:"))
    try:
        lines = [line.strip() for line in source.read_text(file).splitlines()]
    except UsageError as error:
        raise values.UnsetError(f"comes from a file. {error}") from None
    if found := [line for line in lines if line and not line.startswith("#")]:
        return found
    raise values.UnsetError(f"comes from {file}, which is empty. Put the value there.")


def _single(value: object, folder: Path) -> str:
    first, *more = resolve(value, folder)
    if more:
        raise ValueError("comes from a file of several lines. Leave one.")
    return first


def alert_urls(value: object, folder: Path) -> tuple[str, ...]:
    urls = [url for entry in (value if isinstance(value, list) else [value]) for url in resolve(entry, folder)]
    if not all(map(_URL.match, urls)):
        raise ValueError('holds something that is not a URL. Write Apprise URLs, such as "ntfys://HOST/TOPIC".')
    return tuple(dict.fromkeys(urls))


def web_url(value: object, folder: Path) -> str:
    if not re.fullmatch(r"(?i)https?://\S+", url := _single(value, folder)):
        raise ValueError('is not a web address. Write one that starts with "https://" or "http://".')
    return url


def remote(value: object, folder: Path) -> str:
    """An rclone destination. One with no remote's name in front is a folder on this machine."""
    place = _single(value, folder)
    if _URL.match(place) or place.startswith("-"):
        raise ValueError('is not an rclone destination. Run `rclone config`, then write "REMOTE:bucket/path".')
    if re.match(r"[^/~]*:|[^/~]*,.*:", place):
        return place
    return str(folder / Path(place).expanduser())


def mask(secret: str) -> str:
    """Enough to recognise the value by. Any part of a URL after its scheme can be a token."""
    if scheme := _URL.match(secret):
        return f"{scheme[0]}***"
    if with_options := re.match(r"(:?[\w. +@-]+),.*:", secret, re.DOTALL):
        return f"{with_options[1]},***"
    return secret

"""Values that may hold credentials: where they come from, and how they are shown."""

import re
from pathlib import Path

from maintd.config import source, values
from maintd.errors import UsageError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://")
_SECRET_KEY = "age-secret-key-1"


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
    """One whose secret is missing does not take the others with it: the error carries them."""
    urls, missing = [], []
    for entry in value if isinstance(value, list) else [value]:
        try:
            urls += resolve(entry, folder)
        except values.UnsetError as error:
            missing.append(error)
    if not all(map(_URL.match, urls)):
        raise ValueError('holds something that is not a URL. Write Apprise URLs, such as "ntfys://HOST/TOPIC".')
    usable = tuple(dict.fromkeys(urls))
    if missing:
        raise values.UnsetError(str(missing[0]), instead={"urls": usable, "some_left_out": True})
    return usable


def web_url(value: object, folder: Path) -> str:
    if not re.fullmatch(r"(?i)https?://\S+", url := _single(value, folder)):
        raise ValueError('is not a web address. Write one that starts with "https://" or "http://".')
    return url


def remote(value: object, folder: Path) -> str:
    """An rclone destination. A folder must be written as one, or a remote that lacks its colon would become one."""
    place = _single(value, folder)
    if _URL.match(place) or place.startswith(("-", *values.SHARES)):
        raise ValueError('is not an rclone destination. Run `rclone config`, then write "REMOTE:bucket/path".')
    if values.names_a_remote(place):
        return place
    if not place.startswith(("/", "~", "./", "../")):
        raise ValueError(
            'has no colon, so it names no remote. Write "REMOTE:path", or the full path of a folder on another disk.'
        )
    return str(folder / values.path(place.replace("$", "$$")))


def public_keys(value: object, folder: Path) -> tuple[str, ...]:
    """Recipients for age. They are no secret, but the line next to one in a key file is."""
    entries = value if isinstance(value, list) else [value]
    lines = [str(value)] if _SECRET_KEY in str(value).lower() else [x for e in entries for x in resolve(e, folder)]
    keys = re.findall(r"[^\s,]+", " ".join(lines).lower())
    advice = 'Write the public key, which starts with "age1": `age-keygen -y FILE` prints it.'
    if any(_SECRET_KEY in key for key in keys):
        raise ValueError(f"holds a secret key, which belongs elsewhere than on this machine. {advice}")
    for number, key in enumerate(keys, start=1):
        if not re.fullmatch("age1[a-z0-9]{58}", key):
            raise ValueError(f"holds something that is not an age public key of 62 characters. {advice}")
        if not _is_recipient(key):
            raise ValueError(f"has a typing error in key {number}: its checksum does not fit. Copy it again.")
    return tuple(dict.fromkeys(keys))


def _is_recipient(key: str) -> bool:
    import pyrage  # type: ignore[import-untyped]  # here, so that only those who encrypt load it

    try:
        pyrage.x25519.Recipient.from_str(key)
    except pyrage.RecipientError:
        return False
    return True


def mask(secret: str) -> str:
    """Enough to recognise the value by. Any part of a URL after its scheme can be a token."""
    if scheme := _URL.match(secret):
        return f"{scheme[0]}***"
    if with_options := re.match(r"(:?[\w. +@-]+),.*:", secret, re.DOTALL):
        return f"{with_options[1]},***"
    return secret

"""Finding the configuration file, and reading it whichever editor saved it."""

import json
import os
import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

from maintd.errors import UsageError

MAX_BYTES = 1_000_000
SYSTEM_FILE = Path("/etc/maintd/config.toml")


def xdg_folder(variable: str, fallback: str) -> Path:
    """The same on macOS as on Linux. The specification says to ignore a relative value."""
    folder = Path(os.environ.get(variable, ""))
    return folder if folder.is_absolute() else Path.home() / fallback


def config_home() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config")


def state_home() -> Path:
    return xdg_folder("XDG_STATE_HOME", ".local/state") / "maintd"


def user_file() -> Path:
    return config_home() / "maintd" / "config.toml"


def default_file() -> Path | None:
    # A dangling link counts as present: running on the defaults instead could prune what the file keeps.
    return next((file for file in (user_file(), SYSTEM_FILE) if os.path.lexists(file)), None)


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"{file} does not exist.", "Check the path, or create the file.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.", "Check the path and its permissions.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{file} is over 1 MB, too large to hold settings.", "Check that it is the right file.")
    try:
        return re.sub(r"\r+\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}, line {line}, is not UTF-8 or UTF-16 text.", "Save the file as UTF-8.") from None


def read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    # tomllib takes quadratic time over a dotted key, which no real file has at this length.
    if re.search(r"(?m)^(?:[^.\n=#]*\.){100}", text):
        raise UsageError(f"{file} has a key of over 100 parts.", "Check that it is the right file.")
    try:
        return tomllib.loads(text, parse_float=Decimal)  # a float would turn 1.000, which may be a thousand, into 1
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file} is not valid TOML: {error}.", _hint(text, str(error))) from None
    except (RecursionError, ValueError):
        raise UsageError(f"{file} holds a value far too long or deep.", "Check that it is the right file.") from None


def _hint(text: str, message: str) -> str:
    """Never quotes the line, which may hold a secret."""
    at = re.search(r"at line (\d+)", message)
    line = (text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2])[:1000]
    if re.search("[\u201c\u201d\u201e\u2018\u2019]", line):
        return 'Replace the curly quotes with straight ones (").'
    if re.search("[\u00a0\u200b\ufeff]", line):
        return "Retype that line: it holds an invisible character, such as a non-breaking space."
    if line.lstrip().startswith("```"):
        return "Remove the lines of backticks, which were copied along from a page."
    if "\\" in line:
        return "Put text that holds a backslash in single quotes."
    if "twice" in message or "overwrite" in message:
        return "Keep one of the two."
    return 'Correct that line. Text needs quotes, as in older_than = "60d", and true and false are lower case.'

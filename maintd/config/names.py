"""What a database is called, going by its path."""

import re
import unicodedata
from pathlib import Path

_ANY_FILE = r"data|database|db|default|dev|development|index|main|prod|production|sqlite|storage|store"
_ANY_FOLDER = rf"{_ANY_FILE}|app|databases|home|instance|lib|local|opt|share|src|srv|state|var"


def word(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", unicodedata.normalize("NFC", text))[:48].strip(".-")


def of_file(path: Path) -> str:
    return word(path.stem) or "database"


def says_nothing(name: str) -> bool:
    return bool(re.fullmatch(rf"(?i)({_ANY_FILE})\d*", name))


def telling(path: Path) -> list[str]:
    """The file's name and those of the folders above it, nearest first, less those that any database might have."""
    below = path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path
    folders = [word(part) for part in reversed(below.parent.parts)]
    names = [] if says_nothing(of_file(path)) else [of_file(path)]
    names += [name for name in folders if name and not re.fullmatch(rf"(?i)({_ANY_FOLDER})\d*", name)]
    return names or [of_file(path)]

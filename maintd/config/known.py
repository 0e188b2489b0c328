"""What this user's maintd has settled about a database: its name, and where its copies lie.

It is one small file in the state folder. If that is lost, the repositories are searched for again.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from maintd.base import files

_FILE = "known.json"


class Known(msgspec.Struct):
    path: str = ""
    name: str = ""
    repositories: list[str] = []
    """Every folder that has been its repository."""
    disks: list[str] = []
    """The mount points under which its copies have been written, other than the database's own."""


def read(state_dir: Path) -> Known:
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode((state_dir / _FILE).read_bytes(), type=Known)
    return Known()


def write(state_dir: Path, known: Known) -> None:
    if known != read(state_dir):
        with suppress(OSError):  # a full state folder is no reason to go without a copy
            files.publish(files.make_folder(state_dir) / _FILE, msgspec.json.encode(known))


def forget(state_dir: Path) -> None:
    """The database has moved, or is no longer looked after. Its copies stay."""
    (state_dir / _FILE).unlink(missing_ok=True)


def every(state_home: Path) -> list[Known]:
    found = (read(file.parent) for file in sorted(state_home.glob(f"databases/*/{_FILE}")))
    return [known for known in found if known.path]

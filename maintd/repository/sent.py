"""What this repository has sent to one remote: an append-only log. Only what it lists is removed there.

So a machine that has lost its repository, or never had it, cannot erase what the remote holds.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from maintd.base import files

FOLDER = "sent"
_SUFFIX = ".jsonl"
_SPARE_LINES = 1000


class Sent(msgspec.Struct, omit_defaults=True):
    """One line. These fields are a stored format."""

    place: str
    name: str
    """Its path in the repository."""
    state: Literal["sending", "there", "lost", "removed"]
    """It is there only once it has been read back."""
    size_bytes: int = 0
    sha256: str = ""
    plain_sha256: str = ""
    """Of the local file that it was made from."""
    modified_ns: int = 0
    """That file's time, which spares reading it to see whether it has changed."""
    keys: str = ""
    """A digest of the public keys that it was encrypted to."""


class SentLog:
    """Write to it only under the mirror's lock."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.entries: dict[str, Sent] = {}
        """By place."""
        self._lines = 0
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in file.read_bytes().splitlines():
                with suppress(msgspec.DecodeError, UnicodeError):
                    self._take(msgspec.json.decode(line, type=Sent))

    @classmethod
    def of(cls, repository: Path, address: str) -> "SentLog":
        return cls(repository / FOLDER / (hashlib.sha256(os.fsencode(address)).hexdigest()[:16] + _SUFFIX))

    def others(self) -> list["SentLog"]:
        """Those of other addresses, which may be other ways to write this one."""
        return [SentLog(file) for file in sorted(self.file.parent.glob(f"*{_SUFFIX}")) if file != self.file]

    def _take(self, entry: Sent) -> None:
        self._lines += 1
        if entry.state == "removed":
            self.entries.pop(entry.place, None)
        else:
            self.entries[entry.place] = entry

    def note(self, entries: Iterable[Sent]) -> None:
        """They are on the disk when it returns."""
        entries = list(entries)
        if not entries:
            return
        for entry in entries:
            self._take(entry)
        if not self.file.exists() or self._lines > 2 * len(self.entries) + _SPARE_LINES:
            files.make_folder(self.file.parent)
            files.publish(self.file, _lines(self.entries.values()))
            self._lines = len(self.entries)
            return
        with self.file.open("ab") as opened:
            opened.write(_lines(entries))
            opened.flush()
            os.fsync(opened.fileno())

    def drop(self, places: Iterable[str]) -> None:
        self.note([Sent(place, "", "removed") for place in places if place in self.entries])


def _lines(entries: Iterable[Sent]) -> bytes:
    """Each begins with its newline, so that a torn one spoils no other."""
    return b"".join(b"\n" + msgspec.json.encode(entry) for entry in entries)

"""All that is noted about a repository's copies, in one `notes.json` among them. These fields are a stored format.

The files stay the index: a note on a copy that is gone means nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from maintd.base import files
from maintd.base.clock import Reading
from maintd.errors import UsageError

FORMAT = 1
FILE = "notes.json"


class RowLoss(Struct, frozen=True):
    """One table's rows in a backup, and later."""

    table: str
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.table} fell from {self.before:,} rows to {self.after:,}"


class CopyNote(Struct, omit_defaults=True):
    problem: str | None = None
    """Why it failed its last verification."""
    failed_at: datetime | None = None
    falls: list[RowLoss] = []
    """It is the last from before these, and stays until they are accepted."""
    seen_at: datetime | None = None
    """When they were first seen."""
    before_falls: bool = False
    """Of a chain: it holds rows that such a backup is too old for, and stays as long."""
    incident: bool = False
    """It is the last from before damage that still stands."""
    gone: dict[str, int] = {}
    """How many of its rows, by table, have gone on purpose since."""
    rewritten: str | None = None
    """The SHA-256 in its manifest since `forget` replaced it. No twin with another may heal it."""
    scheduled: bool = False
    """The daemon took it."""
    closed: bool = False
    """Of a chain: nothing is added to it."""
    inherited: bool = False
    """It came from another installation, so it is not sent. A backup or archive is not removed either."""
    borrowed: bool = False
    """Only the remote had it. `forget` keeps it here until its replacement has arrived there."""


class CapturesStopped(Struct, frozen=True):
    """A page changed behind SQLite's back. It counts only in its era. Earlier releases also stopped for history."""

    era: int
    about: Literal["history", "damage"]
    reason: str
    since: datetime


class MissingHistory(Struct, frozen=True):
    """The database went backwards. Until a restore or `accept`, the copies from before stay and new ones are marked."""

    reason: str
    since: datetime
    last_backup: int
    """The serial up to which every backup stays."""
    chains: list[int]
    """The serials of those that stay."""


class Upgrade(Struct):
    """The application changed its schema. The copy from before stays until a snapshot has been made of it."""

    key: str
    before_at: datetime
    """The time of that backup, or of the point in that chain."""
    seen_at: datetime


class Texts(Struct, omit_defaults=True):
    """The secrets that `forget --text` was asked for. Each has a number, which its marker bears."""

    begun: int = 0
    unfinished: dict[str, int] = {}
    """By two digits of a digest, which are too few to check a guess."""


class Rules(Struct, frozen=True):
    """The settings by which things are deleted."""

    keep_last: int
    keep_daily: int
    keep_weekly: int
    keep_monthly: int
    keep_points_s: float
    max_size_bytes: int | None
    max_points_bytes: int | None
    keep_archives_s: float | None
    pruning: str
    """A digest of the rules for the database's own rows."""


class Usual(Struct, frozen=True):
    """The configuration under which the copies are taken."""

    file: str | None
    rules: Rules | None
    """None if only its file is known."""


class Notes(Struct, omit_defaults=True):
    format: int
    copies: dict[str, CopyNote] = {}
    """By `Copy.key`."""
    serials: dict[str, int] = {}
    """The last that was given to a copy of each kind."""
    era: int = 0
    """Changes with each restore, repair and accept."""
    stopped: CapturesStopped | None = None
    missing: MissingHistory | None = None
    accepted_at: datetime | None = None
    """When missing history was last accepted. The marked copies up to then count like any other."""
    compared_from: int | None = None
    """The serial of the oldest backup whose rows should still be in the database, but for those that are `gone`."""
    forgotten: dict[str, list[str]] = {}
    """From each session that `forget` was asked for to those of its conversation."""
    texts: Texts = msgspec.field(default_factory=Texts)
    scrubbed: list[str] = []
    """Those of the sessions of which the last run left nothing in the database's free space."""
    forgotten_on: dict[str, list[str]] = {}
    """From each of those sessions and secrets to the logs, in `sent/`, of the remotes on which it was erased."""
    stayed: dict[str, int] = {}
    """From the mark of a session to the serial of the last archive from which the agent may not recall it."""
    clock: Reading | None = None
    usual: Usual | None = None
    keys: str = ""
    """A digest of the keys for which the newest chain was begun."""
    imported: list[str] = []
    """What the upgrade has taken in from an earlier layout, and could not remove there."""
    upgrades: list[Upgrade] = []
    """Newest first."""
    released: list[str] = []
    """The keys of the snapshots that `snapshot --remove` has let go."""
    digest_key: str = ""
    """For the digests in the lists of files."""
    lost: bool = False
    """Earlier notes could not be read, so any copy may have been pinned. None is removed until `accept`."""

    def of(self, key: str) -> CopyNote:
        """To read."""
        return self.copies.get(key) or CopyNote()

    def on(self, key: str) -> CopyNote:
        """To change."""
        return self.copies.setdefault(key, CopyNote())

    @property
    def captures_stopped(self) -> CapturesStopped | None:
        return self.stopped if self.stopped and self.stopped.era == self.era else None


class _Versioned(Struct):
    format: int


def read(folder: Path) -> Notes:
    try:
        data = (folder / FILE).read_bytes()
        if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
            raise UsageError(f"{folder / FILE} was written by a newer maintd.", "Upgrade maintd.")
        return msgspec.json.decode(data, type=Notes)
    except (FileNotFoundError, NotADirectoryError):
        return Notes(FORMAT)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Notes(FORMAT, lost=True)


@contextmanager
def changing(folder: Path) -> Iterator[Notes]:
    """Read, let the caller change them, and replace the file, all under a lock. A kill leaves the old or the new."""
    with files.locked(folder / ".notes.lock", f"Another maintd is changing {folder / FILE}."):
        notes = read(folder)
        before = msgspec.json.encode(notes)
        yield notes
        notes.copies = {key: note for key, note in notes.copies.items() if note != CopyNote()}
        if (after := msgspec.json.encode(notes)) != before:
            files.publish(folder / FILE, after)

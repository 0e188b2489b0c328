"""What we remember about a database, outside it. Losing this file loses no data."""

from datetime import datetime
from pathlib import Path

import msgspec
import structlog
from msgspec import Struct

from maintd.base import files
from maintd.config.settings import Target
from maintd.errors import UsageError
from maintd.model import Counters, Definition, Diagnosis, Finding, SearchSettings

FORMAT = 1
MAX_BYTES = 64_000_000


class Incident(Struct):
    """Damage, from when it is first seen until a full check passes."""

    opened_at: datetime
    findings: list[Finding] = []
    attempts: int = 0
    last_attempt_at: datetime | None = None
    raw_copy: str | None = None
    unwritable_at: datetime | None = None
    """When the write probe first failed."""
    writable_at: datetime | None = None
    """When it had last passed before that."""


class Undo(Struct, frozen=True):
    command: str
    at: datetime
    raw_copy: str
    overtaken: bool = False
    """Sessions or rows have been brought back since."""
    earlier: "Undo | None" = None
    """If this is of some rows or files: the last that was of the whole store."""
    files: str | None = None
    """The bundle of the other files that were replaced. If nothing else was, that is `raw_copy` too."""


class DoomedFile(Struct, frozen=True):
    """A file that goes once its session has, unless it has changed since it was archived."""

    session: str
    stamp: tuple[int, int] | None


class ArchivedSession(Struct, frozen=True, array_like=True):
    archive: str
    fingerprint: str


class ComparedTranscript(Struct, frozen=True, array_like=True):
    """Which of the messages in a session's file, by their places, the store was found to lack, and why."""

    messages: int
    digest: str
    """Of that many messages together."""
    taken_back: list[int]
    never_stored: list[int]


class Record(Struct):
    """Written only under the database's run lock; anybody may read it."""

    format: int = FORMAT
    schema: list[Definition] = []
    """The last known good one."""
    marks: Counters | None = None
    history_missing: str | None = None
    """Stays set until a restore, undo or accept, even if the sequences catch up."""
    wal: bool | None = None
    cuts_at_nul: bool | None = None
    """Whether the application's trigram tokenizer stops at the first NUL."""
    index_debt: bool = False
    """Prune left entries in the search indexes for the rebuild to clear."""
    rebuilt: dict[str, str] = {}
    """Each search index's fingerprint after our last rebuild."""
    diagnosis: Diagnosis | None = None
    incident: Incident | None = None
    undo: Undo | None = None
    stopped_service: str | None = None
    """A unit that we stopped and have yet to start again."""
    restored_sessions: dict[str, float] = {}
    """When each was brought back, which counts as activity."""
    counting_rows: dict[str, float] = {}
    """Digests of rows that came back with counts which include rows that have not, and when each was last seen."""
    transcripts: dict[str, ComparedTranscript] = {}
    """By session."""
    doomed_files: dict[str, DoomedFile] = {}
    """By name, from before a prune's first deletion until it has tidied up."""
    archived_sessions: dict[str, ArchivedSession] = {}
    """Those that are in an archive and still in the database, until the application deletes them."""
    unreproducible: dict[str, str] = msgspec.field(name="foreign", default_factory=dict)
    """The tables and search indexes that our SQLite cannot reproduce, and why, as the last check of pages found."""
    breaches: list[str] = []
    """The tables in which that check found rows that break a constraint."""
    search_settings: SearchSettings = {}
    application_sqlite: int | None = None
    """The last version in the file's header that was not maintd's own."""
    unlocked_writers: list[int] = []
    """Holders that were once seen writing without a lock. Between transactions they look like any other."""

    @property
    def wanted_copies(self) -> set[Path]:
        """The folders of the raw copies that the open incident and `undo` rest on."""
        users = (self.incident, self.undo, self.undo and self.undo.earlier)
        bundles = [user.files for user in users if isinstance(user, Undo)]
        return {Path(file).parent for file in (*(user.raw_copy for user in users if user), *bundles) if file}


class _Versioned(Struct):
    format: int


def load(target: Target) -> Record:
    path = target.state_dir / "record.json"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
        if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
            raise UsageError(f"{path} was written by a newer maintd.", "Upgrade maintd.")
        return msgspec.json.decode(data, type=Record)
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        structlog.get_logger().warning("state.unreadable", file=str(path))
        return Record()


def save(target: Target, record: Record) -> None:
    files.publish(files.make_folder(target.state_dir) / "record.json", msgspec.json.encode(record))


def forget(target: Target) -> None:
    (target.state_dir / "record.json").unlink(missing_ok=True)

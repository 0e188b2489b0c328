"""What the prune job asks of a profile."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass

from maintd.config.settings import Target
from maintd.model import Figures
from maintd.sqlite.connection import Connection
from maintd.sqlite.edits import Editor
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.relations import Reference, references
from maintd.sqlite.schema import Schema
from maintd.state import Record

BACKUP = "backup"
"""The name under which the verified backup is attached while we archive and delete."""
CHANGED = "changed_since_backup"
_RELEASES = {
    CHANGED: "until the next run",
    "referenced": "until the rows that point to them are gone",
    "implausible_time": "until their times are corrected",
    "keep_where": "while the rule's keep_where is true of them",
    "restored": "for one retention period from their restore",
    "too_large_to_split": "only the application can delete them",
}


@dataclass(frozen=True)
class EditContext:
    target: Target
    record: Record
    schema: Schema
    indexes: list[SearchIndex]
    now_s: float
    refusals: dict[str, str] | None = None
    """Why the rows of a table may not be changed."""
    archives: tuple[str, ...] = ()
    """The names of those that are good."""

    def refusal(self, table: str) -> str | None:
        return (self.refusals or {}).get(table)

    @property
    def editor(self) -> Editor:
        return Editor(self.indexes, self.record.cuts_at_nul)


class Retention(ABC):
    """One pruning pass: plan on the backup, archive from the backup, delete what still equals the backup."""

    def __init__(self, context: EditContext) -> None:
        self.context = context
        self.spared: Counter[str] = Counter()
        """Old enough to go and yet kept, by reason."""
        self.planned: Counter[str] = Counter()
        self.deleted: Counter[str] = Counter()
        """Both by plural noun, such as "sessions" or a table's name."""
        self.preserved: Counter[str] = Counter()
        """To be archived and not deleted, because the application will delete them itself."""
        self.left_out: dict[str, str] = {}
        """The tables that cannot be pruned safely, each with the reason."""
        self.refused: list[str] = []
        """Those of them whose rule can never be followed, which is a fault of the configuration."""
        self.notes: list[str] = []

    @abstractmethod
    def plan(self, connection: Connection) -> None:
        """Choose what goes, and fill `planned` and `spared`. Only reads."""

    @abstractmethod
    def archive(self, connection: Connection) -> None:
        """Copy all that was planned from BACKUP into `main`, which has the same tables, empty."""

    @abstractmethod
    def delete(self, writer: Connection) -> Generator[None]:
        """Delete in small steps, each checked again first. Any yield may be a commit, and the last one ever."""

    def release(self, reason: str) -> str:
        """What would let go of the rows that are spared for this reason."""
        return _RELEASES.get(reason, "")

    def cost(self) -> str:
        """For the dry run: what the application will miss."""
        return ""

    def sessions(self) -> list[str]:
        """The ids of those that are planned to go."""
        return []

    def keys(self, connection: Connection) -> list[Reference]:
        """The foreign keys for the archive, each with the action that the plan has given it."""
        return references(connection, self.context.schema)

    def note_archive(self, name: str | None) -> None:  # noqa: B027  (most archive only what they delete)
        """This pass's archive is safely stored, or it needed none."""

    def gone(self) -> list[str]:
        """The ids of the sessions that this pass has deleted."""
        return []

    def begin(self) -> None:  # noqa: B027  (most have nothing outside the database)
        """Note in the record what `finish` will have to do, so that the next run can make up for a kill."""

    def finish(self) -> Figures:
        """Tidy up outside the database, once every deletion is committed."""
        return {}

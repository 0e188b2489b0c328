"""What every part of one salvage works with."""

from dataclasses import dataclass, field

from maintd.apps.recovery import Recovery, Row
from maintd.salvage.record_layout import Table
from maintd.salvage.rejects import Rejects
from maintd.sqlite.connection import Connection
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree

MAX_SESSIONS = 100_000


@dataclass
class Context:
    survey: Survey
    store: Connection
    """The new database, with `work` attached for notes."""
    rejects: Rejects
    recovery: Recovery
    trees: dict[str, tuple[Table, Tree]]
    """Every table of the damaged file, by name, whether it is salvaged or not."""
    doubts: dict[str, None] = field(default_factory=dict)
    sessions: set[str] = field(default_factory=set)
    index_trees: dict[str, Tree] = field(default_factory=dict)
    foreign_orders: set[str] = field(default_factory=set)
    """The damaged tables without rowids whose rows lie in an order that only the application knows."""

    def doubt(self, reason: str) -> None:
        self.doubts[reason] = None

    def affect(self, table: Table, row: Row) -> None:
        if len(self.sessions) < MAX_SESSIONS and (session := self.recovery.session_of(table.name, row)):
            self.sessions.add(session.encode(errors="replace").decode())

    def find(self, name: str, rowid: int) -> Row | None:
        if name not in self.trees:
            return None
        table, tree = self.trees[name]
        record = self.survey.find(tree, rowid)
        return table.row(record) if record and table.fits(record) else None

"""The generic profile: all that can be said of a database without knowing its application."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from maintd.apps.recovery import Recovery
from maintd.apps.sessions import Past, Sessions
from maintd.config.settings import Target
from maintd.control import Control
from maintd.model import Definition, Figures
from maintd.rows.contents import Contents
from maintd.rows.expire import ExpireRetention
from maintd.rows.retention import EditContext, Retention
from maintd.sqlite import fts
from maintd.sqlite.connection import Connection
from maintd.sqlite.database import Database
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema
from maintd.state import Record

Work = Literal["prune", "rebuild", "repair"]


class App:
    name = "generic"
    recovery = Recovery()
    contents = Contents()
    counted: tuple[str, ...] = ()
    """The tables whose row counts people care about. Empty means all."""
    stock = False
    """The application is known to use SQLite as it comes, and to keep its own constraints."""
    builds_missing_search = False
    """It makes its search indexes again when it opens a file without them, so a backup can leave them out."""
    unreferenced_rowids: tuple[str, ...] = ()
    """Tables whose rowids are known to mean nothing."""
    sessions: Sessions | None = None
    debris: tuple[str, ...] = ()
    """How the names end of the copies that the application leaves of a damaged database."""
    restart_advice = "If the application has met the damage, it may need a restart."

    def indexes(self, schema: Schema, connection: Connection | None = None) -> list[SearchIndex]:
        """Every full-text index with its source. Holds that are noted in the data need the connection."""
        return [
            self._with_source(index, schema)
            if index.can_tokenize
            else replace(index, left_alone=f"maintd lacks its tokenizer, {index.tokenizer[0]}", off_limits=True)
            for index in fts.describe(schema)
        ]

    def _with_source(self, index: SearchIndex, schema: Schema) -> SearchIndex:
        """Derived only where a trigger copies every row unchanged. Anything else may hold text of its own."""
        if index.module != "fts5" or index.option("content") == "" or index.option("locale") == "1":
            return index
        feed = fts.feed(index)
        if index.inline:
            copy_is_gone = f"{index.name}_content" not in schema
            return replace(index, source=feed.source if feed and copy_is_gone else index.own_copy())
        if feed and (feed.conditional or not feed.verbatim):
            return replace(index, source=feed.source)
        # The application may also take rows out with code of its own. `search.observed` finds out whether it does.
        return replace(index, source=index.external(), derived=fts.mirrors(index), may_lack="1")

    def lost_definitions(self, schema: Schema, connection: Connection | None = None) -> list[Definition]:
        """Search tables and triggers that ought to be there and are not, rebuilt from what is left."""
        return []

    def is_switched_off(self, index_name: str, connection: Connection) -> bool:
        """Whether the application has dropped this index's triggers on purpose."""
        return False

    def backfill_pending(self, connection: Connection) -> bool:
        """While it is, the indexes can only be rebuilt all together."""
        return False

    def can_backfill(self, index: SearchIndex) -> bool:
        """Whether the application can open, write and delete while this index lacks its older rows."""
        return False

    def unfilled_to(self, index: SearchIndex, connection: Connection) -> int | None:
        """The highest id that our own backfill has yet to index. None if there is none, or it was taken over."""
        return None

    def begin_backfill(self, connection: Connection, lowest: int, highest: int) -> None:
        """Make the triggers of external-content indexes pass over these ids."""

    def lower_backfill(self, connection: Connection, highest: int) -> None:
        """The rows above this id are indexed now."""

    def end_backfill(self, connection: Connection) -> None:
        """Called in the transaction that puts complete indexes in place."""

    def write_like_the_application(self, connection: Connection) -> bool:
        """Make a typical write, which the caller rolls back. False if we know of none."""
        return False

    def retention(self, context: EditContext) -> Retention | None:
        return ExpireRetention(context) if context.target.expire else None

    def own_retention_s(self, path: Path, schema: Schema) -> float | None:
        """The age at which the application deletes history by itself, if it does."""
        return None

    def advice(self, target: Target, schema: Schema, reader: Connection) -> Iterator[tuple[str, str, str]]:
        """For the doctor: each warning's name, finding and remedy."""
        return iter(())

    def unsaved_history(self, db: Database, target: Target, record: Record, past: Past) -> tuple[list[str], Figures]:
        """Notes and figures on what the application has written beside the database and not in it."""
        return [], {}

    @contextmanager
    def locking(self, path: Path, work: Work, control: Control) -> Iterator[None]:
        """Keep the application's own upkeep from overlapping with ours."""
        yield

    def is_being_repaired(self, path: Path) -> bool:
        """Whether the application is at work on its own schema or indexes."""
        return False

    def own_backups(self, path: Path) -> list[Path]:
        """Copies that the application made itself, newest first: plain databases, or zips that hold one."""
        return []

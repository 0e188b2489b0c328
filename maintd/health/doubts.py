"""When rows and their index disagree, either may be the damaged one. A backup from before the incident is asked."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from maintd.errors import BadCopyError
from maintd.health import fts_quick
from maintd.repository.copy import Copy
from maintd.sqlite.connection import (
    Connection,
    among,
    attached,
    column,
    listed,
    open_frozen,
    open_reader,
    quote,
    rows,
    value,
)
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault, catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.relations import CHANGE, differences
from maintd.sqlite.schema import Shape, name_list
from maintd.visit import Visit

BACKUP = "backup"
_NAMED_ROWS = 10
_WORDS_TRIED = 20


@dataclass(frozen=True)
class Mismatch:
    index: str
    table: str
    rowids: list[int]

    def __str__(self) -> str:
        more = f" and {len(self.rowids) - _NAMED_ROWS:,} more" if len(self.rowids) > _NAMED_ROWS else ""
        return f"{self.table} {', '.join(map(str, self.rowids[:_NAMED_ROWS]))}{more}"


class BackupComparison:
    """It only reads. Where damage keeps it from telling, it has no doubt to offer."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._asked = False
        self._backup: Path | None = None

    @property
    def backup(self) -> Path | None:
        """Unpacked on first use. One taken since the damage was seen would only repeat the rows as they are."""
        visit, incident = self._visit, self._visit.record.incident
        if not self._asked:
            self._asked = True
            for copy in [] if visit.private else visit.repository.local("backup"):
                if copy.good and incident and copy.taken_at <= incident.opened_at and self._opens(copy):
                    break
        return self._backup

    def _opens(self, copy: Copy) -> bool:
        try:
            self._backup = self._visit.repository.open(copy, self._visit.scratch("asked.db")).plain
        except BadCopyError:
            return False
        return True

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        with closing(open_reader(self._visit.target.path)) as live:
            if self.backup:
                with attached(live, self.backup, BACKUP), self._visit.db.long_read(live, "asking the backup"):
                    yield live
            else:
                with self._visit.db.long_read(live, "comparing an index"):
                    yield live

    def about_index(self, name: str, *, unsettled: bool = False) -> Mismatch | None:
        """The rows of which the index has another version. With a backup, only those where it has that one too.

        Or else the `unsettled` ones: all but those that a backup has just as the table has them.
        """
        with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED), self._reading() as live:
            table = value(live, "SELECT tbl_name FROM main.sqlite_master WHERE type = 'index' AND name = ?", name)
            keys = [key[2] for key in rows(live, f"PRAGMA main.index_info({quote(name)})")]
            rowid = Shape.of(live, table).rowid
            if not rowid or None in keys:  # SQLite would read the table for what the entries hold
                return None
            fields = ", ".join(f"{field} COLLATE BINARY" for field in map(quote, (rowid, *keys)))
            now, then = (f"SELECT {fields} FROM {db}.{quote(table)} NOT INDEXED" for db in ("main", BACKUP))
            differing = f"SELECT {fields} FROM main.{quote(table)} INDEXED BY {quote(name)} EXCEPT {now}"
            if self.backup and not unsettled:
                return _doubt(name, table, column(live, f"{differing} INTERSECT {then}"))
            ids = set(column(live, differing))
            if self.backup:
                with catching_damage():  # it may be older than the table
                    ids -= set(column(live, f"{now} WHERE {quote(rowid)} {among()} INTERSECT {then}", listed(ids)))
            return _doubt(name, table, list(ids))
        return None

    def is_of_keyed_table(self, index: str) -> bool:
        """Such rows have no rowid to name them by. Salvage compares them with the backup's."""
        with self._visit.db.read() as live:
            table = value(live, "SELECT tbl_name FROM sqlite_master WHERE type = 'index' AND name = ?", index)
            return not Shape.of(live, table).rowid

    def about_search(self, index: SearchIndex) -> Mismatch | None:
        """As for an ordinary index."""
        with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED), self._reading() as live:
            if index.inline and not index.derived:
                return self._about_own_text(live, index)
            if not (index.source and index.source.table):
                return None
            ids = fts_quick.differing_text(live, index) if index.inline else []
            if self.backup:
                ids = ids if index.inline else _edited(live, index.source.table)
                with closing(open_frozen(self.backup)) as old:
                    ids = [id for id in ids if _holds_the_old_version(live, old, index, id)]
                    ids += self._only_indexed(live, old, index)
            return _doubt(index.name, index.source.table, ids)
        return None

    def _only_indexed(self, live: Connection, old: Connection, index: SearchIndex) -> list[int]:
        """Rows that the table lacks, while the index and the backup have them. A deletion would have left neither."""
        assert index.source and index.source.table
        strays = fts_quick.strays(live, index, index_debt=self._visit.record.index_debt)
        table, key = quote(index.source.table), quote(index.source.key)
        ids = column(live, f"SELECT {key} FROM {BACKUP}.{table} WHERE {key} {among()}", listed(strays))
        return [id for id in ids if not index.inline or _holds_the_old_version(live, old, index, id)]

    def unsettled_in_search(self, index: SearchIndex) -> Mismatch | None:
        """As for an ordinary index."""
        if not self.backup:
            return self.about_search(index)
        if not (index.inline and index.derived and index.source and index.source.table):
            return None
        with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED), self._reading() as live:
            ids = fts_quick.differing_text(live, index)
            with catching_damage(), closing(open_frozen(self.backup)) as old:
                ids = [id for id in ids if _texts(live, index.rows, index, id) != _texts(old, index.rows, index, id)]
            return _doubt(index.name, index.source.table, ids)
        return None

    def _about_own_text(self, live: Connection, index: SearchIndex) -> Mismatch | None:
        table = f"{index.name}_content"
        if not self.backup or index.module != "fts5":
            return None
        lost = f"SELECT id FROM main.{index.shadow('docsize')} EXCEPT SELECT id FROM main.{quote(table)}"
        ids = (
            column(live, f"{lost} INTERSECT SELECT id FROM {BACKUP}.{quote(table)}") if "docsize" in index.parts else []
        )
        with closing(open_frozen(self.backup)) as old:
            ids += [id for id in _edited(live, table) if _finds_the_old_words(live, old, index, id)]
        return _doubt(index.name, table, ids)

    def put_back(self, writer: Connection, doubt: Mismatch) -> None:
        """Give the rows the backup's values. The caller has attached it, and has turned the triggers off.

        OR ABORT overrides a table's ON CONFLICT REPLACE, which would delete a newer row that has one of the values.
        """
        shape, table = Shape.of(writer, doubt.table), quote(doubt.table)
        old = Shape.of(writer, doubt.table, BACKUP).columns
        key, names = quote(shape.key[0]), name_list(name for name in shape.columns if name in old)
        chosen = f"FROM {BACKUP}.{table} AS old WHERE old.{key}"
        values = f"({names}) = (SELECT {names} {chosen} = live.{key})"
        ids = (listed(doubt.rowids),)
        writer.execute(f"UPDATE OR ABORT main.{table} AS live SET {values} WHERE {key} {among()}", ids)
        absent = f"{among()} AND old.{key} NOT IN (SELECT {key} FROM main.{table})"
        writer.execute(f"INSERT OR ABORT INTO main.{table} ({names}) SELECT {names} {chosen} {absent}", ids)


def versions(live: Connection, doubt: Mismatch) -> dict[int, tuple[object, ...]]:
    """Those of its rows that exist, each in a form that shows any change."""
    shape = Shape.of(live, doubt.table)
    key, fields = quote(shape.key[0]), ", ".join(f"CAST({quote(name)} AS BLOB)" for name in shape.columns)
    query = f"SELECT {key}, {fields} FROM main.{quote(doubt.table)} WHERE {key} {among()}"
    return {row[0]: row for row in rows(live, query, listed(doubt.rowids))}


def _doubt(index: str, table: str, rowids: list[int]) -> Mismatch | None:
    return Mismatch(index, table, sorted(set(rowids))) if rowids else None


def _edited(live: Connection, table: str) -> list[int]:
    """Since the backup, by the application or by damage."""
    shape, old = Shape.of(live, table), Shape.of(live, table, BACKUP).columns
    if not shape.rowid:
        return []
    common = Shape([name for name in shape.columns if name in old], shape.primary_key, shape.rowid)
    changes = differences(table, common, BACKUP, "main", removed=False)
    return column(live, f"SELECT {quote(shape.rowid)} FROM ({changes}) WHERE {CHANGE} = 'changed'")


def _texts(connection: Connection, source: str, index: SearchIndex, id: int) -> list[tuple[bytes | None, ...]]:
    return rows(
        connection, f"SELECT {', '.join(f'CAST({v} AS BLOB)' for v in index.values)} FROM {source} WHERE id = ?", id
    )


def _holds_the_old_version(live: Connection, old: Connection, index: SearchIndex, id: int) -> bool:
    if index.inline:
        return _texts(live, index.shadow("content"), index, id) == _texts(old, index.rows, index, id)
    return _finds_the_old_words(live, old, index, id)


def _finds_the_old_words(live: Connection, old: Connection, index: SearchIndex, id: int) -> bool:
    """Whether a search finds the row by the words that only the backup has, and not by those that took their place."""
    encoding, table = value(live, "PRAGMA encoding"), quote(index.name)

    def words(connection: Connection) -> set[str]:
        texts = (text or b"" for row in _texts(connection, index.rows, index, id) for text in row)
        return {word for text in texts for word in re.findall(r"[^\W_]{3,}", text.decode(encoding, "replace").lower())}

    def finds(tried: set[str]) -> bool:
        query = " ".join(map(quote, sorted(tried)[:_WORDS_TRIED]))
        return bool(value(live, f"SELECT 1 FROM main.{table} WHERE {table} MATCH ? AND rowid = ?", query, id))

    then, now = words(old), words(live)
    return bool(then - now) and finds(then - now) and not (now - then and finds(now - then))

"""A new FTS5 index, built in a file of its own where it holds nobody up.

Whatever the layout of the real index, this one is contentless, with its text in a plain table beside it.
The shadow tables come out the same, and the text tells us what to take out again when a row changes.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from maintd.control import Control
from maintd.search import parallel
from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, among, column, listed, literal, open_scratch, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import name_list
from maintd.sqlite.segments import MAX_SEGMENTS, STRUCTURE_ID, parse_structure


class ScratchIndex:
    def __init__(self, path: Path, index: SearchIndex, encoding: str, control: Control) -> None:
        self.index = index
        self._path, self._control = path, control
        self.db = open_scratch(path, f"PRAGMA encoding={literal(encoding)}")
        self._columns = name_list(index.columns)
        self._slots = ", ".join("CAST(? AS TEXT)" for _ in index.values)
        self._as_bytes = ", ".join(f"CAST({name} AS BLOB)" for name in index.values)
        value(self.db, "PRAGMA journal_mode=OFF")
        self.db.execute(f"CREATE TABLE _maintd_text (id INTEGER PRIMARY KEY, {', '.join(index.values)})")
        parallel.create_like(self.db, index)
        self.db.set_progress_handler(control.stop.is_set, 10_000)

    def close(self) -> None:
        self.db.close(force=True)

    def load(self, live: Connection, ids: list[int]) -> None:
        """Copy these rows' text, as bytes because it need not be valid UTF-8."""
        text = live.execute(f"SELECT id, {self._as_bytes} FROM {self.index.rows} WHERE id {among()}", (listed(ids),))
        self.db.executemany(f"REPLACE INTO _maintd_text VALUES (?, {self._slots})", text)

    def rows_with_nul(self, ids: list[int] | None = None) -> list[int]:
        chosen = (
            "_maintd_text" if ids is None else f"(SELECT * FROM _maintd_text WHERE id {among(literal(listed(ids)))})"
        )
        return nul.find_rows(self.db, self.index, chosen)

    def cut_at_nul(self, ids: list[int]) -> None:
        changes = ", ".join(f"{name} = {nul.cut(name)}" for name in self.index.values)
        self.db.execute(f"UPDATE _maintd_text SET {changes} WHERE id {among()}", (listed(ids),))

    def ids(self) -> list[int]:
        return column(self.db, "SELECT id FROM _maintd_text ORDER BY id")

    def build(self, *, compact: bool) -> None:
        """Index all that was loaded, as one segment if `compact` and otherwise as two."""
        parallel.fill(
            self._path, parallel.FTS, self.index, "_maintd_text", self.ids(), self._control, merge=not compact
        )
        if compact:
            self.compact()
        # From here on a change only adds segments, so what has been copied out stays valid.
        self.db.execute("INSERT INTO _maintd_fts (_maintd_fts, rank) VALUES ('crisismerge', ?)", (MAX_SEGMENTS - 1,))

    def compact(self) -> None:
        self.db.execute("INSERT INTO _maintd_fts (_maintd_fts) VALUES ('optimize')")

    def add(self, ids: list[int]) -> None:
        self.db.execute(
            f"INSERT INTO _maintd_fts (rowid, {self._columns}) "
            f"SELECT * FROM _maintd_text WHERE id {among()} ORDER BY id",
            (listed(ids),),
        )

    def remove(self, ids: list[int]) -> None:
        self.db.execute(
            f"INSERT INTO _maintd_fts (_maintd_fts, rowid, {self._columns}) "
            f"SELECT 'delete', * FROM _maintd_text WHERE id {among('?1')} ORDER BY id",
            (listed(ids),),
        )
        self.db.execute(f"DELETE FROM _maintd_text WHERE id {among()}", (listed(ids),))

    def differing(self, live: Connection) -> list[int]:
        """The rows that are not as they were loaded, found the slow way, for a source that no trigger tracks."""
        gone, changed = set(self.ids()), []
        same = f"SELECT 1 FROM _maintd_text WHERE id = ? AND ({', '.join(self.index.values)}) IS ({self._slots})"
        for row in live.execute(f"SELECT id, {self._as_bytes} FROM {self.index.rows}"):
            gone.discard(row[0])
            if not value(self.db, same, *row):
                changed.append(row[0])
        return sorted([*changed, *gone])

    def segment_ids(self) -> set[int]:
        record = value(self.db, "SELECT block FROM _maintd_fts_data WHERE id = ?", STRUCTURE_ID)
        return {segment.id for segment in parse_structure(record)}

    def read(self, part: str, where: str, args: Iterable[Any], limit: int) -> Iterator[list[tuple[Any, ...]]]:
        batch = []
        for row in self.db.execute(f"SELECT * FROM _maintd_fts_{part} WHERE {where}", tuple(args)):
            batch.append(row)
            if len(batch) == limit:
                yield batch
                batch = []
        if batch:
            yield batch

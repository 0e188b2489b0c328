"""Carrying a scratch index into the live file as plain tables, and putting those in the old ones' place."""

from collections.abc import Iterator

from maintd.model import Definition
from maintd.search.scratch import ScratchIndex
from maintd.sqlite.connection import Connection, among, listed, quote, rows, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pacer import STEP_BYTES, in_steps
from maintd.sqlite.schema import OURS, Schema, define, name_list, surgery
from maintd.sqlite.segments import AVERAGES_ID, SEGMENT_SHIFT, STRUCTURE_ID

BLOCK_BYTES = 4_000
SMALL_ROWS_PER_STEP = 500
FORMAT_VERSION = 4
"""Of an index from which nothing has been securely deleted; every SQLite with FTS5 reads it."""
SETTINGS = (
    "automerge",
    "crisismerge",
    "deletemerge",
    "hashsize",
    "insttoken",
    "pgsz",
    "rank",
    "secure-delete",
    "usermerge",
)


def shadow_table(index: SearchIndex, part: str, name: str) -> Definition:
    """As FTS5 itself would create it."""
    shapes = {
        "data": "(id INTEGER PRIMARY KEY, block BLOB)",
        "idx": "(segid, term, pgno, PRIMARY KEY(segid, term)) WITHOUT ROWID",
        "content": f"(id INTEGER PRIMARY KEY, {', '.join(index.values)})",
        "docsize": "(id INTEGER PRIMARY KEY, sz BLOB)",
        "config": "(k PRIMARY KEY, v) WITHOUT ROWID",
    }
    return Definition("table", name, name, "CREATE TABLE '" + name.replace("'", "''") + "'" + shapes[part])


class Staging:
    """No virtual table owns these tables, so half-filled they pass every check that the application runs."""

    def __init__(self, scratch: ScratchIndex, number: int) -> None:
        self.scratch = scratch
        self.index = index = scratch.index
        # An index that is its own source keeps its copy of the text where it is.
        self._names = {
            part: f"{OURS}{number}_{part}"
            for part in index.parts
            if part != "content" or index.source != index.own_copy()
        }
        self._copied: set[int] = set()

    def create(self, writer: Connection) -> None:
        self._copied = set()
        for part, name in self._names.items():
            writer.execute(f"DROP TABLE IF EXISTS {name}")
            define(writer, shadow_table(self.index, part, name))

    def push(self, writer: Connection, ids: list[int]) -> Iterator[int]:
        """Copy the scratch index's new segments, and these rows' entries. Yields rows done."""
        yield from self._copy(writer, "data", "id IN (?, ?)", (AVERAGES_ID, STRUCTURE_ID), 2)
        for segment in sorted(self.scratch.segment_ids() - self._copied):
            span = (segment << SEGMENT_SHIFT, (segment + 1) << SEGMENT_SHIFT)
            yield from self._copy(writer, "data", "id >= ? AND id < ?", span, STEP_BYTES // BLOCK_BYTES)
            yield from self._copy(writer, "idx", "segid = ?", (segment,), SMALL_ROWS_PER_STEP)
            self._copied.add(segment)
        for start in range(0, len(ids), SMALL_ROWS_PER_STEP):
            batch = ids[start : start + SMALL_ROWS_PER_STEP]
            for part in {"docsize", "content"}.intersection(self._names):
                writer.execute(f"DELETE FROM {self._names[part]} WHERE id {among()}", (listed(batch),))
            if "docsize" in self._names:
                yield from self._copy(writer, "docsize", f"id {among()}", (listed(batch),), len(batch))
            if "content" in self._names:
                yield from self._copy_text(writer, batch)
            yield len(batch)

    def _copy(self, writer: Connection, part: str, where: str, args: tuple[object, ...], limit: int) -> Iterator[int]:
        for batch in self.scratch.read(part, where, args, limit):
            writer.executemany(f"REPLACE INTO {self._names[part]} VALUES ({', '.join('?' * len(batch[0]))})", batch)
            yield 0

    def _copy_text(self, writer: Connection, ids: list[int]) -> Iterator[int]:
        """Straight from the source, whole and uncut. A row that changed meanwhile is in the log, and comes again."""
        size = " + ".join(f"ifnull(octet_length({name}), 0)" for name in self.index.values)
        query = f"SELECT id, {size} FROM _maintd_text WHERE id {among()}"
        sizes: list[tuple[int, int]] = rows(self.scratch.db, query, listed(ids))
        copy = f"REPLACE INTO {self._names['content']} SELECT * FROM {self.index.rows} WHERE id {among()}"
        for batch in in_steps(sizes, STEP_BYTES):
            writer.execute(copy, (listed(batch),))
            yield 0

    def swap(self, writer: Connection) -> None:
        """Exchange the tables' root pages. No definition or trigger changes, and the old index is never opened."""
        stored = Schema.read(writer)
        for part in self._names:
            if f"{self.index.name}_{part}" not in stored:
                define(writer, shadow_table(self.index, part, f"{self.index.name}_{part}"))
        config = self._names["config"]
        kept = f"SELECT {name_list(('k', 'v'))} FROM {self.index.shadow('config')} WHERE k {among()}"
        writer.execute(f"INSERT INTO {quote(config)} {kept}", (listed(SETTINGS),))
        writer.execute(f"INSERT INTO {quote(config)} VALUES ('version', ?)", (FORMAT_VERSION,))
        with surgery(writer):
            for part, staged in self._names.items():
                names = (staged, f"{self.index.name}_{part}")
                row = "type = 'table' AND name = ? COLLATE NOCASE"
                roots = [value(writer, f"SELECT rootpage FROM sqlite_master WHERE {row}", name) for name in names]
                writer.executemany(
                    f"UPDATE sqlite_master SET rootpage = ? WHERE {row}", zip(reversed(roots), names, strict=True)
                )

"""Indexing on two cores: each half of the rows in a file of its own, and then the two indexes joined.

FTS5 segments refer to nothing outside themselves, so joining is copying them under new numbers.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from maintd.base import files, workfiles
from maintd.control import Control
from maintd.sqlite import segments, standins
from maintd.sqlite.connection import Connection, among, attached, listed, open_scratch, quote, transaction, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import OURS, name_list
from maintd.sqlite.segments import AVERAGES_ID, SEGMENT_SHIFT, STRUCTURE_ID, Segment

FTS = f"{OURS}fts"
ROWS_PER_STEP = 2_000
BACKGROUND_NICENESS = 10
BYTES_PER_TEXT_BYTE = {True: 2.5, False: 0.5}
"""The size of an index, with and without the trigram tokenizer."""


def room_for(index: SearchIndex, text_bytes: float) -> float:
    """Twice in work files while it is merged, and once in the database."""
    return text_bytes * (3 * BYTES_PER_TEXT_BYTE[index.trigram] + index.inline)


def create_like(db: Connection, index: SearchIndex, database: str = "main") -> None:
    """A contentless twin named FTS. Its shadow tables come out the same as the real index's."""
    arguments = [*index.column_specs, "content=''", *index.token_options]
    db.execute(f"CREATE VIRTUAL TABLE {database}.{FTS} USING fts5({', '.join(arguments)})")
    # Merging along the way is wasted when all is merged at the end.
    db.execute(f"INSERT INTO {database}.{FTS} ({FTS}, rank) VALUES ('automerge', 0)")


def give_way() -> None:
    """Let the application have the processor before this thread."""
    if sys.platform == "linux":  # elsewhere this would slow the whole process, even while it holds a lock
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), BACKGROUND_NICENESS)


def fill(
    path: Path, name: str, index: SearchIndex, source: str, ids: list[int], control: Control, *, merge: bool
) -> None:
    """Index these rows of `source` into the empty shadow tables of `name`, all in one private file.

    `source` yields an id and the index's columns. No other connection may be in a transaction on that file.
    With `merge` each half becomes one segment; without it, the caller must merge them all.
    """
    size = min(ROWS_PER_STEP, len(ids) // 2 + 1)
    steps = [ids[start : start + size] for start in range(0, len(ids), size)]
    halves = {path.with_name(f"{path.name}.half{number}"): steps[number::2] for number in (0, 1)}
    abandoned = threading.Event()

    def build(half: Path) -> None:
        half.unlink(missing_ok=True)
        files.create(half).close()
        with closing(open_scratch(path)) as db:
            standins.lend_collations(db)
            db.set_progress_handler(lambda: control.stop.is_set() or abandoned.is_set(), 10_000)
            db.execute("ATTACH ? AS half", (half.absolute().as_uri(),))
            db.execute("PRAGMA half.journal_mode=OFF; PRAGMA half.synchronous=OFF").fetchall()
            create_like(db, index, "half")
            add = f"INSERT INTO half.{FTS} (rowid, {name_list(index.columns)}) SELECT * FROM {source}"
            with transaction(db):
                for step in halves[half]:
                    db.execute(f"{add} WHERE id {among()} ORDER BY id", (listed(step),))
                    control.advance(len(step))
                if merge:
                    db.execute(f"INSERT INTO half.{FTS} ({FTS}) VALUES ('optimize')")

    try:
        with ThreadPoolExecutor(max_workers=2, initializer=give_way) as threads:
            try:
                for finished in as_completed([threads.submit(build, half) for half in halves]):
                    finished.result()
            finally:
                abandoned.set()
        with closing(open_scratch(path)) as db:
            db.set_progress_handler(control.stop.is_set, 10_000)
            _join(db, name, index, list(halves))
    finally:
        for half in halves:
            workfiles.discard(half)


def _join(db: Connection, name: str, index: SearchIndex, halves: list[Path]) -> None:
    data, idx, docsize = (f"main.{quote(f'{name}_{part}')}" for part in ("data", "idx", "docsize"))
    copy_segment = f"""
        INSERT INTO {data} SELECT id + ((:new - :old) << {SEGMENT_SHIFT}), block FROM half.{FTS}_data
            WHERE id >= :old << {SEGMENT_SHIFT} AND id < (:old + 1) << {SEGMENT_SHIFT};
        INSERT INTO {idx} SELECT :new, term, pgno FROM half.{FTS}_idx WHERE segid = :old"""
    record = f"SELECT block FROM half.{FTS}_data WHERE id = ?"
    joined: list[Segment] = []
    totals: list[int] = []
    for half in halves:
        with attached(db, half, "half"), transaction(db):
            for segment in segments.parse_structure(value(db, record, STRUCTURE_ID)):
                joined.append(replace(segment, id=len(joined) + 1))
                db.execute(copy_segment, {"old": segment.id, "new": len(joined)})
            if "docsize" in index.parts:
                db.execute(f"INSERT INTO {docsize} SELECT * FROM half.{FTS}_docsize")
            its_totals = segments.varints(value(db, record, AVERAGES_ID))
            totals = [sum(pair) for pair in zip_longest(totals, its_totals, fillvalue=0)]
        workfiles.discard(half)
    records = [(AVERAGES_ID, segments.pack_varints(totals)), (STRUCTURE_ID, segments.pack_structure(joined))]
    db.executemany(f"REPLACE INTO {data} VALUES (?, ?)", records)

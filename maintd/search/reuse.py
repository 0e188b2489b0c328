"""Taking a search index over from the file that was salvaged, which is far faster than indexing again."""

from pathlib import Path

from maintd.base import files
from maintd.sqlite.connection import Connection, attached, column, quote, roll_back, value
from maintd.sqlite.edits import Editor
from maintd.sqlite.faults import REFUSALS
from maintd.sqlite.fts import SearchIndex
from maintd.visit import Visit

MOST_TO_MEND = 0.1
"""The share of rows. Beyond it, taking them out one by one costs about as much as starting afresh."""


def transplant(copy: Visit, index: SearchIndex, donor: Path) -> bool:
    """Into the copy's empty shadow tables, which stay empty if it does not work."""
    db = copy.db
    copy.control.step("indexing")
    files.need_space(db.path.parent, files.size_of(donor), "copying the search index")
    try:
        with db.writer() as writer, attached(writer, donor, "donor", frozen=False), db.slice():
            with db.stalling(writer, "copying the index", None):
                for shadow in map(quote, index.shadows):
                    # Without a WHERE, SQLite would copy the cells as they lie, in whatever order damage left them.
                    writer.execute(f"INSERT INTO main.{shadow} SELECT * FROM donor.{shadow} WHERE true")
                fits = _mend(writer, index, copy.record.cuts_at_nul)
            if not fits:
                roll_back(writer)
    except REFUSALS:  # trouble around the file will show again when the index is built
        return False
    return fits


def _mend(writer: Connection, index: SearchIndex, cuts_at_nul: bool | None) -> bool:
    """Follow the rows that were lost or came from elsewhere. Only an index with its own copy of the text can."""
    if "docsize" not in index.parts and not index.inline:
        return False
    own, source = f"main.{index.shadow('content' if index.inline else 'docsize')} AS own", f"{index.rows} AS source"
    same = " AND ".join(f"own.{name} IS source.{name}" for name in ("id", *(index.values if index.inline else ())))
    stale = column(writer, f"SELECT id FROM {own} WHERE NOT EXISTS (SELECT 1 FROM {source} WHERE {same})")
    absent = column(writer, f"SELECT id FROM {source} WHERE NOT EXISTS (SELECT 1 FROM {own} WHERE {same})")
    if not (stale or absent):
        return True
    if not index.inline or len({*stale, *absent}) > MOST_TO_MEND * value(writer, f"SELECT count(*) FROM {own}"):
        return False
    editor = Editor([index], cuts_at_nul)
    editor.unindex(writer, index, stale)
    editor.index(writer, index, absent)
    return True

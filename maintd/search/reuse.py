"""Taking a search index over from a file with much the same rows, which is far faster than indexing again."""

from pathlib import Path

from maintd.base import files
from maintd.sqlite.connection import Connection, among, attached, column, listed, roll_back, value
from maintd.sqlite.edits import Editor
from maintd.sqlite.faults import REFUSALS
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.schema import OURS
from maintd.visit import Visit

MOST_TO_MEND = 0.1
"""The share of rows. Beyond it, taking them out one by one costs about as much as starting afresh."""
DONOR = "donor"
_STALE = f"temp.{OURS}stale"


def transplant(copy: Visit, index: SearchIndex, donor: Path, *, donor_is_sound: bool) -> bool:
    """Into a private copy, which stays as it was if that does not work."""
    db = copy.db
    copy.control.step("indexing")
    files.need_space(db.path.parent, files.size_of(donor), "copying the search index")
    try:
        with db.writer() as writer, attached(writer, donor, DONOR, frozen=False), db.slice():
            with db.stalling(writer, "copying the index", None):
                fits = take_over(writer, index, copy.record.cuts_at_nul, donor_is_sound=donor_is_sound)
            if not fits:
                roll_back(writer)
    except REFUSALS:  # trouble around the file will show again when the index is built
        return False
    return fits


def take_over(writer: Connection, index: SearchIndex, cuts_at_nul: bool | None, *, donor_is_sound: bool) -> bool:
    """From the attached donor, following the rows that differ. False, with nothing changed, if too many do."""
    if "docsize" not in index.parts and not index.inline:
        return False
    values = ", ".join(index.values)
    theirs = _donors_rows(index)
    # Where damage hides the donor's rows, an index without its own text can still be taken as it is.
    compares_text = index.inline or donor_is_sound
    known = theirs if compares_text else f"{DONOR}.{index.shadow('docsize')}"
    same = " AND ".join(f"own.{name} IS source.{name}" for name in ("id", *(index.values if compares_text else ())))
    own, source = f"{known} AS own", f"{index.rows} AS source"
    stale = column(writer, f"SELECT id FROM {own} WHERE NOT EXISTS (SELECT 1 FROM {source} WHERE {same})")
    absent = column(writer, f"SELECT id FROM {source} WHERE NOT EXISTS (SELECT 1 FROM {own} WHERE {same})")
    most = MOST_TO_MEND * value(writer, f"SELECT count(*) FROM {known}") if compares_text else 0
    if len({*stale, *absent}) > most:
        return False
    for part in set(index.parts) - {"config"}:
        # Without a WHERE, SQLite would copy the cells as they lie, in whatever order damage left them.
        shadow = index.shadow(part)
        writer.execute(f"DELETE FROM main.{shadow}; INSERT INTO main.{shadow} SELECT * FROM {DONOR}.{shadow} WHERE 1")
    config = index.shadow("config")
    writer.execute(f"REPLACE INTO main.{config} SELECT * FROM {DONOR}.{config} WHERE k = 'version'")
    editor = Editor([index], cuts_at_nul)
    if stale:
        old = f"SELECT id, {values} FROM {theirs} WHERE id {among()}"
        writer.execute(f"CREATE TABLE {_STALE} AS {old}", (listed(stale),))
        editor.unindex(writer, index.with_source(Source(f"SELECT * FROM {_STALE}")), stale)
        writer.execute(f"DROP TABLE {_STALE}")
    if absent:
        editor.index(writer, index, absent)
    return True


def _donors_rows(index: SearchIndex) -> str:
    """The text that the donor's index holds, for use after FROM."""
    if index.inline:
        return f"{DONOR}.{index.shadow('content')}"
    listed_ids = f"SELECT 1 FROM {DONOR}.{index.shadow('docsize')} AS sized WHERE sized.id = text.id"
    return f"(SELECT * FROM ({index.external(DONOR).select}) AS text WHERE EXISTS ({listed_ids}))"

"""Read-only checks of one search index that need no snapshot. Each returns what is wrong, or None."""

from maintd.model import Finding, Harm
from maintd.sqlite import nul, sqltext
from maintd.sqlite.connection import Connection, column, quote, rows, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema
from maintd.sqlite.segments import AVERAGES_ID, STRUCTURE_ID, parse_structure, varints

SAMPLE_CHARACTERS = 300
SAMPLE_TOKENS = 3
AS_DOCUMENT = 4
"""FTS5_TOKENIZE_DOCUMENT."""


def finding(index: SearchIndex, complaint: str) -> Finding:
    """An index that cannot be made again is the application's data."""
    return Finding(Harm.SEARCH, index.name, complaint, rows_affected=not (index.reproducible or index.switched_off))


def parts(index: SearchIndex, stored: Schema) -> str | None:
    optional = {f"{index.name}_stat"} if index.module != "fts5" else set()
    missing = [shadow for shadow in index.shadows if shadow not in stored and shadow not in optional]
    return f"its table {missing[0]} is missing" if missing else None


def structure(connection: Connection, index: SearchIndex) -> str | None:
    """Finds rows of `_idx` that belong to no segment: they fail a later write, and no check of SQLite's sees them."""
    try:
        segments = parse_structure(index.block(connection, STRUCTURE_ID))
        averages = index.block(connection, AVERAGES_ID)
        if not isinstance(averages, bytes):
            return "its totals are missing"
        totals = varints(averages) or [0] * (len(index.columns) + 1)
    except ValueError:
        return "its structure record is garbled"
    in_idx = set(
        column(
            connection,
            f"WITH RECURSIVE walk (segid) AS (SELECT min(segid) FROM {index.shadow('idx')} UNION ALL "
            f"SELECT (SELECT min(segid) FROM {index.shadow('idx')} WHERE segid > walk.segid) FROM walk "
            "WHERE segid NOT NULL) SELECT segid FROM walk WHERE segid NOT NULL",
        )
    )
    if stale := in_idx - {segment.id for segment in segments}:
        return f"{index.name}_idx has stale rows for {len(stale)} segments, which will fail a write"
    for segment in (segment for segment in segments if segment.leaf_ids):
        if segment.id not in in_idx:
            return f"segment {segment.id} is missing from {index.name}_idx"
        if any(index.block(connection, leaf) is None for leaf in (segment.leaf_ids[0], segment.leaf_ids[-1])):
            return f"segment {segment.id} has lost pages"
    if len(totals) != len(index.columns) + 1:
        return "its totals are garbled"
    # Deleting from a contentless_delete index leaves the totals as they were.
    if "docsize" in index.parts and index.option("contentless_delete") != "1":
        sized = value(connection, f"SELECT count(*) FROM {index.shadow('docsize')}")
        if index.derived and sized != totals[0]:
            return f"it has sizes for {sized:,} rows, and totals for {totals[0]:,}"
    return None


def opens(connection: Connection, index: SearchIndex) -> str | None:
    """All that DROP TABLE needs of it."""
    try:
        parse_structure(index.block(connection, STRUCTURE_ID))
    except ValueError:
        return "its structure record is garbled"
    value(connection, f"SELECT rowid FROM {quote(index.name)} LIMIT 0")
    return None


def search(connection: Connection, index: SearchIndex) -> None:
    """A search for any word reads a leaf of every segment, and raises if one is garbled."""
    if not index.option("compress"):
        table = quote(index.name)
        value(connection, f"SELECT rowid FROM {table} WHERE {table} MATCH 'the' LIMIT 1")


def coverage(connection: Connection, index: SearchIndex, *, surplus_expected: bool = False) -> str | None:
    """Whether it lists exactly the source's rows and, if it keeps their text, the same text. Reads the whole source."""
    if not index.inline and "docsize" not in index.parts:
        return None
    own = f"{index.shadow('content' if index.inline else 'docsize')} AS own"
    query = f"""SELECT count(*), count(own.id), total(own.id IS NULL AND NOT ({index.may_lack}))
        FROM {index.rows} AS source LEFT JOIN {own} ON own.id = source.id AND {_matches(index)}"""
    ((expected, matching, missing),) = rows(connection, query)
    if missing:
        return f"{missing:,.0f} of {expected:,} rows are missing from it or out of date"
    surplus = value(connection, f"SELECT count(*) FROM {own}") - matching
    if surplus and index.other_source and not index.inline:
        surplus = value(connection, f"SELECT count(*) FROM {own} WHERE id NOT IN (SELECT id FROM {index.all_rows})")
    return f"it holds {surplus:,} rows that no longer exist" if surplus and not surplus_expected else None


def _matches(index: SearchIndex) -> str:
    """SQL for whether the index's `own` row has the text of the `source` row."""

    def alike(alias: str) -> str:
        texts = index.values if index.inline else []
        return " AND ".join([f"own.id = {alias}.id", *(f"own.{name} IS {alias}.{name}" for name in texts)])

    if index.other_source and index.inline:
        other = f"SELECT 1 FROM ({index.other_source.select}) AS other WHERE {alike('other')}"
        return f"({alike('source')} OR EXISTS ({other}))"
    return f"({alike('source')})"


def differing_text(connection: Connection, index: SearchIndex) -> list[int]:
    """The rows of which an inline index has another text than its source."""
    both = f"{index.rows} AS source JOIN {index.shadow('content')} AS own USING (id)"
    return column(connection, f"SELECT id FROM {both} WHERE NOT {_matches(index)}")


def strays(connection: Connection, index: SearchIndex, *, index_debt: bool) -> list[int]:
    """The rows that it holds and its table lacks, although a trigger takes out each row that is deleted."""
    follows_deletions = any(sqltext.trigger_event(trigger.sql) == "DELETE" for trigger in index.triggers)
    # An interrupted prune leaves entries behind, and so does a row that leaves an index's view and is then deleted.
    may_keep_some = index_debt if index.inline else index.other_source is not None
    if "docsize" not in index.parts or not (follows_deletions and index.source and index.source.table) or may_keep_some:
        return []
    present = f"SELECT {quote(index.source.key)} FROM main.{quote(index.source.table)} NOT INDEXED"
    return column(connection, f"SELECT id FROM main.{index.shadow('docsize')} EXCEPT {present}")


def lost_text(connection: Connection, index: SearchIndex) -> str | None:
    """Of an index that holds the only copy of its text: whether it lists rows whose text is gone."""
    if not index.inline or index.derived:
        return None
    if "docsize" in index.parts:
        absent = f"WHERE rowid NOT IN (SELECT rowid FROM {index.shadow('content')})"
        if lost := value(connection, f"SELECT count(*) FROM {index.shadow('docsize')} {absent}"):
            return f"it has lost the text of {lost:,} rows"
    return None


def known_rows(connection: Connection, index: SearchIndex) -> str | None:
    """Search for words of the oldest and the newest row."""
    assert index.source
    if not index.indexed_columns:
        return None
    first = index.values[index.indexed_columns[0]]
    tokenize = connection.fts5_tokenizer(index.tokenizer[0], index.tokenizer[1:])
    start = f"CAST(substr({nul.cut(first)}, 1, {SAMPLE_CHARACTERS}) AS BLOB)"
    encoding = value(connection, "PRAGMA encoding")
    listed = f"id IN (SELECT id FROM {index.shadow('docsize')})" if "docsize" in index.parts else "0"
    expected = f"typeof({first}) = 'text' AND ({listed} OR NOT ({index.may_lack}))"
    for order in ("ASC", "DESC"):
        outermost = f"SELECT id, {start}, {expected} FROM {index.rows} AS source ORDER BY id {order} LIMIT 1"
        for row, data, is_expected in rows(connection, outermost):
            if not is_expected:
                continue
            text = (data or b"").decode(encoding, "replace").partition("\ufffd")[0].encode()
            # The last token may be cut short.
            spans = [(int(t[0]), int(t[1])) for t in tokenize(text, AS_DOCUMENT, None)][:-1]
            for begin, end in spans[:: max(len(spans) // SAMPLE_TOKENS, 1)]:
                word = text[begin:end].decode(errors="ignore")
                query = f"SELECT 1 FROM {quote(index.name)} WHERE {quote(index.name)} MATCH ? AND rowid = ?"
                if word.isalnum() and word.isascii() and not value(connection, query, quote(word), row):
                    return f"a search for row {row} does not find it"
    return None

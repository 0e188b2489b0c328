"""Read-only checks of one search index that need no snapshot. Each returns what is wrong, or None."""

from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, column, quote, rows, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema
from maintd.sqlite.segments import AVERAGES_ID, STRUCTURE_ID, parse_structure, varints

SAMPLE_CHARACTERS = 300
SAMPLE_TOKENS = 3
AS_DOCUMENT = 4
"""FTS5_TOKENIZE_DOCUMENT."""


def parts(index: SearchIndex, stored: Schema) -> str | None:
    optional = {f"{index.name}_stat"} if index.module != "fts5" else set()
    missing = [shadow for shadow in index.shadows if shadow not in stored and shadow not in optional]
    return f"its table {missing[0]} is missing" if missing else None


def structure(connection: Connection, index: SearchIndex) -> str | None:
    """Finds rows of `_idx` that belong to no segment: they fail a later write, and no check of SQLite's sees them."""
    block = f"SELECT block FROM {index.shadow('data')} WHERE id = ?"
    try:
        segments = parse_structure(value(connection, block, STRUCTURE_ID))
        averages = value(connection, block, AVERAGES_ID)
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
        if any(value(connection, block, leaf) is None for leaf in (segment.leaf_ids[0], segment.leaf_ids[-1])):
            return f"segment {segment.id} has lost pages"
    if len(totals) != len(index.columns) + 1:
        return "its totals are garbled"
    # Deleting from a contentless_delete index leaves the totals as they were.
    if "docsize" in index.parts and index.option("contentless_delete") != "1":
        sized = value(connection, f"SELECT count(*) FROM {index.shadow('docsize')}")
        if index.derived and sized != totals[0]:
            return f"it has sizes for {sized:,} rows, and totals for {totals[0]:,}"
    return None


def coverage(connection: Connection, index: SearchIndex, *, surplus_expected: bool = False) -> str | None:
    """Whether it lists exactly the source's rows and, if it keeps their text, the same text. Reads the whole source."""
    if not index.inline and "docsize" not in index.parts:
        return None
    own = f"{index.shadow('content' if index.inline else 'docsize')} AS own"
    same = " AND ".join(f"own.{name} IS source.{name}" for name in ("id", *(index.values if index.inline else ())))
    query = f"SELECT count(*), count(own.id) FROM {index.rows} AS source LEFT JOIN {own} ON {same}"
    ((expected, matching),) = rows(connection, query)
    if matching < expected:
        return f"{expected - matching:,} of {expected:,} rows are missing from it or out of date"
    surplus = value(connection, f"SELECT count(*) FROM {own}") - expected
    return f"it holds {surplus:,} rows that no longer exist" if surplus and not surplus_expected else None


def known_rows(connection: Connection, index: SearchIndex) -> str | None:
    """Search for words of the oldest and the newest row."""
    assert index.source
    indexed = [at for at, spec in enumerate(index.column_specs) if not spec.upper().endswith("UNINDEXED")]
    if not indexed:
        return None
    tokenize = connection.fts5_tokenizer(index.tokenizer[0], index.tokenizer[1:])
    start = f"CAST(substr({nul.cut(index.values[indexed[0]])}, 1, {SAMPLE_CHARACTERS}) AS BLOB)"
    encoding = value(connection, "PRAGMA encoding")
    for order in ("ASC", "DESC"):
        for row, data in rows(connection, f"SELECT id, {start} FROM {index.rows} ORDER BY id {order} LIMIT 1"):
            text = (data or b"").decode(encoding, "replace").partition("\ufffd")[0].encode()
            # The last token may be cut short.
            spans = [(int(t[0]), int(t[1])) for t in tokenize(text, AS_DOCUMENT, None)][:-1]
            for begin, end in spans[:: max(len(spans) // SAMPLE_TOKENS, 1)]:
                word = text[begin:end].decode(errors="ignore")
                query = f"SELECT 1 FROM {quote(index.name)} WHERE {quote(index.name)} MATCH ? AND rowid = ?"
                if word.isalnum() and word.isascii() and not value(connection, query, quote(word), row):
                    return f"a search for row {row} does not find it"
    return None

"""What an index's rows show of the way in which the application feeds it, which no schema does."""

from maintd.sqlite import fts
from maintd.sqlite.connection import Connection, quote, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.segments import AVERAGES_ID, varints


def against_reproducing(connection: Connection, index: SearchIndex) -> str | None:
    if _holds_reals(connection, index):
        return "it indexes real numbers, which another SQLite may write with other digits"
    if index.derived and _leaves_rows_out(connection, index):
        return "the application keeps some rows out of it"
    return None


def _holds_reals(connection: Connection, index: SearchIndex) -> bool:
    if index.inline and index.module != "fts5":
        source = index.shadow("content")
        names = [quote(f"c{number}{name}") for number, name in enumerate(index.columns)]
    else:
        feed = fts.feed(index)
        found = index.source or (feed and feed.source)
        if not found:
            return False
        source = f"({found.select})"
        names = [index.values[at] for at in index.indexed_columns]
    real = " OR ".join(f"typeof({name}) = 'real'" for name in names)
    return bool(real and value(connection, f"SELECT 1 FROM {source} WHERE {real} LIMIT 1"))


def _leaves_rows_out(connection: Connection, index: SearchIndex) -> bool:
    """Only if the index's own two counts agree, as they would not after damage."""
    try:
        totals = varints(index.block(connection, AVERAGES_ID))
    except (TypeError, ValueError):
        return False
    indexed = totals[0] if totals else 0
    if "docsize" in index.parts and indexed != value(connection, f"SELECT count(*) FROM {index.shadow('docsize')}"):
        return False
    return bool(indexed < value(connection, f"SELECT count(*) FROM {index.rows}"))

"""Whether an index is still much as our last rebuild left it, so that another would gain nothing."""

import zlib

from maintd.sqlite.connection import Connection, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.segments import SEGMENT_SHIFT, STRUCTURE_ID, Segment, parse_structure

LATER_SHARE = 0.05
"""How much may have been written since. Deletions count too: FTS5 records them in new segments."""
_FEW_PAGES = 16


def fingerprint(connection: Connection, index: SearchIndex) -> str | None:
    """Of the one big segment that a rebuild makes. None if there is much else."""
    segments = _segments(connection, index) or []
    big = max(segments, key=lambda segment: len(segment.leaf_ids), default=None)
    if big is None or sum(len(segment.leaf_ids) for segment in segments) > (1 + LATER_SHARE) * len(big.leaf_ids):
        return None
    checksum = 0
    query = (
        f"SELECT CAST(block AS BLOB) FROM {index.shadow('data')} WHERE id >= ?1 << {SEGMENT_SHIFT} "
        f"AND id < (?1 + 1) << {SEGMENT_SHIFT} "
        f"UNION ALL SELECT CAST(hex(term) || pgno AS BLOB) FROM {index.shadow('idx')} WHERE segid = ?1"
    )
    for (block,) in connection.execute(query, (big.id,)):
        checksum = zlib.crc32(block or b"", checksum)
    return f"{big.id}:{len(big.leaf_ids)}:{checksum:08x}"


def is_compact(connection: Connection, index: SearchIndex) -> bool:
    """Whether merging or rebuilding would gain next to nothing."""
    if index.module != "fts5":
        segments = value(connection, f"SELECT count(*) FROM {index.shadow('segdir')}")
        return bool(
            segments <= 1 or value(connection, f"SELECT count(*) FROM {index.shadow('segments')}") <= _FEW_PAGES
        )
    sizes = sorted(len(segment.leaf_ids) for segment in _segments(connection, index) or ())
    return sum(sizes) <= _FEW_PAGES or sum(sizes[:-1]) <= LATER_SHARE * sizes[-1]


def _segments(connection: Connection, index: SearchIndex) -> list[Segment] | None:
    try:
        return parse_structure(index.block(connection, STRUCTURE_ID))
    except ValueError:
        return None

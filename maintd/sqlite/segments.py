"""The two FTS5 records that we handle directly: the list of segments, and the token counts."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from maintd.sqlite.pages.record import pack_varint

AVERAGES_ID, STRUCTURE_ID = 1, 10
SEGMENT_SHIFT = 37
"""A row of `_data` has the id (segment << 37) + flags + page number."""
MAX_SEGMENTS = 2_000
COOKIE_BYTES = 4
_VERSION_2 = b"\xff\x00\x00\x01"


@dataclass(frozen=True)
class Segment:
    id: int
    first_leaf: int
    last_leaf: int

    @property
    def leaf_ids(self) -> range:
        base = self.id << SEGMENT_SHIFT
        return range(base + max(self.first_leaf, 1), base + self.last_leaf + 1)


@dataclass(frozen=True)
class Structure:
    segments: list[Segment]
    most_on_a_level: int
    merging: list[int]
    """For each level, how many of its segments are being merged."""
    leaves_written: int
    """At every 64th, whoever is writing does a share of the merging."""


def varints(data: bytes) -> list[int]:
    """Raises ValueError if the last one is cut short."""
    numbers, number, length = [], 0, 0
    for byte in data:
        length += 1
        number = number << 8 | byte if length == 9 else number << 7 | byte & 0x7F
        if byte < 0x80 or length == 9:
            numbers.append(number)
            number = length = 0
    if length:
        raise ValueError("cut varint")
    return numbers


def pack_varints(numbers: Iterable[int]) -> bytes:
    return b"".join(map(pack_varint, numbers))


def pack_structure(segments: list[Segment]) -> bytes:
    """All on the level where merging by fours would have left that many pages.

    On a lower one, the application's small segments would soon join them, and one of its writes would merge the lot.
    """
    level = _level_for(sum(len(segment.leaf_ids) for segment in segments))
    fields = [field for segment in segments for field in astuple(segment)]
    return bytes(COOKIE_BYTES) + pack_varints([level + 1, len(segments), 0, *(0, 0) * level, 0, len(segments), *fields])


def _level_for(leaves: int) -> int:
    return (leaves.bit_length() + 1) // 2


def with_count_reset(record: bytes) -> bytes:
    """A structure record whose count of leaves written, which only times the automatic merges, is zero."""
    if record[4:8] == _VERSION_2:
        return record
    levels, total, _writes, *rest = varints(record[COOKIE_BYTES:])
    return record[:COOKIE_BYTES] + pack_varints([levels, total, 0, *rest])


def with_top_lowered(record: bytes) -> bytes:
    """A structure record without the empty levels that keep the oldest segments above their size's level."""
    if record[4:8] == _VERSION_2:
        return record
    levels = _levels(record)
    wanted = _level_for(sum(len(segment.leaf_ids) for segment in parse_structure(record))) + 1
    for at in reversed(range(len(levels))):
        # A merge under way writes to the level above its own, so an empty level is never part of one.
        if len(levels) > wanted and levels[at] == [0, 0]:
            del levels[at]
    return _with_levels(record, levels)


def without_empty_top(record: bytes) -> bytes:
    """FTS5 drops the words of deleted rows only in a merge that writes to the very last level, even an empty one."""
    if record[4:8] == _VERSION_2:
        return record
    levels = _levels(record)
    while levels[-1:] == [[0, 0]]:
        levels.pop()
    return _with_levels(record, levels)


def with_empty_segment(record: bytes) -> bytes:
    """One more on the lowest level, like one that a merge has used up. A full merge then writes every entry anew.

    FTS5 would leave an only segment as it is, and go on with a merge under way. Either may keep deleted words.
    """
    if record[4:8] == _VERSION_2:
        return record
    unused = min(set(range(1, MAX_SEGMENTS + 1)) - {segment.id for segment in parse_structure(record)})
    (merging, count, *fields), *higher = _levels(record)
    return _with_levels(record, [[merging, count + 1, *fields, unused, 0, 0], *higher])


def _levels(record: bytes) -> list[list[int]]:
    count, _total, _writes, *rest = varints(record[COOKIE_BYTES:])
    levels = []
    for _ in range(count):
        length = 2 + 3 * rest[1]  # how many segments are being merged, how many there are, and three numbers for each
        levels.append(rest[:length])
        rest = rest[length:]
    return levels


def _with_levels(record: bytes, levels: list[list[int]]) -> bytes:
    _count, _total, writes, *_ = varints(record[COOKIE_BYTES:])
    total = sum(level[1] for level in levels)
    return record[:COOKIE_BYTES] + pack_varints([len(levels), total, writes, *(n for level in levels for n in level)])


def parse_structure(record: object) -> list[Segment]:
    """Raises ValueError unless the record is well formed."""
    return structure(record).segments


def is_merging_into_top(record: object) -> bool:
    """Whether a full merge has been begun and not finished."""
    return any(structure(record).merging[-2:-1])


def structure(record: object) -> Structure:
    if not isinstance(record, bytes):
        raise ValueError("no structure record")
    extended = record[4:8] == _VERSION_2  # contentless_delete tables keep five more numbers for each segment
    numbers = iter(varints(record[8 if extended else 4 :]))
    segments, sizes, merging = [], [], []
    try:
        levels, total, writes = next(numbers), next(numbers), next(numbers)
        for _ in range(min(levels, MAX_SEGMENTS)):
            merging.append(next(numbers))
            sizes.append(next(numbers))
            for _ in range(sizes[-1]):
                fields = [next(numbers) for _ in range(8 if extended else 3)]
                segments.append(Segment(*fields[:3]))
    except StopIteration:
        raise ValueError("cut structure record") from None
    if len(segments) != total or not all(0 < s.id <= MAX_SEGMENTS and s.last_leaf < 2**31 for s in segments):
        raise ValueError("inconsistent structure record")
    return Structure(segments, max(sizes, default=0), merging, writes)

"""The two FTS5 records that we read directly: the list of segments, and the token counts."""

from dataclasses import dataclass

AVERAGES_ID, STRUCTURE_ID = 1, 10
SEGMENT_SHIFT = 37
"""A row of `_data` has the id (segment << 37) + flags + page number."""
MAX_SEGMENTS = 2_000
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


def parse_structure(record: object) -> list[Segment]:
    """Raises ValueError unless the record is well formed."""
    if not isinstance(record, bytes):
        raise ValueError("no structure record")
    extended = record[4:8] == _VERSION_2  # contentless_delete tables keep five more numbers for each segment
    numbers = iter(varints(record[8 if extended else 4 :]))
    segments = []
    try:
        levels, total, _writes = next(numbers), next(numbers), next(numbers)
        for _ in range(min(levels, MAX_SEGMENTS)):
            _merging, count = next(numbers), next(numbers)
            for _ in range(count):
                fields = [next(numbers) for _ in range(8 if extended else 3)]
                segments.append(Segment(*fields[:3]))
    except StopIteration:
        raise ValueError("cut structure record") from None
    if len(segments) != total or not all(0 < s.id <= MAX_SEGMENTS and s.last_leaf < 2**31 for s in segments):
        raise ValueError("inconsistent structure record")
    return segments

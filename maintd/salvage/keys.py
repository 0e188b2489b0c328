"""Tables without rowids: which of the backup's rows lay where pages are gone, in whatever order the key sorts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from maintd.salvage.backup import Backup, read_records
from maintd.salvage.loader import Loader
from maintd.salvage.models import index_columns
from maintd.salvage.record_layout import ABSENT, Table
from maintd.sqlite.connection import quote, rows
from maintd.sqlite.pages.record import TEXT, Record, Value, decode

Listing = dict[tuple[Value, ...], dict[int, Value]]
"""By key, the values that an index has of a row, each under its place in the record."""
_FOLDINGS: dict[str, Callable[[bytes], bytes]] = {"NOCASE": bytes.lower, "RTRIM": lambda text: text.rstrip(b" ")}


@dataclass(frozen=True)
class _Descending:
    key: Any

    def __lt__(self, other: "_Descending") -> bool:
        return bool(other.key < self.key)


def _sort_key(table: Table, record: Record) -> tuple[Any, ...]:
    """As our SQLite orders the table's rows."""
    parts: list[Any] = []
    for at, (collation, descends) in enumerate(table.key):
        ((rank, value),) = record.sort_key([at])
        if record.kinds[at] == TEXT and isinstance(value, bytes) and collation in _FOLDINGS:
            text = value if table.encoding == "UTF-8" else value.decode(table.encoding, "replace").encode()
            value = _FOLDINGS[collation](text)
        parts.append(_Descending((rank, value)) if descends else (rank, value))
    return tuple(parts)


def survivors(loader: Loader) -> Iterator[Record | None]:
    """In stored order, with None wherever some are missing."""
    for payload in loader.context.survey.in_order(loader.tree):
        yield decode(payload, len(payload)) if payload else None


def sorts_as_ours(loader: Loader) -> bool:
    """Whether the key has only collations that we have, and its surviving rows lie as those would have them."""
    table = loader.table
    collations = {collation for collation, _ in table.key} - {"BINARY"}
    if not collations:
        return True
    ordered = (_sort_key(table, record) for record in survivors(loader) if record)
    return collations <= _FOLDINGS.keys() and all(one < other for one, other in pairwise(ordered))


def listings(loader: Loader) -> list[Listing]:
    """One for each intact index that lists every row."""
    context, table = loader.context, loader.table
    places = {field.name: at for at, field in enumerate(table.fields)}
    found = []
    for _, name, _, _, partial in rows(context.store, f"PRAGMA main.index_list({quote(table.name)})"):
        if not partial and (tree := context.index_trees.get(name)) and tree.intact:
            fields = [places.get(column or "") for column in index_columns(context.store, name)]
            entries = [payload and decode(payload, len(payload)) for payload in context.survey.in_order(tree)]
            held = [
                {at: value for at, value in zip(fields, entry.values, strict=True) if at is not None}
                for entry in entries
                if entry and len(entry.values) == len(fields)
            ]
            if len(held) == len(entries):
                found.append({tuple(row[at] for at in range(len(table.key))): row for row in held})
    return found


def present(loader: Loader) -> set[tuple[Value, ...]]:
    return {loader.identity(None, record) for _, record in read_records(loader.context.store, "main", loader.table)}


def in_gaps(loader: Loader, backup: Backup) -> Iterator[Record]:
    """The backup's rows that the new table lacks, and whose place is on no page that survives."""
    table = loader.table
    ends = _ends_of_gaps(loader)
    found = present(loader)
    rank: Callable[[Record], Any]
    if table.name in loader.context.foreign_orders:  # then only the backup can tell what lies between two keys
        older = (decode(payload, len(payload)) for payload in backup.entries(table.name, loader.context.survey.control))
        places = {loader.identity(None, record): at for at, record in enumerate(filter(None, older))}
        rank = lambda record: places.get(loader.identity(None, record))  # noqa: E731
    else:
        rank = lambda record: _sort_key(table, record)  # noqa: E731
    gaps = [
        (low and rank(low), high and rank(high))
        for low, high in ends
        if all(end is None or rank(end) is not None for end in (low, high))
    ]
    found_again = [span for first, last in loader.adopted if None not in (span := (rank(first), rank(last)))]
    for _, record in backup.records(table):
        loader.context.survey.control.check()
        if ABSENT not in record.kinds[: len(table.key)] and loader.identity(None, record) not in found:
            key = rank(record)
            if key is not None and _within(key, gaps) and not _within(key, found_again):
                yield record


def _within(key: Any, spans: list[tuple[Any, Any]]) -> bool:
    return any((low is None or low < key) and (high is None or key < high) for low, high in spans)


def _ends_of_gaps(loader: Loader) -> list[tuple[Record | None, Record | None]]:
    """The rows on either side of each. None is an end of the table."""
    ends: list[tuple[Record | None, Record | None]] = []
    before, is_open = None, False
    for record in survivors(loader):
        if record and is_open:
            ends.append((before, record))
        before, is_open = record or before, record is None
    return [*ends, (before, None)] if is_open else ends

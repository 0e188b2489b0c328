"""Whether rows have been lost. All the rules are here; `continuity` and the backup gather the evidence and act.

There are two kinds of loss. The file *went backwards*: it was emptied, recreated or replaced by an older copy.
Or it is the same file, and a table *fell*: most of its rows went, with nothing to account for it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from maintd.apps.layout import Layout
from maintd.base import units
from maintd.model import Counters
from maintd.repository.notes import RowLoss
from maintd.sqlite.schema import Schema, is_virtual

Rows = Mapping[str, int]
"""How many each table has."""

_REBUILD_STEPS = 3
"""Create, drop and rename each raise the schema's version. Putting an older copy in place does not, or by one."""
_KEPT_SHARE = 0.5
"""The application may also have deleted rows since our last look, but a migration does not take most of them."""
_MANY_ROWS, _FEW_ROWS = 100, 10
"""A table with many falls when it loses over half of them. One with few must lose nine in ten."""
_PASSING = re.compile(r"(^|_)(cache|queue|outbox|spool|tmp)s?(_(entry|entries|items?|jobs?|tasks?|messages?))?$")
"""The name of a table whose rows are not meant to stay. Its last word decides: `queue_history` is history."""


def went_backwards(
    before: Counters,
    now: Counters,
    essential: Collection[str],
    rows_before: Callable[[], Rows | None],
    count: Callable[[str], int],
) -> str | None:
    """What shows it, if it did. Tables other than the `essential` ones come and go with the application's migrations.

    Rows are counted only in what seems to be another file. `rows_before` are those of the newest copy, if any.
    """
    return (
        _sequence_fell(before, now, essential)
        or _emptied(before, now, essential)
        or _lacks_rows(before, now, rows_before, count)
    )


def _is_another_file(before: Counters, now: Counters) -> bool:
    """Only VACUUM shortens a file, and that raises the schema's version."""
    is_shortened = 0 < now.least_pages < before.least_pages and now.schema_version == before.schema_version
    return before.inode != now.inode or _is_older(before, now) or is_shortened


def _is_older(before: Counters, now: Counters) -> bool:
    """By the header's counters. A commit that was seen half done and then rolled back takes the changes back by one."""
    if now.schema_version == before.schema_version:
        return 0 < now.changes < before.changes - 1
    return now.schema_version < before.schema_version


def _sequence_fell(before: Counters, now: Counters, essential: Collection[str]) -> str | None:
    """Deleting rows never lowers a sequence. Copying them to a new table or file does, to the highest id left."""
    migrated = before.schema_version > 0 and now.schema_version >= before.schema_version + _REBUILD_STEPS
    for table, reached in before.sequences.items():
        back_at, highest = now.sequences.get(table, 0), before.highest.get(table, reached)
        if table not in now.tables or back_at >= reached:
            continue
        is_history = table in essential if essential else highest > 0 and not _is_passing(table)
        is_copied = back_at >= highest * _KEPT_SHARE if migrated else back_at >= highest and before.inode != now.inode
        if is_history and not is_copied:
            return f"{table} had reached id {reached:,} and is back at {back_at:,}"
    return None


def _emptied(before: Counters, now: Counters, essential: Collection[str]) -> str | None:
    if gone := [table for table in essential if table in before.tables and table not in now.tables]:
        return f"the table {gone[0]} is gone"
    is_another_file = _is_another_file(before, now)
    is_much_smaller = now.used_pages < before.used_pages * _KEPT_SHARE
    is_renamed = now.has_rows and not is_another_file and not is_much_smaller
    if before.has_rows and not set(before.tables).intersection(now.tables) and not is_renamed:
        return "none of its tables is left"
    if before.has_rows and not now.has_rows and is_another_file:
        return "it was replaced by an empty database"
    emptied = [table for table in before.filled if table in now.tables and table not in now.filled]
    if is_another_file and is_much_smaller and (emptied := [table for table in emptied if not _is_passing(table)]):
        return f"it was replaced by a new database, in which {min(emptied)} is empty"
    if before.application_id and now.application_id and before.application_id != now.application_id:
        return "it was replaced by another database"
    return None


def _lacks_rows(
    before: Counters, now: Counters, rows_before: Callable[[], Rows | None], count: Callable[[str], int]
) -> str | None:
    """For a database with no sequence to show it. A file that was rebuilt or moved with every row passes."""
    if not (before.has_rows and _is_another_file(before, now)) or (rows := rows_before()) is None:
        return None
    had = sum(rows.get(table, 0) for table in before.tables if not _is_passing(table))
    has = sum(count(table) for table in now.tables if not _is_passing(table))
    # The copy may be older than our last look, so a few rows fewer mean nothing in a file that has not shrunk.
    has_shrunk = now.used_pages < before.used_pages or _is_older(before, now)
    if has < had * (1 if has_shrunk else _KEPT_SHARE):
        return f"it was replaced by a file with {units.count(has, 'row')} in place of {had:,}"
    return None


def _is_passing(table: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]", "_", table).lower()
    return _PASSING.search(words) is not None


@dataclass(frozen=True)
class Earlier:
    """What a backup says of its rows."""

    rows: Rows
    gone: Rows
    """Those that have gone on purpose since."""
    schema: Schema

    def due(self, table: str) -> int:
        """How many of them should still be there."""
        return self.rows.get(table, 0) - self.gone.get(table, 0)


def has_fallen(before: int, after: int) -> bool:
    if before >= _MANY_ROWS:
        return 2 * after < before
    return before >= _FEW_ROWS and 10 * after <= before


def falls(earlier: Sequence[Earlier], layout: Layout, rows: Rows) -> dict[int, list[RowLoss]]:
    """The tables that fell, by the place in `earlier`, newest first, of the backup that has their rows.

    Each is compared with the last backup and with its fullest, so that a loss over several nights counts too.
    """
    found: dict[int, list[RowLoss]] = {}
    if not earlier:
        return found
    now = {**dict.fromkeys(_dropped(earlier[0], layout, rows), 0), **rows}
    for table, after in now.items():
        fullest = max(range(len(earlier)), key=lambda place: earlier[place].due(table))
        for place in dict.fromkeys((0, fullest)):
            backup = earlier[place]
            if has_fallen(backup.due(table), after) and _is_history(layout, table, backup.gone):
                found.setdefault(place, []).append(RowLoss(table, backup.rows[table], after))
                break
    return found


def _dropped(last: Earlier, layout: Layout, rows: Rows) -> list[str]:
    """The ordinary tables that are gone, unless new ones hold half as many rows: a migration renames and splits."""
    moved = sum(count for table, count in rows.items() if table not in last.schema)
    gone = [table for table in last.rows if table not in layout.stored and _owner(last.schema, table) == table]
    return [table for table in gone if has_fallen(last.rows[table], moved)]


def _is_history(layout: Layout, table: str, pruned: Rows) -> bool:
    if _follows(layout, table, +Counter(pruned)):
        return False
    if layout.app.counted:
        return table in layout.app.counted
    if table.startswith("sqlite_") or table in layout.derived_tables:
        return False
    if (owner := _owner(layout.stored, table)) != table and table != f"{owner}_content":
        return False  # a merge or a repacking halves these
    return not _is_passing(table)


def _owner(schema: Schema, table: str) -> str:
    """The virtual table of which it is a shadow, or else itself."""
    owners = (other.name for other in schema.of_type("table") if is_virtual(other))
    return max((name for name in owners if table.startswith(f"{name}_")), key=len, default=table)


def _follows(layout: Layout, table: str, pruned: Collection[str]) -> bool:
    """Whether a trigger may have taken its rows along with those that we pruned. Nobody counts these."""
    name = re.compile(rf"(?i)\bDELETE\s+FROM\W+{re.escape(_owner(layout.stored, table))}\b")
    return any(trigger.table in pruned and name.search(trigger.sql) for trigger in layout.stored.of_type("trigger"))


def emptied_and_refilled(counts: Sequence[int]) -> int | None:
    """In a table's rows by backup, newest first: the place of one that shows it emptied, with later ones full again."""
    for place, (after, before) in enumerate(pairwise(counts)):
        if 2 * after < min(before, counts[0]) and 2 * before > counts[0]:
            return place
    return None

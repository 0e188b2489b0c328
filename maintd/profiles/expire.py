"""Retention by `[[database.expire]]` rules, for a schema of which we know only what it declares."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator

from maintd.errors import UsageError
from maintd.model import Figures
from maintd.profiles.closure import Closure, Row, Tables
from maintd.profiles.expire_rules import UNCHANGED, condition
from maintd.profiles.retention import BACKUP, CHANGED, Retention
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.constraints import all_or_nothing
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pacer import STEP_BYTES, TRIGGER_STEP_BYTES, WHOLE_STEPS, in_steps
from maintd.sqlite.schema import name_list

SCANNED_ROW_BYTES = 4
"""Reading past a row counts as deleting this many bytes, so that steps shrink where a foreign key has no index."""


class ExpireRetention(Retention):
    def plan(self, connection: Connection) -> None:
        self._tables = Tables(connection, self.given.schema)
        conditions = [condition(connection, self.given, rule) for rule in self.given.target.expire]
        roots: list[Row] = []
        for table in dict.fromkeys(rule.table for rule in conditions):
            # Of several rules for one table, any one keeps a row.
            rules = [rule for rule in conditions if rule.table == table]
            old, kept = " AND ".join(rule.old for rule in rules), " OR ".join(rule.kept for rule in rules)
            self._tables.expired[table] = expired = f"({old} AND NOT ({kept}))"
            source, key = f"FROM main.{quote(table)} WHERE", name_list(self._tables.shapes[table].key)
            roots += [(table, row) for row in rows(connection, f"SELECT {key} {source} {expired}")]
            undated = " OR ".join(rule.implausible for rule in rules)
            self.spared["keep_where"] += value(connection, f"SELECT count(*) {source} {old} AND ({kept})")
            self.spared["implausible_time"] += value(connection, f"SELECT count(*) {source} {undated}")
            self.planned[table] += 0

        closure = Closure(connection, self._tables, roots)
        free = closure.free(roots)
        self.spared["referenced"] += len(roots) - len(free)
        self._doomed: set[Row] = set()
        groups = (closure.below([root], self._doomed) for root in closure.referrers_first(free))
        self._groups = [group for group in groups if group]
        """Each is what goes with one expired row, and then that row."""
        tables = Counter(table for table, _ in self._doomed)
        self.planned.update(tables)
        scans = {table: SCANNED_ROW_BYTES * self._tables.rows_scanned(connection, table) for table in tables}
        self._bytes = {row: closure.size_bytes[row] + scans[row[0]] for row in self._doomed}
        self._require_search_triggers()
        indexed = any(self._indexes(table) for table in tables)
        self._step_bytes = TRIGGER_STEP_BYTES if indexed else STEP_BYTES

    def _require_search_triggers(self) -> None:
        touched = {table.lower() for table in +self.planned}
        for index in self.given.indexes:
            fired = any(sqltext.trigger_event(trigger.sql) == "DELETE" for trigger in index.triggers)
            if (content := index.option("content")) and content.lower() in touched and not fired:
                raise UsageError(
                    f"No trigger takes deleted rows of {content} out of {index.name}, so that index would break. "
                    f"{UNCHANGED}",
                    "Remove the rule, and delete with the application.",
                )

    def archive(self, connection: Connection) -> None:
        for selection, args in self._tables.select(row for group in self._groups for row in group):
            connection.execute(selection.copy(BACKUP), args)

    def delete(self, writer: Connection, *, bypass: bool) -> Generator[None]:
        batch: list[Row] = []
        room = self._step_bytes
        for group in self._groups:
            size = sum(self._bytes[row] for row in group)
            huge = size > WHOLE_STEPS * self._step_bytes and len(group) > 1
            if batch and (huge or size > room):
                yield from self._delete_batch(writer, batch)
                batch, room = [], self._step_bytes
            if huge:
                yield from self._delete_huge(writer, group)
            else:
                batch.append(group[-1])
                room -= size
        yield from self._delete_batch(writer, batch)

    def _delete_batch(self, writer: Connection, roots: list[Row]) -> Iterator[None]:
        going, held = self._cleared(writer, roots)
        with all_or_nothing(writer) as attempt:
            self._remove(writer, going)
        if attempt.stands:
            self.deleted.update(table for table, _ in going)
            self.spared[CHANGED] += held
        elif len(roots) == 1:  # a guard trigger, or a SET NULL on a column that cannot be null
            self.spared["referenced"] += 1
        yield
        for root in roots if not attempt.stands and len(roots) > 1 else ():
            yield from self._delete_batch(writer, [root])

    def _cleared(self, writer: Connection, starts: list[Row]) -> tuple[list[Row], int]:
        """What may go now, being condemned still, archived, and equal to the backup; and how many starts may not."""
        closure = Closure(writer, self._tables, starts)
        changed = {row for row in closure.size_bytes if row not in self._doomed}
        if self._differs(writer, closure.size_bytes):
            changed.update(row for row in closure.size_bytes if self._differs(writer, [row]))
        free = closure.free(starts, changed)
        return closure.below(free), sum(row in closure.size_bytes for row in starts) - len(free)

    def _differs(self, writer: Connection, chosen: Iterable[Row]) -> bool:
        return any(value(writer, selection.unsaved(BACKUP), *args) for selection, args in self._tables.select(chosen))

    def _indexes(self, table: str) -> list[SearchIndex]:
        return [i for i in self.given.indexes if any(trigger.table.lower() == table.lower() for trigger in i.triggers)]

    def _remove(self, writer: Connection, going: list[Row]) -> None:
        for selection, args in self._tables.select(going):
            self.given.editor.delete(writer, selection, *args)

    def _delete_huge(self, writer: Connection, group: list[Row]) -> Iterator[None]:
        """The dependants first, in pieces. If the row comes back to life meanwhile, so do they."""
        *dependants, root = group
        removed: list[list[Row]] = []
        reason = CHANGED
        for piece in [*in_steps(((row, self._bytes[row]) for row in dependants), self._step_bytes), [root]]:
            going, held = self._cleared(writer, piece)
            if held or self._differs(writer, [root]) or not self._still_expired(writer, root):
                break
            with all_or_nothing(writer) as attempt:
                # A cycle of keys, or a trigger that touches the row, allows no half-way state.
                attempt.stands = piece == [root] or root not in going
                if attempt.stands:
                    self._remove(writer, going)
                    attempt.stands = not self._differs(writer, [root])
            if not attempt.stands:
                reason = "referenced" if piece == [root] else "too_large_to_split"
                break
            removed.append(going)
            yield
        else:
            self.deleted.update(table for going in removed for table, _ in going)
            return
        self.spared[reason] += 1
        for going in reversed(removed):
            with all_or_nothing(writer):  # refused if the application has deleted their parent itself
                for selection, args in self._tables.select(reversed(going)):
                    self.given.editor.insert(writer, selection.table, selection.copy(BACKUP), *args)
            yield

    def _still_expired(self, writer: Connection, root: Row) -> bool:
        selection, args = next(self._tables.select([root]))
        query = f"SELECT {self._tables.expired[root[0]]} FROM main.{quote(root[0])} WHERE {selection.where}"
        return bool(value(writer, query, *args))


class Both(Retention):
    """An application's own retention, and then rules for its other tables."""

    def __init__(self, own: Retention, rules: Retention) -> None:
        super().__init__(own.given)
        self._parts = (own, rules)
        for part in self._parts:
            part.spared, part.planned, part.deleted = self.spared, self.planned, self.deleted

    def plan(self, connection: Connection) -> None:
        for part in reversed(self._parts):  # a rule that is refused is refused early
            part.plan(connection)

    def archive(self, connection: Connection) -> None:
        for part in self._parts:
            part.archive(connection)

    def delete(self, writer: Connection, *, bypass: bool) -> Generator[None]:
        for part in self._parts:
            yield from part.delete(writer, bypass=bypass)

    def can_bypass(self) -> bool:
        return self._parts[0].can_bypass()

    def begin(self) -> None:
        self._parts[0].begin()

    def finish(self) -> Figures:
        return self._parts[0].finish()

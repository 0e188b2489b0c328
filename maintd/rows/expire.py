"""Retention by `[[database.expire]]` rules, for a schema of which we know only what it declares."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator

from maintd.model import Figures
from maintd.rows import cascades, expire_keys
from maintd.rows.closure import SPARE, UNLINK, Closure, Row, Tables
from maintd.rows.expire_rules import Condition, condition, restored_lately, subject
from maintd.rows.expire_safety import broken_index, objection
from maintd.rows.retention import BACKUP, CHANGED, Retention
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.constraints import all_or_nothing, without_checks
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pacer import STEP_BYTES, TRIGGER_STEP_BYTES, WHOLE_STEPS, in_steps
from maintd.sqlite.relations import Reference
from maintd.sqlite.schema import name_list

SCANNED_ROW_BYTES = 4
"""Reading past a row counts as deleting this many bytes, so that steps shrink where a foreign key has no index."""


class ExpireRetention(Retention):
    def plan(self, connection: Connection) -> None:
        self._tables = Tables(connection, self.context.schema)
        for key in cascades.followed(connection, self.context.schema, self._tables.keys):
            self._tables.referring[key.parent].append(key)
        settings = [
            (subject(connection, self.context, rule)[0], rule.references) for rule in self.context.target.expire
        ]
        expire_keys.settle(connection, self._tables, settings)
        conditions = self._conditions(connection)
        roots: list[Row] = []
        for table in dict.fromkeys(rule.table for rule in conditions):
            roots += self._expired_rows(connection, table, [rule for rule in conditions if rule.table == table])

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
        indexed = any(self._indexes(table) for table in tables)
        self._step_bytes = TRIGGER_STEP_BYTES if indexed else STEP_BYTES
        self._name_the_setting(closure, [row for row in roots if row not in self._doomed])

    def _conditions(self, connection: Connection) -> list[Condition]:
        found = []
        for rule in self.context.target.expire:
            table, _ = subject(connection, self.context, rule)
            if reason := broken_index(self.context, self._tables, table):
                self.refused.append(table)
            if reason := reason or objection(connection, self.context, self._tables, table):
                self._leave_out(table, reason)
                continue
            with Catching(Fault.UNSUPPORTED) as lacking:
                found.append(condition(connection, self.context, rule))
            if lacking:
                self._leave_out(table, f"{rule.column} needs an extension of the application's ({lacking})")
        return found

    def _leave_out(self, table: str, reason: str) -> None:
        """Nor may another rule cascade into it."""
        self.left_out[table] = reason
        self._tables.expired[table] = "0"

    def _expired_rows(self, connection: Connection, table: str, rules: list[Condition]) -> list[Row]:
        """Of several rules for one table, any one keeps a row."""
        if all(rule.suspicion for rule in rules):
            self._leave_out(table, rules[0].suspicion or "")
        if table in self.left_out:
            return []
        shape = self._tables.shapes[table]
        old, kept = " AND ".join(rule.old for rule in rules), " OR ".join(rule.kept for rule in rules)
        restored = restored_lately(self.context, table, shape)
        self._tables.expired[table] = expired = f"({old} AND NOT ({kept}) AND NOT {restored})"
        source = f"FROM main.{quote(table)} WHERE"
        undated = " OR ".join(rule.implausible for rule in rules)
        self.spared["keep_where"] += value(connection, f"SELECT count(*) {source} {old} AND ({kept})")
        self.spared["restored"] += value(connection, f"SELECT count(*) {source} {old} AND NOT ({kept}) AND {restored}")
        self.spared["implausible_time"] += value(connection, f"SELECT count(*) {source} {undated}")
        self.planned[table] += 0
        return [(table, key) for key in rows(connection, f"SELECT {name_list(shape.key)} {source} {expired}")]

    def _name_the_setting(self, closure: Closure, spared: list[Row]) -> None:
        holding = (key for key, row in closure.referrers(closure.below(spared), SPARE) if row not in self._doomed)
        if names := sorted({f"{key.child}.{'+'.join(key.child_columns)}" for key in holding}):
            self.notes.append(
                f"Rows stay because of {', '.join(names)}, with no ON DELETE action. In the rule, "
                'references = "unlink" clears such keys, and references = "cascade" deletes their rows too.'
            )

    def keys(self, connection: Connection) -> list[Reference]:
        return [expire_keys.as_declared(key) for key in self._tables.keys]

    def archive(self, connection: Connection) -> None:
        for selection, args in self._tables.select(row for group in self._groups for row in group):
            connection.execute(selection.archive(connection, BACKUP), args)

    def delete(self, writer: Connection) -> Generator[None]:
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
        closure, going, held = self._cleared(writer, roots)
        with all_or_nothing(writer) as attempt:
            attempt.stands = self._remove(writer, closure, going)
        if attempt.stands:
            self.deleted.update(table for table, _ in going)
            self.spared[CHANGED] += held
        elif len(roots) == 1:  # a guard trigger, or a SET NULL on a column that cannot be null
            self.spared["referenced"] += 1
        yield
        for root in roots if not attempt.stands and len(roots) > 1 else ():
            yield from self._delete_batch(writer, [root])

    def _cleared(self, writer: Connection, starts: list[Row]) -> tuple[Closure, list[Row], int]:
        """What may go now, being condemned still, archived, and equal to the backup; and how many starts may not."""
        closure = Closure(writer, self._tables, starts)
        changed = {row for row in closure.size_bytes if row not in self._doomed}
        if self._differs(writer, closure.size_bytes):
            changed.update(row for row in closure.size_bytes if self._differs(writer, [row]))
        free = closure.free(starts, changed)
        return closure, closure.below(free), sum(row in closure.size_bytes for row in starts) - len(free)

    def _differs(self, writer: Connection, chosen: Iterable[Row]) -> bool:
        return any(value(writer, selection.unsaved(BACKUP), *args) for selection, args in self._tables.select(chosen))

    def _indexes(self, table: str) -> list[SearchIndex]:
        return [
            i for i in self.context.indexes if any(trigger.table.lower() == table.lower() for trigger in i.triggers)
        ]

    def _remove(self, writer: Connection, closure: Closure, going: list[Row]) -> bool:
        editor = self.context.editor
        for key, row in closure.referrers(going, UNLINK):
            selection, args = next(self._tables.select([row]))
            changes = ", ".join(f"{quote(name)} = NULL" for name in expire_keys.clearable(writer, key))
            if not editor.update(writer, selection, changes, *args):
                return False
        for selection, args in self._tables.select(going):
            editor.delete(writer, selection, *args)
        return True

    def _delete_huge(self, writer: Connection, group: list[Row]) -> Iterator[None]:
        """The dependants first, in pieces. If the row comes back to life meanwhile, so do they."""
        *dependants, root = group
        removed: list[list[Row]] = []
        reason = CHANGED
        for piece in [*in_steps(((row, self._bytes[row]) for row in dependants), self._step_bytes), [root]]:
            closure, going, held = self._cleared(writer, piece)
            if held or self._differs(writer, [root]) or not self._still_expired(writer, root):
                break
            with all_or_nothing(writer) as attempt:
                # A cycle of keys, or a trigger that touches the row, allows no half-way state.
                attempt.stands = piece == [root] or root not in going
                if attempt.stands:
                    attempt.stands = self._remove(writer, closure, going) and not self._differs(writer, [root])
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
            # Refused if the application has deleted their parent itself.
            with without_checks(writer), all_or_nothing(writer):
                for selection, args in self._tables.select(reversed(going)):
                    self.context.editor.insert(writer, selection.table, selection.copy(BACKUP), *args)
            yield

    def _still_expired(self, writer: Connection, root: Row) -> bool:
        selection, args = next(self._tables.select([root]))
        query = f"SELECT {self._tables.expired[root[0]]} FROM main.{quote(root[0])} WHERE {selection.where}"
        return bool(value(writer, query, *args))


class Both(Retention):
    """An application's own retention, and then rules for its other tables."""

    def __init__(self, own: Retention, rules: Retention) -> None:
        super().__init__(own.context)
        self._parts = (own, rules)
        for part in self._parts:
            part.spared, part.planned, part.deleted = self.spared, self.planned, self.deleted
            part.preserved, part.left_out, part.notes = self.preserved, self.left_out, self.notes
            part.refused = self.refused

    def plan(self, connection: Connection) -> None:
        for part in reversed(self._parts):  # a rule that is refused is refused early
            part.plan(connection)

    def archive(self, connection: Connection) -> None:
        for part in self._parts:
            part.archive(connection)

    def delete(self, writer: Connection) -> Generator[None]:
        for part in self._parts:
            yield from part.delete(writer)

    def keys(self, connection: Connection) -> list[Reference]:
        return self._parts[1].keys(connection)

    def release(self, reason: str) -> str:
        return self._parts[0].release(reason)

    def cost(self) -> str:
        return self._parts[0].cost()

    def sessions(self) -> list[str]:
        return self._parts[0].sessions()

    def note_archive(self, name: str | None) -> None:
        self._parts[0].note_archive(name)

    def gone(self) -> list[str]:
        return self._parts[0].gone()

    def begin(self) -> None:
        self._parts[0].begin()

    def finish(self) -> Figures:
        return self._parts[0].finish()

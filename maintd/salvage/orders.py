"""The indexes and keys of a damaged table that our SQLite cannot reproduce.

Such a tree is never built. Its surviving entries keep their order, those of lost rows are left out, and one that is
missing is taken from the backup, at the place that its neighbours there show.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from functools import cached_property

from maintd.errors import AttentionError
from maintd.salvage import keys
from maintd.salvage.backup import Backup, entries_of, read_records
from maintd.salvage.loader import Loader
from maintd.salvage.models import index_columns
from maintd.salvage.plan import Plan
from maintd.salvage.store import Store
from maintd.sqlite.connection import transaction
from maintd.sqlite.pages.record import Record, Value, decode

_Values = tuple[Value, ...]
_STRAY_SHARE = 0.1
"""Of the entries, how many damage may have spoilt, where no value is one on which implementations disagree."""


def has_foreign_order(plan: Plan, loader: Loader) -> bool:
    name = loader.table.name
    if loader.copied or name not in plan.catalog.models[name].orderings:
        return False
    return name in plan.hints.unreproducible or not keys.sorts_as_ours(loader)


class Orders:
    def __init__(self, plan: Plan, store: Store, loader: Loader, backup: Backup) -> None:
        self._plan, self._store, self._loader, self._backup = plan, store, loader, backup
        self._table, self._db = loader.table, loader.context.store
        self._model = plan.catalog.models[loader.table.name]
        self._control = plan.survey.control

    def replacements(self) -> dict[str, list[bytes]]:
        """By name, the records that each such tree must have. A row for which one has no place is set aside."""
        name = self._table.name
        foreign = [name] if name in self._loader.context.foreign_orders else []
        indexes = [index for index in self._model.orderings if index != name]
        foreign += [index for index in indexes if name in foreign or not self._is_reproduced(index)]
        trees = {tree: self._arrange_rows() if tree == name else self._arrange_index(tree) for tree in foreign}
        homeless = {row for _, unplaced in trees.values() for row in unplaced}
        if homeless:
            found = read_records(self._db, "main", self._table)
            with transaction(self._db):
                for rowid, record in [row for row in found if self._loader.identity(*row) in homeless]:
                    self._loader.withdraw(rowid, record, "its place in the application's order is unknown")
                    self._loader.report.lost += 1
        return {
            tree: [payload for row, payload in entries if row not in homeless] for tree, (entries, _) in trees.items()
        }

    def _is_reproduced(self, index: str) -> bool:
        """Whether the index that we have built has what is left of the application's, in the same order."""
        ordering = self._model.orderings[index]
        if ordering.lacks:
            return False
        if self._plan.catalog.app.stock:
            return True
        ours = [_values(payload) for payload in entries_of(self._store.path, self._store.roots[index], self._control)]
        theirs, row_of = self._survivors(index), self._row_finder(index)
        kept = self._rows.keys() - self._loader.supplied
        samples = [[values for values in map(_values, filter(None, theirs)) if row_of(values) in kept]]
        is_said_foreign = self._table.name in self._plan.hints.unreproducible
        is_risky = is_said_foreign or ordering.meets_differences(self._db)
        if is_risky and None not in theirs and not self._loader.supplied:
            return samples[0] == ours
        if is_risky or not samples[0]:
            samples.append([values for values in map(_values, self._older(index)) if row_of(values) in self._unchanged])
        if not any(samples):
            return not is_said_foreign
        built = set(ours)
        for sample in samples:
            shared = [values for values in sample if values in built]
            allowed = 0 if is_risky else max(2, _STRAY_SHARE * len(sample))
            if len(sample) - len(shared) > allowed or not _is_subsequence(shared, ours):
                return False
        return True

    def _arrange_rows(self) -> tuple[list[tuple[_Values, bytes]], set[_Values]]:
        width, name = len(self._table.key), self._table.name
        rows = {_values(p)[:width]: p for p in entries_of(self._store.path, self._store.roots[name], self._control)}
        known = [tuple(record.values[:width]) if record else None for record in keys.survivors(self._loader)]
        known = [key for key in known if key is None or key in rows]
        missing = rows.keys() - set(known)
        older = [_values(payload)[:width] for payload in self._older(name)] if missing else []
        merged = _merge(known, older, in_gaps=missing, anywhere=set())
        return [(key, rows[key]) for key in merged], rows.keys() - set(merged)

    def _arrange_index(self, index: str) -> tuple[list[tuple[_Values, bytes]], set[_Values]]:
        row_of, supplied = self._row_finder(index), self._loader.supplied
        survivors = self._survivors(index)
        has_gaps = None in survivors
        older = {_values(payload): payload for payload in (self._older(index) if has_gaps or supplied else ())}
        payloads = older | {_values(payload): payload for payload in survivors if payload}
        # A row from the backup may have changed since, and its entry with it.
        known = [
            values
            for values in (_values(payload) if payload else None for payload in survivors)
            if values is None or (row_of(values) in self._rows and (row_of(values) not in supplied or values in older))
        ]
        unlisted = self._rows.keys() - {row_of(values) for values in known if values}
        partial = self._model.orderings[index].partial
        if partial and not has_gaps:
            unlisted &= supplied
        as_before = unlisted & self._unchanged if unlisted and self._is_in_backup(index) else set()
        wanted = {values for values in older if row_of(values) in as_before}
        restored = {values for values in wanted if row_of(values) in supplied}
        merged = _merge(known, list(older), in_gaps=wanted - restored, anywhere=restored)
        if partial:
            unlisted -= as_before - set(map(row_of, wanted))
        unlisted -= set(map(row_of, merged))
        if unlisted - supplied or len(set(map(row_of, merged))) < len(merged):
            raise self._refusal(index)
        return [(row_of(values), payloads[values]) for values in merged], unlisted

    def _refusal(self, index: str) -> AttentionError:
        lacks = self._model.orderings[index].lacks
        why = f"it needs {lacks}" if lacks else "it follows the application's own rules for text or numbers"
        drop = "" if index.startswith("sqlite_") else ", or go without that index: see docs/internals/salvage.md"
        return AttentionError(
            f"The index {index} of {self._table.name} lacks entries that no backup has, "
            f"and only the application can make them: {why}. No row has been changed.",
            f"Run `maintd restore`{drop}.",
        )

    def _survivors(self, index: str) -> list[bytes | None]:
        tree = self._plan.others.get(index)
        return list(self._plan.survey.in_order(tree)) if tree else [None]

    def _is_in_backup(self, tree: str) -> bool:
        definitions = [self._model.definition, *(d for d in self._model.indexes if d.name == tree and d.sql)]
        same = all(self._backup.schema.counterpart(definition) == definition for definition in definitions)
        return same and self._backup.encoding == self._table.encoding

    def _older(self, tree: str) -> list[bytes]:
        return self._backup.entries(tree, self._control) if self._is_in_backup(tree) else []

    def _row_finder(self, index: str) -> Callable[[_Values], _Values]:
        """From an entry's values to what identifies its row."""
        if self._table.has_rowids:
            return lambda values: values[-1:]
        columns = index_columns(self._db, index)
        places = [columns.index(field.name) for field in self._table.fields[: len(self._table.key)]]
        return lambda values: tuple(values[at] for at in places if at < len(values))

    @cached_property
    def _rows(self) -> dict[_Values, int]:
        return dict(self._digests(read_records(self._db, "main", self._table)))

    @cached_property
    def _unchanged(self) -> set[_Values]:
        """The rows that the backup has just so."""
        return {
            row for row, digest in self._digests(self._backup.records(self._table)) if self._rows.get(row) == digest
        }

    def _digests(self, rows: Iterable[tuple[int | None, Record]]) -> Iterator[tuple[_Values, int]]:
        return ((self._loader.identity(rowid, record), hash(repr(record))) for rowid, record in rows)


def _values(payload: bytes) -> _Values:
    record = decode(payload, len(payload))
    return tuple(record.values) if record else ()


def _is_subsequence(some: list[_Values], whole: list[_Values]) -> bool:
    rest = iter(whole)
    return all(item in rest for item in some)


def _merge(
    known: list[_Values | None], older: list[_Values], *, in_gaps: Set[_Values], anywhere: Set[_Values]
) -> list[_Values]:
    """Put some of the older entries among the known ones, in which None is a gap, where only one place can be meant.

    Between two entries that both lists have there may be newer ones, which cannot be compared with an older one.
    Only one that is known to have lain in a gap has a place then, and only if there is one gap.
    """
    places = {entry: at for at, entry in enumerate(older)}
    merged: list[_Values] = []
    between: list[_Values | None] = []
    start = 0
    for entry in [*known, ()]:
        if entry is None or (entry and places.get(entry, -1) < start):
            if entry is not None or between[-1:] != [None]:
                between.append(entry)
            continue
        stop = places[entry] if entry else len(older)
        if not any(between):
            merged += [old for old in older[start:stop] if old in anywhere or (between and old in in_gaps)]
        else:
            for other in between:
                if other:
                    merged.append(other)
                elif between.count(None) == 1:
                    merged += [old for old in older[start:stop] if old in in_gaps]
        if entry:
            merged.append(entry)
        between, start = [], stop + 1
    return merged

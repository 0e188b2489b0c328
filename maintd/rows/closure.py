"""Which rows go with an expired row, by the declared foreign keys, and which rows hold it back."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.pacer import ROW_OVERHEAD_BYTES
from maintd.sqlite.relations import Reference, Selection, references
from maintd.sqlite.schema import Schema, Shape, name_list

Row = tuple[str, tuple[Any, ...]]
"""A table, and the row's key in it."""
_Node = TypeVar("_Node", bound=tuple[str, Any])
KEYS_AT_ONCE = 500
FOLLOWING = ("CASCADE", "NO ACTION")
SPARE, UNLINK = "spare", "unlink"
"""What a rule can make of a key that declares no action."""
HOLDING = ("RESTRICT", SPARE)
EVERY_ROW = "*"
"""In place of a row's label."""


def label(shape: Shape) -> str:
    """SQL for a row's primary key as people type it: parts joined by commas, and blobs in hex."""
    parts = (
        f"iif(typeof({name}) = 'blob', lower(hex({name})), ifnull(CAST({name} AS TEXT), ''))"
        for name in map(quote, shape.primary_key or shape.key)
    )
    joined = " || ',' || ".join(parts)
    return f"(({joined}) COLLATE BINARY)"


class Tables:
    def __init__(self, connection: Connection, schema: Schema) -> None:
        self.shapes = {table.name: Shape.of(connection, table.name) for table in schema.tables}
        self.referring: dict[str, list[Reference]] = defaultdict(list)
        for reference in references(connection, schema):
            self.referring[reference.parent].append(reference)
        self.expired: dict[str, str] = {}
        """For each table with a rule, SQL that is true of the rows that it lets go."""

    @property
    def keys(self) -> list[Reference]:
        return [key for keys in self.referring.values() for key in keys]

    def rows_scanned(self, connection: Connection, table: str) -> int:
        """To delete one row, SQLite reads the whole of each referring table that has no index on its key."""
        total = 0
        for key in self.referring[table]:
            child, wanted = f"main.{quote(key.child)}", " AND ".join(f"{quote(n)} = ?1" for n in key.child_columns)
            if rows(connection, f"EXPLAIN QUERY PLAN SELECT 1 FROM {child} WHERE {wanted}", 0)[0][3].startswith("SCAN"):
                total += value(connection, f"SELECT count(*) FROM {child}")
        return total

    def select(self, chosen: Iterable[Row]) -> Iterator[tuple[Selection, list[Any]]]:
        """The rows as selections, each with its parameters. Keys are bound, since they may be blobs."""
        by_table = defaultdict(list)
        for table, key in chosen:
            by_table[table].append(key)
        for table, keys in by_table.items():
            shape = self.shapes[table]
            for start in range(0, len(keys), KEYS_AT_ONCE):
                some = keys[start : start + KEYS_AT_ONCE]
                values = ", ".join([f"({', '.join('?' * len(shape.key))})"] * len(some))
                where = f"({name_list(shape.key)}) IN (SELECT * FROM (VALUES {values}))"
                yield Selection(table, shape, where), [part for key in some for part in key]


class Closure:
    """All that hangs on some rows, as one snapshot shows it."""

    def __init__(self, connection: Connection, tables: Tables, starts: Iterable[Row]) -> None:
        self.size_bytes: dict[Row, int] = {}
        self.kept: set[Row] = set()
        """By their own table's rule."""
        self._links: dict[Row, list[tuple[Row, Reference]]] = defaultdict(list)
        frontier = list(starts)
        while frontier:
            found: dict[Row, None] = {}
            for selection, args in tables.select(self._measure(connection, tables, frontier)):
                for reference in tables.referring[selection.table]:
                    for parent, child in _pairs(connection, tables, reference, selection, args):
                        self._links[parent].append((child, reference))
                        if reference.on_delete in FOLLOWING and child not in self.size_bytes:
                            found[child] = None
            frontier = list(found)

    def _measure(self, connection: Connection, tables: Tables, chosen: list[Row]) -> list[Row]:
        """Returns those that exist and that no rule keeps."""
        free = []
        for selection, args in tables.select(chosen):
            table, shape = selection.table, selection.shape
            size = ", ".join(f"octet_length({quote(name)})" for name in shape.columns)
            facts = f"{tables.expired.get(table, '1')}, {name_list(shape.key)}, {size}"
            # Under its own name, which a rule's keep_where may use.
            query = f"SELECT {facts} FROM main.{quote(table)} WHERE {selection.where}"
            for expired, *rest in rows(connection, query, *args):
                row = (table, tuple(rest[: len(shape.key)]))
                self.size_bytes[row] = ROW_OVERHEAD_BYTES + sum(filter(None, rest[len(shape.key) :]))
                if expired:
                    free.append(row)
                else:
                    self.kept.add(row)
        return free

    def links(self) -> Iterator[tuple[Row, Row, Reference]]:
        """Each parent and child, with the key between them."""
        return ((parent, child, key) for parent, links in self._links.items() for child, key in links)

    def children(self, row: Row, actions: Collection[str]) -> list[Row]:
        return [child for child, key in self._links.get(row, ()) if key.on_delete in actions]

    def free(self, starts: Iterable[Row], also_kept: Collection[Row] = ()) -> list[Row]:
        """Those of `starts` that can go without taking a kept row along, or leaving a key dangling."""
        free = [row for row in starts if row in self.size_bytes]
        above = defaultdict(list)
        causes = Counter(free)  # why a row would go: it is a start, or a parent takes it along
        for parent in self._links:
            causes.update(self.children(parent, FOLLOWING))
            for child in self.children(parent, (*FOLLOWING, *HOLDING)):
                above[child].append(parent)

        def staying_with(row: Row) -> list[Row]:
            """Following children too settles a long chain of rows in one round."""
            children = self.children(row, FOLLOWING)
            causes.subtract(children)
            return [*above.get(row, ()), *(child for child in children if not causes[child])]

        held: set[Row] = set()
        staying = [*self.kept, *also_kept]
        while True:
            post_order(staying, staying_with, held)
            free = [row for row in free if row not in held]
            going = set(self.below(free))
            staying = [row for row in going if not going.issuperset(self.children(row, HOLDING))]
            if not staying:
                return free

    def below(self, starts: Iterable[Row], seen: set[Row] | None = None) -> list[Row]:
        """These rows and all that goes with them, children first. What is in `seen` is left out, and it grows."""
        return post_order(starts, lambda row: self.children(row, FOLLOWING), set() if seen is None else seen)

    def referrers(self, chosen: Collection[Row], action: str) -> Iterator[tuple[Reference, Row]]:
        """The other rows that point to one of these by a key with this action."""
        inside = set(chosen)
        for row in chosen:
            for child, key in self._links.get(row, ()):
                if key.on_delete == action and child not in inside:
                    yield key, child

    def referrers_first(self, chosen: list[Row]) -> list[Row]:
        """A row that points to another must go first: it would hold that one back, or be edited when it goes."""
        seen = set(chosen)
        members = {row: [row, *self.below(self.children(row, FOLLOWING), seen)] for row in chosen}
        owners = {member: row for row, group in members.items() for member in group}

        def referring(row: Row) -> list[Row]:
            children = (child for member in members[row] for child, _ in self._links.get(member, ()))
            return [owners[child] for child in children if child in owners]

        return post_order(chosen, referring, set())


def _pairs(
    connection: Connection, tables: Tables, reference: Reference, parents: Selection, args: list[Any]
) -> Iterator[tuple[Row, Row]]:
    key = parents.shape.key
    inner = ", ".join(f"{quote(name)} AS v{at}" for at, name in enumerate([*key, *reference.parent_columns]))
    outer = ", ".join(f"parent.v{at}" for at in range(len(key)))
    # The parent on the left: its collation decides, as it does for the foreign key.
    joined = " AND ".join(f"parent.v{at} = child.{quote(n)}" for at, n in enumerate(reference.child_columns, len(key)))
    query = (
        f"SELECT {outer}, {name_list(tables.shapes[reference.child].key, 'child')} "
        f"FROM (SELECT {inner} FROM {parents.source('main')}) AS parent "
        f"JOIN main.{quote(reference.child)} AS child ON {joined}"
    )
    for row in rows(connection, query, *args):
        yield (reference.parent, row[: len(key)]), (reference.child, row[len(key) :])


def post_order(starts: Iterable[_Node], after: Callable[[_Node], Iterable[_Node]], seen: set[_Node]) -> list[_Node]:
    """Without recursion: a chain of replies can be any length."""
    ordered = []
    stack: list[tuple[_Node | None, Iterator[_Node]]] = [(None, iter(starts))]
    while stack:
        row, pending = stack[-1]
        if unseen := next((other for other in pending if other not in seen), None):
            seen.add(unseen)
            stack.append((unseen, iter(after(unseen))))
        else:
            stack.pop()
            if row:
                ordered.append(row)
    return ordered

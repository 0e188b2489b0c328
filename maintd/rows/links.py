"""Which rows point to which, and the order in which they can go back."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from maintd.rows import cascades
from maintd.rows.closure import post_order
from maintd.rows.wanted import Change, Ref, Table
from maintd.sqlite.connection import Connection, quote
from maintd.sqlite.relations import Reference, references
from maintd.sqlite.schema import Schema

IMPLIED = "implied"
"""The action of a reference that only a trigger or a column's name, such as `chat_id`, shows."""


def between(live: Connection, schema: Schema, tables: dict[str, Table]) -> list[Reference]:
    """The declared keys, spelt as the tables spell their columns, and those that triggers or names imply.

    An implied one is only ever a reason to keep a row from a parent that may be a stranger.
    """
    found = []
    keys = references(live, schema)
    for key in [*keys, *(replace(key, on_delete=IMPLIED) for key in cascades.followed(live, schema, keys))]:
        if key.child in tables and key.parent in tables:
            child, parent = _spelt(key.child_columns, tables[key.child]), _spelt(key.parent_columns, tables[key.parent])
            if len(child) == len(parent) == len(key.child_columns):
                found.append(Reference(key.child, child, key.parent, parent, key.on_delete))
    declared = {(key.child, name) for key in found for name in key.child_columns}
    by_name = {
        name: table for table in tables.values() if table.by_rowid and table.shape.primary_key for name in _names(table)
    }
    for table in tables.values():
        for column in table.columns:
            parent_table = by_name.get(_plain(column))
            if parent_table and (table.name, column) not in declared:
                target = parent_table.shape.primary_key
                if (table.name, [column]) != (parent_table.name, target):
                    found.append(Reference(table.name, [column], parent_table.name, target, IMPLIED))
    return found


def _spelt(names: list[str], table: Table) -> list[str]:
    known = {name.lower(): name for name in table.columns}
    return [known[name.lower()] for name in names if name.lower() in known]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _names(table: Table) -> Iterator[str]:
    """What a column that points to it may be called. Frameworks put the application's name before a table's."""
    for name in {_plain(table.name), _plain(table.name.rpartition("_")[2])}:
        for stem in {name, name.removesuffix("s"), name.removesuffix("es"), re.sub("ies$", "y", name)} - {""}:
            yield from (stem, f"{stem}id")
    if (key := _plain(table.shape.primary_key[0])) not in ("id", "rowid", "key", "pk"):
        yield key


def joined(key: Reference, parent: str, child: str) -> str:
    """SQL. The parent is on the left: its collation decides, as it does for the foreign key."""
    pairs = zip(key.parent_columns, key.child_columns, strict=True)
    return " AND ".join(f"{parent}.{quote(one)} = {child}.{quote(other)}" for one, other in pairs)


def in_order(changes: Iterable[Change]) -> list[list[Change]]:
    """Parents first, and otherwise as given. Each is a group by itself, unless rows point to each other in a ring."""
    by_ref = {change.ref: change for change in changes}
    groups: list[list[Change]] = []
    placed: set[Ref] = set()
    awaited: set[Ref] = set()
    for ref in post_order(by_ref, lambda ref: filter(by_ref.__contains__, by_ref[ref].parents), set()):
        if not awaited:
            groups.append([])
        groups[-1].append(by_ref[ref])
        placed.add(ref)
        awaited.discard(ref)
        awaited.update(parent for parent in by_ref[ref].parents if parent in by_ref and parent not in placed)
    return groups

"""Making an R-tree again from its entries, since nodes from two moments make no tree."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from maintd.model import Definition
from maintd.salvage.backup import Backup
from maintd.salvage.loader import Loader
from maintd.salvage.report import TableReport
from maintd.sqlite import sqltext
from maintd.sqlite.connection import quote, rows, transaction, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import define, module_of

MODULES = ("rtree", "rtree_i32", "geopoly")
PARTS = ("node", "rowid", "parent")
_MOST_CELLS = 51


def remake(definition: Definition, parts: Mapping[str, Loader], backup: Backup) -> TableReport:
    name, db = definition.name, parts["node"].context.store
    extras = len(parts["rowid"].table.fields) - 2
    coordinates = _coordinates(definition, extras)
    is_integer = module_of(definition) == "rtree_i32"
    cell = struct.Struct(f">q{coordinates}{'i' if is_integer else 'f'}")

    def surviving(part: str) -> dict[int, Any]:
        loader = parts[part]
        return {
            key: held for key, held, *_ in rows(db, f"SELECT * FROM {loader.name}") if (key,) not in loader.supplied
        }

    nodes, homes = surviving("node"), surviving("rowid")
    inner = set(surviving("parent").values()) if parts["parent"].report.whole else None
    entries = dict(_entries(cell, nodes, homes, inner))
    listed = {key: rest for key, _, *rest in rows(db, f"SELECT * FROM {parts['rowid'].name}")}
    all_found = parts["node"].report.whole and homes.keys() <= entries.keys()
    missing = set() if all_found else listed.keys() - entries.keys()
    older = _older_entries(cell, name, backup) if missing else {}

    report = TableReport(maybe_more_lost=not (parts["rowid"].report.whole or (all_found and entries)))
    report.lost = len(missing - older.keys())
    size = min(value(db, "PRAGMA main.page_size") - 64, 4 + _MOST_CELLS * cell.size)
    columns = ["id", *(f"c{n}" for n in range(coordinates)), *(f"+a{n}" for n in range(extras))]
    sql = f"CREATE VIRTUAL TABLE {quote(name)} USING {'rtree_i32' if is_integer else 'rtree'}({', '.join(columns)})"
    with transaction(db):
        for loader in parts.values():
            db.execute(f"DELETE FROM {loader.name}")
        db.execute(f"INSERT INTO {parts['node'].name} VALUES (1, zeroblob(?))", (size,))
        define(db, Definition("table", name, name, sql))
        insert = f"INSERT INTO main.{quote(name)} VALUES ({', '.join('?' * len(columns))})"
        for key, box in (entries | {key: older[key] for key in sorted(missing & older.keys())}).items():
            with catching_damage() as refused:
                db.execute(insert, (key, *box, *listed.get(key, [None] * extras)))
            if refused or (extras and key not in listed):
                db.execute(f"DELETE FROM main.{quote(name)} WHERE id = ?", (key,))
                report.lost += 1
            elif key in entries and (key in homes or not extras):
                report.kept += 1
            else:
                report.from_backup += 1
    return report


def _coordinates(definition: Definition, extras: int) -> int:
    if module_of(definition) == "geopoly":
        return 4
    tokens = sqltext.tokenize(definition.sql)
    return len(sqltext.arguments(tokens, sqltext.find(tokens, "(") or 0)) - 1 - extras


def _entries(
    cell: struct.Struct, nodes: dict[int, Any], homes: dict[int, Any], inner: set[int] | None
) -> Iterator[tuple[int, tuple[float, ...]]]:
    """Only the root says at which depth the leaves lie, so the other two tables tell a leaf as well."""
    cells = {number: _cells(cell, data) for number, data in nodes.items() if isinstance(data, bytes)}
    level = {1} & cells.keys()
    for _ in range(min(int.from_bytes(nodes[1][:2]), len(cells)) if level else 0):
        level = {child for number in level for child, *_ in cells[number]} & cells.keys()
    for number, held in cells.items():
        is_childless = inner is not None and number not in inner
        if number in level or is_childless or any(homes.get(key) == number for key, *_ in held):
            yield from ((key, tuple(box)) for key, *box in held)


def _cells(cell: struct.Struct, data: bytes) -> list[tuple[Any, ...]]:
    count = min(int.from_bytes(data[2:4]), max(len(data) - 4, 0) // cell.size)
    return list(cell.iter_unpack(data[4 : 4 + count * cell.size]))


def _older_entries(cell: struct.Struct, name: str, backup: Backup) -> dict[int, tuple[float, ...]]:
    if not (backup.connection and all(f"{name}_{part}" in backup.schema for part in PARTS)):
        return {}
    nodes = dict(rows(backup.connection, f"SELECT nodeno, data FROM backup.{quote(f'{name}_node')}"))
    return dict(_entries(cell, nodes, {}, None))

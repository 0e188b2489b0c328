"""Which b-trees of a database a point keeps: all but those that a restore is sure to build again as they are."""

from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

from maintd.apps.layout import Layout
from maintd.errors import DeferredError
from maintd.model import Definition
from maintd.points.facts import MASTER, Header
from maintd.points.view import View, damaged
from maintd.sqlite import faults, raw
from maintd.sqlite.connection import Connection, open_memory, quote, rows, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pages.btree import u32
from maintd.sqlite.schema import OURS, MasterRow, Schema

_ROWID_COLUMN = -1


@dataclass
class Plan:
    master: list[MasterRow]
    schema: list[Definition]
    left_out: list[str]
    omitted: list[int]
    roots: dict[str, int]
    has_rowids: dict[str, bool]


def make_plan(reader: Connection, master: list[MasterRow], layout: Layout, last: Plan | None) -> Plan:
    """`last` is returned if it still holds."""
    left_out = [index for index in layout.indexes if _can_be_filled(index, layout.schema)]
    names = [index.name for index in left_out]
    if last and (last.master, last.schema, last.left_out) == (master, layout.schema.definitions, names):
        return last
    # An index's settings are the application's choice, and cannot be derived.
    unwanted = {d for index in left_out for d in index.objects(layout.schema) if d.name != f"{index.name}_config"}
    gone = {definition.name.lower() for definition in unwanted if definition.type == "table"}
    plan = Plan(master, layout.schema.definitions, names, [], {MASTER: 1}, {MASTER: True})
    for row in master:
        definition, name = row.definition, row.definition.name
        ours = name.startswith(OURS) or definition.table.startswith(OURS)
        if ours or definition in unwanted or definition.table.lower() in gone:
            plan.omitted.append(row.rowid)
        elif "\ufffd" in name:
            raise DeferredError("The database cannot be captured: a name in its schema is not valid text.")
        elif row.root_page and definition.type == "table":
            plan.roots[name] = row.root_page
            # Of a table, this lists the columns only if it is WITHOUT ROWID.
            plan.has_rowids[name] = not rows(reader, f"PRAGMA main.index_xinfo({quote(name)})")
        elif row.root_page and not _is_ordinary(reader, definition):
            plan.roots[name], plan.has_rowids[name] = row.root_page, False
    return plan


def _can_be_filled(index: SearchIndex, schema: Schema) -> bool:
    """A restore must read the table behind it, without the application's collations and functions."""
    if not index.derived or index.left_alone:
        return False
    table = schema.get(index.source.table or "") if index.source else None
    return table is None or not _names_an_extension(table.sql)


@lru_cache(maxsize=64)
def _names_an_extension(table_sql: str) -> bool:
    with closing(open_memory()) as memory, faults.Catching(faults.Fault.UNSUPPORTED, faults.Fault.STATEMENT) as refused:
        memory.execute(table_sql)
    return refused.fault is faults.Fault.UNSUPPORTED


def _is_ordinary(reader: Connection, index: Definition) -> bool:
    """Whether it holds stored columns of every row in binary order. NOCASE or `lower()` may be redefined."""
    table = quote(index.table)
    partial = any(row[1] == index.name and row[4] for row in rows(reader, f"PRAGMA main.index_list({table})"))
    columns = rows(reader, f"PRAGMA main.table_xinfo({table})")
    stored = {_ROWID_COLUMN, *(row[0] for row in columns if not row[6])}
    keys = rows(reader, f"PRAGMA main.index_xinfo({quote(index.name)})")
    return not partial and all(row[1] in stored and row[4].upper() == "BINARY" for row in keys)


def read_header(view: View) -> Header:
    first = view.page(1)
    header = raw.Header(first[: raw.HEADER_BYTES])
    if not header.valid or len(first) != header.page_size:
        raise damaged(view.path, "its header is unreadable")
    reserved_bytes = first[20]
    if any(first[len(first) - reserved_bytes :]):
        raise DeferredError(
            f"{view.path} cannot be captured: an extension keeps data of its own, such as a checksum, in every page.",
            "Its backups go on.",
        )
    names = ("page_size", "encoding", "auto_vacuum", "user_version", "application_id")
    pragmas = {name: value(view.reader, f"PRAGMA {name}") for name in names}
    return Header(**pragmas, reserved_bytes=reserved_bytes, schema_format=u32(first, 44), wal=view.position is not None)

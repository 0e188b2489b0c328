"""Entries of virtual tables that the application writes itself, with no trigger.

Copies hold a virtual table only as its shadow tables. One of those has a row for each entry, and stands for it here.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maintd.rows.expire_safety import out_of_step
from maintd.rows.retention import EditContext
from maintd.rows.wanted import ID, WANTED, Change, Table, Wanted
from maintd.sqlite import nul, sqltext
from maintd.sqlite.connection import Connection, column, quote, rows, value
from maintd.sqlite.edits import Editor
from maintd.sqlite.fts import SearchIndex, Source
from maintd.sqlite.schema import is_virtual, module_of, name_list
from maintd.sqlite.segments import varints

_NODE_HEADER_BYTES = 4
_DOCUMENT = 4
"""FTS5_TOKENIZE_DOCUMENT."""


@dataclass
class Entries:
    """Of a module that we lack, so they can only be missed."""

    name: str
    shadow: str

    @property
    def watched(self) -> list[str]:
        return [self.shadow]

    def checked(self, table: Table) -> list[str]:
        """The columns of the shadow table that come out the same when an entry is made again."""
        return table.columns

    def add(self, writer: Connection, editor: Editor, wanted: Wanted, change: Change, rowid: int) -> None:
        raise NotImplementedError

    def remove(self, writer: Connection, editor: Editor, rowid: int) -> None:
        writer.execute(f"DELETE FROM main.{quote(self.name)} WHERE rowid = ?", (rowid,))


@dataclass
class _OfSearch(Entries):
    index: SearchIndex

    def remove(self, writer: Connection, editor: Editor, rowid: int) -> None:
        if self.index.module == "fts5":
            editor.unindex(writer, self.index, [rowid])
        else:
            super().remove(writer, editor, rowid)


@dataclass
class Texts(_OfSearch):
    """A search index that keeps its own text, and so is a table to the application."""

    def add(self, writer: Connection, editor: Editor, wanted: Wanted, change: Change, rowid: int) -> None:
        table = wanted.tables[self.shadow]
        pairs = zip(table.columns, ["id", *self.index.values], strict=False)
        values = ", ".join(f"{quote(name)} AS {alias}" for name, alias in pairs)
        source = Source(f"SELECT {values} FROM {WANTED}.{table.in_file} WHERE {ID} = {change.id}")
        editor.index(writer, self.index.with_source(source), [rowid])

    def edit(self, writer: Connection, editor: Editor, wanted: Wanted, change: Change, rowid: int) -> None:
        """Its other columns keep the text that they have now."""
        table = wanted.tables[self.shadow]
        pairs = [pair for pair in zip(table.columns[1:], self.index.columns, strict=False) if pair[0] in change.columns]
        source = f"SELECT {name_list(name for name, _ in pairs)} FROM {WANTED}.{table.in_file} WHERE {ID} = ?"
        if not any(nul.rules_used(writer, self.index, [rowid]).values()):
            update = f"UPDATE main.{quote(self.name)} SET ({name_list(name for _, name in pairs)}) = ({source})"
            writer.execute(f"{update} WHERE rowid = ?", (change.id, rowid))


@dataclass
class Postings(_OfSearch):
    """A search index over a table's text. An entry goes back only with its row, and only if the row had one."""

    tables: list[str]
    """Those that it is, or may be, made from."""
    obstacle: str | None

    @property
    def is_contentless(self) -> bool:
        return not self.index.option("content")

    def reads(self, columns: list[str]) -> bool:
        """Whether an edit of these columns may change a row's entry. Through a view, any may."""
        is_direct = [(self.index.option("content") or "").lower()] == [table.lower() for table in self.tables]
        indexed = {name.lower() for name in self.index.columns}
        return not is_direct or any(name.lower() in indexed for name in columns)

    def has(self, connection: Connection, id: int) -> bool:
        return bool(value(connection, f"SELECT 1 FROM main.{quote(self.shadow)} WHERE rowid = ?", id))

    def is_level(self, connection: Connection, id: int) -> bool:
        """Whether a row's entry has just the words that the row has now."""
        texts = ", ".join(f"CAST({name} AS TEXT)" for name in self.index.values)
        found = rows(connection, f"SELECT {texts} FROM {self.index.rows} WHERE id = ?", id)
        return bool(found) and holds(connection, self.index, id, found[0])

    def add(self, writer: Connection, editor: Editor, wanted: Wanted, change: Change, rowid: int) -> None:
        editor.index(writer, self.index, [rowid])


@dataclass
class Boxes(Entries):
    """An R-tree. An entry's coordinates lie in a node."""

    columns: list[str]
    is_integer: bool

    @property
    def nodes(self) -> str:
        return f"{self.name}_node"

    @property
    def watched(self) -> list[str]:
        return [self.shadow, self.nodes]

    def checked(self, table: Table) -> list[str]:
        return table.columns[2:]

    def cells(self, table: Table, node: bytes) -> dict[int, tuple[Any, ...]]:
        """The coordinates of each entry in a leaf."""
        count = len(self.columns) - 1 - len(self.checked(table))
        cell = struct.Struct(f">q{count}{'i' if self.is_integer else 'f'}")
        size = cell.size * int.from_bytes(node[2:_NODE_HEADER_BYTES])
        found = cell.iter_unpack(node[_NODE_HEADER_BYTES : _NODE_HEADER_BYTES + size])
        return {id: tuple(box) for id, *box in found}

    def add(self, writer: Connection, editor: Editor, wanted: Wanted, change: Change, rowid: int) -> None:
        table, known = wanted.tables[self.shadow], (rowid, *wanted.boxes[change.ref])
        values = ", ".join([*"?" * len(known), *map(quote, self.checked(table))])
        source = f"SELECT {values} FROM {WANTED}.{table.in_file} WHERE {ID} = ?"
        writer.execute(f"INSERT INTO main.{quote(self.name)} ({name_list(self.columns)}) {source}", (*known, change.id))


def id_of(index: SearchIndex, table: Table, alias: str, rowid: str) -> str:
    """SQL for the id of a row's entry."""
    key = (index.option("content_rowid") or "").lower()
    return next((f"{alias}.{quote(name)}" for name in table.columns if name.lower() == key), rowid)


def feed(writer: Connection, editor: Editor, index: SearchIndex, id: int, texts: Sequence[str | None]) -> None:
    """Give a row the entry that it is known to have had, in place of the one that a trigger has just made."""
    if index.triggers:
        editor.unindex(writer, index.with_source(index.external()), [id])
    values = ", ".join("?" * len(texts))
    writer.execute(
        f"INSERT INTO main.{quote(index.name)} (rowid, {name_list(index.columns)}) VALUES (?, {values})", (id, *texts)
    )


def holds(connection: Connection, index: SearchIndex, id: int, texts: Sequence[str | None]) -> bool:
    """Whether an entry is proved to have exactly the words of these texts, one for each column."""
    if index.module != "fts5" or "docsize" not in index.parts or index.option("detail") not in (None, "full"):
        return False
    sizes = varints(value(connection, f"SELECT sz FROM main.{index.shadow('docsize')} WHERE id = ?", id) or b"")
    tokenizer = connection.fts5_tokenizer(index.tokenizer[0], index.tokenizer[1:])
    search = f"SELECT 1 FROM main.{quote(index.name)} WHERE {quote(index.name)} MATCH ? AND rowid = ?"
    for at in index.indexed_columns:
        text = texts[at] or ""
        count = len(list(tokenizer(text.encode(), _DOCUMENT, None)))
        if list(sizes[at : at + 1]) != [count] or "\0" in text:
            return False
        if count and not value(connection, search, f"{quote(index.columns[at])} : {quote(text)}", id):
            return False
    return True


def find(live: Connection, context: EditContext) -> tuple[list[Entries], set[str]]:
    """Those that no trigger feeds, and the shadow tables of every virtual table."""
    schema, indexes = context.schema, {index.name: index for index in context.indexes}
    triggers = [trigger for trigger in schema.of_type("trigger") if sqltext.trigger_event(trigger.sql) == "INSERT"]
    fed = {name for trigger in triggers for name in sqltext.written_tables(trigger.sql)}
    found: list[Entries] = []
    shadows = {shadow for index in context.indexes for shadow in index.shadows}
    shadows.update(column(live, "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'shadow'"))
    for virtual in filter(is_virtual, schema.definitions):
        name, module = virtual.name, module_of(virtual) or ""
        own = [table.name for table in schema.tables if table.name.startswith(f"{name}_")]
        is_known = bool(value(live, "SELECT 1 FROM pragma_module_list WHERE name = ?", module))
        if not is_known:
            shadows.update(own)
        if name.lower() in fed:
            continue
        if index := indexes.get(name):
            found.append(Texts(name, f"{name}_content", index) if index.inline else _postings(live, context, index))
        elif module.startswith("rtree"):
            names = column(live, "SELECT name FROM pragma_table_info(?, 'main')", name)
            found.append(Boxes(name, f"{name}_rowid", names, is_integer=module == "rtree_i32"))
        else:
            found += [Entries(name, table) for table in own if table in shadows]
    return found, shadows


def _postings(live: Connection, context: EditContext, index: SearchIndex) -> Postings:
    schema, content = context.schema, index.option("content")
    obstacle = None
    if content:
        tables = [table.name for table in schema.tables if index.name in out_of_step(context, table.name, "INSERT")]
        index = index.with_source(index.external())
        if len(tables) > 1:
            obstacle = f"the application feeds {index.name} itself, from several tables"
    else:
        wanted = {name.lower() for name in index.columns}
        listing = "SELECT lower(name) FROM pragma_table_info(?, 'main')"
        tables = [table.name for table in schema.tables if wanted <= set(column(live, listing, table.name))]
        obstacle = f"the application feeds {index.name} itself, and nothing shows with what"
    if "docsize" not in index.parts:
        obstacle = f"the application feeds {index.name} itself, and nothing shows which rows it had"
    return Postings(index.name, f"{index.name}_docsize", index, tables, obstacle)

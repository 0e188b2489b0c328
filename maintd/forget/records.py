"""Taking the conversation out of a chain's frames, so that every point stays and lacks only that."""

import json
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field

from maintd.errors import BadCopyError
from maintd.forget import statistics
from maintd.points.facts import Facts, Flat
from maintd.points.frames import ROWID, Body, Edit
from maintd.rows.erasure import Erasure, Field, Key
from maintd.sqlite.connection import Connection, open_memory, quote, rows
from maintd.sqlite.pages import record
from maintd.sqlite.pages.record import pack_varint
from maintd.sqlite.schema import Schema, Shape

_ROWID_ITSELF = -1
_VIRTUAL_COLUMN = 2


@dataclass
class _Table:
    """How to judge the entries of one table, under one schema."""

    has_rowids: bool
    encoding: str
    tests: list[tuple[int, str | None, set[Key]]] = field(default_factory=list)
    """A place in the record, a member of the JSON there, and the keys that condemn the row."""
    links: list[tuple[int, set[Key]]] = field(default_factory=list)
    is_emptied: bool = False

    def sifted(self, entry: bytes) -> bytes | None:
        """None if it goes."""
        if self.is_emptied:
            return None
        start = ROWID.size if self.has_rowids else 0
        row = record.decode(entry[start:], len(entry) - start)
        if row is None:
            raise BadCopyError("A row in it cannot be read.")
        for at, member, keys in self.tests:
            key = ROWID.unpack_from(entry)[0] if at == _ROWID_ITSELF else self._key(row, at, member)
            if key in keys:
                return None
        for at, keys in self.links:
            if self._key(row, at, None) in keys:
                entry = entry[:start] + _with_null(entry[start:], at)
        return entry

    def _key(self, row: record.Record, at: int, member: str | None) -> Key | None:
        """A row that is older than a column ends before it."""
        stored: object = row.values[at] if at < len(row.values) else None
        if isinstance(stored, bytes) and row.kinds[at] == record.TEXT:
            stored = text = stored.decode(self.encoding, "replace")
            if member:
                stored = None
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    stored = json.loads(text)[member]
        return stored if isinstance(stored, str | int) else None


def outline(payload: bytes) -> tuple[int, list[int], list[int]]:
    """Where a record's header ends, and the serial type and size of each field."""
    end, at = record.varint(payload, 0)
    serials = []
    while at < end:
        serial, at = record.varint(payload, at)
        serials.append(serial)
    sizes = [(serial - 12) // 2 if serial >= 12 else (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)[serial] for serial in serials]
    return end, serials, sizes


def _with_null(payload: bytes, place: int) -> bytes:
    """Of a record whose field at that place is a text."""
    end, serials, sizes = outline(payload)
    start = end + sum(sizes[:place])
    serials[place] = 0
    header = b"".join(map(pack_varint, serials))
    size = next(
        size for size in range(len(header) + 1, len(header) + 10) if len(pack_varint(size)) + len(header) == size
    )
    return pack_varint(size) + header + payload[end:start] + payload[start + sizes[place] :]


class RecordFilter:
    def __init__(self, doomed: Erasure, schemas: dict[int, Facts]) -> None:
        """`schemas` has the facts of every schema that the chain has had, by its first point."""
        self._schemas = dict(schemas)
        self._keys, self._unlinked, self._sessions = doomed.keys, doomed.unlinked, set[Key](doomed.sessions)
        self._touched = {field.table for field in (*self._keys, *self._unlinked)}
        # A point keeps partial indexes, which quote rows too. It builds again any index that it does not keep.
        definitions = [definition for facts in schemas.values() for definition in facts.schema]
        self._indexes = {d.name for d in definitions if d.type == "index" and d.table in self._touched}
        self._touched.update(statistics.TABLES)
        self._tables: dict[str, _Table] = {}
        self._gone: dict[str, bytearray] = defaultdict(bytearray)
        """For each entry of the old chain, 1 if the new one lacks it."""
        self._kept: Flat = {}
        self._stated: Flat = {}

    def _expect(self, facts: Facts) -> None:
        self._tables = dict.fromkeys(statistics.TABLES, _Table(True, facts.header.encoding, is_emptied=True))
        with closing(open_memory()) as model:
            for table in Schema(facts.schema).tables:
                if table.name in self._touched:
                    model.execute(table.sql)
                    self._tables[table.name] = self._describe(model, table.name, facts.header.encoding)

    def _describe(self, model: Connection, name: str, encoding: str) -> _Table:
        shape = Shape.of(model, name)
        if shape.rowid:
            stored = [row[1] for row in rows(model, f"PRAGMA table_xinfo({quote(name)})") if row[6] != _VIRTUAL_COLUMN]
        else:
            stored = [row[2] for row in rows(model, f"PRAGMA index_xinfo({quote(name)})")]
        places = {column: _ROWID_ITSELF if column == shape.rowid else at for at, column in enumerate(stored)}

        def has(field: Field) -> bool:
            return field.table == name and field.column in places

        tests = [(places[f.column], f.member, keys) for f, keys in self._keys.items() if has(f)]
        links = [(places[f.column], self._sessions) for f in self._unlinked if has(f)]
        return _Table(bool(shape.rowid), encoding, tests, links)

    def sift(self, number: int, body: Body, *, closes: bool) -> Body:
        if number in self._schemas:
            self._expect(self._schemas.pop(number))
        edits = (self._edit(edit) for edit in body.edits if edit.tree not in self._indexes)
        return Body([edit for edit in edits if edit.splices], self._facts(body.facts) if closes else {})

    def _edit(self, edit: Edit) -> Edit:
        if (table := self._tables.get(edit.tree)) is None:
            return edit
        gone, new, taken = self._gone[edit.tree], Edit(edit.tree, [], []), 0
        for position, dropped, put in edit.splices:
            sifted = [table.sifted(entry) for entry in edit.entries[taken : taken + put]]
            taken += put
            staying = [entry for entry in sifted if entry is not None]
            leaving = gone.count(0, position, position + dropped)
            if staying or leaving:
                new.splices.append((gone.count(0, 0, position), leaving, len(staying)))
                new.entries += staying
            gone[position : position + dropped] = bytes(entry is None for entry in sifted)
        return new

    def _facts(self, old: Flat) -> Flat:
        unwanted = {f"entries.{name}" for name in self._indexes | self._touched}
        facts = {key: value for key, value in old.items() if key not in unwanted}
        if "trees" in old:
            self._kept = facts["trees"] = {k: v for k, v in old["trees"].items() if k not in self._indexes}
            for name in self._gone.keys() - self._kept.keys():
                del self._gone[name]
        for name in sorted(self._touched.intersection(self._kept)):
            key, count = f"entries.{name}", self._gone[name].count(0)
            if self._stated.get(key) != count:
                facts[key] = self._stated[key] = count
        return facts

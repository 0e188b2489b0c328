"""A database's schema together with its meaning, and what is missing from it."""

from collections.abc import Mapping
from dataclasses import replace

from maintd.apps import detect
from maintd.apps.base import App
from maintd.model import Definition
from maintd.sqlite import fts, sqltext
from maintd.sqlite.connection import Connection
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema, is_virtual


class Layout:
    """What a database holds and what that means, read from one snapshot."""

    def __init__(
        self,
        connection: Connection,
        known: list[Definition],
        wanted: Schema | None = None,
        unreproducible: Mapping[str, str] | None = None,
    ) -> None:
        """`known` is the last good schema. `wanted` is taken for stored, for a copy that is about to get it.

        `foreign` gives the tables and search indexes whose rows have shown that we cannot reproduce them, and why.
        """
        self.unreproducible = unreproducible or {}
        self.stored = Schema.read(connection).plus(wanted.definitions if wanted else [])
        self.app: App = detect(self.stored)
        remembered = self._remembered(connection, Schema(known))
        self.lost = remembered + self.app.lost_definitions(self.stored.plus(remembered), connection)
        """Search tables, views and triggers that should be there and are not."""
        self.schema = self.stored.plus(self.lost)
        self.indexes = less_unreproducible(self.app.indexes(self.schema, connection), self.unreproducible)

    @property
    def derived_tables(self) -> set[str]:
        """The shadow tables that could be filled again."""
        return {
            shadow
            for index in self.indexes
            for shadow in index.shadows
            if index.rebuildable
            and (index.reproducible or index.off_limits)
            and (index.derived or shadow != f"{index.name}_content")
        }

    def _remembered(self, connection: Connection, known: Schema) -> list[Definition]:
        """What the last good schema had for an index that is still partly there.

        An application may drop or change such things itself, so they count as lost only while all else is as it was.
        Of an application that we do not know, a missing trigger is always taken for a migration.
        """
        missing = [d for d in known.definitions if not self.stored.counterpart(d)]
        if not missing:
            return []
        unchanged = self.app.stock and set(self.stored.definitions) <= set(known.definitions)
        lost = []
        for index in fts.describe(known):
            if self.app.is_switched_off(index.name, connection):
                continue
            view = known.get(index.option("content") or "")
            if index.name not in self.stored:
                if index.shadows[0] in self.stored or any(map(self.stored.counterpart, index.triggers)):
                    lost += [index.definition, *filter(None, [view]), *index.triggers]
            elif self.stored.get(index.name) == index.definition:
                if view:
                    lost.append(view)
                events = {
                    sqltext.trigger_event(t.sql)
                    for i in fts.describe(self.stored)
                    if i.name == index.name
                    for t in i.triggers
                }
                lost += [t for t in index.triggers if unchanged and sqltext.trigger_event(t.sql) not in events]
        return [d for d in missing if d in lost and (d.type != "table" or is_virtual(d))]


def less_unreproducible(indexes: list[SearchIndex], unreproducible: Mapping[str, str]) -> list[SearchIndex]:
    """Those that we cannot reproduce are data, like any table."""
    return [
        replace(i, derived=False, unreproducible=unreproducible[i.name]) if i.name in unreproducible else i
        for i in indexes
    ]

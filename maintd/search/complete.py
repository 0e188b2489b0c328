"""Making a whole store of a private file that has only the tables: a slim backup, or what salvage kept."""

from dataclasses import replace

from maintd.profiles.layout import Layout
from maintd.search.rebuild import rebuild
from maintd.search.staging import shadow_table
from maintd.sqlite.schema import CREATION_ORDER, Schema, define
from maintd.visit import Visit


def complete(copy: Visit, schema: Schema) -> None:
    """Add what `schema` has and the copy lacks, and fill the search indexes among that."""
    with copy.db.slice() as writer:
        stored = Schema.read(writer)
        layout = Layout(writer, [], wanted=schema)
        empty = [i for i in layout.indexes if i.rebuildable and f"{i.name}_data" not in stored]
        for definition in sorted(layout.schema.definitions, key=lambda d: CREATION_ORDER.index(d.type)):
            if not stored.counterpart(definition):
                define(writer, definition)
        present = Schema.read(writer)
        for index in empty:
            for part, name in zip(index.parts, index.shadows, strict=True):
                if name not in present:
                    define(writer, shadow_table(index, part, name))
    if empty:
        rebuild(copy, copy.layout(), [replace(index, hold=None) for index in empty], compact=False)

"""Making a whole store of a private file that has only the tables: a slim backup, or what salvage kept."""

from pathlib import Path

from maintd.apps.layout import Layout
from maintd.base import files
from maintd.search import parallel
from maintd.search.reuse import transplant
from maintd.search.staging import FORMAT_VERSION, shadow_table
from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, column, quote, value
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import CREATION_ORDER, Schema, define
from maintd.visit import Visit


def complete(copy: Visit, schema: Schema, donor: Path | None = None) -> None:
    """Add what `schema` has and the copy lacks, and fill the search indexes among that.

    An index that can be read from `donor`, a file with much the same rows, is taken from there. Check it afterwards.
    """
    with copy.db.slice() as writer:
        stored = Schema.read(writer)
        layout = Layout(writer, [], wanted=schema)
        empty = [i for i in layout.indexes if i.rebuildable and f"{i.name}_data" not in stored]
        for definition in sorted(layout.schema.definitions, key=lambda d: CREATION_ORDER.index(d.type)):
            if definition.type != "trigger" and not stored.counterpart(definition):
                define(writer, definition)
        _add_triggers(writer, stored, schema.plus(layout.schema.definitions))
        present = Schema.read(writer)
        for index in empty:
            for part, name in zip(index.parts, index.shadows, strict=True):
                if name not in present:
                    define(writer, shadow_table(index, part, name))
    for index in empty:
        if not (donor and index.derived and not index.left_alone and transplant(copy, index, donor)):
            _fill(copy, index)
    if empty:
        with copy.db.slice() as writer:
            layout.app.end_backfill(writer)


def _add_triggers(writer: Connection, stored: Schema, wanted: Schema) -> None:
    """Triggers fire in an order that follows from that of their definitions, so one cannot just be added."""
    triggers = wanted.of_type("trigger")
    if not all(map(stored.counterpart, triggers)):
        for trigger in triggers:
            writer.execute(f"DROP TRIGGER IF EXISTS {quote(trigger.name)}")
            define(writer, trigger)


def _fill(copy: Visit, index: SearchIndex) -> None:
    """Nobody else uses the file, so unlike the online rebuild this has nothing to track, stage or swap."""
    size = " + ".join(f"total(octet_length({name}))" for name in index.values)
    with copy.db.read() as reader:
        ids = column(reader, f"SELECT id FROM {index.rows} ORDER BY id")
        text_bytes = value(reader, f"SELECT {size} FROM {index.rows}")
    files.need_space(copy.db.path.parent, parallel.room_for(index, text_bytes), "building the search index")
    copy.control.step("indexing", len(ids))
    with copy.db.slice() as writer:
        for part in {"idx", "docsize"}.intersection(index.parts):
            writer.execute(f"DELETE FROM {index.shadow(part)}")
        settings = copy.record.search_settings.get(index.name, {}) | {"version": FORMAT_VERSION}
        writer.executemany(f"REPLACE INTO {index.shadow('config')} VALUES (?, ?)", settings.items())
        if "content" in index.parts and index.source != index.own_copy():
            content = index.shadow("content")
            with copy.db.stalling(writer, "copying the text", None):
                writer.execute(f"DELETE FROM {content}; INSERT INTO {content} SELECT * FROM {index.rows}")
    cutting = copy.record.cuts_at_nul and nul.affects(index)
    texts = ", ".join(nul.cut(name) if cutting else name for name in index.values)
    source = f"(SELECT id, {texts} FROM {index.rows})"
    parallel.fill(copy.db.path, index.name, index, source, ids, copy.control, merge=True)

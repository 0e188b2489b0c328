"""Hermes's search indexes: the states it puts them in on purpose, and their definitions when those are lost."""

from dataclasses import replace

from maintd.model import Definition
from maintd.sqlite import fts, sqltext
from maintd.sqlite.connection import Connection, column, quote, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Schema, name_list

INDEXES = ("messages_fts", "messages_fts_trigram")
HIGH_WATER, PROGRESS = "fts_rebuild_high_water", "fts_rebuild_progress"
TEXT_COLUMNS = ("content", "tool_name", "tool_calls")
EVENTS = ("insert", "delete", "update")
_WHOLE_TEXT = " || ' ' || ".join(f"ifnull({column}, '')" for column in TEXT_COLUMNS)
"""Newer Hermes refills an inline index with this, although its triggers then cut long tool output."""
_BEFORE_A_CHANGE_OF_SOURCE = """
    EXISTS (SELECT 1 FROM messages_fts_trigram_docsize) AND NOT EXISTS (
        SELECT 1 FROM messages AS earlier JOIN messages_fts_trigram_docsize AS listed ON listed.id = earlier.id
        WHERE earlier.session_id = (SELECT session_id FROM messages WHERE id = source.id) AND earlier.id < source.id)"""
"""Resuming a cron session in a chat brings its old messages into the trigram index's view, and nothing indexes them."""


def notes(connection: Connection | None) -> set[str]:
    """The `state_meta` keys about search."""
    if connection:
        with catching_damage():
            return set(column(connection, "SELECT key FROM state_meta WHERE key GLOB 'fts_*'"))
    return set()


def is_stale(index_name: str, keys: set[str]) -> bool:
    return "fts_stale" in keys or (index_name.endswith("_cjk") and "fts_cjk_stale" in keys)


def with_source(index: SearchIndex) -> SearchIndex | None:
    """None unless it is one of Hermes's own, which hold nothing that `messages` does not."""
    if index.name not in INDEXES or not index.insert_triggers:
        return None
    if index.inline:
        feed = fts.feed(index)
        if feed is None:
            return None
        return replace(index, source=feed.source, derived=True, other_source=_other_forms(index, feed.source))
    index = replace(index, source=index.external(), derived=True)
    if index.trigram and index.option("content") != "messages":
        # Its view goes by the session's source, which Hermes rewrites without indexing again.
        values = ", ".join(f"{quote(name)} AS {alias}" for name, alias in zip(index.columns, index.values, strict=True))
        every_message = fts.Source(f"SELECT id, {values} FROM messages")
        return replace(index, may_lack=_BEFORE_A_CHANGE_OF_SOURCE, other_source=every_message)
    return index


def _other_forms(index: SearchIndex, inserted: fts.Source) -> fts.Source | None:
    """What an inline index holds of a row that Hermes has refilled it with, or has edited under a newer trigger."""
    forms = []
    if all(sqltext.mentions(inserted.select, name) for name in TEXT_COLUMNS):
        forms.append(f"SELECT id, {_WHOLE_TEXT} AS c0 FROM messages")
    edited = fts.feed(index, "UPDATE")
    if edited and edited.source != inserted and not sqltext.mentions(edited.source.select, "old"):
        forms.append(edited.source.select)
    return fts.Source(" UNION ALL ".join(forms)) if forms else None


def can_backfill(index: SearchIndex) -> bool:
    """Deleting a row that an inline index lacks does nothing. It spoils any other, unless the marks are heeded."""
    if index.name not in INDEXES or "docsize" not in index.parts:
        return False
    return index.inline or all(HIGH_WATER in trigger.sql and PROGRESS in trigger.sql for trigger in index.triggers)


def unfilled_to(index: SearchIndex, connection: Connection) -> int | None:
    """Our marks and Hermes's move together. Where they differ, Hermes has begun a backfill of its own."""
    ours = value(connection, f"SELECT v FROM {index.shadow('config')} WHERE k = ?", fts.UNFILLED)
    if not isinstance(ours, int):
        return None
    theirs = value(connection, "SELECT CAST(value AS INTEGER) FROM state_meta WHERE key = ?", HIGH_WATER)
    return ours if theirs in (None, ours) else None


def with_mark(index: SearchIndex, connection: Connection | None) -> SearchIndex:
    if connection and index.derived:
        with catching_damage():
            if (highest := unfilled_to(index, connection)) is not None:
                return replace(index, unfilled_to=highest, may_lack=f"source.id <= {highest} OR ({index.may_lack})")
    return index


def with_hold(index: SearchIndex, keys: set[str]) -> SearchIndex:
    if index.off_limits:
        return index
    if is_stale(index.name, keys):
        return replace(index, left_alone="Hermes has marked it stale and will rebuild it itself", off_limits=True)
    if HIGH_WATER in keys and index.unfilled_to is None:
        return replace(index, left_alone="Hermes is still backfilling it")
    if "fts_tool_full_content_high_water" in keys and index.option("content") == "messages":
        feed = fts.feed(index)
        left_alone = "it indexes only the start of long tool output, until Hermes upgrades it"
        return replace(index, left_alone=left_alone, source=feed.source if feed else index.source)
    return index


def lost_definitions(schema: Schema, keys: set[str]) -> list[Definition]:
    """For each index of which a trace is left. With none left, Hermes is running without it."""
    lost = []
    for name in INDEXES:
        traces = (name, f"{name}_data", f"{name}_idx", f"{name}_config")
        triggers = [event for event in EVENTS if schema.get(f"{name}_{event}", trigger=True)]
        if is_stale(name, keys) or "messages" not in schema or not (triggers or any(t in schema for t in traces)):
            continue
        table = schema.get(name) or _table(name, schema)
        for index in fts.describe(Schema([table, *schema.of_type("trigger")])):
            covered = {(sqltext.trigger_event(trigger.sql) or "").lower() for trigger in index.triggers}
            if name not in schema:
                lost.append(table)
            lost += [_trigger(index, event, schema) for event in EVENTS if event not in covered]
    return lost


def _table(name: str, schema: Schema) -> Definition:
    view = schema.get(f"{name}_src")
    triggers = [trigger.sql for event in EVENTS if (trigger := schema.get(f"{name}_{event}", trigger=True))]
    if f"{name}_content" in schema or not (view or any("'delete'" in sql for sql in triggers)):
        arguments = ["content"]
    else:
        arguments = [column for column in TEXT_COLUMNS if not view or sqltext.mentions(view.sql, column)]
        arguments += [f"content='{view.name if view else 'messages'}'", "content_rowid='id'"]
    if name.endswith("_trigram"):
        arguments.append("tokenize='trigram'")
    return Definition("table", name, name, f"CREATE VIRTUAL TABLE {name} USING fts5({', '.join(arguments)})")


def _trigger(index: SearchIndex, event: str, schema: Schema) -> Definition:
    name, table = f"{index.name}_{event}", index.name
    if index.inline:
        text = " || ' ' || ".join(f"ifnull(new.{column}, '')" for column in TEXT_COLUMNS)
        # Where one of the pair survives, it knows best what is indexed.
        survivor = next((t for t in index.triggers if sqltext.trigger_event(t.sql) != "DELETE"), None)
        add = _insert_of(survivor) or f"INSERT INTO {table} (rowid, content) VALUES (new.id, {text});"
        remove, when = f"DELETE FROM {table} WHERE rowid = old.id;", ""
    else:
        columns = name_list(index.columns)
        add = f"INSERT INTO {table} (rowid, {columns}) SELECT id, {columns} FROM {_seen(index, 'new', schema)};"
        remove = (
            f"INSERT INTO {table} ({table}, rowid, {columns}) "
            f"SELECT 'delete', id, {columns} FROM {_seen(index, 'old', schema)};"
        )
        mark = "(SELECT CAST(value AS INTEGER) FROM state_meta WHERE key = '{}')"
        row = "new.id" if event == "insert" else "old.id"
        when = f" WHEN {row} > ifnull({mark.format(HIGH_WATER)}, -1) OR {row} <= ifnull({mark.format(PROGRESS)}, -1)"
    body = {"insert": add, "delete": remove, "update": f"{remove} {add}"}[event]
    watched = f" OF role, {', '.join(TEXT_COLUMNS)}" if event == "update" and not index.inline else ""
    sql = f"CREATE TRIGGER {name} AFTER {event.upper()}{watched} ON messages{when} BEGIN {body} END"
    return Definition("trigger", name, "messages", sql)


def _insert_of(trigger: Definition | None) -> str | None:
    tokens = sqltext.tokenize(trigger.sql) if trigger else ()
    start = sqltext.find(tokens, "INSERT", sqltext.find(tokens, "BEGIN") or 0)
    end = sqltext.find(tokens, ";", start or 0)
    return sqltext.text_of(trigger.sql, tokens[start : end + 1]) if trigger and start and end else None


def _seen(index: SearchIndex, row: str, schema: Schema) -> str:
    """A trigger's old or new row as the index's view shows it: the view's own query, over that one row."""
    fields = ", ".join(f"{row}.{name} AS {name}" for name in ("id", "session_id", "role", *TEXT_COLUMNS))
    view = schema.get(index.option("content") or "")
    if view is None or view.type != "view":
        return f"(SELECT {fields})"
    tokens = sqltext.tokenize(view.sql)
    query = sqltext.find(tokens, "AS") or 0
    opening = sqltext.find(tokens[:query], "(")
    heading = sqltext.text_of(view.sql, tokens[opening:query]) if opening else ""
    return (
        f"(WITH {quote('messages')} AS (SELECT {fields}), seen {heading} AS "
        f"({sqltext.text_of(view.sql, tokens[query + 1 :])}) SELECT * FROM seen)"
    )

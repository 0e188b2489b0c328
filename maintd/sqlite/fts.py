"""What the stored schema says about each full-text index, and where its rows come from."""

from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from maintd.model import Definition
from maintd.sqlite import segments, sqltext
from maintd.sqlite.connection import Connection, literal, open_memory, quote, value
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema, is_virtual

TOKEN_OPTIONS = ("tokenize", "prefix", "detail", "columnsize", "tokendata")
UNFILLED = "maintd-unfilled"
"""The key, among an FTS5 index's settings, of the highest id that we have yet to index."""
SHADOWS = {
    "fts5": ("data", "idx", "content", "docsize", "config"),
    "fts4": ("content", "segments", "segdir", "docsize", "stat"),
    "fts3": ("content", "segments", "segdir", "stat"),
}


@dataclass(frozen=True)
class Source:
    """The rows that an index should hold."""

    select: str
    """Yields `id`, then `c0`, `c1` and so on, one for each column of the index."""
    table: str | None = None
    """The table whose changes alter those rows, where a trigger tells us."""
    key: str = "rowid"
    """The column of `table` that is the index's rowid."""


@dataclass(frozen=True)
class SearchIndex:
    definition: Definition
    module: str
    columns: tuple[str, ...]
    column_specs: tuple[str, ...]
    options: tuple[tuple[str, str], ...]
    triggers: tuple[Definition, ...]
    """Those that write to it."""
    source: Source | None = None
    """None where the text exists nowhere else, as for a contentless index."""
    derived: bool = False
    """The source is the whole truth: the index may be left out of a backup, and any difference is damage."""
    left_alone: str | None = None
    """Why routine work leaves the index exactly as it is, and no check compares it with its source."""
    off_limits: bool = False
    """Never written to or searched: we lack its tokenizer, or the application has switched it off."""
    unreproducible: str | None = None
    """Why its rows show that we could not make it again as the application would."""
    may_lack: str = "0"
    """SQL that is true of the `source` rows which the application may have left out."""
    other_source: Source | None = None
    """What else it may rightly hold: if inline, another form of the text; otherwise, more rows."""
    unfilled_to: int | None = None
    """While we fill it beside the application: the highest id that it may still lack."""

    @property
    def name(self) -> str:
        return self.definition.name

    def option(self, key: str) -> str | None:
        return dict(self.options).get(key)

    @property
    def inline(self) -> bool:
        """Whether it keeps its own copy of the text."""
        return self.option("content") is None

    @property
    def tokenizer(self) -> list[str]:
        return [token.name for token in sqltext.tokenize(self.option("tokenize") or "unicode61")]

    @property
    def can_tokenize(self) -> bool:
        """Whether our SQLite has the tokenizer. The application's may have loaded others."""
        if self.module == "fts5":
            return _can_create(f"fts5(c, tokenize={literal(self.option('tokenize') or 'unicode61')})")
        return _can_create(f"fts4(c, tokenize={quote(self.tokenizer[0])})")

    @property
    def switched_off(self) -> bool:
        """By the application, which means to fill it again."""
        return self.off_limits and self.can_tokenize

    @property
    def rebuildable(self) -> bool:
        return self.module == "fts5" and self.source is not None

    @property
    def reproducible(self) -> bool:
        """Whether a rebuild is sure to give what the application had: from a proven source, or from its own text."""
        if self.off_limits or self.unreproducible or self.option("compress"):
            return False
        return self.inline if self.module != "fts5" else self.rebuildable and (self.derived or self.inline)

    @property
    def rows(self) -> str:
        """The source, for use after FROM."""
        assert self.source
        return f"({self.source.select})"

    @property
    def all_rows(self) -> str:
        """As `rows`, with those that only the other source has."""
        if not self.other_source:
            return self.rows
        more = f"SELECT * FROM ({self.other_source.select}) WHERE id NOT IN (SELECT id FROM {self.rows})"
        return f"(SELECT * FROM {self.rows} UNION ALL {more})"

    @property
    def trigram(self) -> bool:
        return self.module == "fts5" and "trigram" in (word.lower() for word in self.tokenizer)

    @property
    def values(self) -> list[str]:
        """The source's names for the columns."""
        return [f"c{number}" for number in range(len(self.columns))]

    @property
    def indexed_columns(self) -> list[int]:
        return [at for at, spec in enumerate(self.column_specs) if not spec.upper().endswith("UNINDEXED")]

    @property
    def parts(self) -> list[str]:
        """The suffixes of the shadow tables that it should have."""
        absent = set()
        if not self.inline and self.option("contentless_unindexed") != "1":
            absent.add("content")
        if self.option("columnsize") == "0" or self.option("matchinfo") == "fts3":
            absent.add("docsize")
        if self.module == "fts3":
            absent.add("stat")
        return [part for part in SHADOWS[self.module] if part not in absent]

    @property
    def shadows(self) -> list[str]:
        return [f"{self.name}_{part}" for part in self.parts]

    def shadow(self, part: str) -> str:
        return quote(f"{self.name}_{part}")

    def block(self, connection: Connection, id: int) -> Any:
        """One record of an FTS5 index. After damage it may be None, or of any type."""
        return value(connection, f"SELECT block FROM {self.shadow('data')} WHERE id = ?", id)

    def set_structure(self, writer: Connection, record: bytes) -> None:
        writer.execute(f"UPDATE {self.shadow('data')} SET block = ? WHERE id = ?", (record, segments.STRUCTURE_ID))

    def prepare_merge(self, writer: Connection, *, wiping: bool) -> None:
        """In the transaction that begins a full merge, so that it drops the words of deleted rows.

        With `wiping` that is certain, at the cost of merging again what is merged already.
        """
        if self.module != "fts5":
            return
        table = quote(self.name)
        writer.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', 0)")  # which clears FTS5's cache
        record = self.block(writer, segments.STRUCTURE_ID)
        with suppress(ValueError):  # damage, which is for the check to report
            if segments.parse_structure(record):
                lowered = segments.without_empty_top(record)
                self.set_structure(writer, segments.with_empty_segment(lowered) if wiping else lowered)

    def objects(self, schema: Schema) -> list[Definition]:
        """Everything that goes when the index is left out."""
        return [self.definition, *filter(None, map(schema.get, self.shadows)), *self.triggers]

    @property
    def token_options(self) -> list[str]:
        """The arguments that decide what is written to the index, as opposed to where its text is kept."""
        return [f"{key}={literal(setting)}" for key, setting in self.options if key in TOKEN_OPTIONS]

    def with_source(self, source: Source) -> "SearchIndex":
        return replace(self, source=source)

    def own_copy(self) -> Source:
        """An inline FTS5 index's private copy of the text."""
        return Source(f"SELECT id, {', '.join(self.values)} FROM {self.shadow('content')}")

    def external(self, database: str | None = None) -> Source:
        """What the `content` option names, tracked through the insert trigger if there is a plain one."""
        key = self.option("content_rowid") or "rowid"
        values = ", ".join(f"{quote(name)} AS {alias}" for name, alias in zip(self.columns, self.values, strict=True))
        content = (f"{database}." if database else "") + quote(self.option("content") or "")
        select = f"SELECT {quote(key)} AS id, {values} FROM {content}"
        feeders = self.insert_triggers
        return Source(select, feeders[0].table, key) if len(feeders) == 1 else Source(select)

    @property
    def insert_triggers(self) -> list[Definition]:
        return [trigger for trigger in self.triggers if sqltext.trigger_event(trigger.sql) == "INSERT"]


@lru_cache(maxsize=64)
def _can_create(module: str) -> bool:
    with closing(open_memory()) as memory:
        try:
            memory.execute(f"CREATE VIRTUAL TABLE t USING {module}")
        except SqliteError:
            return False
    return True


def describe(schema: Schema) -> list[SearchIndex]:
    """Every full-text index, without a source: choosing that is the profile's part."""
    found = (_parse(table, schema) for table in schema.of_type("table") if is_virtual(table))
    return list({index.name: index for index in found if index}.values())


def _parse(table: Definition, schema: Schema) -> SearchIndex | None:
    tokens = sqltext.tokenize(table.sql)
    using = sqltext.find(tokens, "USING")
    if using is None or using + 1 >= len(tokens) or (module := tokens[using + 1].name.lower()) not in SHADOWS:
        return None
    columns, options = [], []
    for item in sqltext.arguments(tokens, using + 2) if using + 2 < len(tokens) else []:
        if module != "fts5" and len(item) >= 2 and item[0].word == "TOKENIZE":
            options.append(("tokenize", item[2 if item[1].text == "=" else 1].name))
        elif len(item) >= 3 and item[1].text == "=":
            options.append((item[0].name.lower(), item[2].name))
        else:
            columns.append((item[0].name, sqltext.text_of(table.sql, item)))
    triggers = [t for t in schema.of_type("trigger") if table.name.lower() in sqltext.written_tables(t.sql)]
    return SearchIndex(
        table, module, tuple(c[0] for c in columns), tuple(c[1] for c in columns), tuple(options), tuple(triggers)
    )


@dataclass(frozen=True)
class Feed:
    """An insert trigger that puts one row into the index for each row of its table."""

    source: Source
    conditional: bool
    verbatim: bool
    """Each column gets the table's column of the same name, unchanged."""


@lru_cache(maxsize=64)
def feed(index: SearchIndex, event: str = "INSERT") -> Feed | None:
    """Read `... [WHEN c] BEGIN INSERT INTO index (...) VALUES (...); ...` as the query that it amounts to.

    The condition of an update trigger says when it fires, not which rows are indexed, so it is left out.
    """
    triggers = [trigger for trigger in index.triggers if sqltext.trigger_event(trigger.sql) == event]
    if len(triggers) != 1:
        return None
    trigger = triggers[0]
    tokens = sqltext.tokenize(trigger.sql)
    begin = sqltext.find(tokens, "BEGIN") or 0
    inserts = [
        at + 2
        for at in range(begin, len(tokens) - 2)
        if tokens[at].word == "INTO" and tokens[at + 1].name.lower() == index.name.lower()
    ]
    if len(inserts) != 1 or tokens[inserts[0]].text != "(":
        return None
    after = (sqltext.find(tokens, ")", inserts[0]) or 0) + 1
    if tokens[after].word != "VALUES":
        return None
    names = [item[0].name.lower() for item in sqltext.arguments(tokens, inserts[0])]
    given = dict(zip(names, sqltext.arguments(tokens, after + 1), strict=False))
    key = _new_column(given.get("rowid", ()))
    if key is None:
        return None
    values = ", ".join(
        f"{sqltext.text_of(trigger.sql, given[name.lower()]) if name.lower() in given else 'NULL'} AS {alias}"
        for name, alias in zip(index.columns, index.values, strict=True)
    )
    select = f"SELECT new.{quote(key)} AS id, {values} FROM {quote(trigger.table)} AS new"
    when = sqltext.find(tokens[:begin], "WHEN")
    if when is not None and event == "INSERT":
        select += f" WHERE {sqltext.text_of(trigger.sql, tokens[when + 1 : begin])}"
    verbatim = all((_new_column(given.get(name.lower(), ())) or "").lower() == name.lower() for name in index.columns)
    return Feed(Source(select, trigger.table, key), conditional=when is not None, verbatim=verbatim)


def _new_column(expression: tuple[sqltext.Token, ...]) -> str | None:
    is_plain = len(expression) == 3 and expression[0].name.lower() == "new" and expression[1].text == "."
    return expression[2].name if is_plain else None


def mirrors(index: SearchIndex) -> bool:
    """Whether its triggers do nothing but keep an external-content index level with every row of its table."""
    found, content = feed(index), (index.option("content") or "").lower()
    if not (found and found.verbatim) or any(trigger.table.lower() != content for trigger in index.triggers):
        return False
    keys = {found.source.key.lower(), (index.option("content_rowid") or "rowid").lower()}
    if len(keys - {"rowid"}) > 1:
        return False
    net: Counter[str | None] = Counter()
    for trigger in index.triggers:
        tokens = sqltext.tokenize(trigger.sql)
        begin = sqltext.find(tokens, "BEGIN") or 0
        if sqltext.find(tokens[:begin], "WHEN") is not None:
            return False
        for _, group in groupby(tokens[begin + 1 :], key=lambda token: token.text == ";"):
            statement = list(group)
            if any(token.name.lower() == index.name.lower() for token in statement):
                if not all(map(_is_plain, statement)):
                    return False
                words = {token.word for token in statement}
                removes, edits = words & {"DELETE", "'DELETE'"}, "UPDATE" in words
                net[sqltext.trigger_event(trigger.sql)] += 0 if edits else -1 if removes else 1
    return net["UPDATE"] == 0 and net["DELETE"] <= 0


def _is_plain(token: sqltext.Token) -> bool:
    """No choice, no operator, and no call, whose arguments would lie a bracket deeper."""
    is_mark = len(token.text) == 1 and not token.text.isalnum() and token.text != "_"
    if is_mark:
        return token.text in ".,=" or (token.text in "()" and token.depth == 0)
    return token.word not in ("SELECT", "CASE", "AND", "OR")

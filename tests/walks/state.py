"""What a database holds, as the application's SQLite reads it.

The text of each row begins with a word of its own. So the oracle knows a row whatever has become of its key, which
maintd cannot.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

WORD = re.compile(r"zq[a-z]{10}")
ERASED = "[erased]"
_SECRET = re.compile(r"\[[^\]]*\]")
_INTACT_SECRET = re.compile(rf"\[sk-{WORD.pattern}-4242\]")

PARENTS = ("chats", "sessions")
QUEUE = "outbox"
TABLES = (*PARENTS, "messages", "bookmarks", QUEUE)
LINKS = ("chat_id", "session_id")
TEXTS = ("title", "content", "body")
"""A migration renames `content` to `body`."""
COUNT = "message_count"
ADDED_COLUMN, ITS_DEFAULT = "colour", "grey"


class WrongError(Exception):
    """maintd did what it must not."""


def require(condition, complaint):
    if not condition:
        raise WrongError(complaint)


@dataclass(frozen=True)
class Row:
    table: str
    key: object
    values: dict
    """Less its key, link and count, and the same before and after a migration."""
    link: object

    @property
    def text(self):
        return self.values["text"]

    @property
    def place(self):
        return self.table, self.key


@dataclass(frozen=True)
class State:
    tables: dict
    """By name and key, each row's values by column."""
    definitions: frozenset = field(default=frozenset(), compare=False)

    @classmethod
    def read(cls, db):
        definitions = frozenset(db.execute("SELECT name, sql FROM sqlite_master WHERE name NOT LIKE '%maintd%'"))
        tables = {}
        for name in (name for name in TABLES if name in dict(definitions)):
            cursor = db.execute(f"SELECT * FROM {name}")
            columns = [column[0] for column in cursor.description]
            tables[name] = keyed(dict(zip(columns, row, strict=True)) for row in cursor)
        return cls(tables, definitions)

    @cached_property
    def listed(self):
        return [_row(table, stored) for table, rows in self.tables.items() for stored in rows.values()]

    @cached_property
    def rows(self):
        """By the word that each begins with."""
        return {row.text.split()[0]: row for row in self.listed}

    @cached_property
    def places(self):
        return {row.place: name for name, row in self.rows.items()}

    def named(self, *tables):
        return [name for name, row in self.rows.items() if row.table in tables]

    def parent_of(self, row):
        return next(filter(None, (self.places.get((table, row.link)) for table in PARENTS)), None)

    def has_text(self, text):
        return any(text in row.text for row in self.listed)

    def with_erased(self, secret):
        def erased(row):
            return {c: v.replace(f"[{secret}]", ERASED) if isinstance(v, str) else v for c, v in row.items()}

        return replace(self, tables={t: {k: erased(r) for k, r in rows.items()} for t, rows in self.tables.items()})

    def without(self, names):
        gone = {self.rows[name].place for name in names if name in self.rows}
        tables = {t: {k: r for k, r in rows.items() if (t, k) not in gone} for t, rows in self.tables.items()}
        return replace(self, tables=tables)

    def require_whole(self, parents):
        """`parents` says whose each message is."""
        doubled = [name for name, n in Counter(row.text.split()[0] for row in self.listed).items() if n > 1]
        require(not doubled, f"these rows are there twice: {doubled}")
        for name in self.named("messages"):
            found = self.parent_of(self.rows[name])
            require(found == parents[name], f"{name}, a message of {parents[name]}, is in a stranger's chat: {found}")
        require(not self.miscounted(), ", and ".join(self.miscounted()))

    def miscounted(self):
        counts = Counter(self.rows[name].link for name in self.named("messages"))
        wrong = {key: chat[COUNT] for key, chat in self.tables.get("chats", {}).items() if chat[COUNT] != counts[key]}
        return [f"chat {key} counts {count} of its {counts[key]} messages" for key, count in wrong.items()]


def keyed(rows):
    return {row["id"]: with_one_marker(row) for row in rows}


def with_one_marker(row):
    """Whatever stands where a secret stood, between its brackets, reads as ERASED."""

    def marked(found):
        return found[0] if _INTACT_SECRET.fullmatch(found[0]) else ERASED

    return {c: _SECRET.sub(marked, v) if c in TEXTS and isinstance(v, str) else v for c, v in row.items()}


def _row(table, stored):
    values = {"text" if c in TEXTS else c: v for c, v in stored.items() if c not in ("id", COUNT, *LINKS)}
    link = next((stored[column] for column in LINKS if column in stored), None)
    return Row(table, stored["id"], {ADDED_COLUMN: ITS_DEFAULT} | values, link)


def counted_changes(before, after, table):
    """Added, changed and removed, by key."""
    old, new = before.tables.get(table, {}), after.tables.get(table, {})
    changed = sum(old[key] != new[key] for key in old.keys() & new.keys())
    return len(new.keys() - old.keys()), changed, len(old.keys() - new.keys())


def difference(expected, found):
    """For a complaint."""
    if expected is None or found is None:
        return f"the database is {'missing' if found is None else 'there'}"
    lines = []
    for table in TABLES:
        old, new = expected.tables.get(table, {}), found.tables.get(table, {})
        keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
        lines += [f"\n    {table}:{key} is {new.get(key)} and not {old.get(key)}" for key in keys[:4]]
    return "".join(lines)

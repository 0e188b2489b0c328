"""The application: the standard sqlite3 module with functions and collations of its own, and what it does."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

WORDS = ("walrus", "Seal", "tusk", "Ice", "floe", "Ångström", "éclair", "Éclair", "öl", "Örn", "krill", "ZEBRA", "北極")


def _folded(a, b):
    return (a.casefold() > b.casefold()) - (a.casefold() < b.casefold())


def _backwards(a, b):
    return (a < b) - (a > b)


def _mirror(text):
    return text and text[::-1]


def quote(name, mark='"'):
    return mark + name.replace(mark, mark * 2) + mark


class Name(str):
    """Quoted when it is put into SQL."""

    def __new__(cls, plain):
        name = super().__new__(cls, quote(plain))
        name.plain, name.literal = plain, quote(plain, "'")
        return name


def owner(name):
    """The feature that a table or index belongs to. Names start with its tag, and so do those of shadow tables."""
    return name[:2]


@dataclass
class Application:
    overrides_builtins: bool = False
    settings: list = field(default_factory=list)
    features: dict = field(default_factory=dict)
    """Names by tag."""
    writes: list = field(default_factory=list)
    """Tags and statements, in which :n is the number of the round."""
    queries: dict = field(default_factory=dict)
    """By a label that starts with the tag. Each row of an answer stands for one row of a table."""
    rankings: dict = field(default_factory=dict)
    """Likewise, but the answers may change in any way once a row is lost."""
    checks: dict = field(default_factory=dict)
    """Statements that fail, or return a complaint, if a virtual table is inconsistent."""
    expiry: object = None
    logs: list = field(default_factory=list)
    """The tables in which triggers note what happens to another."""

    def connect(self, path):
        db = sqlite3.connect(path, isolation_level=None)
        db.text_factory = lambda data: data.decode(errors="surrogateescape")
        db.create_collation("folded", _folded)
        db.create_collation("backwards", _backwards)
        db.create_function("mirror", 1, _mirror, deterministic=True)
        db.create_function("regexp", 2, lambda pattern, text: pattern in text, deterministic=True)
        if self.overrides_builtins:
            db.create_collation("NOCASE", _folded)
            db.create_function("lower", 1, lambda text: text and text.lower(), deterministic=True)
        return closing(db)

    def work(self, path, n):
        with self.connect(path) as db:
            db.execute("BEGIN")
            for _, statement in self.writes:
                db.execute(statement, {"n": n})
            db.execute("COMMIT")


class Builder:
    """What a feature uses to add its tables to the database, and its habits to the application."""

    def __init__(self, app, db, rng, tag, odd_names):
        self.app, self.db, self.rng, self.tag, self._odd_names = app, db, rng, tag, odd_names

    def name(self, stem):
        if not self._odd_names:
            return Name(f"{self.tag}_{stem}")
        odd = self.rng.choice((" {}", '"{}"', "'s {}", ".{}", " [{}]; --", " é北 {}", "`{}`?", " ({}, %s)"))
        return Name(self.tag + odd.format(stem))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def text(self, words=5):
        return " ".join(self.rng.choices(WORDS, k=self.rng.randint(1, words)))

    def ids(self):
        """Ascending, with gaps."""
        count = self.rng.randint(40, 110)
        return sorted(self.rng.sample(range(1, count * 3 // 2), count))

    def run(self, *statements):
        for statement in statements:
            self.db.execute(statement)

    def insert(self, into, rows):
        rows = list(rows)
        self.db.executemany(f"INSERT INTO {into} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def writes(self, *statements):
        self.app.writes += [(self.tag, statement) for statement in statements]

    def edits(self, table, column="body", key="rowid"):
        """The usual round: one row added, some changed and some deleted."""
        self.writes(
            f"INSERT INTO {table} ({column}) VALUES ('walrus of round ' || :n)",
            f"UPDATE {table} SET {column} = 'Seal ' || {key} || ' of round ' || :n WHERE {key} % 23 = :n + 10",
            f"DELETE FROM {table} WHERE {key} % 19 = :n",
        )

    def log(self, column):
        table = self.name("log")
        self.run(f"CREATE TABLE {table} ({column})")
        self.app.logs.append(table.plain)
        return table

    def query(self, label, sql):
        self.app.queries[f"{self.tag} {label}"] = sql

    def ranking(self, label, sql):
        self.app.rankings[f"{self.tag} {label}"] = sql

    def check(self, label, sql):
        self.app.checks[f"{self.tag} {label}"] = sql

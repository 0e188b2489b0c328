"""All that the application can see of a database, as values that can be compared."""

import sqlite3
from dataclasses import dataclass
from typing import NamedTuple

from tests.schemas.application import owner, quote

HEADER = ("page_size", "encoding", "auto_vacuum", "journal_mode", "user_version", "application_id")
LAYOUT = ("_data", "_idx", "_docsize", "_segments", "_segdir", "_stat", "_node", "_parent", "_rowid")
"""Shadow tables whose bytes may change while their meaning does not. Queries and checks judge these."""


class Part(NamedTuple):
    kind: str
    name: str = ""


@dataclass(frozen=True)
class Failure:
    message: str


def _ask(db, sql, *args):
    try:
        return db.execute(sql, *args).fetchall()
    except sqlite3.DatabaseError as error:
        return Failure(str(error))


def _rows(db, table):
    """In the order of the b-tree: each row's key, and the types and values of its columns. Text is taken as bytes."""

    def typed(columns):
        return ", ".join(f"typeof({c}), iif(typeof({c}) = 'text', CAST({c} AS BLOB), {c})" for c in columns)

    columns = [quote(name) for (name,) in db.execute("SELECT name FROM pragma_table_xinfo(?)", (table,))]
    keys, order = ["_rowid_"], "_rowid_"
    if db.execute("SELECT wr FROM pragma_table_list(?)", (table,)).fetchone()[0]:
        key = db.execute("SELECT name, coll, desc FROM pragma_index_xinfo(?) WHERE key", (table,)).fetchall()
        keys = [quote(name) for name, _, _ in key]
        order = ", ".join(f"{quote(name)} COLLATE {coll} {'DESC' if desc else 'ASC'}" for name, coll, desc in key)
    if table.startswith("sqlite_"):  # SQLite gives their rowids no meaning
        keys, order = columns[:1], ", ".join(columns)
    rows = _ask(db, f"SELECT {', '.join(keys)}, {typed(columns)} FROM {quote(table)} ORDER BY {order}")
    return rows if isinstance(rows, Failure) else [(row[: len(keys)], repr(row[len(keys) :])) for row in rows]


def _contents(app, db, tables, prefix=""):
    seen = {Part(prefix + "rows", table): _rows(db, table) for table in tables}
    for label, sql in app.queries.items():
        rows = _ask(db, sql)
        seen[Part(prefix + "answer", label)] = rows if isinstance(rows, Failure) else sorted(map(repr, rows))
    for label, sql in app.rankings.items():
        seen[Part(prefix + "ranking", label)] = _ask(db, sql)
    return seen


def _complaints(db, sql):
    answer = _ask(db, sql)
    return {answer.message} if isinstance(answer, Failure) else {text for (text,) in answer} - {"ok", None}


def observe(app, path):
    """Its writes are rolled back."""
    with app.connect(path) as db:
        master = db.execute("SELECT type, name, tbl_name, sql FROM sqlite_master ORDER BY rowid").fetchall()
        seen = {Part("header", name): db.execute(f"PRAGMA {name}").fetchone()[0] for name in HEADER}
        seen |= {Part("definition", name): (kind, table, sql) for kind, name, table, sql in master}
        for kind, name, table, _ in master:
            if kind == "trigger":
                seen.setdefault(Part("trigger order", table), []).append(name)
        tables = [
            name
            for kind, name, _, sql in master
            if kind == "table" and not sql.startswith("CREATE VIRTUAL") and not name.endswith(LAYOUT)
        ]
        seen |= _contents(app, db, tables)
        seen[Part("complaints", "integrity_check")] = _complaints(db, "PRAGMA integrity_check(1000)")
        db.execute("BEGIN")
        for label, sql in app.checks.items():
            seen[Part("complaints", label)] = _complaints(db, sql)
        for tag, statement in app.writes:
            if not db.in_transaction:  # an error may end it
                db.execute("BEGIN")
            seen.setdefault(Part("later write", tag), []).append(_ask(db, statement, {"n": 9}))
        seen |= _contents(app, db, tables, "later ")
        db.rollback()
    return seen


def complaints(seen):
    return {text for part, texts in seen.items() if part.kind == "complaints" for text in texts}


def describe(app, part):
    """The same words for the same part of a feature, whatever the seed, so that failures can be grouped."""
    if feature := app.features.get(owner(part.name)):
        return f"{part.kind} of {feature}"
    return f"{part.kind} {part.name}"

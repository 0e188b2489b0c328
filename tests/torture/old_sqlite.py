"""A flaw of older SQLites that any other process's change of schema can set off. For the application's side only.

A connection that has reloaded the schema opens its FTS tables on first use. If the schema has changed again by
then, that statement fails, once. The harness tells these failures from those of damage, which a repair's round excuses.
"""

import functools
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

_SCHEMA = Path(__file__).parents[1] / "support" / "hermes_newer.sql"
_SYMPTOM = re.compile(r"no such table: (main\.)?messages$|vtable constructor failed")


def _has_the_flaw():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder, "store.db"))) as other,
        closing(sqlite3.connect(Path(folder, "store.db"))) as db,
    ):
        other.executescript("PRAGMA synchronous=OFF;" + _SCHEMA.read_text())
        db.execute("SELECT count(*) FROM sessions").fetchall()
        other.execute("CREATE TABLE unrelated (x)")
        try:
            db.execute("BEGIN IMMEDIATE")
            db.execute("INSERT INTO messages (session_id, role, content, timestamp) VALUES ('a', 'user', 'b', 1)")
        except sqlite3.OperationalError as error:
            return bool(_SYMPTOM.search(str(error)))
    return False


FLAWED = _has_the_flaw()


def is_of_damage(error):
    """An index that is too damaged to open fails with the flaw's words, but as a plain DatabaseError."""
    return type(error) is sqlite3.DatabaseError and bool(_SYMPTOM.search(str(error)))


def explains(error):
    return FLAWED and bool(_SYMPTOM.search(str(error))) and not is_of_damage(error)


def retrying(chore):
    @functools.wraps(chore)
    def again(**arguments):
        for tries_left in reversed(range(5)):
            try:
                return chore(**arguments)
            except sqlite3.OperationalError as error:
                if not (explains(error) and tries_left):
                    raise
        return None

    return again

"""A sample store in the shape of Hermes's, and one way to break it."""

import random
import re
import time
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

from maintd.base.units import DAY
from maintd.sqlite.connection import BUSY_TIMEOUT_MS, column, open_scratch, open_writer, transaction

SESSIONS, MESSAGES_EACH, DAYS = 1_200, 8, 180
TABLES = """
    CREATE TABLE state_meta (key TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY, source TEXT NOT NULL, parent_session_id TEXT REFERENCES sessions (id),
        model_config TEXT, started_at REAL NOT NULL, ended_at REAL, end_reason TEXT, pinned INTEGER DEFAULT 0);
    CREATE INDEX sessions_by_parent ON sessions (parent_session_id);
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, session_id TEXT NOT NULL REFERENCES sessions (id),
        role TEXT NOT NULL, content TEXT, tool_name TEXT, tool_calls TEXT, timestamp REAL NOT NULL);
    CREATE INDEX messages_by_session ON messages (session_id, timestamp);
"""
INDEX = """
    CREATE VIRTUAL TABLE {name} USING fts5(content, tokenize='{tokenizer}');
    CREATE TRIGGER {name}_insert AFTER INSERT ON messages
        BEGIN INSERT INTO {name} (rowid, content) VALUES (new.id, new.content); END;
    CREATE TRIGGER {name}_delete AFTER DELETE ON messages BEGIN DELETE FROM {name} WHERE rowid = old.id; END;
    CREATE TRIGGER {name}_update AFTER UPDATE ON messages
        BEGIN UPDATE {name} SET content = new.content WHERE rowid = old.id; END;
"""
ADD_MESSAGE = "INSERT INTO messages (session_id, role, content, timestamp) VALUES (?, ?, ?, ?)"


def build(path: Path) -> None:
    chance, prose, now = random.Random(1), "\n".join(topics.values()), time.time()
    sentences = [found.end() for found in re.finditer(r"\n\n(?=[A-Z][a-z]* [a-z ]{20})", prose)]
    with closing(open_scratch(path)) as db:
        db.execute(f"PRAGMA journal_mode=WAL; {TABLES}").fetchall()
        db.execute(INDEX.format(name="messages_fts", tokenizer="unicode61"))
        db.execute(INDEX.format(name="messages_fts_trigram", tokenizer="trigram"))
        with transaction(db):
            for number in range(SESSIONS):
                started = now - DAYS * DAY * (1 - number / SESSIONS)
                ended = None if number % 25 == 0 else started + MESSAGES_EACH
                session = (f"s{number}", started, ended, number % 101 == 1)
                db.execute(
                    "INSERT INTO sessions (id, source, started_at, ended_at, pinned) VALUES (?, 'cli', ?, ?, ?)",
                    session,
                )
                for turn in range(MESSAGES_EACH):
                    start = chance.choice(sentences)
                    text = prose[start : start + chance.randint(50, 1_000)]
                    db.execute(ADD_MESSAGE, (session[0], ("user", "assistant")[turn % 2], text, started + turn))


def break_writes(path: Path) -> None:
    """Stale rows in `_idx`: reads and integrity checks pass, while every new message fails."""
    with closing(open_writer(path)) as db:
        db.set_busy_timeout(BUSY_TIMEOUT_MS)
        with transaction(db, "BEGIN IMMEDIATE"):
            used = set(column(db, "SELECT DISTINCT segid FROM messages_fts_idx"))
            free = [(segment,) for segment in range(1, 200) if segment not in used]
            db.executemany("INSERT INTO messages_fts_idx VALUES (?, x'', 2)", free)

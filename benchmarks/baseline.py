"""What people run today. Prints the seconds that the named piece of work took: baseline.py WORK DB"""

import gzip
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

INDEXES = ("messages_fts", "messages_fts_trigram")


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None, timeout=120))


def script(path):
    """A one-step backup, one DELETE, FTS 'rebuild', checkpoint, VACUUM, checkpoint."""
    old = f"SELECT id FROM sessions WHERE ended_at < {time.time() - 60 * 86_400}"
    with connect(path) as db:
        with connect(f"{path}.backup") as copy:
            db.backup(copy)
        db.executescript(f"""
            BEGIN IMMEDIATE;
            UPDATE sessions SET parent_session_id = NULL WHERE parent_session_id IN ({old});
            DELETE FROM messages WHERE session_id IN ({old});
            DELETE FROM sessions WHERE id IN ({old});
            COMMIT;
        """)
        for index in INDEXES:
            db.execute(f"INSERT INTO {index} ({index}) VALUES ('rebuild')")
        db.executescript("PRAGMA wal_checkpoint(PASSIVE); VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")


def copy_and_gzip(path):
    with connect(path) as db, connect(f"{path}.backup") as copy:
        db.backup(copy)
    with Path(f"{path}.backup").open("rb") as plain, gzip.open(f"{path}.gz", "wb", compresslevel=6) as packed:
        shutil.copyfileobj(plain, packed)


def index_once(path):
    """Into new tables of an otherwise plain file, in one transaction."""
    text = "ifnull(content, '') || ' ' || ifnull(tool_name, '') || ' ' || ifnull(tool_calls, '')"
    with connect(f"{path}.indexed") as db:
        db.execute("ATTACH ? AS store", (str(path),))
        db.execute("BEGIN")
        for index, tokenizer in zip(INDEXES, ("unicode61", "trigram"), strict=True):
            db.execute(f"CREATE VIRTUAL TABLE main.{index} USING fts5(content, tokenize={tokenizer})")
            db.execute(f"INSERT INTO main.{index} (rowid, content) SELECT id, {text} FROM store.messages")
        db.execute("COMMIT")


def hermes_upkeep(path):
    hermes = hermes_state.SessionDB(path)
    hermes.prune_sessions(older_than_days=60)
    hermes.vacuum()


def hermes_check(path):
    assert hermes_state._db_opens_cleanly(path) is None


if __name__ == "__main__":
    import hermes_state

    began = time.perf_counter()
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print(time.perf_counter() - began)

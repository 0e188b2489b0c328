"""Processes that hold the store in unusual ways. Each says when it is `ready`, and ends at SIGTERM."""

import os
import signal
import sqlite3
import time
from contextlib import closing

from tests.torture.ledger import CANARY, Ledger

_TERM = {signal.SIGTERM}
_COUNTERS = 3_000


def _open(name):
    signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)
    return closing(sqlite3.connect(name, isolation_level=None, timeout=60, uri=True))


def _begin_writing(db, ledger):
    """Enough to spill from a small cache into the file. Returns the key and the text of the last message."""
    db.execute("BEGIN IMMEDIATE")
    db.execute("INSERT INTO sessions (id, source, started_at) VALUES (?, 'cli', ?)", (ledger.stem, time.time()))
    key = f"{ledger.stem}x1q"
    texts = [*(f"filler{n} " * 300 for n in range(20)), f"{key} {CANARY}"]
    insert = "INSERT INTO messages (session_id, role, content, timestamp) VALUES (?, 'user', ?, ?)"
    db.executemany(insert, [(ledger.stem, text, time.time()) for text in texts])
    return key, texts[-1]


def write_and_stay(store, ready, ledger, path=None, fork=False):
    with _open(f"file:{path or store.path}") as db:
        with Ledger(ledger).writing(*_begin_writing(db, ledger)):
            db.execute("COMMIT")
        ours, theirs = os.pipe()
        if fork and not os.fork():
            os.close(theirs)
            os.read(ours, 1)
            os._exit(0)
        ready.touch()
        signal.sigwait(_TERM)


def write_behind_a_dot_file(store, ready, ledger):
    """It commits only when it is told to end."""
    with _open(f"file:{store.path}?vfs=unix-dotfile") as db:
        db.execute("PRAGMA cache_size=2")
        written = _begin_writing(db, ledger)
        ready.touch()
        signal.sigwait(_TERM)
        with Ledger(ledger).writing(*written):
            db.execute("COMMIT")


def count_at_both_ends(store, ready):
    """In every state that was committed, the first and the last page of a long table hold the same number."""
    with _open(f"file:{store.path}") as db:
        db.executescript(f"""
            PRAGMA wal_autocheckpoint=1; PRAGMA synchronous=OFF;
            CREATE TABLE counters AS WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT {_COUNTERS})
            SELECT 0 AS n, zeroblob(3000) AS padding FROM c""")
        ready.touch()
        while not signal.sigtimedwait(_TERM, 0.002):
            db.execute(f"UPDATE counters SET n = n + 1 WHERE rowid IN (1, {_COUNTERS})")


def counts_agree(store, path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA writable_schema=ON")
        ends = db.execute(f"SELECT n FROM counters WHERE rowid IN (1, {_COUNTERS})").fetchall()
    return len(ends) == 2 and ends[0] == ends[1]


def copy_to(store, path):
    """The same rows on other pages."""
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("VACUUM INTO ?", (str(path),))
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA journal_mode={store.journal}")

"""The application's side, with the application's own SQLite. Each public function runs in a process of its own."""

import json
import random
import shutil
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import hermes_state

from tests.support.fts_faults import FAULTS
from tests.support.programs import damage
from tests.torture import old_sqlite
from tests.torture.ledger import CANARY, LEAK, SECRET, Ledger

INDEXES = ("messages_fts", "messages_fts_trigram")
DAY = 86_400
DURABLE = "PRAGMA synchronous=EXTRA"
"""With less, a power cut may take back an acknowledged write whatever maintd does."""
INSERT = "INSERT INTO messages (session_id, role, content, timestamp) VALUES (?, 'user', ?, ?)"


def _connect(path, patience_s=60):
    db = sqlite3.connect(path, isolation_level=None, timeout=patience_s)
    db.execute("PRAGMA foreign_keys=ON")
    return db


class _Hermes:
    """The real library, less its self-repair, which would hide what maintd did."""

    def __init__(self, path, journal, patience_s, optimize_every):
        if journal == "delete":
            hermes_state.apply_wal_with_fallback = lambda db, **_: "delete"
        hermes_state.repair_state_db_schema = lambda *_, **__: {}
        hermes_state.SessionDB._try_runtime_fts_rebuild = lambda self, error: False
        hermes_state.SessionDB._OPTIMIZE_EVERY_N_WRITES = optimize_every
        hermes_state.SessionDB._WRITE_MAX_RETRIES = patience_s
        self._db = hermes_state.SessionDB(path)
        self._db._conn.execute(DURABLE)
        self.close, self.vacuum = self._db.close, self._db.vacuum

    def begin(self, session):
        self._db.create_session(session, "cli")

    def append(self, session, text):
        return self._db.append_message(session, "user", text)

    def change(self, sql, *args):
        return self._db._execute_write(lambda db: db.execute(sql, args).rowcount)

    def finds(self, word):
        return bool(self._db.search_messages(word))

    def prune(self, days):
        self._db.prune_sessions(older_than_days=days)


class _PlainSql:
    """For the newer layout, which no released Hermes writes."""

    def __init__(self, path, journal, patience_s, optimize_every):
        self._db, self._writes, self._optimize_every = _connect(path, patience_s), 0, optimize_every
        self._db.execute(DURABLE)
        self.close = self._db.close

    def _write(self, *statements):
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            cursors = [self._db.execute(sql, args) for sql, *args in statements]
        self._writes += 1
        for index in INDEXES if self._writes % self._optimize_every == 0 else ():
            with suppress(sqlite3.Error):
                self._db.execute(f"INSERT INTO {index} ({index}) VALUES ('optimize')")
        return cursors[-1]

    def begin(self, session):
        self._write(
            ("INSERT OR IGNORE INTO sessions (id, source, started_at) VALUES (?, 'cli', ?)", session, time.time())
        )

    def append(self, session, text):
        return self._write((INSERT, session, text, time.time())).lastrowid

    def change(self, sql, *args):
        return self._write((sql, *args)).rowcount

    def finds(self, word):
        return all(self._db.execute(f"SELECT rowid FROM {index}(?)", (word,)).fetchall() for index in INDEXES)

    def prune(self, days):
        old = f"(SELECT id FROM sessions WHERE ended_at NOT NULL AND started_at < {time.time() - days * DAY})"
        self._write(
            (f"UPDATE sessions SET parent_session_id = NULL WHERE parent_session_id IN {old}",),
            (f"DELETE FROM messages WHERE session_id IN {old}",),
            (f"DELETE FROM sessions WHERE id IN {old}",),
        )

    def vacuum(self):
        self._db.execute("VACUUM")


def _open(store, patience_s=16, optimize_every=1000):
    """Hermes gives up opening after 2 s behind any lock, its own second process's included; its callers try again."""
    for tries_left in reversed(range(patience_s)):
        try:
            return (_Hermes if store.real_hermes else _PlainSql)(store.path, store.journal, patience_s, optimize_every)
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or not tries_left:
                raise
    return None


def write(store, ledger, seed, patience_s, optimize_every, drop_locks=False):
    """Append, search, edit and delete until SIGTERM."""
    rng, book, session = random.Random(seed), Ledger(ledger), ledger.stem
    # No handler: one that set an Event would deadlock if it interrupted that Event's wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    db, rows, count, is_shut_out = None, {}, 0, False
    while not signal.sigtimedwait({signal.SIGTERM}, rng.uniform(0.04, 0.25) if count else 0):
        count += 1
        key = f"{session}x{count}q"
        text = f"{key} {CANARY} " + " ".join(f"word{rng.randrange(5000)}" for _ in range(rng.randint(5, 60)))
        try:
            if db is None:
                opened = _open(store, patience_s, optimize_every)
                opened.begin(session)
                db = opened
                if drop_locks:
                    store.path.open("rb").close()
            with book.writing(key, text):
                rows[key] = db.append(session, text)
            if count % 4 == 0:
                if not db.finds(key):
                    # Hermes turns a search's error into no hits.
                    stumbled = old_sqlite.FLAWED and store.real_hermes and db.finds(key)
                    book.complain("a search missed an acknowledged message", stumbled=stumbled)
                _churn(db, book, rows, rng)
        except sqlite3.Error as error:
            # If damage kept the index from opening at the last write, this one would have failed without a repair too.
            book.complain(f"a write failed: {error}", stumbled=old_sqlite.explains(error) and not is_shut_out)
            is_shut_out = old_sqlite.is_of_damage(error)
        else:
            is_shut_out = False
    if db:
        db.close()


def _churn(db, book, rows, rng):
    key = rng.choice(list(rows))
    text = rng.choice([None, f"{key} {CANARY} edited{rng.getrandbits(32)}"])
    with book.writing(key, text):
        if text is None:
            changed = db.change("DELETE FROM messages WHERE id = ?", rows.pop(key))
        else:
            changed = db.change("UPDATE messages SET content = ? WHERE id = ?", text, rows[key])
        if not changed:
            raise sqlite3.DataError("an acknowledged message was not there to change")


@old_sqlite.retrying
def migrate(store):
    """As an upgrade does: a new column, index and table, and a trigger made anew."""
    with closing(_connect(store.path)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("ALTER TABLE messages ADD COLUMN mood TEXT DEFAULT 'calm'")
        db.execute("CREATE INDEX messages_by_mood ON messages (mood)")
        db.execute("CREATE TABLE migrated AS SELECT 1 AS done")
        [(sql,)] = db.execute("SELECT sql FROM sqlite_master WHERE name = 'messages_fts_insert'")
        db.execute("DROP TRIGGER messages_fts_insert")
        db.execute(sql)


@old_sqlite.retrying
def prune(store, days):
    with closing(_open(store)) as db:
        db.prune(days)


@old_sqlite.retrying
def vacuum(store):
    with closing(_open(store)) as db:
        db.vacuum()


@old_sqlite.retrying
def revive(store, ledger, days):
    """Write to every other expired session that is still there."""
    book = Ledger(ledger)
    with closing(_connect(store.path)) as db:
        old = db.execute("SELECT id FROM sessions WHERE started_at < ? ORDER BY 1", (time.time() - days * DAY,))
        for number, (session,) in enumerate(old.fetchall()[::2]):
            key = f"{ledger.stem}x{number}q"
            with suppress(sqlite3.IntegrityError), book.writing(key, f"{key} {CANARY}"):
                db.execute(INSERT, (session, f"{key} {CANARY}", time.time()))


def hold(store, begin, ready):
    """Stay in a transaction until killed."""
    db = _connect(store.path)
    db.execute(begin)
    db.execute("SELECT count(*) FROM messages").fetchall()
    ready.touch()
    signal.pause()


def write_after_idling(store, ledger, ready):
    """It has read the schema and no search index, so a change of schema costs an older SQLite its next statement."""
    book, key = Ledger(ledger), f"{ledger.stem}x1q"
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with closing(_connect(store.path)) as db:
        db.execute("INSERT INTO sessions (id, source, started_at) VALUES (?, 'cli', ?)", (ledger.stem, time.time()))
        ready.touch()
        signal.sigwait({signal.SIGTERM})
        try:
            with book.writing(key, f"{key} {CANARY}"), db:
                db.execute("BEGIN IMMEDIATE")
                db.execute(INSERT, (ledger.stem, f"{key} {CANARY}", time.time()))
        except sqlite3.Error as error:
            book.complain(f"a write failed: {error}", stumbled=old_sqlite.explains(error))


def has_the_flaw(store):
    return old_sqlite.FLAWED


def count_at_both_ends(store, ready):
    """Until killed. In every state that was committed, the first and the last page of a long table hold one number."""
    db = _connect(store.path)
    db.executescript("""
        PRAGMA wal_autocheckpoint=1; PRAGMA synchronous=OFF;
        CREATE TABLE counters AS WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT 3000)
        SELECT 0 AS n, zeroblob(3000) AS padding FROM c""")
    ready.touch()
    while True:
        db.execute("UPDATE counters SET n = n + 1 WHERE rowid IN (1, 3000)")
        time.sleep(0.002)


def hurt(store, kind, seed):
    if kind in damage.KINDS:
        return damage.inject(kind, store.path, seed)
    with closing(_connect(store.path)) as db:
        if kind in FAULTS:
            db.execute(FAULTS[kind].format(t=INDEXES[seed % 2]))
        else:
            assert kind == "defined twice"
            db.execute("PRAGMA writable_schema=ON")
            db.execute("INSERT INTO sqlite_master SELECT * FROM sqlite_master WHERE name = 'messages_fts'")
    return kind


def furnish(store, incremental):
    """Add an expired session too big for one transaction, and a message that starts with NUL."""
    with closing(_connect(store.path)) as db:
        then = time.time() - 170 * DAY
        db.execute("BEGIN")
        db.execute("INSERT INTO sessions (id, source, started_at, ended_at) VALUES ('big', 'cli', ?1, ?1)", (then,))
        unindexed = "reasoning" if store.real_hermes else "message_uid"
        bulky = (
            f"INSERT INTO messages (session_id, role, content, timestamp, {unindexed}) VALUES ('big', 'user', ?, ?, ?)"
        )
        db.executemany(bulky, [(f"part {n}", then + n, "r" * 25_000) for n in range(10)])
        for (session,) in db.execute("SELECT id FROM sessions ORDER BY started_at").fetchall()[::8]:
            [(moment,)] = db.execute("SELECT started_at FROM sessions WHERE id = ?", (session,))
            db.execute(INSERT, (session, "\0json:" + json.dumps([{"type": "text", "text": "a picture"}]), moment))
        db.execute("COMMIT")
        db.executescript(f"PRAGMA auto_vacuum={2 * incremental}; VACUUM; PRAGMA journal_mode={store.journal}")


def live_a_week(store):
    """Enough, each in a commit of its own, to leave the search indexes in need of a merge."""
    rng = random.Random(0)
    with closing(_connect(store.path)) as db:
        db.execute("PRAGMA synchronous=OFF")
        db.execute("INSERT INTO sessions (id, source, started_at) VALUES ('week', 'cli', ?)", (time.time(),))
        for _ in range(24):
            db.execute(INSERT, ("week", " ".join(rng.randbytes(4).hex() for _ in range(200)), time.time()))


def confide(store, days_ago):
    """A conversation to forget, with a message that overflows its page, and a transcript."""
    then, long = time.time() - days_ago * DAY, f"my key is {SECRET} " * 400
    with closing(_connect(store.path)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("INSERT INTO sessions (id, source, started_at, ended_at) VALUES (?1, 'cli', ?2, ?2)", (LEAK, then))
        db.executemany(INSERT, [(LEAK, text, then) for text in (long, f"{SECRET} again")])
    transcript = store.path.parent / "sessions" / f"{LEAK}.jsonl"
    transcript.parent.mkdir(exist_ok=True)
    transcript.write_text(long)


def read(path, scratch):
    """What the next process to open these files would find. It works on a copy, and so leaves the scene as it is."""
    for suffix in ("", "-wal", "-journal", "-shm"):
        Path(f"{scratch}{suffix}").unlink(missing_ok=True)
        if suffix != "-shm" and Path(f"{path}{suffix}").exists():
            shutil.copyfile(f"{path}{suffix}", f"{scratch}{suffix}")
    with closing(sqlite3.connect(scratch, isolation_level=None)) as db:
        db.execute("PRAGMA writable_schema=ON")
        [(journal,)] = db.execute("PRAGMA journal_mode")
        query = "SELECT id, session_id, content, tool_calls, timestamp FROM messages NOT INDEXED"
        return {
            "journal": journal,
            "schema_version": db.execute("PRAGMA schema_version").fetchall(),
            "messages": {row[0]: row[1:] for row in db.execute(query)},
            "sessions": {id for (id,) in db.execute("SELECT id FROM sessions NOT INDEXED")},
            "names": {name for (name,) in db.execute("SELECT name FROM sqlite_master")},
            "complaints": _complaints(db),
        }


def _complaints(db):
    try:
        db.execute("PRAGMA writable_schema=RESET")
        found = [line for (line,) in db.execute("PRAGMA integrity_check") if line != "ok"]
        found += [f"{row[0]} breaks a foreign key" for row in db.execute("PRAGMA foreign_key_check")]
        for index in INDEXES:
            db.execute(f"INSERT INTO {index} ({index}, rank) VALUES ('integrity-check', 1)")
            # The check above compares an external-content index with its source, but not an inline one.
            inline = db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (f"{index}_content",)).fetchall()
            if inline and db.execute(f"SELECT id FROM messages EXCEPT SELECT id FROM {index}_docsize").fetchall():
                found.append(f"{index} lacks a message")
    except sqlite3.Error as error:
        return [str(error)]
    return found

"""The two applications of the walks: a chat program with reused keys, triggers and a queue, and one like Hermes."""

import sqlite3
import string
from contextlib import contextmanager

from tests.walks.state import ADDED_COLUMN, ITS_DEFAULT, QUEUE, State, require

DAY = 86_400
_AGES_DAYS = (0, 1, 20, 55, 70, 200)

_CHATS = """
    CREATE TABLE chats (id INTEGER PRIMARY KEY {chats_key}, title TEXT NOT NULL, model TEXT, started_at REAL NOT NULL,
        pinned INTEGER NOT NULL, message_count INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE messages (id INTEGER PRIMARY KEY {messages_key},
        chat_id INTEGER NOT NULL REFERENCES chats (id) ON DELETE CASCADE, role TEXT, content TEXT, timestamp REAL);
    CREATE TABLE bookmarks (id TEXT PRIMARY KEY, title TEXT) WITHOUT ROWID;
    CREATE TABLE outbox (id INTEGER PRIMARY KEY, title TEXT);
    CREATE TRIGGER count_up AFTER INSERT ON messages
        BEGIN UPDATE chats SET message_count = message_count + 1 WHERE id = new.chat_id; END;
    CREATE TRIGGER count_down AFTER DELETE ON messages
        BEGIN UPDATE chats SET message_count = message_count - 1 WHERE id = old.chat_id; END;
"""
_CHATS_SEARCH = """
    CREATE VIRTUAL TABLE messages_fts USING fts5(content, content='messages', content_rowid='id');
    CREATE TRIGGER messages_fts_insert AFTER INSERT ON messages
        BEGIN INSERT INTO messages_fts (rowid, content) VALUES (new.id, new.content); END;
    CREATE TRIGGER messages_fts_delete AFTER DELETE ON messages
        BEGIN INSERT INTO messages_fts (messages_fts, rowid, content) VALUES ('delete', old.id, old.content); END;
    CREATE TRIGGER messages_fts_update AFTER UPDATE ON messages BEGIN
        INSERT INTO messages_fts (messages_fts, rowid, content) VALUES ('delete', old.id, old.content);
        INSERT INTO messages_fts (rowid, content) VALUES (new.id, new.content); END;
"""
_AGENT = """
    CREATE TABLE state_meta (key TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE sessions (id TEXT PRIMARY KEY, source TEXT NOT NULL DEFAULT 'cli', title TEXT, model TEXT,
        parent_session_id TEXT REFERENCES sessions (id), model_config TEXT, started_at REAL NOT NULL, ended_at REAL,
        end_reason TEXT, pinned INTEGER DEFAULT 0, message_count INTEGER DEFAULT 0);
    CREATE TABLE messages (id INTEGER PRIMARY KEY AUTOINCREMENT, session_id TEXT NOT NULL REFERENCES sessions (id),
        role TEXT NOT NULL, content TEXT, tool_name TEXT, tool_calls TEXT, timestamp REAL NOT NULL);
    CREATE VIRTUAL TABLE messages_fts USING fts5(content);
    CREATE TRIGGER messages_fts_insert AFTER INSERT ON messages
        BEGIN INSERT INTO messages_fts (rowid, content) VALUES (new.id, new.content); END;
    CREATE TRIGGER messages_fts_delete AFTER DELETE ON messages
        BEGIN DELETE FROM messages_fts WHERE rowid = old.id; END;
    CREATE TRIGGER messages_fts_update AFTER UPDATE ON messages BEGIN
        DELETE FROM messages_fts WHERE rowid = old.id;
        INSERT INTO messages_fts (rowid, content) VALUES (new.id, new.content); END;
"""


class Application:
    """It runs in the walk's own process. Each of its actions returns what it did, in words."""

    def __init__(self, home, chance, clock, *, is_agent):
        self._chance, self._clock, self.is_agent = chance, clock, is_agent
        self.path = home / (".hermes/state.db" if is_agent else "chat/app.db")
        self.other_file = self.path.with_name("SOUL.md" if is_agent else "settings.ini")
        self.parent, self.link = ("sessions", "session_id") if is_agent else ("chats", "chat_id")
        self.has_search = is_agent or chance.random() < 0.4
        self.reuses_keys = [] if is_agent else chance.choice([[], ["chats"], ["chats", "messages"]])
        self.journal = "wal" if is_agent else chance.choice(["wal", "wal", "delete"])
        self.stays_open = chance.random() < 0.5
        self.parents = {}
        """Of every message that there has been."""
        self.secrets = []
        self._serial = 0
        self._db = None

    def __str__(self):
        traits = {"search": self.has_search, "held open": self.stays_open}
        traits |= {f"keys of {table} reused": True for table in self.reuses_keys}
        return f"{self.path.name} ({', '.join([self.journal, *(name for name, has in traits.items() if has)])})"

    @contextmanager
    def connected(self):
        if self._db is None:
            self._db = sqlite3.connect(self.path, isolation_level=None)
            self._db.executescript("PRAGMA foreign_keys=ON; PRAGMA secure_delete=OFF; PRAGMA synchronous=OFF")
        try:
            yield self._db
        finally:
            if not self.stays_open:
                self.stop()

    def stop(self):
        if self._db:
            self._db.close()
        self._db = None

    def read(self):
        if not self.path.exists():
            return None
        with self.connected() as db:
            return State.read(db)

    def require_sound(self, state, *, search_too):
        with self.connected() as db:
            found = db.execute("PRAGMA integrity_check").fetchall()
            require(found == [("ok",)], f"the database is damaged: {found}")
            found = db.execute("PRAGMA journal_mode").fetchone()[0]
            require(found == self.journal, f"the journal mode has become {found}")
            if self.has_search and search_too:
                query = "SELECT rowid FROM messages_fts(?)"
                found = {key for (key,) in db.execute(query, ["said"])}
                require(found == set(state.tables["messages"]), f"search finds the messages {found}")
                for row in (row for row in state.listed if row.table == "messages"):
                    found = db.execute(query, [row.text.split()[2]]).fetchall()
                    require(found == [(row.key,)], f"search finds {found} for the words of message {row.key}")

    def word(self):
        return "zq" + "".join(self._chance.choices(string.ascii_lowercase, k=10))

    def _text(self, name, *, with_secret=False):
        if with_secret and (not self.secrets or self._chance.random() < 0.5):
            self.secrets.append(f"sk-{self.word()}-4242")
        # Now and then one is longer than a page.
        padding = " and so on" * self._chance.choice([0] * 9 + [self._chance.randrange(80, 250)])
        return f"{name} said {self.word()}{padding}" + (f" [{self.secrets[-1]}]" if with_secret else "")

    def create(self, chats):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.edit_other_file()
        schema = _AGENT if self.is_agent else _CHATS + _CHATS_SEARCH * self.has_search
        with self.connected() as db:
            db.executescript(f"PRAGMA page_size=1024; PRAGMA journal_mode={self.journal}")
            chats_key, messages_key = (
                "" if name in self.reuses_keys else "AUTOINCREMENT" for name in ("chats", "messages")
            )
            db.executescript(schema.format(chats_key=chats_key, messages_key=messages_key))
            if not self.is_agent:
                self.bookmark(db, None)
            for _ in range(chats):
                self.start_chat(db, None, self._chance.choice(_AGES_DAYS))

    def remove(self):
        self.stop()
        for file in self.path.parent.glob(f"{self.path.name}*"):
            file.unlink()

    def edit_other_file(self):
        self.other_file.write_text(f"version {self._chance.random()}\n")

    def _body(self, db):
        return (
            "body"
            if db.execute("SELECT 1 FROM pragma_table_info('messages') WHERE name = 'body'").fetchall()
            else "content"
        )

    def _pick(self, state, table):
        """The newest more often than the others, since its key is the one that is reused."""
        names = state.named(table)
        return names and self._chance.choice([names[-1], self._chance.choice(names)])

    def start_chat(self, db, state, age_days=0):
        name, at = self.word(), self._clock.wall_s - age_days * DAY
        values = {"title": f"{name} about {self.word()}", "model": "first", "started_at": at}
        values["pinned"] = int(self._chance.random() < 0.15)
        if self.is_agent:
            self._serial += 1
            values |= {"id": f"session-{self._serial:03}", "ended_at": at if self._chance.random() < 0.85 else None}
        insert = f"INSERT INTO {self.parent} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))}) RETURNING id"
        [(key,)] = db.execute(insert, list(values.values())).fetchall()
        keys = [self._say(db, name, key, at + turn / 10) for turn in range(self._chance.randint(1, 5))]
        return f"starts {self.parent}:{key} ({name}) with the messages {keys}"

    def _say(self, db, chat, key, at):
        name = self.word()
        self.parents[name] = chat
        values = (
            key,
            self._chance.choice(["user", "assistant"]),
            self._text(name, with_secret=self._chance.random() < 0.15),
            at,
        )
        insert = f"INSERT INTO messages ({self.link}, role, {self._body(db)}, timestamp) VALUES (?, ?, ?, ?)"
        message = db.execute(insert, values).lastrowid
        self._recount(db, key)
        return message

    def _recount(self, db, key):
        if self.is_agent:
            count = "SELECT count(*) FROM messages WHERE session_id = ?1"
            db.execute(f"UPDATE sessions SET message_count = ({count}) WHERE id = ?1", [key])

    def say(self, db, state):
        if chat := self._pick(state, self.parent):
            key = state.rows[chat].key
            return f"adds messages:{self._say(db, chat, key, self._clock.wall_s)} to {self.parent}:{key}"
        return None

    def edit_message(self, db, state):
        if name := self._pick(state, "messages"):
            key = state.rows[name].key
            db.execute(f"UPDATE messages SET {self._body(db)} = ? WHERE id = ?", [self._text(name), key])
            return f"edits messages:{key}"
        return None

    def retitle(self, db, state):
        if name := self._pick(state, self.parent):
            key = state.rows[name].key
            db.execute(f"UPDATE {self.parent} SET title = ? WHERE id = ?", [f"{name} about {self.word()}", key])
            return f"retitles {self.parent}:{key}"
        return None

    def update_without_where(self, db, state):
        db.execute(f"UPDATE {self.parent} SET model = ?", [f"model {self._chance.randrange(10**6)}"])
        return f"sets the model of all {self.parent}"

    def delete_message(self, db, state):
        if name := self._pick(state, "messages"):
            row = state.rows[name]
            db.execute("DELETE FROM messages WHERE id = ?", [row.key])
            self._recount(db, row.link)
            return f"deletes messages:{row.key}"
        return None

    def delete_chat(self, db, state):
        if name := self._pick(state, self.parent):
            key = state.rows[name].key
            db.execute(f"DELETE FROM messages WHERE {self.link} = ?", [key])
            db.execute(f"DELETE FROM {self.parent} WHERE id = ?", [key])
            return f"deletes {self.parent}:{key} ({name})"
        return None

    def delete_every_message(self, db, state):
        db.execute("DELETE FROM messages")
        for key in state.tables[self.parent]:
            self._recount(db, key)
        return "deletes every message"

    def bookmark(self, db, state):
        if self.is_agent:
            return None
        if state and (name := self._pick(state, "bookmarks")) and self._chance.random() < 0.5:
            db.execute("DELETE FROM bookmarks WHERE id = ?", [state.rows[name].key])
            return f"deletes bookmarks:{state.rows[name].key}"
        self._serial += 1
        db.execute("INSERT INTO bookmarks VALUES (?, ?)", [f"mark-{self._serial}", self._text(self.word())])
        return f"adds bookmarks:mark-{self._serial}"

    def mail(self, db, state):
        if self.is_agent:
            return None
        if state.tables[QUEUE]:
            db.execute(f"DELETE FROM {QUEUE}")
            return "sends its mail"
        db.execute(f"INSERT INTO {QUEUE} (title) VALUES (?)", [self._text(self.word())])
        return "queues a mail"

    def migrate(self, db, state):
        statements = [
            f"ALTER TABLE messages ADD COLUMN {ADDED_COLUMN} TEXT DEFAULT '{ITS_DEFAULT}'",
            f"ALTER TABLE {self.parent} ADD COLUMN {ADDED_COLUMN} TEXT NOT NULL DEFAULT '{ITS_DEFAULT}'",
            f"CREATE INDEX messages_by_parent ON messages ({self.link})",
            "VACUUM",
        ]
        if not self.has_search:
            statements += ["ALTER TABLE messages RENAME COLUMN content TO body"] * 2
        statement = self._chance.choice(statements)
        try:
            db.execute(statement)
        except sqlite3.OperationalError:  # it has been made before
            return None
        return f"runs {statement}"

"""The application of the randomized test, with its own SQLite, collation and function.

python application.py write DB SEED STEPS    prints the digest of the state after each step
python application.py judge                  reads paths, and prints the digest of each or what is wrong with it
"""

import hashlib
import marshal
import random
import sqlite3
import sys
import time

SHAPES = (
    "(id INTEGER PRIMARY KEY, a, b)",
    "(id INTEGER PRIMARY KEY AUTOINCREMENT, a TEXT, b BLOB)",
    "(id UNIQUE, a, b REAL)",
    "(a, b, id, PRIMARY KEY (id DESC)) WITHOUT ROWID",
    "(a, id TEXT COLLATE backwards PRIMARY KEY, b) WITHOUT ROWID",
    "(id INTEGER PRIMARY KEY, s AS (twice(id)) STORED, a, v AS (twice(id) + 1), b CHECK (twice(1) = 2))",
)
INDEXES = (
    "(a)",
    "(b DESC, a COLLATE NOCASE)",
    "(a COLLATE backwards)",
    "(twice(length(a)))",
    "(b) WHERE twice(id) > 9",
)
PRAGMAS = ("page_size", "encoding", "auto_vacuum", "user_version", "application_id")


def connect(path):
    db = sqlite3.connect(path, isolation_level=None, timeout=60)
    db.text_factory = lambda data: data.decode(errors="surrogateescape")
    db.create_collation("backwards", lambda one, other: (one[::-1] > other[::-1]) - (one[::-1] < other[::-1]))
    db.create_function("twice", 1, lambda n: n % 999 * 2 if isinstance(n, int) else 0, deterministic=True)
    return db


def digest(db):
    """Of the header, the schema in stored order, and every rowid and typed value."""
    state = [db.execute(f"PRAGMA {name}").fetchall() for name in PRAGMAS]
    master = db.execute("SELECT type, name, tbl_name, sql, rootpage > 0 FROM sqlite_master ORDER BY rowid").fetchall()
    state.append(master)
    for kind, name, _, sql, stored in master:
        if kind == "table" and stored:
            rows = f'SELECT * FROM "{name}"' if "WITHOUT ROWID" in sql else f'SELECT _rowid_, * FROM "{name}"'
            state.append(sorted(marshal.dumps(row, 2) for row in db.execute(rows)))
    return hashlib.sha1(marshal.dumps(state, 2)).hexdigest()


class Writer:
    def __init__(self, path, seed):
        self.path, self.rng, self.serial = path, random.Random(seed), 0
        self.mode = ("wal", "wal", "delete", "wal", "truncate", "wal", "persist")[seed % 7]
        self.db = connect(path)
        self.page_size = self.rng.choice((512, 512, 1024, 1024, 4096, 4096, 4096, 65536))
        self.db.executescript(f"""
            PRAGMA page_size = {self.page_size};
            PRAGMA encoding = '{self.rng.choice(("UTF-8", "UTF-8", "UTF-16le", "UTF-16be"))}';
            PRAGMA auto_vacuum = {self.rng.randrange(3)};
            CREATE VIRTUAL TABLE boxes USING rtree(id, low, high);
        """)
        self.reopen()
        for shape in SHAPES:
            self.create_table(shape)

    def tables(self):
        return [name for (name,) in self.db.execute("SELECT name FROM sqlite_master WHERE name GLOB 't[0-9]*'")]

    def table(self):
        return self.rng.choice(self.tables())

    def name(self, letter):
        self.serial += 1
        return f"{letter}{self.serial}"

    def value(self):
        rng = self.rng
        size = rng.choice((0, 3, 20, 20, 100, 100, 400, 1500 if rng.random() < 0.9 else self.page_size * 2))
        text = f"{rng.random()}é\0" * (size // 20)
        return rng.choice((None, rng.getrandbits(rng.randrange(64)), -rng.random(), 1.0, text, rng.randbytes(size)))

    def some(self):
        return f"id % {self.rng.randrange(1, 12)} = 0"

    def create_table(self, shape=None):
        if len(self.tables()) < 8:
            self.db.execute(f"CREATE TABLE {self.name('t')} {shape or self.rng.choice(SHAPES)}")

    def drop_table(self):
        if len(self.tables()) > 3:
            self.db.execute(f"DROP TABLE {self.table()}")

    def insert(self):
        statement = f"INSERT OR REPLACE INTO {self.table()} (id, a, b) VALUES (?, ?, ?)"
        for _ in range(self.rng.choice((1, 1, 5, 60))):
            key = self.rng.randrange(-20, 200) if self.rng.random() < 0.98 else self.rng.choice((-(2**63), 2**62))
            self.db.execute(statement, (key, self.value(), self.value()))

    def update(self):
        self.db.execute(f"UPDATE {self.table()} SET {self.rng.choice('ab')} = ? WHERE id % 23 = 1", (self.value(),))

    def change_the_end_of_a_blob(self):
        """Its length stays, so only its last overflow page is written."""
        table = self.table()
        long = self.db.execute(f"SELECT id, b FROM {table} WHERE typeof(b) = 'blob' AND length(b) > 300").fetchall()
        if long:
            key, blob = self.rng.choice(long)
            try:
                with self.db.blobopen(table, "b", int(key)) as opened:
                    opened[-4:] = self.rng.randbytes(4)
            except (sqlite3.OperationalError, ValueError, IndexError):  # it is indexed, or `id` is not the rowid
                self.db.execute(f"UPDATE {table} SET b = ? WHERE id = ?", (blob[:-4] + self.rng.randbytes(4), key))

    def delete(self):
        self.db.execute(f"DELETE FROM {self.table()} WHERE {self.some()}")

    def alter(self):
        table = self.table()
        added = [row[1] for row in self.db.execute(f"PRAGMA table_info({table})") if row[1].startswith("c")]
        if added and self.rng.random() < 0.5:
            self.db.execute(f"ALTER TABLE {table} DROP COLUMN {added[0]}")
        else:
            self.db.execute(f"ALTER TABLE {table} ADD COLUMN {self.name('c')} DEFAULT {self.rng.randrange(9)}")

    def swap_names(self):
        one, other = self.rng.sample(self.tables(), 2)
        for old, new in ((one, "aside"), (other, one), ("aside", other)):
            self.db.execute(f"ALTER TABLE {old} RENAME TO {new}")

    def index(self):
        indexes = self.db.execute("SELECT name FROM sqlite_master WHERE name GLOB 'i[0-9]*'").fetchall()
        if len(indexes) > 4:
            self.db.execute(f"DROP INDEX {self.rng.choice(indexes)[0]}")
        self.db.execute(f"CREATE INDEX {self.name('i')} ON {self.table()} {self.rng.choice(INDEXES)}")

    def box(self):
        for low in self.rng.sample(range(150), 10):
            self.db.execute("REPLACE INTO boxes VALUES (?, ?, ?)", (low, low, low + self.rng.random()))

    def note(self):
        self.db.execute(self.rng.choice(("ANALYZE", f"PRAGMA user_version = {self.rng.randrange(-5, 5)}")))

    def transaction(self):
        rows = [self.insert] * 5 + [self.update, self.delete, self.box] + [self.change_the_end_of_a_blob] * 4
        rare = [self.create_table, self.drop_table, self.alter, self.swap_names, self.index, self.note]
        self.db.execute("BEGIN IMMEDIATE")
        for _ in range(self.rng.choice((1, 1, 2, 5))):
            self.rng.choice(rare if self.rng.random() < 0.15 else rows)()
        self.db.execute("ROLLBACK" if self.rng.random() < 0.1 else "COMMIT")

    def reopen(self):
        self.db.close()
        self.db = connect(self.path)
        self.db.executescript(f"""
            PRAGMA journal_mode = {self.mode};
            PRAGMA synchronous = OFF;
            PRAGMA secure_delete = {self.rng.randrange(2)};
            PRAGMA cache_size = {self.rng.choice((5, 2000))};
            PRAGMA wal_autocheckpoint = {self.rng.choice((10, 60, 1000))};
            PRAGMA journal_size_limit = {self.rng.choice((-1, -1, 0, 20 * self.page_size))};
        """)

    def step(self):
        """At most one commit."""
        luck = self.rng.random()
        if luck < 0.02:
            self.db.execute("VACUUM")
        elif luck < 0.04:
            self.db.executescript("BEGIN IMMEDIATE; PRAGMA incremental_vacuum; COMMIT")
        elif luck < 0.06:
            self.reopen()
        elif luck < 0.14:
            mode = self.rng.choice(("PASSIVE", "PASSIVE", "RESTART", "TRUNCATE"))
            self.db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
        else:
            self.transaction()


def write(path, seed, steps):
    writer, pauses = Writer(path, int(seed)), random.Random(seed)
    print(digest(writer.db), flush=True)
    sys.stdin.readline()
    for _ in range(int(steps)):
        writer.step()
        print(digest(writer.db))
        time.sleep(pauses.choice((0, 0, 0.002, 0.008)))
    writer.db.close()


def judge():
    for line in sys.stdin:
        db = connect(line.strip())
        verdict = db.execute("PRAGMA integrity_check").fetchall()
        print(digest(db) if verdict == [("ok",)] else repr(verdict), flush=True)
        db.close()


if __name__ == "__main__":
    {"write": write, "judge": judge}[sys.argv[1]](*sys.argv[2:])

"""Random databases and random damage, both decided by one seed."""

import random

from tests.salvage import bench

TABLES = {
    "notes": "(id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, body TEXT, at REAL NOT NULL)",
    "people": "(name TEXT PRIMARY KEY, age INTEGER NOT NULL, photo BLOB, rank REAL NOT NULL, city TEXT NOT NULL)",
    "loose": "(a INTEGER NOT NULL, b BLOB, c TEXT NOT NULL)",
    "pairs": "(v BLOB, x TEXT, n INTEGER, p, q, r TEXT NOT NULL, PRIMARY KEY (x, n)) WITHOUT ROWID",
}


def build(path, seed):
    """Four kinds of table, with long rows, updates and deletions."""
    rng = random.Random(seed)
    size = rng.choice((512, 1024, 4096))

    def text():
        return "".join(rng.choices("abcdefgh é語", k=rng.choice((5, 30, 30, 90, 90, size // 3, size * 2))))

    with bench.connect(path) as db:
        encoding = rng.choice(("UTF-8", "UTF-8", "UTF-16le", "UTF-16be"))
        db.execute(f"PRAGMA page_size={size}; PRAGMA encoding='{encoding}'; PRAGMA auto_vacuum={rng.choice('0002')}")
        with db:
            for name, columns in TABLES.items():
                db.execute(f"CREATE TABLE {name} {columns}")
            db.execute("CREATE INDEX notes_owner ON notes (owner, at); CREATE INDEX notes_at ON notes (at DESC)")
            for i in range(rng.choice((3, 60, 250))):
                blob = text().encode()
                db.execute("INSERT INTO notes VALUES (NULL, ?, ?, ?)", (f"o{i // 9}", text(), i + 0.5))
                db.execute("INSERT INTO people VALUES (?, ?, ?, 1.5, 'x')", (f"p{rng.random()}", i, blob))
                db.execute("INSERT INTO loose VALUES (?, ?, ?)", (i, blob[:40], text()))
                db.execute("INSERT INTO pairs VALUES (?, ?, ?, 1, 2, 'r')", (blob, f"k{rng.randrange(50)}", i))
        backup = bench.snapshot(path, "backup.db")
        low = rng.randrange(100)
        for name, key in (("notes", "id"), ("people", "age"), ("loose", "a"), ("pairs", "n")):
            db.execute(f"DELETE FROM {name} WHERE {key} BETWEEN {low} AND {low + rng.choice((0, 5, 60))}")
    return backup


def hurt(path, seed, faults):
    """Damage that leaves a trace in the structure. A changed byte inside a value is beyond any reader."""
    rng = random.Random(seed)
    file = bench.File(path)
    count = path.stat().st_size // file.page_size
    inner = [n for name in (*TABLES, "notes_owner") for n in bench.pages(path, name, "internal")]
    trees = inner + [n for name in (*TABLES, "notes_owner", "notes_at") for n in bench.pages(path, name)]
    done = []
    for _ in range(faults):
        kind = rng.choice(("zero", "zero", "noise", "copy", "pointer", "count", "header", "truncate", "free", "first"))
        number = rng.choice(rng.choice((inner or trees, trees, range(1, count + 1))))
        if kind == "zero":
            file.zero(number)
        elif kind == "noise":
            file.write(number, rng.randbytes(file.page_size))
        elif kind == "copy":
            file.write(number, file.read(rng.choice(trees)))
        elif kind == "pointer":
            file.write(number := rng.choice(inner or trees), rng.randrange(count + 3).to_bytes(4), 8)
        elif kind == "count":
            number = rng.choice(trees)
            file.write(number, max(int.from_bytes(file.read(number)[3:5]) + rng.choice((-1, 1)), 0).to_bytes(2), 3)
        elif kind == "header":
            file.write(1, rng.randbytes(100))
        elif kind == "first":
            file.zero(1)
        elif kind == "free":
            file.write(1, rng.choice((0, number)).to_bytes(4), 32)
        else:
            with path.open("r+b") as handle:
                handle.truncate(int(path.stat().st_size * rng.uniform(0.7, 1)))
        done.append((kind, number))
    return done

"""Features of ordinary tables. Each takes a Builder."""

from tests.schemas.application import Name


def _notes(b, columns="id INTEGER PRIMARY KEY, body TEXT", options=""):
    table = b.name("notes")
    b.run(f"CREATE TABLE {table} ({columns}) {options}")
    b.insert(f"{table} (rowid, body)", ((n, f"{b.text()} {n}") for n in b.ids()))
    b.edits(table)
    return table


def _index(b, table, key, where=""):
    b.run(f"CREATE INDEX {b.name('index')} ON {table} ({key}) {where}")


def declared_key(b):
    table = _notes(b)
    b.insert(table, [(-7, "negative"), (0, "zero"), (2**40, "long " * 700)])
    if b.pick(True, False):
        _index(b, table, b.pick("body", "body DESC, id", "body COLLATE RTRIM"))


def bare_rowids(b):
    """Nothing in the schema shows that the second table holds the first one's rowids."""
    table = _notes(b, b.pick("body TEXT", "body TEXT UNIQUE", "body TEXT PRIMARY KEY", "id INT PRIMARY KEY, body"))
    marks = b.name("marks")
    b.run(f"CREATE TABLE {marks} (note, mark)", f"INSERT INTO {marks} SELECT rowid, -rowid FROM {table}")


def column_called_rowid(b):
    table = b.name("shadowed")
    b.run(f'CREATE TABLE {table} (rowid TEXT, "select", "a ""b""" DEFAULT \'x,)\' /* ( */)')
    b.insert(f'{table} (_rowid_, rowid, "select")', ((n, b.text(), n % 7) for n in b.ids()))
    b.edits(table, "rowid", "_rowid_")


def autoincrement(b):
    table = _notes(b, "id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT")
    b.run(f"DELETE FROM {table} WHERE id > {b.pick(0, 40, 55, 55)}")


def _keyed(b, columns):
    table = b.name("keyed")
    b.run(f"CREATE TABLE {table} ({columns}) WITHOUT ROWID")
    b.insert(f"{table} (name, n, body)", ((f"{b.text(1)} {n}", n, b.text()) for n in b.ids()))
    if b.pick(True, False, False):
        _index(b, table, "n")
    b.writes(
        f"INSERT INTO {table} (name, n, body) VALUES ('Round ' || :n, 1000 + :n, 'new')",
        f"UPDATE {table} SET body = 'round ' || :n WHERE n % 23 = :n + 10",
        f"DELETE FROM {table} WHERE n % 19 = :n",
    )


def without_rowid(b):
    key = b.pick("name", "name DESC", "name COLLATE NOCASE", "n DESC, name", "name COLLATE NOCASE DESC, n")
    _keyed(b, f"body TEXT, name TEXT, n INTEGER, PRIMARY KEY ({key})")


def collated_key(b):
    _keyed(b, f"name TEXT PRIMARY KEY COLLATE {b.pick('folded', 'backwards')}, n INTEGER, body TEXT")


def strict(b):
    table = _notes(b, "id INTEGER PRIMARY KEY, body TEXT NOT NULL, r REAL, i INT, x ANY, data BLOB", "STRICT")
    b.run(f"UPDATE {table} SET r = id, i = id, x = iif(id % 2, '00' || id, id * 1.0), data = zeroblob(id % 4)")


def loose_types(b):
    values = (
        None,
        0,
        1,
        -1,
        2**63 - 1,
        -(2**63),
        1.0,
        -0.0,
        0.1,
        1e308,
        5e-324,
        float("inf"),
        "",
        "12",
        "1e3",
        b"",
        b"1",
    )
    table = _notes(b, "body TEXT, a, i INTEGER, r REAL, n NUMERIC, t VARCHAR(3)")
    b.insert(f"{table} (a, i, r, n, t)", (b.rng.choices(values, k=5) for _ in range(40)))


def unclean_text(b):
    table = _notes(b)
    if b.db.execute("PRAGMA encoding").fetchone() == ("UTF-8",):
        broken = ("ff61", "61c3", "eda080", "c080", "efbbbf61")
    else:
        broken = ("d8d86161", "6161dcdc", "fffe6161", "feff6161", "ffff")
    b.insert(f"{table} (body)", [("\0first",), ("in\0side",), ("last\0",)])
    b.run(*(f"INSERT INTO {table} (body) VALUES (CAST(x'{digits}' AS TEXT))" for digits in broken))
    if b.pick(True, False):
        _index(b, table, "body")


def _generated(b, expression):
    kind = b.pick("STORED", "VIRTUAL")
    table = _notes(b, f"id INTEGER PRIMARY KEY, made TEXT AS ({expression}) {kind}, body TEXT")
    if b.pick(True, False):
        _index(b, table, "made")


def generated(b):
    _generated(b, b.pick("length(body) + id", "substr(body, 2)", "lower(body)"))


def generated_from_real(b):
    _generated(b, "'EUR ' || (id / 7.0)")


def generated_by_function(b):
    _generated(b, "mirror(body)")


def broken_check(b):
    b.run("PRAGMA ignore_check_constraints = ON")
    table = _notes(b, "id INTEGER PRIMARY KEY, body TEXT, amount INTEGER DEFAULT 1 CHECK (amount >= 0)")
    b.run(f"UPDATE {table} SET amount = -1 WHERE id % 437 IN (5, 6, 7, 8, 9, 25, 26, 27)")
    b.run("PRAGMA ignore_check_constraints = OFF")


def broken_not_null(b):
    table = _notes(b, "id INTEGER PRIMARY KEY, body TEXT, city TEXT DEFAULT 'Nuuk'")
    version = b.db.execute("PRAGMA schema_version").fetchone()[0]
    b.run(
        f"UPDATE {table} SET city = NULL WHERE id % 9 = 4",
        "PRAGMA writable_schema = ON",
        f"UPDATE sqlite_master SET sql = replace(sql, 'city TEXT', 'city TEXT NOT NULL') WHERE name = {table.literal}",
        f"PRAGMA schema_version = {version + 1}",
        "PRAGMA writable_schema = RESET",
    )


def check_by_function(b):
    _notes(b, "id INTEGER PRIMARY KEY, body TEXT CHECK (body REGEXP ' ')")


def added_columns(b):
    """The older records are shorter than the table."""
    table = _notes(b)
    for n in range(b.pick(1, 2, 3)):
        column = b.pick("TEXT", "INTEGER NOT NULL DEFAULT 7", "REAL DEFAULT 2", "DEFAULT 'it''s'", "DEFAULT x'00ff'")
        b.run(f"ALTER TABLE {table} ADD COLUMN added{n} {column}")
        b.insert(f"{table} (body, added{n})", ((b.text(), k) for k in range(8)))
    if b.pick(True, False):
        _index(b, table, "added0")


def partial_index(b):
    _index(b, _notes(b), "body", b.pick("WHERE id % 3 = 0", "WHERE body LIKE '%walrus%'", "WHERE body > 'a'"))


def expression_index(b):
    _index(b, _notes(b), b.pick("length(body), id", "substr(body, 3) DESC", "json_array(id, body)"))


def case_folding_index(b):
    _index(b, _notes(b), b.pick("lower(body)", "body COLLATE NOCASE"))


def collated_index(b):
    if b.pick(True, False):
        _notes(b, "id INTEGER PRIMARY KEY, body TEXT COLLATE folded UNIQUE")
    else:
        _index(b, _notes(b), "body COLLATE backwards")


def function_index(b):
    _index(b, _notes(b), *b.pick(("mirror(body)",), ("body", "WHERE body REGEXP 'a'")))


def real_as_text_index(b):
    _index(b, _notes(b), b.pick("body || ':' || (id / 7.0)", "CAST(id * 0.1 AS TEXT)"))


def ordered_triggers(b):
    table, log = _notes(b), b.log("what TEXT")
    for letter in b.rng.sample("abcde", 5):
        event = b.pick("AFTER INSERT", "AFTER INSERT", "BEFORE INSERT", "AFTER DELETE")
        b.run(f"CREATE TRIGGER {b.name(letter)} {event} ON {table} BEGIN INSERT INTO {log} VALUES ('{letter};'); END")


def views(b):
    """The outer view is older than the one that it reads, and another has outlived its table."""
    table, inner, outer = _notes(b), b.name("inner"), b.name("outer")
    b.run(
        f"CREATE VIEW {outer} (n, words) AS SELECT * FROM {inner}",
        f"CREATE VIEW {inner} AS SELECT id, {b.pick('body', 'mirror(body)')} FROM {table} WHERE id % 2",
        f"CREATE TRIGGER {b.name('through')} INSTEAD OF INSERT ON {outer} BEGIN "
        f"INSERT INTO {table} (body) VALUES (new.words); END",
    )
    if b.pick(True, False):
        b.run(f"CREATE VIEW {b.name('stale')} AS SELECT * FROM {Name('dropped long ago')}")
    b.writes(f"INSERT INTO {outer} (words) VALUES ('through the view ' || :n)")
    b.query("view", f"SELECT * FROM {outer}")


FEATURES = (
    declared_key,
    bare_rowids,
    column_called_rowid,
    autoincrement,
    without_rowid,
    collated_key,
    strict,
    loose_types,
    unclean_text,
    generated,
    generated_from_real,
    generated_by_function,
    broken_check,
    broken_not_null,
    check_by_function,
    added_columns,
    partial_index,
    expression_index,
    case_folding_index,
    collated_index,
    function_index,
    real_as_text_index,
    ordered_triggers,
    views,
)

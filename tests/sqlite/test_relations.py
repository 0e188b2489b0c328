from maintd.sqlite.connection import open_memory, rows
from maintd.sqlite.relations import differences
from maintd.sqlite.schema import Shape


def test_rows_differ_by_key_bytes_and_type():
    db = open_memory()
    db.execute("""
        ATTACH ':memory:' AS old;
        CREATE TABLE main.t (id INTEGER PRIMARY KEY, v COLLATE NOCASE);
        CREATE TABLE old.t (id INTEGER PRIMARY KEY, v COLLATE NOCASE);
        INSERT INTO old.t VALUES (1, NULL), (2, 'a'), (3, 1), (4, 'gone');
        INSERT INTO main.t VALUES (1, NULL), (2, 'A'), (3, 1.0), (5, 'new');
    """)
    found = rows(db, differences("t", Shape.of(db, "t"), "old", "main"))
    assert found == [("changed", 2), ("changed", 3), ("added", 5), ("removed", 4)]

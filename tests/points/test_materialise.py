"""A point comes back as it was, whatever the schema."""

import pytest

from maintd.control import Control
from maintd.points import describe
from maintd.restore.origins import make_whole
from maintd.sqlite import pagewriter
from maintd.sqlite.schema import Schema
from maintd.visit import visiting
from tests.points.support import Scene, application, digest
from tests.support import app, stores

FILL = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000) INSERT INTO t (a, b) SELECT"
ROWS = f"{FILL} 'key ' || i, randomblob(i % 50 * i % 1100) FROM n"
SCHEMAS = {
    "short records": f"CREATE TABLE t (a, b); {ROWS}; ALTER TABLE t ADD c DEFAULT 3; CREATE INDEX i ON t (c)",
    "key first, rows on interior pages": f"CREATE TABLE t (b, a PRIMARY KEY DESC) WITHOUT ROWID; {ROWS}",
    "own collation in a key": f"CREATE TABLE t (a COLLATE backwards PRIMARY KEY, b) WITHOUT ROWID; {ROWS};"
    "CREATE INDEX i ON t (b)",
    "own collation on a column": f"CREATE TABLE t (a COLLATE backwards UNIQUE, b); {ROWS};"
    "CREATE INDEX i ON t (a COLLATE NOCASE)",
    "own collation beside a key": "CREATE TABLE t (a PRIMARY KEY, b, c COLLATE backwards DEFAULT 'c') WITHOUT ROWID;"
    f"{ROWS}; CREATE INDEX i ON t (b); CREATE UNIQUE INDEX j ON t (c COLLATE BINARY, a)",
    "own collation that a key overrides": "CREATE TABLE t (a COLLATE backwards, b, UNIQUE (b, a COLLATE BINARY),"
    f"PRIMARY KEY (a COLLATE BINARY)) WITHOUT ROWID; {ROWS}",
    "own collation and function beside a key": "CREATE TABLE t (a PRIMARY KEY, b, v COLLATE backwards AS (twice(a)),"
    f"s COLLATE backwards AS (twice(a)) STORED, CHECK (a > '' COLLATE backwards OR 1)) WITHOUT ROWID; {ROWS};"
    "CREATE INDEX i ON t (b)",
    "own function": "CREATE TABLE t (a UNIQUE, v AS (twice(length(b))), s AS (twice(length(a))) STORED,"
    f"b CHECK (twice(2) = 4), c DEFAULT (twice(3))); {ROWS}; CREATE INDEX i ON t (v); CREATE INDEX j ON t (s, b);"
    "CREATE INDEX k ON t (twice(length(a))); CREATE INDEX l ON t (a) WHERE twice(length(b)) > 99",
    "odd values": "CREATE TABLE t (a, b REAL); INSERT INTO t (rowid, a, b) VALUES (-9223372036854775808, 1.0, 1),"
    "(9223372036854775807, CAST(x'ff00fe' AS TEXT), 9e999), (0, x'', -0.0), (7, '', NULL)",
    "rowid out of reach": f"CREATE TABLE t (a, b, rowid, oid); {ROWS}; DELETE FROM t WHERE _rowid_ % 2",
    "statistics and sequences": f"CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, a UNIQUE, b); {ROWS}; ANALYZE",
    "other modules": f"CREATE VIRTUAL TABLE t USING fts5(a, b); {ROWS}; CREATE VIRTUAL TABLE r USING rtree(i, x, y);"
    "INSERT INTO r VALUES (1, 2, 3)",
    "a long schema": "".join(f"CREATE TABLE t{n} (a /* {'x' * n * 9} */);" for n in range(120)),
    "a schema that only just misses page 1": f"CREATE TABLE t (a /* {'x' * 380} */)",
    "no tables": "CREATE TABLE t (a); DROP TABLE t; PRAGMA user_version = -7; PRAGMA application_id = -1",
}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_schemas(blank, schema):
    blank.capture(f"PRAGMA page_size = 512; PRAGMA auto_vacuum = 2; PRAGMA synchronous = OFF; {SCHEMAS[schema]}")
    blank.assert_current()


def test_rows_that_break_constraints(blank):
    blank.app.script("""
        CREATE TABLE t (a, b, c); CREATE INDEX i ON t (a DESC); INSERT INTO t VALUES (1, NULL, -1), (1, 2, 3);
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = 'CREATE TABLE t (a, b NOT NULL, c CHECK (c > 0))' WHERE name = 't';
        UPDATE sqlite_master SET sql = 'CREATE UNIQUE INDEX i ON t (a DESC)' WHERE name = 'i';
        PRAGMA writable_schema = RESET;
    """)
    with application(blank.materialise(blank.capture().point)) as restored:
        assert digest(restored) == digest(blank.app)
        assert restored.sql("PRAGMA integrity_check") == blank.app.sql("PRAGMA integrity_check") != [("ok",)]


def test_a_module_that_we_lack_and_objects_of_ours(blank):
    point = blank.capture("""
        CREATE TABLE v_chunks (data); INSERT INTO v_chunks VALUES (x'01');
        CREATE TABLE _maintd_log (id UNIQUE); CREATE TRIGGER _maintd_t AFTER INSERT ON v_chunks BEGIN SELECT 1; END;
        PRAGMA writable_schema = ON;
        INSERT INTO sqlite_master VALUES ('table', 'v', 'v', 0, 'CREATE VIRTUAL TABLE v USING vec0(e float[2])');
    """).point
    out = blank.materialise(point)
    assert app.sql(out, "SELECT name FROM sqlite_master") == [("v_chunks",), ("v",)]
    assert app.sql(out, "SELECT * FROM v_chunks") == [(b"\1",)]


@pytest.mark.parametrize("auto_vacuum", [0, 1])
def test_the_page_that_holds_the_locks_is_left_out(blank, monkeypatch, auto_vacuum):
    monkeypatch.setattr(pagewriter, "LOCK_BYTE", 20 * 4096)
    out = blank.materialise(blank.capture(f"PRAGMA auto_vacuum = {auto_vacuum}; CREATE TABLE t (a, b); {ROWS}").point)
    assert not any(out.read_bytes()[20 * 4096 : 21 * 4096])
    with application(out) as restored:
        assert digest(restored) == digest(blank.app)


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
def test_a_hermes_store_is_completed_like_a_slim_backup(make_store, make_target, layout):
    store, setting = make_store(layout), "SELECT v FROM messages_fts_config WHERE k = 'automerge'"
    with application(store) as hermes:
        scene = Scene(hermes, store)
        point = scene.capture("INSERT INTO messages_fts (messages_fts, rank) VALUES ('automerge', 7)").point
    facts, out = describe(point), scene.materialise(point)
    assert facts.left_out == ["messages_fts", "messages_fts_trigram"]
    assert facts.rows["messages"] == app.value(store, "SELECT count(*) FROM messages")
    assert app.sql(out, "SELECT name FROM sqlite_master WHERE name GLOB 'messages_fts*_data'") == []
    with visiting(make_target(store), Control(), wait_s=0) as visit:
        make_whole(visit, out, Schema(facts.schema), cuts_at_nul=True)
    assert (stores.contents(out), stores.definitions(out)) == (stores.contents(store), stores.definitions(store))
    assert app.value(out, setting) == 7
    stores.assert_sound(out)


def test_an_index_that_hermes_puts_on_hold_is_kept_from_then_on(make_store):
    store = make_store(stores.NEWER)
    with application(store) as hermes:
        scene = Scene(hermes, store)
        scene.capture()
        point = scene.capture("INSERT INTO state_meta VALUES ('fts_rebuild_high_water', '5')").point
        assert describe(point).left_out == []
        scene.assert_current()

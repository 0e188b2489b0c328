import json
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from maintd.config.settings import ExpireRule
from maintd.control import Control
from maintd.repository import container
from maintd.restore import sessions
from tests.support import copies, managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import DAY

NEW = int(time.time())
OLD = NEW - 400 * DAY
RULE = ExpireRule("chat", "at", "s", 90 * DAY)
CHATS = f"""
    CREATE TABLE chat (id INTEGER PRIMARY KEY, at, lines DEFAULT 0, folder REFERENCES folder ON DELETE SET NULL);
    CREATE TABLE folder (id INTEGER PRIMARY KEY);
    CREATE TABLE line (id TEXT PRIMARY KEY, chat NOT NULL REFERENCES chat, text, size AS (length(text)) STORED);
    CREATE TABLE mark (line REFERENCES line ON DELETE CASCADE, weight ANY CHECK (weight != 7));
    CREATE VIRTUAL TABLE found USING fts5(text, content=line);
    CREATE TRIGGER i AFTER INSERT ON line BEGIN
        INSERT INTO found (rowid, text) VALUES (new.rowid, new.text);
        UPDATE chat SET lines = lines + 1 WHERE id = new.chat; END;
    CREATE TRIGGER d AFTER DELETE ON line BEGIN
        INSERT INTO found (found, rowid, text) VALUES ('delete', old.rowid, old.text); END;
    INSERT INTO folder VALUES (1);
    INSERT INTO chat (id, at, folder) VALUES (1, {NEW}, NULL), (2, {OLD}, NULL), (3, {OLD}, 1);
    INSERT INTO line (rowid, id, chat, text) VALUES (5, 'a', 1, 'seal'), (9, 'b', 2, 'otter'), (20, 'c', 3, 'walrus');
    PRAGMA ignore_check_constraints=ON;
    INSERT INTO mark (rowid, line, weight) VALUES (4, 'c', 7), (6, 'c', 7), (8, 'c', 0.1), (9, 'c', x'00');
"""


@pytest.fixture
def app(tmp_path):
    with App(tmp_path / "app.db") as holder:
        holder.script("PRAGMA journal_mode=WAL")
        yield holder


@pytest.fixture
def target(tmp_path, make_target):
    return make_target(tmp_path / "app.db", expire=(RULE,))


def restore(target, name, **options):
    return managed.attend(target, lambda visit: sessions.restore_session(visit, name, None), **options)


def everything(app):
    app.sql("INSERT INTO found (found, rank) VALUES ('integrity-check', 1)")
    return [app.sql(f"SELECT rowid, * FROM {table} ORDER BY 1") for table in ("chat", "line", "mark")]


@pytest.mark.parametrize("names", [("2", " 3 "), ("CHAT:2", "line:c"), ("chat:*",)])
def test_rows_come_back_as_they_were_and_stay(app, target, names):
    app.script(CHATS)
    before = everything(app)
    managed.run(target, "prune")
    assert restore(target, names[-1], dry_run=True).figures["rows"]["mark"] == 4
    assert app.sql("SELECT id FROM chat") == [(1,)]
    for name in names:
        restore(target, name)
    assert restore(target, names[-1]).status == "skipped"
    assert managed.run(target, "prune")["prune"].figures["spared"] == {"restored": 2}
    assert everything(app) == before


def test_a_database_that_has_moved_on(app, target):
    app.script(CHATS)
    managed.run(target, "prune")
    app.script(f"""
        INSERT INTO chat (id, at) VALUES (2, {NEW});
        INSERT INTO line (rowid, id, chat, text) VALUES (20, 'z', 2, 'new');
        INSERT INTO mark (rowid, line, weight) VALUES (4, 'z', 1);
        DELETE FROM folder; ALTER TABLE line ADD COLUMN mood NOT NULL DEFAULT 'calm';
    """)
    assert "chat:2 with other values" in restore(target, "2", expect=1).summary
    assert restore(target, "3").figures["rows"] == {"chat": 1, "line": 1, "mark": 4}
    assert app.sql("SELECT id, chat, mood FROM line ORDER BY 1") == [
        ("a", 1, "calm"),
        ("c", 3, "calm"),
        ("z", 2, "calm"),
    ]
    assert everything(app)[0][-1] == (3, 3, OLD, 1, None)
    app.sql("UPDATE chat SET at = ? WHERE id = 3", NEW)
    assert restore(target, "3").status == "skipped"
    assert "No archive" in restore(target, "4", expect=2).summary


def test_nothing_is_replaced_and_nothing_returns_in_part(app, target):
    app.script(f"""
        CREATE TABLE chat (id INTEGER PRIMARY KEY, at);
        CREATE TABLE link (id INTEGER PRIMARY KEY, chat NOT NULL REFERENCES chat, url UNIQUE ON CONFLICT REPLACE);
        INSERT INTO chat VALUES (1, {OLD}), (2, {NEW}); INSERT INTO link VALUES (1, 1, 'x'), (2, 2, 'y');
    """)
    managed.run(target, "prune")
    app.sql("UPDATE link SET url = 'x'")
    assert "chat:1 or link:1" in restore(replace(target, expire=()), "1", expect=2).summary
    assert "unique" in restore(target, "1", expect=1).summary
    assert (app.sql("SELECT id FROM chat"), app.sql("SELECT id FROM link")) == ([(2,)], [(2,)])


def test_composite_keys_and_cycles(app, target):
    app.script(f"""
        CREATE TABLE chat (a TEXT COLLATE NOCASE, b, at, last REFERENCES line, PRIMARY KEY (a, b)) WITHOUT ROWID;
        CREATE TABLE line (id INTEGER PRIMARY KEY, a NOT NULL, b NOT NULL, FOREIGN KEY (a, b) REFERENCES chat);
        INSERT INTO chat VALUES ('it''s', x'ff', {OLD}, 1), ('new', 1, {NEW}, NULL);
        INSERT INTO line VALUES (1, 'IT''S', x'ff');
    """)
    before = stores.contents(target.path)
    managed.run(target, "prune")
    (hit,) = maintd("archive", "search", "it's", "--limit=1", "--json", "--db", target.path).json["hits"]
    lines = maintd("archive", "export", hit["row"], "--db", target.path).out.splitlines()
    assert [json.loads(line)["table"] for line in lines] == ["chat", "line"]
    restore(target, hit["row"])
    assert stores.contents(target.path) == before


@pytest.mark.parametrize(("rows", "size"), [(1, 600_000), (2_001, 1)])
def test_what_is_too_large_for_one_short_transaction_waits_for_the_application_to_stop(target, rows, size):
    with App(target.path) as app:
        app.script(f"""{CHATS} WITH n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < {rows})
            INSERT INTO mark SELECT 'c', zeroblob({size}) FROM n""")
        before = everything(app)
        managed.run(target, "prune")
        restore(target, "chat:*", expect=75)
    restore(target, "chat:*")
    with App(target.path) as app:
        assert everything(app) == before


OWN_SEMANTICS = f"""
import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
db.create_function("shout", 1, str.upper, deterministic=True)
db.executescript('''
    CREATE TABLE chat (at, name TEXT, twice AS (at * 2) STORED, mixed);
    INSERT INTO chat (rowid, at, name, mixed) VALUES (7, {OLD}, 'a', '12'), (9, {OLD}, 'b', 1.0), (11, {NEW}, 'c', 1);
    CREATE TABLE sorted (name TEXT COLLATE backwards PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE loud (at, name, shouted AS (shout(name)) STORED);
    INSERT INTO loud VALUES ({OLD}, 'a'), ({NEW}, 'b');
''')
"""


def test_an_archive_is_faithful_and_needs_nothing_of_the_applications(target, tmp_path):
    subprocess.run([sys.executable, "-c", OWN_SEMANTICS, target.path], check=True)
    result = managed.run(replace(target, expire=(RULE, replace(RULE, table="loud"))), "prune")["prune"]
    assert list(result.figures["left_out"]) == ["loud"]
    container.unpack(copies.backups(target, "archive")[0].path, tmp_path / "archive.db", Control())
    with App(tmp_path / "archive.db") as archive:
        assert archive.sql("SELECT rowid, name, twice, typeof(mixed) FROM chat ORDER BY name") == [
            (7, "a", 2 * OLD, "text"),
            (9, "b", 2 * OLD, "real"),
        ]


def test_rows_of_a_hermes_store_come_back_by_table_and_key(hermes, empty, make_target):
    hermes.sql("INSERT INTO gateway_heartbeats VALUES ('b', 1, ?1, ?1)", OLD)
    target = make_target(empty, expire=(ExpireRule("gateway_heartbeats", "last_heartbeat", "s", DAY),))
    managed.run(target, "prune")
    assert restore(target, "gateway_heartbeats:b").figures["rows"] == {"gateway_heartbeats": 1}
    assert hermes.sql("SELECT * FROM gateway_heartbeats") == [("b", 1, OLD, OLD)]

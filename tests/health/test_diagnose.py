import fcntl

import pytest

from maintd import runner
from maintd.control import Control
from maintd.sqlite.connection import open_writer, without_triggers
from tests.support import app, managed, stores
from tests.support.app import App, LiveWriter
from tests.support.cli import maintd
from tests.support.managed import add_session

STRUCTURED = '\0json:[{"type": "text", "text": "a picture of a lighthouse"}]'


def assert_no_alarm(target):
    for quick in (True, False):
        diagnosis = managed.check(target, quick)
        assert diagnosis.healthy, diagnosis
    return diagnosis


@pytest.mark.parametrize("layout", stores.LAYOUTS)
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_checks_leave_no_trace(make_store, make_target, layout, journal):
    store = make_store(layout)
    app.sql(store, f"PRAGMA journal_mode={journal}")
    before = store.read_bytes()
    assert assert_no_alarm(make_target(store)).figures["write_probe"] == "passed"
    assert store.read_bytes() == before
    assert {path.name for path in store.parent.iterdir() if path.stat().st_size} <= {"state.db", "state.db-shm"}


@pytest.mark.parametrize(
    ("kind", "name", "rows_affected"),
    [
        ("fts-trigram", "messages_fts_trigram", False),
        ("fts-stale-idx", "messages_fts", False),
        ("fts-page-zeroed", "messages_fts_data", False),
        ("index-entries-missing", "idx_messages_session", False),
        ("index-page-zeroed", "idx_messages_session", False),
        ("schema-dup-vtable", "messages_fts", False),
        ("messages-leaf-zeroed", "messages", True),
        ("sessions-leaf-zeroed", "sessions", True),
    ],
)
def test_the_diagnosis_names_what_is_hurt(store, make_target, kind, name, rows_affected):
    stores.damage(store, kind)
    findings = managed.check(make_target(store)).findings
    assert findings[0].name == name
    assert any(finding.rows_affected for finding in findings) is rows_affected


def test_drift_between_an_external_index_and_its_source(make_store, make_target):
    store = make_store(stores.NEWER)
    writer = open_writer(store)
    with without_triggers(writer):
        writer.execute("UPDATE messages SET content = 'unindexed' WHERE id = 600")
    writer.close()
    assert "messages_fts" in [finding.name for finding in managed.check(make_target(store)).findings]


def test_only_a_full_check_closes_an_incident(store, make_target):
    target = make_target(store)
    app.sql(store, "DELETE FROM messages_fts WHERE rowid = 600")
    assert [managed.check(target, quick).health for quick in (True, False, True)] == ["healthy", "damaged", "damaged"]
    managed.run(target, "fts")
    assert [managed.check(target, quick).health for quick in (True, False, True)] == ["damaged", "healthy", "healthy"]


def test_history_that_went_backwards(store, make_target):
    target, earlier = make_target(store), store.read_bytes()
    with App(store) as hermes:
        add_session(hermes, "newest", 0)
        assert_no_alarm(target)
        hermes.script("DELETE FROM messages WHERE session_id = 'newest'; DELETE FROM sessions WHERE id = 'newest'")
        assert_no_alarm(target)
    store.write_bytes(earlier)
    assert managed.check(target, quick=True).health == "history_missing"


def test_a_busy_store_is_not_damaged(store, make_target, monkeypatch):
    monkeypatch.setattr("maintd.health.probe.PATIENCE_S", 0.1)
    with App(store) as hermes:
        hermes.sql("BEGIN IMMEDIATE")
        run = runner.check(make_target(store), Control(), quick=True)
    assert (run.exit_code, run.diagnosis.healthy) == (75, True)


def test_no_alarm_while_hermes_writes_prunes_and_migrates(make_store, make_target):
    store = make_store("0.13.0")
    target = make_target(store)
    assert_no_alarm(target)
    with App(store) as pruner:
        pruner.python("""
            import pathlib, threading, hermes_state
            def upkeep():
                hermes = hermes_state.SessionDB(pathlib.Path(path))
                for days in range(170, 60, -10):
                    hermes.prune_sessions(older_than_days=days)
                hermes.vacuum()
            thread = threading.Thread(target=upkeep)
            thread.start()
        """)
        while pruner.python("result = thread.is_alive()"):
            assert managed.check(target, quick=True).healthy
    with LiveWriter(store, "--churn") as writer:
        for _ in range(3):
            assert_no_alarm(target)
    writer.assert_undisturbed()
    assert app.value(store, "SELECT count(*) FROM sessions") < 100


def test_no_alarm_in_the_middle_of_a_backfill(make_store, make_target):
    store = make_store(stores.NEWER)
    assert_no_alarm(make_target(store))
    app.script(
        store,
        """
        INSERT INTO state_meta VALUES ('fts_rebuild_high_water', '1200'), ('fts_rebuild_progress', '300');
        INSERT INTO messages_fts (messages_fts) VALUES ('delete-all');
        INSERT INTO messages_fts_trigram (messages_fts_trigram) VALUES ('delete-all');
        INSERT INTO messages_fts (rowid, content, tool_name, tool_calls) SELECT * FROM messages_fts_src WHERE id <= 300;
        INSERT INTO messages_fts_trigram (rowid, content, tool_name)
            SELECT id, content, tool_name FROM messages_fts_trigram_src WHERE id <= 300;
        """,
    )
    assert "backfilling" in assert_no_alarm(make_target(store)).notes[0]
    stores.damage(store, "fts-stale-idx")  # real damage is still healed, and that finishes the backfill
    managed.repair(make_target(store))
    assert app.sql(store, "SELECT key FROM state_meta WHERE key LIKE 'fts_rebuild%'") == []
    stores.assert_sound(store)


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
def test_no_alarm_when_hermes_has_marked_search_stale(make_store, make_target, layout):
    store = make_store(layout)
    assert_no_alarm(make_target(store))
    stores.damage(store, "fts-triggers-missing")
    app.script(store, "INSERT INTO state_meta VALUES ('fts_stale', '1'); DELETE FROM messages_fts_data WHERE id > 10")
    assert_no_alarm(make_target(store))
    assert managed.run(make_target(store))["prune"].status == "ok"

    # Hermes's own rebuild begins by dropping the index, which needs its structure record.
    app.sql(store, "UPDATE messages_fts_data SET block = x'ffffffffffffffffffff' WHERE id = 10")
    assert managed.check(make_target(store), quick=True).health == "damaged"
    managed.repair(make_target(store))
    app.sql(store, "DROP TABLE messages_fts")


def test_a_tokenizer_that_we_lack_is_no_damage(make_store, make_target, tmp_path):
    store = make_store(stores.NEWER)
    app.script(
        store,
        """
        CREATE VIRTUAL TABLE messages_fts_cjk USING fts5(content, content=messages, content_rowid=id, tokenize=ascii);
        INSERT INTO messages_fts_cjk (messages_fts_cjk) VALUES ('rebuild');
        CREATE TRIGGER messages_fts_cjk_insert AFTER INSERT ON messages
            BEGIN INSERT INTO messages_fts_cjk (rowid, content) VALUES (new.id, new.content); END;
        PRAGMA writable_schema=ON;
        UPDATE sqlite_master SET sql = replace(sql, 'ascii', 'cjk_unicode61') WHERE name = 'messages_fts_cjk';
        """,
    )
    index = app.sql(store, "SELECT * FROM messages_fts_cjk_data")
    assert "cjk_unicode61" in assert_no_alarm(make_target(store)).notes[0]
    results = managed.run(make_target(store))
    assert [results[job].status for job in ("backup", "prune", "fts", "vacuum")] == ["ok", "deferred", "ok", "ok"]
    maintd("restore", "--to", tmp_path / "restored.db")
    assert [app.sql(path, "SELECT * FROM messages_fts_cjk_data") for path in (store, tmp_path / "restored.db")] == [
        index
    ] * 2


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
def test_no_alarm_on_nul_rows_indexed_by_both_rules(make_store, make_target, layout):
    store = make_store(layout)
    with App(store) as older:
        add_session(older, "both", 99, texts=[STRUCTURED])
    newer = open_writer(store)
    newer.execute(
        "INSERT INTO messages (session_id, role, content, timestamp) VALUES ('both', 'user', ?, 1)", (STRUCTURED,)
    )
    newer.close()
    assert_no_alarm(make_target(store))
    managed.run(make_target(store), "prune")
    assert app.sql(store, "SELECT 1 FROM messages WHERE session_id = 'both'") == []
    stores.assert_sound(store)


def test_what_hermes_does_under_its_repair_lock_is_not_damage(store, make_target):
    stores.damage(store, "fts-triggers-missing")
    with store.with_name("state.db.fts_rebuild.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run = runner.check(make_target(store), Control(), quick=True)
    assert (run.exit_code, run.diagnosis) == (75, None)

import fcntl

import pytest

from maintd.control import Control
from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import At, add_message, add_session

BOTH = ["0.19.0", stores.NEWER]
STRUCTURED = '\0json:[{"type": "text", "text": "a picture of a lighthouse"}]'


def shadows(path):
    return app.sql(path, "SELECT * FROM messages_fts_data UNION ALL SELECT * FROM messages_fts_trigram_data")


@pytest.mark.parametrize("layout", BOTH)
def test_changes_at_every_pause_are_caught_up_and_every_commit_is_whole(make_store, make_target, layout, rebuilding):
    store = make_store(layout)
    definitions = stores.definitions(store)
    with App(store) as hermes:
        add_session(hermes, "live", 0)
        triggers = hermes.sql("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'")
        words = {}

        class Meddling(Control):
            def sleep(self, seconds):
                turn = len(words)
                words[add_message(hermes, "live", f"fresh{turn}x")] = f"fresh{turn}x"
                hermes.sql("UPDATE messages SET content = ? WHERE id = ?", f"edited{turn}x", 4 * turn + 1)
                hermes.sql("DELETE FROM messages WHERE id = ?", 4 * turn + 2)
                present = hermes.sql("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'")
                assert [trigger for trigger in present if "maintd" not in trigger[0]] == triggers
                for row, word in list(words.items())[-3:]:
                    for index in ("messages_fts", "messages_fts_trigram"):
                        assert hermes.sql(f"SELECT rowid FROM {index}(?)", word) == [(row,)]

        managed.run(make_target(store), "fts", control=Meddling())
    assert len(words) > 4
    assert stores.definitions(store) == definitions
    stores.assert_sound(store)


@pytest.mark.parametrize("layout", BOTH)
@pytest.mark.parametrize("step", ["indexing", "copying the index in", "swapping the index in"])
def test_the_application_prunes_in_the_middle(make_store, make_target, layout, step, rebuilding):
    store = make_store(layout)
    managed.run(
        make_target(store), "fts", control=At(step, lambda: app.sql(store, "DELETE FROM messages WHERE id < 900"))
    )
    stores.assert_sound(store)


def test_a_migration_in_the_middle_defers_the_rebuild(store, make_target, rebuilding):
    migrate = At("swapping the index in", lambda: app.sql(store, "ALTER TABLE messages ADD COLUMN extra"))
    assert managed.run(make_target(store), "fts", control=migrate)["fts"].status == "deferred"
    assert app.sql(store, "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND name LIKE '%maintd%'") == []
    assert managed.check(make_target(store)).healthy
    managed.run(make_target(store), "fts")
    stores.assert_sound(store)


def test_it_rebuilds_from_the_source_and_keeps_the_indexes_settings(store, make_target):
    app.script(
        store,
        "DELETE FROM messages_fts WHERE rowid < 50;"
        "INSERT INTO messages_fts (messages_fts, rank) VALUES ('automerge', 8);"
        "INSERT INTO messages_fts_config VALUES ('insttoken', 1)",  # as a newer SQLite would
    )
    managed.run(make_target(store), "fts")
    assert app.sql(store, "SELECT * FROM messages_fts_config") == [("automerge", 8), ("insttoken", 1), ("version", 4)]
    stores.assert_sound(store)


@pytest.mark.parametrize("key", ["fts_stale", "fts_rebuild_high_water"])
def test_states_that_hermes_makes_on_purpose_are_left_alone(make_store, make_target, key):
    store = make_store(stores.NEWER)
    app.sql(store, "INSERT INTO state_meta VALUES (?, '1')", key)
    before = shadows(store)
    assert managed.run(make_target(store), "fts")["fts"].status == "deferred"
    assert shadows(store) == before


@pytest.mark.parametrize(("job", "lock"), [("fts", "fts_rebuild"), ("fts", "repair"), ("prune", "auto-maintenance")])
def test_hermes_lock_files_are_honoured(store, make_target, monkeypatch, job, lock):
    monkeypatch.setattr("maintd.apps.hermes.locks.PATIENCE_S", 0.1)
    before = shadows(store)
    with store.with_name(f"state.db.{lock}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert managed.run(make_target(store), job)[job].status == "deferred"
    assert shadows(store) == before


@pytest.mark.parametrize("layout", BOTH)
@pytest.mark.parametrize("jobs", [("prune",), ("prune", "fts")], ids="+".join)
@pytest.mark.usefixtures("rebuilding")
def test_messages_that_start_with_nul_follow_the_applications_rule(make_store, make_target, tmp_path, layout, jobs):
    store = make_store(layout)
    target = make_target(store)
    with App(store) as hermes:
        add_session(hermes, "old", 99, texts=[STRUCTURED, "before \0 and after the mark"])
        add_session(hermes, "new", 1, texts=[STRUCTURED, "before \0 and after the mark"])
        assert managed.check(target).healthy
        late = At("swapping the index in", lambda: add_message(hermes, "new", STRUCTURED)) if "fts" in jobs else None
        managed.run(target, *jobs, control=late)
        stores.assert_sound(store)
        assert managed.check(target).healthy
        hermes.sql("DELETE FROM messages WHERE session_id = 'new'")
    stores.assert_sound(store)
    maintd("restore", "--to", tmp_path / "restored.db")
    stores.assert_sound(tmp_path / "restored.db")


def test_other_applications_indexes_lose_nothing(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(
        path,
        """
        CREATE TABLE notes (body, hidden);
        CREATE VIRTUAL TABLE visible USING fts5(body, content=notes);
        CREATE TRIGGER visible_in AFTER INSERT ON notes WHEN NOT new.hidden
            BEGIN INSERT INTO visible (rowid, body) VALUES (new.rowid, new.body); END;
        CREATE VIRTUAL TABLE own USING fts5(body, tokenize='porter unicode61', prefix='2 3');
        CREATE VIRTUAL TABLE textless USING fts5(body, content='', detail=none);
        CREATE VIRTUAL TABLE old USING fts4(body);
        INSERT INTO notes VALUES ('word', 0), ('word', 1);
        """
        + "INSERT INTO own VALUES ('word'); INSERT INTO old VALUES ('word');" * 3
        + "".join(f"INSERT INTO textless (rowid, body) VALUES ({n}, 'word');" for n in range(3)),
    )
    assert managed.check(make_target(path)).healthy
    assert managed.run(make_target(path), "fts")["fts"].figures["merged"] == ["visible", "own", "textless", "old"]
    hits = [
        app.value(path, f"SELECT count(*) FROM {t} WHERE {t} MATCH 'word'")
        for t in ("visible", "own", "textless", "old")
    ]
    assert hits == [1, 3, 3, 3]
    assert (
        app.value(path, "SELECT count(DISTINCT segid) FROM own_idx")
        == app.value(path, "SELECT count(*) FROM old_segdir")
        == 1
    )


@pytest.mark.parametrize("layout", BOTH)
@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (
            "INSERT INTO messages (session_id, role, content, timestamp) "
            "SELECT max(id), 'user', 'x y z', 4e9 FROM sessions",
            "fresh",
        ),
        ("DELETE FROM messages WHERE id % 2", "merged"),
        ("UPDATE messages_fts_trigram_data SET block = zeroblob(99) WHERE id % 32 = 5", "rebuilt"),
        ("DELETE FROM messages_fts_trigram_docsize WHERE id % 2", "rebuilt"),
    ],
)
def test_a_quiet_week_needs_no_rebuild(make_store, make_target, layout, change, outcome):
    store = make_store(layout)
    managed.run(make_target(store))
    app.script(store, change)
    assert "messages_fts_trigram" in managed.run(make_target(store))["fts"].figures[outcome]
    stores.assert_sound(store)
    assert len(managed.run(make_target(store), "fts")["fts"].figures["merged"]) == 2

"""A migration is not missing history, and a file that only looks like the old one is."""

import shutil

import pytest

from tests.support import app, managed, wounds
from tests.support.cli import maintd
from tests.support.wounds import notes

COUNTED = "INTEGER PRIMARY KEY AUTOINCREMENT"
MIGRATIONS = {
    "a table is copied to a new one": f"""
        DELETE FROM notes WHERE id > 590;
        CREATE TABLE new (id {COUNTED}, tag, body, extra);
        INSERT INTO new SELECT *, NULL FROM notes; DROP TABLE notes; ALTER TABLE new RENAME TO notes;""",
    "the only table is renamed": "ALTER TABLE notes RENAME TO jottings",
    "every row is deleted": "DELETE FROM notes",
    "the application vacuums": "DELETE FROM notes WHERE id > 5; VACUUM",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_backups_go_on_after_a_migration(path, make_target, migration):
    app.script(path, notes(key=COUNTED))
    managed.run(make_target(path), "backup")
    app.script(path, MIGRATIONS[migration])
    assert managed.run(make_target(path), "backup")["backup"].figures["kept"] == 2


def test_a_file_made_anew_with_its_seed_rows_is_missing_history(path, make_target):
    seed = "CREATE TABLE version (n); INSERT INTO version VALUES (7);"
    app.script(path, seed + notes())
    managed.run(make_target(path), "backup")
    app.script(path.with_name("new.db"), seed + notes(1) + "DELETE FROM notes")
    path.with_name("new.db").replace(path)
    managed.run(make_target(path), "backup", expect=3)
    assert managed.check(make_target(path)).health == "history_missing"


def test_a_repair_does_not_clear_the_alarm_about_missing_history(path, make_target):
    target = make_target(path)
    app.script(path, notes(key=COUNTED))
    old = shutil.copy(path, path.with_name("old.db"))
    app.sql(path, "INSERT INTO notes (tag, body) SELECT tag, body FROM notes")
    managed.run(target, "backup")
    shutil.copy(old, path)
    wounds.zero_page(path, "notes_by_tag")
    managed.check(target, quick=True)
    managed.repair(target, expect=3)
    assert app.value(path, "PRAGMA integrity_check") == "ok"
    assert managed.check(target).health == "history_missing"


def test_a_trigger_that_a_migration_dropped_stays_dropped(path, make_target):
    feed = "INSERT INTO search (rowid, body) VALUES (new.id, new.body)"
    app.script(path, f"{notes()} CREATE VIRTUAL TABLE search USING fts5(body)")
    app.script(path, f"CREATE TRIGGER feed AFTER INSERT ON notes BEGIN {feed}; END")
    managed.run(make_target(path), "backup")
    app.sql(path, "DROP TRIGGER feed")
    assert managed.repair(make_target(path)).figures["rung"] == "already_healthy"


def test_a_store_that_hermes_moved_aside_is_named_and_salvaged(store, make_target):
    managed.run(make_target(store), "backup")
    with app.App(store) as hermes:
        managed.add_session(hermes, "today", 0, texts=["since the backup"])
    store.write_bytes(b"\xa5" * 100 + store.read_bytes()[100:])
    aside = store.rename(store.with_name("state.db.notadb-20261227-120000-4242.bak"))
    with app.App(store).open_hermes():
        pass
    assert f"`maintd restore {aside}`" in " ".join(managed.check(make_target(store)).notes)
    maintd("restore", aside, "--db", store, "--yes")
    assert app.value(store, "SELECT count(*) FROM messages WHERE content = 'since the backup'") == 1
    assert app.value(store, "SELECT count(*) FROM messages") == 1201

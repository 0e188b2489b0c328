"""A migration is not missing history, and a file that only looks like the old one is."""

import re
import shlex
import shutil
import uuid
from functools import partial

import pytest

from maintd.base.clock import now
from maintd.config.settings import BackupSettings
from maintd.restore.accepting import accept
from maintd.restore.store import restore
from tests.support import app, copies, managed, remotes, wounds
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
    taken = managed.run(make_target(path), "backup")["backup"].figures["file"]
    newest = copies.newest(make_target(path))
    assert (str(newest.path), newest.lacks_history) == (taken, False)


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


QUEUE = f"DROP TABLE IF EXISTS work; CREATE TABLE work (id {COUNTED});"


def replace_file(path, script):
    app.script(path.with_name("new.db"), script)
    path.with_name("new.db").replace(path)


def test_a_table_that_was_empty_may_be_made_again(path, make_target):
    app.script(path, f"{notes()} {QUEUE} INSERT INTO work VALUES (3); DELETE FROM work;")
    managed.run(make_target(path), "backup")
    app.script(path, QUEUE)
    assert managed.check(make_target(path), quick=True).healthy


@pytest.mark.parametrize("key", [COUNTED, "INTEGER PRIMARY KEY"])
@pytest.mark.parametrize(("copied", "health"), [(590, "healthy"), (470, "history_missing"), (1, "history_missing")])
def test_a_file_that_is_built_anew_must_have_every_row(path, make_target, key, copied, health):
    app.script(path, notes(key=key) + "DELETE FROM notes WHERE id > 590")
    managed.run(make_target(path), "backup")
    empty = notes(1, key=key) + "DELETE FROM notes;"
    replace_file(path, f"{empty} ATTACH '{path}' AS old; INSERT INTO notes SELECT * FROM old.notes LIMIT {copied}")
    assert managed.check(make_target(path), quick=True).health == health


@pytest.mark.parametrize("auto_vacuum", ["NONE", "FULL"])
def test_an_older_copy_of_the_same_size_that_is_written_over_the_file(path, make_target, auto_vacuum):
    app.script(path, f"PRAGMA auto_vacuum = {auto_vacuum}; {notes(20)}")
    older = path.read_bytes()
    app.script(path, "".join(f"INSERT INTO notes (tag) VALUES ('later {n}');" for n in range(3)))
    managed.run(make_target(path), "backup")
    assert path.stat().st_size == len(older)
    path.write_bytes(older)
    assert managed.check(make_target(path), quick=True).health == "history_missing"


@pytest.mark.parametrize("copying", ["backup", "capture"])
@pytest.mark.parametrize("accepted", [False, True])
def test_copying_goes_on_and_a_restore_returns_to_before_the_loss(path, make_target, tmp_path, copying, accepted):
    target = make_target(path, backup=BackupSettings(keep_last=1, keep_weekly=0, keep_points_s=0.001))

    def copy(expect):
        if copying == "capture":
            managed.attend(target, None, command="capture", expect=expect)
        else:
            managed.run(target, "backup", expect=expect)

    def rows_in(wanted):
        file = tmp_path / f"{uuid.uuid4()}.db"
        managed.attend(target, lambda visit: restore(visit, wanted, file, yes=True), command="restore-to")
        return app.value(file, "SELECT count(*) FROM notes")

    app.script(path, notes())
    copy(0)
    replace_file(path, notes(1))
    for _ in range(3):
        app.sql(path, "INSERT INTO notes (tag, body) VALUES (hex(randomblob(8)), 'since')")
        copy(3)
        shutil.rmtree(target.state_home)
    assert rows_in(now().isoformat()) == 4
    if accepted:
        managed.attend(target, partial(accept, yes=True), command="accept")
    assert rows_in(None) == (4 if accepted else 600)


def test_a_new_machine_is_not_given_the_emptied_database(path, home, tmp_path, configure, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (tmp_path / "far").mkdir()
    settings = f"backup.offsite = '{tmp_path / 'far'}'\ndatabase = [{{ path = '{path}' }}]"
    configure(settings)
    app.script(path, notes())
    maintd("run-now", "capture", "backup")
    replace_file(path, notes(1))
    maintd("run-now", "capture", "backup", expect=3)
    shutil.rmtree(home)
    path.unlink()
    configure(settings)
    maintd("restore")
    assert app.value(path, "SELECT count(*) FROM notes") == 600


def test_a_profile_that_vanished_is_reported_until_that_is_accepted(home, make_store):
    for folder in (".", "profiles/office"):
        store = make_store(path=home / ".hermes" / folder / "state.db", sessions=12, messages=60)
    maintd("run-now", "backup")
    shutil.rmtree(store.parent)
    shown = maintd("status", expect=3).out
    maintd(*shlex.split(re.search("`maintd (accept.*?)`", shown)[1]), "--yes")
    assert "office" not in maintd("status").out
    maintd("restore", "--db", store)

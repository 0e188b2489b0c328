"""Named backups, and the one that is kept unasked before an upgrade."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support import app, folders, managed, remotes, stores
from tests.support.cli import MAINTD, maintd
from tests.support.daemon import wait_for

ONE_BACKUP = "backup.keep_last = 1\nbackup.keep_weekly = 0"
ADD = "INSERT INTO note (text) VALUES ('three')"


def python(code, *words):
    return ["--", sys.executable, "-c", f"import os, sqlite3, sys, time\n{code}", *words]


def labels():
    return [one["snapshot"] for one in maintd("backups", "list", "--json").json["backups"]]


def test_it_says_what_the_command_changed_and_both_ways_lead_back(site):
    db = site({"app.ini": "v1", "gone.txt": "v1"}, ONE_BACKUP)
    migrate = python(
        "os.chdir(os.path.dirname(sys.argv[1])); open('app.ini', 'w').write('v2'); os.remove('gone.txt')\n"
        "sqlite3.connect('site.db').executescript('CREATE TABLE tag (name); DELETE FROM note WHERE id = 1')\n"
        "print('migrated'); sys.exit(7)",
        db,
    )
    done = maintd("snapshot", "v42", "--json", *migrate, expect=7)
    tables = {"added": ["tag"], "removed": [], "altered": []}
    assert done.jobs["changes"]["figures"] == {"tables": tables, "rows": {"note": {"removed": 1}}, "files": 2}
    assert "migrated" in done.err and "`maintd restore v42`" in done.json["notes"][-1]
    for _ in range(2):
        maintd("run-now", "backup")
    for _ in range(2):  # which must not put what the first replaced out of reach
        maintd("restore", "v42", "--yes")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("one,two", {"app.ini": "v1", "gone.txt": "v1"})
    maintd("undo", "--yes")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("two", {"app.ini": "v2"})


def test_new_rows_stay_and_the_migration_goes(site):
    db = site()
    maintd("snapshot", "v42")
    app.script(db, f"ALTER TABLE note ADD tag; UPDATE note SET text = ''; {ADD}")
    maintd("restore", "v42", "--keep-new-rows", "--dry-run")
    assert app.value(db, folders.TEXTS) == ",,three"
    maintd("restore", "v42", "--keep-new-rows", "--yes")
    assert app.sql(db, "SELECT * FROM note") == [(1, "one"), (2, "two"), (3, "three")]


def test_a_new_row_keeps_its_edited_parent_and_one_that_took_an_old_key_is_named(site):
    db = site()
    app.script(db, "CREATE TABLE tag (id INTEGER PRIMARY KEY, note REFERENCES note, name, colour)")
    app.script(db, "INSERT INTO tag VALUES (1, 1, 'old', 'red')")
    maintd("snapshot", "v42")
    app.script(db, "UPDATE note SET text = upper(text); DELETE FROM tag")
    app.script(db, "INSERT INTO tag VALUES (1, 2, 'heir', 'blue'), (2, 2, 'new', 'green')")
    assert "tag:1" in maintd("restore", "v42", "--keep-new-rows", "--yes", expect=1).out
    assert app.sql(db, "SELECT text, name FROM note JOIN tag ON note = note.id") == [("one", "old"), ("two", "new")]


def test_hermes_keeps_and_finds_a_later_conversation(empty):
    with app.App(empty) as holder:
        managed.add_session(holder, "earlier", 2, texts=["lighthouse"])
    maintd("snapshot", "v1")
    with app.App(empty) as holder:
        holder.sql("DELETE FROM messages")
        managed.add_session(holder, "later", 1, texts=["walrus"])
    maintd("restore", "v1", "--keep-new-rows", "--yes")
    found = "SELECT count(*) FROM messages_fts WHERE messages_fts MATCH 'lighthouse OR walrus'"
    assert app.value(empty, found) == app.value(empty, "SELECT count(*) FROM sessions") == 2
    stores.assert_sound(empty)


def test_a_row_that_is_added_as_the_application_stops_stays_too(site, home):
    (stop := home / "stop.py").write_text(
        f'import sqlite3; sqlite3.connect("{home}/site/site.db").executescript("{ADD}")'
    )
    db = site(files=f'[]\nstop_command = ["{sys.executable}", "{stop}"]\nstart_command = ["true"]')
    maintd("snapshot", "v42")
    maintd("restore", "v42", "--keep-new-rows", "--yes")
    assert app.value(db, folders.TEXTS) == "one,two,three"


def test_the_command_does_not_run_after_bad_input_or_a_failed_snapshot(site, home):
    db, touch = site(), ["--", "touch", home / "ran"]
    for words in (["a/b"], [""], ["two words"], ["latest"], ["2020-01-01"], ["before-upgrade"], ["x" * 99]):
        maintd("snapshot", *words, *touch, expect=2)
    maintd("snapshot", "v1", "--keep", "soon", *touch, expect=2)
    maintd("snapshot", "v1", "touch", home / "ran", expect=2)
    maintd("snapshot", "v1", "--", "no-such-program", expect=2)
    maintd("snapshot", "v1", "--dry-run", *touch)
    assert labels() == []
    db.write_bytes(db.read_bytes()[:4096] + b"\xff" * 4096)
    assert "was not run" in maintd("snapshot", "v1", *touch, expect=3).out
    assert not (home / "ran").exists()


def test_the_command_has_the_users_umask_and_gets_the_signal_to_end(site, home):
    site()
    waiting = python("open(sys.argv[1], 'w').close(); time.sleep(60)", home / "made")
    with subprocess.Popen([*MAINTD, "snapshot", "v1", *waiting], umask=0o022, stdout=subprocess.PIPE) as process:
        wait_for((home / "made").exists)
        time.sleep(0.1)
        process.terminate()
        assert b"maintd restore v1" in process.communicate()[0]
    assert (process.returncode, (home / "made").stat().st_mode & 0o777) == (128 + signal.SIGTERM, 0o644)


def test_a_name_means_its_newest_and_each_stays_until_its_time_or_its_removal(site, tmp_path, monkeypatch):
    db = site(settings=ONE_BACKUP)
    maintd("snapshot", "brief", "--keep", "1ms")
    maintd("snapshot", "deploy", "--keep", "30d")
    app.script(db, ADD)
    maintd("snapshot", "deploy")
    app.script(db, "UPDATE note SET text = ''")
    maintd("run-now", "backup")
    assert labels() == [None, "deploy", "deploy"]
    assert "It has deploy" in maintd("restore", "brief", "--yes", expect=2).err
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deploy").write_text("#!/bin/sh")
    assert maintd("sql", "--at", "deploy", "--json", "SELECT max(text) AS n FROM note WHERE id = 3").json["rows"] == [
        {"n": "three"}
    ]
    maintd("snapshot", "deploy", "--remove", expect=2)
    maintd("snapshot", "deploy", "--remove", "--yes")
    assert labels() == [None]


def test_among_several_databases_a_name_picks_the_one_that_has_it(site, home):
    db = site(files=f'[]\n[[database]]\npath = "{folders.notes(home / "other" / "other.db")}"')
    maintd("snapshot", "v1", "--db", db)
    app.script(db, ADD)
    assert len(maintd("diff", "v1", "--json").json["databases"]) == 1
    assert "three" not in maintd("sql", "--at", "v1", folders.TEXTS).out
    maintd("restore", "v1", "--yes")
    assert app.value(db, folders.TEXTS) == "one,two"


def test_a_new_machine_knows_a_snapshot_and_its_files(site, home, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    db = site({"app.ini": "v1"}, f'backup.offsite = "{remote}"\n{ONE_BACKUP}')
    maintd("snapshot", "v1")
    app.script(db, ADD)
    folders.write(db.parent, {"app.ini": "v2"})
    maintd("run-now", "backup")
    shutil.rmtree(home)
    home.mkdir()
    maintd("restore", "--all", "--from", remote, "--yes")
    shutil.rmtree(db.parent)
    maintd("restore")  # before this machine has saved any file itself
    maintd("run-now", "backup")
    assert folders.read(db.parent) == {"app.ini": "v2"}
    maintd("restore", "v1", "--yes")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("one,two", {"app.ini": "v1"})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("capture", []),
        ("capture", ["capture"]),
        ("capture", ["capture", "backup", "backup"]),
        ("backup", ["backup"] * 2),
    ],
)
def test_the_state_before_an_upgrade_is_kept(site, before, after):
    db = site(settings=ONE_BACKUP)
    maintd("run-now", before)
    app.script(db, ADD)
    maintd("run-now", before)
    app.script(db, "ALTER TABLE note RENAME text TO body")
    for job in after:
        maintd("run-now", job)
        if job == "capture":  # a point that is taken half way through the migration is not the state before it
            app.script(db, "ALTER TABLE note ADD tag")
            maintd("run-now", job)
    maintd("restore", "before-upgrade", "--yes")
    assert app.value(db, folders.TEXTS) == "one,two,three"


def test_what_is_kept_from_a_point_has_the_search_settings_and_can_be_erased_from(make_store):
    store, rank = make_store(sessions=4, messages=20), "SELECT v FROM messages_fts_config WHERE k = 'rank'"
    app.script(store, "INSERT INTO messages_fts (messages_fts, rank) VALUES ('rank', 'bm25(2.0)')")
    maintd("run-now", "capture")
    app.script(store, "ALTER TABLE sessions ADD colour")
    maintd("run-now", "backup")
    maintd("forget", "--session", app.value(store, "SELECT id FROM sessions"), "--yes")
    app.script(store, "INSERT INTO messages_fts (messages_fts, rank) VALUES ('rank', 'bm25(3.0)')")
    maintd("restore", "before-upgrade", "--yes")
    assert app.value(store, rank) == "bm25(2.0)"


def test_an_index_is_no_upgrade_and_many_upgrades_keep_a_few_copies(site):
    db = site(settings=ONE_BACKUP)
    maintd("run-now", "backup")
    app.script(db, "CREATE INDEX by_text ON note (text); ANALYZE")
    maintd("run-now", "backup")
    assert "No change of its schema" in maintd("restore", "before-upgrade", "--yes", expect=2).err
    for number in range(5):
        app.script(db, f"CREATE TABLE day_{number} (at)")
        maintd("run-now", "backup")
    assert labels() == [None, *["before-upgrade"] * 3]

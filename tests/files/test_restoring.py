"""Which files a restore writes, and where it never does."""

import shutil
from datetime import UTC, datetime

import pytest

from maintd.repository.app_folder import AppFolder
from maintd.repository.bundle import Entry
from tests.support import app, folders, points, remotes
from tests.support.app import App
from tests.support.cli import maintd

THEN = {"media/a.txt": "a", "media/deep/b.txt": "b", "top.txt": "top"}


@pytest.fixture
def db(site):
    path = site(THEN)
    maintd("run-now", "backup")
    return path


def test_a_whole_restore_adds_what_is_missing_and_replaces_nothing(db):
    (db.parent / "top.txt").unlink()
    folders.write(db.parent, {"media/a.txt": "edited", "new.txt": "new"})
    assert "top.txt" in maintd("restore", "--dry-run").out and not (db.parent / "top.txt").exists()
    maintd("restore", "--yes")
    assert folders.read(db.parent) == THEN | {"media/a.txt": "edited", "new.txt": "new"}


def test_a_folder_goes_back_beside_the_application_and_undo_takes_that_back(db):
    before = datetime.now(UTC).isoformat()
    shutil.rmtree(db.parent / "media/deep")
    folders.write(db.parent, {"media/a.txt": "edited", "media/new.txt": "new", "top.txt": "edited"})
    maintd("run-now", "backup")
    edited = folders.read(db.parent)
    restored = edited | {"media/a.txt": "a", "media/deep/b.txt": "b"}
    with App(db) as holder:
        holder.sql("INSERT INTO note (text) VALUES ('three')")
        assert "media/a.txt" in maintd("restore", "--file", "media", "--at", before, expect=2).err
        maintd("restore", "--file", "media", "--at", before, "--dry-run")
        assert folders.read(db.parent) == edited
        maintd("restore", "--file", "media/", "--at", before, "--yes")
        assert folders.read(db.parent) == restored
        maintd("undo", "--yes")
        again = maintd("undo", "--yes", "--json").jobs["undo"]
        assert folders.read(db.parent) == edited and again["status"] == "skipped"
        maintd("restore", again["figures"]["replaced_copy"], "--yes")
        assert folders.read(db.parent) == restored
    assert app.value(db, folders.TEXTS) == "one,two,three"


def test_a_file_that_went_before_the_last_backup_comes_from_an_earlier_one(db):
    (db.parent / "top.txt").unlink()
    maintd("run-now", "backup")
    maintd("restore", "--file", db.parent / "top.txt")
    assert folders.read(db.parent) == THEN


def test_bad_input_is_refused_and_changes_nothing(db, home):
    folders.write(db.parent, {"top.txt": "edited"})
    for words, said in (
        (["--file", ""], "is empty"),
        (["--file", "top.txt", "--file", "typo.txt"], "No copy has typo.txt"),
        (["--file", home / "elsewhere.txt"], "does not lie in"),
        (["--file", "../elsewhere.txt"], "does not lie in"),
        (["--file", db], "copies of its own"),
        (["--file", "top.txt", "--at", "2001-01-01"], "Files are kept from"),
        (["--file", "top.txt", "v41"], "no snapshot v41"),
        (["--file", "top.txt", "--to", home / "new"], "does not go with --to"),
        (["--if-missing", "--at", "latest"], "does not go with --at"),
        ([next(home.rglob("files-*.zst"))], "no copy of the database"),
    ):
        assert said in maintd("restore", *words, "--yes", expect=2).err
    assert folders.read(db.parent) == THEN | {"top.txt": "edited"}
    assert app.value(db, folders.TEXTS) == "one,two"


def test_nothing_is_written_through_a_link(db, home):
    folders.write(home / "outside", {"top.txt": "theirs"})
    shutil.rmtree(db.parent / "media")
    (db.parent / "media").symlink_to(home / "outside")
    (db.parent / "top.txt").unlink()
    (db.parent / "top.txt").symlink_to(home / "outside/top.txt")
    assert "media/a.txt" in maintd("restore", "--file", ".", "--yes", expect=1).out
    assert folders.read(home / "outside") == {"top.txt": "theirs"}
    assert folders.read(db.parent) == {"top.txt": "top"}


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{tmp}/out"])
def test_no_name_in_a_list_leads_out_of_the_folder(tmp_path, name):
    (folder := tmp_path / "app").mkdir()
    with pytest.raises(OSError, match="outside"):
        AppFolder(folder).write(Entry(name.format(tmp=tmp_path), "file"), [b"x"], replace=True)
    assert not (tmp_path / "out").exists()


def test_a_database_that_is_open_is_not_replaced(site):
    board = folders.notes(site().with_name("board.db"))
    maintd("run-now", "backup")
    with App(board) as holder:
        holder.sql("DELETE FROM note")
        assert "has open" in maintd("restore", "--file", board, "--yes", expect=1).out
        assert holder.value("SELECT count(*) FROM note") == 0
    maintd("restore", "--file", board, "--yes")
    assert app.value(board, folders.TEXTS) == "one,two"


def test_a_newer_login_is_never_replaced(empty):
    folders.write(empty.parent, {"config.yaml": "old", "auth.json": "spent"})
    maintd("snapshot", "v1")
    folders.write(empty.parent, {"config.yaml": "new", "auth.json": "live"})
    assert "auth.json" in maintd("restore", "v1", "--yes").out
    maintd("restore", "--file", "auth.json", "--yes", expect=1)
    assert folders.read(empty.parent) == {"config.yaml": "old", "auth.json": "live"}


def test_a_lost_pack_keeps_only_its_own_files_away(db, home):
    next(home.rglob("content-*.zst")).unlink()
    shutil.rmtree(db.parent)
    assert "top.txt" in maintd("restore", "--yes", expect=1).out
    assert app.value(db, folders.TEXTS) == "one,two"


def test_if_missing_makes_nothing_from_nothing_and_leaves_what_is_there(site, home):
    maintd("restore", "--if-missing")
    assert not (home / ".hermes").exists()
    db = site(THEN)
    maintd("run-now", "backup")
    app.script(db, "DELETE FROM note")
    with App(db):
        maintd("restore", "--if-missing")
    assert app.value(db, folders.TEXTS) is None
    shutil.rmtree(db.parent)
    maintd("restore", "--if-missing")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("one,two", THEN)


def test_if_missing_fails_where_there_may_be_a_copy_that_it_cannot_have(db, home):
    points.lose(db)
    for backup in home.rglob("*.db.zst"):
        backup.write_bytes(b"rot")
    assert maintd("restore", "--if-missing", expect=None).code and not db.exists()


def test_if_missing_in_a_new_container_goes_to_the_remote(site, home, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    db = site(THEN, f'backup.offsite = "{remote}"')
    maintd("run-now", "backup")
    for folder in (db.parent, home / ".local"):
        shutil.rmtree(folder)
    maintd("restore", "--if-missing", "--from", "not-configured:copies", expect=1)
    assert not db.exists()
    maintd("restore", "--if-missing")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("one,two", THEN)

"""What a backup takes of the application's folder, and what that costs."""

import os
import shutil
from pathlib import Path

import pytest

from maintd.config import load
from maintd.control import Control
from maintd.errors import MaintdError
from maintd.repository import bundle
from maintd.repository.repository import Repository
from tests.support import app, folders, remotes
from tests.support.app import App
from tests.support.cli import maintd


def backup(expect=0):
    return maintd("run-now", "backup", "--json", expect=expect).jobs["backup"]


def copies(kind):
    return [one for one in maintd("backups", "list", "--json").json["copies"] if one["kind"] == kind]


def lose_and_restore(db, expect=0):
    shutil.rmtree(db.parent)
    return maintd("restore", "--db", db, "--yes", expect=expect)


def test_a_hermes_home_is_saved_without_its_waste_or_our_own_work(empty):
    kept = {"config.yaml": "a: b", ".env": "KEY=1", "memories/MEMORY.md": "boiler", "new-folder/state.json": "{}"}
    folders.write(empty.parent, kept | dict.fromkeys(["gateway.pid", "logs/a.log", "skills/node_modules/a.js"], "1"))
    assert backup()["figures"]["files"] == len(kept)
    lose_and_restore(empty)
    assert folders.read(empty.parent) == kept


def test_content_is_stored_once_and_goes_with_the_last_backup_that_needs_it(site):
    db = site({"a.txt": "first"}, "backup.keep_last = 1\nbackup.keep_weekly = 0")
    (db.parent / "film").write_bytes(film := os.urandom(3_000_000))
    (db.parent / "same film").write_bytes(film)
    assert 3_000_000 < backup()["figures"]["files_stored_bytes"] < 3_100_000
    assert backup()["figures"]["files_stored_bytes"] == 0
    (db.parent / "film").rename(db.parent / "moved")
    folders.write(db.parent, {"a.txt": "second"})
    assert backup()["figures"]["files_stored_bytes"] < 5_000
    lose_and_restore(db)
    assert [(db.parent / name).read_bytes() for name in ("moved", "same film", "a.txt")] == [film, film, b"second"]
    for name in ("moved", "same film"):
        (db.parent / name).unlink()
    backup()
    assert len(copies("files")) == 1 and sum(pack["size_bytes"] for pack in copies("content")) < 5_000


def test_an_edit_that_keeps_the_size_and_the_time_is_saved(site):
    db = site({"a.txt": "first"})
    backup()
    before = (db.parent / "a.txt").stat()
    folders.write(db.parent, {"a.txt": "other"})
    os.utime(db.parent / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    backup()
    lose_and_restore(db)
    assert folders.read(db.parent) == {"a.txt": "other"}


def test_another_database_is_saved_with_what_only_its_wal_has(site):
    db = site()
    with App(board := db.with_name("board.db")) as holder:
        holder.script(f"PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=0; {folders.NOTES}")
        backup()
        holder.sql("INSERT INTO note (text) VALUES ('three')")
        assert backup()["figures"]["files"] == 1
    lose_and_restore(db)
    assert app.value(board, folders.TEXTS) == "one,two,three"


def test_a_damaged_database_does_not_take_the_place_of_its_good_copy(site):
    db = site()
    board = folders.notes(db.with_name("board.db"))
    backup()
    board.write_bytes(board.read_bytes()[:4096] + b"\xff" * 4096)
    assert "board.db" in backup(expect=1)["summary"]
    lose_and_restore(db)
    assert app.value(board, folders.TEXTS) == "one,two"


def test_a_managed_neighbour_comes_back_from_its_own_copies(site, home):
    board = home / "site" / "board.db"
    db = site(files=f'["*"]\n[[database]]\npath = "{board}"')
    folders.notes(board)
    maintd("run-now", "backup")
    app.script(board, "INSERT INTO note (text) VALUES ('three')")
    maintd("run-now", "capture")
    shutil.rmtree(db.parent)
    maintd("restore", "--if-missing")
    assert app.value(board, folders.TEXTS) == "one,two,three"


def test_modes_odd_names_and_links_come_back_and_no_link_is_followed(site, home):
    texts = {"bin/run.sh": "x", "line\nbreak": "y", os.fsdecode(b"caf\xe9"): "z", "empty": ""}
    db = site(texts)
    folders.write(home, {"outside/private.txt": "not the application's"})
    (db.parent / "bin/run.sh").chmod(0o750)
    (db.parent / "hollow").mkdir(0o711)
    (db.parent / "out").symlink_to(home / "outside")
    os.mkfifo(db.parent / "pipe")
    done = backup()
    assert done["figures"]["files"] == len(texts) and "out" in done["summary"].rpartition("links")[2]
    lose_and_restore(db)
    assert {name: (db.parent / name).read_text() for name in texts} == texts
    assert [(db.parent / name).stat().st_mode & 0o777 for name in ("bin/run.sh", "hollow")] == [0o750, 0o711]
    assert (db.parent / "out").readlink() == home / "outside"


def test_past_max_files_the_rest_is_saved_and_status_knows_until_it_fits(site):
    db = site({"small.txt": "s", "huge.bin": "h" * 5_000}, 'backup.max_files = "1kB"')
    assert "huge.bin" in backup(expect=1)["summary"]
    assert "huge.bin" in maintd("status", expect=None).out
    assert "huge.bin" in lose_and_restore(db, expect=1).out
    assert folders.read(db.parent) == {"small.txt": "s"}
    backup()
    assert "huge.bin" not in maintd("status", expect=None).out


def test_a_name_that_is_not_there_is_told(site):
    site({"media/a": "1"}, files='["media/", "setings.py", "*.ini"]')
    assert ": setings.py. With it 1 other file" in backup()["summary"]


def test_a_dry_run_counts_the_files_and_stores_none(site):
    site({"a": "1", "b": "2"})
    assert "2 other files" in maintd("run-now", "backup", "--dry-run").out
    assert not copies("files")


def test_a_rotten_pack_is_found_and_its_files_are_stored_again(site):
    db = site({"a.txt": "first"})
    backup()
    (pack,) = copies("content")
    with Path(pack["file"]).open("r+b") as file:
        file.seek(30)
        file.write(b"rot")
    assert pack["name"] in maintd("backups", "verify", expect=1).out
    backup()
    lose_and_restore(db)
    assert folders.read(db.parent) == {"a.txt": "first"}


KEYS = {".env": "API_KEY=zqxj7731", "app.yaml": "token: zqxj7731", "notes.txt": "plain"}


def test_keys_stay_here_until_the_remote_is_encrypted(site, home, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    db = site(KEYS, f'backup.offsite = "{remote}"\nbackup.unencrypted = true')
    assert "keys stay here" in maintd("run-now", "backup").out
    assert not list(remote.rglob("secrets-*"))
    repository = Repository(load().targets[0], Control())
    for pack in repository.each(repository.local("content")):
        assert [name for name, *_ in bundle.each_file(pack.plain, tmp_path / "one")] == ["notes.txt"]
    with pytest.raises(MaintdError, match="unencrypted"), repository.mirror.locked():
        repository.mirror.put(repository.local("secrets")[0].files())
    repository.close()
    trial = maintd("restore", "--all", "--from", remote, "--to", tmp_path / "trial", expect=1).out
    assert ".env" in trial and "app.yaml" in trial
    assert [path.read_text() for path in (tmp_path / "trial").rglob("notes.txt")] == ["plain"]

    maintd("config", "offsite", remote, "--sheet", tmp_path / "sheet", "--yes")
    maintd("run-now", "backup")
    assert {path.suffix for path in remote.rglob("*") if path.is_file()} == {".age"}
    shutil.rmtree(home)
    home.mkdir()
    maintd("restore", "--all", "--from", remote, "--identity", tmp_path / "sheet", "--yes")
    assert folders.read(db.parent) == KEYS


def test_the_remote_keeps_the_packs_that_its_lists_need_and_no_others(site, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    db = site({"old.txt": "stays"}, f'backup.offsite = "{remote}"\nbackup.keep_last = 1\nbackup.keep_weekly = 0')
    for number in range(3):
        folders.write(db.parent, {"new.txt": str(number)})
        backup()
    assert sorted(path.name.partition("-")[0] for path in remote.glob("*/files/*")) == ["content", "content", "files"]
    maintd("restore", "--all", "--from", remote, "--to", tmp_path / "trial")
    assert folders.read(next((tmp_path / "trial").rglob("site.db")).parent) == {"old.txt": "stays", "new.txt": "2"}

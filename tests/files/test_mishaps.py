"""Files that cannot be read or will not rest, other owners, and kills."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import app, folders, remotes, tools
from tests.support.cli import maintd
from tests.support.situations import maintd_behind

THEN = {"a.txt": "a", "b.txt": "b", "media/c.txt": "c"}
KILLED = 9
KILLING = """
import os, pkgutil, sys
from maintd.cli import main
owner, name, calls = pkgutil.resolve_name(sys.argv.pop(1)), sys.argv.pop(1), [None] * int(sys.argv.pop(1))
real = getattr(owner, name)
def counted(*args, **options):
    calls.pop() if calls else os._exit(9)
    return real(*args, **options)
setattr(owner, name, counted)
main()
"""
WRITING = ("maintd.repository.app_folder:AppFolder", "write")
TRANSFERS = """
import sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=5)
db.executescript(f"PRAGMA journal_mode={sys.argv[2]}; CREATE TABLE account (amount, pad)")
db.executemany("INSERT INTO account VALUES (0, zeroblob(3000))", [()] * 20)
print(flush=True)
while True:
    db.executescript("BEGIN; UPDATE account SET amount = amount + iif(rowid % 2, 1, -1); COMMIT")
    time.sleep(0.01)
"""


def killed_at(function, after_calls, *words):
    done = subprocess.run([sys.executable, "-c", KILLING, *function, str(after_calls), *words], capture_output=True)
    assert done.returncode == KILLED, done.stderr


def bound_by_modes(*words, expect=0):
    prefix = [] if os.geteuid() else [tools.require("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]
    return maintd_behind(prefix, *words, expect=expect)


def test_what_cannot_be_read_is_named_and_its_last_copy_stays(site):
    db = site(THEN, "backup.keep_last = 1\nbackup.keep_weekly = 0")
    maintd("run-now", "backup")
    for name in ("a.txt", "media"):
        (db.parent / name).chmod(0)
    said = str(bound_by_modes("run-now", "backup", expect=1))
    assert "a.txt (Permission denied)" in said and "media/c.txt (Permission denied)" in said
    (db.parent / "media").chmod(0o700)
    shutil.rmtree(db.parent)
    bound_by_modes("restore")
    assert folders.read(db.parent) == THEN


def test_a_read_only_folder_comes_back_with_its_files(site):
    db = site(THEN)
    (db.parent / "media").chmod(0o555)
    maintd("run-now", "backup")
    (db.parent / "media").chmod(0o700)
    shutil.rmtree(db.parent)
    bound_by_modes("restore")
    assert folders.read(db.parent) == THEN and (db.parent / "media").stat().st_mode & 0o777 == 0o555


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_gives_what_it_restores_to_the_owner(site, tmp_path):
    db = site(THEN, f'backup.dir = "{tmp_path}/copies"')
    (db.parent / "link").symlink_to("a.txt")
    for path in (db.parent, *db.parent.rglob("*")):
        os.lchown(path, 4242, 4242)
    maintd("run-now", "backup")
    shutil.rmtree(db.parent)
    maintd("restore")
    assert folders.read(db.parent) == THEN
    assert {path.lstat().st_uid for path in (db.parent, *db.parent.rglob("*"))} == {4242}


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_database_that_is_being_written_is_saved_at_one_moment(site, journal):
    bank = site().with_name("bank.db")
    with subprocess.Popen([sys.executable, "-c", TRANSFERS, bank, journal], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            maintd("run-now", "backup")
            assert writer.poll() is None
        finally:
            writer.kill()
    bank.unlink()  # and its logs stay, which must not be taken for the restored file's
    maintd("restore", "--file", bank)
    assert app.sql(bank, "SELECT count(*), sum(amount), count(DISTINCT abs(amount)) FROM account") == [(20, 0, 1)]


def test_a_kill_between_the_packs_and_their_list_costs_nothing(site, home):
    db = site(THEN)
    maintd("run-now", "backup")
    folders.write(db.parent, {"a.txt": "never listed"})
    killed_at(("maintd.repository.bundle:Writer", "add_entries"), 0, "run-now", "backup")
    assert len(list(home.rglob("content-*"))) == 2
    shutil.rmtree(db.parent)
    maintd("restore")
    assert folders.read(db.parent) == THEN
    maintd("run-now", "backup")
    assert len(list(home.rglob("content-*"))) == 1


def test_a_container_that_is_killed_while_it_restores_finishes_at_its_next_start(site):
    db = site(THEN)
    maintd("run-now", "backup")
    shutil.rmtree(db.parent)
    killed_at(WRITING, 1, "restore", "--if-missing")
    maintd("restore", "--if-missing")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("one,two", THEN)


@pytest.mark.parametrize("words", [["v1"], ["v1", "--file", "."]])
def test_undo_reaches_all_that_a_restore_replaced_in_two_goes(site, words):
    db = site(THEN)
    maintd("snapshot", "v1")
    folders.write(db.parent, edited := dict.fromkeys(THEN, "edited"))
    app.script(db, "DELETE FROM note WHERE id = 1")
    killed_at(WRITING, 1, "restore", *words, "--yes")
    maintd("restore", *words, "--yes")
    assert folders.read(db.parent) == THEN
    maintd("undo", "--yes")
    assert (app.value(db, folders.TEXTS), folders.read(db.parent)) == ("two", edited)


def test_a_share_that_is_not_there_is_not_taken_for_an_empty_remote(home, tmp_path, monkeypatch, configure):
    remotes.put_on_path(monkeypatch)
    configure(f'backup.offsite = "{tmp_path}/share/copies"\n[[database]]\npath = "{home}/site/site.db"')
    assert "share" in maintd("restore", "--if-missing", expect=1).out
    (tmp_path / "share" / "copies").mkdir(parents=True)
    maintd("restore", "--if-missing")
    assert not (home / "site").exists()


def test_many_packs_go_to_the_remote_and_come_back(site, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    db = site(settings=f'backup.offsite = "{remote}"')
    photos = {f"{number}.jpg": os.urandom(2_000_000) for number in range(4)}
    for name, data in photos.items():
        (db.parent / name).write_bytes(data)
    maintd("run-now", "backup")
    min(remote.rglob("content-*")).write_bytes(b"rot")
    assert "0.jpg" in maintd("restore", "--all", "--from", remote, "--to", tmp_path / "trial", expect=1).out
    del photos["0.jpg"]
    assert {path.name: path.read_bytes() for path in (tmp_path / "trial").rglob("*.jpg")} == photos

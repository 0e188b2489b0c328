"""Remotes that refuse things, keep things cold or are not there, and machines that look alike on one."""

import itertools
import shutil
from dataclasses import replace

import pytest

from maintd.base import mounts
from maintd.config.settings import BackupSettings, ExpireRule
from tests.support import app, bucket, copies, managed, points, remotes
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for

ADD = "INSERT INTO notes (body) VALUES ('more')"
COUNT = "SELECT count(*) FROM notes"


@pytest.fixture(autouse=True)
def rclone(monkeypatch):
    remotes.put_on_path(monkeypatch)


@pytest.fixture
def notes(home, make_target, tmp_path):
    (home / "app").mkdir()
    app.script(path := home / "app" / "app.db", points.NOTES)
    return make_target(path, backup=BackupSettings(offsite=str(tmp_path / "far")))


@pytest.fixture
def s3():
    with bucket.serving() as server:
        yield server


def sending(target, **backup):
    return replace(target, backup=replace(target.backup, **backup))


@pytest.fixture
def on_s3(notes, s3):
    return sending(notes, offsite=s3.remote, unencrypted=True)


def wipe(home):
    shutil.rmtree(home)
    home.mkdir()


def test_a_real_remote_gets_nothing_readable_unless_that_is_chosen(on_s3, s3):
    said = managed.run(sending(on_s3, unencrypted=False), "backup", expect=1)["offsite"].summary
    assert "maintd config offsite" in said and "backup.unencrypted" in said and s3.objects == {}


def test_an_rclone_crypt_needs_no_key_of_ours(notes, tmp_path):
    crypt = f":crypt,remote='{tmp_path}/far',password=DgIsXkLkQ1b0TCbDhN7pPVL8YSM:"
    assert managed.run(sending(notes, offsite=crypt), "backup")["offsite"].figures["sent"] == 1


def test_a_key_that_may_neither_delete_nor_create_buckets_is_enough(on_s3, s3):
    s3.refuse = lambda method, key: bucket.DENIED if method == "DELETE" or (method, key) == ("PUT", "") else None
    app.script(on_s3.path, "ALTER TABLE notes ADD at; UPDATE notes SET at = iif(id < 9, 1.7e9, unixepoch())")
    few = replace(sending(on_s3, keep_last=1, keep_weekly=0), expire=(ExpireRule("notes", "at", "s", managed.DAY),))
    managed.run(few, "backup")
    results = managed.run(few, "prune")
    assert "Pruned 8" in results["prune"].summary and "stays" in results["offsite"].summary
    assert sum(key.endswith(".db.zst") for key in s3.objects) == 3


def test_a_cold_old_backup_stops_nothing_and_a_withheld_newest_is_not_passed_over(on_s3, s3, home):
    managed.run(on_s3, "backup")
    cold = {key for key in s3.objects if key.endswith(".zst")}
    app.script(on_s3.path, ADD)
    managed.run(on_s3, "backup")
    newest = {key for key in s3.objects if key.endswith(".zst")} - cold
    wipe(home)
    s3.refuse = lambda method, key: bucket.DENIED if key in newest else None
    points.restore(on_s3, expect=1)
    assert not on_s3.path.exists()
    s3.refuse = lambda method, key: (403, "InvalidObjectState") if method == "GET" and key in cold else None
    points.restore(on_s3)
    assert app.value(on_s3.path, COUNT) == 501


def test_a_remote_that_says_a_few_times_that_it_is_busy_is_waited_for(on_s3, s3, home):
    managed.run(on_s3, "backup")
    wipe(home)
    tries = itertools.count()
    s3.refuse = lambda method, key: bucket.BUSY if method == "GET" and ".zst" in key and next(tries) < 7 else None
    points.restore(on_s3)
    assert next(tries) > 7 and app.value(on_s3.path, COUNT) == 500


def test_nothing_is_sent_to_a_share_that_is_not_mounted(notes, tmp_path, monkeypatch):
    (tmp_path / "fstab").write_text(f"# shares\n//nas/copies {tmp_path}/far cifs nofail 0 0\n")
    monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    assert "not mounted" in managed.run(notes, "backup", expect=1)["offsite"].summary
    assert not (tmp_path / "far").exists()


def test_a_new_key_begins_a_new_chain_and_alone_restores(notes, tmp_path, home):
    points.capture(sending(notes, encrypt_to=(remotes.age_key(tmp_path / "lost.txt"),)))
    points.capture(sending(notes, encrypt_to=(remotes.age_key(tmp_path / "new.txt"),)), ADD)
    assert len(copies.backups(notes, "points")) == 2
    wipe(home)
    maintd("restore", "--all", "--from", tmp_path / "far", "--identity", tmp_path / "new.txt", "--yes")
    assert app.value(notes.path, COUNT) == 501


def test_a_changed_header_under_the_right_key_is_damage_and_not_a_wrong_key(notes, tmp_path, home, monkeypatch):
    sealed = sending(notes, encrypt_to=(remotes.age_key(tmp_path / "key.txt"),))
    for _ in range(2):
        managed.run(sealed, "backup")
    newest = max((tmp_path / "far").rglob("*.zst.age"))
    data = bytearray(newest.read_bytes())
    at = data.index(b"\n", data.index(b"X25519")) + 3
    data[at] = ord("A") if data[at] != ord("A") else ord("B")
    newest.write_bytes(data)
    wipe(home)
    monkeypatch.setenv("MAINTD_IDENTITY", str(tmp_path / "key.txt"))
    assert "Passed over" in points.restore(sealed).summary


def test_a_clone_takes_a_new_id_and_a_new_machine_is_asked_which_it_was(notes, home, tmp_path):
    points.capture(notes)
    clone = shutil.copytree(home, tmp_path / "clone")
    points.capture(notes, ADD)
    theirs = {file: file.read_bytes() for file in (tmp_path / "far").rglob("*.points")}
    shutil.rmtree(home)
    clone.rename(home)
    points.capture(notes, f"{ADD}; {ADD}")
    assert all(file.read_bytes() == data for file, data in theirs.items())
    host = f"{copies.repository(notes).identity.host}@{copies.repository(notes).identity.installation}"
    wipe(home)
    assert host in maintd("restore", "--all", "--from", tmp_path / "far", "--yes", expect=2).err
    maintd("restore", "--all", "--from", tmp_path / "far", "--host", host, "--yes")
    assert app.value(notes.path, COUNT) == 502


def test_another_way_to_write_the_address_is_the_same_remote(notes, tmp_path):
    managed.run(notes, "backup")
    assert managed.run(sending(notes, offsite=f"{tmp_path}/./far/"), "offsite")["offsite"].figures["sent"] == 0
    assert not [copy for copy in copies.repository(sending(notes, offsite="/new")).known() if copy.offsite]


def test_a_daemon_that_is_stopped_has_sent_its_last_point(notes, configure, home, tmp_path):
    configure(f'discover = false\nbackup.offsite = "{tmp_path}/far"\n[[database]]\npath = "{notes.path}"')
    with Daemon():
        wait_for(lambda: list((tmp_path / "far").rglob("*.points")))
        app.script(notes.path, ADD)
    wipe(home)
    points.restore(notes)
    assert app.value(notes.path, COUNT) == 501

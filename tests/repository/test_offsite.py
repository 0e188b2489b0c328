import json
import shutil
import socket
import subprocess
from dataclasses import replace

import pytest
from freezegun import freeze_time

from maintd.config.settings import BackupSettings, PruneSettings
from maintd.repository import catalog
from tests.support import app, managed, remotes, stores, tools
from tests.support.cli import maintd
from tests.support.managed import DAY, At


@pytest.fixture(autouse=True)
def rclone(monkeypatch):
    remotes.put_on_path(monkeypatch)


@pytest.fixture
def store(make_store):
    return make_store(sessions=12, messages=60)


@pytest.fixture
def remote(tmp_path):
    """A folder is a remote too, and needs no server."""
    return remotes.Served(str(tmp_path / "far"), tmp_path / "far")


@pytest.fixture
def target(store, make_target, remote):
    return make_target(store, backup=BackupSettings(keep_last=2, keep_weekly=0, offsite=remote.address))


@pytest.mark.parametrize("protocol", ["s3", "sftp"])
def test_a_new_machine_gets_everything_back(protocol, store, home, configure, tmp_path):
    before = stores.contents(store)["messages"]
    with remotes.serving(protocol, tmp_path / "served") as remote:
        settings = f"[backup]\noffsite = {json.dumps(remote.address)}\n"
        configure(settings)
        first = maintd("run-now", "prune", "--json")
        assert first.jobs["offsite"]["figures"]["sent"] == 2
        assert "tester" not in first.out + first.err
        maintd("run-now", "backup")
        pruned = stores.contents(store)
        gone = next(row for row in before if row not in pruned["messages"])[2]

        shutil.rmtree(home)
        configure(settings)
        listed = maintd("backups", "list", "--json").json["backups"]
        assert [(copy["name"], copy["file"]) for copy in listed] == [(name, None) for name in remote.names()[::-1]]
        maintd("restore")
        assert stores.contents(store) == pruned
        maintd("restore", "--session", gone)
        assert [r for r in stores.contents(store)["messages"] if r[2] == gone] == [r for r in before if r[2] == gone]
        stores.assert_sound(store)


def test_the_remote_is_rotated_like_the_folder(target, remote):
    results = [managed.run(target, "backup")["offsite"] for _ in range(3)]
    assert [result.figures["rotated"] for result in results] == [0, 0, 1]
    assert remote.names() == sorted(copy.path.name for copy in catalog.backups(target))
    assert managed.run(target, "offsite")["offsite"].figures["sent"] == 0


def test_an_emptied_machine_never_erases_what_it_has_not_seen(target, remote, make_store):
    with freeze_time("2020-01-01"):
        managed.run(target, "backup")
    inherited = remote.names()
    shutil.rmtree(target.path.parent)
    assert managed.run(target, "offsite")["offsite"].status == "skipped"
    shutil.rmtree(target.state_home)
    make_store(sessions=12, messages=60)
    results = [managed.run(target, "backup")["offsite"] for _ in range(3)]
    assert results[-1].figures["inherited"] == 1
    assert remote.names() == inherited + sorted(copy.path.name for copy in catalog.backups(target))


def test_a_ledger_that_outlived_its_backups_is_not_trusted(target, remote):
    with freeze_time("2020-01-01"):
        for _ in range(2):
            managed.run(target, "backup")
    inherited = remote.names()
    for copy in catalog.backups(target):
        copy.remove()
    assert [managed.run(target, "backup")["offsite"].figures["sent"] for _ in range(3)] == [1, 1, 1]
    assert remote.names() == inherited + sorted(copy.path.name for copy in catalog.backups(target))


def test_a_refusing_remote_fails_alone_and_is_caught_up_with(store, make_target, tmp_path):
    with remotes.serving("s3", tmp_path / "served") as remote:
        wrong = BackupSettings(offsite=remote.address.replace(remotes.SECRET, "wrong-secret"))
        results = managed.run(make_target(store, backup=wrong), "prune", expect=1)
        assert [result.status for result in results.values()] == ["ok", "ok", "failed"]
        assert "access was refused" in results["offsite"].summary
        assert "wrong-secret" not in results["offsite"].summary
        managed.run(make_target(store, backup=BackupSettings(offsite=remote.address)), "offsite")
        assert len(remote.names()) == len(remote.names("hermes/archives")) == 1


def test_an_unreachable_remote_is_named_as_such(store, configure):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        configure(f"[backup]\noffsite = {json.dumps(remotes.s3_address(deaf.getsockname()[1]))}\n")
        done = maintd("run-now", "backup", "--json", expect=1)
    assert "cannot be reached" in done.jobs["offsite"]["summary"]
    assert remotes.SECRET not in done.out + done.err


def test_sending_holds_neither_the_database_nor_the_run_lock(target):
    def look():
        assert managed.check(target, quick=True).healthy
        app.script(target.path, "PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")

    assert managed.run(target, "backup", control=At("sending off-site", look))["offsite"].figures["sent"] == 1


def test_a_copy_that_arrives_changed_displaces_nothing(target, remote):
    for _ in range(2):
        managed.run(target, "backup")
    good = remote.names()

    def spoil():
        (remote.folder / "hermes" / remote.names()[-1]).write_bytes(b"spoilt")

    managed.run(target, "backup", control=At("reading back", spoil), expect=1)
    assert remote.names() == good


def test_restore_passes_over_a_rotten_remote_copy(target, remote, configure):
    for _ in range(2):
        managed.run(target, "backup")
    older, newer = remote.names()
    (remote.folder / "hermes" / newer).write_bytes(b"rotten")
    shutil.rmtree(target.path.parent)
    configure(f'[backup]\noffsite = "{remote.address}"\n')
    maintd("restore", newer, expect=1)
    maintd("restore", "no-such-name", expect=2)
    assert maintd("restore", "--json").jobs["restore"]["figures"]["backup"] == older


def test_archives_leave_the_remote_only_by_their_age_limit(store, make_target, remote):
    backup = BackupSettings(keep_last=1, keep_weekly=0, offsite=remote.address)
    managed.run(make_target(store, backup=backup), "prune")
    target = make_target(store, backup=backup, prune=PruneSettings(keep_archives_s=DAY))
    catalog.backups(target, "archive")[0].remove()
    managed.run(target, "offsite")
    assert len(remote.names("hermes/archives")) == 1
    with freeze_time("2099-01-01"):
        managed.run(target, "offsite")
    assert remote.names("hermes/archives") == []


def test_without_rclone_the_local_backup_stands(target, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not installed" in managed.run(target, "backup", expect=1)["offsite"].summary
    assert catalog.newest_good(target)


def test_a_repair_uses_a_copy_that_only_the_remote_has(target):
    before = stores.contents(target.path)["messages"]
    managed.run(target, "backup")
    catalog.backups(target)[0].remove()
    target.path.write_bytes(b"")
    assert managed.repair(target, allow_loss=True).figures["rung"] == "restore_backup"
    assert stores.contents(target.path)["messages"] == before


def test_copies_from_before_and_after_a_key_was_set_both_restore(target, remote, tmp_path):
    managed.run(target, "backup")
    (plain,) = remote.names()
    keys = (remotes.age_key(tmp_path / "first.txt"), remotes.age_key(tmp_path / "second.txt"))
    result = managed.run(replace(target, backup=replace(target.backup, encrypt_to=keys)), "backup")["offsite"]
    assert "still unencrypted there: 1 file" in result.summary
    (sealed,) = (remote.folder / "hermes").glob("*.age")
    opened = subprocess.check_output([tools.require("age"), "-d", "-i", tmp_path / "first.txt", sealed])
    assert opened == catalog.newest_good(target).path.read_bytes()

    before = stores.contents(target.path)
    shutil.rmtree(target.path.parent)
    assert "--identity" in maintd("restore", "--from", remote.address, expect=2).out  # and not the older one, unasked
    maintd("restore", plain, "--from", remote.address, "--to", tmp_path / "older.db")
    done = maintd("restore", "--from", remote.address, "--identity", tmp_path / "second.txt", "--json")
    assert sealed.name.startswith(done.jobs["restore"]["figures"]["backup"])
    assert stores.contents(target.path) == stores.contents(tmp_path / "older.db") == before

import json
import shutil
import socket
import subprocess
from dataclasses import replace

import pytest
from freezegun import freeze_time

from maintd.config.settings import BackupSettings, PruneSettings
from tests.support import app, copies, managed, points, remotes, stores, tools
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
        settings = f"[backup]\nunencrypted = true\noffsite = {json.dumps(remote.address)}\n"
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
    assert remote.names() == sorted(copy.path.name for copy in copies.backups(target))
    assert managed.run(target, "offsite")["offsite"].figures["sent"] == 0


def test_an_emptied_machine_never_erases_what_it_has_not_seen(target, remote, make_store):
    with freeze_time("2020-01-01"):
        managed.run(target, "backup")
    inherited = remote.names()
    shutil.rmtree(target.path.parent)
    shutil.rmtree(target.data_home)
    assert managed.run(target, "offsite")["offsite"].status == "skipped"
    shutil.rmtree(target.state_home)
    make_store(sessions=12, messages=60)
    for _ in range(3):
        managed.run(target, "backup")
    assert remote.names() == inherited + sorted(copy.path.name for copy in copies.backups(target))


def test_backups_that_are_lost_here_leave_the_remote_only_as_newer_ones_arrive(target, remote):
    for _ in range(2):
        managed.run(target, "backup")
    first, second = remote.names()
    for copy in copies.backups(target):
        copy.path.unlink()
    managed.run(target, "backup")
    assert remote.names() == [second, copies.newest(target).name] and first != copies.newest(target).name


def test_a_refusing_remote_fails_alone_and_is_caught_up_with(store, make_target, tmp_path):
    with remotes.serving("s3", tmp_path / "served") as remote:
        wrong = BackupSettings(offsite=remote.address.replace(remotes.SECRET, "wrong-secret"), unencrypted=True)
        results = managed.run(make_target(store, backup=wrong), "prune", expect=1)
        assert [result.status for result in results.values()] == ["ok", "ok", "failed"]
        assert "access was refused" in results["offsite"].summary
        assert "wrong-secret" not in results["offsite"].summary
        managed.run(make_target(store, backup=replace(wrong, offsite=remote.address)), "offsite")
        assert len(remote.names()) == len(remote.names("archives")) == 1


def test_an_unreachable_remote_is_named_as_such(store, configure):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        configure(f"[backup]\nunencrypted = true\noffsite = {json.dumps(remotes.s3_address(deaf.getsockname()[1]))}\n")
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
        remote.file(remote.names()[-1]).write_bytes(b"spoilt")

    managed.run(target, "backup", control=At("reading back", spoil), expect=1)
    assert remote.names() == good


def test_restore_passes_over_a_rotten_remote_copy(target, remote, configure):
    for _ in range(2):
        managed.run(target, "backup")
    older, newer = remote.names()
    remote.file(newer).write_bytes(b"rotten")
    shutil.rmtree(target.path.parent)
    shutil.rmtree(target.data_home)
    configure(f'[backup]\noffsite = "{remote.address}"\n')
    maintd("restore", newer, expect=1)
    maintd("restore", "no-such-name", expect=2)
    assert maintd("restore", "--json").jobs["restore"]["figures"]["backup"] == older


def test_archives_leave_the_remote_only_by_their_age_limit(store, make_target, remote):
    backup = BackupSettings(keep_last=1, keep_weekly=0, offsite=remote.address)
    managed.run(make_target(store, backup=backup), "prune")
    target = make_target(store, backup=backup, prune=PruneSettings(keep_archives_s=DAY))
    copies.backups(target, "archive")[0].path.unlink()
    managed.run(target, "offsite")
    assert len(remote.names("archives")) == 1
    for day in (1, 5):  # the clock is believed once it has stood for three days
        assert len(remote.names("archives")) == 1
        with managed.clock_at(f"2099-01-0{day}", days_run=day - 1):
            managed.run(target, "backup")
    assert remote.names("archives") == []


def test_without_rclone_the_local_backup_stands(target, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not installed" in managed.run(target, "backup", expect=1)["offsite"].summary
    assert copies.newest(target)


def test_a_repair_uses_a_copy_that_only_the_remote_has(target):
    before = stores.contents(target.path)["messages"]
    managed.run(target, "backup")
    copies.backups(target)[0].path.unlink()
    target.path.write_bytes(b"")
    assert managed.repair(target, allow_loss=True).figures["rung"] == "restore_backup"
    assert stores.contents(target.path)["messages"] == before


def test_setting_a_key_leaves_nothing_readable_there_and_any_one_key_restores(target, remote, tmp_path):
    managed.run(target, "prune")
    points.capture(target)
    keys = (remotes.age_key(tmp_path / "first.txt"), remotes.age_key(tmp_path / "second.txt"))
    managed.run(replace(target, backup=replace(target.backup, encrypt_to=keys)), "backup")
    there = [file for file in remote.folder.rglob("*") if file.is_file()]
    assert len(there) >= 5 and all(file.read_bytes().startswith(b"age-encryption.org/v1") for file in there)
    sealed = remote.file(f"{copies.newest(target).name}.age")
    opened = subprocess.check_output([tools.require("age"), "-d", "-i", tmp_path / "first.txt", sealed])
    assert opened == copies.newest(target).path.read_bytes()

    before = stores.contents(target.path)
    shutil.rmtree(copies.folder(target))
    shutil.rmtree(target.path.parent)
    assert "--identity" in maintd("restore", "--from", remote.address, expect=2).out
    done = maintd("restore", "--from", remote.address, "--identity", tmp_path / "second.txt", "--json")
    assert sealed.name.startswith(done.jobs["restore"]["figures"]["backup"])
    assert stores.contents(target.path) == before

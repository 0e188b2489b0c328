"""A copy belongs to one database, whether it is a file, part of a zip, or on a remote that others use too."""

import shutil
import socket
import time
import zipfile
from dataclasses import replace

import pytest

from maintd.config.settings import BackupSettings
from tests.support import app, copies, managed, points, remotes, stores
from tests.support.app import App
from tests.support.cli import in_terminal, maintd


@pytest.fixture
def make(make_store, make_target):
    """A store in that folder, with sessions of those ages."""

    def make(folder, name="hermes", **sessions):
        store = make_store(stores.NEWER, folder / "state.db", sessions=0, messages=0)
        with App(store) as hermes:
            for id, age_days in sessions.items():
                managed.add_session(hermes, id, age_days)
        return replace(make_target(store), name=name)

    return make


@pytest.fixture
def main(make, home):
    return make(home / ".hermes", diary=1)


@pytest.fixture
def office(make, home):
    return make(home / ".hermes" / "profiles" / "office", "hermes-office", contract=1)


def held(target):
    return {id for (id,) in app.sql(target.path, "SELECT id FROM sessions")}


def empty_out(target):
    app.script(target.path, "DELETE FROM messages; DELETE FROM sessions")


def back_up(target):
    managed.run(target, "backup")
    return copies.newest(target).path


def test_a_zip_gives_each_store_its_own_or_nothing(main, office, tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as both, zipfile.ZipFile(tmp_path / "main.zip", "w") as one:
        one.write(main.path, "state.db")
        both.write(main.path, "state.db")
        both.write(office.path, "profiles/office/state.db")
    empty_out(office)
    assert "profiles/office" in maintd("restore", one.filename, "--db", office.name, "--yes", expect=1).out
    maintd("restore", both.filename, "--db", office.name, "--yes")
    assert held(office) == {"contract"}


def test_a_file_chooses_its_own_database_and_replaces_no_other(main, office):
    snapshot = main.path.parent / "state-snapshots" / "20260101" / "state.db"
    snapshot.parent.mkdir(parents=True)
    for file in (back_up(main), shutil.copy(main.path, snapshot)):
        assert "is a copy of" in maintd("restore", file, "--db", office.name, "--yes", expect=2).out
    file = back_up(office)
    empty_out(office)
    maintd("restore", file, "--yes")
    assert (held(main), held(office)) == ({"diary"}, {"contract"})


def test_a_session_finds_its_own_database(main, office):
    for target in (main, office):
        with App(target.path) as hermes:
            managed.add_session(hermes, "twin", 1)
        back_up(target)
        empty_out(target)
    maintd("restore", "--session", "contr")
    assert "--db" in maintd("restore", "--session", "twin", expect=2).err
    assert "No copy" in maintd("restore", "--session", "nowhere", expect=2).err
    assert (held(main), held(office)) == (set(), {"contract"})


def test_undo_after_one_session_takes_the_whole_store_back_only_when_told_to(main):
    back_up(main)
    empty_out(main)
    maintd("restore", "--yes")
    empty_out(main)
    with App(main.path) as hermes:
        managed.add_session(hermes, "since", 0)
    maintd("restore", "--session", "diary")
    assert "--whole-store" in maintd("undo", "--yes", expect=2).out
    assert held(main) == {"diary", "since"}
    maintd("undo", "--whole-store", "--yes")
    assert held(main) == set()


@pytest.fixture
def remote(tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    return tmp_path / "far"


@pytest.fixture
def machine(make, remote, tmp_path, monkeypatch):
    """Another host, which prunes, captures and sends to the remote. Nothing else is left of it."""

    def machine(host, keys=(), **sessions):
        target = make(tmp_path / host / ".hermes", **sessions)
        backup = BackupSettings(offsite=str(remote), encrypt_to=keys)
        target = replace(target, state_home=tmp_path / host / "state", data_home=tmp_path / host, backup=backup)
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: host)
            managed.run(target, "prune")
            points.capture(target)
        shutil.rmtree(tmp_path / host)

    return machine


def test_of_several_hosts_a_person_chooses_one(machine, remote, make_target, home):
    machine("attic", old_attic=100, attic=1)
    machine("cellar", old_cellar=100, cellar=1)
    here = make_target(home / ".hermes" / "state.db")
    for words in (["--all"], []):
        refused = maintd("restore", *words, "--from", remote, "--yes", expect=2)
        assert all(word in refused.out + refused.err for word in ("attic", "cellar", "--host"))
    assert "no backup from shed" in maintd("restore", "--all", "--from", remote, "--host", "shed", expect=2).err
    assert not here.path.exists()

    assert "Restore those of cellar?" in in_terminal("restore", "--all", "--from", remote, typed="n\ny\ny\n")
    assert held(here) == {"attic"}
    assert [copy.manifest.host for copy in copies.backups(here, "archive")] == ["attic"]
    maintd("restore", "--session", "old_cellar", "--from", remote, "--host", "cellar")
    assert held(here) == {"attic", "old_cellar"}


@pytest.mark.parametrize("has_sent", [True, False])
def test_a_host_that_runs_beside_this_one_is_never_taken_for_it(has_sent, main, machine, remote, configure):
    back_up(replace(main, backup=BackupSettings(offsite=str(remote) if has_sent else None)))
    machine("attic", secret=100)
    configure(f'backup.offsite = "{remote}"')
    maintd("restore", "--session", "secret", expect=2)
    maintd("restore", "--at", "latest", "--yes")
    assert held(main) == {"diary"}


def test_a_machine_that_this_one_replaced_is_taken_for_it(main, machine, remote, configure):
    machine("attic", pruned=100)
    time.sleep(1)  # a copy's name has only the second
    back_up(replace(main, backup=BackupSettings(offsite=str(remote))))
    configure(f'backup.offsite = "{remote}"')
    maintd("restore", "--session", "pruned")
    assert held(main) == {"diary", "pruned"}


def test_encrypted_copies_need_their_own_key_and_no_other_hosts(machine, remote, make_target, home, tmp_path):
    machine("attic", (remotes.age_key(key := tmp_path / "attic.txt"),), attic=1)
    here, words = make_target(home / ".hermes" / "state.db"), ("restore", "--all", "--from", remote, "--yes")
    public_key = remotes.age_key(other := tmp_path / "cellar.txt")
    assert "--identity" in maintd(*words, expect=2).err
    assert "does not open" in maintd(*words, "--identity", other, expect=2).err
    machine("cellar", (public_key,), cellar=1)
    assert "--host: attic" in maintd(*words, "--identity", key, expect=2).err
    assert not here.path.exists()
    maintd(*words, "--identity", key, "--host", "attic")
    assert held(here) == {"attic"}

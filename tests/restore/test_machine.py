"""restore --all, for a database that is not Hermes's. The end-to-end tests have Hermes's."""

import shutil
from dataclasses import replace

import pytest

from maintd.config import load
from maintd.config.settings import BackupSettings
from tests.support import app, managed, points, remotes
from tests.support.cli import maintd
from tests.support.receiver import Receiver

TEXTS = "SELECT group_concat(text) FROM note"


@pytest.fixture
def lost(make_target, home, tmp_path, monkeypatch):
    """Its path, a moment between its two points, and the command that brings it back."""
    remotes.put_on_path(monkeypatch)
    (path := home / "notes" / "notes.db").parent.mkdir()
    app.script(path, "PRAGMA journal_mode=WAL; CREATE TABLE note (text); INSERT INTO note VALUES ('one')")
    target = replace(make_target(path, backup=BackupSettings(offsite=str(tmp_path / "far" / "laptop"))), name="notes")
    managed.run(target, "backup")
    between = points.capture(target, "INSERT INTO note VALUES ('two')")
    points.capture(target, "INSERT INTO note VALUES ('three')")
    shutil.rmtree(home)
    home.mkdir()
    return path, between, ("restore", "--all", "--from", tmp_path / "far")


def test_it_asks_and_then_brings_back_the_last_point_and_the_earlier_ones(lost, tmp_path):
    path, between, command = lost
    assert str(path) in maintd(*command, expect=2).err
    maintd(*command, "--dry-run")
    assert not path.parent.exists()
    maintd(*command, "--yes")
    assert app.value(path, TEXTS) == "one,two,three"
    shutil.rmtree(tmp_path / "far")
    maintd("restore", "--db", path, "--at", between, "--yes")
    assert app.value(path, TEXTS) == "one,two"


def test_it_takes_a_time_and_keeps_what_it_replaces(lost):
    path, between, command = lost
    maintd(*command, "--at", between, "--yes")
    assert app.value(path, TEXTS) == "one,two"
    app.script(path, "INSERT INTO note VALUES ('new')")
    maintd(*command, "--yes")
    assert app.value(path, TEXTS) == "one,two,three"
    maintd("undo", "--db", path, "--yes")
    assert app.value(path, TEXTS) == "one,two,new"


SETTINGS = """
backup.offsite = "{remote}"
backup.encrypt_to = {keys}
prune.older_than = "never"
alerts.heartbeat_url = "{url}/zqxj$$7731"
metrics.textfile = "{remote}-metrics/maintd.prom"
[[database]]
path = "~/.local/share/notes/db.sqlite3"
name = "my notes"
upkeep = false
stop_command = ["false"]
start_command = ["false"]
backup.keep_last = 3
expire = [{{ table = "note", column = "at", unit = "s", older_than = "9d" }}]
"""


@pytest.fixture
def move_house(home, tmp_path, monkeypatch, configure):
    """Sends a database to a remote, and leaves us as another user. Returns its old settings and the command."""

    def move(*, encrypted):
        remotes.put_on_path(monkeypatch)
        keys = [remotes.age_key(tmp_path / "key")] if encrypted else []
        (path := home / ".local/share/notes/db.sqlite3").parent.mkdir(parents=True)
        app.script(path, "CREATE TABLE note (text, at); INSERT INTO note VALUES ('one', 0)")
        configure(SETTINGS.format(remote=tmp_path / "far", keys=keys, url=receiver.heartbeat_url))
        (target,) = load().targets
        managed.run(target, "backup")
        shutil.rmtree(home)
        for name in ("HERMES_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
            monkeypatch.delenv(name)
        (tmp_path / "new").mkdir()
        monkeypatch.setenv("HOME", str(tmp_path / "new"))
        identity = ("--identity", tmp_path / "key") if encrypted else ()
        return target, ("restore", "--all", "--from", tmp_path / "far", "--yes", *identity)

    with Receiver() as receiver:
        yield move


def test_a_new_user_gets_the_database_with_its_settings(move_house, home, tmp_path):
    old, command = move_house(encrypted=True)
    shutil.rmtree(tmp_path / "far-metrics", ignore_errors=True)
    assert "metrics.textfile was" in maintd(*command).out
    (new,) = load().targets
    assert new.path == tmp_path / "new/.local/share/notes/db.sqlite3" and not home.exists()
    assert app.value(new.path, TEXTS) == "one"
    for setting in ("name", "upkeep", "stop_command", "backup", "prune", "alerts", "expire"):
        assert getattr(new, setting) == getattr(old, setting)
    assert load().prune.older_than_s is None and load().backup.keep_last == 8


def test_secret_settings_need_encryption_and_this_machines_choices_stand(move_house, tmp_path):
    _, command = move_house(encrypted=False)
    assert not any(b"zqxj" in file.read_bytes() for file in (tmp_path / "far").rglob("*") if file.is_file())
    maintd("config", "init", "--db", other := tmp_path / "other.db")
    file = load().file
    file.write_text(file.read_text().replace("keep_weekly = 8", "keep_weekly = 2"))
    assert "Set alerts.heartbeat_url, stop_command, start_command again" in maintd(*command).out
    here, restored = load().targets
    assert (here.path, here.prune.older_than_s, here.backup.offsite) == (other, 60 * managed.DAY, None)
    assert (restored.prune.older_than_s, restored.backup.keep_weekly, restored.backup.keep_last) == (None, 2, 3)


def test_without_its_settings_nothing_is_pruned_and_the_key_stays(move_house, tmp_path):
    old, command = move_house(encrypted=True)
    next((tmp_path / "far").rglob("report.json.age")).write_bytes(b"rot")
    assert "does not have the settings" in maintd(*command).out
    (new,) = load().targets
    assert (new.prune.older_than_s, new.backup.encrypt_to) == (None, old.backup.encrypt_to)


def test_a_rehearsal_writes_only_under_its_folder(move_house, home, tmp_path):
    def outside():
        found = [file for file in tmp_path.rglob("*") if not file.is_relative_to(trial) and "rclone" not in file.parts]
        return {file: file.read_bytes() for file in found if file.is_file()}

    old, command = move_house(encrypted=True)
    trial = tmp_path / "trial"
    before = outside()
    maintd(*command, "--to", trial, "--dry-run")
    assert not trial.exists()
    maintd(*command, "--to", trial)
    assert app.value(trial / old.path.relative_to("/"), TEXTS) == "one"
    assert outside() == before and not home.exists() and len(list(trial.iterdir())) == 1
    assert "not an empty folder" in maintd(*command, "--to", trial, expect=2).err

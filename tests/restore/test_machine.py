"""restore --all, for a database that is not Hermes's. The end-to-end tests have Hermes's."""

import shutil
from dataclasses import replace

import pytest

from maintd.config.settings import BackupSettings
from tests.support import app, managed, points, remotes
from tests.support.cli import maintd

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
    assert "memories" not in maintd(*command, "--yes").out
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

"""A home and a remote in the first format of the repository. Never regenerate the archive: add one.

The shop, in /home/example, got a snapshot, was pruned and captured, lost most of its orders, and was captured again.
"""

import json
import shutil
import tarfile
from pathlib import Path

import msgspec
import pytest

from maintd import config
from maintd.repository import notes, pins
from tests.compatibility.releases import KEY
from tests.support import app, copies, remotes
from tests.support.cli import maintd

ORDERS = "SELECT count(*), max(id) FROM orders"


@pytest.fixture
def remote(tmp_path, home, monkeypatch):
    remotes.put_on_path(monkeypatch)
    with tarfile.open(Path(__file__).with_name("repository-1.tar.gz")) as sample:
        sample.extractall(tmp_path, filter="data")
    file = home / ".config/maintd/config.toml"
    file.write_text(file.read_text().replace("/home/example", str(home)).replace("/srv/example", str(tmp_path)))
    return tmp_path / "remote"


def test_its_identity_its_notes_and_the_log_of_what_was_sent_are_read(remote, tmp_path):
    maintd("restore", "first", "--to", tmp_path / "first.db")
    assert app.sql(tmp_path / "first.db", ORDERS) == [(1200, 1200)]
    repository = copies.repository(config.load().targets[0])
    assert repository.identity.id == "d4501372ec30" and not repository.notes().lost
    (pin,) = pins.deletions(repository).values()
    assert list(map(str, pin.falls)) == ["orders fell from 1,200 rows to 100"]
    assert maintd("backups", "verify", "--offsite", "--json").jobs["verify"]["figures"]["offsite_read"] == 5


def test_notes_with_every_field_are_read_whole(tmp_path):
    sample = shutil.copy(Path(__file__).with_name("notes-1.json"), tmp_path / notes.FILE)
    assert json.loads(msgspec.json.encode(notes.read(tmp_path))) == json.loads(sample.read_text())


def test_its_remote_restores_on_a_new_machine(remote, home):
    shutil.rmtree(home)
    home.mkdir()
    maintd("restore", "--all", "--from", remote, "--identity", KEY, "--yes")
    assert app.sql(home / "shop/shop.db", ORDERS) == [(101, 5000)]
    maintd("restore", "--session", "visits:1")
    assert app.sql(home / "shop/shop.db", "SELECT id FROM visits") == [(1,), (2,)]

"""All that each release stored comes back after the upgrade, here and on a new machine."""

import shutil

import pytest

from maintd import config
from maintd.repository import pins
from tests.compatibility import releases
from tests.compatibility.releases import KEY, RELEASES
from tests.support import app, copies, managed, remotes
from tests.support.cli import maintd

TEXTS = "SELECT content FROM messages ORDER BY id"
PAGES = [("tides",), ("charts",)]


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def remote(release, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    return releases.unpack(release, tmp_path)[1]


def messages(release):
    last = {"a88d04a": "a secret", "0cb4439": "only in a point"}[release]
    return [("a new harbour",), (last,)]


def test_the_first_run_moves_every_copy_and_every_row_comes_back(release, remote, home, tmp_path):
    before = releases.stored(home)
    listed = maintd("backups", "list", "--local", "--json").json["backups"]
    assert len(listed) == 6 and releases.old_layout(home), "reading finds them where they are, and moves nothing"

    hermes, shop, wiki = targets = config.load().targets
    for target in targets:
        managed.check(target)
    assert releases.stored(home) == before and releases.old_layout(home) == []
    assert copies.folder(hermes).parent == home / ".local/share/maintd"
    assert copies.folder(shop) != copies.folder(wiki)

    shutil.rmtree(home / ".hermes")
    maintd("restore", "--db", hermes.path)
    assert app.sql(hermes.path, TEXTS) == messages(release)
    maintd("restore", "--session", "pruned", "--db", hermes.path)
    assert ("an old lighthouse",) in app.sql(hermes.path, TEXTS)
    maintd("restore", copies.backups(shop)[-1].name, "--to", tmp_path / "shop.db")
    assert app.value(tmp_path / "shop.db", "SELECT count(*) FROM orders") == 1200
    maintd("undo", "--db", "wiki", "--yes")
    assert app.sql(wiki.path, "SELECT * FROM pages") == [*PAGES, ("only in a raw copy",)]


@pytest.mark.parametrize("release", ["0cb4439"])
def test_the_marks_become_notes(remote):
    hermes, shop, _ = config.load().targets
    for target in (hermes, shop):
        managed.check(target, quick=True)
    (pin,) = pins.deletions(copies.repository(shop)).values()
    assert list(map(str, pin.falls)) == ["orders fell from 1,200 rows to 100"]
    noted, first = copies.repository(hermes).notes(), copies.backups(hermes)[-1]
    assert noted.forgotten == {"leak": ["leak"]}
    assert noted.of(first.key).rewritten == first.manifest.sha256 and noted.of(first.key).gone["sessions"] == 1


def test_an_old_remote_restores_on_a_new_machine(release, remote, home):
    shutil.rmtree(home)
    home.mkdir()
    store = home / ".hermes/state.db"
    maintd("restore", "--from", remote, "--db", store, "--identity", KEY)
    assert app.sql(store, TEXTS) == messages(release)
    maintd("restore", "--session", "pruned", "--from", remote, "--db", store, "--identity", KEY)
    assert ("an old lighthouse",) in app.sql(store, TEXTS)
    maintd("restore", "--from", remote, "--db", home / "wiki.db")
    assert app.sql(home / "wiki.db", "SELECT * FROM pages") == PAGES


def test_what_was_sent_moves_to_the_new_folder_once_it_has_arrived_there(release, remote, home):
    hermes = config.load().targets[0]
    managed.run(hermes, "backup")
    assert [file for file in (remote / "hermes").rglob("*") if file.is_file()] == []
    shutil.rmtree(home)
    home.mkdir()
    maintd("restore", "--from", remote, "--db", hermes.path, "--identity", KEY)
    maintd("restore", "--session", "pruned", "--from", remote, "--db", hermes.path, "--identity", KEY)
    assert set(app.sql(hermes.path, TEXTS)) == {("an old lighthouse",), *messages(release)}


@pytest.mark.parametrize("release", ["0cb4439"])
def test_copies_that_were_linked_elsewhere_stay_there(remote, home, tmp_path):
    (home / ".hermes/backups").rename(tmp_path / "second-disk")
    (home / ".hermes/backups").symlink_to(tmp_path / "second-disk")
    hermes = config.load().targets[0]
    managed.check(hermes, quick=True)
    assert copies.folder(hermes).resolve().is_relative_to(tmp_path / "second-disk")
    assert [copy.path.parent for copy in copies.backups(hermes)] == [copies.folder(hermes)] * 2

"""A copy belongs to one repository, and that to one database, wherever the database goes."""

import os
import shutil
import socket
from dataclasses import replace

import pytest

from maintd import config, runner
from maintd.base import mounts
from maintd.config.settings import BackupSettings
from maintd.control import Control
from maintd.repository import identity
from maintd.sqlite import raw
from tests.support import app, copies, managed, points

FEW = {"keep_last": 1, "keep_weekly": 0}


@pytest.fixture
def make(tmp_path, make_target):
    """Each has rows of its own."""

    def make(folder, **backup):
        (tmp_path / folder).mkdir()
        app.script(path := tmp_path / folder / "app.db", points.NOTES)
        return make_target(path, backup=BackupSettings(**backup))

    return make


@pytest.fixture(params=["default", "backup.dir"])
def place(request, tmp_path):
    return {"dir": tmp_path / "safe"} if request.param == "backup.dir" else {}


def back_up(target, times=1):
    for _ in range(times):
        managed.run(target, "backup")


def listed(target):
    """The folder that each good backup was made from."""
    return [copy.manifest.source.split("/")[-2] for copy in copies.backups(target) if copy.good]


def at(target, folder):
    return replace(target, path=folder / target.path.name)


def test_two_lost_databases_of_one_name_each_find_their_own(make, place, tmp_path):
    work, private = make("work", **place), make("private", **place)
    back_up(private, 2)
    back_up(work)
    for folder in (work.path.parent, private.path.parent, work.state_home):
        shutil.rmtree(folder)
    assert (listed(work), listed(private)) == (["work"], ["private"] * 2)
    assert listed(at(work, tmp_path / "new")) == []


@pytest.mark.parametrize("how", ["renamed", "to another disk"])
def test_a_database_that_moved_keeps_its_copies_and_goes_on_with_them(make, place, tmp_path, how):
    old = make("app", **place, keep_last=2, keep_weekly=0)
    back_up(old, 2)
    before = points.capture(old)
    if how == "renamed":
        old.path.parent.rename(tmp_path / "moved")
    else:
        shutil.copytree(old.path.parent, tmp_path / "moved")
        shutil.rmtree(old.path.parent)
    moved = at(old, tmp_path / "moved")
    points.capture(moved, "DELETE FROM notes WHERE id > 490")
    back_up(moved)
    assert listed(moved) == ["moved", "app"]
    points.restore(moved, at=before, to=tmp_path / "then.db")
    assert app.value(tmp_path / "then.db", "SELECT count(*) FROM notes") == 500


def test_a_copied_folder_is_a_new_database(make, place, tmp_path):
    back_up(original := make("app", **place))
    back_up(copied := at(original, shutil.copytree(original.path.parent, tmp_path / "copied")))
    assert (listed(original), listed(copied)) == (["app"], ["copied"])


def test_a_new_database_does_not_get_the_copies_of_a_deleted_one(make, place):
    back_up(deleted := make("deleted", **place))
    shutil.rmtree(deleted.path.parent)
    back_up(new := make("new", **place))
    assert (listed(deleted), listed(new)) == (["deleted"], ["new"])


def test_nor_does_a_young_one_that_has_only_the_applications_default_rows_in_common(make):
    deleted, new = make("deleted"), make("new")
    for target in (deleted, new):
        app.script(target.path, "DELETE FROM notes WHERE id > 2; CREATE TABLE roles AS VALUES (1), (2), (3)")
    back_up(deleted)
    shutil.rmtree(deleted.path.parent)
    back_up(new)
    assert (listed(deleted), listed(new)) == (["deleted"], ["new"])


def test_folders_that_link_to_one_place_keep_their_copies_there_and_rotate_only_their_own(make, tmp_path):
    work, private = make("work", **FEW), make("private", **FEW)
    (tmp_path / "disk").mkdir()
    for target in (work, private):
        (target.path.parent / "backups").symlink_to(tmp_path / "disk")
    back_up(work)
    back_up(private, 2)
    assert (listed(work), listed(private)) == (["work"], ["private"])
    assert len(list((tmp_path / "disk").rglob("*.db.zst"))) == 2


def test_a_backup_that_is_put_in_by_hand_is_never_chosen_or_removed(make):
    work, private = make("work", **FEW), make("private")
    back_up(work)
    back_up(private, 3)
    stranger = shutil.copy(copies.newest(private).path, copies.folder(work))
    back_up(work)
    assert listed(work) == ["work"] and os.path.exists(stranger)  # noqa: PTH110


def test_another_machine_with_the_same_path_has_a_repository_of_its_own(make, tmp_path, monkeypatch):
    target, theirs = make("app", dir=tmp_path / "share", **FEW), make("theirs")

    def on(host, state):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        back_up(replace(target, state_home=tmp_path / state))
        return len(list((tmp_path / "share").rglob("*.db.zst")))

    assert (on("one", "state"), on("renamed", "state")) == (1, 1)
    raw.remove(target.path)
    theirs.path.rename(target.path)
    assert on("two", "their-state") == 2


def test_the_copies_under_an_earlier_backup_dir_are_read_and_never_rotated(make, tmp_path):
    first = make("app", dir=tmp_path / "first", **FEW)
    back_up(first)
    second = replace(first, backup=replace(first.backup, dir=tmp_path / "second"))
    back_up(second, 2)
    shutil.rmtree(second.state_home)
    assert [(copy.serial, bool(copy.inherited)) for copy in copies.backups(second)] == [(3, False), (1, True)]


def test_a_repository_whose_identity_has_rotted_is_still_the_databases(make):
    back_up(target := make("app"))
    (copies.folder(target) / identity.FILE).write_bytes(b"rot")
    back_up(target)
    assert listed(target) == ["app", "app"] and identity.read(copies.folder(target))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_uses_the_owners_repository(make, tmp_path, monkeypatch):
    target, owners_home = make("app"), tmp_path / "owner"
    owners_home.mkdir()
    for path in (target.path, target.path.parent, owners_home):
        os.chown(path, 4242, 4242)
    monkeypatch.setattr(identity.pwd, "getpwuid", lambda uid: type("Entry", (), {"pw_dir": owners_home}))
    back_up(target)
    as_owner = replace(target, state_home=owners_home / "state", data_home=owners_home / ".local/share/maintd")
    assert listed(as_owner) == ["app"] and copies.folder(target).stat().st_uid == 4242


def test_in_a_containers_own_layer_they_stay_beside_the_database_and_out_of_git(make, monkeypatch, tmp_path):
    target = make("volume")
    monkeypatch.setattr(identity, "_on_one_disk", lambda *_: False)
    monkeypatch.setattr(mounts, "table", lambda: f"overlay / overlay rw\n/dev/vdb {target.path.parent} ext4 rw\n")
    assert "would not outlast this container" in managed.run(target, "backup")["backup"].summary
    assert (copies.folder(target) / ".gitignore").read_text() == "*\n"
    moved = at(target, target.path.parent.rename(tmp_path / "mounted-elsewhere"))
    moved.path.unlink()
    points.restore(moved)
    assert app.value(moved.path, "SELECT count(*) FROM notes") == 500


def test_a_name_stays_with_its_database(make, configure):
    shop, blog = make("shop"), make("blog")
    configure(f'[[database]]\npath = "{shop.path}"')
    (first,) = config.load().targets
    back_up(first)
    configure(f'[[database]]\npath = "{blog.path}"\n[[database]]\npath = "{shop.path}"')
    names = {target.path: target.name for target in config.load().targets}
    assert names[shop.path] == first.name != names[blog.path]


def test_reading_the_past_does_not_wait_for_a_run(make):
    back_up(target := make("app"))
    found = []

    def read():
        found.append(runner.consult(target, Control(), lambda v: v.repository.pick("latest", v.scratch("db")).copy))

    managed.run(target, "backup", control=managed.At("compressing", read))
    assert [copy.serial for copy in found] == [1]

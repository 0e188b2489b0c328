"""A copy belongs to one database."""

import shutil
import socket

from maintd.config.settings import BackupSettings
from maintd.repository import catalog
from maintd.sqlite import raw
from tests.support import managed


def back_up(target, times=1):
    for _ in range(times):
        managed.run(target, "backup")


def listed(target):
    """The folder that each copy was made from, and whether it may be rotated away."""
    return [(copy.manifest.source.split("/")[-2], copy.ours) for copy in catalog.backups(target)]


def test_two_lost_databases_of_one_name_each_find_their_own(make_notes, make_target, tmp_path):
    shared = BackupSettings(dir=tmp_path / "safe")
    work, private = (make_target(make_notes(folder=name), backup=shared) for name in ("work", "private"))
    back_up(private, 2)
    back_up(work)
    for target in (work, private):
        raw.remove(target.path)
    assert (listed(work), listed(private)) == ([("work", True)], [("private", True)] * 2)
    assert listed(make_target(tmp_path / "new" / "app.db", backup=shared)) == []


def test_folders_that_link_to_one_place_rotate_only_their_own(make_notes, make_target, tmp_path):
    few = BackupSettings(keep_last=1, keep_weekly=0)
    work, private = (make_target(make_notes(folder=name), backup=few) for name in ("work", "private"))
    back_up(work)
    (private.path.parent / "backups").symlink_to(work.path.parent / "backups")
    back_up(private, 2)
    back_up(work)
    assert (listed(work), listed(private)) == ([("work", True)], [("private", True)])


def test_the_default_folder_goes_with_a_database_that_is_copied(notes, make_target, tmp_path):
    back_up(make_target(notes))
    copied = shutil.copytree(notes.parent, tmp_path / "copied")
    assert listed(make_target(copied / notes.name)) == [("app", True)]


def test_a_backup_that_is_put_into_the_default_folder_stays_its_own_databases(make_notes, make_target):
    work, private = (make_target(make_notes(folder=name)) for name in ("work", "private"))
    back_up(work)
    back_up(private, 2)
    shutil.copy(catalog.newest_good(private).path, work.backup_dir)
    assert listed(work) == [("work", True)]
    shutil.rmtree(private.path.parent)
    assert listed(work) == [("work", True)]


def test_a_database_that_moved_can_restore_its_old_copies_and_never_rotates_them(notes, make_target, tmp_path):
    shared = BackupSettings(dir=tmp_path / "safe", keep_last=1, keep_weekly=0)
    back_up(make_target(notes, backup=shared))
    moved = make_target(notes.parent.rename(tmp_path / "moved") / notes.name, backup=shared)
    assert listed(moved) == [("app", False)]
    back_up(moved, 2)
    assert listed(moved) == [("moved", True), ("app", False)]


def test_another_machine_is_told_from_a_new_host_name(make_notes, make_target, tmp_path, monkeypatch):
    notes, theirs = make_notes(), make_notes(folder="theirs")
    target = make_target(notes, backup=BackupSettings(dir=tmp_path / "safe", keep_last=1, keep_weekly=0))

    def on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        back_up(target)
        return sorted(catalog.read_manifest(file).host for file in target.backup_dir.glob("*.zst"))

    assert (on("one"), on("renamed")) == (["one"], ["renamed"])
    raw.remove(notes)
    theirs.rename(notes)
    assert on("two") == ["renamed", "two"]

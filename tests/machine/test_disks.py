"""Disks that are absent, full, read-only or short of a feature, and users other than the owner."""

import errno
import fcntl
import os
import shutil
import stat
import sys
from dataclasses import replace

import pytest

from maintd.base import files
from maintd.config.settings import BackupSettings
from maintd.sqlite import access, raw
from tests.support import app, copies, managed, tools
from tests.support.cli import maintd
from tests.support.points import restore
from tests.support.situations import more_notes

OWNER, GROUP = 4001, 4000
COUNT = "SELECT count(*) FROM notes"


def fill_up(disk, leaving):
    (disk / "other files").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))


@pytest.fixture
def root():
    if os.geteuid():
        tools.unavailable("giving files to other users takes root")


def test_nothing_is_written_to_a_bare_mount_point(notes, container, tmp_path, configure, make_target):
    point = tmp_path / "usb"
    container.disk(point, "100m")
    configure(f'backup.dir = "{point}/copies"')
    container.maintd("run-now", "backup", "--db", notes)
    target = make_target(notes, backup=BackupSettings(dir=point / "copies"))
    results = managed.run(target, expect=1)
    assert (list(results), list(point.iterdir())) == (["backup", "checkpoint", "truncate"], [])
    assert f"not mounted at {point}" in results["backup"].summary
    managed.run(replace(target, backup=replace(target.backup, offsite=str(tmp_path / "far"))), "offsite", expect=1)
    for words in ("backups list", "archive list", "find absent"):  # none may say that there is nothing
        said = maintd(*words.split(), "--db", notes, expect=1)
        assert f"not mounted at {point}" in said.out + said.err
    managed.run(make_target(notes, backup=BackupSettings(dir=tmp_path / "new")), "backup")


def test_a_nearly_full_disk_is_backed_up_elsewhere_pruned_and_shrunk(make_notes, container, tmp_path, configure):
    made = make_notes(first="PRAGMA auto_vacuum=INCREMENTAL")
    app.script(made, more_notes(2000, 3000) + "ALTER TABLE notes ADD at; UPDATE notes SET at = iif(id > 500, 1e9, 4e9)")
    disk = container.disk(tmp_path / "data", "20m")
    shutil.copy(made, disk)
    fill_up(disk, leaving=7_000_000)
    configure(f"""
        backup.dir = "{tmp_path}/roomy"
        [[database]]
        path = "{tmp_path}/data/app.db"
        expire = [{{table = "notes", column = "at", unit = "s", older_than = "30d"}}]
    """)
    container.maintd("run-now")
    assert raw.total_bytes(disk / "app.db") < 1_000_000
    assert [file.name for file in (tmp_path / "roomy").glob(".*work")] == []


def test_a_read_only_folder_is_backed_up_while_the_application_is_stopped(notes, container, tmp_path, configure):
    view = container.bind(notes.parent, tmp_path / "view", "-o", "ro") / notes.name
    configure(f'backup.dir = "{tmp_path}/copies"')
    assert "read-only" in container.maintd("run-now", "backup", "--db", view).out
    container.maintd("restore", "--db", view, "--to", tmp_path / "back.db")
    assert app.value(tmp_path / "back.db", COUNT) == 500


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for flock is Linux's")
@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.ENOSYS, errno.EINVAL])
def test_a_share_may_lack_links_owners_folder_syncs_and_flock(notes, make_target, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    fsync = os.fsync
    for name in ("link", "fchown", "lchown", "chmod", "fchmod"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: (refuse if stat.S_ISDIR(os.fstat(file).st_mode) else fsync)(file))
    managed.run(make_target(notes), "backup")
    raw.remove(notes)
    restore(make_target(notes))
    assert app.value(notes, COUNT) == 500

    lock = files.try_lock(notes.with_name("lock"))
    assert lock is not None and files.try_lock(notes.with_name("lock")) is None
    os.close(lock)
    with pytest.raises(FileExistsError):
        files.link_new(notes.with_name("lock"), notes)


def test_another_user_makes_no_files_that_lock_the_owner_out(notes, make_target, monkeypatch, root):
    os.chown(notes, OWNER, GROUP)
    notes.chmod(0o664)
    monkeypatch.setattr(os, "geteuid", lambda: OWNER + 1)
    monkeypatch.setattr(os, "getegid", lambda: OWNER + 1)
    results = managed.run(make_target(notes), "backup", "vacuum", expect=1)
    assert results["backup"].status == "ok" and "lock its owner out" in results["vacuum"].summary
    assert not any(raw.sidecar(notes, suffix).exists() for suffix in raw.SIDECARS)

    os.chown(notes.parent, 0, GROUP)
    notes.parent.chmod(0o2775)
    assert access.against_opening(notes) is None


def test_what_root_restores_belongs_to_the_owner_of_the_backups(notes, make_target, tmp_path, root):
    target = make_target(notes, backup=BackupSettings(dir=tmp_path / "copies"))
    os.chown(notes, OWNER, GROUP)
    managed.run(target, "backup")
    assert copies.newest(target).path.stat().st_uid == OWNER
    shutil.rmtree(notes.parent)
    restore(target)
    assert [(place.stat().st_uid, place.stat().st_gid) for place in (notes, notes.parent)] == [(OWNER, GROUP)] * 2

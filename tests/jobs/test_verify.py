"""Copies rot on either side, and verification finds it, says so, and heals what has a good twin."""

import errno
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest

from maintd import runner
from maintd.config.settings import BackupSettings, ExpireRule, Schedule
from maintd.control import Control
from maintd.daemon.child import Child
from maintd.daemon.schedule import VERIFY
from maintd.errors import BadCopyError
from maintd.jobs import verify as verifying
from maintd.report import history
from maintd.repository import container
from maintd.restore import new_machine, origins
from tests.support import app, copies, managed, remotes
from tests.support.cli import maintd

PUBLIC_KEY = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"


@pytest.fixture
def far(tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    return tmp_path / "far"


@pytest.fixture
def keys():
    return ()


@pytest.fixture
def notes(tmp_path, make_target, far, keys):
    """With a backup, an archive and a chain of points on each side."""
    path = tmp_path / "app.db"
    app.script(path, "PRAGMA journal_mode=WAL; CREATE TABLE notes (id INTEGER PRIMARY KEY, at)")
    app.script(path, "INSERT INTO notes (at) VALUES (1700000000), (strftime('%s', 'now') + 0)")
    target = make_target(
        path,
        backup=BackupSettings(offsite=str(far), encrypt_to=keys),
        schedule=Schedule(backup=None, maintain=None),
        expire=(ExpireRule("notes", "at", "s", managed.DAY),),
    )
    assert runner.run(target, Control(), "capture").exit_code == 0
    managed.run(target, "prune")
    return target


def verify(target, expect=0, *, offsite=True, heal=False, drill=False):
    work = partial(verifying.run, offsite=offsite, heal=heal, drill=drill)
    return managed.attend(target, work, expect=expect, command="verify")


def stored(folder):
    return {
        file: file.read_bytes()
        for pattern in ("*.db.zst", "*.points", "*.db.zst.age", "*.points.age")
        for file in folder.rglob(pattern)
    }


def rot(*files):
    for file in files:
        data = bytearray(file.read_bytes())
        data[60] ^= 0xFF
        file.write_bytes(data)


def problems(target):
    return history.db_status(target).problems


def test_what_rots_here_is_healed_from_off_site(notes):
    good = stored(copies.folder(notes))
    assert len(good) == 3
    rot(*good)
    copies.backups(notes, "archive")[0].path.write_bytes(b"not even a manifest")
    assert len(verify(notes, 1, offsite=False).figures["bad"]) == 3
    assert problems(notes) == ["bad_copy"]
    assert len(verify(notes, offsite=False, heal=True).figures["healed"]) == 3
    assert stored(copies.folder(notes)) == good and problems(notes) == []


@pytest.mark.parametrize("keys", [(), (PUBLIC_KEY,)], ids=["plain", "encrypted"])
def test_what_rots_or_goes_off_site_is_sent_again_by_the_daemon(notes, far):
    lost, *others = sorted(stored(far))
    rot(*others)
    lost.unlink()
    rotten = stored(far)
    assert len(verify(notes, 1).figures["offsite_bad"]) == 3
    verify(notes, offsite=False)
    assert stored(far) == rotten and problems(notes) == ["bad_copy:verify_offsite"]

    (result,) = Child(notes, VERIFY).result().jobs
    assert len(result.figures["healed_offsite"]) == 3 and "drill" in result.figures
    assert problems(notes) == [] and history.db_status(notes).jobs["verify"].last_ok_at
    assert verify(notes).figures["offsite_read"] == 3


def test_a_copy_that_is_bad_on_both_sides_is_left_as_it_is(notes, far):
    rot(copies.backups(notes, "archive")[0].path, *far.rglob("archives/*.db.zst"))
    before = stored(copies.folder(notes)) | stored(far)
    assert "no good copy of it on the other side" in verify(notes, 1, heal=True).summary
    assert before.items() <= (stored(copies.folder(notes)) | stored(far)).items()


def test_another_copy_under_the_same_name_heals_nothing(notes, far):
    first = copies.newest(notes).path
    managed.run(replace(notes, backup=BackupSettings()), "backup")
    next(far.rglob(first.name)).write_bytes(copies.newest(notes).path.read_bytes())
    rot(first)
    assert verify(notes, 1, offsite=False, heal=True).figures["healed"] == []


def test_points_that_only_the_remote_has_are_read(notes, far):
    (chain,) = copies.point_log(notes).chains()
    chain.path.rename(chain.path.with_name("elsewhere"))
    rot(*far.rglob("*.points"))
    assert verify(notes, 1).figures["offsite_bad"] == [chain.path.name]


def test_a_copy_that_the_disk_will_not_give_is_heard_of_and_hides_no_other(notes, monkeypatch):
    backup, unpack = copies.newest(notes).path, container.unpack

    def failing(path, *rest):
        if path == backup:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return unpack(path, *rest)

    monkeypatch.setattr(container, "unpack", failing)
    verify(notes, 1, offsite=False, drill=True)
    assert problems(notes) == ["bad_copy:verify", "bad_copy:verify_drill"]
    rot(copies.backups(notes, "archive")[0].path)
    assert len(verify(notes, 1, offsite=False).figures["bad"]) == 2
    assert copies.newest(notes).path == backup  # it may read tomorrow, and rotation removes what is marked bad


def test_the_loss_of_an_archive_that_only_the_remote_had_is_told(notes, far):
    copies.backups(notes, "archive")[0].path.unlink()
    verify(notes)
    next(far.rglob("archives/*.db.zst")).unlink()
    assert "archives/" in verify(notes, 1, heal=True).summary
    assert problems(notes) == ["bad_copy:verify_offsite"]
    verify(notes)


def test_healing_an_earlier_installations_copy_gives_no_right_to_rotate_it(notes, far):
    (earlier,) = far.iterdir()
    for folder in (notes.data_home, notes.state_home):
        shutil.rmtree(folder)
    managed.attend(notes, partial(new_machine.bring_back, yes=True), command="restore")
    rot(archive := next(earlier.glob("archives/*")))
    assert len(verify(notes, heal=True).figures["healed_offsite"]) == 1
    assert archive.read_bytes() == copies.backups(notes, "archive")[0].path.read_bytes()
    assert not [place for place in copies.repository(notes).mirror.log.entries if place.startswith(earlier.name)]


def test_archives_are_checked_where_there_are_points_and_no_backup(notes):
    copies.newest(notes).path.unlink()
    verify(notes, offsite=False)
    rot(copies.backups(notes, "archive")[0].path)
    assert len(verify(notes, 1, offsite=False).figures["bad"]) == 1


def test_a_remote_out_of_reach_fails_the_scrub_but_not_its_local_part(notes):
    result = verify(replace(notes, backup=BackupSettings(offsite="nowhere:x")), 1)
    assert result.figures["bad"] == {} and result.figures["unfinished"]


def test_the_drill_builds_the_search_indexes_and_its_failure_is_heard_of(make_store, make_target, monkeypatch):
    target = make_target(make_store(sessions=12, messages=60))
    unpacked = managed.run(target, "backup")["backup"].figures["plain_bytes"]
    assert verify(target, drill=True).figures["drill_bytes"] > unpacked

    def fail(*_, **__):
        raise BadCopyError("The new store fails its check.")

    monkeypatch.setattr(origins, "make_whole", fail)
    verify(target, 1, drill=True)
    assert problems(target) == ["bad_copy:verify_drill"]


def test_the_list_says_whose_each_backup_is_what_it_holds_and_why_it_is_kept(make_store, make_target):
    target = make_target(make_store(sessions=12, messages=60))
    counts = [managed.run(target, "backup")["backup"].figures for _ in range(2)][-1]
    listed = maintd("backups", "list", "--json").json["backups"]
    assert [copy["kept_as"] for copy in listed] == ["newest", "last"]
    assert listed[0]["host"] == copies.newest(target).manifest.host
    assert f"{counts['sessions']} sessions, {counts['messages']} messages" in maintd("backups", "list").out

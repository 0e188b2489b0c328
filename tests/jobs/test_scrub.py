"""Copies rot on either side, and the scrub finds it, says so, and heals what has a good twin."""

import errno
import os
from dataclasses import replace

import pytest

from maintd import runner
from maintd.config.settings import BackupSettings, ExpireRule, Schedule
from maintd.control import Control
from maintd.daemon.child import Child
from maintd.daemon.schedule import VERIFY
from maintd.errors import BadCopyError
from maintd.jobs import capture
from maintd.jobs import verify as scrub
from maintd.report import history
from maintd.repository import catalog, container, offsite_points, timeline
from maintd.repository.offsite_ledger import Ledger
from maintd.restore import origins
from tests.support import app, managed, remotes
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
    assert runner.beside(target, Control(), "capture", capture.run).exit_code == 0
    managed.run(target, "prune")
    return target


def verify(target, expect=0, *, offsite=True, heal=False, drill=False):
    return managed.attend(
        target, scrub.begin(target, Control(), offsite=offsite, heal=heal, drill=drill), expect=expect
    )


def stored(folder):
    return {file: file.read_bytes() for pattern in ("*.db.zst", "*.points", "*.age") for file in folder.rglob(pattern)}


def rot(*files):
    for file in files:
        data = bytearray(file.read_bytes())
        data[60] ^= 0xFF
        file.write_bytes(data)


def problems(target):
    return history.db_status(target).problems


def test_what_rots_here_is_healed_from_off_site(notes):
    good = stored(notes.backup_dir)
    assert len(good) == 3
    rot(*good)
    catalog.backups(notes, "archive")[0].path.write_bytes(b"not even a manifest")
    assert len(verify(notes, 1, offsite=False).figures["bad"]) == 3
    assert problems(notes) == ["bad_copy"]
    assert len(verify(notes, offsite=False, heal=True).figures["healed"]) == 3
    assert stored(notes.backup_dir) == good and problems(notes) == []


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
    rot(catalog.backups(notes, "archive")[0].path, *far.rglob("archives/*.db.zst"))
    before = stored(notes.backup_dir) | stored(far)
    assert "no good copy of it on the other side" in verify(notes, 1, heal=True).summary
    assert before.items() <= (stored(notes.backup_dir) | stored(far)).items()


def test_another_copy_under_the_same_name_heals_nothing(notes, far):
    first = catalog.newest_good(notes).path
    managed.run(replace(notes, backup=BackupSettings()), "backup")
    next(far.rglob(first.name)).write_bytes(catalog.newest_good(notes).path.read_bytes())
    rot(first)
    assert verify(notes, 1, offsite=False, heal=True).figures["healed"] == []


def test_points_that_only_the_remote_has_are_read(notes, far):
    (chain,) = timeline.log_of(notes).chains()
    chain.path.rename(chain.path.with_name("elsewhere"))
    rot(*far.rglob("*.points"))
    assert verify(notes, 1).figures["offsite_bad"] == [offsite_points.chains(notes, Control())[0].path.name]


def test_a_copy_that_the_disk_will_not_give_is_heard_of_and_hides_no_other(notes, monkeypatch):
    backup, unpack = catalog.newest_good(notes).path, container.unpack

    def failing(path, *rest):
        if path == backup:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return unpack(path, *rest)

    monkeypatch.setattr(container, "unpack", failing)
    verify(notes, 1, offsite=False, drill=True)
    assert problems(notes) == ["bad_copy:verify", "bad_copy:verify_drill"]
    rot(catalog.backups(notes, "archive")[0].path)
    assert len(verify(notes, 1, offsite=False).figures["bad"]) == 2
    assert catalog.newest_good(notes).path == backup  # it may read tomorrow, and rotation removes what is marked bad


def test_the_loss_of_an_archive_that_only_the_remote_had_is_told(notes, far):
    catalog.backups(notes, "archive")[0].remove()
    verify(notes)
    next(far.rglob("archives/*.db.zst")).unlink()
    assert "archives/" in verify(notes, 1, heal=True).summary
    assert problems(notes) == ["bad_copy:verify_offsite"]
    verify(notes)


def test_healing_an_earlier_installations_copy_gives_no_right_to_rotate_it(notes, far):
    ledger = Ledger(notes)
    for place in list(ledger.sizes):
        ledger.drop(place)
    rot(*far.rglob("*.db.zst"))
    moved = replace(notes, path=notes.path.rename(notes.path.with_name("moved.db")))
    assert len(verify(moved, heal=True).figures["healed_offsite"]) == 2
    assert Ledger(moved).sizes == {}


def test_archives_are_checked_where_there_are_points_and_no_backup(notes):
    catalog.newest_good(notes).remove()
    verify(notes, offsite=False)
    rot(catalog.backups(notes, "archive")[0].path)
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
    assert listed[0]["host"] == catalog.newest_good(target).manifest.host
    assert f"{counts['sessions']} sessions, {counts['messages']} messages" in maintd("backups", "list").out

"""Backups and points are one history: a time means the newest state at or before it, in any good copy."""

import shutil
from dataclasses import replace
from datetime import timedelta

import pytest
from freezegun import freeze_time

from maintd.base.clock import now
from maintd.config.settings import BackupSettings
from tests.support import app, copies, managed, points, remotes
from tests.support.cli import maintd

ADD = "INSERT INTO notes (body) VALUES ('more')"


@pytest.fixture
def notes(tmp_path, make_target):
    (tmp_path / "app").mkdir()
    app.script(path := tmp_path / "app" / "app.db", points.NOTES)
    return make_target(path)


def back_up(target):
    app.script(target.path, ADD)
    managed.run(target, "backup")
    return now().isoformat()


def added(target, at=None):
    """How many rows the copy for that time has gained."""
    out = target.path.with_name(f"{now().timestamp()}.db")
    points.restore(target, at=at, to=out)
    return app.value(out, "SELECT count(*) FROM notes") - 500


def rot(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("where", ["here", "only off-site"])
def test_each_time_gets_whichever_kind_is_nearer(notes, tmp_path, monkeypatch, where):
    remotes.put_on_path(monkeypatch)
    notes = replace(notes, backup=BackupSettings(offsite=None if where == "here" else str(tmp_path / "far")))
    times = [back_up(notes), points.capture(notes, ADD), back_up(notes), points.capture(notes, ADD), back_up(notes)]
    if where != "here":
        shutil.rmtree(notes.data_home)
    assert [added(notes, at) for at in (*times, None)] == [1, 2, 3, 4, 5, 5]


def test_a_time_before_the_first_copy_is_refused_with_what_there_is(notes):
    before = now().isoformat()
    back_up(notes)
    assert "They are kept from" in points.restore(notes, at=before, expect=2).summary


@pytest.mark.parametrize("days", [400, -400])
def test_a_backup_under_a_wrong_clock_keeps_its_place(notes, days):
    points.capture(notes)
    with freeze_time(now() + timedelta(days=days)):
        back_up(notes)
    assert added(notes) == 1
    points.capture(notes, ADD)
    assert added(notes) == 2


def test_points_are_found_by_their_time_after_a_clock_that_was_ahead_is_put_right(notes):
    back_up(notes)
    with freeze_time(now() + timedelta(days=400)):
        points.capture(notes)
    at = points.capture(notes, ADD)
    points.capture(notes, ADD)
    assert added(notes, at) == 2


def test_a_backup_from_before_the_first_point_stays_before_it_when_the_clock_goes_back(notes):
    with freeze_time(now() + timedelta(days=2)):
        back_up(notes)
    points.capture(notes, ADD)
    assert added(notes) == 2


@pytest.mark.parametrize("copy", [back_up, lambda target: points.capture(target, ADD)], ids=["backup", "point"])
def test_a_copy_that_is_dated_years_ago_after_a_boot_does_not_answer_for_the_times_since(notes, copy):
    at = points.capture(notes)
    points.capture(notes, "DELETE FROM notes WHERE id = 1")
    with freeze_time(now() - timedelta(days=3_000)):
        copy(notes)
    assert app.sql(notes.path, "SELECT 1 FROM notes WHERE id = 1") == []
    assert maintd("sql", "--at", at, "SELECT id FROM notes WHERE id = 1", "--db", notes.path, "--json").json["rows"]
    maintd("undelete", "--since", at, "--yes", "--db", notes.path)
    assert app.value(notes.path, "SELECT count(*) FROM notes") == 501


def test_a_time_in_a_rotten_chain_gets_the_backup_and_says_what_was_passed_over(notes):
    points.capture(notes)
    back_up(notes)
    at = points.capture(notes, ADD)
    rot(copies.point_log(notes).chains()[0].segment(0))
    assert added(notes, at) == 1
    assert "Later points may be lost" in points.restore(notes, at=at).summary


def test_the_nightly_backup_notices_a_rotten_chain_and_the_next_capture_begins_another(notes):
    points.capture(notes)
    rot(copies.point_log(notes).chains()[0].segment(0))
    back_up(notes)
    assert [chain.good for chain in copies.backups(notes, "points")] == [False]
    points.capture(notes, ADD)
    assert [chain.good for chain in copies.backups(notes, "points")] == [True, False] and added(notes) == 2


def test_what_a_restore_made_is_the_newest_state(notes):
    before = points.capture(notes)
    points.capture(notes, ADD)
    back_up(notes)
    points.restore(notes, at=before)
    points.lose(notes.path)
    for _ in range(2):
        points.restore(notes)
        assert app.value(notes.path, "SELECT count(*) FROM notes") == 500


def test_a_lost_folder_comes_back_with_its_modes_and_an_orphaned_log_is_kept(notes):
    notes.path.chmod(0o660)
    notes.path.parent.chmod(0o750)
    back_up(notes)
    shutil.rmtree(notes.path.parent)
    points.restore(notes)
    assert [path.stat().st_mode & 0o777 for path in (notes.path, notes.path.parent)] == [0o660, 0o750]
    points.lose(notes.path)
    notes.path.with_name("app.db-wal").write_bytes(b"the last writes")
    points.restore(notes)
    assert [(copy.path / "app.db-wal").read_bytes() for copy in copies.backups(notes, "raw")] == [b"the last writes"]

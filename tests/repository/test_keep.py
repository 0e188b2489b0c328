"""Which copies stay, and why."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import time_machine
from freezegun import freeze_time
from hypothesis import given, settings
from hypothesis import strategies as st

from maintd import config
from maintd.base import clock, files
from maintd.config.settings import BackupSettings, ExpireRule, Target
from maintd.repository.copy import Copy
from maintd.repository.keep import Situation, keep, rules_of
from maintd.repository.notes import CopyNote, Notes, RowLoss
from maintd.restore.accepting import accept
from tests.support import app, copies, managed, points

START = datetime(2026, 1, 1, 3, 47, tzinfo=UTC)
DAY = timedelta(days=1)


def series(ages, kind="backup", size_bytes=10, name="copy"):
    """Newest first."""
    return [Copy(kind, f"{name}-{at}", -at, START - age, size_bytes) for at, age in enumerate(ages)]


def reasons(stored, notes=None, situation=None, **backup):
    target = Target(Path("app.db"), "app", Path(), Path(), backup=BackupSettings(**backup))
    kept = keep(stored, rules_of(target), Notes(1, notes or {}), situation or Situation(START, START))
    return [kept.get(copy) for copy in stored]


@pytest.fixture
def notes(tmp_path, make_target):
    app.script(path := tmp_path / "app.db", points.NOTES)
    return make_target(path)


def serials(target, kind="backup"):
    return [copy.serial for copy in copies.backups(target, kind)]


def test_two_months_of_daily_backups(notes):
    for day in range(305, 365):
        with time_machine.travel(START + day * DAY):
            managed.run(notes, "backup")
    last_eight = [f"12-{day}" for day in range(31, 23, -1)]  # these cover two of the eight weeks
    sundays = ["12-20", "12-13", "12-06", "11-29", "11-22", "11-15"]
    assert [f"{backup.taken_at:%m-%d}" for backup in copies.backups(notes)] == last_eight + sundays


def test_what_a_killed_run_left_is_cleared(notes):
    managed.run(notes, "backup")
    left = copies.folder(notes) / ".hermes-20260101T000000Z-1.db.zst.partial"
    left.touch()
    managed.run(notes, "backup")
    assert not left.exists()


def test_max_size_drops_the_oldest_first():
    assert reasons(series(DAY * day for day in range(6)), max_size_bytes=35) == ["newest", "last", "last", *[None] * 3]


def test_bad_backups_take_no_good_ones_place():
    stored = series(timedelta(minutes=minute) for minute in range(5))
    stored[:2] = [replace(copy, problem="rotten") for copy in stored[:2]]
    assert reasons(stored, keep_last=2, keep_weekly=0) == ["bad", "bad", "newest", "last", None]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-900, 900), st.integers(1, 99), st.booleans())),
    st.sampled_from(["backup", "points"]),
    st.fixed_dictionaries({"keep_last": st.integers(0, 3), "max_size_bytes": st.integers(0, 200)}),
)
def test_the_newest_good_copy_always_stays(drawn, kind, policy):
    stored = [
        Copy(kind, str(at), -at, START + day * DAY, size, problem=None if good else "rotten")
        for at, (day, size, good) in enumerate(drawn)
    ]
    first_good = [why for copy, why in zip(stored, reasons(stored, **policy), strict=True) if copy.good][:1]
    assert first_good in ([], ["newest"])


def test_days_and_months_keep_their_last_backup():
    stored = series(timedelta(hours=12 * step) for step in range(400))
    kept = zip(stored, reasons(stored, keep_last=1, keep_daily=3, keep_weekly=0, keep_monthly=4), strict=True)
    assert [(f"{copy.taken_at:%m-%d %H}", reason) for copy, reason in kept if reason] == [
        ("01-01 03", "newest"),
        ("12-31 15", "daily"),
        ("12-30 15", "daily"),
        ("11-30 15", "monthly"),
        ("10-31 15", "monthly"),
    ]


def test_backups_taken_by_hand_do_not_push_out_the_nightly_ones():
    by_hand = [timedelta(minutes=minute) for minute in range(5)]
    stored = series([*by_hand, timedelta(hours=1), DAY, 2 * DAY, 3 * DAY])
    tonights = {stored[5].key: CopyNote(scheduled=True)}
    expected = ["newest", "last", "last", None, None, "scheduled", "daily", "daily", None]
    assert reasons(stored, tonights, keep_last=3, keep_weekly=0) == expected


@pytest.mark.parametrize("kind", ["backup", "points"])
def test_a_pinned_copy_outlasts_the_count_and_the_size_limit(kind):
    stored = series((DAY * day for day in range(6)), kind)
    pin = {stored[4].key: CopyNote(falls=[RowLoss("notes", 9, 1)])}
    assert reasons(stored, pin, keep_last=2, max_size_bytes=5) == ["newest", None, None, None, "before deletion", None]


def test_a_chain_stays_while_it_answers_for_a_recent_moment():
    stored = series((DAY * day for day in (1, 6, 8, 12)), "points")
    assert reasons(stored) == ["newest", "recent", "recent", None]
    assert reasons(stored, situation=Situation(START + 400 * DAY, START)) == ["newest", "recent", "recent", None]


def test_points_have_a_cap_and_give_way_to_the_disk():
    stored = series((timedelta(hours=hour) for hour in range(4)), "points", 100_000_000)
    assert reasons(stored) == ["newest", "recent", None, None]
    assert all(reasons(stored, situation=Situation(START, database_bytes=50_000_000)))
    assert reasons(stored, max_points_bytes=1) == ["newest", None, None, None]
    assert reasons(stored, situation=Situation(START, room_for_points_bytes=0)) == ["newest", None, None, None]


def test_old_chains_make_room_for_the_next_backup(notes, monkeypatch):
    for _ in range(3):
        points.capture(notes, "UPDATE notes SET body = randomblob(9000)")
        points.capture(notes, "UPDATE notes SET body = randomblob(9000)")
    assert len(serials(notes, "points")) > 1
    monkeypatch.setattr(files, "free_bytes", lambda path: files.RESERVE_BYTES + 6_000_000)
    managed.run(notes, "backup")
    assert len(serials(notes, "points")) == 1


def test_trying_several_backups_keeps_what_the_first_replaced():
    stored = series([*(timedelta(minutes=minute) for minute in range(5)), 30 * DAY], "raw", name="replaced")
    assert reasons(stored) == ["newest", "recent", None, None, "first of several", None]


def test_a_clock_that_jumps_ahead_and_back_expires_no_points(notes):
    for day in (-9, -1, 365):
        with freeze_time(clock.now() + day * DAY):
            points.capture(notes, "INSERT INTO notes (body) VALUES ('more')")
    assert serials(notes, "points") == [3, 2, 1]


def test_a_jump_is_believed_once_it_has_stood_for_three_days():
    def at(wall_days, boot="first"):
        return clock.Reading(wall_days * managed.DAY, 60, boot)

    jumped = clock.following(at(0), at(400, "second"))
    assert jumped.trusted.timestamp() == 60
    assert clock.following(jumped, at(401, "third")).trusted.timestamp() == 120
    assert clock.following(jumped, at(407, "third")).trusted.timestamp() == 400 * managed.DAY + 60
    assert clock.following(jumped, at(1, "third")).trusted.timestamp() == 120


def test_a_second_jump_does_not_make_the_first_believed():
    reading = None
    for minute, wall_days in enumerate((0, 100, 500)):
        reading = clock.following(reading, clock.Reading(wall_days * managed.DAY, 60 * minute, "boot"))
    assert reading.trusted.timestamp() == 120


def test_a_boot_with_no_battery_costs_no_more_doubt_than_the_time_that_the_machine_was_off():
    before, unset, corrected = (
        clock.Reading(wall_s, since_boot_s, boot)
        for wall_s, since_boot_s, boot in ((2e9, 500, "first"), (10, 10, "second"), (2e9 + 3620, 20, "second"))
    )
    assert clock.following(clock.following(before, unset), corrected).doubted_s == 3600


@pytest.mark.parametrize("mishap", ["no --config", "another file", "an emptied file"])
def test_settings_that_are_not_the_usual_ones_delete_nothing_that_those_keep(notes, tmp_path, mishap):
    (file := tmp_path / "usual.toml").write_text("backup.keep_last = 3\nbackup.keep_weekly = 0")
    usual = config.load(file, [notes.path]).targets[0]
    for _ in range(2):
        managed.run(usual, "backup")
    if mishap == "another file":
        (file := tmp_path / "other.toml").write_text("backup.keep_weekly = 0")
    elif mishap == "an emptied file":
        file.write_text("")
    stray = config.load(None if mishap == "no --config" else file, [notes.path]).targets[0]
    stray = replace(
        stray, backup=BackupSettings(keep_last=1, keep_weekly=0), expire=(ExpireRule("notes", "id", "s", 1),)
    )

    assert managed.run(stray, "prune")["prune"].status == "deferred"
    assert (serials(stray), app.value(notes.path, "SELECT count(*) FROM notes")) == ([3, 2, 1], 500)
    managed.attend(stray, lambda visit: accept(visit, yes=True))
    managed.run(stray, "backup")
    assert serials(stray) == [4]


def test_notes_that_cannot_be_read_mean_that_nothing_is_removed_until_accepted(notes):
    few = replace(notes, backup=BackupSettings(keep_last=1, keep_weekly=0))
    managed.run(few, "backup")
    (copies.folder(few) / "notes.json").write_bytes(b"\xff\0")
    managed.run(few, "backup")
    assert serials(few) == [2, 1]
    managed.attend(few, lambda visit: accept(visit, yes=True))
    managed.run(few, "backup")
    assert serials(few) == [3]

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from freezegun import freeze_time
from hypothesis import given, settings
from hypothesis import strategies as st

from maintd import config
from maintd.config.settings import BackupSettings
from maintd.repository import catalog
from maintd.repository.rotation import rotate
from tests.support import app, managed

START = datetime(2026, 1, 1, 3, 47, tzinfo=UTC)


@dataclass(frozen=True)
class Copy:
    created_at: datetime
    size_bytes: int = 10
    good: bool = True


def test_a_year_of_daily_backups(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(path, "CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    target = make_target(path)
    for day in range(365):
        with freeze_time(START + timedelta(days=day)):
            managed.run(target, "backup")
    last_eight = [f"12-{day}" for day in range(31, 23, -1)]  # these cover two of the eight weeks
    sundays = ["12-20", "12-13", "12-06", "11-29", "11-22", "11-15"]
    assert [f"{backup.created_at:%m-%d}" for backup in catalog.backups(target)] == last_eight + sundays


def test_what_a_killed_run_left_of_a_copy_or_a_mark_is_cleared(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(path, "CREATE TABLE t (x)")
    target = make_target(path)
    target.backup_dir.mkdir(parents=True)
    anothers = ".other-20260101T000000Z-1.db.zst.gone.partial"
    marks = ("", ".bad", ".pin", ".gone", ".rewritten")
    for name in (anothers, *(f".hermes-20260101T000000Z-1.db.zst{mark}.partial" for mark in marks)):
        (target.backup_dir / name).touch()
    managed.run(target, "backup")
    assert [left.name for left in target.backup_dir.glob("*.partial")] == [anothers]


def test_max_size_drops_the_oldest_first():
    copies = [Copy(START - timedelta(days=day)) for day in range(6)]
    assert rotate(copies, BackupSettings(max_size_bytes=35)).remove == copies[3:]


def test_bad_backups_take_no_good_ones_place():
    copies = [Copy(START - timedelta(hours=hour), good=hour > 1) for hour in range(5)]
    assert rotate(copies, BackupSettings(keep_last=2, keep_weekly=0)).remove == copies[4:]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-900, 900), st.integers(1, 99), st.booleans()), unique_by=lambda c: c[0]),
    st.builds(
        BackupSettings, keep_last=st.integers(0, 3), keep_weekly=st.integers(0, 3), max_size_bytes=st.integers(0, 200)
    ),
)
def test_the_newest_good_backup_always_stays(drawn, policy):
    copies = [Copy(START + timedelta(days=day), size, good) for day, size, good in drawn]
    rotation = rotate(copies, policy)
    assert next((copy for copy in copies if copy.good), None) not in rotation.remove
    assert len(rotation.keep) + len(rotation.remove) == len(copies)


def test_days_and_months_keep_their_last_backup():
    copies = [Copy(START - timedelta(hours=12 * step)) for step in range(400)]
    kept = rotate(copies, BackupSettings(keep_last=1, keep_daily=3, keep_weekly=0, keep_monthly=4)).keep
    assert [(f"{copy.created_at:%m-%d %H}", reason) for copy, reason in kept] == [
        ("01-01 03", "newest"),
        ("12-31 15", "daily"),
        ("12-30 15", "daily"),
        ("11-30 15", "monthly"),
        ("10-31 15", "monthly"),
    ]


def test_a_pinned_backup_outlasts_the_count_and_the_size_limit():
    copies = [Copy(START - timedelta(days=day)) for day in range(6)]
    rotation = rotate(copies, BackupSettings(keep_last=2, max_size_bytes=5), {copies[4]: "pinned"}.get)
    assert rotation.keep == [(copies[0], "newest"), (copies[4], "pinned")]


def test_a_run_that_has_not_read_the_configuration_removes_nothing_that_was_taken_under_it(tmp_path):
    app.script(path := tmp_path / "app.db", "CREATE TABLE notes (x)")
    (file := tmp_path / "elsewhere.toml").write_text("backup.keep_last = 2\nbackup.keep_weekly = 0")
    configured = config.load(file, [path]).targets[0]
    stray = replace(config.load(None, [path]).targets[0], backup=BackupSettings(keep_last=1, keep_weekly=0))

    def serials_after(*targets):
        for target in targets:
            managed.run(target, "backup")
        return [backup.serial for backup in catalog.backups(stray)]

    assert serials_after(configured, configured, stray, stray) == [4, 2, 1]
    assert serials_after(configured) == [5, 4]
    assert f'"settings_file":"{file}"'.encode() in catalog.newest_good(stray).path.read_bytes()
    file.unlink()
    assert serials_after(stray) == [6]

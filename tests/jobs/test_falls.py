"""A mass deletion is heard of once, and the backup from before it stays. Routine deletions pass in silence."""

import errno
import shutil
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
from freezegun import freeze_time

from maintd import report, state
from maintd.base import files
from maintd.base.clock import now
from maintd.config.settings import AlertSettings, BackupSettings, ExpireRule, PruneSettings, Schedule
from maintd.errors import NoSpaceError
from maintd.report import alerts, history
from maintd.repository import pins
from maintd.repository.repository import Repository
from maintd.restore.accepting import accept
from maintd.restore.store import restore
from maintd.state import Incident
from tests.support import app, copies, managed, remotes
from tests.support.cli import maintd
from tests.support.points import capture

ONE = BackupSettings(keep_last=1, keep_weekly=0)


def fill(table, count=2000):
    numbers = f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    return f"{numbers} INSERT INTO {table} (at) SELECT 1700000000 + i FROM n;"


@pytest.fixture
def notes(tmp_path, make_target):
    path = tmp_path / "app.db"
    tables = (
        f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, at);{fill(name)}" for name in ("notes", "work", "jobQueue")
    )
    app.script(path, "".join(tables))
    target = make_target(path, backup=ONE, schedule=Schedule(backup=None, maintain=None))
    managed.run(target, "backup")
    return target


def vanished(target, script=""):
    app.script(target.path, script)
    return managed.run(target, "backup")["backup"].figures.get("vanished")


def reset(target):
    fresh = target.path.with_name("fresh.db")
    app.script(fresh, "CREATE TABLE notes (id INTEGER PRIMARY KEY, at)")
    fresh.replace(target.path)
    managed.run(target, "backup", expect=3)


def kinds(target):
    return [key.partition(":")[0] for key in history.db_status(target).problems]


def test_the_backup_before_stays_here_and_off_site_until_accept(notes, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    remote = remotes.Served(str(tmp_path / "far"), tmp_path / "far")
    notes = replace(notes, backup=replace(ONE, offsite=remote.address, max_size_bytes=1))
    before = copies.newest(notes).path
    assert vanished(notes, "DELETE FROM notes WHERE id > 999") == {"notes": 1001}
    shutil.rmtree(notes.state_home)
    assert not vanished(notes)
    assert before.exists() and before.name in remote.names()
    assert kinds(notes) == ["rows_vanished"]

    managed.attend(notes, partial(accept, yes=False), expect=2)
    assert "notes fell from 2,000 rows to 999" in managed.attend(notes, partial(accept, yes=True)).summary
    assert kinds(notes) == []
    assert not vanished(notes)
    assert not list(before.parent.glob(f"{before.name}*")) and before.name not in remote.names()


def test_each_deletion_is_told_once(notes, monkeypatch):
    monkeypatch.setattr(alerts, "send_due", lambda *_: None)
    notes = replace(notes, alerts=AlertSettings(("json://unused",)))
    vanished(notes, "DELETE FROM notes")
    with freeze_time(now() + timedelta(days=3)):
        report.publish(notes, None)
    assert len(history.db_status(notes).outbox) == 1
    vanished(notes, "DELETE FROM work")
    assert [alert.title.partition(": ")[2] for alert in history.db_status(notes).outbox] == ["rows have vanished"] * 2


def test_half_a_table_and_a_queue_are_no_news(notes):
    assert not vanished(notes, "DELETE FROM notes WHERE id > 1000; DELETE FROM jobQueue")


@pytest.mark.parametrize(
    ("table", "before", "after", "news"),
    [
        ("temp_readings", 200, 0, True),
        ("queue_history", 200, 99, True),
        ("passwords", 20, 2, True),
        ("passwords", 20, 3, False),
        ("locks", 9, 0, False),
        ("cache_entries", 200, 0, False),
    ],
)
def test_small_tables_and_misleading_names(notes, table, before, after, news):
    vanished(notes, f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, at); {fill(table, before)}")
    assert bool(vanished(notes, f"DELETE FROM {table} WHERE id > {after}")) is news


def test_a_loss_over_several_nights_pins_the_fullest_backup_and_the_points_once(notes):
    notes, fullest = replace(notes, backup=BackupSettings()), copies.newest(notes).name
    capture(notes)
    found = [vanished(notes, f"DELETE FROM notes WHERE id > {left}") for left in (1300, 800, 500)]
    assert found == [None, {"notes": 1200}, None]
    repository = copies.repository(notes)
    reasons = repository.reasons(repository.local(), repository.observe())
    pinned = {copy.name for copy, why in reasons.items() if why == "before deletion"}
    assert pinned == {fullest, copies.backups(notes, "points")[0].name}
    managed.attend(notes, partial(accept, yes=True))
    assert not vanished(notes)


def test_pruning_over_several_weeks_is_no_news(notes):
    rules = (ExpireRule("notes", "at", "s", managed.DAY),)
    notes = replace(notes, backup=BackupSettings(), expire=rules, prune=PruneSettings(archive=False))
    for left in (1300, 800, 500):
        app.script(notes.path, f"UPDATE notes SET at = strftime('%s', 'now') - (id > {left}) * 200000")
        assert managed.run(notes, "prune")["prune"].figures["deleted"]
        assert not vanished(notes)


def test_a_table_that_has_emptied_and_refilled_before_is_no_news(notes):
    notes = replace(notes, backup=BackupSettings())
    assert vanished(notes, "DELETE FROM work")
    assert not vanished(notes, fill("work"))
    assert vanished(notes, "DELETE FROM work; DELETE FROM notes") == {"notes": 2000}


@pytest.mark.parametrize("also", ["", "DELETE FROM jobQueue; DELETE FROM notes"])
def test_our_own_pruning_accounts_for_its_rows_and_no_others(notes, also):
    rules = (ExpireRule("notes", "at", "s", managed.DAY),)
    notes = replace(notes, expire=rules, prune=PruneSettings(archive=False))
    app.script(notes.path, f"{fill('notes', 1200)} UPDATE notes SET at = strftime('%s', 'now') + 0 WHERE id > 2000")
    assert managed.run(notes, "prune")["prune"].figures["deleted"] == {"notes": 2000}
    assert vanished(notes, also) == ({"notes": 3200} if also else None)


def lose_a_long_session(hermes, empty, make_target, auto_prune, age_days):
    empty.with_name("config.yaml").write_text(f"sessions:\n  auto_prune: {auto_prune}\n")
    managed.add_session(hermes, "kept", 1)
    managed.add_session(hermes, "long", age_days)
    for _ in range(10):
        columns = "session_id, role, content, timestamp"
        hermes.sql(f"INSERT INTO messages ({columns}) SELECT {columns} FROM messages WHERE session_id = 'long'")
    target = make_target(empty)
    managed.run(target, "backup")
    hermes.sql("DELETE FROM messages WHERE session_id = 'long'")
    hermes.sql("DELETE FROM sessions WHERE id = 'long'")
    return target


@pytest.mark.parametrize(
    ("auto_prune", "age_days", "news"), [("true", 100, False), ("true", 10, True), ("false", 100, True)]
)
def test_hermes_prunes_its_old_sessions_in_silence(hermes, empty, make_target, auto_prune, age_days, news):
    target = lose_a_long_session(hermes, empty, make_target, auto_prune, age_days)
    assert ("vanished" in managed.run(target, "backup")["backup"].figures) is news


def test_backups_go_on_when_there_is_no_room_to_ask_the_one_before(hermes, empty, make_target, monkeypatch):
    open_copy = Repository.open

    def no_room(repository, copy, *args):
        if copy.kind == "backup":
            raise NoSpaceError("Not enough disk space.")
        return open_copy(repository, copy, *args)

    target = lose_a_long_session(hermes, empty, make_target, "true", 100)
    monkeypatch.setattr(Repository, "open", no_room)
    assert "vanished" in managed.run(target, "backup")["backup"].figures


def test_a_dropped_table_is_news_and_a_renamed_one_is_not(notes):
    assert not vanished(notes, "ALTER TABLE work RENAME TO tasks; CREATE VIRTUAL TABLE boxes USING rtree(id, a, b)")
    assert not vanished(notes, "INSERT INTO boxes SELECT id, 0, 1 FROM notes")
    assert not vanished(notes, "DROP TABLE boxes")
    assert vanished(notes, "DROP TABLE notes; CREATE TABLE fresh (x)") == {"notes": 2000}


def test_a_rotten_backup_is_not_all_that_is_kept_from_before(notes):
    good = copies.newest(notes).path
    vanished(replace(notes, backup=BackupSettings()))
    with copies.newest(notes).path.open("r+b") as file:
        file.write(b"rot")
    assert vanished(notes, "DELETE FROM notes")
    assert good.exists()


def test_a_deletion_that_comes_again_after_a_restore_is_news(notes):
    before = copies.newest(notes).path
    app.script(notes.path, "DELETE FROM notes")
    managed.attend(notes, lambda visit: restore(visit, None, None, yes=True))
    assert vanished(notes, "DELETE FROM notes") == {"notes": 2000}
    assert before.exists()


def test_rows_that_we_put_back_do_not_make_it_a_table_that_empties_routinely(notes):
    notes, since = replace(notes, backup=BackupSettings()), capture(notes)
    assert vanished(notes, "DELETE FROM notes")
    maintd("undelete", "--since", since, "--yes", "--db", notes.path)
    managed.attend(notes, partial(accept, yes=True))
    assert not vanished(notes)
    assert vanished(notes, "DELETE FROM notes") == {"notes": 2000}


def test_a_restore_to_a_point_after_the_deletion_does_not_account_for_it(notes):
    before = copies.newest(notes).path
    capture(notes, "DELETE FROM notes")
    managed.attend(notes, lambda visit: restore(visit, None, None, yes=True, at="latest"))
    assert vanished(notes) == {"notes": 2000}
    assert before.exists()


@pytest.mark.parametrize("unwritable", ["notes.json", "record.json"])
def test_an_accept_that_cannot_be_stored_fails_and_releases_nothing(notes, monkeypatch, unwritable):
    def full(path, *rest, publish=files.publish, **options):
        if path.name.endswith(unwritable):
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(path, *rest, **options)

    capture(notes)
    vanished(notes, "DELETE FROM work")
    pins.keep_for_missing_history(copies.repository(notes), "it went back")
    monkeypatch.setattr(files, "publish", full)
    managed.attend(notes, partial(accept, yes=True), expect=1)
    assert pins.deletions(copies.repository(notes))


def test_a_restore_and_an_accepted_reset_are_no_news(notes):
    first = copies.newest(notes).path
    assert not vanished(replace(notes, backup=BackupSettings()), fill("notes", 5000))
    managed.attend(notes, lambda visit: restore(visit, first, None, yes=True))
    assert not vanished(notes)
    reset(notes)
    managed.attend(notes, partial(accept, yes=True))
    assert not vanished(notes)


def test_the_backup_from_before_damage_stays_while_it_stands(notes):
    before, record = copies.newest(notes).path, state.load(notes)
    record.incident = Incident(opened_at=now())
    state.save(notes, record)
    for _ in range(2):
        managed.run(notes, "backup")
    assert before.exists() and copies.repository(notes).notes().of(before.name).incident
    assert "rows_vanished" not in kinds(notes)
    managed.run(notes, "backup", full_check=True)
    assert not before.exists()

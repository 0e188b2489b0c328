"""The daemon's captures, the off-site copy of the points, and what status says of both."""

import os
import shutil
import signal
from dataclasses import replace
from datetime import timedelta

import psutil
import pytest
from freezegun import freeze_time

from maintd.base.clock import now
from maintd.config.settings import BackupSettings
from maintd.daemon import overview, worker
from maintd.daemon.presence import Presence
from maintd.errors import DeferredError
from maintd.jobs import verify
from maintd.jobs.capture import Recorder
from maintd.points import append, describe
from maintd.report import history, metrics
from maintd.repository import lag
from tests.support import copies, managed, remotes, stores
from tests.support.app import App, script, sql
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for
from tests.support.points import capture, lose, restore

ADD = "INSERT INTO notes (body) VALUES ('new');"
QUICK = '[schedule]\ncapture = "100ms"\nprobe = "300ms"\nbackup = "never"\nmaintain = "never"\n'


def caught_up(target, place="local"):
    moment = now()
    wait_for(lambda: ((lag.read(target, place) or lag.Lag()).current_at or moment) > moment)


def problems(target):
    return [problem.key for problem in overview.gather(target, Presence()).problems if "backup" not in problem.kind]


@pytest.fixture
def sending(notes, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    return replace(notes, backup=BackupSettings(offsite=str(tmp_path / "remote")))


def remote_chains(target):
    return [chain.serial for chain in copies.repository(target).copies("points", offsite=True) if chain.offsite]


def test_the_daemon_keeps_up_through_a_killed_worker_and_a_new_machine_has_its_points(sending, configure, tmp_path):
    target = replace(sending, name="notes")
    configure(f'{QUICK}[backup]\noffsite = "{target.backup.offsite}"\n')
    with Daemon("--db", target.path) as daemon, App(target.path) as app:
        caught_up(target)
        (process,) = psutil.Process(daemon.pid).children()
        app.script(ADD)
        caught_up(target, "offsite")
        sent = stores.contents(target.path)
        shutil.copytree(tmp_path / "remote", tmp_path / "remote then")
        os.kill(process.pid, signal.SIGKILL)
        daemon.wait_for("points.worker_ended")
        app.script(ADD)
        caught_up(target)
        assert "up to " in maintd("status", "--db", target.path).out
        app.script(ADD)
    truth = stores.contents(target.path)
    lose(target.path)
    restore(target)
    assert stores.contents(target.path) == truth

    elsewhere = replace(
        target, path=tmp_path / "new" / "notes.db", backup=BackupSettings(offsite=str(tmp_path / "remote then"))
    )
    lose(target.path)
    restore(elsewhere)
    assert stores.contents(elsewhere.path) == sent


def test_damage_that_only_a_capture_meets_is_repaired_and_captures_go_on(notes, configure):
    configure(f'{QUICK}[repair]\nauto = "all"')
    with Daemon("--db", notes.path) as daemon:
        caught_up(notes)
        truth = sql(notes.path, "SELECT * FROM notes")
        with notes.path.open("r+b") as file:
            file.seek(5 * 4096)
            file.write(bytes(4096))
        daemon.wait_for("work.started", reason="check")
        daemon.wait_for("work.started", reason="repair")
        daemon.wait_for("points.caught_up")
    assert sql(notes.path, "SELECT * FROM notes") == truth


def test_the_daemon_follows_a_restore_and_makes_up_for_points_that_are_removed(notes, configure):
    configure(QUICK)
    moment = capture(notes)
    with Daemon("--db", notes.path) as daemon:
        script(notes.path, ADD * 3)
        caught_up(notes)
        restore(notes, at=moment)
        script(notes.path, ADD)
        caught_up(notes)
        recorder = Recorder(copies.repository(notes))
        wait_for(lambda: recorder.capture() and not recorder.due())
        copies.point_log(notes).chains()[0].path.rename(notes.path.with_name("away"))
        assert recorder.due()
        wait_for(copies.point_log(notes).chains)
        assert not daemon.events("health.changed", health="history_missing")
    assert describe(copies.point_log(notes).newest()).rows == {"notes": 501}


def test_never_means_no_worker(notes, configure):
    configure(QUICK.replace("100ms", "never"))
    with Daemon("--db", notes.path) as daemon:
        daemon.wait_for("health.changed")
        assert not psutil.Process(daemon.pid).children()
    assert not copies.point_log(notes).folder.exists()


def test_only_captures_that_stay_costly_are_spaced_out():
    assert worker.rest_after(5, (0.01, 17)) == 5
    assert worker.rest_after(5, (2, 3)) == 20


def test_a_remote_that_is_down_is_told_of_and_caught_up_with(sending, tmp_path):
    first = capture(sending)
    then = stores.contents(sending.path)
    (tmp_path / "remote").rename(tmp_path / "away")
    (tmp_path / "remote").touch()
    for _ in range(3):
        capture(sending, ADD, expect=1)
    assert len(copies.point_log(sending).chains()[0].sealed_files()) == 2
    assert problems(sending) == []
    with freeze_time(now() + timedelta(minutes=20)):
        assert problems(sending) == ["points_behind:offsite"]
        managed.check(sending, quick=True)
    behind = {
        tuple(labels): value
        for name, labels, value in metrics._samples(history.db_status(sending))
        if name == "points_behind_seconds"
    }
    assert behind["offsite",] > behind["local",] > 1_000
    (tmp_path / "remote").unlink()
    (tmp_path / "away").rename(tmp_path / "remote")
    capture(sending)
    assert lag.read(sending, "offsite").trouble is None
    shutil.rmtree(copies.folder(sending))
    for moment, truth in ((first, then), ("latest", stores.contents(sending.path))):
        restore(sending, at=moment, to=(copy := tmp_path / f"{len(moment)}.db"))
        assert stores.contents(copy) == truth
    assert "kept from" in restore(sending, at="1 day ago", expect=2).summary


def test_the_remote_loses_only_chains_that_expired_here_and_gets_back_what_it_lost(sending, tmp_path, monkeypatch):
    monkeypatch.setattr(append, "_CHAIN_S", 0)
    small = replace(sending, backup=replace(sending.backup, max_size_bytes=1))
    capture(small)
    capture(small, ADD)
    assert [chain.serial for chain in copies.point_log(small).chains()] == remote_chains(small) == [2]
    (base,) = tmp_path.glob("remote/*/points/*/*")
    base.unlink()
    managed.run(sending, "backup")
    assert base.exists()
    shutil.rmtree(copies.point_log(small).chains()[0].path)
    capture(sending, ADD)
    assert remote_chains(sending) == [3, 2]


def test_a_database_that_cannot_be_captured_is_no_alarm_unless_it_once_could(notes):
    lag.fell_behind(notes, "local", DeferredError("An extension keeps data in every page."))
    with freeze_time(now() + timedelta(hours=1)):
        assert problems(notes) == []
    assert "An extension keeps" in maintd("status", "--db", notes.path, expect=None).out
    capture(notes)
    lag.fell_behind(notes, "local", DeferredError("It would keep the application waiting."))
    with freeze_time(now() + timedelta(hours=1)):
        assert problems(notes) == ["points_behind:local"]


def test_verify_finds_a_bad_point_and_status_knows_until_the_next_capture(notes):
    capture(notes)
    capture(notes, ADD)
    assert managed.attend(notes, verify.everything).figures["chains"] == 1
    base = copies.point_log(notes).chains()[0].segment(0)
    base.write_bytes(base.read_bytes()[:-9] + b"corrupted")
    managed.attend(notes, verify.everything, expect=1)
    assert problems(notes) == ["bad_copy"]
    script(notes.path, ADD)
    capture(notes)
    assert problems(notes) == []


def test_two_databases_of_one_name_neither_restore_nor_rotate_each_others_copies(sending, tmp_path):
    one = replace(sending, backup=replace(sending.backup, dir=tmp_path / "shared", keep_last=1, keep_weekly=0))
    other = replace(one, path=tmp_path / "other" / "notes.db")
    other.path.parent.mkdir()
    truth = stores.contents(one.path)
    managed.run(one, "backup")
    capture(other, "CREATE TABLE others (x); INSERT INTO others VALUES (1)")
    managed.run(other, "backup")
    shutil.rmtree(tmp_path / "shared")
    lose(one.path)
    restore(one)
    assert stores.contents(one.path) == truth

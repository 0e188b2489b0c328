"""The real daemon, in its own process, on real stores."""

import json
import os
import shutil
import signal
import socket
import sys
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from maintd import config
from maintd.base import files
from maintd.base.clock import now
from maintd.model import JOBS
from maintd.report import history
from tests.support import app, stores
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for
from tests.support.receiver import Receiver, free_port

QUIET = "schedule = { probe = '200ms', backup = 'never', maintain = 'never' }\n"
BACKUPS_ONLY = "schedule = { probe = '200ms', backup = '@yearly', maintain = 'never' }\n"


def served(**slots):
    """As if a daemon had last served those slots at those times."""
    for target in config.load().targets:
        history.update(target, lambda db_status: db_status.slots.update(slots))


def held_lock(store):
    """Another maintd's run lock, which keeps the daemon's child waiting."""
    return files.try_lock(store.with_name(f".{store.name}.maintd-lock"))


def child_of(daemon):
    daemon.wait_for("work.started")
    children = psutil.Process(daemon.pid).children
    return wait_for(lambda: [child for child in children() if "daemon.child" in " ".join(child.cmdline())])[0]


def test_a_first_start_backs_up_once_and_then_idles_small(store, configure):
    port = free_port()
    with Receiver() as receiver:
        alerts = f"alerts = {{ urls = ['{receiver.url}'], heartbeat_url = '{receiver.heartbeat_url}' }}\n"
        configure(f"{BACKUPS_ONLY}{alerts}metrics.listen = '127.0.0.1:{port}'")
        with Daemon() as daemon:
            daemon.wait_for("job.finished", job="backup", status="ok")
            daemon.wait_for("run.finished")
            status = maintd("status", "--json").json
            assert status["daemon"]["pid"] == daemon.pid and "backup" in status["databases"][0]["next_runs"]
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
                assert b'maintd_health{database="hermes",state="healthy"} 1.0' in answer.read()
            assert str(daemon.pid) in maintd("daemon", expect=75).err

            process = psutil.Process(daemon.pid)
            wait_for(lambda: not [file for file in process.open_files() if store.name in file.path])
            assert process.memory_info().rss < 60_000_000
            assert daemon.stop() == 0
        assert len(daemon.events("health.changed")) == 1 and receiver.pings and not receiver.alerts
        assert not maintd("status", "--json").json["daemon"]["alive"]

        with Daemon() as daemon:
            (target,), started = config.load().targets, now()
            wait_for(lambda: history.db_status(target).seen_at > started + timedelta(seconds=1))
        assert daemon.events("work.started") == []


def test_the_weekly_run_starts_on_sunday_beside_a_live_hermes(store, configure):
    configure("schedule = { probe = '1h', backup = 'never', timezone = 'UTC' }")
    today = now().replace(hour=2, minute=17, second=0, microsecond=0)
    sunday = today - timedelta(days=today.isoweekday())
    served(backup=sunday - timedelta(days=1), maintain=sunday - timedelta(days=1))
    almost = (sunday - timedelta(seconds=4)).isoformat()
    source = f"""if True:
        import freezegun, maintd.cli.service, maintd.daemon.main
        freezegun.configure(default_ignore_list=[])
        freezegun.freeze_time({almost!r}, tick=True).start()
        maintd.cli.main()
    """
    before = app.value(store, "SELECT count(*) FROM sessions")
    with app.LiveWriter(store) as writer, Daemon(program=[sys.executable, "-c", source]) as daemon:
        started = daemon.wait_for("work.started", reason="maintain")
        daemon.wait_for("run.finished")
    assert datetime.fromisoformat(started["timestamp"]).astimezone(UTC) >= sunday
    assert [line["job"] for line in daemon.events("job.finished")] == ["check", *JOBS]
    assert not daemon.events("job.finished", status="failed")
    assert app.value(store, "SELECT count(*) FROM sessions") < before
    writer.assert_undisturbed()
    stores.assert_sound(store)


def test_missed_weeks_are_caught_up_for_every_database(make_store, home, configure):
    for folder in (".", "profiles/a", "profiles/b"):
        make_store(path=home / ".hermes" / folder / "state.db", sessions=20, messages=100)
    configure("schedule = { probe = '1h', backup = 'never' }")
    served(backup=now() - timedelta(days=30), maintain=now() - timedelta(days=30))
    with Daemon() as daemon:
        daemon.wait_for("run.finished", 3)
    started = sorted((line["database"], line["reason"]) for line in daemon.events("work.started"))
    assert started == [("hermes", "maintain"), ("hermes-a", "maintain"), ("hermes-b", "maintain")]


def test_damage_is_noticed_told_and_healed(store, configure):
    with Receiver() as receiver:
        # The damage needs the file to itself, and a capture does not wait for the run lock.
        configure(QUIET.replace("{", "{ capture = 'never',") + f"alerts.urls = ['{receiver.url}']")
        with Daemon() as daemon:
            daemon.wait_for("health.changed", health="healthy")
            lock = wait_for(lambda: held_lock(store))
            stores.damage(store, "fts-stale-idx")
            os.close(lock)
            daemon.wait_for("alert.sent", 2)
    assert receiver.titles == ["the database is damaged", "repaired"]
    stores.assert_sound(store)


def test_a_new_profile_is_found_whatever_ails_another_database(make_store, home, configure):
    (home / "notes.db").write_text("never SQLite" * 100)
    configure(QUIET + "database = [{ path = '~/notes.db' }, { path = '~/absent.db' }]")
    with Daemon() as daemon:
        daemon.wait_for("health.changed", 2, health="unknown")
        make_store(path=home / "new/state.db")
        (home / ".hermes/profiles").mkdir(parents=True)
        (home / "new").rename(home / ".hermes/profiles/new")
        daemon.wait_for("health.changed", database="hermes-new", health="healthy")
    assert not (home / "absent.db").exists()


def test_reloading_and_a_bad_file(store, make_store, home, configure):
    configure(QUIET)
    with Daemon() as daemon:
        configure(BACKUPS_ONLY + "backup.dir = '~/elsewhere'")
        daemon.wait_for("config.reloaded")
        daemon.wait_for("run.finished")

        configure("backup.dri = '~/nowhere'")
        daemon.process.send_signal(signal.SIGHUP)
        assert "`dir`" in daemon.wait_for("config.rejected")["message"]
        assert (
            "refuses the configuration" in history.db_statuses(home / ".local/state/maintd")[0].raised["settings"].title
        )
        make_store(path=home / "new/state.db")
        (home / ".hermes/profiles").mkdir()
        (home / "new").rename(home / ".hermes/profiles/new")
        daemon.wait_for("job.finished", database="hermes-new", job="backup", status="ok")
    assert len(list((home / "elsewhere").rglob("*.zst"))) == 2


def test_a_file_that_is_cut_to_nothing_is_told_of_by_the_settings_that_it_had(home, configure):
    app.script(home / "a.db", "CREATE TABLE t (x)")
    with Receiver() as receiver:
        configure(f"{QUIET}alerts.urls = ['{receiver.url}']\ndatabase = [{{ path = '~/a.db' }}]")
        with Daemon() as daemon:
            configure("")
            daemon.wait_for("alert.sent")
    assert receiver.titles == ["the daemon refuses the configuration"] and not daemon.events("database.removed")


def test_a_newly_installed_version_takes_over_once_it_works(store, configure, tmp_path):
    configure(QUIET.replace("{", "{ capture = 'never',"))  # a worker that is still starting would meet the half
    package = shutil.copytree(Path(config.__file__).parents[1], tmp_path / "site" / "maintd")
    environment = {"PYTHONPATH": str(package.parent)}
    with Daemon(program=[sys.executable, "-P", "-m", "maintd"], environment=environment) as daemon:
        (package / "__init__.py").write_text("half installed")
        daemon.wait_for("daemon.restart_failed")
        (package / "__init__.py").write_text('__version__ = "99.0"')
        assert daemon.wait_for("daemon.started", version="99.0")["pid"] == daemon.pid
        assert daemon.stop() == 0


def test_sigterm_stops_the_child_and_the_slot_is_served_next_time(store, configure):
    configure(BACKUPS_ONLY)
    lock = held_lock(store)
    with Daemon() as daemon:
        child = child_of(daemon)
        assert daemon.stop() == 0
    assert not child.is_running() and not daemon.events("run.crashed")
    os.close(lock)
    with Daemon() as daemon:
        daemon.wait_for("job.finished", job="backup", status="ok")


def test_a_crashed_child_is_a_failed_run_and_a_killed_daemon_shows(store, configure):
    configure(BACKUPS_ONLY)
    lock = held_lock(store)
    with Daemon() as daemon:
        child_of(daemon).kill()
        daemon.wait_for("run.crashed")
        os.close(lock)
        daemon.wait_for("health.changed", health="healthy")
        assert len(daemon.events("work.started")) == 1
        assert "retry" in maintd("status", "--json", expect=3).json["databases"][0]["next_runs"]
        daemon.process.kill()
    problems = maintd("status", "--json", expect=3).json["databases"][0]["problems"]
    assert {"daemon_died", "job_failed"} <= {problem["kind"] for problem in problems}


def test_a_child_does_not_outlive_a_killed_daemon(store, configure):
    configure(BACKUPS_ONLY)
    lock = held_lock(store)
    with Daemon() as daemon:
        child_of(daemon)
        daemon.wait_for("run.started")
        daemon.process.kill()
        assert "Stopped on request" in daemon.wait_for("job.finished")["summary"]
    os.close(lock)


def test_a_database_lost_while_the_daemon_was_down_is_reported(store):
    maintd("check", "--quick")
    store.unlink()
    with Daemon("--db", store) as daemon:
        assert "does not exist" in daemon.wait_for("health.changed", health="unknown")["summary"]
    assert not store.exists()


def test_probes_and_pings_go_on_after_the_clock_steps_back(store, configure, tmp_path):
    configure(QUIET)
    source = """if True:
        import signal, freezegun, maintd.cli.service, maintd.daemon.main as service, time, types
        from datetime import timedelta
        real = types.SimpleNamespace(monotonic=time.monotonic, sleep=time.sleep)
        freezegun.configure(default_ignore_list=["threading", "queue"])
        clock = freezegun.freeze_time(tick=True).start()
        real.time, service.time = time.time, real
        signal.signal(signal.SIGUSR1, lambda *_: clock.tick(-timedelta(days=1)))
        maintd.cli.main()
    """
    name = f"maintd-test-{os.getpid()}"
    environment = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "400000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(60)
        with Daemon(program=[sys.executable, "-c", source], environment=environment) as daemon:
            wait_for(lambda: systemd.recv(1000) == b"READY=1")
            daemon.process.send_signal(signal.SIGUSR1)
            assert daemon.wait_for("daemon.clock_moved")["by_s"] == pytest.approx(-86_400, abs=60)
            assert [systemd.recv(1000) for _ in range(30)][-1] == b"WATCHDOG=1"
            (target,) = config.load().targets
            wait_for(lambda: history.db_status(target).diagnosis.checked_at < now() - timedelta(hours=12))


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("discover = false", [], "lists no database"),
        ("", ["--db", "typo.db"], "does not exist"),
        ("alerts.urls = ['$UNSET_URL']", [], "$UNSET_URL"),
    ],
)
def test_it_refuses_to_start_on_settings_that_cannot_work(configure, text, options, said):
    configure(text)
    assert said in json.loads(maintd("daemon", *options, expect=2).err)["message"]

"""Safety rule 14: what one command finds, status knows. And what is no damage raises no alarm."""

import os

import pytest

from tests.support import app, managed, wounds
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for


@pytest.fixture
def store(make_store):
    return make_store(sessions=30, messages=300)


def problems():
    return {problem["kind"] for problem in maintd("status", "--json", expect=None).json["databases"][0]["problems"]}


@pytest.mark.parametrize("command", ["run-now", "run-now --dry-run prune", "size"])
def test_damage_that_any_command_meets_reaches_status(store, target, command):
    managed.run(target, "backup")
    wounds.zero_page(store, "messages", 5)
    maintd(*command.split(), expect=3)
    managed.check(target, quick=True)  # which cannot see that page, and must not clear the alarm
    assert problems() == {"damage"}


def test_the_probe_does_not_call_a_dead_page_of_rows_harmless(store, target):
    wounds.zero_page(store, "messages", -2)
    assert any(finding.rows_affected for finding in managed.check(target, quick=True).findings)


def test_a_trigger_that_rejects_only_the_probes_row_is_no_damage(store, target):
    app.script(
        store,
        """CREATE TABLE models (model NOT NULL);
        CREATE TRIGGER note_model AFTER INSERT ON sessions BEGIN INSERT INTO models VALUES (new.model); END""",
    )
    assert managed.check(target).healthy


def test_descriptors_near_their_limit_are_a_problem_until_they_are_closed(store, target):
    managed.run(target, "backup")
    with App(store) as hermes:
        hermes.python("""
            import resource
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            leaked = [sqlite3.connect(path) for _ in range(92)]
            [connection.execute("PRAGMA user_version") for connection in leaked]
        """)
        managed.check(target, quick=True)
        assert problems() == {"surroundings"}
    managed.check(target, quick=True)
    assert problems() == set()


def test_the_daemon_probes_during_a_slow_upload(store, home, configure):
    stalled = home / "bin" / "rclone"
    stalled.parent.mkdir()
    stalled.write_text("#!/bin/sh\ntouch ~/uploading\nwhile [ -e ~/uploading ]; do sleep 0.2; done\nexit 1\n")
    stalled.chmod(0o755)
    configure("""schedule = { probe = "200ms", capture = "never" }
        backup = { offsite = "slow:bucket", unencrypted = true }""")
    with Daemon(environment={"PATH": f"{stalled.parent}{os.pathsep}{os.environ['PATH']}"}) as daemon:
        wait_for((home / "uploading").exists)
        app.sql(store, "UPDATE messages_fts_data SET block = x'ffffffffffffffffffff' WHERE id = 10")
        daemon.wait_for("job.finished", job="repair", status="ok")
        (home / "uploading").unlink()

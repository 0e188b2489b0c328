"""The main job, as a command, beside the real Hermes library."""

import signal
import subprocess
import time

import pytest

from tests.support import app, stores
from tests.support.app import RELEASES, App, LiveWriter
from tests.support.cli import MAINTD, maintd
from tests.support.managed import add_message, add_session

JOBS = ["backup", "prune", "fts", "checkpoint", "vacuum", "truncate"]


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("release", RELEASES)
def test_hermes_never_notices(make_store, release, journal):
    store = make_store(release, sessions=150, messages=1200)
    app.sql(store, f"PRAGMA journal_mode={journal}")
    size, inode = store.stat().st_size, store.stat().st_ino
    with LiveWriter(store, "--churn", f"--journal={journal}", release=release) as writer:
        if app.value(store, "PRAGMA journal_mode") != journal:
            assert release == "0.13.0"
            pytest.skip("this release always switches to WAL")
        definitions, cookie = stores.definitions(store), app.value(store, "PRAGMA schema_version")
        outcome = maintd("run-now", "--db", store, "--json")
    writer.assert_undisturbed()
    assert list(outcome.jobs) == JOBS
    assert app.value(store, "PRAGMA schema_version") == cookie
    maintd("run-now", "vacuum", "--db", store)
    assert store.stat().st_size < size / 2
    assert (store.stat().st_ino, app.value(store, "PRAGMA journal_mode")) == (inode, journal)
    assert stores.definitions(store) == definitions
    stores.assert_sound(store)

    assert all({"timestamp", "level", "event", "run_id", "database"} <= set(line) for line in outcome.logs)
    finished = [line for line in outcome.logs if line["event"] == "job.finished"]
    assert [(line["job"], line["status"]) for line in finished] == [
        (job, r["status"]) for job, r in outcome.jobs.items()
    ]
    assert "word" not in outcome.err


def test_a_dry_run_changes_nothing(store, home):
    before = store.read_bytes()
    outcome = maintd("run-now", "--dry-run", "--json")
    assert list(outcome.jobs) == JOBS
    assert outcome.jobs["prune"]["figures"]["deleted"]["sessions"] > 50
    assert store.read_bytes() == before
    assert {path.name for path in home.rglob("*") if path.is_file()} <= {"state.db", "state.db-wal", "state.db-shm"}


def test_in_rollback_mode_a_read_that_is_too_long_is_deferred(store, configure):
    configure('[vacuum]\nmax_stall = "0.001s"')
    app.sql(store, "PRAGMA journal_mode=DELETE")
    before = store.read_bytes()
    with App(store) as holder:
        holder.sql("SELECT 1 FROM sessions")
        jobs = maintd("run-now", "--json", expect=75).jobs
    assert [jobs[job]["status"] for job in ("backup", "prune")] == ["deferred", "deferred"]
    assert "max_stall" in jobs["backup"]["summary"]
    assert store.read_bytes() == before


def test_a_second_run_waits_or_exits_75_and_sigterm_stops_the_first(store):
    with App(store) as blocker:
        blocker.sql("BEGIN IMMEDIATE")
        first = subprocess.Popen([*MAINTD, "run-now"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        while "job.finished" not in first.stderr.readline():
            assert first.poll() is None
        assert "Another maintd" in maintd("run-now", "--wait=0", expect=75).out
        second = subprocess.Popen(
            [*MAINTD, "run-now", "--wait=120"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        first.send_signal(signal.SIGTERM)
        first.communicate(timeout=5)
        assert first.returncode == 75
        blocker.sql("ROLLBACK")
        assert second.wait(120) == 0
    stores.assert_sound(store)


def test_a_holder_that_lost_its_locks_loses_no_message(store, tmp_path):
    with App(store) as hermes:
        add_session(hermes, "live", 0, texts=["only in the WAL"])
        hermes.python("open(path, 'rb').close()")
        for command in (["check"], ["check", "--quick"], ["run-now"], ["repair"]):
            assert f"pid {hermes.pid}" in maintd(*command, "--json", expect=3).out or command == ["run-now"]
            add_message(hermes, "live", f"after {command}")
        hermes.kill()
    assert app.value(store, "SELECT count(*) FROM messages WHERE session_id = 'live'") == 5
    maintd("restore", "--to", tmp_path / "restored.db")  # run-now backed up from raw copies
    assert app.value(tmp_path / "restored.db", "SELECT count(*) FROM messages WHERE session_id = 'live'") == 3


@pytest.mark.parametrize("command", ["run-now", "check", "repair", "accept"])
@pytest.mark.parametrize(
    "content",
    [None, b"", b"a shopping list\n" * 999, bytes(range(256)) * 99],
    ids=["missing", "empty", "text", "noise"],
)
def test_a_wrong_path_is_never_written_to(tmp_path, command, content):
    folder = tmp_path / "data"
    folder.mkdir()
    if content is not None:
        (folder / "x.db").write_bytes(content)
    assert "Check the path" in " ".join(maintd(command, "--db", folder / "x.db", expect=2).out.split())
    assert [path.read_bytes() for path in folder.iterdir()] == ([] if content is None else [content])


def test_the_demo():
    outcome = maintd("demo", "--json").json
    weekly, probe, repair = outcome["runs"]
    jobs = {job["job"]: job for job in weekly["jobs"]}
    assert jobs["prune"]["figures"]["deleted"]["sessions"] > 0
    assert jobs["vacuum"]["figures"]["free_bytes"] > weekly["bytes_before"] / 3  # it waits, beside the writer
    assert (probe["diagnosis"]["health"], repair["diagnosis"]["health"]) == ("damaged", "healthy")
    assert outcome["writer"]["writes"] > 0 == outcome["writer"]["failed"]
    assert outcome["writer_during_damage"]["failed"] > 0
    assert outcome["revert_runs"][0]["jobs"][0]["figures"]["edited"] == {"messages": 400}
    assert list(outcome["undelete_runs"][-1]["jobs"][0]["figures"]["sessions"].values()) == [8]


def test_the_daemon_heals_stale_index_rows_under_a_live_hermes(store, configure):
    configure('[schedule]\nprobe = "1s"\nmaintain = "0 0 29 2 *"')
    with LiveWriter(store) as writer:
        daemon = subprocess.Popen([*MAINTD, "daemon"], stderr=subprocess.PIPE, text=True)
        try:

            def wait_for(*words):
                for line in daemon.stderr:
                    if all(word in line for word in words):
                        return line
                raise AssertionError(f"the daemon ended before {words}")

            wait_for("run.finished")
            app.sql(
                store,
                "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 99) INSERT INTO "
                "messages_fts_idx SELECT i, x'', 2 FROM n WHERE i NOT IN (SELECT segid FROM messages_fts_idx)",
            )
            assert "rebuild_fts" in wait_for("job.finished", '"repair"')
            healed = time.time()
            time.sleep(1)
        finally:
            daemon.terminate()
            daemon.communicate(timeout=20)
    assert writer.report["failed_at"]
    assert max(writer.report["failed_at"]) < healed < writer.report["last_success"]
    assert writer.missing() == []
    stores.assert_sound(store)

import os
from pathlib import Path

import pytest

from maintd import runner
from maintd.base import files
from maintd.control import Control
from maintd.doctor import system
from maintd.doctor.examine import examine
from maintd.sqlite.connection import LIBRARY_VERSION
from tests.support import managed, stores
from tests.support.app import App
from tests.support.cli import maintd


@pytest.fixture
def store(make_store):
    return make_store(sessions=12, messages=60)


@pytest.fixture
def advice(store, make_target):
    def look(check, expect=0):
        run = runner.run(make_target(store), Control(), "doctor", examine)
        assert run.exit_code == expect, run.jobs
        found = run.jobs[0].figures["advice"]
        assert all(item["remedy"] for item in found if item["level"] != "ok")
        return [(item["level"], item["finding"]) for item in found if item["check"] == check]

    return look


def test_holders_are_named_with_their_descriptors(store, advice):
    with App(store) as app:
        app.python("""
            readers = [sqlite3.connect(path) for _ in range(40)]
            for reader in readers:
                reader.execute("SELECT count(*) FROM sessions").fetchall()
        """)
        ((level, finding),) = advice("holders")
        assert (level, f"pid {app.pid}" in finding) == ("warning", True)
        app.python("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))")
        assert "limit of 100" in advice("holders", expect=3)[0][1]


def test_a_holder_of_a_deleted_wal_keeps_the_database_unopened(store, advice):
    with App(store) as app:
        managed.add_session(app, "s", 1)
        Path(f"{store}-wal").unlink()
        assert "deleted state.db-wal" in advice("holders", expect=3)[0][1]
        maintd("size", expect=3)
        assert not Path(f"{store}-wal").exists()


def test_a_pinned_and_a_huge_wal(store, advice, monkeypatch):
    with App(store) as app:
        managed.add_session(app, "s", 1)
        app.script("BEGIN; SELECT count(*) FROM sessions")
        assert f"pid {app.pid}) keeps a read open" in advice("wal")[0][1]
        app.sql("COMMIT")
        assert advice("wal")[0][0] == "ok"
        monkeypatch.setattr(system, "HUGE_WAL_BYTES", 100)
        assert advice("wal")[0][0] == "warning"


def test_modes_and_space(store, advice, monkeypatch):
    store.chmod(0o400)
    assert "read-only" in advice("ownership", expect=3)[0][1]
    for file in store.parent.glob("state.db*"):
        file.chmod(0o600)
    monkeypatch.setattr(files, "free_bytes", lambda path: 100_000_000)
    assert advice("space")[0][0] == "warning"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_folder_of_another_owner(store):
    os.chown(store, 4242, 4242)
    store.parent.chmod(0o700)
    assert "chown 4242" in next(system.of_ownership(store)).remedy


def test_wal_on_a_shared_filesystem(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text("a / ext4 rw 0 0\nb /my\\040share nfs4 rw 0 0\nc /my\\040share/disk xfs rw 0 0\n")
    monkeypatch.setattr(system, "MOUNTS", tmp_path / "mounts")
    cases = [("/my share/a.db", True), ("/my share/a.db", False), ("/my share/disk/a.db", True), ("/my shares/a", True)]
    assert [next(system.of_filesystem(Path(p), wal)).level for p, wal in cases] == ["warning", "ok", "ok", "ok"]


def test_which_versions_have_the_wal_reset_bug():
    versions = (3_040_001, 3_044_005, 3_044_006, 3_045_000, 3_050_007, 3_051_002, 3_051_003, LIBRARY_VERSION)
    assert [v for v in versions if list(system.of_library(v, True))] == [3_040_001, 3_044_005, 3_045_000, 3_051_002]
    assert not list(system.of_library(3_040_001, False))


@pytest.mark.parametrize(
    ("yaml", "warned"),
    [
        ("sessions:\n  retention_days: 30\n", False),
        ("sessions:\n  # why\n  auto_prune: true\n\n  retention_days: 30 # days\nother:\n  retention_days: 99\n", True),
        ("sessions: {auto_prune: yes, retention_days: 365}\n", False),
        ('"sessions":\n  "auto_prune": true\n  "retention_days": 30\n', True),
        ("usual: &usual {auto_prune: true, retention_days: 30}\nsessions: *usual\n", True),
        ("sessions:\n  auto_prune: true\n  retention_days: 30\n  cron:\n    retention_days: 365\n", True),
        ("sessions: [unclosed\n", False),
    ],
)
def test_hermes_pruning_before_us(store, advice, yaml, warned):
    (store.parent / "config.yaml").write_text(yaml)
    assert bool(advice("retention")) == warned


def test_old_copies(store, advice):
    Path(f"{store}.malformed-backup-20260101").write_bytes(b"x" * 2_000_000)
    assert "2.0 MB" in advice("old_copies")[0][1]


def test_a_store_with_no_copy_fails_and_one_that_cannot_be_written_is_fixed(store, advice):
    assert "There is no backup" in maintd("doctor", expect=3).out
    maintd("run-now", "backup")
    for _ in range(2):
        assert not advice("incidents")
        with App(store) as app:
            app.script("DROP TABLE messages_fts_trigram")
        assert "doctor --fix" in maintd("doctor", expect=3).out
        maintd("doctor", "--fix")
    assert "2 times" in advice("incidents")[0][1]
    stores.assert_sound(store)


def test_size_accounts_for_the_file_and_foresees_the_prune(make_store, make_target):
    store = make_store()
    (size,) = maintd("size", "--json", "--top", 3).json["databases"]
    assert sum(part["size_bytes"] for part in size["parts"]) + size["free_bytes"] == size["file_bytes"]
    assert {p["name"] for p in size["parts"] if p["kind"] == "search index"} == {"messages_fts", "messages_fts_trigram"}
    assert sum(source["messages"] for source in size["sources"]) == len(stores.contents(store)["messages"])
    assert len(size["largest_sessions"]) == 3
    assert size["largest_sessions"][0]["id"] in maintd("size").out
    assert managed.run(make_target(store))["prune"].figures["deleted"] == size["prunable_rows"]
    assert size["prunable_bytes"] == pytest.approx(size["file_bytes"] - store.stat().st_size, rel=0.4)

"""What the harness and a reading of the code found, each pinned where it does not depend on chance."""

from pathlib import Path

import pytest

from maintd import state
from maintd.sqlite import pacer
from maintd.sqlite.connection import value
from maintd.sqlite.database import Database
from tests.support import app, managed, stores
from tests.support.app import App


@pytest.mark.parametrize(("job", "step"), [("backup", "copying"), ("prune", "pruning")])
def test_a_job_waits_for_a_commit_in_rollback_journal_mode(store, make_target, job, step):
    app.sql(store, "PRAGMA journal_mode=DELETE")
    with App(store) as hermes:

        def commit_slowly():
            hermes.python("""
                import threading
                slow = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                slow.execute("BEGIN EXCLUSIVE")
                threading.Timer(0.5, slow.commit).start()
            """)

        assert managed.run(make_target(store), job, control=managed.At(step, commit_slowly))


def test_a_rebuild_changes_the_schema_in_three_commits(make_store, make_target, monkeypatch, rebuilding):
    """Each change can fail one statement of an application on an older SQLite."""
    store = make_store(sessions=16, messages=64)
    cookies, lock = set(), Database.lock

    def noting(db, writer, *args):
        lock(db, writer, *args)
        cookies.add(value(writer, "PRAGMA schema_version"))

    monkeypatch.setattr(Database, "lock", noting)
    monkeypatch.setattr(pacer, "WORK_S", 0)
    monkeypatch.setattr(pacer, "pause_after", lambda held_s: 0)
    managed.run(make_target(store), "fts")
    assert len(cookies | {app.value(store, "PRAGMA schema_version")}) - 1 == 3


def test_a_lossy_salvage_can_be_undone_to_the_file_that_it_replaced(store, make_target):
    """The incident's raw copy is from the first attempt, which may be days old."""
    target = make_target(store)
    stores.damage(store, "messages-leaf-zeroed")
    stores.damage(store, "sessions-leaf-zeroed")
    managed.repair(target, expect=3)
    app.sql(store, "INSERT INTO state_meta VALUES ('written', 'after the first attempt')")
    managed.repair(target, allow_loss=True)
    kept = Path(state.load(target).undo.raw_copy)
    assert app.sql(kept, "SELECT value FROM state_meta WHERE key = 'written'") == [("after the first attempt",)]


def test_a_backup_clears_away_a_note_of_the_points_that_was_cut_off(store, make_target):
    target = make_target(store)
    managed.check(target)
    (left := target.state_dir / ".points-local.json.partial").write_text("{")
    managed.run(target, "backup")
    assert not left.exists()

"""What may become a point, and which copy a restore takes."""

import shutil
from functools import partial

import pytest

from maintd.daemon import overview
from maintd.daemon.presence import Presence
from maintd.errors import AttentionError
from maintd.jobs.capture import Recorder
from maintd.restore import accepting, store
from tests.support import copies, managed, stores
from tests.support.app import App, script, sql, value
from tests.support.cli import maintd
from tests.support.points import capture, lose, restore

ADD = "INSERT INTO notes (body) VALUES ('new')"


def count_points(target):
    return len(list(copies.point_log(target).points()))


def test_a_moment_is_restored_in_place_and_undone(notes):
    maintd("run-now", "capture", "--db", notes.path)
    moment, then = capture(notes, ADD), stores.contents(notes.path)
    capture(notes, "DELETE FROM notes WHERE id < 100")
    after = stores.contents(notes.path)
    assert "the point of" in maintd("restore", "--at", moment, "--yes", "--db", notes.path).out
    assert stores.contents(notes.path) == then
    assert value(notes.path, "PRAGMA journal_mode") == "wal"
    managed.attend(notes, partial(store.undo, yes=True))
    assert stores.contents(notes.path) == after


def test_a_time_before_the_points_is_refused_with_a_range_that_can_be_typed_back(notes, tmp_path):
    capture(notes)
    said = restore(notes, at="3 days ago", expect=2).summary
    restore(notes, at=said.partition("kept from ")[2].partition(". ")[0], to=tmp_path / "first.db")


@pytest.mark.parametrize("fate", ["sound", "lost", "zeroed page"])
def test_a_bare_restore_takes_the_newest_good_state(notes, fate):
    managed.run(notes, "backup")
    capture(notes, ADD)
    captured = stores.contents(notes.path)
    if fate == "lost":
        lose(notes.path)
    elif fate == "zeroed page":
        with notes.path.open("r+b") as file:
            file.seek(5 * 4096)
            file.write(bytes(4096))
    else:
        script(notes.path, ADD)
    restore(notes)
    assert stores.contents(notes.path) == captured


def test_a_backup_that_is_newer_than_the_last_point_wins(notes):
    capture(notes)
    script(notes.path, ADD)
    managed.run(notes, "backup")
    truth = stores.contents(notes.path)
    lose(notes.path)
    restore(notes)
    assert stores.contents(notes.path) == truth


def test_a_session_comes_back_from_a_moment(target):
    session = value(target.path, "SELECT session_id FROM messages ORDER BY id DESC")
    query = "SELECT * FROM messages WHERE session_id = ?"
    moment, truth = capture(target), sql(target.path, query, session)
    capture(target, f"DELETE FROM messages WHERE session_id = '{session}'")
    maintd("restore", "--session", session, "--at", moment)
    assert sql(target.path, query, session) == truth
    maintd("restore", "--session", "nobody", "--at", moment, expect=2)


def test_an_index_that_the_application_keeps_rows_out_of_is_kept(notes, tmp_path):
    capture(
        notes,
        """
        CREATE VIRTUAL TABLE search USING fts5(body, content=notes, content_rowid=id);
        CREATE TRIGGER a AFTER INSERT ON notes BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
        CREATE TRIGGER d AFTER DELETE ON notes BEGIN
            INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body); END;
        CREATE TRIGGER u AFTER UPDATE ON notes BEGIN
            INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body);
            INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
        INSERT INTO notes (body) VALUES ('note found');
        """,
    )
    restore(notes, at="latest", to=tmp_path / "copy.db")
    assert sql(tmp_path / "copy.db", "SELECT body FROM search('note')") == [("note found",)]


def test_an_older_file_is_not_the_state_to_restore_even_once_its_sequence_has_caught_up(notes, tmp_path):
    shutil.copy(notes.path, tmp_path / "older")
    capture(notes, ADD)
    truth = stores.contents(notes.path)
    lose(notes.path)
    shutil.copy(tmp_path / "older", notes.path)
    capture(notes, expect=3)
    capture(notes, f"{ADD}; {ADD}", expect=3)
    assert count_points(notes) == 3
    restore(notes)
    assert stores.contents(notes.path) == truth


def test_a_byte_that_changed_unwritten_holds_captures_in_a_new_process_too(notes):
    recorder = Recorder(copies.repository(notes))
    with App(notes.path) as app:
        app.script(f"{ADD}; {ADD}; PRAGMA wal_checkpoint; {ADD}")
        recorder.capture()
        at = notes.path.read_bytes().index(b"note 250 ")
        with notes.path.open("r+b") as file:
            file.seek(at)
            file.write(b"v")
        with pytest.raises(AttentionError, match="SQLite did not write it"):
            recorder.capture()
    capture(notes, expect=3)
    restore(notes)
    assert value(notes.path, "SELECT body FROM notes WHERE id = 250").startswith("note 250")


def test_a_database_with_an_unsafe_holder_is_not_opened(notes):
    with App(notes.path) as app:
        app.sql(ADD)
        notes.path.with_name("notes.db-wal").unlink()
        capture(notes, expect=3)
        assert count_points(notes) == 0
        assert not notes.path.with_name("notes.db-wal").exists()


@pytest.mark.parametrize("way_out", ["restore", "accept"])
def test_a_wipe_is_an_alarm_even_without_the_state_folder_until_a_person_decides(notes, way_out):
    capture(notes)
    truth = stores.contents(notes.path)
    shutil.rmtree(notes.state_home)
    lose(notes.path)
    capture(notes, "CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT)", expect=3)
    assert overview.gather(notes, Presence()).problems[0].kind == "history_missing"
    managed.run(notes, "backup", expect=3)
    if way_out == "restore":
        restore(notes)
        assert stores.contents(notes.path) == truth
    else:
        managed.attend(notes, partial(accepting.accept, yes=True))
    capture(notes, ADD)
    decided = stores.contents(notes.path)
    lose(notes.path)
    restore(notes)
    assert stores.contents(notes.path) == decided


def test_a_capture_does_not_wait_for_a_run(notes):
    managed.run(notes, "backup", control=managed.At("compressing", lambda: capture(notes, ADD)))
    truth = stores.contents(notes.path)
    lose(notes.path)
    restore(notes)
    assert stores.contents(notes.path) == truth


@pytest.mark.parametrize(("fate", "code"), [("emptied", 3), ("older", 3), ("deleted", 0), ("vacuumed", 0)])
def test_with_no_sequence_a_replaced_file_is_told_from_a_deletion(tmp_path, make_target, fate, code):
    target, table = make_target(tmp_path / "plain.db"), "CREATE TABLE t (x);"
    script(target.path, f"{table} INSERT INTO t VALUES (1)")
    older = target.path.read_bytes()
    capture(target, "INSERT INTO t VALUES (zeroblob(50000))")
    if fate in ("emptied", "older"):
        target.path.write_bytes(older if fate == "older" else b"")
    changes = {"emptied": table, "deleted": "DELETE FROM t", "vacuumed": "DELETE FROM t; VACUUM"}
    capture(target, changes.get(fate), expect=code)


def test_a_session_with_no_message_comes_back_from_a_point(empty, make_target):
    target = make_target(empty)
    capture(target, "INSERT INTO sessions (id, source, started_at) VALUES ('bare', 'cli', unixepoch())")
    capture(target, "DELETE FROM sessions")
    maintd("restore", "--session", "bare")
    assert sql(empty, "SELECT id FROM sessions") == [("bare",)]

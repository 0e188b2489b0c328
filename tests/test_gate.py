"""Every write to a managed file passes the gate, which asks the same of every caller."""

import os
import shutil

import pytest

from maintd import gate, runner
from maintd.apps.permits import Operation, Permits
from maintd.base import files
from maintd.control import Control
from maintd.restore import sessions
from maintd.sqlite import overwrite, wal
from maintd.visit import visiting
from tests.support import app, managed
from tests.support.app import App


def in_a_slice(visit):
    with visit.db.slice() as writer:
        writer.execute("DELETE FROM messages WHERE id = 1")


def on_the_writer(visit):
    with visit.db.writer() as writer:
        writer.execute("DELETE FROM messages WHERE id = 1")


def overwriting(visit):
    new = shutil.copy(visit.target.path, visit.scratch("new.db"))
    with overwrite.overwriting(visit.target.path, new, visit.control, wal=True):
        pass


WRITES = [in_a_slice, on_the_writer, overwriting, lambda v: v.db.vacuum(), lambda v: wal.truncate(v.db)]


@pytest.mark.parametrize("write", WRITES, ids=range(len(WRITES)))
def test_a_write_around_the_gate_fails_a_test(target, write):
    with visiting(target, Control(), wait_s=0) as visit:
        with pytest.raises(RuntimeError, match="around the gate"):
            write(visit)
        assert app.value(target.path, "SELECT count(*) FROM messages") == 1200
        with gate.writing(visit, "shrink"):
            write(visit)


def test_vacuum_waits_for_the_applications_own_upkeep(target, monkeypatch):
    monkeypatch.setattr("maintd.apps.hermes.locks.PATIENCE_S", 0.1)
    app.script(target.path, "CREATE TABLE filler AS SELECT zeroblob(800000); DROP TABLE filler")
    with os.fdopen(files.try_lock(target.path.with_name("state.db.auto-maintenance.lock"))):
        assert "upkeep of its own" in managed.run(target, "vacuum")["vacuum"].summary


def test_no_session_is_added_while_history_is_missing(target):
    session = app.value(target.path, "SELECT session_id FROM messages")
    managed.run(target, "backup")
    app.script(target.path, "DELETE FROM messages; DELETE FROM sqlite_sequence")
    assert managed.check(target, quick=True).health == "history_missing"
    result = managed.attend(target, lambda visit: sessions.restore_session(visit, session, None), expect=3)
    assert "History went missing" in result.summary
    assert app.value(target.path, "SELECT count(*) FROM messages") == 0


def test_what_the_survey_has_not_seen_is_refused(target):
    with App(target.path) as application:
        application.python("""
            db = sqlite3.connect(path)
            db.create_function("theirs", 1, str)
            db.executescript("CREATE TABLE log (a); CREATE TRIGGER t AFTER DELETE ON log BEGIN SELECT theirs(1); END")
        """)
    permits = runner.consult(target, Control(), lambda visit: Permits(visit.layout()))
    assert permits.refusal(Operation.CHANGE_ROWS, "messages") is None
    assert "theirs" in permits.refusal(Operation.CHANGE_ROWS, "log")
    assert permits.refusal(Operation.CHANGE_ROWS, "unheard_of")

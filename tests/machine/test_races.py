"""Checkpoints, copies and swapped files that come at the wrong moment."""

import shutil
from contextlib import closing

import pytest

from maintd.control import Control
from maintd.errors import BusyError, DeferredError
from maintd.sqlite import database, overwrite, raw
from maintd.sqlite.admission import admitted
from maintd.sqlite.database import Database
from maintd.visit import visiting
from tests.support import app, managed
from tests.support.app import App
from tests.support.managed import At
from tests.support.situations import more_notes

COUNT = "SELECT count(*) FROM notes"


def checkpoint_is_refused(holder):
    return holder.sql("PRAGMA wal_checkpoint(PASSIVE)")[0][0] == 1


def test_nobody_is_in_a_checkpoint_while_a_commit_of_ours_may_restart_the_wal(notes, make_notes):
    new = make_notes("delete", "new")
    with App(notes) as holder, admitted(notes), closing(Database(notes, Control(), 5)) as db:
        holder.sql(COUNT)
        with db.slice():
            assert checkpoint_is_refused(holder)
        assert not checkpoint_is_refused(holder)
        with db.writer() as writer:
            refused = []
            writer.set_progress_handler(lambda: bool(refused.append(checkpoint_is_refused(holder))), 50)
            db.vacuum()
        assert refused[-1] and not checkpoint_is_refused(holder)
        db.close()
        with overwrite.overwriting(notes, new, Control(), wal=True):
            assert checkpoint_is_refused(holder)
        assert not checkpoint_is_refused(holder)


def test_a_slice_waits_for_a_checkpoint_and_keeps_no_lock_meanwhile(notes):
    with App(notes) as holder, admitted(notes), closing(Database(notes, Control(), 5)) as db:
        holder.sql(COUNT)
        holder.python("import fcntl; shm = open(path + '-shm', 'r+b'); fcntl.lockf(shm, fcntl.LOCK_EX, 1, 121)")
        with pytest.raises(BusyError), db.slice(patience_s=0.1):
            pass
        holder.script("PRAGMA busy_timeout=0;" + more_notes(1))


def test_slices_do_not_pile_up_behind_a_reader(notes, monkeypatch):
    monkeypatch.setattr(database, "_WAL_GROWTH_BYTES", 1_000_000)
    monkeypatch.setattr(database, "PATIENCE_S", 0.1)
    with App(notes) as reader, admitted(notes), closing(Database(notes, Control(), 5)) as db:
        reader.script(f"BEGIN; {COUNT}")
        with pytest.raises(DeferredError, match=f"pid {reader.pid}"):
            for _ in range(10):
                with db.slice() as writer:
                    writer.execute("INSERT INTO notes (body) VALUES (zeroblob(400000))")
        assert raw.sidecar(notes, "-wal").stat().st_size < 1_500_000


def test_a_file_that_is_swapped_in_gets_neither_our_commits_nor_our_wal(notes, make_notes, make_target):
    other = make_notes(folder="other")
    app.script(other, more_notes(300))
    before = other.read_bytes()
    with visiting(make_target(notes), Control(), wait_s=0) as visit, admitted(notes):
        with visit.db.slice() as writer:
            writer.execute("DELETE FROM notes WHERE id < 100")
        with pytest.raises(BusyError, match="replaced"), visit.db.slice() as writer:
            writer.execute("DELETE FROM notes")
            other.replace(notes)
        visit.reopen()
        with pytest.raises(BusyError, match="replaced"):
            visit.layout()
    assert (notes.read_bytes() == before, app.value(notes, COUNT)) == (True, 800)


def test_a_copy_can_be_put_over_the_file_after_we_wrote_to_it(notes, make_notes, make_target):
    other = make_notes(folder="other")
    app.script(other, more_notes(300))
    with visiting(make_target(notes), Control(), wait_s=0) as visit, admitted(notes), visit.db.slice() as writer:
        writer.execute("DELETE FROM notes")
    assert raw.sidecar(notes, "-wal").stat().st_size == 0
    shutil.copyfile(other, notes)
    assert app.value(notes, COUNT) == 800


def test_no_wal_stays_because_the_application_closed_while_we_read(notes, make_target):
    managed.run(make_target(notes), "backup", control=At("copying", lambda: app.script(notes, more_notes(1))))
    assert (raw.sidecar(notes, "-wal").stat().st_size, app.value(notes, COUNT)) == (0, 501)


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_raw_copy_shows_one_moment_although_a_write_comes_at_every_turn(make_notes, tmp_path, journal):
    notes, copy = make_notes(journal), tmp_path / "copy.db"
    app.script(notes, more_notes(1000, 2000) + "UPDATE notes SET body = 0 WHERE id IN (1, 1500)")

    class Writing(Control):
        def check(self):
            writer.python("""
                import contextlib
                with contextlib.suppress(sqlite3.OperationalError):
                    db.executescript("UPDATE notes SET body = body + 1 WHERE id IN (1, 1500); PRAGMA wal_checkpoint")
            """)

    with App(notes) as writer:
        writer.script("PRAGMA busy_timeout=0; PRAGMA synchronous=OFF")
        assert raw.copy(notes, copy, Writing())
    first, last = app.sql(copy, "SELECT body FROM notes WHERE id IN (1, 1500)")
    assert first == last != (0,)

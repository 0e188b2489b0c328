"""A journal is rolled back only when its writer is dead."""

from contextlib import closing

import pytest

from maintd.base import mounts
from maintd.control import Control
from maintd.errors import AttentionError
from maintd.sqlite import holders, raw
from maintd.sqlite.connection import value
from maintd.sqlite.database import Database
from tests.support import app, managed
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.situations import connect_through, lose_locks

SPILLED = "PRAGMA cache_size=5; BEGIN; UPDATE notes SET body = printf('%.300c', 'b')"
IN_MEMORY = "BEGIN; UPDATE notes SET body = printf('%.300c', 'b')"
BODIES = "SELECT substr(body, 1, 1), count(*) FROM notes GROUP BY 1"


@pytest.fixture
def notes(make_notes):
    return make_notes("delete")


@pytest.mark.parametrize("transaction", [SPILLED, IN_MEMORY])
@pytest.mark.parametrize("vfs", ["unix-dotfile", "unix-none", "unix"])
def test_an_open_transaction_is_left_alone_and_out_of_the_backup(notes, make_target, vfs, transaction):
    target = make_target(notes)
    with App(notes) as writer:
        connect_through(writer, vfs).script(transaction)
        lose_locks(writer)
        assert [holder.pid for holder in holders.unsafe(notes)] == [writer.pid]
        assert managed.check(target, quick=True).health == "unsafe_holder"
        assert "raw copies" in managed.run(target, expect=3)["backup"].summary
        writer.sql("COMMIT")
    assert (app.sql(notes, BODIES), app.value(notes, "PRAGMA integrity_check")) == ([("b", 500)], "ok")


def test_a_connection_that_has_not_looked_at_the_holders_leaves_it_alone_too(notes):
    with App(notes) as writer, closing(Database(notes, Control(), 5)) as db:
        with db.read() as reader, db.writer():
            value(reader, "SELECT count(*) FROM notes")
        connect_through(writer, "unix-none").script(SPILLED)
        for use in (db.read, db.writer):
            with pytest.raises(AttentionError, match="without a lock"), use():
                pass
        writer.sql("COMMIT")
    assert app.sql(notes, BODIES) == [("b", 500)]


@pytest.mark.parametrize("vfs", ["unix-dotfile", "unix-none"])
def test_a_writer_that_was_caught_once_stays_unsafe_until_it_ends(notes, vfs):
    with App(notes) as writer:
        connect_through(writer, vfs).script(IN_MEMORY)
        maintd("check", "--quick", "--db", notes, expect=3)
        writer.sql("COMMIT")
        assert f"pid {writer.pid}" in maintd("run-now", "vacuum", "--db", notes, expect=3).out
    maintd("check", "--quick", "--db", notes)


def test_a_writer_outside_our_container_is_noticed(notes, container):
    with App(notes) as writer:
        connect_through(writer, "unix-none").script(SPILLED)
        assert "cannot see" in container.maintd("check", "--quick", "--db", notes, expect=3, alone=True).out
        writer.sql("COMMIT")
    assert app.sql(notes, BODIES) == [("b", 500)]


@pytest.mark.parametrize("on_a_share", [False, True])
def test_the_journal_of_a_crash_is_rolled_back_unless_another_machine_may_own_it(
    notes, make_target, monkeypatch, on_a_share
):
    monkeypatch.setattr(mounts, "table", lambda: f"disk / {'nfs4' if on_a_share else 'ext4'} rw 0 0")
    with App(notes) as writer:
        writer.script(SPILLED)
        writer.kill()
    assert managed.check(make_target(notes), quick=True).healthy != on_a_share
    assert raw.sidecar(notes, "-journal").exists() == on_a_share
    assert app.sql(notes, BODIES) == [("a", 500)]


@pytest.mark.parametrize("journal", ["delete", "persist"])
def test_a_busy_writer_that_locks_is_never_suspected_and_never_fails_a_read(notes, journal):
    with App(notes) as writer, closing(Database(notes, Control(), 5)) as db:
        writer.python(f"""
            import threading, time
            done = threading.Event()
            def write():
                own = sqlite3.connect(path, isolation_level=None, timeout=30)
                own.executescript("PRAGMA journal_mode={journal}; PRAGMA synchronous=OFF")
                while not done.wait(0.0005):
                    for end in ("ROLLBACK", "COMMIT"):
                        own.executescript("BEGIN IMMEDIATE; UPDATE notes SET body = random() WHERE id = 1;" + end)
            (thread := threading.Thread(target=write)).start()
        """)
        try:
            for _ in range(1000):
                with db.read() as reader:
                    assert value(reader, "SELECT max(id) FROM notes") == 500
                with db.writer():
                    pass
        finally:
            writer.python("done.set(); thread.join()")

from contextlib import closing
from types import SimpleNamespace

import pytest

from maintd.control import Control
from maintd.sqlite import database
from maintd.sqlite.admission import admitted
from maintd.sqlite.connection import open_throwaway, value
from maintd.sqlite.database import Database
from maintd.sqlite.faults import SqliteError
from tests.support import app
from tests.support.app import App, AppError


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_slice_is_one_transaction_that_holds_the_write_lock(store, journal):
    app.sql(store, f"PRAGMA journal_mode={journal}")
    with admitted(store), closing(Database(store, Control(), 5)) as db, App(store) as other:
        other.sql("PRAGMA busy_timeout=0")
        with pytest.raises(ZeroDivisionError), db.slice() as writer:
            with pytest.raises(AppError, match="locked"):
                other.sql("BEGIN IMMEDIATE")
            writer.execute("DELETE FROM messages")
            raise ZeroDivisionError
        assert other.value("SELECT count(*) FROM messages") == 1200


def test_the_wal_starts_afresh_although_a_write_lands_during_each_checkpoint(store, monkeypatch):
    empty_wal = database._empty_wal

    def overtaken(writer):
        other.script("BEGIN; INSERT INTO filler VALUES (1)")
        waiting = ["COMMIT"]

        def wal_checkpoint(name):
            result = writer.wal_checkpoint(name)
            while waiting:
                other.sql(waiting.pop())
            return result

        empty_wal(SimpleNamespace(wal_checkpoint=wal_checkpoint))

    monkeypatch.setattr(database, "_empty_wal", overtaken)
    with admitted(store), closing(Database(store, Control(), 5)) as db, App(store) as other:
        other.sql("PRAGMA wal_autocheckpoint=0")
        other.sql("CREATE TABLE filler (data)")
        for _ in range(10):
            with db.slice() as writer:
                writer.execute("INSERT INTO filler VALUES (zeroblob(1000000))")
        assert store.with_name("state.db-wal").stat().st_size < 2_000_000


def test_closing_never_checkpoints(store):
    before = store.read_bytes()
    with admitted(store), closing(Database(store, Control(), 5)) as db, db.writer() as writer:
        writer.execute("DELETE FROM messages WHERE id = 1")
    assert store.read_bytes() == before
    assert app.value(store, "SELECT count(*) FROM messages") == 1199


def test_throwaway_connections_change_a_copy_side_by_side_and_never_its_file(store):
    app.sql(store, "PRAGMA journal_mode=DELETE")
    before = store.read_bytes()
    with closing(open_throwaway(store)) as one, closing(open_throwaway(store)) as other:
        one.execute("BEGIN; DELETE FROM messages; CREATE TABLE big AS SELECT zeroblob(50000000)")
        other.execute("BEGIN; DELETE FROM messages WHERE id > 1")
        assert [value(db, "SELECT count(*) FROM messages") for db in (one, other)] == [0, 1]
        with pytest.raises(SqliteError):
            one.execute("COMMIT")
    assert store.read_bytes() == before

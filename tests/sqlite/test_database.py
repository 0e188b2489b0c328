from contextlib import closing

import pytest

from maintd.control import Control
from maintd.sqlite.database import Database
from tests.support import app
from tests.support.app import App, AppError


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_slice_is_one_transaction_that_holds_the_write_lock(store, journal):
    app.sql(store, f"PRAGMA journal_mode={journal}")
    with closing(Database(store, Control(), 5)) as db, App(store) as other:
        other.sql("PRAGMA busy_timeout=0")
        with pytest.raises(ZeroDivisionError), db.slice() as writer:
            with pytest.raises(AppError, match="locked"):
                other.sql("BEGIN IMMEDIATE")
            writer.execute("DELETE FROM messages")
            raise ZeroDivisionError
        assert other.value("SELECT count(*) FROM messages") == 1200


def test_closing_never_checkpoints(store):
    before = store.read_bytes()
    with closing(Database(store, Control(), 5)) as db, db.writer() as writer:
        writer.execute("DELETE FROM messages WHERE id = 1")
    assert store.read_bytes() == before
    assert app.value(store, "SELECT count(*) FROM messages") == 1199

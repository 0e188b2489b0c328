"""Sizes that are ordinary, though large."""

import pytest

from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import add_session


def test_a_message_of_100_mb(make_store, make_target, tmp_path):
    # Of tool output the newer layout indexes only the start, which keeps this test short.
    store = make_store(stores.NEWER, sessions=0, messages=0)
    with App(store) as hermes:
        for id, age in (("old", 99), ("new", 1)):
            add_session(hermes, id, age, texts=())
            hermes.sql(
                "INSERT INTO messages (session_id, role, content, timestamp) "
                "SELECT id, 'tool', replace(hex(zeroblob(10000000)), '00', 'some text '), started_at "
                "FROM sessions WHERE id = ?",
                id,
            )
    managed.run(make_target(store))
    assert app.sql(store, "SELECT session_id, length(content) FROM messages") == [("new", 100_000_000)]
    maintd("restore", "--to", tmp_path / "restored.db")
    assert app.value(tmp_path / "restored.db", "SELECT sum(length(content)) FROM messages") == 200_000_000


@pytest.mark.timeout(600)
def test_a_session_of_200_000_messages(make_store, make_target):
    store = make_store(sessions=0, messages=0)
    with App(store) as hermes:
        add_session(hermes, "long", 99, texts=())
        hermes.sql("""
            WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000)
            INSERT INTO messages (session_id, role, content, timestamp) SELECT 'long', 'user', 'm' || i, i FROM n
        """)
    assert managed.run(make_target(store))["prune"].figures["deleted"] == {"sessions": 1, "messages": 200_000}
    stores.assert_sound(store)

"""Salvage takes a search index over where it can, and never hands back a bad one."""

import pytest

from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.fts_faults import FAULTS

BOTH = ["0.19.0", stores.NEWER]
PICTURE = '\0json:[{"type": "text", "text": "a picture of a lighthouse"}]'


def blocks(store):
    return set(app.sql(store, "SELECT * FROM messages_fts_trigram_data WHERE id > 10"))


@pytest.mark.parametrize("layout", BOTH)
def test_with_every_row_kept_the_index_is_the_old_one(make_store, make_target, layout):
    store = make_store(layout)
    before = blocks(store)
    stores.damage(store, "messages-root-zeroed")
    managed.repair(make_target(store))
    assert blocks(store) == before
    stores.assert_sound(store)


@pytest.mark.parametrize(("layout", "mended"), [("0.19.0", True), (stores.NEWER, False)])
def test_with_rows_lost_an_inline_index_is_mended_and_another_built_anew(make_store, make_target, layout, mended):
    store = make_store(layout)
    with App(store) as hermes:
        hermes.sql("UPDATE messages SET content = ? WHERE id % 2", PICTURE)
        hermes.sql("INSERT INTO messages_fts_trigram (messages_fts_trigram) VALUES ('optimize')")
    before = blocks(store)
    stores.damage(store, "messages-leaf-zeroed")
    assert not managed.repair(make_target(store), allow_loss=True).figures["salvage"]["lossless"]
    assert (before <= blocks(store)) is mended
    stores.assert_sound(store)
    app.sql(store, "DELETE FROM messages")
    stores.assert_sound(store)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_index_on_readable_pages_is_not_handed_back(make_store, make_target, fault):
    store = make_store(sessions=40, messages=300)
    truth = stores.contents(store)
    app.script(store, FAULTS[fault].format(t="messages_fts_trigram"))
    stores.damage(store, "messages-root-zeroed")
    assert managed.repair(make_target(store), allow_loss=True).figures["rungs"] == ["salvage"]
    assert stores.contents(store) == truth
    stores.assert_sound(store)

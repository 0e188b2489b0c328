"""The 31 kinds of damage, from diagnosis to a store that real Hermes uses.

Each kind meets one layout with a backup, and the other without. MAINTD_SEEDS=0,1,2 runs every pair on each seed.
"""

import os
from pathlib import Path

import pytest

from tests.support import app, managed, stores
from tests.support.app import App, AppError
from tests.support.fts_faults import FAULTS

DERIVED = ("fts-", "schema-", "index-")
NOTHING_LEFT = ("file-empty", "file-all-zero")
DESTROYS_ROWS = (
    "messages-leaf-zeroed",
    "messages-overflow-broken",
    "messages-page-misdirected",
    "sessions-leaf-zeroed",
    "file-truncated",
)
SEEDS = [int(seed) for seed in os.environ.get("MAINTD_SEEDS", "").split(",") if seed]


def cases(usual_seeds, turn):
    layouts = list(zip(("0.19.0", stores.NEWER), usual_seeds, strict=True))
    if SEEDS:
        return [(kind, layout, seed) for kind in stores.DAMAGE_KINDS for layout, _ in layouts for seed in SEEDS]
    return [(kind, *layouts[(at + turn) % 2]) for at, kind in enumerate(stores.DAMAGE_KINDS)]


def next_write_fails(store, tmp_path):
    for file in store.parent.glob("state.db*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    try:
        with App(tmp_path / "state.db") as hermes:
            managed.add_session(hermes, "next", 0)
    except AppError:
        return True
    return False


def assert_usable(store, layout):
    stores.assert_sound(store)
    if layout != stores.NEWER:
        with App(store).open_hermes() as hermes:
            found = hermes.python("""
                hermes.create_session('after', 'cli')
                row = hermes.append_message('after', 'user', 'healedword')
                result = [hit['id'] for hit in hermes.search_messages('healedword')] == [row]
            """)
        assert found


@pytest.mark.parametrize(("kind", "layout", "seed"), cases((0, 1), turn=0))
def test_with_a_backup(make_store, make_target, tmp_path, layout, seed, kind):
    store = make_store(layout)
    target, truth = make_target(store), stores.contents(store)
    definitions = stores.definitions(store)
    managed.run(target, "backup")
    stores.damage(store, kind, seed)
    damaged = store.read_bytes()
    if next_write_fails(store, tmp_path):
        assert managed.check(target, quick=True).health == "damaged"
    assert managed.check(target).health == "damaged"
    assert store.read_bytes() == damaged

    result = managed.repair(target, allow_loss=kind in (*DESTROYS_ROWS, *NOTHING_LEFT))
    assert (result.figures["sessions"], result.figures["messages"]) == (150, 1200)
    assert Path(result.figures["raw_copy"]).read_bytes() == damaged
    assert stores.contents(store) == truth
    assert stores.definitions(store) == definitions
    assert app.value(store, "PRAGMA journal_mode") == "wal"
    assert_usable(store, layout)


@pytest.mark.parametrize(("kind", "layout", "seed"), cases((1, 2), turn=1))
def test_installed_only_after_the_damage(make_store, make_target, tmp_path, layout, seed, kind):
    store = make_store(layout)
    target, truth = make_target(store), stores.contents(store)
    stores.damage(store, kind, seed)
    damaged, lender = store.read_bytes(), None
    if kind in NOTHING_LEFT:
        managed.repair(target, allow_loss=True, expect=2)
        assert store.read_bytes() == damaged
        return
    assert managed.check(target).health == "damaged"
    if kind == "schema-garbage-messages":
        assert "--schema-from" in managed.repair(target, allow_loss=True, expect=3).summary
        assert store.read_bytes() == damaged
        lender = make_store(layout, tmp_path / "lender.db", sessions=0, messages=0)

    result = managed.repair(target, allow_loss=not kind.startswith(DERIVED), schema_from=lender)
    healed = stores.contents(store)
    if kind in DESTROYS_ROWS:
        report = result.figures["salvage"]["tables"]
        for table in ("sessions", "messages"):
            assert len(set(healed[table]) & set(truth[table])) >= report[table]["kept"] > len(truth[table]) / 2
    else:
        assert healed == truth
    assert_usable(store, layout)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("index", ["messages_fts", "messages_fts_trigram"])
def test_faults_inside_a_search_index(make_store, make_target, tmp_path, index, fault):
    store = make_store(sessions=40, messages=300)
    target, truth = make_target(store), stores.contents(store)
    app.script(store, FAULTS[fault].format(t=index))
    if next_write_fails(store, tmp_path):
        assert managed.check(target, quick=True).health == "damaged"
    assert managed.repair(target).figures["rungs"] == ["rebuild_fts"]
    assert stores.contents(store) == truth
    stores.assert_sound(store)

"""A routine week: seven more days expire on a store that maintd already keeps."""

from dataclasses import replace

import pytest

from maintd.config.settings import PruneSettings
from maintd.control import Control
from maintd.errors import NoSpaceError
from maintd.health import fts_full
from maintd.sqlite import pacer
from maintd.sqlite.connection import open_writer
from maintd.sqlite.segments import COOKIE_BYTES, varints
from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.managed import DAY, add_message, add_session

INDEXES = ["messages_fts", "messages_fts_trigram"]
STRUCTURED = '\0json:[{"type": "text", "text": "a picture of a lighthouse"}]'
CHECK = "INSERT INTO messages_fts_trigram (messages_fts_trigram, rank) VALUES ('integrity-check', 1)"
BIGGEST = "(SELECT id >> 37 FROM messages_fts_trigram_data GROUP BY 1 ORDER BY count(*) DESC LIMIT 1)"
BAD_LEAF = f"UPDATE messages_fts_trigram_data SET block = zeroblob(99) WHERE id = ({BIGGEST} << 37) + 20"
INLINE = pytest.mark.parametrize("store", ["0.19.0"], indirect=True)


@pytest.fixture(params=["0.19.0", stores.NEWER])
def store(request, make_store, make_target):
    store = make_store(request.param)
    assert managed.run(make_target(store))["fts"].figures["merged"] == INDEXES
    return store


@pytest.fixture
def week(store, make_target):
    return make_target(store, prune=PruneSettings(older_than_s=50 * DAY))


def cookie(store):
    return app.value(store, "PRAGMA schema_version")


def index_bytes(store):
    return [app.value(store, f"SELECT sum(length(block)) FROM {index}_data") for index in INDEXES]


def levels(store):
    return varints(app.value(store, "SELECT block FROM messages_fts_trigram_data WHERE id = 10")[COOKIE_BYTES:])[0]


def test_the_schema_stays_and_the_indexes_are_as_small_as_after_a_rebuild(store, week, monkeypatch):
    before, height = cookie(store), levels(store)
    results = managed.run(week)
    assert results["prune"].figures["deleted"]["messages"] > 30
    assert results["fts"].figures == {"rebuilt": [], "merged": INDEXES, "fresh": [], "held": {}, "rows": {}}
    assert cookie(store) == before
    assert levels(store) <= height  # or each week would make the application's own merges longer
    stores.assert_sound(store)
    assert managed.run(week)["fts"].figures["fresh"] == INDEXES
    merged = index_bytes(store)
    monkeypatch.setattr("maintd.jobs.fts.to_rebuild", lambda visit, layout, indexes: indexes)
    assert managed.run(week, "fts")["fts"].figures["rebuilt"] == INDEXES
    assert merged == pytest.approx(index_bytes(store), rel=0.02)


@INLINE
def test_beside_live_hermes(store, week):
    with app.LiveWriter(store, "--churn") as writer:
        before = cookie(store)
        assert managed.run(week)["fts"].figures["merged"] == INDEXES
        assert cookie(store) == before
    writer.assert_undisturbed()
    stores.assert_sound(store)


@INLINE
@pytest.mark.parametrize("full_check", [False, True])
def test_a_run_checks_each_index_once(week, monkeypatch, full_check):
    checked, compare = [], fts_full._compare
    monkeypatch.setattr(fts_full, "_compare", lambda *args: checked.append(args[1].name) or compare(*args))
    assert managed.run(week, full_check=full_check)["fts"].figures["merged"] == INDEXES
    assert sorted(checked) == INDEXES


@pytest.mark.parametrize("damage", [BAD_LEAF, "INSERT INTO messages_fts_trigram_idx VALUES (1999, x'', 2)"])
def test_a_damaged_index_is_rebuilt_and_never_merged(store, week, damage):
    app.sql(store, damage)
    figures = managed.run(week)["fts"].figures
    assert "messages_fts_trigram" in set(figures["rebuilt"]) - set(figures["merged"])
    stores.assert_sound(store)


@INLINE
def test_without_room_for_the_check_nothing_is_merged(week, monkeypatch):
    def no_room(*args):
        raise NoSpaceError("There is no room.", "Free some.")

    monkeypatch.setattr("maintd.copying.copy_pages", no_room)
    with App(week.path) as holder:
        before = holder.value("PRAGMA schema_version")
        assert managed.run(week, expect=1)["fts"].summary == "There is no room. Free some."
        assert holder.value("PRAGMA schema_version") == before
    assert managed.run(week)["fts"].figures["rebuilt"] == INDEXES


def test_every_commit_of_a_merge_leaves_a_sound_index_that_the_next_run_finishes(store, week, tmp_path, monkeypatch):
    """What a kill would leave, while the application writes in every pause."""
    monkeypatch.setattr(pacer, "WORK_S", 0)
    monkeypatch.setattr("maintd.search.merge.PAGES_PER_STEP", 12)
    left = []

    class Copying(Control):
        merging = False

        def step(self, name, total=None):
            self.merging = name == "merging messages_fts_trigram"

        def sleep(self, seconds):
            if self.merging:
                add_message(hermes, "live", f"fresh{len(left)}x")
                hermes.sql(CHECK)
                left.append(tmp_path / f"left{len(left)}.db")
                hermes.sql("VACUUM INTO ?", str(left[-1]))

    with App(store) as hermes:
        add_session(hermes, "live", 0)
        managed.run(week, control=Copying())
        assert hermes.value("SELECT count(*) FROM messages_fts_trigram('fresh')") >= len(left) > 3
    stores.assert_sound(store)

    halfway = left[2]
    target = replace(week, path=halfway, name="halfway")
    assert "messages_fts_trigram" in managed.run(target, full_check=True)["fts"].figures["merged"]
    stores.assert_sound(halfway)
    assert index_bytes(halfway)[1] == pytest.approx(index_bytes(store)[1], rel=0.02)


def test_rows_indexed_by_another_nul_rule_get_the_applications_present_one(store, week):
    with App(store) as hermes:
        add_session(hermes, "expires", 55, texts=[STRUCTURED])
        add_session(hermes, "stays", 1, texts=())
        ours = open_writer(store)
        insert = "INSERT INTO messages (session_id, role, content, timestamp) VALUES ('stays', 'user', ?, 4e9)"
        ours.execute(insert, (STRUCTURED,))
        ours.close()
        add_message(hermes, "stays", STRUCTURED)
        assert managed.run(week)["fts"].figures["merged"] == INDEXES
        stores.assert_sound(store)
        hermes.sql("DELETE FROM messages WHERE session_id = 'stays'")
    stores.assert_sound(store)


@pytest.mark.parametrize("store", [stores.NEWER], indirect=True)
def test_sessions_whose_source_changed_enter_and_leave_the_substring_index(store, week):
    with App(store) as hermes:
        add_session(hermes, "enters", 1, texts=["an xylophonist"], source="cron")
        add_session(hermes, "leaves", 1, texts=["a zeppelinist"])
        hermes.sql("UPDATE sessions SET source = iif(id = 'enters', 'cli', 'cron') WHERE id IN ('enters', 'leaves')")
        assert managed.run(week)["fts"].figures["merged"] == INDEXES
        hits = [hermes.value("SELECT count(*) FROM messages_fts_trigram(?)", word) for word in ("xyloph", "zeppel")]
    assert hits == [1, 0]
    stores.assert_sound(store)

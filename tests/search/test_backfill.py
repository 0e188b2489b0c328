"""A store is writable first, and its search fills in behind the application."""

import shutil
from functools import partial

import pytest

from maintd.config.settings import VacuumSettings
from maintd.control import Control
from maintd.restore.store import restore
from maintd.search import backfill
from maintd.sqlite import pacer, raw
from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.fts_faults import FAULTS
from tests.support.managed import At, add_message, add_session

INDEXES = ("messages_fts", "messages_fts_trigram")
PICTURE = '\0json:[{"type": "text", "text": "a picture of a lighthouse"}]'
INLINE = pytest.mark.parametrize("store", ["0.19.0"], indirect=True)


@pytest.fixture(params=["0.19.0", stores.NEWER])
def store(request, make_store, monkeypatch):
    monkeypatch.setattr("maintd.search.complete.LATER_FROM_BYTES", 0)
    monkeypatch.setattr(pacer, "WORK_S", 0)
    monkeypatch.setattr(pacer, "pause_after", lambda held_s: 0)
    store = make_store(request.param, sessions=30, messages=200)
    with App(store) as hermes:
        add_session(hermes, "pictures", 1, texts=[PICTURE])
    return store


def run_restore(target, control=None, expect=0):
    return managed.attend(target, partial(restore, backup=None, to=None, yes=True), control, expect, command="restore")


def back_up_and_lose(target):
    managed.run(target, "backup")
    raw.remove(target.path)


def assert_whole(store):
    stores.assert_sound(store)
    with App(store) as hermes:
        assert hermes.sql("SELECT key FROM state_meta WHERE key GLOB 'fts_rebuild*'") == []
        for index in INDEXES:
            assert hermes.sql(f"SELECT k FROM {index}_config") == [("version",)]
        hermes.sql("DELETE FROM messages")  # which spoils an index that lacks a row, or has it by another rule
    stores.assert_sound(store)


class Meddling(Control):
    """In each pause of the filling, the application adds a row, and edits and deletes old and new ones."""

    def __init__(self, hermes, stop_after=None):
        super().__init__()
        self.hermes, self.stop_after, self.filling, self.lowest = hermes, stop_after, False, []

    def step(self, name, total=None):
        self.filling = name == backfill.STEP
        if name == "indexing":
            self.hermes.sql("SELECT 1 FROM sessions")
        super().step(name, total)

    def sleep(self, seconds):
        if self.filling:
            hermes, turn = self.hermes, len(self.lowest)
            added = add_message(hermes, "pictures", f"fresh{turn}x")
            for index in INDEXES:
                assert hermes.sql(f"SELECT rowid FROM {index}(?)", f"fresh{turn}x") == [(added,)]
            hermes.sql("UPDATE messages SET content = 'edited' WHERE id IN (?, ?)", 100 + turn, 190 - turn)
            hermes.sql("DELETE FROM messages WHERE id IN (?, ?)", 20 + turn, 170 - turn)
            self.lowest.append(hermes.value("SELECT min(id) FROM messages_fts_docsize"))
            if turn == self.stop_after:
                self.stop.set()
        super().sleep(seconds)


@pytest.fixture
def hermes(store):
    """It opens the store only when it is first asked something."""
    with App(store) as process:
        yield process


def test_the_application_works_while_search_fills_in_newest_first(store, hermes, target):
    back_up_and_lose(target)
    control = Meddling(hermes)
    assert "the full check passes" in run_restore(target, control).summary
    assert len(control.lowest) > 3 and control.lowest[1] >= 100 > control.lowest[-1]
    assert_whole(store)


def test_with_nobody_there_the_indexes_are_built_aside_and_copied_in(store, target):
    back_up_and_lose(target)

    def come_and_go():
        app.script(store, "UPDATE messages SET content = 'edited' WHERE id = 5; DELETE FROM messages WHERE id = 6")

    run_restore(target, At("copying the index in", come_and_go))
    assert app.sql(store, "SELECT rowid FROM messages_fts('edited') WHERE rowid < 9") == [(5,)]
    assert app.value(store, "SELECT count(DISTINCT segid) FROM messages_fts_trigram_idx") <= 4
    assert_whole(store)


@pytest.mark.parametrize(
    ("store", "then"), [("0.19.0", "repair"), (stores.NEWER, "run"), (stores.NEWER, "restore")], indirect=["store"]
)
def test_a_restore_that_is_cut_off_is_known_and_goes_on(store, hermes, target, then):
    back_up_and_lose(target)
    run_restore(target, Meddling(hermes, stop_after=2), expect=1)
    add_session(hermes, "more", 0, texts=["hello"] * 9)  # with no record, a new file with fewer rows is a loss
    hermes.kill()
    shutil.rmtree(target.state_home)
    for quick in (True, False):
        diagnosis = managed.check(target, quick)
        assert diagnosis.healthy and diagnosis.search_rows_left and "still being filled in" in diagnosis.notes[0]
    if then == "run":
        assert "Filled in the rest" in managed.run(target)["fts"].summary
    elif then == "repair":
        assert "Filled in the rest" in managed.repair(target).summary
    else:  # from a point of the half-filled store
        managed.attend(target, None, command="capture")
        raw.remove(store)
        run_restore(target)
    assert managed.check(target).search_rows_left is None
    assert_whole(store)


@INLINE
def test_status_and_check_say_that_search_is_not_full(store, hermes, target):
    back_up_and_lose(target)
    run_restore(target, Meddling(hermes, stop_after=2), expect=1)
    for command in ("status", "check"):
        assert "still being filled in" in " ".join(maintd(command).out.split())
    maintd("run-now", "fts")
    assert maintd("status", "--json").json["databases"][0]["search_rows_left"] is None


@INLINE
def test_a_row_that_is_missing_above_the_mark_is_still_damage(store, hermes, target):
    back_up_and_lose(target)
    run_restore(target, Meddling(hermes, stop_after=2), expect=1)
    hermes.sql("DELETE FROM messages_fts WHERE rowid = 199")
    assert not managed.check(target).healthy


def test_over_an_existing_file_its_index_is_taken_over(store, target):
    managed.run(target, "backup", "fts")
    blocks = "SELECT * FROM messages_fts_trigram_data WHERE id > 10"
    before, truth = set(app.sql(store, blocks)), stores.contents(store)
    with App(store) as hermes:
        add_message(hermes, "pictures", "a zeppelinist")
        hermes.script("UPDATE messages SET content = 'edited' WHERE id = 5; DELETE FROM messages WHERE id = 6")
    run_restore(target)
    assert before <= set(app.sql(store, blocks))
    assert stores.contents(store) == truth
    assert_whole(store)


@pytest.mark.parametrize(
    ("store", "fault"),
    [("0.19.0", "docsize deleted"), (stores.NEWER, "stale idx row, later segment")],
    indirect=["store"],
)
def test_a_damaged_index_beside_a_holder_is_made_again_with_no_change_of_schema(store, hermes, target, fault):
    hermes.script(FAULTS[fault].format(t="messages_fts_trigram"))
    cookie = hermes.value("PRAGMA schema_version")
    assert managed.repair(target, Meddling(hermes)).figures["rungs"] == ["rebuild_fts"]
    assert hermes.value("PRAGMA schema_version") == cookie
    assert_whole(store)


def test_salvage_beside_a_holder_writes_back_only_the_rows(store, hermes, make_target, monkeypatch):
    monkeypatch.setattr("maintd.repair.on_copy.SHORT_STALL_S", 0)
    stores.damage(store, "messages-rowid-order")
    add_message(hermes, "pictures", "an earlybird")
    late = []

    class Writing(Meddling):
        def step(self, name, total=None):
            if name == "catching up" and len(late) < 2:
                late.append(add_message(hermes, "pictures", "a latecomer"))
                hermes.sql("INSERT INTO state_meta VALUES (?, 'late')", f"key{len(late)}")
            super().step(name, total)

    control = Writing(hermes)
    assert managed.repair(make_target(store), control).figures["late_rows"] >= 4
    assert control.lowest
    assert hermes.sql("SELECT rowid FROM messages_fts('latecomer')") == [(id,) for id in late]
    assert_whole(store)


@INLINE
def test_a_salvage_that_would_pass_the_stall_limit_waits(store, hermes, make_target):
    stores.damage(store, "messages-rowid-order")
    cookie = hermes.value("PRAGMA schema_version")
    result = managed.repair(make_target(store, vacuum=VacuumSettings(max_stall_s=0.0001)), expect=75)
    assert "vacuum.max_stall" in result.summary and hermes.value("PRAGMA schema_version") == cookie

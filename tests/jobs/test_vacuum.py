import pytest

from maintd.config.settings import VacuumSettings
from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.managed import At, add_session

IMPATIENT = VacuumSettings(max_stall_s=0.0001)


@pytest.fixture
def bloated(store):
    app.script(store, "CREATE TABLE filler AS SELECT zeroblob(8000000); DROP TABLE filler")
    return store


def free_pages(path):
    return app.value(path, "PRAGMA freelist_count")


def test_the_first_vacuum_is_full_and_the_next_go_in_slices(bloated, make_target):
    target, truth = make_target(bloated), stores.contents(bloated)
    assert managed.run(target, "vacuum")["vacuum"].figures["method"] == "full"
    app.script(bloated, "CREATE TABLE filler AS SELECT zeroblob(8000000); DROP TABLE filler")
    with App(bloated) as holder:
        holder.sql("SELECT 1 FROM sessions")
        result = managed.run(make_target(bloated, vacuum=IMPATIENT), "vacuum")["vacuum"]
    assert (result.figures["method"], free_pages(bloated)) == ("incremental", 0)
    assert result.figures["freed_bytes"] > 7_900_000
    assert stores.contents(bloated) == truth


def test_a_long_vacuum_is_deferred_beside_a_holder_and_runs_without_one(bloated, make_target):
    target = make_target(bloated, vacuum=IMPATIENT)
    with App(bloated) as holder:
        holder.sql("SELECT 1 FROM sessions")
        result = managed.run(target, "vacuum")["vacuum"]
        assert result.status == "deferred"
        assert f"pid {holder.pid}" in result.summary
    managed.run(target, "vacuum")
    assert free_pages(bloated) == 0


def test_a_vacuum_begun_on_an_idle_file_stops_when_a_holder_appears(bloated, make_target):
    with App(bloated) as latecomer:
        arrive = At("vacuuming", lambda: latecomer.sql("SELECT 1 FROM sessions"))
        assert (
            managed.run(make_target(bloated, vacuum=IMPATIENT), "vacuum", control=arrive)["vacuum"].status == "deferred"
        )
    assert free_pages(bloated) > 1000


def test_incremental_mode_is_optional(bloated, make_target):
    managed.run(make_target(bloated, vacuum=VacuumSettings(incremental=False)), "vacuum")
    assert (app.value(bloated, "PRAGMA auto_vacuum"), free_pages(bloated)) == (0, 0)


@pytest.mark.parametrize("job", ["vacuum", "fts"])
@pytest.mark.parametrize("kind", ["file-freelist", "messages-dup-page-ref"])
def test_nothing_is_written_to_a_store_that_fails_its_check(store, make_target, job, kind):
    stores.damage(store, kind)
    before = store.read_bytes()
    managed.run(make_target(store), job, expect=3)
    assert store.read_bytes() == before


def test_rowids_stay_in_step_with_an_external_index(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(
        path,
        """
        CREATE TABLE notes (body);
        CREATE VIRTUAL TABLE search USING fts5(body, content=notes);
        INSERT INTO notes (rowid, body) VALUES (10, 'apple'), (20, 'pear');
        INSERT INTO search (search) VALUES ('rebuild');
        CREATE TABLE filler AS SELECT zeroblob(90000); DROP TABLE filler;
        """,
    )
    definitions = stores.definitions(path)
    assert managed.run(make_target(path), "vacuum")["vacuum"].figures["method"] == "full"
    assert app.sql(path, "SELECT rowid, body FROM search('pear')") == [(20, "pear")]
    assert stores.definitions(path) == definitions


def test_checkpoints_name_the_reader_that_pins_the_wal(store, make_target):
    wal = store.with_name("state.db-wal")
    with App(store) as reader, App(store) as writer:
        reader.sql("BEGIN")
        reader.sql("SELECT count(*) FROM sessions")
        add_session(writer, "new", 0)
        for result in managed.run(make_target(store), "checkpoint", "truncate").values():
            assert (result.status, result.figures["pinned_by"]) == ("deferred", [reader.pid])
        reader.sql("COMMIT")
        managed.run(make_target(store), "checkpoint", "truncate")
        assert wal.stat().st_size == 0


def test_litestream_keeps_its_checkpoints(store, make_target):
    with App(store) as litestream:
        litestream.sql("CREATE TABLE _litestream_seq (id INTEGER PRIMARY KEY, seq INTEGER)")
        litestream.script("BEGIN; SELECT * FROM _litestream_seq")
        before = store.read_bytes()
        results = managed.run(make_target(store))
        assert [results[job].status for job in ("prune", "checkpoint", "truncate")] == ["ok", "skipped", "skipped"]
        assert store.read_bytes() == before


def test_what_litestream_left_behind_does_not_stop_checkpoints(store, make_target):
    store.with_name(".state.db-litestream").mkdir()
    with App(store) as holder:
        holder.sql("CREATE TABLE _litestream_seq (id INTEGER PRIMARY KEY, seq INTEGER)")
        assert managed.run(make_target(store), "truncate")["truncate"].status == "ok"
        assert store.with_name("state.db-wal").stat().st_size == 0


def test_no_vacuum_is_written_to_a_wal_that_a_reader_pins(bloated, make_target):
    managed.run(make_target(bloated), "vacuum")
    app.script(bloated, "CREATE TABLE filler AS SELECT zeroblob(8000000); DROP TABLE filler")
    with App(bloated) as reader:
        reader.script("BEGIN; SELECT * FROM sessions")
        result = managed.run(make_target(bloated), "vacuum")["vacuum"]
        assert (result.status, bloated.with_name("state.db-wal").stat().st_size) == ("deferred", 0)
        assert f"pid {reader.pid}" in result.summary


def test_every_job_keeps_the_free_list_short(store, make_target, monkeypatch):
    monkeypatch.setattr("maintd.sqlite.database.LONGEST_FREE_LIST", 50)
    managed.run(make_target(store), "vacuum")
    for job in ("prune", "fts"):
        managed.run(make_target(store), job)
        assert free_pages(store) <= 50
    assert free_pages(store) > 0
    stores.assert_sound(store)


def test_every_rowid_is_kept_whoever_may_refer_to_it(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(
        path, "CREATE TABLE places (name); INSERT INTO places (rowid, name) VALUES (10, zeroblob(9000)), (20, 'b')"
    )
    app.sql(path, "DELETE FROM places WHERE rowid = 10")
    assert managed.run(make_target(path), "vacuum")["vacuum"].figures["method"] == "full"
    assert app.sql(path, "SELECT rowid, name FROM places") == [(20, "b")]

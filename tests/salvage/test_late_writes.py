"""What the application commits while salvage runs."""

from pathlib import Path

import pytest

from maintd import state
from maintd.control import Control
from maintd.repair import on_copy
from tests.salvage import bench
from tests.salvage.bench import numbers
from tests.salvage.test_fidelity import application
from tests.support import managed, points
from tests.support.app import App

NOTES = f"""CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT, n INTEGER);
    INSERT INTO notes SELECT i, printf('note %d %.*c', i, iif(i % 100, 90, 20000), '.'), 2 FROM {numbers(400)};
    CREATE TABLE pairs (k TEXT PRIMARY KEY, v) WITHOUT ROWID; INSERT INTO pairs SELECT i, i FROM {numbers(50)};
    CREATE VIRTUAL TABLE own USING fts5(body); INSERT INTO own VALUES ('one'), ('two');
    CREATE VIRTUAL TABLE bare USING fts5(body, content=''); INSERT INTO bare VALUES ('one');
    CREATE TABLE labels (name TEXT UNIQUE COLLATE backwards, price REAL, shown AS ('EUR ' || price) STORED);
    CREATE TABLE other (what); INSERT INTO other SELECT zeroblob(99) FROM {numbers(200)};
    CREATE INDEX hurt ON other (what);"""
TABLES = ("notes", "pairs", "own", "labels", "sqlite_sequence", "own('two OR late')", "bare('one OR late')")


def contents(path):
    found = {table: application(path, f"SELECT {'rowid, ' * (table != 'pairs')}* FROM {table}") for table in TABLES}
    schema = application(path, "SELECT name, sql FROM sqlite_master ORDER BY name")
    return found, schema, application(path, "PRAGMA user_version")


@pytest.fixture(params=["wal", "delete"])
def target(tmp_path, make_target, request):
    path = tmp_path / "app.db"
    application(path, f"PRAGMA auto_vacuum=incremental; PRAGMA journal_mode={request.param}; {NOTES}")
    with bench.frozen(path) as db:
        db.create_collation("backwards", lambda a, b: 0)
        leaf = db.execute("SELECT max(pageno) FROM dbstat WHERE name = 'hurt' AND pagetype = 'leaf'").get
    bench.File(path).zero(leaf)
    return make_target(path)


def repair(target, script, monkeypatch, times=1):
    """The application commits just before each of the first write-backs takes the lock. Returns the salvages made."""
    steps, truths, write_back = [], [], on_copy.write_back

    class Watching(Control):
        def step(self, name, total=None):
            steps.append(name)
            super().step(name, total)

    def late(*args, **options):
        if len(truths) < times:
            application(target.path, script.replace(":n", str(len(truths) + 1)))
            truths.append(contents(target.path))
        write_back(*args, **options)

    monkeypatch.setattr(on_copy, "write_back", late)
    managed.repair(target, control=Watching())
    assert (len(truths), contents(target.path)) == (times, truths[-1])
    checks = "INSERT INTO own (own) VALUES ('integrity-check'); INSERT INTO bare (bare) VALUES ('integrity-check');"
    assert application(target.path, checks + "PRAGMA integrity_check") == [("ok",)]
    return steps.count("Reading pages")


def test_ordinary_writes_need_no_second_salvage(target, monkeypatch):
    script = f"""INSERT INTO notes (body) SELECT printf('%.300c', 'x') FROM {numbers(90)};
        DELETE FROM notes WHERE id BETWEEN 20 AND 150 OR id = 490; UPDATE notes SET body = 'short' WHERE id = 200;
        UPDATE pairs SET v = 'late' WHERE k = '7'; DELETE FROM pairs WHERE k = '8';
        INSERT INTO own VALUES ('late'); DELETE FROM own WHERE rowid = 2; INSERT INTO bare VALUES ('late')"""
    assert repair(target, script, monkeypatch) == 1


def test_a_write_that_changes_only_an_overflow_page_is_found(target, monkeypatch):
    assert repair(target, "UPDATE notes SET n = 3 WHERE id = 300", monkeypatch) == 1


def test_what_only_the_application_can_compute_is_taken_page_for_page(target, monkeypatch):
    assert repair(target, "INSERT INTO labels VALUES ('a', 1 / 7.0), ('b', 0.1 * 3)", monkeypatch) == 2


@pytest.mark.parametrize(
    "migration",
    [
        "PRAGMA user_version = 5",
        "CREATE UNIQUE INDEX no_twins ON notes (mirror(body)); ALTER TABLE pairs ADD COLUMN more DEFAULT 1",
        "CREATE VIEW few AS SELECT 1; ALTER TABLE other RENAME TO renamed",
    ],
)
def test_a_migration_survives(target, monkeypatch, migration):
    assert repair(target, migration, monkeypatch) == 2


def test_an_application_that_migrates_all_the_time_loses_nothing_either(target, monkeypatch):
    assert repair(target, "CREATE TABLE t:n AS SELECT :n; PRAGMA user_version = :n", monkeypatch, times=3) == 4


def test_a_point_knows_which_rows_between_two_found_pages_were_deleted(tmp_path, make_target):
    target = make_target(path := tmp_path / "app.db")
    application(path, points.NOTES)
    managed.run(target, "backup")
    points.capture(target, "DELETE FROM notes WHERE id % 7 = 0; UPDATE notes SET body = upper(body)")
    truth = application(path, "SELECT * FROM notes")
    bench.File(path).zero(bench.pages(path, "notes", "internal")[0], bench.pages(path, "notes")[2])
    assert managed.repair(target, allow_loss=True).figures["copy_asked"].startswith("the point")
    assert application(path, "SELECT * FROM notes") == truth


def test_the_raw_copy_for_undo_is_made_before_the_lock_and_has_the_last_write(tmp_path, make_target, monkeypatch):
    target = make_target(path := tmp_path / "app.db")
    application(path, f"PRAGMA journal_mode=wal; {NOTES}")
    bench.File(path).zero(bench.pages(path, "notes")[2])
    steps, write_back = [], on_copy.write_back

    class Watching(Control):
        def step(self, name, total=None):
            steps.append(name)
            if name == "copying bytes":
                holder.sql("INSERT INTO pairs VALUES ('early', 1)")

    def late(*args, **options):
        steps.append("taking the lock")
        holder.sql("INSERT INTO pairs VALUES ('late', 1)")
        write_back(*args, **options)

    monkeypatch.setattr(on_copy, "write_back", late)
    with App(path) as holder:
        holder.sql("INSERT INTO pairs VALUES ('first', 1)")
        managed.repair(target, control=Watching(), allow_loss=True)
    assert "keeping a raw copy" not in steps[steps.index("taking the lock") :]
    query = "SELECT k FROM pairs WHERE k > 'a'"
    for file in (path, Path(state.load(target).undo.raw_copy)):
        assert application(file, query) == [("early",), ("first",), ("late",)]

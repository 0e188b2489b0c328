"""Safety rule 11, on chosen examples. `tests/schemas` tries their combinations."""

import pytest

from tests.support import app, copies, managed, wounds
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.wounds import notes, numbers

BACKWARDS = """
    db = sqlite3.connect(path, isolation_level=None)
    db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
    db.execute("CREATE TABLE words (word COLLATE backwards PRIMARY KEY) WITHOUT ROWID")
    db.execute("INSERT INTO words VALUES ('a'), ('b'), ('c')")
"""
BROKEN_INSIDE = {
    "rtree": (
        f"CREATE VIRTUAL TABLE v USING rtree(id, a, b); INSERT INTO v SELECT n, n, n + 1 FROM {numbers(300)}",
        "DELETE FROM v_node WHERE nodeno = 3",
    ),
    "fts4": (
        f"CREATE VIRTUAL TABLE v USING fts4(a); INSERT INTO v SELECT 'word' || n FROM {numbers(300)}",
        "DELETE FROM v_content WHERE docid = 7",
    ),
    "fts5 with its own text": (
        f"CREATE VIRTUAL TABLE v USING fts5(a); INSERT INTO v SELECT 'word' || n FROM {numbers(300)}",
        "DELETE FROM v_content WHERE id = 7",
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


@pytest.mark.parametrize("kind", BROKEN_INSIDE)
def test_damage_inside_a_virtual_table_is_seen_and_not_backed_up(path, make_target, kind):
    make, damage = BROKEN_INSIDE[kind]
    app.script(path, make)
    managed.run(make_target(path), "backup")
    app.sql(path, damage)
    managed.run(make_target(path), "backup", expect=3)
    assert len(copies.backups(make_target(path))) == 1
    assert [(f.name, f.rows_affected) for f in managed.check(make_target(path)).findings] == [("v", True)]


def test_a_collation_that_we_lack_is_no_damage_and_hides_none(path, make_target):
    app.script(path, notes())
    with App(path) as application:
        application.python(BACKWARDS)
    assert managed.check(make_target(path)).healthy
    advice = maintd("doctor", "--db", path, "--json", expect=3).jobs["doctor"]["figures"]["advice"]
    assert any("VACUUM" in item["finding"] and "backwards" in item["finding"] for item in advice)
    wounds.alter_row(path, "notes", b"tag77x", b"tag77y")
    assert [finding.name for finding in managed.check(make_target(path)).findings] == ["notes_by_tag"]


def test_a_dead_index_does_not_stop_the_backup(path, make_target):
    app.script(path, notes())
    wounds.zero_page(path, "notes_by_tag", -1)
    maintd("run-now", "backup", "--db", path, expect=None)
    maintd("restore", "--db", path, "--to", path.with_name("copy.db"))
    assert app.value(path.with_name("copy.db"), "SELECT count(*) FROM notes") == 600


@pytest.mark.parametrize("work", [lambda target: managed.check(target, quick=True), managed.run], ids=["probe", "run"])
def test_with_nothing_to_gain_a_transaction_that_reads_and_then_writes_succeeds(path, make_target, work):
    app.script(path, f"PRAGMA journal_mode=WAL; {notes()}")
    with App(path) as application:
        application.sql("BEGIN")
        application.sql("SELECT count(*) FROM notes")
        work(make_target(path))
        application.sql("INSERT INTO notes (body) VALUES ('still possible')")
        application.sql("COMMIT")
    assert app.value(path, "SELECT count(*) FROM notes") == 601

"""Search tables and R-trees through a whole repair, judged by the application's SQLite."""

import pytest

from tests.salvage import bench
from tests.salvage.bench import numbers
from tests.salvage.test_fidelity import application
from tests.support import managed

PAGES = f"""PRAGMA page_size=1024; CREATE TABLE pages (id INTEGER PRIMARY KEY, body TEXT, price REAL);
    INSERT INTO pages SELECT i, 'walrus ' || hex(i * 7919), i / 7.0 FROM {numbers(400)};"""
FILLED_BY_THE_APPLICATION = {
    "some rows": "CREATE VIRTUAL TABLE t USING fts5(body, content=pages, content_rowid=id)",
    "contentless": "CREATE VIRTUAL TABLE t USING fts5(body, content='')",
    "through a view": """CREATE VIEW v AS SELECT id, mirror(body) AS body FROM pages;
        CREATE VIRTUAL TABLE t USING fts5(body, content=v, content_rowid=id)""",
}
FILL = "; INSERT INTO t (rowid, body) SELECT id, body FROM pages WHERE id % 4 = 0"
FOUND = "SELECT rowid FROM t WHERE t MATCH 'walrus'"


@pytest.fixture
def target(tmp_path, make_target):
    return make_target(tmp_path / "app.db")


def zero(target, name, which=1):
    bench.File(target.path).zero(bench.pages(target.path, name)[which])


@pytest.mark.parametrize("kind", FILLED_BY_THE_APPLICATION)
def test_an_index_that_the_application_fills_is_data(target, kind):
    application(target.path, PAGES + FILLED_BY_THE_APPLICATION[kind] + FILL)
    truth = application(target.path, FOUND)
    zero(target, "pages")
    result = managed.repair(target, allow_loss=True)
    assert application(target.path, FOUND) == truth
    assert ("t is kept as it was" in result.summary) == (kind != "contentless")


@pytest.mark.parametrize("with_backup", [True, False])
def test_what_only_an_index_held_comes_from_the_backup_or_is_reported(target, with_backup):
    application(target.path, PAGES + FILLED_BY_THE_APPLICATION["contentless"] + FILL)
    truth = application(target.path, FOUND)
    if with_backup:
        managed.run(target, "backup")
    zero(target, "t_data", 0)
    said = managed.repair(target, expect=3).summary
    assert ("t is as it was in the backup" if with_backup else "t is empty") in said
    managed.repair(target, allow_loss=True)
    assert application(target.path, FOUND) == (truth if with_backup else [])


@pytest.mark.parametrize("module", ["fts5", "fts4"])
def test_text_that_only_a_search_table_held_returns_unless_it_was_deleted(target, module):
    application(target.path, f"{PAGES} CREATE VIRTUAL TABLE t USING {module}(body) {FILL}")
    managed.run(target, "backup")
    application(target.path, "DELETE FROM t WHERE rowid % 3 = 0")
    query = "SELECT rowid, body FROM t WHERE t MATCH 'walrus'"
    truth = application(target.path, query)
    zero(target, "t_content")
    managed.repair(target, allow_loss=True)
    assert application(target.path, f"INSERT INTO t (t) VALUES ('integrity-check'); {query}") == truth


@pytest.mark.parametrize("victim", ["pages", "t_data"])
def test_an_index_over_real_numbers_is_rebuilt_with_the_applications_digits(target, victim):
    application(
        target.path,
        f"""{PAGES} CREATE VIRTUAL TABLE t USING fts5(body, price, content=pages, content_rowid=id);
        INSERT INTO t (t) VALUES ('rebuild')""",
    )
    managed.run(target, "backup")
    application(target.path, "UPDATE pages SET price = price / 3; INSERT INTO t (t) VALUES ('rebuild')")
    zero(target, victim)
    managed.repair(target, allow_loss=True)
    assert len(application(target.path, f"INSERT INTO t (t, rank) VALUES ('integrity-check', 1); {FOUND}")) == 400


@pytest.mark.parametrize("with_backup", [True, False])
@pytest.mark.parametrize("victim", ["t_node", "t_rowid", "t_parent"])
def test_a_salvaged_rtree_works(target, victim, with_backup):
    application(
        target.path,
        f"""PRAGMA page_size=1024; CREATE VIRTUAL TABLE t USING rtree(id, west, east);
        INSERT INTO t SELECT i, i / 3.0, i + 1 FROM {numbers(600)}""",
    )
    if with_backup:
        managed.run(target, "backup")
    application(target.path, "DELETE FROM t WHERE id % 7 = 0")
    query = "SELECT * FROM t WHERE west > 0 ORDER BY id"
    truth = application(target.path, query)
    zero(target, victim, -1)
    report = managed.repair(target, allow_loss=True).figures["salvage"]
    found = application(target.path, query)
    assert application(target.path, "SELECT rtreecheck('t')") == [("ok",)]
    assert set(found) <= set(truth) and len(truth) - len(found) == report["tables"]["t"]["lost"]
    assert (found == truth, report["lossless"]) == (with_backup or victim != "t_node", victim != "t_node")


def test_rows_kept_out_of_an_index_stay_out_although_no_check_ever_saw_that(target):
    application(
        target.path,
        f"""{PAGES} {FILLED_BY_THE_APPLICATION["some rows"]} {FILL};
        CREATE TRIGGER added AFTER INSERT ON pages BEGIN INSERT INTO t (rowid, body) VALUES (new.id, new.body); END;""",
    )
    truth = application(target.path, FOUND)
    zero(target, "pages")
    managed.repair(target, allow_loss=True)
    assert application(target.path, FOUND) == truth


def test_the_settings_of_an_index_survive_a_destroyed_header(target):
    settings = "INSERT INTO t (t, rank) VALUES ('rank', 'bm25(9.0)'), ('automerge', 8)"
    application(target.path, f"{PAGES} CREATE VIRTUAL TABLE t USING fts5(body) {FILL}; {settings}")
    truth = application(target.path, "SELECT * FROM t_config")
    bench.File(target.path).write(1, bytes(100))
    managed.repair(target)
    assert application(target.path, "SELECT * FROM t_config") == truth

"""A point as a database whose pages are made as they are read."""

from contextlib import closing

import pytest

from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.points import append, on_demand
from maintd.sqlite import on_demand as pages
from maintd.sqlite.connection import rows
from maintd.sqlite.faults import SqliteError
from tests.points.support import Scene, application

TABLES = """
    CREATE TABLE t (id INTEGER PRIMARY KEY, body, twin); CREATE INDEX twins ON t (twin);
    CREATE TABLE w (body, n, PRIMARY KEY (body DESC)) WITHOUT ROWID;
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300)
    INSERT INTO t SELECT 3 * i, randomblob(iif(i % 9, 10, 70000)), i % 7 FROM n;
    INSERT INTO w SELECT randomblob(iif(id % 2, 20, 20000)), id FROM t;
"""


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(append, "_FRAME_BYTES", 100_000)
    monkeypatch.setattr(on_demand, "_CACHE_BYTES", 200_000)
    monkeypatch.setattr(pages, "_PIECE_BYTES", 50_000)
    with application(tmp_path / "app.db") as app:
        scene = Scene(app, tmp_path / "app.db")
        scene.capture(TABLES)
        yield scene


def test_long_rows_and_long_keys_are_all_there_and_each_can_be_found(scene, tmp_path):
    point = scene.capture(
        "DELETE FROM t WHERE id % 5 = 0; UPDATE w SET body = randomblob(30000) WHERE n % 11 = 0"
    ).point
    with on_demand.opened(point, tmp_path, Control()) as database, closing(database.connect()) as connection:
        for query in (
            "SELECT count(*) FROM w AS one CROSS JOIN w AS other USING (body)",
            "SELECT count(*) FROM w CROSS JOIN t ON t.id = w.n",
            "SELECT * FROM t ORDER BY id DESC",
            "SELECT * FROM w",
        ):
            assert rows(connection, query) == scene.app.sql(query)


def test_no_row_comes_from_an_index_before_it_is_filled_even_one_that_its_rows_break(scene, tmp_path):
    point = scene.capture("""
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = 'CREATE UNIQUE INDEX twins ON t (twin)' WHERE name = 'twins';
        PRAGMA writable_schema = RESET;
    """).point
    query = "SELECT count(*) FROM t INDEXED BY twins WHERE twin > 5"
    with on_demand.opened(point, tmp_path, Control()) as database:
        with closing(database.connect()) as connection, pytest.raises(SqliteError):
            rows(connection, query)
        assert database.missed == {"twins"}
        database.fill_missed()
        with closing(database.connect()) as connection:
            assert rows(connection, query) == [(43,)]


def test_a_base_that_changes_under_a_query_is_noticed(scene, tmp_path):
    point = scene.log.find()
    with on_demand.opened(point, tmp_path, Control()) as database, closing(database.connect()) as connection:
        with point.chain.segment(0).open("r+b") as base:
            base.seek(1_000_000)
            base.write(b"rot")
        with pytest.raises(BadCopyError, match="changed while it was read"):
            rows(connection, "SELECT * FROM t")

"""The page reader against SQLite itself."""

import tempfile
from pathlib import Path

import apsw
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from maintd.control import Control
from maintd.sqlite import raw
from maintd.sqlite.pages import image, master, record
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree
from tests.salvage import bench

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
INTEGERS = st.integers(-(2**63), 2**63 - 1)
SHORT = st.text(max_size=20) | st.binary(max_size=20)
LONG = st.builds(lambda piece, times: piece * times, SHORT, st.integers(1, 4000))
VALUES = st.none() | INTEGERS | st.integers(-1, 2) | st.floats(allow_nan=False) | SHORT | LONG


@settings(SEEDED, max_examples=60)
@given(
    rows=st.dictionaries(INTEGERS, st.tuples(VALUES, VALUES, VALUES), max_size=60),
    page_size=st.sampled_from([512, 1024, 4096, 16384, 65536]),
    encoding=st.sampled_from(master.ENCODINGS),
    journal=st.sampled_from(["DELETE", "WAL"]),
    auto_vacuum=st.integers(0, 2),
    reserved=st.sampled_from([0, 8, 32]),
)
def test_a_healthy_database_reads_as_sqlite_reads_it(rows, page_size, encoding, journal, auto_vacuum, reserved):
    exact = ", ".join(f"iif(typeof({name}) = 'text', CAST({name} AS BLOB), {name})" for name in "abc")
    kinds = " || ".join(f"substr(typeof({name}), 1, 1)" for name in "abc")
    with tempfile.TemporaryDirectory() as folder:
        path, copy = Path(folder, "app.db"), Path(folder, "copy.db")
        with bench.connect(path) as db:
            db.execute(f"PRAGMA page_size={page_size}; PRAGMA encoding='{encoding}'")
            db.reserve_bytes("main", reserved)
            db.execute(f"PRAGMA auto_vacuum={auto_vacuum}; PRAGMA journal_mode={journal}").fetchall()
            db.execute("CREATE TABLE t (a, b, c); CREATE INDEX i ON t (a, b, c)")
            with db:
                db.executemany("INSERT INTO t (rowid, a, b, c) VALUES (?, ?, ?, ?)", [(k, *v) for k, v in rows.items()])
            db.execute("DELETE FROM t WHERE rowid % 3 = 0; UPDATE t SET b = c WHERE rowid % 4 = 1")
            expected = list(db.execute(f"SELECT rowid, {kinds}, {exact} FROM t ORDER BY rowid"))
            raw.copy(path, copy, Control())

        with image.opened(copy, Control()) as source:
            survey = Survey(source, Control())
            found = master.read(survey)
            table = survey.walk(Tree(found.rows[0].root_page, True))
            index = survey.walk(Tree(found.rows[1].root_page, False, ordered_by=range(4)))
            survey.read_free_list()

            def read(tree):
                pages = map(source.page, tree.pages)
                return [(cell[0], survey.read(tree, page, cell)[0]) for page in pages for cell in page.cells]

            assert [(rowid, row.kinds, *row.values) for rowid, row in read(table)] == expected
            assert sorted((entry.values[3], entry.kinds[:3], *entry.values[:3]) for _, entry in read(index)) == expected
            assert (found.encoding, found.intact, table.intact, index.intact) == (encoding, True, True, True)
            assert (list(survey.unowned()), survey.free_pages_unknown, source.truncated) == ([], 0, False)


@settings(SEEDED, max_examples=300)
@given(st.binary(max_size=40), st.integers(0, 200))
def test_any_bytes_decode_or_are_refused(payload, missing):
    found = record.decode(payload, len(payload) + missing)
    assert found is None or found.whole == (missing == 0)


def test_a_cut_record_gives_only_the_fields_that_are_whole():
    payload = bytes([5, 3, 13 + 2 * 4, 0, 1]) + (-2).to_bytes(3, signed=True) + b"text" + b"\x07"
    assert record.decode(payload, 13) == ("itni", [-2, b"text", None, 7], b"")
    assert record.decode(payload[:10], 13) == ("itni", [-2], b"te")
    assert record.decode(payload, 14) is None


def test_the_page_size_and_reserve_are_found_without_a_header(tmp_path):
    path = tmp_path / "app.db"
    db = apsw.Connection(str(path))
    db.execute("PRAGMA page_size=2048")
    db.reserve_bytes("main", 24)
    db.execute(f"CREATE TABLE t AS SELECT i, zeroblob(90) FROM {bench.numbers(300)}")
    db.close()
    bench.File(path).zero(1)
    with image.opened(path, Control()) as source:
        assert (source.header, source.page_size, source.usable) == (None, 2048, 2024)

"""What an application writes during a salvage, to tables whose rows are hard to address."""

import pytest

from tests.support import app, managed, wounds
from tests.support.app import App
from tests.support.managed import At

_AWKWARD = {
    "a key that is finer than its column": (
        """CREATE TABLE t (k TEXT COLLATE NOCASE, v, PRIMARY KEY (k COLLATE BINARY)) WITHOUT ROWID;
        INSERT INTO t VALUES ('a', 1), ('A', 1), ('b', 2)""",
        "DELETE FROM t WHERE k = 'A' COLLATE BINARY",
    ),
    "columns named like the rowid": (
        "CREATE TABLE t (k TEXT PRIMARY KEY, rowid, _rowid_, oid); INSERT INTO t VALUES ('early', 7, 8, 9)",
        "INSERT INTO t VALUES ('late', 4, 5, 6)",
    ),
}


@pytest.mark.parametrize(("schema", "late"), _AWKWARD.values(), ids=_AWKWARD)
def test_a_late_write_is_caught_up_exactly(tmp_path, make_target, schema, late):
    path = tmp_path / "app.db"
    app.script(path, f"PRAGMA journal_mode=WAL; {wounds.notes()} {schema}")
    wounds.zero_page(path, "notes_by_tag")
    with App(path) as writer:
        expected = []

        def write():
            writer.sql(late)
            expected.extend(writer.sql("SELECT * FROM t"))

        result = managed.repair(make_target(path), control=At("catching up", write))
        assert "salvage" in result.figures
        assert writer.sql("SELECT * FROM t") == expected
        assert writer.sql("PRAGMA integrity_check") == [("ok",)]

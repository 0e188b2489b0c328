"""An index built in two halves must be one that the application's SQLite cannot tell from its own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maintd.sqlite import segments
from tests.support import app, managed, points
from tests.support.app import App
from tests.support.cli import maintd

NOTES = """
    PRAGMA encoding='{encoding}';
    CREATE TABLE notes (id INTEGER PRIMARY KEY, title, body);
    CREATE VIRTUAL TABLE found USING fts5(title, body, content=notes, content_rowid=id{options});
    CREATE TRIGGER added AFTER INSERT ON notes
        BEGIN INSERT INTO found (rowid, title, body) VALUES (new.id, new.title, new.body); END;
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {count})
    INSERT INTO notes SELECT 7 * i - 20, iif(i % 3, 'Größe ' || i, NULL), 'common word' || (i % 50) || ' ' || i FROM n;
"""
CHECK = "INSERT INTO found (found, rank) VALUES ('integrity-check', 1)"


def answers(path):
    query = "SELECT rowid, bm25(found) FROM found(?) ORDER BY 1"
    with App(path) as other:
        other.sql(CHECK)
        return [other.sql(query, word) for word in ("com*", "ord", "word7", "größe")]


@pytest.mark.parametrize(
    ("count", "encoding", "options"),
    [
        (0, "UTF-8", ""),
        (1, "UTF-8", ""),
        (30_000, "UTF-8", ""),  # long enough for doclist indexes
        (900, "UTF-16be", ", prefix='2 3'"),
        (900, "UTF-8", ", tokenize=trigram"),
        (900, "UTF-8", ", detail=none, columnsize=0"),
    ],
)
@pytest.mark.usefixtures("rebuilding")
def test_a_rebuilt_and_a_restored_index_answer_as_the_original_did(tmp_path, make_target, count, encoding, options):
    path, restored = tmp_path / "app.db", tmp_path / "restored.db"
    app.script(path, NOTES.format(count=count, encoding=encoding, options=options))
    before = answers(path)
    assert any(before) == bool(count)
    results = managed.run(make_target(path), "backup", "fts")
    assert results["fts"].figures["rebuilt"] == ["found"]
    moment = points.capture(make_target(path))  # a point has no index, so its restore builds one
    maintd("restore", "--db", path, "--at", moment, "--to", restored)
    for copy in (path, restored):
        assert answers(copy) == before
        app.script(
            copy, f"INSERT INTO notes VALUES (NULL, 'a', 'b'); INSERT INTO found (found) VALUES ('optimize'); {CHECK}"
        )


def test_the_applications_next_writes_do_not_merge_the_new_index_again(store, make_target, tmp_path, rebuilding):
    managed.run(make_target(store), "backup", "fts")
    maintd("restore", "--to", tmp_path / "restored.db")
    for path in (store, tmp_path / "restored.db"):
        with App(path) as hermes:
            big = hermes.sql("SELECT * FROM messages_fts_trigram_data WHERE id > 10")
            hermes.sql("PRAGMA synchronous=OFF")
            managed.add_session(hermes, "next", 0, texts=[f"message {number}" for number in range(300)])
            assert set(big) <= set(hermes.sql("SELECT * FROM messages_fts_trigram_data"))


@given(st.lists(st.integers(0, 2**56 - 1)))
def test_packed_numbers_read_back(numbers):
    assert segments.varints(segments.pack_varints(numbers)) == numbers

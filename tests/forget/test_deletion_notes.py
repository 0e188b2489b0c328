"""FTS5 notes a deletion by repeating the words. The application's own merge may keep that in the only segment."""

from contextlib import closing

import apsw
import pytest

from maintd.sqlite import segments
from tests.forget.kit import KEY, forget_text, traces
from tests.support import managed, points
from tests.support.app import App, sql

OPTIMIZE = "INSERT INTO search (search) VALUES ('optimize');"
SCHEMA = """
    PRAGMA journal_mode=WAL;
    CREATE TABLE notes (id INTEGER PRIMARY KEY, body);
    CREATE VIRTUAL TABLE search USING fts5(body, content=notes, content_rowid=id);
    CREATE TRIGGER added AFTER INSERT ON notes BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
    CREATE TRIGGER deleted AFTER DELETE ON notes
        BEGIN INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body); END;
"""


@pytest.fixture
def notes(home):
    """By a current SQLite: 3.40 lets a deletion and its insertion cancel out in any merge."""
    with closing(apsw.Connection(str(path := home / "app.db"))) as db:
        db.execute(SCHEMA).fetchall()
        db.execute("INSERT INTO notes VALUES (1, ?)", (" ".join(f"w{number}" for number in range(3000)),))
        db.execute(f"INSERT INTO notes VALUES (2, 'x'); {OPTIMIZE} DELETE FROM notes")
        db.execute(f"INSERT INTO notes VALUES (3, 'kept'); {OPTIMIZE}")
        db.execute("INSERT INTO notes VALUES (4, ?)", (KEY,))
        db.execute(f"DELETE FROM notes WHERE id = 4; {OPTIMIZE}")
    blocks = dict(sql(path, "SELECT id, block FROM search_data"))
    assert len(segments.parse_structure(blocks[segments.STRUCTURE_ID])) == 1
    assert b"zqxj7731" in b"".join(blocks.values())
    return path


def assert_still_finds(path):
    assert sql(path, "SELECT body FROM search('kept')") == [("kept",)]
    sql(path, "INSERT INTO search (search, rank) VALUES ('integrity-check', 1)")


@pytest.mark.parametrize("held", [False, True])
def test_forget_removes_them(notes, make_target, tmp_path, held):
    with App(notes) as holder:
        if held:
            holder.sql("SELECT count(*) FROM search")
        forget_text(make_target(notes))
    assert traces(tmp_path) == []
    assert_still_finds(notes)


def test_a_backup_has_none(notes, make_target, tmp_path):
    target = make_target(notes)
    managed.run(target, "backup")
    assert traces(tmp_path) == [notes]
    notes.unlink()
    points.restore(target)
    assert_still_finds(notes)

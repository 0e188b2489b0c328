"""`sql --at`."""

import csv
import io
import math

import pytest

from maintd.sqlite import query
from tests.support import app, stores


@pytest.mark.parametrize("job", ["capture", "backup"])
def test_an_index_that_the_copy_lacks_is_built_before_it_is_used(notes, job):
    before = notes.keep("CREATE VIRTUAL TABLE words USING fts5vocab(search, row)", job)
    notes.keep("UPDATE notes SET body = '', topic = 9")
    assert notes.rows(before, "SELECT count(*) FROM notes INDEXED BY by_topic WHERE topic = 2") == [(10,)]
    assert notes.rows(before, "SELECT n.topic FROM search('n7') s JOIN notes n ON n.id = s.rowid") == [(2,)]
    assert notes.rows(before, "SELECT doc FROM words WHERE term = 'note'") == [(50,)]
    assert notes.rows(before, "SELECT count(*) FROM search_docsize") == [(50,)]
    listing = "SELECT type, name FROM sqlite_master ORDER BY name"
    assert notes.rows(before, listing) == app.sql(notes.path, listing)
    assert notes.rows(before, "SELECT name FROM pragma_table_info('search'), json_each('[1]')") == [("body",)]


def test_it_reads_nothing_else_and_writes_nothing(notes, tmp_path):
    at, out = notes.keep(), tmp_path / "out.db"
    for statement in (
        "DELETE FROM notes",
        "WITH n AS (SELECT 1) UPDATE notes SET body = 1 RETURNING id",
        "INSERT INTO search (search) VALUES ('rebuild')",
        "CREATE TEMP TABLE t (a)",
        f"VACUUM INTO '{out}'",
        f"ATTACH '{out}' AS other",
        f"ATTACH '{notes.path}' AS live",
        "BEGIN",
        "PRAGMA user_version = 3",
        "PRAGMA hard_heap_limit = 1",
        "SELECT 1; DELETE FROM notes",
    ):
        assert "restore --to" in notes.refusal("sql", "--at", at, statement), statement
    assert "not authorized" in notes.refusal("sql", "--at", at, "SELECT load_extension('none')")
    assert not out.exists()
    assert app.value(notes.path, "SELECT count(*) FROM notes") == 50


def test_a_query_that_cannot_be_answered_says_why_and_prints_no_row(notes, monkeypatch):
    at = notes.keep()
    monkeypatch.setattr(query, "MEMORY_BYTES", 20_000_000)
    for statement, words in {
        "SELECT * FROM ntoes": "Did you mean `notes`? The tables are notes, search.",
        "SELECT bdy FROM notes": "The columns of notes are id, body, topic.",
        "SELEC 1": 'near "SELEC": syntax error',
        ".tables": "The tables are notes, search.",
        " -- nothing": "There is no query",
        "SELECT 1; SELECT 2": "more than one statement",
        "SELECT ?": "has a parameter",
        "SELECT CAST(x'ff' AS TEXT)": "not valid Unicode",
        "SELECT * FROM pragma_page_count": "PRAGMA page_count is not available",
        "SELECT * FROM dbstat": "no such table",
        "SELECT * FROM notes ORDER BY body COLLATE theirs": "the application's own",
        "SELECT randomblob(30000000)": "more than 20 MB of memory",
    }.items():
        assert words in notes.refusal("sql", "--at", at, statement + " "), statement
    late_failure = "SELECT iif(id < 50, id, json('{')) FROM notes"
    assert notes.run("sql", "--at", at, "--csv", late_failure, expect=2).out == ""
    assert at[:4] in notes.refusal("sql", "--at", "2001-01-01 12:00", "SELECT 1"), "it says what is kept"


def test_values_stay_what_they_are_in_each_form(notes):
    at = notes.keep()
    texts = ["=1+1", " @sum", "\t-2", "+x", 'a,"b"\n  forged\x1b[2J', "北極"]
    chosen = ", ".join(f"'{text}' AS \"=c\"" for text in texts) + ", -1 AS n, NULL AS z, x'00ff' AS b, -9e999 AS i"
    statement = f"SELECT {chosen}; -- the end"

    (row,) = notes.run("sql", "--at", at, statement, "--json").json["rows"]
    assert list(row.values()) == [*texts, -1, None, {"base64": "AP8="}, -math.inf]
    assert list(row)[:2] == ["=c", "=c:1"]

    names, cells = csv.reader(io.StringIO(notes.run("sql", "--at", at, "--csv", statement).out, newline=""))
    assert names[0] == "'=c"
    assert cells == [*(f"'{text}" for text in texts[:4]), *texts[4:], "-1", "", "x'00ff'", "-inf"]

    shown = notes.run("sql", "--at", at, statement).out
    assert len(shown.splitlines()) == 4 and "\x1b" not in shown and "北極" in shown
    assert notes.run("sql", "--at", at, "--csv", "SELECT id FROM notes WHERE 0").out.split() == ["id"]


def test_it_answers_when_the_database_is_gone_and_leaves_no_text_behind(notes, tmp_path):
    at = notes.keep()
    notes.path.unlink()
    assert notes.rows(at, "SELECT rowid FROM search('n7')") == [(7,)]
    plain = [file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".points"]
    assert not [file for file in plain if b"note n7" in file.read_bytes()]


def test_hermes_is_searched_as_it_was_unless_its_index_was_incomplete(make_store, database):
    hermes = database(make_store(stores.NEWER))
    searches = [f"SELECT count(*) FROM {index}('the')" for index in ("messages_fts", "messages_fts_trigram")]
    both = f"SELECT ({searches[0]}), ({searches[1]})"
    expected = app.sql(hermes.path, both)
    whole = hermes.keep()
    backfilling = hermes.keep("INSERT INTO state_meta VALUES ('fts_rebuild_high_water', '5')")
    assert hermes.rows(whole, both) == expected != [(0, 0)]
    assert "still backfilling" in hermes.refusal("sql", "--at", backfilling, searches[0])
    assert hermes.rows(backfilling, "SELECT count(*) FROM messages") == [(1200,)]

"""Rows with a NUL, added to or deleted from a table that feeds a trigram index with a text of its own."""

from contextlib import closing

import pytest

from maintd.apps.layout import Layout
from maintd.sqlite.connection import open_writer, transaction
from maintd.sqlite.edits import Editor
from maintd.sqlite.relations import Selection
from maintd.sqlite.schema import Shape
from tests.support import app

SCHEMA = """
    CREATE TABLE docs (number INT, body);
    CREATE VIRTUAL TABLE search USING fts5(body, tokenize=trigram);
    CREATE TRIGGER added AFTER INSERT ON docs BEGIN INSERT INTO search (rowid, body) VALUES (new.number, new.body); END;
"""
FORGETTING = "CREATE TRIGGER gone AFTER DELETE ON docs BEGIN DELETE FROM search WHERE rowid = old.number; END;"
ADD = "INSERT INTO docs VALUES ({}, 'walrus' || char(0) || 'and all that follows it')"
TEXT = b"walrus\0and all that follows it"


def edit(path, change):
    cuts_at_nul = app.value(path, "SELECT sqlite_version()") < "3.48"
    with closing(open_writer(path)) as writer, transaction(writer):
        change(Editor(Layout(writer, []).indexes, cuts_at_nul), writer)
    app.sql(path, "INSERT INTO search (search) VALUES ('integrity-check')")
    return app.sql(path, "SELECT rowid, CAST(body AS BLOB) FROM search('walrus')")


@pytest.mark.parametrize("number", [1, 7])
def test_a_row_that_is_added_can_be_found(tmp_path, number):
    app.script(tmp_path / "app.db", SCHEMA)
    found = edit(tmp_path / "app.db", lambda editor, writer: editor.insert(writer, "docs", ADD.format(number)))
    assert found == [(number, TEXT)]


@pytest.mark.parametrize(("trigger", "left"), [("", [1, 7]), (FORGETTING, [1])], ids=["kept", "deleted"])
def test_text_that_outlives_a_deletion_stays_whole(tmp_path, trigger, left):
    app.script(tmp_path / "app.db", f"{SCHEMA} {trigger} {ADD.format(7)}; {ADD.format(1)}")

    def delete(editor, writer):
        editor.delete(writer, Selection("docs", Shape.of(writer, "docs"), "number = 7"))

    assert edit(tmp_path / "app.db", delete) == [(number, TEXT) for number in left]

"""Safety rule 12: when a row and its index disagree, a backup is asked before one is made to fit the other."""

import pytest

from maintd.control import Control
from maintd.health import doubts
from maintd.repair import in_place
from tests.support import app, managed, stores, wounds
from tests.support.managed import add_session

TRUE, FLIPPED = "transfer 1000 zorkmids", "transfer 9000 zorkmids"
TEXT = "SELECT id, content FROM messages WHERE content LIKE '%zorkmids'"


@pytest.fixture(params=["0.19.0", stores.NEWER])
def store(request, make_store):
    store = make_store(request.param, sessions=16, messages=64)
    with app.App(store) as hermes:
        add_session(hermes, "bank", 1, texts=[TRUE])
    return store


def flip(store):
    wounds.alter_row(store, "messages", TRUE.encode(), FLIPPED.encode())


def test_the_backup_sides_with_the_search_index(store, target):
    managed.run(target, "backup")
    ((row, _),) = app.sql(store, TEXT)
    flip(store)
    assert f"messages {row}" in managed.repair(target, expect=3).summary
    assert app.sql(store, TEXT) == [(row, FLIPPED)]
    assert managed.repair(target, allow_loss=True).figures["rows_from_backup"] == {"messages": [row]}
    assert app.sql(store, TEXT) == [(row, TRUE)]
    stores.assert_sound(store)


@pytest.mark.parametrize("jobs", [(), ("fts",)], ids=["weekly", "fts"])
def test_upkeep_does_not_wipe_the_evidence(store, target, jobs):
    managed.run(target, "backup")
    flip(store)
    before = app.sql(store, "SELECT * FROM messages_fts_data"), stores.contents(store)
    managed.run(target, *jobs, expect=3, full_check=True)
    managed.run(target, *jobs, expect=3)
    assert (app.sql(store, "SELECT * FROM messages_fts_data"), stores.contents(store)) == before
    managed.repair(target, allow_loss=True)  # which must not ask the backup that those runs took
    assert [text for _, text in app.sql(store, TEXT)] == [TRUE]


@pytest.mark.parametrize("kind", ["", "WITHOUT ROWID"])
def test_the_backup_sides_with_an_ordinary_index(tmp_path, make_target, kind):
    path = tmp_path / "app.db"
    app.script(path, wounds.notes().replace("tag, body);", f"tag, body) {kind};"))
    managed.run(make_target(path), "backup")
    wounds.alter_row(path, "notes", b"tag77x", b"tag77y")
    summary = managed.repair(make_target(path), allow_loss=True).summary
    assert "notes" in summary if kind else "notes 77" in summary
    assert app.value(path, "SELECT tag FROM notes NOT INDEXED WHERE id = 77") == "tag77x"
    assert app.value(path, "PRAGMA integrity_check") == "ok"


def test_with_no_backup_the_rows_in_doubt_are_named(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(path, wounds.notes())
    wounds.alter_row(path, "notes", b"tag77x", b"tag77y")
    assert managed.repair(make_target(path)).figures["rows_in_doubt"] == {"notes_by_tag": [77]}
    assert app.value(path, "PRAGMA integrity_check") == "ok"


def test_the_backups_version_does_not_push_a_newer_row_out(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(
        path,
        f"""CREATE TABLE docs (id INTEGER PRIMARY KEY, slug UNIQUE ON CONFLICT REPLACE, body);
        CREATE VIRTUAL TABLE search USING fts5(body, content=docs, content_rowid=id);
        CREATE TRIGGER added AFTER INSERT ON docs
            BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
        INSERT INTO docs VALUES (1, 'first', 'hello'), (2, 'home', '{TRUE}'), (3, 'last', 'goodbye');""",
    )
    managed.run(make_target(path), "backup")
    app.script(path, "UPDATE docs SET slug = 'old' WHERE id = 2; INSERT INTO docs VALUES (4, 'home', 'newer');")
    wounds.alter_row(path, "docs", f"old{TRUE}".encode(), f"old{FLIPPED}".encode())
    assert managed.repair(make_target(path), allow_loss=True).figures["rows_in_doubt"] == {"search": [2]}
    assert app.sql(path, "SELECT id FROM docs ORDER BY id") == [(1,), (2,), (3,), (4,)]


def test_an_edit_by_the_application_is_not_taken_back(store, target):
    managed.run(target, "backup")
    app.sql(store, "UPDATE messages SET content = ? WHERE content = ?", FLIPPED, TRUE)
    app.sql(store, "DELETE FROM messages_fts_docsize")
    assert managed.repair(target).figures["rungs"] == ["rebuild_fts"]
    assert [text for _, text in app.sql(store, TEXT)] == [FLIPPED]


@pytest.mark.parametrize("older", ["", "CREATE TABLE other (x)"], ids=["row", "table"])
def test_a_row_that_is_newer_than_the_backup_is_named_too(tmp_path, make_target, older):
    path = tmp_path / "app.db"
    app.script(path, older or wounds.notes())
    managed.run(make_target(path), "backup")
    app.script(path, f"{wounds.notes() if older else ''} INSERT INTO notes VALUES (900, 'late-x', 'new')")
    wounds.alter_row(path, "notes", b"late-x", b"late-y")
    assert managed.repair(make_target(path)).figures["rows_in_doubt"] == {"notes_by_tag": [900]}


def test_a_row_that_the_backup_bears_out_is_not_in_doubt(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(path, wounds.notes())
    managed.run(make_target(path), "backup")
    wounds.alter_row(path, "notes_by_tag", b"tag77x", b"tag77y")
    figures = managed.repair(make_target(path)).figures
    assert (figures["rungs"], figures.get("rows_in_doubt")) == (["reindex"], None)


def test_a_message_that_is_newer_than_the_backup_is_named_too(make_store, make_target):
    store = make_store("0.19.0", sessions=16, messages=64)
    managed.run(make_target(store), "backup")
    with app.App(store) as hermes:
        add_session(hermes, "bank", 1, texts=[TRUE])
    ((row, _),) = app.sql(store, TEXT)
    flip(store)
    assert managed.repair(make_target(store)).figures["rows_in_doubt"]["messages_fts"] == [row]


@pytest.mark.parametrize(
    ("write", "left"), [("UPDATE messages SET content = '5 zorkmids'", ["5 zorkmids"]), ("DELETE FROM messages", [])]
)
def test_what_the_application_writes_while_a_person_is_asked_stands(make_store, make_target, write, left):
    store = make_store("0.19.0", sessions=16, messages=64)
    with app.App(store) as hermes:
        add_session(hermes, "bank", 1, texts=[TRUE])
    managed.run(make_target(store), "backup")
    flip(store)

    class Slow(Control):
        def confirm(self, question):
            app.sql(store, f"{write} WHERE session_id = 'bank'")
            return True

    managed.repair(make_target(store), control=Slow())
    assert [text for _, text in app.sql(store, TEXT)] == left


@pytest.mark.parametrize(
    ("write", "left"), [("UPDATE messages SET content = '5 zorkmids'", ["5 zorkmids"]), ("DELETE FROM messages", [])]
)
def test_what_the_application_writes_behind_the_scan_stands(make_store, make_target, monkeypatch, write, left):
    store = make_store("0.19.0", sessions=16, messages=64)
    with app.App(store) as hermes:
        add_session(hermes, "bank", 1, texts=[TRUE])
    managed.run(make_target(store), "backup")
    flip(store)
    due = [f"{write} WHERE session_id = 'bank'"]

    def versions_after_a_write(live, doubt):
        if due:
            app.sql(store, due.pop())
        return doubts.versions(live, doubt)

    monkeypatch.setattr(in_place, "versions", versions_after_a_write)
    managed.repair(make_target(store), allow_loss=True)
    assert not due
    assert [text for _, text in app.sql(store, TEXT)] == left

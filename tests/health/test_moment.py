"""Work that the application could notice takes another way, or waits."""

import os
import time

import pytest

from maintd import state
from maintd.config.settings import VacuumSettings
from maintd.errors import NoSpaceError
from maintd.health import fts_quick, moment
from maintd.sqlite.database import Database
from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.managed import add_message, add_session

NOTES = """
    CREATE TABLE notes (id INTEGER PRIMARY KEY, body);
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200)
    INSERT INTO notes SELECT i, 'note ' || hex(randomblob(400)) FROM n;
"""
SEARCH = """
    CREATE VIRTUAL TABLE search USING fts5(body, content=notes, content_rowid=id);
    INSERT INTO search (search) VALUES ('rebuild');
    CREATE TRIGGER feed AFTER INSERT ON notes BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
"""


@pytest.fixture
def notes(tmp_path):
    path = tmp_path / "app.db"
    app.script(path, f"PRAGMA journal_mode = WAL; {NOTES} DELETE FROM notes WHERE id > 50")
    return path


def leave_unwritten(path, seconds):
    for file in path.parent.glob(f"{path.name}*"):
        os.utime(file, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
def test_no_job_changes_the_schema_under_an_idle_hermes(make_store, make_target, layout):
    store = make_store(layout)  # with fewer rows, the prune could leave an index too small to be worth merging
    target = make_target(store)
    with App(store) as hermes:
        add_session(hermes, "live", 0, texts=())
        cookie = hermes.value("PRAGMA schema_version")
        for jobs in ((), ("fts", "vacuum")):
            results = managed.run(target, *jobs)
            assert len(results["fts"].figures["merged"]) == 2
            assert results["vacuum"].status == "deferred"
        add_message(hermes, "live", "hello")
        assert hermes.value("PRAGMA schema_version") == cookie
        leave_unwritten(store, 100)
        assert not moment.suits_vacuum(target, state.load(target))
    assert not moment.suits_vacuum(target, state.load(target))  # it may only be restarting
    leave_unwritten(store, 10)
    assert moment.suits_vacuum(target, state.load(target))
    managed.run(target, "vacuum")
    assert app.sql(store, "SELECT * FROM pragma_freelist_count, pragma_auto_vacuum") == [(0, 2)]
    stores.assert_sound(store)


def test_what_a_killed_rebuild_left_is_only_emptied_while_hermes_has_the_file(empty, make_target):
    rows = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 350) SELECT i % 3, i FROM n"
    left = "CREATE TABLE _maintd_0_idx (segid, term, PRIMARY KEY (segid, term)) WITHOUT ROWID"
    with App(empty) as hermes:
        hermes.script(f"{left}; INSERT INTO _maintd_0_idx {rows}")
        managed.run(make_target(empty), "fts")
        assert hermes.value("SELECT count(*) FROM _maintd_0_idx") == 0
    managed.run(make_target(empty), "fts")
    stores.assert_sound(empty)


def test_without_a_search_index_a_vacuum_waits_only_for_quiet(notes, make_target):
    target = make_target(notes)
    with App(notes) as holder:
        holder.sql("INSERT INTO notes (body) VALUES ('new')")
        waiting = managed.run(target)["vacuum"]
        assert waiting.status == "deferred" and "has written nothing for" in waiting.summary
        assert not moment.suits_vacuum(target, state.load(target))
        leave_unwritten(notes, 100)
        assert moment.suits_vacuum(target, state.load(target))
        assert managed.run(target, "vacuum")["vacuum"].figures["method"] == "full"


@pytest.mark.parametrize(("asked", "mode"), [(None, 0), (True, 2)])
def test_another_applications_auto_vacuum_changes_only_when_asked(notes, make_target, asked, mode):
    managed.run(make_target(notes, vacuum=VacuumSettings(incremental=asked)))
    assert app.sql(notes, "SELECT * FROM pragma_freelist_count, pragma_auto_vacuum") == [(0, mode)]


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_the_probe_of_another_application_takes_no_lock_that_could_fail_a_write(
    notes, make_target, journal, monkeypatch
):
    app.script(notes, f"PRAGMA journal_mode = {journal}; {SEARCH}")
    monkeypatch.setattr(Database, "lock", None)
    audit, written = fts_quick.structure, []
    with App(notes) as holder:
        holder.script("PRAGMA busy_timeout = 0")

        def write_meanwhile(reader, index):
            result = audit(reader, index)
            written.append(holder.sql("INSERT INTO notes (body) VALUES ('new')"))
            return result

        monkeypatch.setattr("maintd.health.fts_quick.structure", write_meanwhile)
        assert managed.check(make_target(notes), quick=True).healthy
    assert written


def test_without_upkeep_the_probe_does_not_write_to_hermes_either(empty, make_target, monkeypatch):
    monkeypatch.setattr(Database, "writer", None)
    assert managed.check(make_target(empty, upkeep=False), quick=True).healthy


def test_a_garbled_trigger_is_found_without_a_write(notes, make_target):
    app.script(notes, SEARCH)
    notes.write_bytes(notes.read_bytes().replace(b"BEGIN INSERT INTO search", b"BEGIN INSERT ONTO search"))
    assert [finding.name for finding in managed.check(make_target(notes), quick=True).findings] == ["feed"]


def test_a_check_that_could_not_be_finished_says_so(empty, make_target, monkeypatch):
    def no_room(*args):
        raise NoSpaceError("There is no room.", "Free some.")

    monkeypatch.setattr("maintd.copying.copy_pages", no_room)
    assert managed.check(make_target(empty)).unfinished == "There is no room. Free some."


def test_an_edit_under_an_update_trigger_that_cuts_the_text_is_no_damage(store, make_target):
    app.script(
        store,
        """
        DROP TRIGGER messages_fts_update;
        CREATE TRIGGER messages_fts_update AFTER UPDATE ON messages WHEN old.content IS NOT new.content BEGIN
            DELETE FROM messages_fts WHERE rowid = old.id;
            INSERT INTO messages_fts (rowid, content) VALUES (new.id, substr(new.content, 1, 6));
        END;
        UPDATE messages SET content = 'an edited line' WHERE id = 5
    """,
    )
    assert managed.check(make_target(store)).healthy
    app.sql(store, "UPDATE messages_fts SET content = 'neither form' WHERE rowid = 5")
    assert not managed.check(make_target(store)).healthy

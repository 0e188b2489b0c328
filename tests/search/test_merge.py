"""A merge in slices, with the application's writes between them."""

from itertools import pairwise

import apsw
import pytest

from maintd.config.settings import ExpireRule
from maintd.search import merge
from maintd.sqlite import pacer, segments
from maintd.sqlite.database import Database
from tests.support import managed
from tests.support.app import App, script, sql

TWO_SEGMENTS = """
    PRAGMA journal_mode=WAL;
    CREATE VIRTUAL TABLE search USING fts5(body);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 6000)
        INSERT INTO search SELECT 'word' || i || iif(i % 100, ' kept', ' zzdeleted') FROM n;
    INSERT INTO search VALUES ('one more');
    INSERT INTO search (search) VALUES ('optimize');
    DELETE FROM search WHERE rowid % 100 = 0;
"""
EXPIRING = """
    PRAGMA journal_mode=WAL;
    CREATE TABLE note (id INTEGER PRIMARY KEY, at, body);
    CREATE VIRTUAL TABLE search USING fts5(body, content=note, content_rowid=id, tokenize=trigram);
    CREATE TRIGGER added AFTER INSERT ON note BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
    CREATE TRIGGER gone AFTER DELETE ON note
        BEGIN INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body); END;
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 2000)
        INSERT INTO note SELECT i, unixepoch() - iif(i % 10, 400 * 86400, 0), 'first ' || hex(randomblob(500)) FROM n;
    CREATE VIRTUAL TABLE other USING fts5(body);
"""
RULE = ExpireRule("note", "at", "s", 90 * managed.DAY)


def most_on_a_level(application, index):
    return segments.structure(application.value(f"SELECT block FROM {index}_data WHERE id = 10")).most_on_a_level


@pytest.fixture
def expiring(home):
    with App(home / "app.db") as application:
        application.script(EXPIRING + "INSERT INTO other VALUES ('a segment');" * 6)
        yield application


def test_a_prune_leaves_no_long_merge_to_a_slice_or_to_the_application(expiring, home, make_target, monkeypatch):
    lock, ours, theirs = Database.lock, [], []

    def after_a_write(db, writer, *args):
        before = expiring.value("SELECT total_changes()")
        expiring.sql("INSERT INTO note (at, body) VALUES (unixepoch(), 'meanwhile')")
        theirs.append(expiring.value("SELECT total_changes()") - before)
        ours.append(writer.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE)[0])
        lock(db, writer, *args)

    monkeypatch.setattr(pacer, "WORK_S", 0)
    monkeypatch.setattr(pacer, "pause_after", lambda _: 0)
    monkeypatch.setattr(Database, "lock", after_a_write)
    untouched = expiring.sql("SELECT * FROM other_data")
    result = managed.run(make_target(home / "app.db", expire=(RULE,)), "prune")["prune"]
    assert result.figures["deleted"] == {"note": 1800}
    assert max(after - before for before, after in pairwise(ours)) < 150  # pages; left to FTS5, about 260
    assert max(theirs) < 50  # rows of the index; left to FTS5, about 600
    assert most_on_a_level(expiring, "search") < 4
    assert expiring.sql("SELECT * FROM other_data") == untouched
    assert expiring.value("SELECT count(*) FROM search('first')") == 200
    assert expiring.value("SELECT count(*) FROM search('meanwhile')") == len(theirs)
    expiring.sql("INSERT INTO search (search, rank) VALUES ('integrity-check', 1)")


@pytest.mark.parametrize("setting", ["'usermerge', 16", "'automerge', 0", "'crisismerge', 2"])
def test_a_prune_gets_to_the_end_however_the_application_has_tuned_its_merges(expiring, home, make_target, setting):
    expiring.sql(f"INSERT INTO search (search, rank) VALUES ({setting})")
    settings = expiring.sql("SELECT * FROM search_config")
    managed.run(make_target(home / "app.db", expire=(RULE,)), "prune")
    assert expiring.value("SELECT count(*) FROM search('first')") == 200
    assert expiring.sql("SELECT * FROM search_config") == settings
    expiring.sql("INSERT INTO search (search, rank) VALUES ('integrity-check', 1)")


def test_it_gets_to_the_end_although_the_application_adds_as_many_segments(home, make_target, monkeypatch):
    script(path := home / "app.db", TWO_SEGMENTS)
    spare, rest, due = merge._spare_the_application, pacer.Pacer.rest, []

    def after_a_step(writer, index, *, done):
        spare(writer, index, done=done)
        due.append("a write")

    with App(path) as application:

        def in_a_pause(self):
            rest(self)
            if due:
                application.sql("INSERT INTO search VALUES (?)", due.pop())

        application.sql("SELECT count(*) FROM search")
        monkeypatch.setattr(merge, "PAGES_PER_STEP", 1)
        monkeypatch.setattr(merge, "_spare_the_application", after_a_step)
        monkeypatch.setattr(pacer, "WORK_S", 0)
        monkeypatch.setattr(pacer.Pacer, "rest", in_a_pause)
        assert managed.run(make_target(path), "fts")["fts"].figures["merged"] == ["search"]
    blocks = dict(sql(path, "SELECT id, block FROM search_data"))
    assert not segments.is_merging_into_top(blocks[segments.STRUCTURE_ID])
    assert b"zzdeleted" not in b"".join(blocks.values())
    assert sql(path, "SELECT count(*) FROM search('kept')") == [(5940,)]
    assert sql(path, "SELECT count(*) > 2 FROM search('write')") == [(1,)]
    sql(path, "INSERT INTO search (search) VALUES ('integrity-check')")

"""A merge in slices, with the application's writes between them."""

from maintd.search import merge
from maintd.sqlite import pacer, segments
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

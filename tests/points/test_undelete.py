"""diff and undelete."""

from dataclasses import replace
from functools import partial

import pytest

from maintd import runner
from maintd.config.settings import PruneSettings
from maintd.control import Control
from maintd.past import diff
from maintd.points import append
from maintd.restore.undelete import undelete as undeleting
from tests.support import copies, managed, stores
from tests.support.app import App, LiveWriter, script, sql, value
from tests.support.cli import maintd
from tests.support.points import capture

CHATS = """
    CREATE TABLE chats (id INTEGER PRIMARY KEY, title UNIQUE ON CONFLICT REPLACE, forked_from REFERENCES chats);
    CREATE TABLE lines (id TEXT PRIMARY KEY, chat REFERENCES chats ON DELETE CASCADE, body);
    INSERT INTO chats VALUES (1, 'one', 2), (2, 'two', NULL), (3, 'three', NULL);
    INSERT INTO lines VALUES ('a', 1, '1'), ('b', 2, x'00ff'), ('c', 3, CAST(x'ff00fe00' AS TEXT)), ('d', 3, 1.0);
"""
KEYS_ON = "PRAGMA foreign_keys = ON;"
LINES = "SELECT rowid, id, chat, typeof(body), hex(body) FROM lines ORDER BY id"


def undelete(target, since, tables=(), session=None, yes=True, **options):
    return managed.attend(target, partial(undeleting, since=since, tables=tables, session=session, yes=yes), **options)


def test_diff_between_times_and_backups(notes):
    before = capture(notes, "CREATE TABLE old (x); INSERT INTO old VALUES (1), (2)")
    backup = managed.run(notes, "backup")["backup"].figures["file"]
    changes = "INSERT INTO notes (body) VALUES (1); UPDATE notes SET body = 2 WHERE id < 3; DROP TABLE old;"
    after = capture(notes, f"{changes} DELETE FROM notes WHERE id IN (7, 8, 9); VACUUM")
    script(notes.path, "DELETE FROM notes")
    (found,) = maintd("diff", backup, after, "--db", notes.path, "--json").json["databases"]
    assert found["tables"] == [
        {"name": "notes", "added": 1, "changed": 2, "removed": 3},
        {"name": "old", "added": 0, "changed": 0, "removed": 2},
    ]
    assert found["definitions"]["removed"] == ["old"]
    assert "500" in maintd("diff", before, "--db", notes.path).out


def test_rows_come_back_as_they_last_were_even_if_they_came_after_the_time(notes, monkeypatch):
    since = capture(
        notes, "CREATE TABLE tags (weight, name PRIMARY KEY) WITHOUT ROWID; CREATE INDEX w ON tags (weight)"
    )
    capture(notes, "INSERT INTO notes VALUES (900, 'brief'); INSERT INTO tags VALUES (1, 'z'), (2, 'a'), (0, 'm')")
    capture(
        notes, "UPDATE notes SET body = 'edited' WHERE id IN (5, 900); UPDATE tags SET weight = -1 WHERE name = 'z'"
    )
    truth = stores.contents(notes.path)
    capture(notes, "DELETE FROM notes WHERE id IN (900, 5) OR id % 3 = 0; DELETE FROM tags WHERE name != 'm'; VACUUM")
    capture(notes, "ALTER TABLE notes ADD COLUMN stars DEFAULT 3; UPDATE notes SET stars = 5 WHERE id = 1")
    monkeypatch.setattr(append, "_CHAIN_S", 0)
    capture(notes, "DELETE FROM notes WHERE id = 2")
    assert len(copies.point_log(notes).chains()) == 2
    script(notes.path, "DELETE FROM notes WHERE id = 4; INSERT INTO notes VALUES (901, 'later', 1)")

    assert "170 rows of notes, 2 rows of tags" in undelete(notes, since, yes=False, expect=2).summary
    undelete(notes, since, dry_run=True)
    assert value(notes.path, "SELECT count(*) FROM tags") == 1
    assert undelete(notes, since).figures["rows"] == {"notes": 170, "tags": 2}
    now = stores.contents(notes.path)
    assert now["tags"] == truth["tags"]
    assert now["notes"] == [*((*row, 5 if row[0] == 1 else 3) for row in truth["notes"]), (901, 901, "later", 1)]
    assert undelete(notes, since).summary.startswith("Nothing was deleted")


def test_points_that_cannot_be_read_fail_it_although_the_rest_comes_back(notes, monkeypatch):
    since = capture(notes)
    monkeypatch.setattr(append, "_CHAIN_S", 0)
    capture(notes, "INSERT INTO notes VALUES (900, 'only in the spoilt chain')")
    capture(notes, "DELETE FROM notes WHERE id IN (1, 900)")
    for file in copies.point_log(notes).chains()[1].sealed_files():
        file.write_bytes(bytes(100))
    result = undelete(notes, since, expect=1)
    assert result.figures["rows"] == {"notes": 1} and "could not be read" in result.summary


def test_what_was_deleted_before_the_time_stays_deleted(notes):
    capture(notes)
    since = capture(notes, "DELETE FROM notes WHERE id = 1")
    capture(notes, "DELETE FROM notes WHERE id = 2")
    undelete(notes, since)
    assert sql(notes.path, "SELECT id FROM notes WHERE id < 3") == [(2,)]


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_parents_and_children_come_back_with_their_types_and_rowids(tmp_path, make_target, encoding):
    target = make_target(tmp_path / "chats.db")
    since = capture(target, f"PRAGMA encoding = '{encoding}'; {CHATS} UPDATE chats SET forked_from = 1 WHERE id = 2")
    truth = sql(target.path, LINES), sql(target.path, "SELECT * FROM chats")
    script(target.path, f"{KEYS_ON} DELETE FROM chats")
    assert "parents are gone" in undelete(target, since, ["LINES"], expect=1).summary
    undelete(target, since)
    assert (sql(target.path, LINES), sql(target.path, "SELECT * FROM chats")) == truth
    undelete(target, since, ["nothing"], expect=2)


@pytest.mark.parametrize("seen", [True, False])
def test_a_row_that_took_a_key_or_a_unique_value_is_kept_and_adopts_no_children(notes, seen):
    since = capture(notes, CHATS)
    capture(notes, f"{KEYS_ON} DELETE FROM chats WHERE id IN (1, 3)")
    script(notes.path, "INSERT INTO chats (title) VALUES ('one')")
    if seen:
        capture(notes)
    figures = undelete(notes, since, expect=1).figures
    assert sql(notes.path, "SELECT id, title FROM chats ORDER BY id") == [(2, "two"), (3, "one")]
    assert sql(notes.path, "SELECT id FROM lines") == [("b",)]
    assert (figures["reused"], figures["refused"]) == ({"chats": 1, "lines": 2}, {"chats": 1, "lines": 1})


def test_a_table_with_no_key_goes_by_rowid_until_a_vacuum_moves_them(notes):
    since = capture(notes, "CREATE TABLE log (line); INSERT INTO log VALUES ('a'), ('b'), ('b'), ('c'), ('d')")
    script(notes.path, "DELETE FROM log WHERE rowid = 2")
    undelete(notes, since)
    assert value(notes.path, "SELECT group_concat(line, '') FROM log") == "abbcd"
    script(notes.path, "DELETE FROM log WHERE rowid = 1; VACUUM")
    assert "renumbered" in undelete(notes, since, expect=1).summary
    assert value(notes.path, "SELECT group_concat(line, '') FROM log") == "bbcd"


def test_hermes_gets_its_conversations_back_once_each_beside_a_live_writer(target):
    def texts(session):
        return [text for (text,) in app.sql("SELECT content FROM messages WHERE session_id = ? ORDER BY id", session)]

    with App(target.path) as app:
        app.open_hermes().python("""
            def say(session, *texts):
                hermes.get_session(session) or hermes.create_session(session, 'cli')
                for text in texts:
                    hermes.append_message(session, 'user', text)
            def rewrite(session, *texts):
                hermes.replace_messages(session, [{'role': 'user', 'content': text} for text in texts])
            say('cut', 'ok', 'ok', 'the heron')
            say('retried', 'ok', 'ok', 'cut off', 'kept')
            say('gone', 'ok')
        """)
        first = app.value("SELECT min(id) FROM messages WHERE session_id = 'cut'")
        since = capture(target)
        app.python("say('brief', 'ok', 'ok'); say('gone', 'ok', 'more')")
        middle = capture(target)
        app.python("rewrite('gone', 'ok', 'ok', 'more', 'again'); rewrite('retried', 'ok', 'ok', 'kept')")
        capture(target)
        app.python("hermes.delete_session('brief'); hermes.delete_session('gone'); say('later', 'new')")
        app.sql("DELETE FROM messages WHERE session_id = 'cut' AND id > ?", first)
        capture(target)

        changes = runner.consult(target, Control(), partial(diff.between, first=middle, second=None)).sessions
        assert [(s.id, s.messages) for s in changes.removed] == [("gone", 3), ("brief", 2)]
        assert ([s.id for s in changes.shortened], [s.id for s in changes.added]) == (["cut", "retried"], ["later"])

        undelete(target, since, session="nobody", expect=2)
        assert undelete(target, since, session=" bri").figures["sessions"] == {"brief": 2}
        with LiveWriter(target.path) as writer:
            undelete(target, since)
        writer.assert_undisturbed()
        assert texts("gone") == ["ok", "ok", "more", "again"]
        assert (texts("cut"), texts("brief"), texts("later")) == (["ok", "ok", "the heron"], ["ok", "ok"], ["new"])
        assert texts("retried") == ["ok", "ok", "cut off", "kept"]
        capture(target)
        assert undelete(target, since).figures["sessions"] == {}
    stores.assert_sound(target.path)


@pytest.mark.parametrize("archive", [True, False])
def test_what_maintd_pruned_stays_pruned(target, archive):
    target = replace(target, prune=PruneSettings(archive=archive))
    since = capture(target)
    assert managed.run(target, "prune")["prune"].figures["deleted"]["messages"]
    kept = sql(target.path, "SELECT * FROM messages")
    capture(target, "DELETE FROM messages WHERE id = (SELECT max(id) FROM messages)")
    assert "maintd pruned" in undelete(target, since).summary
    assert sql(target.path, "SELECT * FROM messages") == kept

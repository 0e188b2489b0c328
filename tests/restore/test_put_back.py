"""What `undelete` and `revert` make of triggers, migrations, reused keys and queues, and how `undo` takes them back."""

from functools import partial

import pytest

from maintd.base.clock import now
from maintd.restore import store
from maintd.restore.revert import revert as reverting
from maintd.restore.undelete import add_new_rows
from maintd.restore.undelete import undelete as undeleting
from tests.schemas.application import Application
from tests.support import managed, stores
from tests.support.app import App, LiveWriter, script, sql, value
from tests.support.cli import maintd
from tests.support.points import NOTES, capture, restore

THREADS = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE thread (id INTEGER PRIMARY KEY, owner, title, posts NOT NULL DEFAULT 0);
    CREATE TABLE post (id INTEGER PRIMARY KEY, thread NOT NULL REFERENCES thread ON DELETE CASCADE, body);
    CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, mail);
    CREATE VIRTUAL TABLE words USING fts5 (body, content=post, content_rowid=id);
    CREATE TRIGGER more AFTER INSERT ON post BEGIN
        UPDATE thread SET posts = posts + 1 WHERE id = new.thread;
        INSERT INTO outbox (mail) VALUES ('a new post');
    END;
    CREATE TRIGGER less AFTER DELETE ON post BEGIN UPDATE thread SET posts = posts - 1 WHERE id = old.thread; END;
    INSERT INTO thread (id, owner, title) VALUES (1, 'ann', 'soup'), (2, 'ann', 'boiler');
    INSERT INTO post VALUES (1, 1, 'leek'), (2, 2, 'kestrel'), (3, 2, 'code'), (4, 1, 'onion');
    INSERT INTO words (words) VALUES ('rebuild');
    DELETE FROM outbox;
"""
EVERYTHING = ("SELECT * FROM thread", "SELECT * FROM post", "SELECT rowid FROM words('leek OR kestrel OR code')")


def deleting(posts):
    """As the application does it, which feeds the index itself."""
    return f"""
        INSERT INTO words (words, rowid, body) SELECT 'delete', id, body FROM post WHERE {posts};
        DELETE FROM post WHERE {posts};"""


BOILER_GOES = f"{deleting('thread = 2')} DELETE FROM thread WHERE id = 2;"


@pytest.fixture
def forum(tmp_path, make_target):
    script(tmp_path / "forum.db", THREADS)
    return make_target(tmp_path / "forum.db")


@pytest.fixture
def notes(tmp_path, make_target):
    script(tmp_path / "notes.db", NOTES)
    return make_target(tmp_path / "notes.db")


def seen(target):
    script(target.path, "INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")
    return [sql(target.path, query) for query in EVERYTHING]


def undelete(target, since, tables=(), **options):
    work = partial(undeleting, since=since, tables=tables, session=None, yes=True)
    return managed.attend(target, work, command="undelete", **options)


def revert(target, since, until=None, tables=(), where=None, **options):
    work = partial(reverting, since=since, until=until, tables=tables, where=where, yes=True)
    return managed.attend(target, work, command="revert", **options)


def undo(target, whole_store=False, **options):
    return managed.attend(target, partial(store.undo, yes=True, whole_store=whole_store), command="undo", **options)


@pytest.mark.parametrize("copy", [capture, lambda target: managed.run(target, "backup")], ids=["point", "backup"])
def test_counts_and_search_entries_come_back_and_no_mail_is_sent_again(forum, copy):
    copy(forum)
    truth = seen(forum)
    script(forum.path, BOILER_GOES + deleting("id = 1"))
    after_the_mistake = seen(forum)
    undelete(forum, "1h ago")
    assert seen(forum) == truth
    assert sql(forum.path, "SELECT * FROM outbox") == []
    undo(forum)
    assert seen(forum) == after_the_mistake
    assert "already" in undo(forum).summary


def test_a_new_row_with_the_old_key_gets_no_children_and_the_rows_are_listed(forum):
    since = capture(forum)
    capture(forum, f"{BOILER_GOES} INSERT INTO thread (owner, title) VALUES ('bob', 'holidays')")
    done = maintd("undelete", "--since", since, "--yes", "--db", forum.path, expect=1)
    assert "post:2, post:3" in done.out
    assert sql(forum.path, "SELECT id FROM post") == [(1,), (4,)]


def test_a_count_does_not_include_the_rows_that_stay_out(forum):
    since = capture(forum, deleting("id = 4"))
    capture(forum, BOILER_GOES)
    script(forum.path, "INSERT INTO post (thread, body) VALUES (1, 'takes an id')")
    for _ in range(2):
        undelete(forum, since, expect=1)
        assert sql(forum.path, "SELECT id, posts FROM thread") == [(1, 2), (2, 1)]


def test_a_change_that_may_be_an_edit_or_a_replacement_is_named(forum):
    since = capture(forum)
    script(forum.path, "UPDATE post SET body = 'garlic' WHERE id = 4")
    assert "Taken for edited, not for deleted and replaced: 1 row of post" in undelete(forum, since).summary


def test_a_row_that_stayed_out_is_counted_when_it_comes_back_later(forum):
    since = capture(forum, "INSERT INTO thread (id, title) VALUES (3, 'keys'); INSERT INTO post VALUES (5, 3, NULL)")
    script(forum.path, "DELETE FROM post WHERE id = 5; DELETE FROM thread WHERE id = 3")
    capture(forum)
    script(forum.path, "INSERT INTO post VALUES (5, 1, NULL)")
    undelete(forum, since, expect=1)
    script(forum.path, "INSERT INTO post VALUES (6, 3, NULL); DELETE FROM post WHERE id = 5")
    undelete(forum, since)
    assert sql(forum.path, "SELECT posts, (SELECT count(*) FROM post WHERE thread = 3) FROM thread WHERE id = 3") == [
        (2, 2)
    ]


def test_a_queue_is_refilled_only_if_it_is_named(forum):
    since = capture(forum, "INSERT INTO outbox (mail) VALUES ('invoice')")
    script(forum.path, "DELETE FROM outbox")
    assert "--table outbox" in undelete(forum, since).summary
    assert sql(forum.path, "SELECT mail FROM outbox") == []
    undelete(forum, since, ["outbox"])
    assert sql(forum.path, "SELECT mail FROM outbox") == [("invoice",)]


def test_rows_follow_the_migrations_that_came_after_their_deletion(notes):
    since, body = capture(notes), value(notes.path, "SELECT body FROM notes WHERE id = 3")
    migration = "ALTER TABLE notes RENAME body TO text; ALTER TABLE notes ADD pinned NOT NULL DEFAULT FALSE"
    script(notes.path, f"DELETE FROM notes WHERE id = 3; {migration}")
    undelete(notes, since)
    assert sql(notes.path, "SELECT text, pinned FROM notes WHERE id = 3") == [(body, 0)]


def test_a_row_that_never_had_a_parent_comes_back(forum):
    since = capture(forum, "INSERT INTO post VALUES (9, 0, 'unfiled'); INSERT INTO words (words) VALUES ('rebuild')")
    script(forum.path, deleting("id = 9"))
    undelete(forum, since, ["post"])
    assert sql(forum.path, "SELECT thread FROM post WHERE id = 9") == [(0,)]


def test_a_function_of_the_applications_keeps_out_only_the_rows_that_need_it(forum):
    since = capture(
        forum,
        """CREATE TABLE plot (id INTEGER PRIMARY KEY, shape); INSERT INTO plot VALUES (1, 'strip');
        CREATE TRIGGER measure AFTER INSERT ON plot BEGIN SELECT area(new.shape); END""",
    )
    truth = seen(forum)
    script(forum.path, f"{BOILER_GOES} DELETE FROM plot")
    for dry_run in (True, False):
        assert undelete(forum, since, expect=1, dry_run=dry_run).figures["refused"] == {"plot": 1}
    assert seen(forum) == truth


def test_revert_keeps_later_work_and_lists_what_was_edited_again(notes):
    since, truth = capture(notes), dict(sql(notes.path, "SELECT * FROM notes"))
    until = capture(notes, "UPDATE notes SET body = ''; DELETE FROM notes WHERE id = 9")
    later = {2: "typed again", 501: "new"}
    script(notes.path, "UPDATE notes SET body = 'typed again' WHERE id = 2; INSERT INTO notes (body) VALUES ('new')")
    before = sql(notes.path, "SELECT * FROM notes")
    words = ("revert", "--since", since, "--until", until, "--db", notes.path)
    maintd(*words, expect=2)
    maintd(*words, "--dry-run", expect=1)
    assert sql(notes.path, "SELECT * FROM notes") == before
    assert "notes:2" in maintd(*words, "--yes", expect=1).out
    assert dict(sql(notes.path, "SELECT * FROM notes")) == truth | later

    script(notes.path, "UPDATE notes SET body = 'newer still' WHERE id IN (7, 9)")
    assert "notes:7" in maintd("undo", "--yes", "--db", notes.path, expect=1).out
    assert dict(sql(notes.path, "SELECT * FROM notes")) == dict(before) | {7: "newer still", 9: "newer still"}


def test_revert_keeps_to_a_condition_and_names_what_is_wrong_with_one(notes):
    since = capture(notes)
    script(notes.path, "UPDATE notes SET body = ''")
    for where in ("nobody = 1", "1); DROP TABLE notes; SELECT (1"):
        assert "--where" in revert(notes, since, tables=["notes"], where=where, expect=2).summary
    revert(notes, since, tables=["notes"], where="body LIKE 'note 7 %'")
    assert sql(notes.path, "SELECT id FROM notes WHERE body != ''") == [(7,)]


def test_revert_keeps_an_index_that_the_application_feeds_in_step(forum):
    since, truth = capture(forum), seen(forum)
    script(forum.path, "UPDATE post SET body = 'oops'; INSERT INTO words (words) VALUES ('rebuild')")
    revert(forum, since)
    assert seen(forum) == truth


def test_beside_a_collation_of_the_applications_only_edits_of_what_it_orders_stay(tmp_path, make_target):
    def as_the_application(statements):
        with Application().connect(target.path) as db:
            db.executescript(statements)
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            return db.execute("SELECT name, config FROM deck ORDER BY id").fetchall()

    target = make_target(tmp_path / "cards.db")
    as_the_application("""CREATE TABLE deck (id INTEGER PRIMARY KEY, name TEXT COLLATE backwards UNIQUE, config);
        INSERT INTO deck VALUES (1, 'a', 'one'), (2, 'b', 'two'), (3, 'c', 'three'), (4, 'd', 'four')""")
    since = capture(target)
    as_the_application("UPDATE deck SET config = 'oops' WHERE id = 1; UPDATE deck SET name = 'z' WHERE id = 2")
    assert revert(target, since, expect=1).figures["refused"] == {"deck": 1}
    assert as_the_application("")[:2] == [("a", "one"), ("z", "two")]
    undo(target)
    assert as_the_application("")[:2] == [("a", "oops"), ("z", "two")]


def test_hermes_notices_neither_a_revert_nor_its_undo(target):
    def messages():
        return app.sql("SELECT * FROM messages WHERE id <= ? ORDER BY id", last)

    with App(target.path) as app:
        app.open_hermes()
        last, session = app.sql("SELECT max(id), session_id FROM messages")[0]
        since, truth = capture(target), messages()
        app.python(f"hermes.delete_session({session!r})")
        app.sql("UPDATE messages SET content = 'oops' WHERE id % 50 = 0")
        until, spoilt = capture(target), messages()
        with LiveWriter(target.path) as writer:
            revert(target, since, until)
            assert messages() == truth
            undo(target)
        writer.assert_undisturbed()
        assert messages() == spoilt and session not in managed.session_ids(app)
    stores.assert_sound(target.path)


def test_the_restore_before_an_undelete_can_still_be_taken_back(notes):
    capture(notes)
    script(notes.path, "INSERT INTO notes VALUES (900, 'lost by the restore')")
    restore(notes)
    since = capture(notes)
    script(notes.path, "DELETE FROM notes WHERE id = 1")
    undelete(notes, since)
    undo(notes, whole_store=True)
    assert sql(notes.path, "SELECT id FROM notes WHERE id IN (1, 900)") == [(1,), (900,)]


def test_an_older_copy_gains_the_rows_that_were_added_since(forum, tmp_path):
    older = tmp_path / "older.db"
    script(forum.path, f"VACUUM INTO '{older}'")
    script(
        forum.path,
        """ALTER TABLE post ADD likes; UPDATE post SET body = 'spoilt';
        INSERT INTO post VALUES (5, 1, 'carrot', 3); INSERT INTO words (words) VALUES ('rebuild')""",
    )
    managed.attend(forum, partial(add_new_rows, older=older))
    assert sql(older, "SELECT * FROM post WHERE id > 3") == [(4, 1, "onion"), (5, 1, "carrot")]
    assert (value(older, "SELECT rowid FROM words('carrot')"), value(older, "SELECT max(posts) FROM thread")) == (5, 3)


CHAT = """
    CREATE TABLE chat (id INTEGER PRIMARY KEY, title, model, pinned DEFAULT 0, started_at);
    CREATE TABLE line (id INTEGER PRIMARY KEY, chat REFERENCES chat, role DEFAULT 'user', body, timestamp);
    INSERT INTO chat (title, model, started_at) VALUES ('soup', 'small', '2026-01-05 10:00:00');
    INSERT INTO line (chat, body, timestamp) VALUES (1, 'leek', 1.7e9), (1, 'onion', 1.7e9 + 1), (1, 'salt', 1.7e9 + 2);
"""
NEW_LINE = "INSERT INTO line (chat, body, timestamp) VALUES (1, 'pepper', 1.8e9)"


@pytest.fixture
def chat(tmp_path, make_target):
    script(tmp_path / "chat.db", CHAT)
    return make_target(tmp_path / "chat.db")


def test_revert_does_not_overwrite_a_new_row_that_has_taken_the_last_key(chat):
    since = capture(chat)
    script(chat.path, f"DELETE FROM line WHERE id = 3; {NEW_LINE}")
    assert revert(chat, since, expect=1).figures["reused"] == {"line": 1}
    assert sql(chat.path, "SELECT body FROM line") == [("leek",), ("onion",), ("pepper",)]


@pytest.mark.parametrize("is_captured", [False, True])
def test_rows_that_were_put_back_do_not_prove_that_a_lower_key_has_kept_its_row(chat, is_captured):
    since = capture(chat)
    script(chat.path, f"DELETE FROM line WHERE id > 1; {NEW_LINE}")
    if is_captured:
        capture(chat)
    undelete(chat, since, expect=1)
    revert(chat, since, expect=1)
    assert sql(chat.path, "SELECT body FROM line") == [("leek",), ("pepper",), ("salt",)]


def test_a_row_that_a_restore_brought_back_no_longer_counts_as_pruned(chat, configure):
    rule = 'expire = [{table = "line", column = "timestamp", unit = "s", older_than = "9d", keep_where = "id > 1"}]'
    configure(f'[[database]]\npath = "{chat.path}"\n{rule}')
    maintd("run-now", "capture")
    since = now().isoformat()
    maintd("run-now", "prune")
    maintd("restore", "--at", since, "--yes")
    script(chat.path, "DELETE FROM line WHERE id = 1")
    assert maintd("undelete", "--since", since, "--yes", "--json").jobs["undelete"]["figures"]["rows"] == {"line": 1}


def test_an_edited_row_is_known_by_its_date_and_gets_its_children_back(chat):
    since = capture(chat)
    script(chat.path, "DELETE FROM line; UPDATE chat SET model = 'large'")
    assert undelete(chat, since).figures["rows"] == {"line": 3}


def test_undoing_a_revert_gives_no_key_to_another_row(notes):
    since, body = capture(notes), value(notes.path, "SELECT body FROM notes WHERE id = 3")
    script(notes.path, "UPDATE notes SET body = 'wrong' WHERE id = 3")
    revert(notes, since)
    undo(notes)
    revert(notes, since)
    assert value(notes.path, "SELECT body FROM notes WHERE id = 3") == body

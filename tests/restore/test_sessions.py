import json
import os
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

from maintd import state
from maintd.restore import sessions
from tests.support import app, copies, managed, points, stores
from tests.support.app import App, LiveWriter
from tests.support.cli import maintd
from tests.support.managed import add_message, add_session, session_ids

PICTURE = '\0json:[{"type": "text", "text": "a picture of a quokka"}]'
MESSAGES = "SELECT id, role, content, timestamp FROM messages WHERE session_id = 'old' ORDER BY id"


@pytest.fixture
def store(empty):
    return empty


def restore(target, session="old", backup=None, **options):
    return managed.attend(target, lambda visit: sessions.restore_session(visit, session, backup), **options)


@pytest.mark.parametrize("layout", stores.LAYOUTS)
def test_a_pruned_session_comes_back_whole_and_stays(make_store, make_target, layout):
    store = make_store(layout, sessions=12, messages=60)
    target, file = make_target(store), store.parent / "sessions" / "old.jsonl"
    file.parent.mkdir()
    file.write_text('{"role": "user", "content": "the wombat"}\n')
    (store.parent / "config.yaml").write_text("sessions: {auto_prune: false}")
    with App(store) as hermes:
        add_session(hermes, "old", 100, texts=("the wombat", PICTURE))
        before = hermes.sql(MESSAGES), hermes.sql("SELECT * FROM sessions WHERE id = 'old'")
        managed.run(target, "prune", "fts")
        assert restore(target, dry_run=True).figures["messages"] == 2
        assert not file.exists()
        assert "old" not in session_ids(hermes)

        assert restore(target).figures["transcript_files"] == 1
        assert restore(target).status == "skipped"
        managed.run(target, "prune")
        assert (hermes.sql(MESSAGES), hermes.sql("SELECT * FROM sessions WHERE id = 'old'")) == before
        assert hermes.value("SELECT count(*) FROM messages_fts_trigram('wombat')") == 1
    assert [path.name for path in file.parent.iterdir()] == ["old.jsonl"]
    stores.assert_sound(store)


def test_a_session_that_comes_back_outlasts_the_pruning_of_a_hermes_that_goes_by_its_start(make_store, make_target):
    store = make_store(sessions=0, messages=0)
    (store.parent / "config.yaml").write_text("sessions: {auto_prune: true}")
    with App(store) as hermes:
        add_session(hermes, "old", 200)
        managed.run(make_target(store), "prune")
        assert "open again" in restore(make_target(store)).summary
        hermes.open_hermes().python("hermes.prune_sessions(older_than_days=90)")
        assert session_ids(hermes) == {"old"}


def test_side_rows_and_prompts_return_and_stale_routes_do_not(hermes, target):
    hermes.sql("INSERT INTO system_prompts VALUES ('h', 'be kind'), ('t', 'tools')")
    add_session(hermes, "old", 100, system_prompt_hash="h", tool_names="t")
    hermes.sql("INSERT INTO session_model_usage (session_id, model) VALUES ('old', 'm')")
    hermes.sql("""INSERT INTO gateway_routing VALUES ('', 'chat', '{"session_id": "old"}', 1)""")
    managed.run(target, "prune")
    restore(target)
    tables = ("system_prompts", "session_model_usage", "gateway_routing")
    assert [hermes.value(f"SELECT count(*) FROM {table}") for table in tables] == [2, 1, 0]


def test_a_store_that_has_moved_on(hermes, target):
    add_session(hermes, "parent", 101)
    add_session(hermes, "old", 100, texts=("one", "two", "three"), title="Plans", parent_session_id="parent")
    managed.run(target, "prune")
    add_session(hermes, "new", 1, texts=(), title="Plans")
    hermes.script("""
        ALTER TABLE messages ADD COLUMN mood TEXT NOT NULL DEFAULT 'calm';
        ALTER TABLE sessions DROP COLUMN hidden;
        INSERT INTO messages (id, session_id, role, content, timestamp) VALUES (3, 'new', 'user', 'squatter', 1);
    """)
    assert "new ones" in restore(target).summary
    assert restore(target).status == "skipped"
    assert [row[2] for row in hermes.sql(MESSAGES)] == ["one", "two", "three"]
    assert hermes.value("SELECT content FROM messages WHERE id = 3") == "squatter"
    assert hermes.sql("SELECT title, parent_session_id FROM sessions WHERE id = 'old'") == [("Plans (restored)", None)]
    restore(target, "parent")
    assert hermes.value("SELECT parent_session_id FROM sessions WHERE id = 'old'") == "parent"
    stores.assert_sound(target.path)


def test_parts_in_several_archives_are_joined(hermes, target):
    add_session(hermes, "old", 100, texts=("first half",))
    managed.run(target, "prune")
    add_session(hermes, "old", 99, texts=("second half",))
    managed.run(target, "prune")
    assert len(restore(target).figures["from"]) == 2
    assert [row[2] for row in hermes.sql(MESSAGES)] == ["first half", "second half"]


def test_a_backup_serves_when_no_archive_does(hermes, target):
    add_session(hermes, "old", 1, texts=("one", "two"))
    managed.run(target, "backup")
    backup, before = copies.backups(target)[0].path, hermes.sql(MESSAGES)
    for named in ([], [backup], [backup.name]):
        hermes.script("DELETE FROM messages; DELETE FROM sessions")
        maintd("restore", *named, "--session", "old")
        assert hermes.sql(MESSAGES) == before
    assert "No point, archive or backup" in restore(target, "unknown", expect=2).summary


def test_files_are_never_overwritten_or_placed_by_a_stored_name(hermes, target, tmp_path):
    folder = target.path.parent / "sessions"
    folder.mkdir()
    add_session(hermes, "old", 100)
    (folder / "old.json").write_text("archived")
    managed.run(target, "prune")
    (folder / "old.json").write_text("newer")
    assert restore(target).figures["transcript_files"] == 0
    assert (folder / "old.json").read_text() == "newer"

    add_session(hermes, "../odd", 1)
    hermes.sql("VACUUM INTO ?", str(copy := tmp_path / "copy.db"))
    app.script(copy, "CREATE TABLE maintd_transcripts AS SELECT '../odd' session_id, '../odd.json' name, x'00' data")
    assert "no safe name" in restore(target, "../odd", copy).summary
    assert not (target.path.parent / "odd.json").exists()


KILLED = """
import os, sys
from maintd import runner
from maintd.config import load
from maintd.control import Control
from maintd.restore.sessions import restore_session
from maintd.sqlite import pacer

class Dying(Control):
    left = None
    def step(self, name, total=None):
        self.left = 3 if name == "restoring the session" else None
    def advance(self, amount):
        if self.left is not None:
            self.left -= 1
            self.left or os.kill(os.getpid(), 9)

pacer.WORK_S = 0
runner.run(load(None).targets[0], Dying(), "restore", lambda visit: restore_session(visit, "old", None))
"""


def test_killed_half_way_and_finished_beside_a_writing_hermes(make_store, make_target):
    store = make_store(sessions=12, messages=60)
    with App(store) as hermes:
        add_session(hermes, "old", 100, texts=[f"numbat {os.urandom(7000).hex()}" for _ in range(20)])
        before = hermes.sql(MESSAGES)
    managed.run(make_target(store), "prune")
    with LiveWriter(store) as writer:
        assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
        assert 0 < len(app.sql(store, MESSAGES)) < 20
        maintd("restore", "--session", "old")
    writer.assert_undisturbed()
    with App(store) as hermes:
        assert hermes.sql(MESSAGES) == before
        assert hermes.open_hermes().python("result = hermes.search_messages('numbat')[0]['session_id']") == "old"
    stores.assert_sound(store)


def test_list_search_and_export(hermes, target):
    add_session(hermes, "old", 100, texts=("Grüße, ÉMILE", PICTURE), title="[red]Trip\x1b[2J")
    hermes.sql(
        "INSERT INTO messages (session_id, role, content, timestamp) VALUES ('old', 'tool', CAST(x'ff' AS TEXT), 9)"
    )
    add_session(hermes, "recent", 1, texts=("quokka",))
    add_message(hermes, "recent", "more")
    managed.run(target, "prune")

    listing = maintd("archive", "list").out
    assert "[red]Trip" in listing
    assert "\x1b" not in listing
    assert "recent" not in listing
    for text in ("émile", "QUOKKA", "trip"):
        found = maintd("archive", "search", text, "--json")
        assert ([hit["id"] for hit in found.json["hits"]], found.err) == (["old"], "")
    lines = [json.loads(line) for line in maintd("archive", "export", "old").out.splitlines()]
    assert [line.get("content") for line in lines] == [None, "Grüße, ÉMILE", json.loads(PICTURE[6:]), "\ufffd"]
    assert maintd("archive", "export", "old", "--json").json["rows"] == lines
    maintd("archive", "export", "recent", expect=2)

    copies.backups(target, "archive")[0].path.write_bytes(b"rotten")
    assert maintd("archive", "list", "--json", expect=1).json["unreadable"]


def test_a_session_comes_back_before_the_rebuild_has_cleared_its_entries(make_store, make_target):
    store = make_store(sessions=0, messages=0)
    with App(store) as hermes:
        add_session(hermes, "old", 99, texts=["the wombat", PICTURE])
    before, target = app.sql(store, MESSAGES), make_target(store)
    managed.run(target, "prune")
    for index in ("messages_fts", "messages_fts_trigram"):  # as an earlier release's prune left them, if it was cut off
        app.script(store, "".join(f"INSERT INTO {index} (rowid, content) VALUES ({row[0]}, 'old');" for row in before))
    state.save(target, replace(state.load(target), index_debt=True))
    assert (app.sql(store, MESSAGES), app.value(store, "SELECT count(*) FROM messages_fts")) == ([], 2)
    restore(target)
    assert app.sql(store, MESSAGES) == before
    stores.assert_sound(store)


def texts(hermes):
    return [row[2] for row in hermes.sql(MESSAGES)]


def rewrite(hermes, keep):
    """As Hermes cuts a conversation short: what stays is written again under new ids."""
    kept = hermes.sql(MESSAGES)[:keep]
    hermes.sql("DELETE FROM messages WHERE session_id = 'old'")
    for _, _, text, time in kept:
        add_message(hermes, "old", text, time)


@pytest.mark.parametrize(("keep", "later", "expected"), [(4, ["e"], "abcde"), (2, ["e"], "abe"), (2, [], "abcd")])
def test_the_newest_version_wins_over_an_older_archive(hermes, target, keep, later, expected):
    add_session(hermes, "old", 100, texts="abcd")
    managed.run(target, "prune")
    restore(target)
    rewrite(hermes, keep)
    for text in later:
        add_message(hermes, "old", text)
    managed.run(target, "backup")
    hermes.script("DELETE FROM messages; DELETE FROM sessions")
    restore(target)
    assert "".join(texts(hermes)) == expected


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
@pytest.mark.parametrize(("keep", "later"), [(0, []), (0, [PICTURE]), (2, []), (2, [PICTURE, "a"])])
def test_turns_that_were_cut_off_return_in_order_and_are_counted(make_store, make_target, layout, keep, later):
    target = make_target(make_store(layout, sessions=0, messages=0))
    with App(target.path) as hermes:
        add_session(hermes, "old", 1, texts="abcd")
        managed.run(target, "backup")
        rewrite(hermes, keep)
        for text in later:
            add_message(hermes, "old", text)
        restore(target)
        assert restore(target).status == "skipped"
        assert texts(hermes) == [*"abcd", *later]
        assert hermes.value("SELECT message_count FROM sessions") == 4 + len(later)
        if layout == stores.NEWER:
            assert hermes.sql("SELECT id FROM messages WHERE display_order != id") == []
    stores.assert_sound(target.path)


@pytest.mark.parametrize("noticed", [False, True])
def test_the_turns_since_the_last_backup_come_from_the_points(hermes, target, noticed):
    add_session(hermes, "old", 1, texts="ab")
    managed.run(target, "backup")
    for text in "cd":
        add_message(hermes, "old", text)
        points.capture(target)
    hermes.sql("ALTER TABLE sessions ADD COLUMN later")
    add_session(hermes, "new", 1, title="Only today", texts="x")
    add_message(hermes, "old", "e")
    points.capture(target)
    for id in ("old", "new"):
        hermes.script(f"DELETE FROM messages WHERE session_id = '{id}'; DELETE FROM sessions WHERE id = '{id}'")
        if noticed:
            add_session(hermes, f"after-{id}", 1)
            points.capture(target)
    restore(target)
    assert texts(hermes) == [*"abcde"]
    assert restore(target, "only t").figures["sessions"] == ["new"]


def test_the_newest_point_does_not_hide_turns_that_a_backup_has(hermes, target):
    add_session(hermes, "old", 1, texts="abcd")
    managed.run(target, "backup")
    rewrite(hermes, 2)
    points.capture(target)
    restore(target)
    assert texts(hermes) == [*"abcd"]


def test_a_pruned_session_that_a_point_has_gets_its_files_from_the_archive(hermes, target):
    add_session(hermes, "old", 100, texts="ab")
    (dump := target.path.parent / "sessions" / "session_old.json").parent.mkdir()
    dump.write_text("{}")
    points.capture(target)
    managed.run(target, "prune")
    assert not dump.exists()
    restore(target)  # the last point still has it
    assert (texts(hermes), dump.read_text()) == (["a", "b"], "{}")


def test_a_backup_of_the_cleared_session_is_passed_over(hermes, target):
    add_session(hermes, "old", 1, texts="ab")
    managed.run(target, "backup")
    hermes.sql("DELETE FROM messages")
    managed.run(target, "backup")
    restore(target)
    assert texts(hermes) == ["a", "b"]


def test_much_that_must_make_way_waits_for_hermes_to_stop(hermes, target):
    add_session(hermes, "old", 1, texts="ab")
    managed.run(target, "backup")
    rewrite(hermes, 1)
    add_message(hermes, "old", "x" * 600_000)
    assert "Stop Hermes" in restore(target, expect=75).summary
    assert len(texts(hermes)) == 2


@pytest.mark.parametrize("asked", ["first", "second"])
def test_the_whole_conversation_comes_back_from_several_archives(hermes, target, asked):
    def marked(key, parent):
        return {"parent_session_id": parent, "model_config": json.dumps({key: parent})}

    add_session(hermes, "first", 100, end_reason="compression")
    add_session(hermes, "second", 100, parent_session_id="first", pinned=1)
    add_session(hermes, "delegated", 100, **marked("_delegate_from", "second"))
    add_session(hermes, "branch", 100, **marked("_branched_from", "first"))
    links = "SELECT id, parent_session_id FROM sessions WHERE id != 'branch' ORDER BY 1"
    before = hermes.sql(links)
    managed.run(target, "prune")
    hermes.sql("UPDATE sessions SET pinned = 0")
    managed.run(target, "prune")
    assert restore(target, asked).figures["sessions"] == ["first", "second", "delegated"]
    assert (hermes.sql(links), hermes.value("SELECT count(*) FROM messages")) == (before, 3)


def test_a_session_is_named_by_its_title_or_the_start_of_its_id(hermes, target):
    for id, title in (("2026_a1", "Tax"), ("2026_a2", "Tax  100% été"), ("2026_b1", None)):
        add_session(hermes, id, 100, title=title)
    add_session(hermes, "2026_b2", 1)
    managed.run(target, "prune")
    assert "2026_a1, 2026_a2" in restore(target, "2026_a", expect=2).summary
    for text in ("", "%", "2026_c"):
        restore(target, text, expect=2)
    for text, id in (("tax", "2026_a1"), ("tax 100% ÉTÉ", "2026_a2"), (" 2026_b ", "2026_b1")):
        assert restore(target, text).figures["sessions"] == [id]

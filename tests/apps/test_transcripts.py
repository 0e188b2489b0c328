import json
import os
import shutil
import time

import pytest
from msgspec.structs import replace

from maintd import state
from maintd.apps.hermes import importing
from maintd.restore import sessions
from tests.support import copies, managed, points, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import DAY, add_session, session_ids

TEXTS = "SELECT content FROM messages WHERE session_id = 'chat' ORDER BY id"


@pytest.fixture
def store(empty):
    return empty


def write(store, *messages, session="chat"):
    file = store.parent / "sessions" / f"{session}.jsonl"
    file.parent.mkdir(exist_ok=True)
    lines = [json.dumps({"role": "user", "content": m} if isinstance(m, str) else m) for m in messages]
    file.write_text("\n".join([*lines, '{"role": "user", "content": "cut sho']))
    return file


def run_import(target, missing_sessions=False, **options):
    def work(visit):
        return sessions.import_transcripts(visit, missing_sessions=missing_sessions)

    return managed.attend(target, work, **options)


def texts(hermes):
    return [text for (text,) in hermes.sql(TEXTS)]


def test_what_the_real_gateway_could_not_store_is_reported_and_imported_in_order(make_store):
    store = make_store("0.13.0", sessions=0, messages=0)
    with App(store, "0.13.0") as app:
        app.open_hermes().python("""
            import datetime, pathlib, threading
            from gateway.session import SessionStore
            gateway = SessionStore.__new__(SessionStore)
            gateway.sessions_dir, gateway._lock = pathlib.Path(path).parent / "sessions", threading.Lock()
            gateway._db = hermes
            gateway.sessions_dir.mkdir(exist_ok=True)
            hermes.create_session("chat", "telegram")
            def say(role, content, lost=False, **more):
                message = dict(role=role, content=content, timestamp=datetime.datetime.now().isoformat(), **more)
                gateway.append_to_transcript("chat", message, skip_db=lost)
            say("session_meta", None, tools=[])
            say("user", "yes")
            say("assistant", None, lost=True, tool_calls=[{"id": "call-1", "function": {"name": "look"}}])
            say("tool", "a bilby", lost=True, tool_call_id="call-1")
            say("assistant", None, tool_calls=[{"id": "call-2", "function": {"name": "look"}}])
            say("user", [{"type": "text", "text": "and this picture?"}, {"type": "image_url"}])
            say("user", "yes", lost=True)
        """)
        diagnosis = maintd("check", "--json").json["runs"][0]["diagnosis"]
        assert (diagnosis["health"], diagnosis["figures"]["unsaved_messages"]) == ("healthy", 3)
        assert "import-transcripts" in diagnosis["notes"][0]
        for flags, count in ((["--dry-run"], 3), ([], 3), ([], 0)):
            done = maintd("import-transcripts", "--json", *flags)
            assert done.jobs["import-transcripts"]["figures"]["messages"] == count
            assert "bilby" not in done.out + done.err
        stored = app.python("result = hermes.get_messages('chat')")
        assert [m["role"] for m in stored[1:]] == ["user", "assistant", "tool", "assistant", "user", "user"]
        assert (stored[2]["tool_calls"][0]["id"], stored[3]["tool_call_id"]) == ("call-1", "call-1")
        assert app.python("result = hermes.get_session('chat')['message_count']") == 7
        assert app.python("result = len(hermes.search_messages('bilby'))") == 1
    stores.assert_sound(store)


def test_a_picture_stored_as_its_text_is_not_missing(hermes, target):
    add_session(hermes, "chat", 1, texts=("look\n[screenshot]", "summary"))
    parts = [{"type": "text", "text": "look"}, {"type": "image_url", "image_url": "data:"}]
    summary = {"_multimodal": True, "content": parts, "text_summary": "summary"}
    write(target.path, {"role": "user", "content": parts}, {"role": "user", "content": summary})
    assert managed.check(target).figures["unsaved_messages"] == 0


def test_a_shorter_file_takes_nothing_away(hermes, target):
    add_session(hermes, "chat", 1, texts=("a", "b", "c"))
    write(target.path, "a", "b")
    before = stores.contents(target.path)
    assert run_import(target).status == "skipped"
    assert stores.contents(target.path) == before


def test_a_spool_lands_where_it_belongs_and_its_repeated_words_count(hermes, target):
    add_session(hermes, "chat", 2, texts=("yes",))
    managed.add_message(hermes, "chat", "after the restart")
    spooled = [{"role": "user", "content": text, "timestamp": time.time() - DAY} for text in ("yes", "odd \ud800")]
    write(target.path, spooled[0], *spooled)
    assert [run_import(target).figures["messages"] for _ in range(2)] == [2, 0]
    assert texts(hermes) == ["yes", "yes", "odd \ufffd", "after the restart"]
    stores.assert_sound(target.path)


def test_a_long_reordering_waits_for_hermes_to_stop(target, monkeypatch):
    monkeypatch.setattr(importing, "LIVE_MOVE_BYTES", 10)
    write(target.path, "a", "b")
    with App(target.path) as hermes:
        add_session(hermes, "chat", 1, texts=("b",))
        assert run_import(target, expect=75).figures["put_off"] == ["chat"]
        assert texts(hermes) == ["b"]
    run_import(target)
    with App(target.path) as hermes:
        assert texts(hermes) == ["a", "b"]


def test_a_file_without_a_session_is_reported_unless_it_was_deleted(hermes, target):
    write(target.path, "only copy")
    write(target.path, "retired", session="retired")
    hermes.sql("INSERT INTO state_meta VALUES ('gateway.retired_session.v1.retired', '{}')")
    os.utime(write(target.path, "pruned", session="pruned"), (0, time.time() - 200 * DAY))
    diagnosis = managed.check(target)
    assert (diagnosis.healthy, diagnosis.figures["unsaved_transcripts"]) == (True, 1)
    assert run_import(target).figures["missing_sessions"] == ["chat"]
    assert session_ids(hermes) == set()
    run_import(target, missing_sessions=True)
    assert (session_ids(hermes), texts(hermes)) == ({"chat"}, ["only copy"])


@pytest.mark.parametrize("copy", ["capture", "backup"])
def test_a_message_that_was_taken_back_is_neither_imported_nor_a_reason_to_keep_the_session(hermes, target, copy):
    add_session(hermes, "chat", 200, texts=("yes", "a secret"))
    write(target.path, "yes", "a secret", "yes")
    maintd("run-now", copy)
    hermes.sql("DELETE FROM messages")
    managed.add_message(hermes, "chat", "yes", time.time() - 200 * DAY)
    maintd("run-now", "capture")
    assert managed.check(target).figures["unsaved_messages"] == 1
    shutil.rmtree(copies.point_log(target).folder)
    for backup in copies.backups(target):
        backup.path.unlink()
    run_import(target)
    assert texts(hermes) == ["yes", "yes"]
    hermes.sql("UPDATE messages SET timestamp = ?", time.time() - 200 * DAY)
    state.save(target, replace(state.load(target), restored_sessions={}))
    assert managed.run(target, "prune")["prune"].figures["deleted"]["sessions"] == 1


def test_a_message_that_a_restore_lost_is_imported(store, target):
    with App(store) as hermes:
        add_session(hermes, "chat", 1, texts=("before",))
        moment = points.capture(target)
        managed.add_message(hermes, "chat", "after")
        points.capture(target)
    write(store, "before", "after")
    points.restore(target, at=moment)
    assert run_import(target).figures["messages"] == 1

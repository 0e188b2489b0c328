"""What Hermes has come to do since its last release, on the model of its schema."""

import json
import time
from pathlib import Path

import pytest

from maintd.apps.hermes import locks
from maintd.config.settings import PruneSettings
from maintd.control import Control
from maintd.doctor.examine import examine
from maintd.doctor.size import measure
from maintd.restore import sessions
from maintd.runner import consult
from tests.support import copies, managed, stores
from tests.support.managed import DAY, add_message, add_session, session_ids


@pytest.fixture
def store(empty):
    return empty


def prune(target, *more):
    return managed.run(target, "prune", *more)["prune"]


def restore(target, session):
    return managed.attend(target, lambda visit: sessions.restore_session(visit, session, None))


def texts(hermes, session):
    return [text for (text,) in hermes.sql("SELECT content FROM messages WHERE session_id = ? ORDER BY id", session)]


def delete_as_hermes(hermes, session):
    for statement in (
        "DELETE FROM session_admissions WHERE target_session_id = ?",
        "DELETE FROM messages WHERE session_id = ?",
        "DELETE FROM sessions WHERE id = ?",
        "INSERT INTO state_meta VALUES ('gateway.retired_session.v1.' || ?, '{}')",
    ):
        hermes.sql(statement, session)


def test_what_hermes_hid_for_being_idle_goes(hermes, target):
    add_session(hermes, "idle", 99, archived=1, auto_archived=1)
    add_session(hermes, "chosen", 99, archived=1)
    assert prune(target).figures["archived_only"] == {"sessions": 1}
    assert session_ids(hermes) == {"chosen"}


def test_what_only_hermes_can_delete_is_archived_once_and_can_be_continued(hermes, target):
    add_session(hermes, "chat", 70)
    hermes.sql("INSERT INTO session_admissions VALUES (1, 'a', 'chat', 'terminal')")
    assert [prune(target).status for _ in range(2)] == ["ok", "skipped"]
    add_message(hermes, "chat", "late", time.time() - 65 * DAY)
    prune(target)
    assert len(copies.backups(target, "archive")) == 2
    delete_as_hermes(hermes, "chat")
    for backup in copies.backups(target):
        backup.path.unlink()
    restore(target, "chat")
    assert texts(hermes, "chat") == ["hello", "late"]
    assert hermes.sql("SELECT key FROM state_meta WHERE key LIKE 'gateway.%'") == []


@pytest.mark.parametrize(
    ("config", "ours", "archived"),
    [("{retention_days: 30}", 60 * DAY, 2), ("{}", None, 1), ("{auto_prune: false}", None, 0)],
)
def test_sessions_are_archived_before_hermes_deletes_them(hermes, empty, make_target, config, ours, archived):
    (empty.parent / "config.yaml").write_text(f"sessions: {config}")
    for age in (1, 20, 80 if ours is None else 50):
        add_session(hermes, f"aged {age}", age)
    add_session(hermes, "pinned", 85, pinned=1)
    result = prune(make_target(empty, prune=PruneSettings(older_than_s=ours)))
    assert result.figures.get("archived_only", {}).get("sessions", 0) == archived
    assert len(session_ids(hermes)) == 4


def test_the_doctor_says_when_nobody_prunes_the_gateways_sessions(hermes, target):
    (target.path.parent / "config.yaml").write_text("sessions: {auto_prune: false}")
    add_session(hermes, "cron", 1)
    hermes.sql("INSERT INTO worker_executions VALUES ('run', 'cron', 'terminal')")
    advice = managed.attend(target, examine).figures["advice"]
    assert ["for ever" in item["finding"] for item in advice if item["check"] == "retention"] == [True]


def test_a_large_session_that_was_compacted_in_place_goes_and_returns_in_its_order(hermes, target):
    add_session(hermes, "long", 99, texts=())
    hermes.script("""
        WITH n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 70)
        INSERT INTO messages (session_id, role, content, timestamp, active, display_identity)
        SELECT 'long', 'user', i || printf('%.4000c', 'x'), i, 0, i FROM n;
        INSERT INTO messages (session_id, role, content, timestamp, display_identity)
        SELECT session_id, role, content, timestamp + 100, display_identity FROM messages WHERE id % 9 = 0;
    """)
    before = hermes.sql("SELECT * FROM messages")
    assert prune(target).figures["deleted"] == {"sessions": 1, "messages": 77}
    restore(target, "long")
    assert hermes.sql("SELECT * FROM messages") == before


@pytest.mark.parametrize(("then", "now"), [("cron", "telegram"), ("unknown", "cron")])
def test_a_session_whose_source_was_rewritten_leaves_the_substring_index_sound(hermes, target, then, now):
    add_session(hermes, "resumed", 99, source=then, texts=("the first words",))
    hermes.sql("UPDATE sessions SET source = ?", now)
    add_message(hermes, "resumed", "later words", time.time() - 98 * DAY)
    add_session(hermes, "stays", 1)
    assert prune(target).figures["deleted"] == {"sessions": 1, "messages": 2}
    stores.assert_sound(target.path)


def test_what_the_gateway_will_replay_is_neither_imported_nor_pruned(hermes, target):
    add_session(hermes, "chat", 99)
    add_session(hermes, "only spooled", 99)
    messages = [{"role": "user", "content": text, "timestamp": time.time()} for text in ("spooled", "not spooled")]
    files = {
        "sessions/chat.jsonl": "\n".join(map(json.dumps, messages)),
        "pending_messages/odd.json": "[",
        **{
            f"pending_messages/{id}.json": json.dumps(
                {"reason": "transcript_cap_drop", "data": {"session_id": id, "message": messages[0]}}
            )
            for id in session_ids(hermes)
        },
    }
    for name, text in files.items():
        (target.path.parent / name).parent.mkdir(exist_ok=True)
        (target.path.parent / name).write_text(text)
    assert prune(target).figures["spared"] == {"unsaved_transcript": 2}
    managed.attend(target, lambda visit: sessions.import_transcripts(visit, missing_sessions=False))
    assert texts(hermes, "chat") == ["hello", "not spooled"]


def test_a_lock_names_our_pid_namespace(empty):
    with locks.holding(empty, "rebuild", Control()):
        record = json.loads(empty.with_name("state.db.fts_rebuild.lock").read_text())
    assert f"pid:[{record['pidns']}]" == str(Path("/proc/self/ns/pid").readlink())


def test_messages_without_a_session_age_by_themselves_and_can_come_back(hermes, target):
    add_session(hermes, "old", 99, texts=("quokka",))
    add_session(hermes, "new", 1)
    hermes.script("PRAGMA foreign_keys=OFF; DELETE FROM sessions")
    assert prune(target, "fts").figures["deleted"] == {"sessions": 0, "messages": 1}
    assert hermes.sql("SELECT session_id FROM messages") == [("new",)]
    restore(target, "old")
    assert texts(hermes, "old") == ["quokka"]


def test_size_counts_prompts_with_the_sessions_that_use_them(hermes, target):
    hermes.sql("INSERT INTO system_prompts VALUES ('h', zeroblob(6e4))")
    add_session(hermes, "a", 1, source="inline", system_prompt="x" * 90_000)
    add_session(hermes, "b", 1, source="shared", system_prompt_hash="h")
    add_session(hermes, "c", 1, source="shared", system_prompt_hash="h")
    add_session(hermes, "d", 1, source="talkative", texts=("x" * 30_000,))
    sources = consult(target, Control(), lambda visit: measure(visit, 1)).sources
    assert [(s.source, s.size_bytes // 10_000) for s in sources] == [("inline", 9), ("shared", 6), ("talkative", 3)]


def test_a_restored_session_is_not_due_for_hermess_own_pruning(hermes, target):
    add_session(hermes, "old", 200)
    prune(target)
    assert "active today" in restore(target, "old").summary
    assert hermes.value("SELECT last_activity_at FROM sessions") > time.time() - DAY


def test_a_placeholder_expires_although_it_never_ended(hermes, target):
    add_session(hermes, "placeholder", 200, ended=False, source="recovered")
    add_session(hermes, "open", 200, ended=False)
    prune(target)
    assert session_ids(hermes) == {"open"}


def test_no_session_is_pruned_if_a_trigger_would_delete_other_rows(hermes, target):
    add_session(hermes, "old", 200)
    hermes.script("""CREATE TABLE ratings (session, stars);
        CREATE TRIGGER tidy AFTER DELETE ON sessions BEGIN DELETE FROM ratings WHERE session = old.id; END""")
    assert "ratings" in prune(target).figures["left_out"]["sessions"]
    assert session_ids(hermes) == {"old"}

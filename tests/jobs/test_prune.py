import json
import shutil
import time

import pytest
from freezegun import freeze_time

from maintd import state
from maintd.base import clock
from maintd.config.settings import BackupSettings, PruneSettings
from maintd.control import Control
from maintd.repository import container
from tests.support import app, copies, managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import DAY, At, add_message, add_session, session_ids


@pytest.mark.parametrize("layout", stores.LAYOUTS)
@pytest.mark.parametrize("jobs", [("prune",), ("prune", "fts")], ids="+".join)
def test_old_ended_sessions_go_and_the_archive_holds_exactly_them(make_store, make_target, tmp_path, layout, jobs):
    store = make_store(layout)
    target, before = make_target(store), stores.contents(store)
    old = app.sql(store, "SELECT id FROM sessions WHERE ended_at < ?", time.time() - 60 * DAY)
    planned = managed.run(target, "prune", dry_run=True)["prune"]
    assert stores.contents(store) == before
    assert not copies.backups(target)

    result = managed.run(target, *jobs)["prune"]
    after = stores.contents(store)
    assert result.figures["deleted"] == planned.figures["deleted"]
    assert result.figures["deleted"]["sessions"] == len(old) == len(before["sessions"]) - len(after["sessions"]) > 50
    assert result.figures["spared"]["open"] > 0
    container.unpack(copies.backups(target, "archive")[0].path, tmp_path / "archive.db", Control())
    assert sorted(stores.contents(tmp_path / "archive.db")["messages"] + after["messages"]) == before["messages"]
    assert app.sql(store, "PRAGMA foreign_key_check") == []
    stores.assert_sound(store)


def test_the_retention_boundary(empty, hermes, make_target):
    with freeze_time("2026-06-01 02:17:00"):
        add_session(hermes, "a second over", 60 + 1 / DAY)
        add_session(hermes, "on the second", 60)
        add_session(hermes, "old, with a new message", 200)
        add_message(hermes, "old, with a new message", "again")
        add_session(hermes, "old, touched lately", 200, last_activity_at=time.time() - 59 * DAY)
        add_session(hermes, "no messages", 61, texts=())
        add_session(hermes, "reaped lately", 200, end_reason="startup_orphan_reap", ended_at=time.time() - DAY)
        managed.run(make_target(empty), "prune")
    assert session_ids(hermes) == {"on the second", "old, with a new message", "old, touched lately", "reaped lately"}


def test_each_source_has_its_window(empty, hermes, make_target):
    for source, age in (("cron", 15), ("cron", 13), ("cli", 15), ("cli", 61), ("telegram", 900)):
        add_session(hermes, f"{source} {age}", age, source=source)
    managed.run(make_target(empty, prune=PruneSettings(sources={"cron": 14 * DAY, "telegram": None})), "prune")
    assert session_ids(hermes) == {"cron 13", "cli 15", "telegram 900"}


def test_what_is_spared_and_why(empty, hermes, make_target):
    soon, past = time.time() + 600, time.time() - 600
    add_session(hermes, "open", 99, ended=False)
    add_session(hermes, "pinned", 99, pinned=1)
    add_session(hermes, "archived", 99, archived=1)
    add_session(hermes, "milliseconds", 99, last_activity_at=1.7e12)
    add_session(hermes, "negative", 99, started_at=-5)
    add_session(hermes, "words", 99, last_activity_at="yesterday")
    for id in ("leased", "lease over", "locked", "admitted", "executed", "guarded"):
        add_session(hermes, id, 99)
    hermes.sql("INSERT INTO session_turn_leases VALUES ('leased', 'x', 0, ?), ('lease over', 'x', 0, ?)", soon, past)
    hermes.sql("INSERT INTO compression_locks VALUES ('locked', 'x', 0, ?)", soon)
    hermes.script("""
        INSERT INTO session_admissions VALUES (1, 'a', 'admitted', 'terminal');
        INSERT INTO worker_executions VALUES ('e', 'executed', 'terminal');
        CREATE TRIGGER guard BEFORE DELETE ON sessions WHEN old.id = 'guarded' BEGIN SELECT raise(ABORT, 'no'); END;
    """)
    everyone = session_ids(hermes)
    spared = managed.run(make_target(empty), "prune")["prune"].figures["spared"]
    assert session_ids(hermes) == everyone - {"lease over"}
    assert hermes.value("SELECT count(*) FROM messages") == len(everyone) - 1
    ones = dict.fromkeys(("open", "pinned", "archived", "leased", "locked", "referenced"), 1)
    assert spared == ones | {"implausible_time": 3, "runtime_ledger": 2}


def test_compression_chains(empty, hermes, make_target):
    def chain(name, ages, **last):
        for step, age in enumerate(ages):
            parent = f"{name}{step - 1}" if step else None
            extra = last if step == len(ages) - 1 else {"end_reason": "compression"}
            add_session(hermes, f"{name}{step}", age, parent_session_id=parent, **extra)

    chain("live", [300, 200, 1])
    chain("dead", [300, 200, 100])
    chain("pinned", [300, 200, 100])
    chain("leased", [300, 200])
    chain("tool", [300, 1], source="tool")
    chain("branch", [300, 1], model_config=json.dumps({"_branched_from": "branch0"}))
    chain("inherited", [300, 1], model_config=json.dumps({"_branched_from": "elsewhere"}))
    hermes.sql("UPDATE sessions SET pinned = 1 WHERE id = 'pinned0'")
    hermes.sql("INSERT INTO session_turn_leases VALUES ('leased0', 'x', 0, ?)", time.time() + 600)
    everyone = session_ids(hermes)
    managed.run(make_target(empty), "prune")
    assert everyone - session_ids(hermes) == {"dead0", "dead1", "dead2", "tool0", "branch0"}
    assert hermes.sql("SELECT parent_session_id FROM sessions WHERE id IN ('tool1', 'branch1')") == [(None,), (None,)]


def test_abandoned_sessions_go_on_request_unless_a_gateway_still_routes_to_them(empty, hermes, make_target):
    add_session(hermes, "abandoned", 99, ended=False)
    add_session(hermes, "routed", 99, ended=False)
    hermes.sql("INSERT INTO gateway_routing VALUES ('', 'k', ?, 0)", json.dumps({"session_id": "routed"}))
    managed.run(make_target(empty, prune=PruneSettings(abandoned=True)), "prune")
    assert session_ids(hermes) == {"routed"}


def test_side_tables_and_prompts(empty, hermes, make_target):
    hermes.sql("INSERT INTO system_prompts VALUES ('old', 'x'), ('shared', 'x'), ('tools', 'x'), ('old tools', 'x')")
    add_session(hermes, "old", 99, system_prompt_hash="old", tool_names="tools")
    add_session(hermes, "older", 99, system_prompt_hash="shared", tool_names="old tools")
    add_session(hermes, "new", 1, system_prompt_hash="shared", tool_names="tools")
    hermes.script("""
        INSERT INTO session_model_usage (session_id, model) VALUES ('old', 'm'), ('new', 'm');
        INSERT INTO telegram_dm_topic_bindings VALUES ('c', 't', 'old');
        INSERT INTO compression_locks VALUES ('old', 'x', 0, 0);
        INSERT INTO gateway_routing VALUES ('', 'a', '{"session_id": "old"}', 0), ('', 'b', 'not json', 0);
        INSERT INTO conversation_generations VALUES ('cli', 'a', 3);
    """)
    managed.run(make_target(empty), "prune")
    left = stores.contents(empty)
    assert [row[1] for row in left["system_prompts"]] == ["shared", "tools"]
    tables = ("session_model_usage", "telegram_dm_topic_bindings", "compression_locks", "gateway_routing")
    assert [len(left[table]) for table in (*tables, "conversation_generations")] == [1, 0, 0, 1, 1]


def test_transcripts_go_into_the_archive_and_an_id_is_never_a_path(empty, hermes, make_target, tmp_path):
    for id in ("old", "../escape", "*", "sessions"):
        add_session(hermes, id, 99)
    add_session(hermes, "old_2", 1)
    folder = empty.parent / "sessions"
    folder.mkdir()
    going = ["old.json", "old.jsonl", "request_dump_old_x.json", "session_old.json"]
    staying = ["old_2.json", "request_dump_old_2_x.json", "sessions.json", "../escape.json"]
    for name in going + staying:
        (folder / name).write_text('{"role": "user", "content": "hello"}\n')
    target = make_target(empty)
    managed.run(target, "prune")
    assert [name for name in going + staying if (folder / name).exists()] == staying
    container.unpack(copies.backups(target, "archive")[0].path, tmp_path / "archive.db", Control())
    assert [
        name for (name,) in app.sql(tmp_path / "archive.db", "SELECT name FROM maintd_transcripts ORDER BY 1")
    ] == going


def cut_off(target, step):
    control = At(step, lambda: control.stop.set())
    managed.run(target, control=control, expect=75)


def test_the_next_run_removes_the_transcripts_that_a_stopped_one_left(empty, hermes, make_target):
    folder, target = empty.parent / "sessions", make_target(empty)
    folder.mkdir()
    for id in ("old", "written again", "back again"):
        add_session(hermes, id, 99)
        (folder / f"{id}.json").write_text("{}")
    cut_off(target, "removing pruned files")
    assert (session_ids(hermes), len(list(folder.iterdir()))) == (set(), 3)

    (folder / "written again.json").write_text('{"more": 1}')
    add_session(hermes, "back again", 1)
    assert managed.run(target, "prune")["prune"].figures["transcript_files_deleted"] == 1
    assert sorted(file.stem for file in folder.iterdir()) == ["back again", "written again"]
    assert state.load(target).doomed_files == {}


def test_losing_the_record_between_prune_and_rebuild_is_no_damage(store, make_target):
    target = make_target(store)
    entries = app.sql(store, "SELECT id FROM messages")
    cut_off(target, "removing pruned files")
    gone = min(set(entries) - set(app.sql(store, "SELECT id FROM messages")))
    app.sql(store, "INSERT INTO messages_fts (rowid, content) VALUES (?, 'as an earlier release left it')", *gone)
    surplus = "SELECT (SELECT count(*) FROM messages_fts) - count(*) FROM messages"
    assert app.value(store, surplus) > 0
    shutil.rmtree(target.state_home)
    assert managed.check(target).healthy
    managed.run(target)
    assert (app.value(store, surplus), state.load(target).index_debt) == (0, False)


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO messages (session_id, role, content, timestamp) VALUES ('a', 'user', 'late', 1)",
        "UPDATE messages SET content = 'HELLO' WHERE session_id = 'a'",
        "UPDATE sessions SET ended_at = NULL WHERE id = 'a'",
        "UPDATE sessions SET title = 'kept' WHERE id = 'a'",
        "INSERT INTO session_turn_leases VALUES ('a', 'x', 0, 4e9)",
        "INSERT INTO sessions (id, source, started_at, parent_session_id) VALUES ('c', 'cli', 4e9, 'a')",
    ],
)
def test_a_session_that_changes_after_the_backup_is_spared(empty, hermes, make_target, change):
    add_session(hermes, "a", 99, end_reason="compression")
    add_session(hermes, "b", 99)
    result = managed.run(make_target(empty), "prune", control=At("pruning", lambda: hermes.sql(change)))["prune"]
    assert session_ids(hermes) - {"c"} == {"a"}
    assert result.figures["spared"] == {"changed_since_backup": 1}


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
@pytest.mark.parametrize("revived", [False, True])
def test_a_huge_session_goes_in_pieces_and_comes_back_whole_if_revived(make_store, make_target, layout, revived):
    store = make_store(layout, sessions=0, messages=0)
    with App(store) as hermes:
        add_session(hermes, "huge", 99, texts=())
        hermes.sql("""
            WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
            INSERT INTO messages (session_id, role, content, timestamp) SELECT 'huge', 'user', 'message ' || i, i FROM n
        """)
        before, seen = stores.contents(store)["messages"], []

        class Watching(Control):
            def sleep(self, seconds):  # between two slices
                seen.append(hermes.value("SELECT count(*) FROM messages"))
                if revived and 0 < seen[-1] < 20000:
                    hermes.sql("UPDATE sessions SET ended_at = NULL")

        managed.run(make_target(store), "prune", "fts", control=Watching())
    assert any(0 < count < 20000 for count in seen)
    assert stores.contents(store)["messages"] == (before if revived else [])
    stores.assert_sound(store)


def test_nothing_is_pruned_without_a_backup(store, make_target, tmp_path):
    (tmp_path / "file").touch()
    before = store.read_bytes()
    results = managed.run(make_target(store, backup=BackupSettings(dir=tmp_path / "file" / "b")), "prune", expect=1)
    assert "backup.dir" in results["backup"].summary
    assert store.read_bytes() == before


def test_the_time_by_which_the_clock_has_jumped_counts_only_after_some_days(empty, hermes, make_target):
    add_session(hermes, "recent", 1)
    add_session(hermes, "old", 99)
    target = make_target(empty)
    managed.run(target, "backup")
    with freeze_time("2090-01-01"):
        for _ in range(2):
            managed.run(target, "prune")
    assert session_ids(hermes) == {"recent"}
    with managed.clock_at("2090-01-05", days_run=4):
        managed.run(target, "backup")
    with managed.clock_at("2090-01-09", days_run=8):
        managed.run(target, "prune")
    assert session_ids(hermes) == set()


@pytest.mark.parametrize(
    ("after", "is_doubted"),
    [
        (clock.Reading(1e9 + 30 * DAY, 500 + 30 * DAY, "boot"), False),  # suspended
        (clock.Reading(1e9 + 300 * DAY, 20, "another boot"), True),  # switched off, or booted into the future
        (clock.Reading(1e9 + DAY, 600, "boot"), True),
        (clock.Reading(1e9 - DAY, 600, "boot"), True),
        (clock.Reading(1e9 - DAY, 20, "another boot"), True),
    ],
)
def test_only_time_that_the_machine_has_seen_pass_is_believed_at_once(after, is_doubted):
    assert bool(clock.following(clock.Reading(1e9, 500, "boot"), after).jumps) is is_doubted


def test_the_dry_run_says_what_pruning_costs_and_what_would_release_the_rest(empty, hermes, make_target):
    assert "session_search" in managed.run(make_target(empty), "prune", dry_run=True)["prune"].summary
    add_session(hermes, "old", 99, title="The visa form")
    add_session(hermes, "open", 99, ended=False)
    result = managed.run(make_target(empty), "prune", dry_run=True)["prune"]
    assert all(words in result.summary for words in ("session_search", '"never"', "prune.abandoned = true"))
    assert result.figures["sessions"] == ["old"]
    assert "The visa form" in maintd("size", "--prunable", "--top=0").out


def test_a_store_that_is_a_link_has_its_files_beside_the_link(empty, make_target, tmp_path):
    real = empty.rename(tmp_path / "elsewhere.db")
    empty.symlink_to(real)
    (empty.parent / "sessions").mkdir()
    (empty.parent / "sessions" / "old.jsonl").write_text('{"role": "user", "content": "only here"}')
    with App(real) as hermes:
        add_session(hermes, "old", 99)
    assert managed.run(make_target(real), "prune")["prune"].figures["spared"] == {"unsaved_transcript": 1}

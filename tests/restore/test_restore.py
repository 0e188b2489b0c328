import os
import shutil
import stat
import sys

import pytest

from maintd import runner, state
from maintd.config.settings import VacuumSettings
from maintd.control import Control
from maintd.restore import store as restore
from tests.support import app, managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import At, add_session


@pytest.fixture
def backed_up(store):
    """The backup's rows, after the store has gained five messages that are only in its WAL."""
    truth = stores.contents(store)
    maintd("run-now", "backup")
    with App(store) as hermes:
        add_session(hermes, "since", 0, texts=["after the backup"] * 5)
        hermes.kill()
    return truth


def test_restore_says_what_is_lost_asks_and_can_be_undone(store, backed_up):
    store.chmod(0o640)
    inode = store.stat().st_ino
    refused = maintd("restore", "--json", expect=2).jobs["restore"]["summary"]
    assert "5 messages written since" in refused
    assert "--yes" in refused
    assert maintd("restore", "--dry-run", "--json").jobs["restore"]["figures"]["lost"] == {"sessions": 1, "messages": 5}

    for _ in range(2):  # a repeat must not make undo forget what the first replaced
        maintd("restore", "--yes")
    assert stores.contents(store) == backed_up
    assert (store.stat().st_ino, stat.S_IMODE(store.stat().st_mode)) == (inode, 0o640)
    stores.assert_sound(store)
    maintd("check")

    with App(store) as hermes:
        add_session(hermes, "after the restore", 0)
    assert "1 sessions" in maintd("undo", "--json", expect=2).jobs["undo"]["summary"]
    maintd("undo", "--yes")
    assert app.value(store, "SELECT count(*) FROM messages WHERE session_id = 'since'") == 5
    assert app.value(store, "PRAGMA journal_mode") == "wal"
    stores.assert_sound(store)
    maintd("run-now", "backup")

    undone = stores.contents(store)
    again = maintd("undo", "--yes", "--json").jobs["undo"]
    assert (again["status"], stores.contents(store)) == ("skipped", undone)
    maintd("restore", again["figures"]["replaced_copy"], "--yes")
    assert app.value(store, "SELECT count(*) FROM sessions WHERE id IN ('after the restore')") == 1


def test_an_empty_word_does_not_stand_for_the_newest_backup(store, backed_up):
    assert "BACKUP is empty" in maintd("restore", "", "--yes", expect=2).err


def test_restore_refuses_while_a_process_holds_the_file(store, backed_up):
    with App(store) as hermes:
        hermes.sql("SELECT 1 FROM sessions")
        assert f"pid {hermes.pid}" in maintd("restore", "--yes", "--json", expect=75).out
        assert hermes.value("SELECT count(*) FROM messages") == 1205


def test_restore_gives_way_to_a_process_that_comes_late(store, backed_up, make_target):
    with App(store) as hermes:
        arrive = At("indexing", lambda: add_session(hermes, "late", 0))
        managed.attend(
            make_target(store), lambda visit: restore.restore(visit, None, None, yes=True), arrive, expect=75
        )
        assert hermes.value("SELECT count(*) FROM messages") == 1206


def test_a_new_machine_needs_only_the_backup_file(store, backed_up, home, tmp_path):
    (backup,) = home.glob(".local/share/maintd/*/*.zst")
    carried = shutil.copy(backup, tmp_path / "carried")
    shutil.rmtree(home)
    maintd("restore", carried, "--yes")
    assert stores.contents(store) == backed_up
    stores.assert_sound(store)


def test_a_deleted_database_comes_back_and_its_stale_wal_is_kept_apart(store, backed_up, home):
    store.unlink()
    assert "maintd restore" in maintd("check", "--db", store, "--json", expect=2).out
    maintd("restore", "--db", store)
    assert stores.contents(store) == backed_up
    assert list(home.glob(".local/share/maintd/*/raw/orphaned-*/state.db-wal"))


def test_the_journal_mode_and_page_size_in_place_are_kept(store, backed_up):
    app.script(store, "PRAGMA journal_mode=DELETE; PRAGMA page_size=8192; VACUUM")
    maintd("restore", "--yes")
    assert [app.value(store, f"PRAGMA {name}") for name in ("journal_mode", "page_size")] == ["delete", 8192]
    assert stores.contents(store) == backed_up


def test_restore_to_never_overwrites(store, backed_up):
    before = store.read_bytes()
    maintd("restore", "--to", store, "--yes", expect=2)
    assert store.read_bytes() == before


@pytest.mark.parametrize("kind", ["sessions-leaf-zeroed", "schema-dup-vtable", "file-header", "file-truncated"])
def test_undo_brings_the_damage_back_and_the_daemon_leaves_it(store, make_target, kind):
    target = make_target(store)
    assert "nothing to undo" in maintd("undo", "--yes", "--json", expect=1).out
    stores.damage(store, kind)
    damaged = store.read_bytes()
    managed.repair(target, allow_loss=True)
    maintd("undo", "--yes")
    assert store.read_bytes()[100:] == damaged[100:]
    assert not runner.repair_is_due(target, managed.check(target))


class Service:
    """A `systemctl` of our own on the PATH, whose one unit is a process that holds the store."""

    def __init__(self, folder, holder):
        self.calls = folder / "calls"
        program = folder / "systemctl"
        program.write_text(
            f"#!{sys.executable}\nimport os, sys\n"
            f"print(sys.argv[3], file=open({str(self.calls)!r}, 'a'))\n"
            f"if sys.argv[3] == 'stop': os.kill({holder.pid}, 15)\n"
        )
        program.chmod(0o700)

    @property
    def verbs(self):
        return self.calls.read_text().split()


@pytest.fixture
def service(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with App(store) as holder:
        holder.sql("SELECT 1 FROM sessions")
        yield Service(tmp_path, holder)


def test_the_service_is_stopped_for_a_restore_and_started_again(store, backed_up, service, make_target):
    managed.attend(
        make_target(store, service="hermes-gateway"), lambda visit: restore.restore(visit, None, None, yes=True)
    )
    assert service.verbs == ["is-active", "stop", "start"]
    assert stores.contents(store) == backed_up


def test_the_service_is_started_again_even_after_maintd_was_killed(store, backed_up, service, make_target):
    target = make_target(store, service="hermes-gateway")
    if (child := os.fork()) == 0:
        die = At("writing the store back", lambda: os._exit(9))
        runner.run(target, die, "restore", lambda visit: restore.restore(visit, None, None, yes=True))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert service.verbs[-1] == "stop"
    assert runner.check(target, Control(), quick=True).exit_code == 0
    assert (service.verbs[-1], state.load(target).stopped_service) == ("start", None)
    assert app.value(store, "SELECT count(*) FROM messages") == 1205


def test_a_long_vacuum_uses_the_same_window_only_on_request(store, service, make_target):
    app.script(store, "CREATE TABLE filler AS SELECT zeroblob(8000000); DROP TABLE filler")
    for opted_in, status in ((False, "deferred"), (True, "ok")):
        target = make_target(store, service="hermes-gateway", vacuum=VacuumSettings(0.0001, stop_service=opted_in))
        assert managed.run(target, "vacuum")["vacuum"].status == status
    assert service.verbs == ["is-active", "stop", "start"]


def test_the_next_visit_removes_what_a_restore_left_of_the_file_it_was_creating(store, make_target):
    partial = store.with_name(".state.db.partial")
    partial.hardlink_to(store)
    assert managed.check(make_target(store), quick=True).healthy
    assert (partial.exists(), store.stat().st_nlink) == (False, 1)


def test_a_restore_that_takes_back_only_edits_is_not_a_repeat_of_the_last(store):
    maintd("run-now", "backup")
    maintd("restore", "--yes")
    app.sql(store, "UPDATE messages SET content = 'edited' WHERE id = 1")
    maintd("restore", "--yes")
    maintd("undo", "--yes")
    assert app.value(store, "SELECT content FROM messages WHERE id = 1") == "edited"


def test_a_restore_that_only_takes_a_column_away_is_no_repeat_of_the_last(store, backed_up):
    maintd("restore", "--yes")
    app.script(store, "ALTER TABLE sessions ADD colour; UPDATE sessions SET colour = 'red'")
    maintd("restore", "--yes")
    maintd("undo", "--yes")
    assert app.sql(store, "SELECT DISTINCT colour FROM sessions") == [("red",)]

"""`maintd forget`: the secret's bytes are nowhere afterwards, and every other row is everywhere."""

import shutil
from dataclasses import replace
from pathlib import Path

from maintd.apps.hermes import erasing
from maintd.base.clock import now
from maintd.config.settings import BackupSettings, VacuumSettings
from maintd.control import Control
from maintd.jobs.capture import Recorder
from maintd.points import materialise
from maintd.repository import raw_copies
from maintd.sqlite.connection import column
from tests.forget.kit import LONG, SECRET, everything, forget, kills, spread, traces
from tests.support import copies, managed, points, remotes, stores
from tests.support.app import App, LiveWriter, sql
from tests.support.cli import in_terminal, maintd
from tests.support.daemon import Daemon, wait_for
from tests.support.managed import add_message, add_session, session_ids

SAMPLES = Path(__file__).parents[1] / "compatibility"


def test_a_secret_is_erased_everywhere_beside_real_hermes_and_the_daemon(
    make_store, make_target, tmp_path, configure, monkeypatch
):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    never = "".join(f'schedule.{job} = "never"\n' for job in ("backup", "maintain", "verify"))
    configure(f'{never}schedule.capture = "1s"\nbackup.offsite = "{remote}"')
    store = make_store("0.19.0", sessions=0, messages=0)
    target = make_target(store, backup=BackupSettings(offsite=str(remote)))
    spread(target)
    copies.backups(target, "archive")[0].path.unlink()  # which only the remote has then
    roots = (copies.folder(target), remote / copies.folder(target).name)
    before = [everything(target, root) for root in roots]
    assert len(traces(tmp_path)) >= 10
    (store.parent / "logs").mkdir()
    (store.parent / "logs" / "agent.log").touch()

    log = copies.point_log(target)
    with App(store).open_hermes() as app, LiveWriter(store) as hermes, Daemon():
        app.python(f"hermes.append_message('leak', 'user', '{SECRET}, once more')")
        said = now()
        wait_for(lambda: log.newest().time > said)
        assert "In the database, the points" in in_terminal("find", SECRET)
        seen = in_terminal("forget", "--session", " leak ", typed="y\n")
        erased = now()
        wait_for(lambda: log.newest().time > erased)
    hermes.assert_undisturbed()
    assert traces(tmp_path) == []
    assert all(words in seen for words in (f"leak is 'About {SECRET}'", "There is no undo. Go ahead?", "logs."))
    assert "Nothing holds that text." in in_terminal("find", SECRET, "--offsite")
    for root, had in zip(roots, before, strict=True):
        assert everything(target, root, said).items() >= had.items()
    stores.assert_sound(store)
    maintd("backups", "verify", "--offsite", "--heal")
    assert "such as a forget" in " ".join(maintd("undo", "--yes", expect=2).out.split())
    maintd("undo", "--yes", "--whole-store")
    assert sql(store, "SELECT content FROM messages") == [("hello",), ("later",)]


def test_all_that_newer_hermes_ties_to_it_goes_and_captures_go_on(hermes, target, tmp_path):
    recorder = Recorder(copies.repository(target))
    hermes.sql("INSERT INTO system_prompts VALUES ('own', ?), ('shared', 'be kind')", SECRET)
    add_session(
        hermes, "leak", 1, texts=[SECRET, f'\0json:["{SECRET}"]'], end_reason="compression", tool_names="shared"
    )
    recorder.capture()
    add_session(hermes, "leak2", 1, texts=[SECRET], parent_session_id="leak", system_prompt_hash="own")
    branched = '{"_branched_from": "leak"}'
    add_session(hermes, "branch", 1, parent_session_id="leak", model_config=branched, system_prompt_hash="shared")
    hermes.script(f"""
        INSERT INTO state_meta VALUES ('goal:leak', '{SECRET}'), ('goal:branch', 'stays');
        INSERT INTO gateway_routing VALUES ('', 'chat', '{{"session_id": "leak2", "name": "{SECRET}"}}', 1);
        INSERT INTO worker_executions VALUES ('{SECRET}', 'leak', 'terminal'), ('e', 'branch', 'terminal');
        INSERT INTO worker_receipts VALUES ('{SECRET}', 1), ('e', 1);
    """)
    recorder.capture()
    hermes.sql("ALTER TABLE sessions ADD COLUMN later")
    add_message(hermes, "leak2", SECRET)
    recorder.capture()
    managed.run(target, "backup")

    assert forget(target).figures["sessions"] == ["leak", "leak2"]
    assert traces(tmp_path) == []
    add_message(hermes, "branch", "goes on")
    materialise(recorder.capture().point, tmp_path / "now.db", Control())
    for path in (target.path, tmp_path / "now.db"):
        assert sql(path, "SELECT id, parent_session_id FROM sessions") == [("branch", None)]
        assert sql(path, "SELECT hash FROM system_prompts") == [("shared",)]
        assert sql(path, "SELECT * FROM worker_receipts") == [("e", 1)]
        assert sql(path, "PRAGMA foreign_key_check") == []
    assert len(list(copies.point_log(target).points())) == 4
    stores.assert_sound(target.path)


def test_nothing_changes_without_a_yes_or_a_whole_id(hermes, target, make_store, home):
    add_session(hermes, "leak", 1, texts=[SECRET])
    make_store(stores.NEWER, home / ".hermes" / "profiles" / "office" / "state.db", 0, 0)
    assert "Would erase leak" in maintd("forget", "--session", "leak", "--dry-run").out
    in_terminal("forget", "--session", "leak", typed="\n", expect=2)
    assert "--yes" in maintd("forget", "--session", "leak", expect=2).out
    maintd("forget", "--session", "lea", "--yes", expect=2)
    assert session_ids(hermes) == {"leak"}


def test_what_hermes_deleted_earlier_leaves_the_free_pages_of_a_raw_copy_with_a_log(hermes, target, tmp_path):
    hermes.sql("PRAGMA secure_delete=OFF")
    add_session(hermes, "leak", 1, texts=[LONG])
    managed.run(target, "backup")
    hermes.script("DELETE FROM messages; DELETE FROM sessions")
    add_session(hermes, "keep", 1)
    kept = raw_copies.keep(copies.repository(target), "replaced")
    assert Path(f"{kept}-wal") in traces(tmp_path)
    forget(target)
    assert traces(tmp_path) == []
    assert sql(kept, "SELECT session_id, content FROM messages") == [("keep", "hello")]


def test_what_it_cannot_reach_is_named_and_left_as_it_was(hermes, target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    hermes.sql("PRAGMA secure_delete=OFF")
    add_session(hermes, "leak", 1, texts=[f"{SECRET} was said", "by the way"])
    add_session(hermes, "keep", 1)
    managed.run(target, "backup")
    kept = raw_copies.keep(copies.repository(target), "damaged")
    kept.write_bytes(damaged := bytes(100) + kept.read_bytes()[100:])
    hindered = replace(target, backup=BackupSettings(offsite="nosuch:x"), vacuum=VacuumSettings(max_stall_s=0))
    left = forget(hindered, expect=1).figures["left"]
    assert left.keys() == {str(kept.parent), "the remote", "the database's free space"}
    assert kept.read_bytes() == damaged
    shutil.rmtree(kept.parent)
    forget(target)
    assert traces(tmp_path) == []


def test_copies_from_before_a_move_and_a_new_backup_folder_are_reached(target, tmp_path):
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
        add_session(app, "keep", 1)
    points.capture(target)
    managed.run(target, "backup")
    raw_copies.keep(copies.repository(target), "replaced")
    with copies.repository(target).changing_notes() as noted:
        noted.on(copies.backups(target, "points")[0].key).closed = True
    before = everything(target)
    moved = replace(target, path=target.path.parent.rename(tmp_path / "moved") / target.path.name)
    forget(replace(moved, backup=BackupSettings(dir=tmp_path / "disk")))
    assert (traces(tmp_path), everything(moved)) == ([], before)
    assert copies.repository(moved).notes().of(copies.backups(moved, "points")[0].key).closed


def test_status_knows_what_was_left_until_it_is_gone(hermes, target):
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    (backup,) = copies.backups(target)
    backup.path.write_bytes(b"rotten")
    forget(target, expect=1)
    backup.path.unlink()
    managed.run(target, "backup")
    maintd("forget", "--session", "mistyped", expect=2)
    assert "may still hold" in " ".join(maintd("status", expect=None).out.split())
    forget(target)
    assert "may still hold" not in " ".join(maintd("status", expect=None).out.split())


def test_a_replacement_that_lacks_another_row_is_refused(hermes, target, monkeypatch):
    add_session(hermes, "leak", 1, texts=[SECRET])
    add_session(hermes, "keep", 1)
    managed.run(target, "backup")
    backup = copies.backups(target)[0].path
    before, take = backup.read_bytes(), erasing.take

    def too_much(writer, *args):
        return column(writer, "SELECT id FROM messages") if "erasing" in writer.filename else take(writer, *args)

    monkeypatch.setattr(erasing, "take", too_much)
    assert "lacks other rows of messages" in forget(target, expect=1).summary
    assert backup.read_bytes() == before


def as_released(target):
    """A backup in the place where 0cb4439 kept it."""
    (old := target.path.parent / "backups" / "maintd").mkdir(parents=True)
    managed.run(target, "backup")
    backup = copies.newest(target).path
    backup = backup.rename(old / backup.name)
    shutil.rmtree(target.data_home)
    shutil.rmtree(target.state_home)
    target.state_dir.mkdir(parents=True)
    return backup


def test_a_released_mark_tells_a_rewritten_copy_from_its_old_twin(target):
    shutil.copy(SAMPLES / "rewritten-1", f"{as_released(target)}.rewritten")
    managed.check(target, quick=True)
    assert copies.repository(target).notes().of(copies.newest(target).key).rewritten == "5e" * 32


def test_a_released_note_lets_a_second_run_finish(target):
    as_released(target)
    shutil.copy(SAMPLES / "forgotten-1.json", target.state_dir / "forgotten.json")
    assert forget(target).figures["sessions"] == ["leak", "leak2"]


def test_the_rows_that_an_undelete_keeps_for_undo_go_too(target, tmp_path):
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
        add_session(app, "keep", 1)
        before = points.capture(target)
        app.script("DELETE FROM messages WHERE session_id = 'leak'; DELETE FROM sessions WHERE id = 'leak'")
    maintd("undelete", "--since", before, "--yes")
    assert any(file.parent.name.startswith("reverted") for file in traces(tmp_path))
    forget(target)
    maintd("undo", "--yes", expect=2)
    assert (traces(tmp_path), sql(target.path, "SELECT id FROM sessions")) == ([], [("keep",)])


def test_the_raw_copy_of_an_empty_file_is_no_obstacle(target, tmp_path):
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
    sql(empty := tmp_path / "empty.db", "CREATE TABLE t (x)")
    raw_copies.keep(copies.repository(target), "replaced", empty)
    forget(target)
    assert traces(tmp_path) == []


def test_it_can_be_run_again_after_a_kill_before_a_rename(target, tmp_path):
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
        add_session(app, "keep", 1)
    points.capture(target)
    managed.run(target, "backup")
    before = everything(target)
    for _ in kills("--session", "leak"):
        assert everything(target) == before
    assert (traces(tmp_path), everything(target)) == ([], before)
    assert len(copies.point_log(target).chains()) == 1

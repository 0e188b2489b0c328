"""`maintd forget`: the secret's bytes are nowhere afterwards, and every other row is everywhere."""

import re
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import pyrage
import pytest

from maintd import runner
from maintd.apps.hermes import erasing
from maintd.base.clock import now
from maintd.config.settings import BackupSettings, VacuumSettings
from maintd.control import Control
from maintd.forget import command
from maintd.jobs.capture import Recorder
from maintd.points import all_chains, materialise
from maintd.repository import catalog, container, healing, raw_copies, timeline
from maintd.restore import sessions
from maintd.sqlite.connection import column, open_frozen, rows
from tests.support import managed, points, remotes, stores
from tests.support.app import App, LiveWriter, sql
from tests.support.cli import in_terminal, maintd
from tests.support.daemon import Daemon, wait_for
from tests.support.managed import add_message, add_session, session_ids

SAMPLES = Path(__file__).parents[1] / "compatibility"
SECRET = "zqxj7731"
LONG = f"my key is {SECRET} " * 900


def forget(target, session="leak", **options):
    return managed.attend(target, partial(command.forget, session=session, yes=True), **options)


def traces(root):
    """The files that have the secret, also once they are unpacked. An index may keep a word without its start."""
    data = {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}
    for file in data:
        if file.name.endswith(".zst"):
            data[file] = container.zstd.decompress(data[file])
    for folder in root.rglob("points"):
        for chain in all_chains(folder):
            data[chain.path] = b"".join(container.zstd.decompress(frame.packed) for _, _, frame in chain.frames())
    return sorted(file for file, content in data.items() if any(part in content for part in (b"qxj7731", b"zqxj")))


def others(path):
    """Every row that does not mention the conversation."""
    with closing(open_frozen(path)) as copy:
        assert column(copy, "PRAGMA integrity_check") == ["ok"]
        tables = column(copy, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%fts%'")
        found = {(table, *row) for table in tables for row in rows(copy, f"SELECT _rowid_, * FROM {table}")}
    return {row for row in found if "leak" not in str(row) and SECRET not in str(row)}


def everything(target, scratch, root=None, until=None):
    """Of each backup, archive and point."""
    found, root = {}, root or target.backup_dir
    for file in root.rglob("*.db.zst"):
        container.unpack(file, scratch, Control())
        found[file.relative_to(root)] = others(scratch)
    for chain in all_chains(root / "points"):
        for point in (point for point in chain.points() if not until or point.time < until):
            scratch.unlink(missing_ok=True)
            materialise(point, scratch, Control())
            found[point.time] = others(scratch)
    scratch.unlink()
    return found


def spread(target):
    """Into points, backups, an archive, a transcript file and a raw copy."""
    with App(target.path) as app:
        add_session(app, "old", 100)
        points.capture(target)
        add_session(app, "leak", 100, texts=[LONG, f"{SECRET} again"], title=f"About {SECRET}")
        add_session(app, "keep", 1, texts=["hello"], title="Kept")
        points.capture(target)
        managed.run(target, "prune")
        points.capture(target)
        managed.attend(target, partial(sessions.restore_session, session="leak", backup=None))
        add_message(app, "keep", "later")
        points.capture(target)
        managed.run(target, "backup")
    points.restore(target)
    (target.path.parent / "sessions").mkdir()
    (target.path.parent / "sessions" / "leak.jsonl").write_text(SECRET)


@pytest.fixture
def target(empty, make_target):
    return make_target(empty)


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
    catalog.backups(target, "archive")[0].remove()  # which only the remote has then
    roots = (target.backup_dir, remote / "hermes")
    before = [everything(target, tmp_path / "plain.db", root) for root in roots]
    assert len(traces(tmp_path)) >= 10
    (store.parent / "logs").mkdir()
    (store.parent / "logs" / "agent.log").touch()

    log = timeline.log_of(target)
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
        assert everything(target, tmp_path / "plain.db", root, said).items() >= had.items()
    stores.assert_sound(store)
    maintd("backups", "verify", "--offsite", "--heal")
    maintd("undo", "--yes")
    assert sql(store, "SELECT content FROM messages") == [("hello",), ("later",)]


def test_encrypted_copies_need_their_key_only_without_a_local_twin(hermes, target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    key, remote = pyrage.x25519.Identity.generate(), tmp_path / "remote"
    target = replace(target, backup=BackupSettings(offsite=str(remote), encrypt_to=(str(key.to_public()),)))
    add_session(hermes, "leak", 100, texts=[SECRET])
    add_session(hermes, "keep", 100)
    points.capture(target)
    managed.run(target, "prune")
    (archive,) = catalog.backups(target, "archive")
    archive.remove()

    def opened():
        shutil.rmtree(folder := tmp_path / "opened", ignore_errors=True)
        for file in filter(Path.is_file, remote.rglob("*")):
            plain = folder / re.sub(r"(\.[0-9a-f]{8})?\.age$", "", str(file.relative_to(remote)))
            plain.parent.mkdir(parents=True, exist_ok=True)
            plain.write_bytes(pyrage.decrypt(file.read_bytes(), [key]))
        return folder / "hermes"

    before = everything(target, tmp_path / "plain.db", opened())
    ((name, why),) = forget(target, expect=1).figures["left"].items()
    assert archive.path.name in name and "MAINTD_IDENTITY" in why
    assert traces(opened()) == [tmp_path / "opened" / "hermes" / "archives" / archive.path.name]
    (tmp_path / "key").write_text(str(key))
    monkeypatch.setenv("MAINTD_IDENTITY", str(tmp_path / "key"))
    forget(target)
    assert everything(target, tmp_path / "plain.db", opened()) == before
    assert traces(opened()) == traces(target.path.parent) == []
    report = healing.run(target, Control(), read_offsite=True, heal=False)
    assert (report.read, report.bad) == (3, [])


def test_healing_does_not_bring_it_back_and_a_damaged_copy_keeps_its_twin(hermes, target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    target = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    unreachable = replace(target, backup=BackupSettings(offsite="nosuch:x"))
    assert list(forget(unreachable, expect=1).figures["left"]) == ["the remote"]
    backup = catalog.backups(target)[0].path
    clean = backup.read_bytes()

    def heals():
        backup.write_bytes(b"rotten")
        return bool(healing.run(target, Control(), read_offsite=False, heal=True).healed_here)

    assert not heals()
    assert list(forget(target, expect=1).figures["left"]) == [str(backup), f"off-site hermes/{backup.name}"]
    backup.write_bytes(clean)
    forget(target)
    assert heals() and traces(tmp_path) == []


def test_all_that_newer_hermes_ties_to_it_goes_and_captures_go_on(hermes, target, tmp_path):
    recorder = Recorder(target, Control())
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
    assert len(list(timeline.log_of(target).points())) == 4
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
    kept = runner.consult(target, Control(), lambda visit: raw_copies.keep(visit, "replaced"))
    assert Path(f"{kept}-wal") in traces(tmp_path)
    forget(target)
    assert traces(tmp_path) == []
    assert sql(kept, "SELECT session_id, content FROM messages") == [("keep", "hello")]


def test_what_it_cannot_reach_is_named_and_left_as_it_was(hermes, target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    kept = runner.consult(target, Control(), lambda visit: raw_copies.keep(visit, "damaged"))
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
    runner.consult(target, Control(), lambda visit: raw_copies.keep(visit, "replaced"))
    timeline.log_of(target).chains()[0].fetched_mark.touch()
    before = everything(target, tmp_path / "plain.db")
    moved = replace(target, path=target.path.parent.rename(tmp_path / "moved") / target.path.name)
    forget(replace(moved, backup=BackupSettings(dir=tmp_path / "disk")))
    assert (traces(tmp_path), everything(moved, tmp_path / "plain.db")) == ([], before)
    assert timeline.log_of(moved).chains()[0].fetched_mark.exists()


def test_another_machines_copies_on_the_remote_are_not_written_to(hermes, target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    remote = tmp_path / "remote"
    target = replace(target, backup=BackupSettings(offsite=str(remote)))
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    (ours,) = catalog.backups(target)
    manifest = container.unpack(ours.path, plain := tmp_path / "plain.db", Control())
    theirs = remote / "hermes" / "hermes-20990101T000000Z-1.db.zst"
    container.pack(plain, theirs, msgspec.structs.replace(manifest, host="clone"), Control(), like=plain)
    plain.unlink()
    before = theirs.read_bytes()
    assert "clone:" in forget(target, expect=1).figures["left"][f"off-site hermes/{theirs.name}"]
    assert (traces(tmp_path), theirs.read_bytes()) == ([theirs], before)


def test_points_that_go_further_on_the_remote_are_not_taken_for_clean(target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    target = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    with App(target.path) as app:
        for id, text in (("keep", "hello"), ("leak", SECRET)):
            add_session(app, id, 1, texts=[text])
            points.capture(target)
    (chain,) = timeline.log_of(target).chains()
    chain.segment(1).unlink()
    assert list(forget(target, expect=1).figures["left"]) == [f"off-site {chain.path.name}"]
    shutil.rmtree(chain.path)
    forget(target)
    assert traces(tmp_path) == []


def test_status_knows_what_was_left_until_it_is_gone(hermes, target):
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    (backup,) = catalog.backups(target)
    backup.path.write_bytes(b"rotten")
    forget(target, expect=1)
    backup.remove()
    managed.run(target, "backup")
    maintd("forget", "--session", "mistyped", expect=2)
    assert "may still hold" in " ".join(maintd("status", expect=None).out.split())
    forget(target)
    assert "may still hold" not in " ".join(maintd("status", expect=None).out.split())


def test_a_replacement_that_lacks_another_row_is_refused(hermes, target, monkeypatch):
    add_session(hermes, "leak", 1, texts=[SECRET])
    add_session(hermes, "keep", 1)
    managed.run(target, "backup")
    backup = catalog.backups(target)[0].path
    before, take = backup.read_bytes(), erasing.take

    def too_much(writer, *args):
        return column(writer, "SELECT id FROM messages") if "erasing" in writer.filename else take(writer, *args)

    monkeypatch.setattr(erasing, "take", too_much)
    assert "lacks other rows of messages" in forget(target, expect=1).summary
    assert backup.read_bytes() == before


def test_a_released_mark_tells_a_rewritten_copy_from_its_old_twin(target):
    managed.run(target, "backup")
    (backup,) = catalog.backups(target)
    assert not backup.supersedes(backup.manifest)
    shutil.copy(SAMPLES / "rewritten-1", f"{backup.path}.rewritten")
    assert backup.supersedes(backup.manifest)
    assert not backup.supersedes(msgspec.structs.replace(backup.manifest, sha256="5e" * 32))


def test_a_released_note_lets_a_second_run_finish(target):
    target.state_dir.mkdir(parents=True)
    shutil.copy(SAMPLES / "forgotten-1.json", target.state_dir / "forgotten.json")
    assert forget(target).figures["sessions"] == ["leak", "leak2"]


KILLED = """
import os, sys
from maintd import cli
left = int(sys.argv.pop())
def count(event, args):
    global left
    if event == "os.rename" and "backups" in str(args[0]) and (left := left - 1) < 0:
        os._exit(137)
sys.addaudithook(count)
cli.main()
"""


def test_it_can_be_run_again_after_a_kill_before_a_rename(target, tmp_path):
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
        add_session(app, "keep", 1)
    points.capture(target)
    managed.run(target, "backup")
    before = everything(target, tmp_path / "plain.db")
    # Before the backup's rename (its mark comes first), before the new chain's, and before the old chain's.
    for renames in (1, 2, 1):
        words = ["forget", "--session", "leak", "--yes", str(renames)]
        assert subprocess.run([sys.executable, "-c", KILLED, *words], capture_output=True).returncode == 137
        assert everything(target, tmp_path / "plain.db") == before
    assert len(timeline.log_of(target).chains()) == 2
    forget(target)
    assert (traces(tmp_path), everything(target, tmp_path / "plain.db")) == ([], before)
    assert len(timeline.log_of(target).chains()) == 1


def test_points_that_only_the_remote_has_survive_a_removal_that_was_cut_off(target, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    target = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    with App(target.path) as app:
        for id, text in (("keep", "hello"), ("leak", SECRET)):
            add_session(app, id, 1, texts=[text])
            points.capture(target)
    shutil.rmtree(target.backup_dir)
    remote = tmp_path / "remote" / "hermes"
    before, (old,) = everything(target, tmp_path / "plain.db", remote), all_chains(remote / "points")
    last = old.segment(1).read_bytes()
    forget(target)
    old.path.mkdir()
    old.segment(1).write_bytes(last)
    forget(target)
    assert (traces(tmp_path), everything(target, tmp_path / "plain.db", remote)) == ([], before)

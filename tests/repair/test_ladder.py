import shutil
import time
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time

from maintd import runner, state
from maintd.base import files
from maintd.base.clock import now
from maintd.config.settings import RepairSettings, VacuumSettings
from maintd.control import Control
from maintd.restore.writeback import write_back
from tests.support import app, copies, managed, stores, wounds
from tests.support.app import App, LiveWriter
from tests.support.cli import maintd
from tests.support.managed import At, add_message, add_session


def raw_copies(target):
    """Their folders, oldest first."""
    return [copy.file for copy in reversed(copies.backups(target, "raw"))]


def test_a_healthy_store_ends_at_once(store, make_target):
    before = store.read_bytes()
    assert managed.repair(make_target(store)).figures == {"rung": "already_healthy", "sessions": 150, "messages": 1200}
    assert store.read_bytes() == before
    assert raw_copies(make_target(store)) == []


def test_a_store_that_cannot_be_checked_in_full_is_not_called_healthy(store, make_target, monkeypatch):
    monkeypatch.setattr(files, "RESERVE_BYTES", 2**60)
    assert "The check is incomplete" in managed.repair(make_target(store), expect=75).summary


@pytest.mark.parametrize(
    ("kind", "rung"),
    [
        ("fts-leaves", "rebuild_fts"),
        ("schema-dup-vtable", "dedup_schema"),
        ("schema-garbage-messages", "restore_definitions"),
        ("index-entries-missing", "reindex"),
        ("file-stale-wal", "set_wal_aside"),
        ("fts-page-zeroed", "rebuild_store"),
        ("messages-root-zeroed", "salvage"),
    ],
)
def test_the_mildest_rung_that_fits(store, make_target, kind, rung):
    target = make_target(store)
    managed.check(target, quick=True)
    stores.damage(store, kind)
    damaged = store.read_bytes()
    planned = managed.repair(target, check_only=True, expect=3).figures["rungs"]
    assert planned[0] == rung.replace("rebuild_store", "salvage")
    assert (store.read_bytes(), raw_copies(target)) == (damaged, [])
    assert managed.repair(target).figures["rungs"] == [rung]
    assert len(raw_copies(target)) == 1
    assert copies.backups(target) == []


@pytest.mark.parametrize("job", ["checkpoint", "truncate"])
def test_the_wal_of_a_file_that_was_copied_over_is_not_checkpointed(tmp_path, make_target, job):
    path, wal = tmp_path / "app.db", tmp_path / "app.db-wal"
    app.script(path, f"PRAGMA journal_mode=WAL; {wounds.notes()}")
    older = path.read_bytes()
    more = f"INSERT INTO notes (tag, body) SELECT n, hex(zeroblob(100)) FROM {wounds.numbers(300)}"
    app.sql(path, more)
    with App(path) as writer:
        writer.sql(more)
        frames = wal.read_bytes()
    path.write_bytes(older)
    wal.write_bytes(frames)
    managed.run(make_target(path), job, expect=3)
    assert path.read_bytes() == older
    assert managed.repair(make_target(path)).figures["rungs"] == ["set_wal_aside"]
    assert app.value(path, "SELECT count(*) FROM notes") == 600


def test_a_foreign_wal_is_kept_though_the_incident_has_an_older_copy(store, make_target):
    target, good, wal = make_target(store), store.read_bytes(), store.with_name(f"{store.name}-wal")
    stores.damage(store, "sessions-leaf-zeroed")
    managed.repair(target, expect=3)
    store.write_bytes(good)
    stores.damage(store, "file-stale-wal")
    frames = wal.read_bytes()
    kept = managed.repair(target).figures["raw_copy"]
    assert (raw_copies(target)[-1] / wal.name).read_bytes() == frames
    assert state.load(target).undo.raw_copy == kept == str(raw_copies(target)[-1] / store.name)


@pytest.mark.parametrize(("kind", "failing"), [("schema-dup-vtable", True), ("index-entries-missing", False)])
def test_the_report_says_when_writes_were_failing(store, make_target, kind, failing):
    target = make_target(store)
    worked = managed.check(target, quick=True)
    stores.damage(store, kind)
    first = managed.check(target, quick=True)
    result = managed.repair(target)
    assert ("Writes were failing" in result.summary) == failing
    times = [result.figures.get(name) for name in ("writable_at", "unwritable_at")]
    assert times == ([worked.checked_at.isoformat(), first.checked_at.isoformat()] if failing else [None, None])


def test_no_backup_skips_the_raw_copy(store, make_target):
    stores.damage(store, "fts-leaves")
    assert "raw_copy" not in managed.repair(make_target(store), no_backup=True).figures
    assert raw_copies(make_target(store)) == []


def test_a_repair_that_loses_rows_needs_consent(store, make_target):
    stores.damage(store, "sessions-leaf-zeroed")
    damaged = store.read_bytes()
    assert "--allow-loss" in maintd("repair", "--json", expect=3).jobs["repair"]["summary"]
    assert runner.auto_repair(make_target(store), Control()).exit_code == 3
    assert store.read_bytes() == damaged
    assert runner.auto_repair(make_target(store, repair=RepairSettings("all")), Control()).exit_code == 0
    assert app.sql(store, "PRAGMA foreign_key_check") == []


def test_the_daemon_tries_three_times_with_back_off_and_one_raw_copy(store, make_target):
    target = make_target(store)
    stores.damage(store, "sessions-leaf-zeroed")
    diagnosis, start, tried = managed.check(target), now(), []
    assert not runner.repair_is_due(make_target(store, repair=RepairSettings("off")), diagnosis)
    for minutes in (0, 1, 6, 30, 70, 500, 50_000):
        with freeze_time(start + timedelta(minutes=minutes), tick=True):
            if runner.repair_is_due(target, diagnosis):
                runner.auto_repair(target, Control())
                tried.append(minutes)
    assert tried == [0, 6, 70]
    assert len(raw_copies(target)) == 1
    managed.repair(target, allow_loss=True)
    assert state.load(target).incident is None


def test_when_little_survives_a_person_chooses_between_salvage_and_the_backup(store, make_target):
    target = make_target(store, repair=RepairSettings("all"))
    managed.run(target, "backup")
    damaged = store.read_bytes()
    damaged = damaged[: len(damaged) // 8]
    store.write_bytes(damaged)
    assert "maintd restore" in runner.auto_repair(target, Control()).jobs[0].summary
    assert store.read_bytes() == damaged


def test_raw_copies_are_capped(store, make_target):
    for _ in range(5):
        app.sql(store, "DELETE FROM messages_fts_config")
        managed.repair(make_target(store))
    assert [copy.name[-1] for copy in raw_copies(make_target(store))] == ["1", "4", "5"]  # and the first


def test_a_genuine_wal_that_holds_the_damage_is_not_set_aside(store, make_target):
    with App(store) as hermes:
        add_session(hermes, "newest", 0, texts=["only in the WAL"] * 20)
        hermes.sql("DELETE FROM messages_fts_data WHERE id = 10")
        hermes.kill()
    assert managed.repair(make_target(store)).figures["rungs"] == ["rebuild_fts"]
    assert app.value(store, "SELECT count(*) FROM messages_fts('\"only in the WAL\"')") == 20


def test_several_faults_in_an_upgraded_store_with_changes_since_the_backup(make_store, make_target):
    store = make_store("0.13.0")
    with App(store).open_hermes():  # 0.19 adds its columns, which the old rows lack
        pass
    target = make_target(store)
    managed.run(target, "backup")
    app.script(store, "PRAGMA secure_delete=OFF; DELETE FROM messages WHERE id % 5 = 0")
    with App(store) as hermes:
        add_session(hermes, "since", 0, texts=["after the backup"] * 5)
    truth = stores.contents(store)
    for kind in (
        "index-entries-missing",
        "fts-leaves",
        "messages-leaf-zeroed",
        "sessions-leaf-zeroed",
        "schema-dup-vtable",
    ):
        stores.damage(store, kind, seed=3)
    managed.repair(target, allow_loss=True)
    assert stores.contents(store) == truth
    stores.assert_sound(store)


def test_salvage_keeps_messages_that_are_only_in_the_wal(store, make_target):
    stores.damage(store, "messages-rowid-order")
    with App(store) as hermes:
        add_session(hermes, "newest", 0, texts=["only in the WAL"] * 20)
        hermes.kill()
    assert managed.repair(make_target(store)).figures["messages"] == 1220
    stores.assert_sound(store)


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("kind", ["messages-rowid-order", "fts-page-zeroed"])
def test_a_new_store_goes_in_beside_a_live_hermes(store, make_target, journal, kind):
    app.sql(store, f"PRAGMA journal_mode={journal}")
    stores.damage(store, kind)
    inode = store.stat().st_ino
    with LiveWriter(store, "--churn", f"--journal={journal}") as writer:
        result = managed.repair(make_target(store))
        healed = time.time()
        time.sleep(0.5)
    assert result.figures["late_rows"] > 0
    assert "restart Hermes" in result.summary
    assert writer.missing() == []
    assert writer.report["last_success"] > healed
    assert (store.stat().st_ino, app.value(store, "PRAGMA journal_mode")) == (inode, journal)
    stores.assert_sound(store)


@pytest.mark.parametrize("layout", ["0.19.0", stores.NEWER])
@pytest.mark.parametrize("under_lock", [True, False], ids=["under the lock", "beforehand"])
def test_late_inserts_edits_and_deletions_are_all_caught_up(make_store, make_target, monkeypatch, layout, under_lock):
    store = make_store(layout)
    stores.damage(store, "index-page-zeroed", seed=1)
    with App(store) as hermes:

        def late():
            add_session(hermes, "zz late", 0, texts=["stays", "edited", "deleted", "\0json:[1, 2, 3, 4, 5, 6, 7, 8]"])
            hermes.sql("UPDATE messages SET content = 'edited twice' WHERE id IN (1, 1202)")
            hermes.sql("DELETE FROM messages WHERE id = 1203")

        def write_back_late(*args, **options):
            late()
            write_back(*args, **options)

        if under_lock:
            monkeypatch.setattr("maintd.repair.on_copy.write_back", write_back_late)
        managed.repair(make_target(store), control=None if under_lock else At("indexing", late))
        changed = hermes.sql("SELECT id, content FROM messages WHERE id = 1 OR id BETWEEN 1201 AND 1203")
        assert changed == [(1, "edited twice"), (1201, "stays"), (1202, "edited twice")]
        assert add_message(hermes, "zz late", "next") == 1205
    stores.assert_sound(store)


def test_a_header_destroyed_under_a_holder(store, make_target):
    managed.check(make_target(store), quick=True)
    with App(store) as hermes:
        add_session(hermes, "live", 0)
        with store.open("r+b") as file:
            file.write(b"\xa5" * 100)
        managed.repair(make_target(store))
        add_message(hermes, "live", "again")
    assert app.value(store, "SELECT count(*) FROM messages") == 1202
    stores.assert_sound(store)


@pytest.mark.parametrize("form", ["snapshot", "zip"])
def test_hermes_own_copies_count_when_nothing_survives(store, make_target, form):
    truth = stores.contents(store)
    managed.check(make_target(store), quick=True)
    (store.parent / "backups").mkdir()
    (store.parent / "state-snapshots" / "20260101").mkdir(parents=True)
    if form == "zip":
        with zipfile.ZipFile(store.parent / "backups" / "pre-update-1.zip", "w") as archive:
            archive.write(store, "state.db")
    else:
        shutil.copy(store, store.parent / "state-snapshots" / "20260101")
    (store.parent / "backups" / "pre-update-2.zip").write_text("newer, and no zip")
    stores.damage(store, "file-all-zero")
    assert "--allow-loss" in managed.repair(make_target(store), expect=3).summary
    assert managed.repair(make_target(store), allow_loss=True).figures["rung"] == "restore_backup"
    assert stores.contents(store) == truth


def test_another_applications_indexes_heal(tmp_path, make_target):
    path = tmp_path / "app.db"
    app.script(
        path,
        """
        CREATE VIRTUAL TABLE own USING fts5(body); INSERT INTO own VALUES ('the only copy');
        CREATE VIRTUAL TABLE old USING fts4(body); INSERT INTO old VALUES ('the only copy');
        UPDATE own_data SET block = x'ffffffff' WHERE id = 10; DELETE FROM old_segdir;
        """,
    )
    assert {finding.name for finding in managed.check(make_target(path)).findings} == {"own", "old"}
    managed.repair(make_target(path))
    assert [app.sql(path, f"SELECT * FROM {t} WHERE {t} MATCH 'copy'") for t in ("own", "old")] == [
        [("the only copy",)]
    ] * 2


def test_no_restore_is_advised_after_a_repair_that_could_only_not_be_checked(tmp_path, make_target, monkeypatch):
    monkeypatch.setattr("maintd.repair.on_copy.WRITE_BYTES_PER_S", float("inf"))  # only the check is over the limit
    path = tmp_path / "app.db"
    app.script(path, wounds.notes(3000))
    wounds.zero_page(path, "notes_by_tag")
    assert not managed.check(make_target(path)).healthy
    with App(path) as holder:
        holder.sql("PRAGMA schema_version")
        summary = managed.repair(make_target(path, vacuum=VacuumSettings(1e-6)), expect=3).summary
    assert "maintd check" in summary and "maintd restore" not in summary
    assert managed.check(make_target(path)).healthy


@pytest.mark.parametrize("index", ["", "CREATE INDEX by_body ON notes (body);"], ids=["bare", "indexed"])
def test_rows_under_a_second_definition_of_a_table_are_not_dropped_unasked(tmp_path, make_target, index):
    path = tmp_path / "app.db"
    app.script(
        path,
        f"""CREATE TABLE notes (id INTEGER PRIMARY KEY, body); {index} INSERT INTO notes VALUES (1, 'first');
        CREATE TABLE twin (id INTEGER PRIMARY KEY, body); INSERT INTO twin VALUES (2, 'only here');
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET name = 'notes', tbl_name = 'notes', sql = replace(sql, 'twin', 'notes')
        WHERE name = 'twin'""",
    )
    assert "--allow-loss" in managed.repair(make_target(path), expect=3).summary
    rejected = managed.repair(make_target(path), allow_loss=True).figures["rejected_rows_file"]
    assert "only here" in Path(rejected).read_text()

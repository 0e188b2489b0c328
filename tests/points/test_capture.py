"""Seeing every change, storing no damage, and leaving the application alone."""

import os
import shutil
import stat
from contextlib import closing
from pathlib import Path

import pytest

from maintd.errors import AttentionError, BusyError, DeferredError
from maintd.model import Counters
from maintd.points import UnwrittenChangeError, capture, describe
from maintd.sqlite.connection import value
from maintd.sqlite.database import Database
from tests.points.support import NOTES, Scene, application, digest
from tests.support import app

PAGE = 4096


def test_a_change_costs_its_rows_and_no_change_costs_nothing(scene):
    captured = scene.capture("UPDATE notes SET body = 'edited' WHERE id = 700; DELETE FROM notes WHERE id = 9")
    assert not captured.swept and 0 < captured.stored_bytes < 200
    again = scene.capture()
    assert (again.point, again.stored_bytes) == (captured.point, 0)
    scene.assert_current()


def test_a_new_process_stores_little_after_a_large_deletion_and_vacuum(scene):
    scene.restart()
    assert scene.capture("DELETE FROM notes WHERE id BETWEEN 10 AND 1500 OR id % 7 = 0; VACUUM").stored_bytes < 1500
    scene.assert_current()


def test_the_trail_crosses_a_reset_of_the_wal(scene):
    scene.app.script("UPDATE notes SET body = 1 WHERE id = 1; UPDATE notes SET body = 2 WHERE id = 900")
    scene.capture("PRAGMA wal_checkpoint; UPDATE notes SET body = body || '.' WHERE id % 200 = 0")
    captured = scene.capture("DELETE FROM notes WHERE id = 5; PRAGMA wal_checkpoint; INSERT INTO tags VALUES ('new')")
    assert not captured.swept
    scene.assert_current()


def test_watching_keeps_the_trail_whole_over_several_resets(scene):
    for row in (1, 500, 1000):
        scene.app.script("UPDATE notes SET body = body || '.' WHERE id % 200 = 0")
        scene.capturer.watch()
        scene.app.script(f"PRAGMA wal_checkpoint; DELETE FROM notes WHERE id = {row}")
        scene.capturer.watch()
    assert not scene.capture().swept
    scene.assert_current()


def test_a_commit_that_journal_size_limit_cut_from_the_wal_is_not_missed(scene):
    scene.capture("INSERT INTO tags VALUES (2); INSERT INTO tags VALUES (3)")
    captured = scene.capture(f"""
        UPDATE notes SET body = 'hidden' WHERE id = 700;
        PRAGMA journal_size_limit = {32 + 3 * (24 + PAGE)};
        PRAGMA wal_checkpoint;
        INSERT INTO tags VALUES (4)
    """)
    assert captured.swept
    scene.assert_current()


def test_a_wal_that_came_and_went_between_two_captures(scene):
    scene.capture("PRAGMA wal_checkpoint(TRUNCATE)")
    for row in (1, 900):
        scene.app.python("db.close()")
        app.script(scene.path, f"DELETE FROM notes WHERE id = {row}")
        point = scene.capturer.capture(lambda reader: Counters()).point
        scene.app.python("db = application.connect(path)")
        assert scene.restored(point) == digest(scene.app)


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_change_to_an_overflow_page_alone(blank, mode):
    blank.capture(f"PRAGMA journal_mode = {mode}; {NOTES} UPDATE notes SET body = zeroblob(30000) WHERE id = 7")
    blank.app.python("with db.blobopen('notes', 'body', 7) as blob: blob[-3:] = b'end'")
    assert blank.capture().swept == (mode == "delete")
    blank.assert_current()


def test_freed_pages_keep_their_bytes_and_their_rows_still_go(scene):
    scene.capture("PRAGMA secure_delete = OFF; DELETE FROM notes")
    scene.assert_current()
    scene.capture("INSERT INTO notes VALUES (1, 'again')")
    scene.assert_current()


def leaf_offset(scene):
    return scene.path.read_bytes().index(b"note 1000 ") // PAGE * PAGE


HARMS = {
    "zeroed leaf": lambda scene: scene.overwrite(leaf_offset(scene), bytes(PAGE)),
    "garbage leaf": lambda scene: scene.overwrite(leaf_offset(scene) + 1, b"\xa5" * (PAGE - 1)),
    "leaf of elsewhere": lambda s: s.overwrite(leaf_offset(s), s.path.read_bytes()[5 * PAGE : 6 * PAGE]),
    "bad record": lambda scene: scene.overwrite(scene.path.read_bytes().index(b"note 1000 ") - 1, b"\x0d"),
    "cut file": lambda scene: os.truncate(scene.path, 10 * PAGE),
    "lost header": lambda scene: scene.overwrite(0, bytes(100)),
    "emptied": lambda scene: os.truncate(scene.path, 0),
    "missing": lambda scene: scene.path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_damage_stores_nothing(blank, harm, mode):
    blank.capture(f"PRAGMA journal_mode = {mode}; {NOTES}")
    stored = blank.stored()
    blank.app.python("db.close()")
    HARMS[harm](blank)
    for _ in ("this process", "a new one"):
        with pytest.raises(AttentionError):
            blank.capturer.capture(lambda reader: Counters())
        blank.restart()
    assert blank.stored() == stored


def test_a_byte_that_changed_with_no_write_is_damage_even_once_the_trail_breaks(scene):
    stored = scene.stored()
    scene.overwrite(scene.path.read_bytes().index(b"note 1000 "), b"v")
    assert app.sql(scene.path, "PRAGMA integrity_check") == [("ok",)]
    for statements in ("", "INSERT INTO tags VALUES (1); PRAGMA wal_checkpoint(TRUNCATE)"):
        with pytest.raises(UnwrittenChangeError):
            scene.capture(statements)
    assert scene.stored() == stored


def test_the_audit_finds_it_while_the_application_writes(scene):
    scene.restart(audit_s=0)
    scene.capture()
    scene.overwrite(scene.path.read_bytes().index(b"note 1000 "), b"v")
    with pytest.raises(UnwrittenChangeError):
        scene.capture("INSERT INTO tags VALUES (1)")


def test_the_judge_sees_the_points_state_and_may_veto_it(scene):
    def judge(reader):
        scene.app.script("INSERT INTO tags VALUES ('late')")
        return Counters(sequences={"tags": value(reader, "SELECT count(*) FROM tags")})

    def veto(reader):
        raise AttentionError("History went missing.")

    facts = describe(scene.capturer.capture(judge, cuts_at_nul=True).point)
    assert (facts.marks.sequences, facts.rows) == ({"tags": 1}, {"notes": 2000, "tags": 1})
    assert (facts.source, facts.header.wal, facts.cuts_at_nul) == (str(scene.path), True, True)
    stored = scene.stored()
    with pytest.raises(AttentionError, match="History"):
        scene.capturer.capture(veto)
    assert scene.stored() == stored
    scene.capture()
    scene.assert_current()


def test_in_rollback_journal_mode_it_takes_no_lock_and_starts_again_after_a_write(blank):
    blank.capture(NOTES)
    blank.app.script("PRAGMA busy_timeout = 0")
    tries = []

    def write_meanwhile(reader):
        reader.execute("SELECT count(*) FROM notes").fetchall()
        tries.append(blank.app.sql("UPDATE notes SET body = body || 'x' WHERE id % 9 = 0"))
        return Counters()

    blank.capturer.capture(write_meanwhile)
    assert len(tries) == 2  # the second reads a copy in memory, from before its own write
    assert blank.capture().stored_bytes
    blank.assert_current()


def test_in_rollback_journal_mode_uncommitted_pages_in_the_file_are_never_captured(blank, monkeypatch):
    monkeypatch.setattr("maintd.sqlite.lockfree.PATIENCE_S", 0.1)
    first = blank.capture(NOTES).point
    blank.app.script("PRAGMA cache_size = 2; BEGIN; UPDATE notes SET body = 'never committed'")
    with pytest.raises(BusyError):
        blank.capturer.capture(lambda reader: Counters())
    assert blank.log.find() == first


def test_on_a_share_it_takes_a_lock_and_gives_up_rather_than_keep_a_holder_waiting(blank, monkeypatch):
    monkeypatch.setattr("maintd.base.mounts.is_shared", lambda path: True)
    blank.restart(max_stall_s=0)
    with pytest.raises(DeferredError, match="waiting"):
        blank.capture(NOTES)
    assert blank.log.find() is None


def test_pages_that_carry_an_extensions_data_are_refused(blank):
    blank.app.script("PRAGMA user_version = 1")
    blank.app.python("db.close()")
    blank.overwrite(20, b"\x08")
    blank.overwrite(105, (PAGE - 8).to_bytes(2))
    blank.app.python("db = application.connect(path)")
    blank.capture(NOTES)
    blank.assert_current()
    blank.overwrite(PAGE - 8, b"checksum")
    with pytest.raises(DeferredError, match="checksum"):
        blank.capture()


def descriptors_under(folder):
    links = (os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


def our_locks():
    lines = map(str.split, Path("/proc/locks").read_text().splitlines())
    return sorted(words[1:] for words in lines if words[4] == str(os.getpid()))


def test_it_holds_nothing_afterwards_and_drops_no_lock_of_its_process(scene):
    assert descriptors_under(scene.path.parent) == []
    with closing(Database(scene.path, scene.control, 1)) as db, db.read() as reader:
        value(reader, "SELECT count(*) FROM tags")
        locks = our_locks()
        scene.app.script("INSERT INTO tags VALUES (1)")
        scene.capturer.watch()
        scene.capturer.due()
        scene.capture()
        assert len(locks) >= 3 and our_locks() == locks
    assert descriptors_under(scene.path.parent) == []


def test_it_is_idle_only_after_a_second_look(scene, monkeypatch):
    assert scene.capturer.due()
    monkeypatch.setattr(capture, "_COARSEST_MTIME_S", 0)
    scene.capture()
    assert not scene.capturer.due()
    scene.app.script("INSERT INTO tags VALUES (1)")
    assert scene.capturer.due()


def test_points_are_private_and_the_owners(scene):
    if os.geteuid() == 0:
        os.chown(scene.path, 1234, 1234)
    shutil.rmtree(scene.log.folder)
    scene.capture()
    scene.capture("INSERT INTO tags VALUES (1)")
    for path in (scene.log.folder, *scene.log.folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert path.stat().st_uid == scene.path.stat().st_uid


def test_a_database_behind_a_link(scene, tmp_path):
    (tmp_path / "link.db").symlink_to(scene.path)
    with application(tmp_path / "link.db") as other:
        linked = Scene(other, tmp_path / "link.db")
        linked.capture("INSERT INTO tags VALUES (1)")
        linked.assert_current()


def test_a_file_with_small_pages_that_is_written_during_its_first_reading_is_captured_from_memory(blank):
    blank.app.script("PRAGMA page_size = 1024; CREATE TABLE notes (body)")
    interruptions = ["INSERT INTO notes VALUES ('meanwhile')"]

    def judge(reader):
        while interruptions:
            blank.app.script(interruptions.pop())
        return Counters()

    blank.capturer.capture(judge)
    blank.assert_current()

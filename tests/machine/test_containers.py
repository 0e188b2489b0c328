"""Holders that see the database under another path, or keep their WAL where we do not."""

from contextlib import closing

import pytest

from maintd.control import Control
from maintd.errors import AttentionError
from maintd.sqlite import holders, raw
from maintd.sqlite.admission import admitted
from maintd.sqlite.database import Database
from tests.support import app, copies, managed
from tests.support.app import App
from tests.support.situations import forked_worker, more_notes


def delete_sidecars(path):
    for suffix in ("-wal", "-shm"):
        raw.sidecar(path, suffix).unlink()


def test_a_mounted_folder_is_safe_until_its_wal_is_deleted(notes, container, tmp_path, make_target, backed_up_rows):
    target = make_target(notes)
    with container.app(container.bind(notes.parent, tmp_path / "data") / notes.name) as inside:
        inside.script(more_notes(100))
        assert ([holder.descriptors for holder in holders.find(notes)], holders.unsafe(notes)) == ([3], [])
        delete_sidecars(notes)
        inside.script(more_notes(100))
        assert "app.db-wal" in holders.unsafe(notes)[0].deleted
        managed.run(target, expect=3)
        assert backed_up_rows(target) == 700
    assert app.value(notes, "SELECT count(*) FROM notes") == 700


@pytest.mark.parametrize(("journal", "name"), [("wal", "app.db"), ("wal", "other.sqlite"), ("delete", "other.sqlite")])
def test_a_file_mounted_alone_is_backed_up_whole_and_never_written_to(
    make_notes, container, tmp_path, make_target, backed_up_rows, journal, name
):
    notes = make_notes(journal)
    target = make_target(notes)
    with container.app(container.bind(notes, tmp_path / "data" / name)) as inside:
        inside.script(more_notes(100) + "DELETE FROM notes WHERE id <= 200")
        before = notes.read_bytes()
        managed.run(target, expect=3)
        assert (backed_up_rows(target), notes.read_bytes() == before) == (400, True)
        assert not raw.sidecar(notes, "-wal").exists()


def test_a_hard_link_is_another_path_too(notes, tmp_path):
    (link := tmp_path / "link.db").hardlink_to(notes)
    with App(link) as holder:
        holder.script(more_notes(1))
        assert [(each.pid, each.elsewhere) for each in holders.unsafe(notes)] == [(holder.pid, True)]


def test_the_same_path_in_a_container_may_be_another_database(notes, make_notes, container):
    other = make_notes(folder="other")
    with container.app(container.bind(other.parent, notes.parent) / notes.name) as inside:
        inside.script(more_notes(1))
        delete_sidecars(other)
        assert holders.find(notes) == []


def test_from_a_container_of_its_own_maintd_works_on_a_folder_and_refuses_a_lone_file(
    notes, container, tmp_path, make_target
):
    in_folder = container.bind(notes.parent, tmp_path / "folder") / notes.name
    alone = container.bind(notes, tmp_path / "file" / notes.name)
    with App(notes) as outside:
        outside.script(more_notes(100))
        assert "out of reach" in container.maintd("run-now", "--db", alone, expect=3, alone=True).out
        assert copies.backups(make_target(alone)) == []
        container.maintd("run-now", "backup", "--db", in_folder, alone=True)
        assert copies.newest(make_target(in_folder)).manifest.rows["notes"] == 600


def test_a_lone_file_is_not_written_to_from_a_container(make_notes, container, tmp_path):
    notes = make_notes("delete")
    app.sql(notes, "DELETE FROM notes WHERE id > 100")
    before, alone = notes.read_bytes(), container.bind(notes, tmp_path / "file" / notes.name)
    assert "without its folder" in container.maintd("run-now", "vacuum", "--db", alone, expect=1, alone=True).out
    assert notes.read_bytes() == before


def test_the_work_ends_when_a_container_with_another_wal_starts(notes, container, tmp_path):
    alone = container.bind(notes, tmp_path / "data" / notes.name)
    with container.app(alone) as inside, admitted(notes), closing(Database(notes, Control(), 5)) as db:
        with db.slice() as writer:
            writer.execute("DELETE FROM notes WHERE id = 1")
        inside.script(more_notes(1))
        with pytest.raises(AttentionError, match=f"pid {inside.pid}"), db.slice():
            pass


def test_a_forked_worker_is_harmless_until_it_writes_where_nobody_sees(notes):
    with App(notes) as parent:
        parent.script(more_notes(1) + "PRAGMA wal_checkpoint")
        with forked_worker(parent) as in_worker:
            assert (len(holders.find(notes)), holders.unsafe(notes)) == (2, [])
            parent.python("import time; time.sleep(0.02); db.close()")
            assert holders.unsafe(notes) == []
            in_worker("INSERT INTO notes (body) VALUES ('unseen')")
            assert [holder.deleted for holder in holders.unsafe(notes)] == [{"app.db-wal", "app.db-shm"}]


def test_a_forked_worker_is_no_cover_for_a_parent_that_lost_its_locks(notes):
    with App(notes) as parent:
        parent.script(more_notes(1))
        with forked_worker(parent):
            parent.python("open(path, 'rb').close()")
            assert parent.pid in [holder.pid for holder in holders.unsafe(notes)]


def test_our_own_reader_is_not_the_application_and_is_waited_for(notes):
    with App(notes) as ours:
        ours.python("""
            import threading
            from maintd.sqlite import holders
            holders.declare_ours()
            reader = sqlite3.connect(path, check_same_thread=False)
            reader.execute("SELECT * FROM notes").fetchall()
        """)
        assert (holders.find(notes), holders.unsafe(notes)) == ([], [])
        ours.python("threading.Timer(0.5, reader.close).start()")
        assert not Database(notes, Control(), 5).held()


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_database_that_is_held_exclusively_is_backed_up(make_notes, make_target, backed_up_rows, journal):
    target = make_target(make_notes(journal))
    with App(target.path) as holder:
        holder.script("PRAGMA locking_mode=EXCLUSIVE;" + more_notes(1))
        managed.run(target, "backup")
        holder.script(more_notes(1))
    assert backed_up_rows(target) == 501

"""The two questions that are asked of a live file."""

import random
import shutil

import pytest

from maintd.control import Control
from maintd.sqlite import raw
from maintd.sqlite.pages import has_sqlite_page, wal_is_foreign
from tests.salvage import bench
from tests.support import app, stores

GROW = f"INSERT INTO t SELECT i, randomblob(300) FROM {bench.numbers(300)};"


@pytest.mark.parametrize(
    "content",
    [b"", bytes(1 << 20), random.Random(1).randbytes(1 << 23), b"a line of text\r\n" * 70_000, b"\r" * (1 << 20)],
    ids=["empty", "zeros", "random", "text", "page types"],
)
def test_other_files_hold_no_page(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert not has_sqlite_page(tmp_path / "file")


def test_pages_are_found_behind_a_long_stretch_of_noise(store):
    bench.File(store).write(1, random.Random(1).randbytes(store.stat().st_size * 9 // 10))
    assert has_sqlite_page(store)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_wal_left_from_before_a_vacuum_is_foreign(store, seed):
    assert not wal_is_foreign(store)
    stores.damage(store, "file-stale-wal", seed)
    assert wal_is_foreign(store)


@pytest.fixture
def live(tmp_path):
    path = tmp_path / "app.db"
    with bench.connect(path) as db:
        db.execute("PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=0; CREATE TABLE t (a, b);" + GROW).fetchall()
        db.wal_checkpoint(mode=3)
        yield path, db


def crashed(path):
    raw.copy(path, copy := path.with_name("crashed.db"), Control())
    return copy


def test_a_wal_beside_an_older_copy_of_its_file_is_foreign(live):
    path, db = live
    old = b"".join(raw.chunks(path))
    db.execute(GROW)
    db.wal_checkpoint(mode=3)
    db.execute(GROW)
    copy = crashed(path)
    copy.write_bytes(old)
    assert wal_is_foreign(copy)


def test_a_wal_of_another_page_size_is_foreign(live, tmp_path):
    path, db = live
    db.execute(GROW)
    other = tmp_path / "other.db"
    bench.run(other, "PRAGMA page_size=1024; PRAGMA journal_mode=WAL; CREATE TABLE t (a)")
    shutil.copy(raw.sidecar(path, "-wal"), raw.sidecar(other, "-wal"))
    assert wal_is_foreign(other)


@pytest.mark.parametrize("change", [GROW, "UPDATE t SET a = 0", "DELETE FROM t; VACUUM", "CREATE INDEX i ON t (b)"])
def test_a_genuine_wal_is_not_foreign_however_far_its_checkpoint_got(live, change):
    path, db = live
    db.execute(change)
    copy = crashed(path)
    assert not wal_is_foreign(copy)
    db.wal_checkpoint()
    done = b"".join(raw.chunks(path))
    for pages in (1, 5, len(done) // 4096):
        with copy.open("r+b") as file:
            file.write(done[: pages * 4096])
        assert not wal_is_foreign(copy)


@pytest.mark.parametrize("offset", [18, 28, 40])
def test_a_wrong_byte_in_the_header_does_not_disown_the_wal(live, offset):
    path, db = live
    db.execute(GROW)
    copy = crashed(path)
    bench.File(copy).write(1, b"\1", offset)
    assert not wal_is_foreign(copy)


def test_a_truncated_file_keeps_its_wal(live):
    path, db = live
    db.execute(GROW)
    copy = crashed(path)
    copy.write_bytes(copy.read_bytes()[: 10 * 4096])
    assert not wal_is_foreign(copy)


def test_a_genuine_wal_that_holds_the_damage_is_not_foreign(store):
    with app.App(store) as hermes:
        hermes.script("""
            PRAGMA writable_schema=ON;
            UPDATE sqlite_master SET rootpage = 2 WHERE name = 'messages_fts_data';
        """)
        assert raw.sidecar(store, "-wal").stat().st_size
        assert not wal_is_foreign(store)

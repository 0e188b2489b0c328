import os
from contextlib import closing
from pathlib import Path

import pytest

from maintd.control import Control
from maintd.sqlite import holders, raw
from maintd.sqlite.connection import open_reader, value
from tests.support.app import App


@pytest.fixture
def app(store):
    with App(store) as holder:
        holder.sql("SELECT count(*) FROM sessions")
        yield holder


def test_a_normal_holder_is_seen_and_is_safe(store, app):
    (holder,) = holders.find(store)
    assert (holder.pid, holder.descriptors, holder.reading) == (app.pid, 3, False)
    assert holders.unsafe(store) == []
    app.sql("BEGIN")
    app.sql("SELECT count(*) FROM sessions")
    assert holders.find(store)[0].reading


def test_a_file_of_the_same_name_elsewhere_is_not_ours(make_store, tmp_path, app):
    assert holders.find(make_store(path=tmp_path / "other" / "state.db")) == []


@pytest.mark.parametrize("suffix", ["", "-shm"])
def test_a_raw_open_and_close_loses_the_locks(store, app, suffix):
    app.python(f"open(path + {suffix!r}, 'rb').close()")
    assert [(holder.pid, holder.lost_locks) for holder in holders.unsafe(store)] == [(app.pid, True)]


def test_open_file_description_locks_count(store, app):
    app.python("""
        import fcntl, struct
        kept = [open(path, 'rb'), open(path + '-shm', 'rb')]
        for file, start in zip(kept, (0x40000002, 128)):
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack('hhqqi', fcntl.F_RDLCK, 0, start, 1, 0))
            open(file.name, 'rb').close()
    """)
    assert holders.unsafe(store) == []


def test_a_deleted_sidecar_is_unsafe(store, app):
    raw.sidecar(store, "-wal").unlink()
    assert [holder.deleted for holder in holders.unsafe(store)] == [{"state.db-wal"}]


def test_our_own_raw_access_keeps_our_locks(store, tmp_path):
    def our_locks():
        return sorted(
            line.split()[-3:] for line in Path("/proc/locks").read_text().splitlines() if f" {os.getpid()} " in line
        )

    with closing(open_reader(store)) as reader:
        value(reader, "SELECT count(*) FROM sessions")
        before = our_locks()
        assert raw.copy(store, tmp_path / "copy.db", Control())
        assert raw.same(store, tmp_path / "copy.db")
        assert our_locks() == before != []

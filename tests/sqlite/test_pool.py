import os
import threading
from contextlib import ExitStack, closing, suppress

import pytest

from maintd.control import Control
from maintd.errors import MaintdError
from maintd.sqlite.connection import open_reader, value
from maintd.sqlite.database import Database
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.pool import MAX_READERS, ReaderPool
from tests.support import managed


def descriptors(path):
    count = 0
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            count += os.readlink(f"/proc/self/fd/{name}").startswith(str(path.parent))  # noqa: PTH115
    return count


def is_closed(connection):
    try:
        value(connection, "SELECT 1")
    except SqliteError:
        return True
    return False


@pytest.fixture
def db(store):
    with closing(Database(store, Control(), 5)) as database:
        yield database


def test_leases_are_exclusive_and_the_ninth_caller_gets_the_writer(db):
    with ExitStack() as stack:
        readers = [stack.enter_context(db.read()) for _ in range(MAX_READERS)]
        assert len(set(map(id, readers))) == MAX_READERS == 8
        assert all(reader.readonly("main") for reader in readers)
        with db.read() as ninth, db.writer() as writer:
            assert ninth is writer
            assert value(ninth, "SELECT count(*) FROM messages") == 1200


def test_the_fallback_is_locked_against_other_threads(db):
    entered = threading.Event()

    def tenth():
        with db.read():
            entered.set()

    with ExitStack() as stack:
        for _ in range(MAX_READERS):
            stack.enter_context(db.read())
        with db.read():
            thread = threading.Thread(target=tenth)
            thread.start()
            assert not entered.wait(0.2)
        thread.join()
    assert entered.is_set()


def test_descriptors_do_not_follow_threads(db, store):
    used = []

    def read():
        with db.read() as reader:
            value(reader, "SELECT count(*) FROM sessions")
            used.append(reader)

    read()
    before = descriptors(store)
    for _ in range(200):
        thread = threading.Thread(target=read)
        thread.start()
        thread.join()
    assert (descriptors(store), len(used), len(set(map(id, used)))) == (before, 201, 1)
    db.close()
    assert descriptors(store) == 0


def test_a_lease_comes_back_after_any_error_and_a_broken_reader_is_discarded(db):
    with pytest.raises(ZeroDivisionError), db.read() as first:
        raise ZeroDivisionError
    with pytest.raises(SqliteError), db.read() as second:
        value(second, "SELECT * FROM no_such_table")
    with db.read() as third:
        assert second is first
        assert is_closed(second)
        assert not is_closed(third)


def test_a_reader_that_fails_to_open_takes_no_place(store):
    paths = [store.with_name("absent.db")] * 20 + [store]
    pool = ReaderPool(lambda: open_reader(paths.pop(0)), fallback=pytest.fail)
    for _ in range(20):
        with pytest.raises(SqliteError), pool.lease():
            pass
    with pool.lease() as reader:
        assert value(reader, "SELECT count(*) FROM sessions") == 150
    pool.close()


def test_closing_seals_the_pool_and_closes_leased_readers_on_return(db):
    with db.read() as leased:
        with db.read() as idle:
            pass
        db.close()
        assert is_closed(idle)
        assert not is_closed(leased)
    assert is_closed(leased)
    with pytest.raises(MaintdError), db.read():
        pass


def test_no_descriptor_is_left_between_runs(store, make_target):
    managed.run(make_target(store), full_check=True)
    assert descriptors(store) == 0

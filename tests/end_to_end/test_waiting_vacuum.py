"""The full VACUUM that a first run puts off, from the user's side."""

from tests.support import app, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for
from tests.support.managed import add_session


def deferred():
    return maintd("status", "--json").json["databases"][0]["deferred"]


def test_status_says_what_waits_and_the_daemon_does_it_once_the_file_is_closed(make_store, configure):
    store = make_store(sessions=30, messages=200)
    configure('[schedule]\nprobe = "200ms"\nmaintain = "0 0 29 2 *"')
    with App(store) as hermes:
        add_session(hermes, "live", 0)
        assert maintd("run-now", "--json").jobs["vacuum"]["figures"]["free_bytes"] > 100_000
        size = store.stat().st_size
        assert "B of the file is free" in deferred()["vacuum"]
        assert f"(pid {hermes.pid}) has closed the file" in deferred()["vacuum"]
    with Daemon() as daemon:
        assert daemon.wait_for("job.finished", job="vacuum")["method"] == "full"
        wait_for(lambda: not deferred())
    assert store.stat().st_size < size
    assert app.value(store, "PRAGMA freelist_count") == 0
    stores.assert_sound(store)


def test_with_no_holder_one_run_ends_with_a_small_file(make_store):
    store = make_store(sessions=30, messages=200)
    size = store.stat().st_size
    assert maintd("run-now", "--json").jobs["vacuum"]["figures"]["method"] == "full"
    assert store.stat().st_size < size * 0.7
    assert app.value(store, "PRAGMA freelist_count") == 0

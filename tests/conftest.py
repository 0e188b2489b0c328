import os
import re

import pytest

pytest.register_assert_rewrite("tests.support")

from maintd.config.settings import Target  # noqa: E402
from tests.support import stores  # noqa: E402
from tests.support.app import App  # noqa: E402


def pytest_xdist_auto_num_workers():
    """The tests wait for other processes a third of the time."""
    return (os.cpu_count() or 1) * 3 // 2


def pytest_make_parametrize_id(val):
    """Parallel workers must collect the same ids, and may do so in different seconds."""
    if isinstance(val, str | int | float) and (masked := re.subn(r"\d{10,}(\.\d+)?", "N", str(val)))[1]:
        return ascii(masked[0])[1:-1]
    return None


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the real home folder, its Hermes or its services."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("HERMES_HOME", str(folder / ".hermes"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / ".config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / ".local" / "state"))
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / ".local" / "share"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder / "run"))
    for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "DBUS_SESSION_BUS_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(scope="session")
def store_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "stores"
    cache.mkdir(exist_ok=True)
    return cache


@pytest.fixture
def make_store(home, store_cache):
    """A fresh copy of a realistic store, by default at $HERMES_HOME/state.db."""

    def make(layout="0.19.0", path=None, sessions=150, messages=1200):
        return stores.copy_of_cached(store_cache, path or home / ".hermes" / "state.db", layout, sessions, messages)

    return make


@pytest.fixture
def store(make_store):
    return make_store()


@pytest.fixture
def empty(make_store):
    return make_store(stores.NEWER, sessions=0, messages=0)


@pytest.fixture
def hermes(empty):
    """Another process, which holds the empty store."""
    with App(empty) as holder:
        yield holder


@pytest.fixture
def make_target(home):
    """The settings that `--db PATH` would give, with any section replaced."""

    def make(path, **sections):
        state, data = (home / ".local" / folder / "maintd" for folder in ("state", "share"))
        return Target(path=path, name="hermes", state_home=state, data_home=data, **sections)

    return make


@pytest.fixture
def target(store, make_target):
    return make_target(store)


@pytest.fixture
def configure(home):
    """Write the default configuration file."""

    def write(text):
        path = home / ".config" / "maintd" / "config.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def rebuilding(monkeypatch):
    """Makes the fts job rebuild sound indexes, which it otherwise merges. Only those show that no search misses."""
    monkeypatch.setattr("maintd.jobs.fts.to_rebuild", lambda visit, layout, indexes: indexes)
    monkeypatch.setattr("maintd.search.backfill.group", lambda layout, indexes: [])

import pytest

from maintd.base import files
from maintd.report import history, publisher


@pytest.fixture(autouse=True)
def forgetful_process(monkeypatch):
    monkeypatch.setattr(history, "_unsaved", {})
    monkeypatch.setattr(publisher, "_failing", set())


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    """How much is free, whatever the machine has."""
    state = {"free": 10**12}
    monkeypatch.setattr(files, "free_bytes", lambda _: state["free"])
    return state


@pytest.fixture
def database(home):
    """Reports never open it."""
    path = home / "state.db"
    path.write_bytes(b"x" * 4096)
    return path

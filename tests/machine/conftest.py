import pytest

from tests.support import app, copies
from tests.support.situations import NOTES, Container, more_notes


@pytest.fixture
def make_notes(tmp_path):
    """A small database of another application's, with 500 rows."""

    def make(journal="wal", folder="app", first=""):
        path = tmp_path / folder / "app.db"
        path.parent.mkdir(exist_ok=True)
        app.script(path, f"{first}; PRAGMA journal_mode={journal}; {NOTES} {more_notes(500)}")
        return path

    return make


@pytest.fixture
def notes(make_notes):
    return make_notes()


@pytest.fixture
def container():
    with Container() as made:
        yield made


@pytest.fixture
def backed_up_rows():
    """How many notes the newest backup has, by its verified manifest."""
    return lambda target: copies.newest(target).manifest.rows["notes"]

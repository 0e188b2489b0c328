import pytest

from tests.points.support import NOTES, Scene, application
from tests.support import points
from tests.support.app import script


@pytest.fixture
def blank(tmp_path):
    with application(tmp_path / "app.db") as app:
        yield Scene(app, tmp_path / "app.db")


@pytest.fixture
def scene(blank):
    """In WAL mode, with every page in the main file, a WAL that has been longer than it is, and a base."""
    blank.app.script(f"PRAGMA journal_mode = WAL; {NOTES} PRAGMA wal_checkpoint; INSERT INTO tags VALUES ('first')")
    blank.capture()
    return blank


@pytest.fixture
def notes(tmp_path, make_target):
    """The settings of a small database with a sequence."""
    script(tmp_path / "notes.db", points.NOTES)
    return make_target(tmp_path / "notes.db")

import pytest

from tests.support import folders


@pytest.fixture
def site(home, configure):
    """Makes a database, with these files beside it and managed with them. Returns its path."""

    def make(texts=(), settings="", files='["*"]'):
        db = folders.notes(home / "site" / "site.db")
        folders.write(db.parent, dict(texts))
        configure(f'{settings}\n[[database]]\npath = "{db}"\nfiles = {files}\n')
        return db

    return make

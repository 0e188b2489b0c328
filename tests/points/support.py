"""A database, its application in another process, and its points."""

import itertools

from maintd.config.settings import Target
from maintd.control import Control
from maintd.model import Counters
from maintd.points import Capturer, materialise
from maintd.repository.repository import Repository
from tests.support.app import PROGRAMS, App

NOTES = """
    CREATE TABLE notes (id INTEGER PRIMARY KEY, body);
    CREATE TABLE tags (name);
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)
    INSERT INTO notes SELECT i, 'note ' || i || ' ' || hex(randomblob(40)) FROM n;
"""
_OPEN_WITH_EXTENSIONS = f"""
    import sys
    sys.path.insert(0, {str(PROGRAMS.parents[1] / "points")!r})
    import application
    db = application.connect(path)
"""
_serials = itertools.count()


def application(path):
    """With its own collation `backwards` and function `twice`."""
    app = App(path)
    app.python(_OPEN_WITH_EXTENSIONS)
    return app


def digest(app):
    return app.python("result = application.digest(db)")


class Scene:
    def __init__(self, app, path, **options):
        self.app, self.path, self.control = app, path, Control()
        target = Target(path, "app", path.with_name("state"), path.with_name("copies"))
        self.repository = Repository(target, self.control)
        self.repository.prepare("points")
        self.log = self.repository.points
        self.restart(**options)

    def restart(self, max_stall_s=60, **options):
        self.capturer = Capturer(self.log, self.control, max_stall_s=max_stall_s, **options)

    def capture(self, statements="", **options):
        self.app.script(statements)
        return self.capturer.capture(lambda reader: Counters(), **options)

    def verify(self):
        """Each chain's problem, newest first."""
        return [self.repository.verify_chain(chain) for chain in self.repository.local("points")]

    def seal(self):
        self.log.seal(self.control)
        return [file for chain in self.log.chains() for file in chain.sealed_files()]

    def materialise(self, point):
        out = self.path.with_name(f"out-{next(_serials)}.db")
        materialise(point, out, self.control)
        return out

    def restored(self, point):
        """The digest of a point, which must be sound by the application's SQLite."""
        with application(self.materialise(point)) as app:
            assert app.sql("PRAGMA integrity_check") == [("ok",)]
            return digest(app)

    def assert_current(self):
        assert self.restored(self.log.find()) == digest(self.app)

    def stored(self):
        return {path: path.read_bytes() for path in self.log.folder.glob("*/*")}

    def overwrite(self, offset, data):
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

"""A real application makes its database, maintd looks after it, and the application goes on using it."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from tests.schemas.application import quote
from tests.schemas.damage import pages
from tests.support.cli import maintd

INSTALLED = Path(__file__).parents[2] / ".cache" / "applications"


class Application:
    """Python code, run in a child process after `start`, with `path` bound to the database.

    `make` fills the database, so that `table` has several pages. `use` writes to it, and asserts that what `make`
    wrote is still found. `delete` removes some of that: through the application, where it has a way.
    """

    folder = None
    """Its own in .cache/applications, which the code knows as `installed`. The Makefile pins the versions."""
    launcher = ()
    file = "app/app.db"
    table = start = make = use = delete = ""

    def __init__(self, home):
        self.db = home / self.file
        self.db.parent.mkdir(parents=True)
        self.run(self.make)

    def run(self, code):
        installed = INSTALLED / (self.folder or "")
        assert not self.folder or (installed / "installed").exists(), "`make test` or `make applications` installs it"
        env = {name: os.environ[name] for name in ("PATH", "HOME", "HERMES_HOME")} | {"LANG": "C.UTF-8"}
        program = f"import sys\npath, installed = sys.argv[1:]\nsys.path.insert(0, installed)\n{self.start}\n{code}"
        command = [*self.launcher, sys.executable, "-c", program, self.db, installed]
        done = subprocess.run(
            command, env=env, cwd=self.db.parent, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, f"the application fails: {done.stderr[-2000:]}"

    def works(self):
        self.run(self.use)

    def lose_rows(self):
        if self.delete:
            self.run(self.delete)
        else:
            with connect(self.db) as db:
                db.execute(f"DELETE FROM {self.table} WHERE rowid % 3 = 0")


def connect(path):
    db = sqlite3.connect(path, isolation_level=None)
    db.create_collation("unicase", lambda a, b: (a.lower() > b.lower()) - (a.lower() < b.lower()))  # Anki's
    return closing(db)


def contents(path):
    """The schema and every row with its rowid, but for the segments of search indexes, whose layout may change."""
    with connect(path) as db:
        schema = db.execute("SELECT type, name, sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_*'").fetchall()
        indexes = [name for _, name, sql in schema if "using fts" in sql.lower()]
        segments = {f"{name}_{part}" for name in indexes for part in ("data", "idx", "segments", "segdir")}
        found = {"sqlite_master": sorted(schema), "triggers": [name for kind, name, _ in schema if kind == "trigger"]}
        for kind, name, sql in schema:
            if kind == "table" and not sql.startswith("CREATE VIRTUAL") and name not in segments:
                columns = "*" if "WITHOUT ROWID" in sql.upper() else "_rowid_, *"
                found[name] = sorted(map(repr, db.execute(f"SELECT {columns} FROM {quote(name)}")))
        return found


def _zero_a_leaf(path, table):
    with connect(path) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        size = db.execute("PRAGMA page_size").fetchone()[0]
        root = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()[0]
    tree = pages(path.read_bytes(), size, root)
    assert len(tree) > 3, f"{table} is too small"
    with path.open("r+b") as file:
        file.seek((tree[1][0] - 1) * size)
        file.write(bytes(size))


def capture(app):
    """Returns a time that picks the point."""
    maintd("run-now", "capture", "--db", app.db)
    return datetime.now(UTC).isoformat()


def back_from_a_point(app):
    capture(app)
    app.works()
    moment, before = capture(app), contents(app.db)
    app.lose_rows()
    assert len(contents(app.db)[app.table]) < len(before[app.table])
    capture(app)

    maintd("undelete", "--since", moment, "--yes", "--db", app.db)
    assert set(before[app.table]) <= set(contents(app.db)[app.table])
    app.works()

    maintd("restore", "--at", moment, "--yes", "--db", app.db)
    assert contents(app.db) == before
    app.works()
    maintd("check", "--db", app.db)


def round_trip(app):
    db, copy = app.db, app.db.with_name("restored.db")
    maintd("check", "--db", db)
    maintd("run-now", "--db", db)
    app.works()

    maintd("run-now", "backup", "--db", db)
    before = contents(db)
    maintd("restore", "--db", db, "--to", copy)
    assert contents(copy) == before
    app.works()
    maintd("restore", "--db", db, "--yes")
    assert contents(db) == before

    # The repair must take the lost page's rows from the backup, and keep what was written after it.
    app.works()
    before = contents(db)
    _zero_a_leaf(db, app.table)
    maintd("check", "--db", db, expect=3)
    maintd("repair", "--db", db, "--allow-loss")
    assert contents(db) == before
    app.works()
    maintd("check", "--db", db)

"""Capturing and going back, in the test's own process."""

from functools import partial

from maintd import runner
from maintd.base.clock import now
from maintd.control import Control
from maintd.restore import store
from tests.support import managed
from tests.support.app import script

NOTES = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT);
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500)
    INSERT INTO notes (body) SELECT 'note ' || i || ' ' || hex(randomblob(20)) FROM n;
"""


def capture(target, statements=None, expect=0):
    """Returns a time at which that point is the newest."""
    if statements:
        script(target.path, statements)
    run = runner.run(target, Control(), "capture")
    assert run.exit_code == expect and not managed.crashed(run), run.jobs
    return now().isoformat()


def restore(target, *, at=None, to=None, expect=0):
    work = partial(store.restore, backup=None, to=to, yes=True, at=at)
    return managed.attend(target, work, expect=expect, command="restore-to" if to else "restore")


def lose(path):
    for file in path.parent.glob(f"{path.name}*"):
        file.unlink()

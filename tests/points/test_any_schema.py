"""Generated databases, judged by their own application: restore to a moment, diff and undelete."""

import os
import random
from functools import partial

import pytest

from maintd import runner
from maintd.control import Control
from maintd.past import diff
from maintd.restore.undelete import undelete
from tests.schemas.generate import generate
from tests.schemas.observe import complaints, observe
from tests.support import managed
from tests.support.points import capture, restore

SEEDS = {*range(int(os.environ.get("POINTS_SEEDS", "1"))), 24, 40}
"""24 has a key in a collation of the application's, and 40 redefines NOCASE."""


@pytest.mark.parametrize("seed", sorted(SEEDS))
def test_a_generated_database(seed, tmp_path, make_target):
    target = make_target(tmp_path / "app.db")
    app = generate(target.path, random.Random(seed))
    capture(target)
    app.work(target.path, 1)
    since, then = capture(target), observe(app, target.path)
    app.work(target.path, 2)
    capture(target)
    app.work(target.path, 3)
    restore(target, at=since, to=tmp_path / "then.db")
    assert observe(app, tmp_path / "then.db") == then

    def removed():
        found = runner.consult(target, Control(), partial(diff.between, first=since, second=None))
        return {table.name: table.removed for table in found.tables}

    before, known = removed(), complaints(observe(app, target.path))
    work = partial(undelete, since=since, tables=(), session=None, yes=True)
    done = runner.run(target, Control(), "undelete", work)
    put_back, after = done.jobs[0].figures["rows"], removed()
    assert not managed.crashed(done) and done.exit_code in (0, 1)  # the application has since reused some keys
    assert all(after.get(table, 0) < before[table] for table in put_back if before.get(table))
    assert complaints(observe(app, target.path)) == known
    assert managed.attend(target, work, expect=done.exit_code).figures["rows"] == {}

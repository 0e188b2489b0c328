"""The first format of what `undo` needs to take back an undelete or a revert."""

import shutil
from pathlib import Path

from maintd import state
from maintd.base.clock import now
from maintd.restore import store
from tests.support import managed
from tests.support.app import script, sql

AFTER_THE_REVERT = """
    CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT);
    INSERT INTO notes VALUES (1, 'one'), (2, 'two'), (3, 'three');
"""


def test_its_plan_is_carried_out(tmp_path, make_target):
    script(tmp_path / "notes.db", AFTER_THE_REVERT)
    target = make_target(tmp_path / "notes.db")
    stored = shutil.copy(Path(__file__).with_name("reverted-1.db"), tmp_path / "rows.db")
    state.save(target, state.Record(undo=state.Undo("revert", now(), str(stored))))
    managed.attend(target, lambda visit: store.undo(visit, yes=True))
    assert sql(target.path, "SELECT * FROM notes") == [(1, "oops"), (3, "three")]

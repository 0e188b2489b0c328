"""Every way to a stored copy checks it, and remembers what it found."""

import shutil

from maintd import runner
from maintd.control import Control
from maintd.repository import container
from maintd.restore import origins
from tests.support import app, copies, managed, stores


def test_an_archive_with_a_right_checksum_and_a_damaged_database_is_marked_bad(target, tmp_path):
    managed.run(target, "prune")
    (archive,) = copies.backups(target, "archive")
    container.unpack(archive.path, plain := tmp_path / "plain.db", Control())
    stores.damage(plain, "messages-leaf-zeroed")
    container.pack(plain, archive.path, archive.manifest, Control(), like=target.path)

    assert runner.consult(target, Control(), lambda visit: list(visit.repository.each([archive]))) == []
    assert "damaged database" in copies.backups(target, "archive")[0].problem


def test_hermess_snapshots_are_not_taken_for_another_applications(store, make_target):
    other = store.with_name("other.db")
    app.script(other, "CREATE TABLE notes (body); INSERT INTO notes VALUES ('a')")
    (folder := store.parent / "state-snapshots" / "1").mkdir(parents=True)
    found = {}
    for path in (store, other):
        shutil.copy(path, folder)
        newest = runner.consult(make_target(path), Control(), lambda visit: origins.newest(visit, visit.scratch("db")))
        found[path] = newest and newest.copy.path
    assert found == {store: folder / "state.db", other: None}

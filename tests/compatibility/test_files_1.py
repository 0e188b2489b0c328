"""Snapshots, lists and packs of files, and a bundle of replaced ones. Never regenerate them: add a folder."""

import shutil
from pathlib import Path

from tests.support import app, folders, remotes
from tests.support.cli import maintd

SAMPLE = Path(__file__).with_name("files-1")
KEY = SAMPLE / "key.txt"


def test_its_files_and_its_snapshots_come_back(tmp_path, home, monkeypatch):
    remotes.put_on_path(monkeypatch)
    remote, db = shutil.copytree(SAMPLE / "remote", tmp_path / "remote"), home / "site" / "site.db"
    maintd("restore", "--all", "--from", remote, "--identity", KEY, "--yes")
    assert folders.read(db.parent) == {"app.ini": "v2", "bin/run.sh": "run", ".env": "KEY=walrus"}
    assert (db.parent / "current/run.sh").stat().st_mode & 0o777 == 0o750
    assert app.value(db.with_name("board.db"), folders.TEXTS) == "one,two"
    for name, texts, setting in (("before-upgrade", "one,two,three", "v2"), ("v1", "one,two", "v1")):
        maintd("restore", name, "--identity", KEY, "--yes")
        assert (app.value(db, folders.TEXTS), (db.parent / "app.ini").read_text()) == (texts, setting)


def test_what_a_restore_replaced_comes_back(home):
    db = folders.notes(home / "site" / "site.db")
    repository = Path(maintd("run-now", "backup", "--db", db, "--json").jobs["backup"]["figures"]["file"]).parent
    (kept,) = shutil.copytree(SAMPLE / "raw", repository / "raw").iterdir()
    maintd("restore", kept.name, "--db", db)
    assert folders.read(db.parent) == {"app.ini": "replaced"}

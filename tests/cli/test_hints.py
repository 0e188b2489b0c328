"""A printed command, pasted, acts on the database that it was printed for."""

import re
import shlex

from tests.support import app
from tests.support.cli import maintd


def pasted(text, word):
    return shlex.split(re.search(rf"maintd ({word}[^`\n]*)", text)[1])


def test_the_restore_for_another_database_leaves_hermes_alone(store, tmp_path):
    other = tmp_path / "my app's.db"
    app.script(other, "CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT); INSERT INTO notes VALUES (1)")
    older, hermes = other.read_bytes(), store.read_bytes()
    app.sql(other, "INSERT INTO notes VALUES (2)")
    maintd("run-now", "backup", "--db", other)
    other.write_bytes(older)
    checked = maintd("check", "--db", other, expect=3)
    (logged,) = [line["summary"] for line in checked.logs if line["event"] == "job.finished"]
    assert pasted(checked.out, "restore") == pasted(logged, "restore")
    maintd(*pasted(checked.out, "restore"), "--yes")
    assert (app.value(other, "SELECT count(*) FROM notes"), store.read_bytes()) == (2, hermes)


def test_a_named_configuration_goes_with_the_command(store, tmp_path):
    (mine := tmp_path / "mine.toml").write_text('backup.dir = "second-disk"')
    maintd("run-now", "backup", "--config", mine)
    for file in store.parent.glob("state.db*"):
        file.unlink()
    maintd(*pasted(maintd("status", "--config", mine, expect=3).out, "restore"))
    assert app.value(store, "SELECT count(*) FROM messages") == 1200


def test_the_only_database_needs_no_option_until_there_is_a_profile(store, make_store):
    assert "`maintd backups list`" in maintd("restore", "nothing.db.zst", expect=2).err
    make_store(path=store.parent / "profiles" / "office" / "state.db")
    assert f"`maintd backups list --db {store}`" in maintd("restore", "nothing.db.zst", "--db", "hermes", expect=2).err


def test_a_listed_database_that_is_meant_to_be_gone_is_removed_as_status_says(home):
    for name in ("a.db", "b.db"):
        app.script(home / name, "CREATE TABLE t (x)")
    maintd("add", home, "--yes")
    (home / "a.db").unlink()
    maintd(*pasted(maintd("status", expect=3).out, "remove"), "--yes")
    assert [one["database"] for one in maintd("status", "--json").json["databases"]] == ["b"]

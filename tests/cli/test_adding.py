"""`add`, `remove` and `config offsite`, and the search behind `add`."""

import os
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

from maintd.apps import finding
from maintd.config import load
from maintd.control import Control
from maintd.daemon import installation
from maintd.errors import UsageError
from maintd.repository import encryption
from tests.support import remotes
from tests.support.cli import maintd
from tests.support.daemon import Daemon
from tests.support.tools import require

VAULTWARDEN = ("ciphers", "twofactor", "users_organizations")


def database(path, *tables):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript("".join(f"CREATE TABLE {table} (x);" for table in tables or ["notes"]))
    return path


def find(*places):
    return finding.find(load(), places, Control())


def test_a_search_goes_by_content_and_leaves_out_copies_and_companions(home, make_store):
    store, profile = make_store(), make_store(path=home / ".hermes/profiles/work/state.db")
    wanted = {store, profile, database(home / "wiki/data"), database(home / "vault/db.sqlite3", *VAULTWARDEN)}
    left = {database(home / name) for name in (".hermes/kanban.db", "wiki/data.bak", ".cache/x.db")}
    left |= {make_store(path=home / ".hermes/state-snapshots/1/state.db")}
    left |= {database(home / "vault/db_20260101.sqlite3", *VAULTWARDEN)}
    database(home / ".local/state/maintd/history.db")
    (home / "wiki/Thumbs.db").write_bytes(bytes(1024))
    (home / "wiki/same").hardlink_to(home / "wiki/data")
    (home / "wiki/loop").symlink_to(home)
    os.mkfifo(home / "wiki/pipe.db")
    found = find(home)
    assert ({one.path for one in found.databases}, set(found.left_out), found.failed) == (wanted, left, {})
    assert [one.path for one in find().databases] == [store, profile]


def test_tables_that_are_only_in_the_wal_count_and_nothing_is_made_beside_it(home):
    with closing(sqlite3.connect(home / "live.db")) as db:
        db.executescript("PRAGMA journal_mode=WAL;" + "".join(f"CREATE TABLE {table} (x);" for table in VAULTWARDEN))
        (home / "idle").mkdir()
        for name in ("live.db", "live.db-wal"):
            (home / "idle" / name).write_bytes((home / name).read_bytes())
    assert find(home / "idle").databases[0].application.name == "vaultwarden"
    assert sorted(file.name for file in (home / "idle").iterdir()) == ["live.db", "live.db-wal"]


@pytest.mark.parametrize(
    ("path", "taken", "name"),
    [
        ("shop/instance/db.sqlite3", [], "shop"),
        ("x/Café notes.db", [], "Café-notes"),
        ("a/site/db.sqlite3", ["site"], "site-a"),
        ("site/app.db", ["app"], "app-site"),
        ("site/db", ["site", "site-db"], "site-2"),
        ("app/app.db", [], "app"),
    ],
)
def test_names(home, path, taken, name):
    assert finding.name_for(find(database(home / path)).databases[0], taken) == name


@pytest.mark.parametrize(("name", "said"), [("none", "not exist"), ("text", "not an SQLite"), ("\udcff.db", "UTF-8")])
def test_a_named_file_that_cannot_be_added(home, name, said):
    (home / "text").write_text("x" * 512)
    database(home / "a.db").rename(home / "\udcff.db")
    with pytest.raises(UsageError, match=said):
        find(home / name)


def test_add_and_remove_beside_a_daemon(home, configure, store):
    file = configure("# mine\nschedule.capture = 'never'\nschedule.maintain = 'never'\n")
    vault = database(home / "srv/my $ite/db.sqlite3", *VAULTWARDEN)
    for name in ("rsa_key.pem", "notes.txt", "db_1.sqlite3"):
        (vault.parent / name).touch()
    before = file.read_text()
    assert "--yes" in maintd("add", vault, expect=2).err
    assert "Another database is called" in maintd("add", vault, "--name", "Hermes", "--yes", expect=2).err
    assert file.read_text() == before
    with Daemon() as daemon:
        added = maintd("add", home / "srv", "--yes", "--json").json
        daemon.wait_for("database.added", database="vaultwarden")
        assert added["databases"][0]["uncovered"] == ["notes.txt"] and added["runs"][0]["jobs"][0]["status"] == "ok"
        assert [(target.name, target.upkeep) for target in load().targets] == [("hermes", True), ("vaultwarden", False)]
        for name in ("vaultwarden", "hermes"):
            maintd("remove", name, "--yes")
            daemon.wait_for("database.removed", database=name)
    assert load().targets == [] and file.read_text().startswith(before) and "vaultwarden" not in file.read_text()
    assert "manages no database" in maintd("remove", vault, "--yes", expect=2).err
    maintd("add", "--yes")
    assert [(target.name, target.upkeep) for target in load().targets] == [("hermes", True)]


def test_a_new_remote_gets_a_backup_without_waiting_for_the_night(home, tmp_path, monkeypatch, configure):
    remotes.put_on_path(monkeypatch)
    configure(f"schedule.probe = '200ms'\ndatabase = [{{ path = '{database(home / 'a.db')}' }}]")
    with Daemon() as daemon:
        daemon.wait_for("run.finished", command="run")
        maintd("config", "offsite", tmp_path / "far", "--yes")
        daemon.wait_for("job.finished", job="offsite", status="ok")


def test_a_remote_that_the_installed_daemon_could_not_reach(tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    manager = installation.Manager(system=False)
    manager.unit_file.parent.mkdir(parents=True)
    manager.unit_file.write_text(installation.unit_for(load(), None, name_the_file=False).text())
    monkeypatch.setenv("RCLONE_CONFIG_CLOUD_TYPE", "local")
    said = maintd("config", "offsite", f"cloud:{tmp_path}/far", "--yes", expect=1).out
    assert "lacks this shell's RCLONE_CONFIG_CLOUD_TYPE" in said and "maintd install" in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sheet_as_another_editor_saved_it(tmp_path, encoding):
    secret = encryption.new_secret_key()
    (tmp_path / "sheet").write_text(f"# maintd\r\n{secret.lower()}\r\n", encoding)
    assert encryption.read_identities(tmp_path / "sheet") == (secret,)


def test_the_sheet_has_the_only_key(home, tmp_path, monkeypatch, configure):
    remotes.put_on_path(monkeypatch)
    file, sheet, remote = configure("[backup] # mine\nkeep_last = 3\n"), tmp_path / "sheet", tmp_path / "my remote"
    assert "no such remote" in maintd("config", "offsite", "nowhere:x", "--sheet", sheet, "--yes", expect=1).err
    assert not sheet.exists() and load().backup.offsite is None
    shown = maintd("config", "offsite", remote, "--sheet", sheet, "--yes")
    secret = re.search(r"AGE-SECRET-KEY-\w+", sheet.read_text())[0]
    assert secret not in shown.out + shown.err + file.read_text() and sheet.stat().st_mode & 0o777 == 0o600
    assert f"--from '{remote}'" in sheet.read_text() and list(remote.iterdir()) == []
    backup, age = load().backup, require("age")
    assert (backup.offsite, backup.keep_last) == (str(remote), 3)
    sealed = subprocess.run([age, "-r", *backup.encrypt_to], input=b"x", capture_output=True, check=True).stdout
    assert subprocess.run([age, "-d", "-i", sheet], input=sealed, capture_output=True).stdout == b"x"
    assert "exists already" in maintd("config", "offsite", remote, "--sheet", sheet, "--yes", expect=2).err
    assert "AGE-SECRET-KEY-" in maintd("config", "offsite", remote, "--yes").out
    assert load().backup.encrypt_to[:-1] == backup.encrypt_to

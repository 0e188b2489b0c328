"""Which files go with a database, and which of them are keys."""

import tomllib

import pytest

from maintd.config import display, load
from maintd.config.discovery import known, other_files
from maintd.control import Control
from maintd.errors import UsageError
from maintd.model import Definition


def schema_of(name):
    columns = {}
    for wanted in known.applications()[name].tables:
        table, _, column = wanted.partition(".")
        columns.setdefault(table, ["id"]).append(column or "x")
    return [Definition("table", t, t, f"CREATE TABLE {t} ({', '.join(c)})") for t, c in columns.items()]


def write(folder, *names, text="1"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def listing(db, application=None):
    rules = other_files.rules_for(load().target_for(db), schema_of(application) if application else [])
    return rules, other_files.list_files(rules, Control())


def names(db, application=None, only=lambda entry: True):
    rules, found = listing(db, application)
    return {entry.name for entry in found.entries if (rules.folder / entry.name).is_file() and only(entry)}


@pytest.mark.parametrize("name", known.applications())
def test_each_application_is_told_from_the_others_and_its_rules_load(name, configure):
    application = known.identify(schema_of(name))
    assert application.name == name
    text = display.database_entry({"path": "/a.db", "name": name, "expire": list(application.expire)})
    assert len(load(configure(text)).targets[0].expire) == len(tomllib.loads(text)["database"][0]["expire"])


def test_hermes_keeps_all_but_its_waste_and_leaves_a_profile_to_its_own_store(home):
    root = home / ".hermes"
    kept = {"SOUL.md", "new/x", "skills/a/uv.lock", "skills/a/logs/1", "cache/images/a.png", "kanban.db", "my-journal"}
    kept |= {"profiles/unused/SOUL.md", "workspace/line\nbreak"}
    waste = ["state.db", "state.db-wal", "kanban.db-shm", "gateway.pid", "logs/a", "cache/b", "cache/web/c"]
    waste += ["skills/a/node_modules/b", "backups/x.zip", "profiles/unused/logs/a", "state.db.zeroed-1.bak"]
    write(root, *kept, *waste, "profiles/work/state.db", "profiles/work/SOUL.md", "profiles/work/logs/a")
    assert names(root / "state.db", "hermes") == kept
    assert names(root / "profiles/work/state.db", "hermes") == {"SOUL.md"}


def test_keys_are_known_by_name_and_settings_by_what_they_hold(home):
    root = home / ".hermes"
    write(root, "state.db", ".env", "auth.json", "vault/key", "profiles/unused/vault/key", "SOUL.md")
    write(root, "config.yaml", text="model: small\napi_key: ${KEY}\nmax_tokens: 100000\ntoken: ''\n")
    write(root, "profiles/unused/config.yaml", text="model:\n  api_key: sk-zqxj7731\n")
    secret = {".env", "auth.json", "vault/key", "profiles/unused/vault/key", "profiles/unused/config.yaml"}
    assert names(root / "state.db", "hermes", lambda entry: entry.secret) == secret
    assert names(root / "state.db", "hermes", lambda entry: entry.login) == {"auth.json"}


def test_a_stray_store_does_not_take_its_folder_along(home):
    write(home, "state.db", "config.yaml", "Downloads/state.db", "Downloads/tax.pdf", "srv/state.db", "srv/SOUL.md")
    assert names(home / "state.db", "hermes") == names(home / "Downloads/state.db", "hermes") == set()
    assert names(home / "srv/state.db", "hermes") == {"SOUL.md"}


def test_an_applications_folder_may_be_above_its_database(home):
    write(home, "paperless/data/db.sqlite3", "paperless/media/documents/a.pdf", "data/jellyfin.db", "root/private")
    assert names(home / "paperless/data/db.sqlite3", "paperless") == {"media/documents/a.pdf"}
    assert names(home / "data/jellyfin.db", "jellyfin") == set()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ('["media", "./a.py"]', {"media/1", "media/cache/2", "a.py"}),
        ('["media/", "!cache/"]', {"media/1"}),
        ('"*.py"', {"a.py"}),
        ('["**/*.py"]', {"a.py", "old [1]/a.py"}),
        ('["old [1]/"]', {"old [1]/a.py"}),
        ('["!media/"]', {"a.py", "old [1]/a.py"}),
        ('[".", "!*.py", "!media/", "media/cache/"]', {"media/cache/2"}),
        ("[]", set()),
    ],
)
def test_the_files_setting(home, configure, files, expected):
    write(home / "app", "app.db", "a.py", "media/1", "media/cache/2", "old [1]/a.py", "copies/x", "backups/maintd/y")
    configure(f'backup.dir = "~/app/copies"\n[[database]]\npath = "~/app/app.db"\nfiles = {files}')
    assert names(home / "app/app.db") == expected


@pytest.mark.parametrize("pattern", ["../media", "/etc", "~/x", "a/../../b", "!", ""])
def test_a_pattern_outside_the_folder_is_refused(configure, pattern):
    with pytest.raises(UsageError, match=r"database\[1\].files"):
        load(configure(f'[[database]]\npath = "/a.db"\nfiles = ["{pattern}"]'))


def test_no_link_is_followed(home, configure):
    write(home, "app/app.db", "app/media/1", "private/key")
    (home / "app/media/out").symlink_to(home / "private")
    (home / "app/media/loop").symlink_to(".")
    (home / "app/uploads").symlink_to(home / "private")
    configure('[[database]]\npath = "~/app/app.db"\nfiles = ["media/", "uploads/key"]')
    _, found = listing(home / "app/app.db")
    assert {entry.name for entry in found.entries} == {"media", "media/1", "media/out", "media/loop", "uploads"}
    assert sorted(found.links_out) == ["media/out", "uploads"]

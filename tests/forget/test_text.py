"""`maintd forget --text`: the secret's bytes are nowhere afterwards, and every row is as it was but for those."""

import json
import os
import pty
import subprocess

import pytest

from maintd.config.settings import BackupSettings
from maintd.errors import UsageError
from maintd.forget import secret
from tests.forget.kit import KEY, MARKER, every_row, everything, forget_text, kills, spread, traces
from tests.support import copies, managed, points, remotes, stores
from tests.support.app import App, LiveWriter, script, sql
from tests.support.cli import MAINTD, maintd
from tests.support.managed import add_session


def piped(text, *words, expect=0):
    done = subprocess.run([*MAINTD, "forget", "--text", *map(str, words)], input=text, text=True, capture_output=True)
    assert done.returncode == expect and "zqxj" not in done.stdout + done.stderr, done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


def as_erased(path):
    def erased(value):
        if isinstance(value, bytes):
            return value.replace(KEY.encode(), MARKER.encode())
        return value.replace(KEY, MARKER) if isinstance(value, str) else value

    return {tuple(map(erased, row)) for row in every_row(path)}


def test_it_goes_from_every_copy_beside_real_hermes_and_the_rest_stays(
    make_store, make_target, tmp_path, configure, monkeypatch
):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    configure(f'backup.offsite = "{remote}"')
    store = make_store("0.19.0", sessions=0, messages=0)
    target = make_target(store, backup=BackupSettings(offsite=str(remote)))
    spread(target, KEY)
    copies.backups(target, "archive")[0].path.unlink()  # which only the remote has then
    roots = (copies.folder(target), remote / copies.folder(target).name)
    before = [everything(target, root, read=as_erased) for root in roots]
    with LiveWriter(store) as hermes:
        piped(f"\ufeff{KEY}\r\n", "--yes")
    hermes.assert_undisturbed()
    assert traces(tmp_path) == []
    for root, had in zip(roots, before, strict=True):
        assert everything(target, root, read=every_row).items() >= had.items()
    assert sql(store, "SELECT title FROM sessions WHERE id = 'leak'") == [(f"About {MARKER}",)]
    assert sql(store, "SELECT count(*) FROM messages_fts(?)", MARKER) == [(2,)]
    assert (store.parent / "sessions" / "leak.jsonl").read_text() == MARKER
    stores.assert_sound(store)
    maintd("backups", "verify", "--offsite")
    managed.run(target, "capture", "backup")
    maintd("check")


def test_a_message_with_images_leaves_the_newer_indexes_sound(hermes, target, tmp_path):
    add_session(hermes, "chat", 1, texts=[f'\0json:["{KEY}"]', f"use {KEY}", "fine"])
    managed.run(target, "backup")
    assert forget_text(target).figures["values"] == 2
    assert traces(tmp_path) == []
    hermes.sql("DELETE FROM messages")
    stores.assert_sound(target.path)


TABLES = {
    "a plain table": "CREATE TABLE t (a, b)",
    "a unique column": "CREATE TABLE t (a UNIQUE, b)",
    "a key": "CREATE TABLE keyed (a PRIMARY KEY, b) WITHOUT ROWID",
    "UTF-16": "PRAGMA encoding='UTF-16be'; CREATE TABLE t (a, b)",
    "a partial index": "CREATE TABLE t (a, b); CREATE INDEX i ON t (a) WHERE b IS NOT NULL",
    "a trigger": "CREATE TABLE t (a, b); CREATE TABLE log (a);"
    "CREATE TRIGGER audit AFTER UPDATE ON t BEGIN INSERT INTO log VALUES (old.a); END",
    "an index of its own": "CREATE VIRTUAL TABLE t_fts USING fts5(a, b)",
    "an FTS4 index": "CREATE VIRTUAL TABLE t_fts USING fts4(a, b)",
    "an index that the application feeds": "CREATE TABLE t (a, b); CREATE VIRTUAL TABLE t_fts USING fts5(a, content=t)",
}


@pytest.mark.parametrize("kind", TABLES)
def test_any_applications_rows_keep_all_but_the_secret(kind, make_target, home, tmp_path):
    script(path := home / "app.db", TABLES[kind])
    target, table = make_target(path), TABLES[kind].partition("TABLE ")[2].split()[0]
    for values in (("first", 1), (f"token {KEY}!", 2), ("zz", KEY.encode()), ("last", 4)):
        sql(path, f"INSERT INTO {table} VALUES (?, ?)", *values)
        if "feeds" in kind:
            sql(path, "INSERT INTO t_fts (t_fts) VALUES ('rebuild')")
        points.capture(target)
    managed.run(target, "backup")
    before, live = everything(target, read=as_erased), as_erased(path)
    forget_text(target)
    assert traces(tmp_path) == []
    assert (everything(target, read=every_row), every_row(path)) == (before, live)
    if "fts" in TABLES[kind]:
        assert sql(path, "SELECT a FROM t_fts WHERE t_fts MATCH 'token'") == [(f"token {MARKER}!",)]
        sql(path, "INSERT INTO t_fts (t_fts) VALUES ('integrity-check')")
    points.capture(target, f"INSERT INTO {table} VALUES ('later', 5)")
    points.restore(target, to=home / "now.db")
    assert every_row(home / "now.db") == every_row(path)


def test_json_stays_json_and_two_secrets_stay_different(make_target, home, tmp_path):
    script(path := home / "app.db", "CREATE TABLE t (a UNIQUE)")
    texts = ['zqxj"7731\\é', "4111222233334441", "4111222233334442"]
    for document in (texts[0], json.dumps([texts[0]]), *map(int, texts[1:])):
        sql(path, "INSERT INTO t VALUES (?)", json.dumps([document]))
    for text in texts:
        forget_text(make_target(path), text)
    assert traces(tmp_path) == []
    assert sql(path, "SELECT count(*) FROM t WHERE json_valid(a) AND a NOT LIKE '%4111%'") == [(4,)]


@pytest.mark.parametrize(
    "schema",
    [
        f"CREATE TABLE t (a DEFAULT '{KEY}')",
        f"CREATE TABLE t (a CHECK (a LIKE 'sk-%')); INSERT INTO t VALUES ('{KEY}')",
    ],
    ids=["in the schema", "under a constraint"],
)
def test_what_cannot_be_changed_is_said_and_stays_on_record(schema, home):
    script(path := home / "app.db", schema)
    assert "may still hold" in piped(KEY, "--yes", "--db", path, expect=1)
    assert "forget --text" in maintd("status", "--db", path, "--json", expect=None).out
    assert traces(home) == [path]
    sql(path, "DROP TABLE t")
    piped(KEY, "--yes", "--db", path)
    assert "forget --text" not in maintd("status", "--db", path, "--json", expect=None).out


@pytest.mark.parametrize(
    "given", [b"", b"\n", b"abc123", b"password", b"thank you", b"0" * 12, b"\xff" * 9, b"ab1" * 30_000], ids=len
)
def test_what_is_no_secret_is_refused(given):
    with pytest.raises(UsageError):
        secret.checked(given)


def test_nothing_changes_without_a_yes_or_with_a_text_that_is_everywhere(hermes, target):
    add_session(hermes, "chat", 1, texts=[KEY, *["on 2026-12-01"] * 101])
    before = hermes.sql("SELECT * FROM messages")
    assert "Would erase" in piped(KEY, "--dry-run")
    assert "--yes" in piped(KEY, expect=2)
    assert "hits 101 values" in piped("2026-12-01", "--yes", expect=2)
    assert "exactly as it was stored" in piped(f"{KEY}x", "--yes", expect=2)
    assert "shell's history" in piped("", KEY, "--yes", expect=2)
    maintd("forget", "--text", "--session", "chat", "--yes", expect=2)
    maintd("forget", "--yes", expect=2)
    assert hermes.sql("SELECT * FROM messages") == before


def test_a_terminal_does_not_show_what_is_typed(hermes, target):
    add_session(hermes, "chat", 1, texts=[KEY])
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*MAINTD, "forget", "--text"], start_new_session=True, **streams) as process:
        os.close(theirs)
        seen = b""
        for prompt, answer in ((b"not shown): ", KEY), (b"[y/N]", "y"), (b"Erased", "")):
            while prompt not in seen:
                seen += os.read(ours, 4096)
            os.write(ours, f"{answer}\n".encode())
    os.close(ours)
    assert process.returncode == 0 and b"zqxj" not in seen
    assert hermes.sql("SELECT content FROM messages") == [(MARKER,)]


def test_it_can_be_run_again_after_a_kill_and_keeps_its_marker(target, tmp_path):
    with App(target.path) as app:
        add_session(app, "chat", 1, texts=[f"use {KEY}"])
    points.capture(target)
    managed.run(target, "backup")
    before = everything(target, read=as_erased)
    for _ in kills("--text", typed=KEY):
        assert everything(target, read=as_erased) == before
    assert (traces(tmp_path), everything(target, read=every_row)) == ([], before)

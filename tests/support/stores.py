"""Building, damaging and judging Hermes stores."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.app import PROGRAMS, RELEASES, App, environment
from tests.support.programs.damage import KINDS

NEWER = "newer"
"""The shape of Hermes after its last release on PyPI: external-content indexes over views."""
LAYOUTS = (*RELEASES, NEWER)
DAMAGE_KINDS = tuple(KINDS)


def build(path, layout="0.19.0", sessions=150, messages=1200, seed=1):
    """180 days of history, ending an hour ago."""
    command = [sys.executable, PROGRAMS / "make_store.py", path]
    command += [f"--sessions={sessions}", f"--messages={messages}", f"--seed={seed}"]
    if layout == NEWER:
        command += ["--schema", Path(__file__).with_name("hermes_newer.sql")]
    subprocess.run(
        command, check=True, capture_output=True, env=environment(RELEASES[-1] if layout == NEWER else layout)
    )
    return path


def copy_of_cached(cache, path, layout, sessions, messages):
    original = cache / f"{layout}-{sessions}-{messages}.db"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not original.exists():
            build(original, layout, sessions, messages)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, path)
    return path


def damage(path, kind, seed=0):
    command = [sys.executable, PROGRAMS / "damage.py", kind, path, f"--seed={seed}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def contents(path):
    """The rows of every table but the search indexes, with their rowids where they have them."""
    with App(path) as app:
        tables = app.sql("SELECT name, wr FROM pragma_table_list WHERE schema = 'main' AND type = 'table'")
        return {
            name: app.sql(f'SELECT {"" if without_rowid else "_rowid_, "}* FROM "{name}" ORDER BY 1')
            for name, without_rowid in tables
            if name not in ("sqlite_schema", "sqlite_master", "sqlite_sequence")
        } | {name: app.sql(f"SELECT * FROM {name} ORDER BY 1") for name, _ in tables if name == "sqlite_sequence"}


def definitions(path):
    with App(path) as app:
        return sorted(app.sql("SELECT type, name, tbl_name, ifnull(sql, '') FROM sqlite_master"))


INLINE_TEXT = "ifnull(content, '') || ' ' || ifnull(tool_name, '') || ' ' || ifnull(tool_calls, '')"


def assert_sound(path):
    """By the application's SQLite: intact, each index in step with its source, writable, and nothing of ours left."""
    with App(path) as app:
        assert app.sql("PRAGMA integrity_check") == [("ok",)]
        assert app.sql("SELECT name FROM sqlite_master WHERE name LIKE '%maintd%'") == []
        for index in ("messages_fts", "messages_fts_trigram"):
            app.sql(f"INSERT INTO {index} ({index}, rank) VALUES ('integrity-check', 1)")
            triggers = [f"{index}_{event}" for event in ("insert", "update", "delete")]
            assert app.value("SELECT count(*) FROM sqlite_master WHERE name IN (?, ?, ?)", *triggers) == 3
            if app.sql("SELECT 1 FROM sqlite_master WHERE name = ?", f"{index}_content"):
                source, copy = f"SELECT id, {INLINE_TEXT} FROM messages", f"SELECT * FROM {index}_content"
                assert app.value(f"SELECT count(*) FROM ({source} EXCEPT {copy})") == 0
                assert app.value(f"SELECT count(*) FROM ({copy} EXCEPT {source})") == 0
        app.script("""
            BEGIN;
            INSERT INTO sessions (id, source, started_at) VALUES ('judge', 'cli', 1);
            INSERT INTO messages (session_id, role, content, timestamp) VALUES ('judge', 'user', 'a judgeword b', 1);
            SAVEPOINT flush;
        """)
        for index in ("messages_fts", "messages_fts_trigram"):
            assert app.value(f"SELECT count(*) FROM {index}('judgeword')") == 1
        app.sql("ROLLBACK")

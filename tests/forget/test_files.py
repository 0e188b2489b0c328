"""`maintd forget` in snapshots, and in the saved copies of the application's other files."""

from dataclasses import replace

import pytest

from tests.forget.kit import KEY, MARKER, SECRET, forget, forget_text, traces
from tests.support import copies, managed
from tests.support.app import App, script, sql
from tests.support.cli import maintd
from tests.support.managed import add_session

SAID = "the door of the shed opens with 4471"


@pytest.fixture
def folder(target):
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[f"use {KEY}", SAID])
        add_session(app, "keep", 1)
    for name in ("memories", "sessions"):
        (target.path.parent / name).mkdir()
    return target.path.parent


def test_a_secret_leaves_each_saved_file_and_those_in_use_are_named(target, folder, tmp_path):
    memory, keys, board = folder / "memories" / "MEMORY.md", folder / ".env", folder / "kanban.db"
    (folder / "memories" / f"{KEY[:-3]}.md").write_text("a name")
    memory.write_text("." * (2**20 - 5) + f"{KEY}.")
    keys.write_text(f"API_KEY={KEY}\n")
    script(board, f"PRAGMA journal_mode=WAL; CREATE TABLE cards (a); INSERT INTO cards VALUES ('{'.' * 4050}{KEY}')")
    maintd("snapshot", "before")
    maintd("restore", "--file", "memories/MEMORY.md", "--yes")
    memory.write_text(f"later {KEY}")
    maintd("restore", "--file", "memories/MEMORY.md", "--yes")  # which keeps what it replaces
    memory.unlink()
    board.unlink()
    (folder / "memories" / f"{KEY[:-3]}.md").unlink()

    assert f"{keys} (which the next backup saves again)" in forget_text(target, KEY[:-3]).summary
    assert traces(tmp_path) == [keys]
    maintd("backups", "verify")
    maintd("restore", "--file", "memories/MEMORY.md", "--file", "kanban.db", "--yes")
    assert memory.read_text().strip(".") == f"{MARKER[:-3]}/cd"
    assert sql(board, "SELECT ltrim(a, '.') FROM cards") == [(f"{MARKER[:-3]}/cd",)]

    managed.run(target, "backup")
    keys.unlink()
    maintd("restore", "--file", ".env", "--yes")
    assert keys.read_text() == f"API_KEY={KEY}\n"


def test_a_conversations_files_leave_the_packs_and_the_lists(target, folder, tmp_path):
    target = replace(target, files=("sessions/", "old.db"))
    (folder / "sessions" / "leak.jsonl").write_text(SECRET)
    (folder / "sessions" / "keep.jsonl").write_text("hello")
    sql(target.path, "VACUUM INTO ?", str(folder / "old.db"))
    managed.run(target, "backup")
    (folder / "old.db").unlink()
    (folder / "sessions" / "keep.jsonl").unlink()
    forget(target)
    assert traces(tmp_path) == []
    maintd("restore", "--file", "sessions", "--file", "old.db", "--yes")
    assert [file.name for file in (folder / "sessions").iterdir()] == ["keep.jsonl"]
    assert sql(folder / "old.db", "SELECT id FROM sessions") == [("keep",)]


def test_a_memory_that_the_application_keeps_is_named(target, folder):
    (folder / "memories" / "MEMORY.md").write_text(SAID)
    managed.run(target, "backup")
    assert "MEMORY.md with its saved copies" in forget(target).summary


def test_a_memory_that_only_a_copy_has_is_left_undone(target, folder):
    (memory := folder / "memories" / "MEMORY.md").write_text(SAID)
    managed.run(target, "backup")
    memory.write_text("nothing")
    ((name, why),) = forget(target, expect=1).figures["left"].items()
    assert name == str(copies.backups(target, "content")[0].path) and "memories/MEMORY.md" in why
    forget_text(target, SAID)
    maintd("restore", "--file", "memories/MEMORY.md", "--yes")
    assert memory.read_text().startswith("FORGOTTEN1")

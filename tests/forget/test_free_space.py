"""Beside an application that would notice a VACUUM, and that leaves what it deletes in the file."""

from dataclasses import replace

import pytest

from maintd.config.settings import VacuumSettings
from maintd.forget import free_space
from tests.forget.kit import KEY, LONG, forget, forget_text, traces
from tests.support import managed, points, stores
from tests.support.app import App
from tests.support.managed import add_message, add_session

ODD = """
    CREATE TABLE loose (a REAL, b TEXT, c UNIQUE ON CONFLICT IGNORE);
    INSERT INTO loose (rowid, a, b, c) VALUES (7, 1, '007', x'ff'), (-3, 1e300, CAST(x'80' AS TEXT), 1.0);
    CREATE TABLE counted (id INTEGER PRIMARY KEY AUTOINCREMENT);
    INSERT INTO counted VALUES (1), (9); DELETE FROM counted WHERE id = 9;
"""
AS_STORED = """
    SELECT loose.rowid, quote(a), hex(b), typeof(b), quote(c), seq FROM loose JOIN sqlite_sequence ON name = 'counted'
"""


@pytest.mark.parametrize("is_small", [True, False], ids=["small", "searched"])
@pytest.mark.parametrize(
    ("layout", "mode"), [("0.19.0", "NONE"), (stores.NEWER, "NONE"), (stores.NEWER, "INCREMENTAL")]
)
def test_nothing_is_left_and_the_schema_keeps_its_version(
    make_store, make_target, tmp_path, monkeypatch, layout, mode, is_small
):
    if not is_small:
        monkeypatch.setattr(free_space, "SMALL_BYTES", 0)
    target = make_target(make_store(layout, sessions=0, messages=0))
    with App(target.path) as app:
        app.script(f"PRAGMA auto_vacuum={mode}; VACUUM; PRAGMA secure_delete=OFF; {ODD}")
        add_session(app, "leak", 1, texts=[LONG[:700], LONG, LONG[:90]])
        add_session(app, "keep", 1, texts=[f"message {number} " * 30 for number in range(40)])
        app.sql("UPDATE messages SET content = content || ' and more' WHERE session_id = 'leak'")
        app.script(f"CREATE TABLE t (x); INSERT INTO t VALUES ('{'x' * 9000}{LONG}'); DROP TABLE t")

        def state():
            messages = app.sql("SELECT * FROM messages WHERE session_id = 'keep'")
            return app.value("PRAGMA schema_version"), stores.definitions(target.path), app.sql(AS_STORED), messages

        before = state()
        points.capture(target)
        forget(target)
        assert (traces(tmp_path), state()) == ([], before)
        add_message(app, "keep", "goes on")
        points.capture(target)
        managed.run(target, "backup")
    stores.assert_sound(target.path)


def test_a_search_spares_the_application_the_wait_where_nothing_is_left(hermes, target, tmp_path, monkeypatch):
    monkeypatch.setattr(free_space, "SMALL_BYTES", 0)
    hermes.sql("PRAGMA secure_delete=ON")
    add_session(hermes, "chat", 1, texts=[f"use {KEY}"])
    forget_text(replace(target, vacuum=VacuumSettings(max_stall_s=0)))
    assert traces(tmp_path) == []


def test_a_second_run_does_not_take_a_search_without_the_text_for_proof(hermes, target, tmp_path, monkeypatch):
    monkeypatch.setattr(free_space, "SMALL_BYTES", 0)
    hermes.sql("PRAGMA secure_delete=OFF")
    add_session(hermes, "leak", 1, texts=[LONG[:700], LONG[:700]])
    add_session(hermes, "keep", 1, texts=["-" * 900] * 9)  # the first page is split, and keeps its old rows
    impatient = replace(target, vacuum=VacuumSettings(max_stall_s=0))
    for _ in range(2):
        assert list(forget(impatient, expect=75).figures["left"]) == ["the database's free space"]
    forget(target)
    assert traces(tmp_path) == []
    forget(impatient)

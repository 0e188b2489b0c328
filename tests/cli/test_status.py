from datetime import timedelta

import pytest
from freezegun import freeze_time
from time_machine import travel

from maintd import config, report
from maintd.base.clock import now
from maintd.daemon import installation, overview, protection
from maintd.daemon.presence import Presence
from maintd.model import Status
from tests.support import app, managed, runs, stores, wounds
from tests.support.cli import maintd


def status(expect):
    (database,) = maintd("status", "--json", expect=expect).json["databases"]
    return database, [problem["kind"] for problem in database["problems"]]


def test_status_follows_a_store_from_new_to_damaged_to_lost(store):
    database, kinds = status(3)
    assert (database["health"], kinds) == (None, ["backup_overdue"])

    maintd("run-now", "backup")
    maintd("check", "--quick")
    database, kinds = status(0)
    assert database["health"] == "healthy" and database["last_backup_at"] and database["last_run"]["command"] == "run"

    stores.damage(store, "fts-stale-idx")
    maintd("check", expect=3)
    shown = maintd("status", expect=3).out
    assert "damaged" in shown and f"maintd repair --db {store}" in shown and len(shown.splitlines()) <= 24

    store.unlink()
    assert "missing" in status(3)[1]
    assert not store.exists()


def test_status_shows_the_trend_and_what_is_deferred(home, configure):
    configure("schedule = { backup = 'never', maintain = 'never' }\ndatabase = [{ path = '~/a.db' }]")
    (target,) = config.load().targets
    target.path.write_bytes(b"x" * 1000)
    with freeze_time(now() - timedelta(days=7)):
        report.publish(target, runs.run(runs.job("vacuum", Status.DEFERRED, summary="Would stall [too] long.")))
    target.path.write_bytes(b"x" * 3000)
    shown = maintd("status", expect=3).out
    assert (
        "There is no backup" in shown
        and "3.0 kB, up 2.0 kB since 7 days ago" in shown
        and "vacuum: Would stall [too] long." in shown
    )


def test_many_databases_get_a_line_each(home, configure):
    entries = "".join(f"[[database]]\npath = '~/{number}.db'\n" for number in range(12))
    configure("schedule = { backup = 'never', maintain = 'never' }\n" + entries)
    for number in range(12):
        app.script(home / f"{number}.db", "CREATE TABLE t (x)")
    for target in config.load().targets:
        managed.run(target, "backup")
    lines = maintd("status").out.splitlines()
    assert 12 < len(lines) <= 24 and "off-site" in lines[3]
    assert lines[0] == "0 of 12 protected, 12 backed up but not watched, 0 of 12 off-site, no alerts set."
    assert "does not exist" in maintd("status", "--db", home / "typo.db", expect=2).err


def test_history_lists_runs_and_shows_one_in_full(home):
    first, second = runs.run(runs.job("prune", sessions_pruned=17)), runs.run(runs.job("fts", Status.FAILED))
    report.publish(config.load().target_for(home / "a.db"), first)
    report.publish(config.load().target_for(home / "b.db"), second)

    def listed(*arguments):
        return [run["run_id"] for run in maintd("history", *arguments, "--json").json["runs"]]

    assert listed() == [second.run_id, first.run_id]
    assert listed("--db", home / "a.db") == [first.run_id]
    assert listed("last") == [second.run_id]
    assert "fts failed" in maintd("history").out
    assert "sessions_pruned  17" in maintd("history", first.run_id[:8]).out
    assert "maintd history" in maintd("history", "zz", expect=2).err


def test_the_picture_shows_the_copies_and_marks_a_sudden_drop(tmp_path, configure):
    path = tmp_path / "app.db"
    configure(f"database = [{{ path = '{path}' }}]")
    app.script(path, wounds.notes(400))
    (target,) = config.load().targets
    for days, kept in ((20, 400), (10, 400), (0, 30)):
        with travel(now() - timedelta(days=days)):
            app.sql(path, "DELETE FROM notes WHERE id > ?", kept)
            managed.run(target, "backup")
    lines = maintd("status", expect=3).out.splitlines()
    drawn = {words[0]: words[1] for words in map(str.split, lines) if len(words) > 1}
    assert [at for at, mark in enumerate(drawn["here"]) if mark == "o"] in ([0, 19, 39], [0, 20, 39])
    assert drawn["rows"] == "█" * 39 + "!" and drawn["elsewhere"] == "nothing:"
    assert all(len(line) <= 80 for line in lines if str(tmp_path) not in line)
    reach = status(3)[0]["reach"]
    assert [(drop["before"], drop["after"]) for drop in reach["drops"]] == [(400, 30)] and len(reach["backups"]) == 3


@pytest.mark.parametrize(
    ("has_unit", "lingers", "daemon", "said"),
    [
        (False, False, "none", None),
        (True, True, "watching", None),
        (False, False, "elsewhere", "does not manage"),
        (True, True, "none", "is not running"),
        (True, False, "watching", "log out"),
    ],
)
def test_a_database_that_nobody_watches(home, configure, monkeypatch, has_unit, lingers, daemon, said):
    configure("database = [{ path = '~/a.db' }]")
    app.script(home / "a.db", "CREATE TABLE t (x)")
    (target,) = config.load().targets
    managed.run(target, "backup")
    monkeypatch.setattr(installation, "lingers", lambda: lingers)
    if has_unit:
        unit_file = installation.Manager(system=False).unit_file
        unit_file.parent.mkdir(parents=True)
        unit_file.touch()
    keys = [target.key] if daemon == "watching" else []
    seen = overview.gather(target, Presence() if daemon == "none" else Presence(True, 1, now(), keys))
    assert [said in problem.title for problem in seen.problems] == ([True] if said else [])
    assert protection.verdict([seen]).startswith("1 of 1 protected") is (daemon == "watching" and not said)
    assert [item.check for item in protection.advice(target, seen) if item.level == "problem"] == ["daemon"] * bool(
        said
    )


def test_a_stop_command_that_came_after_the_unit(home, configure):
    app.script(home / "a.db", "CREATE TABLE t (x)")
    unit_file = installation.Manager(system=False).unit_file
    unit_file.parent.mkdir(parents=True)

    def kinds_once_installed():
        unit_file.write_text(installation.unit_for(installed_under, None, name_the_file=False).text())
        return [problem.kind for problem in overview.gather(config.load().targets[0], Presence()).problems]

    installed_under = config.load()
    configure("database = [{ path = '~/a.db', stop_command = ['true'], start_command = ['true'] }]")
    assert "unit_outdated" in kinds_once_installed()
    installed_under = config.load()
    assert "unit_outdated" not in kinds_once_installed()

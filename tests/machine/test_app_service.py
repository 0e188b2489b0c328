"""Stopping the application for a restore: through a real systemd of the test's own, and through commands."""

import json
import sys

import pytest

from maintd import app_service, state
from maintd.base.clock import now
from maintd.doctor import service
from maintd.report import history
from maintd.report.problems import find
from maintd.restore import store as restoring
from tests.support import app, managed
from tests.support.app import App
from tests.support.cli import MAINTD
from tests.support.daemon import wait_for
from tests.support.situations import more_notes
from tests.support.systemd import HOME, Systemd

COUNT = "SELECT count(*) FROM notes"
NEVER_READY = """
import signal, sqlite3, sys, time
def drain(*_):
    time.sleep(1.5)
    sys.exit()
signal.signal(signal.SIGTERM, drain)
db = sqlite3.connect(sys.argv[1])
db.execute("SELECT * FROM notes").fetchall()
print("holding", file=open(sys.argv[2], "a"), flush=True)
time.sleep(600)
"""
IMPATIENT = "import maintd.app_service as s, runpy; s.TIMEOUT_S = 1; runpy.run_module('maintd', run_name='__main__')"


def restore(target, expect=0):
    return managed.attend(target, lambda visit: restoring.restore(visit, None, None, yes=True), expect=expect)


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_a_unit_that_is_still_starting_and_slow_to_stop(notes):
    db, log, config = f"{HOME}/app.db", f"{HOME}/log", f"{HOME}/c.toml"
    with Systemd() as systemd:

        def configure(unit):
            systemd.write(config, f'discover = false\n[[database]]\npath = "{db}"\nservice = "{unit}"'.encode())

        def advice(unit):
            configure(unit)
            said = json.loads(systemd.run(*MAINTD, "doctor", "--json", "--config", config, check=False).stdout)
            (found,) = [item for item in said["runs"][0]["jobs"][0]["figures"]["advice"] if item["check"] == "service"]
            return found["level"]

        systemd.write(db, notes.read_bytes())
        systemd.write(log, b"")
        systemd.write(f"{HOME}/app.py", NEVER_READY.encode())
        for name, command in (("app", f"{sys.executable} {HOME}/app.py {db} {log}"), ("other", "/bin/true")):
            text = f"[Service]\nType=notify\nExecStart={command}\n"
            systemd.write(f"{HOME}/.config/systemd/user/{name}.service", text.encode())
        systemd.run("systemctl", "--user", "daemon-reload")
        systemd.run("systemctl", "--user", "start", "--no-block", "app")
        wait_for(systemd.outside(log).read_text)
        assert systemd.run("systemctl", "--user", "is-active", "app", check=False).stdout == "activating\n"
        assert [advice(unit) for unit in ("ap", "other", "app")] == ["problem", "warning", "ok"]

        systemd.run(*MAINTD, "run-now", "backup", "--config", config)
        systemd.run(sys.executable, "-c", IMPATIENT, "restore", "--yes", "--config", config)
        wait_for(lambda: systemd.outside(log).read_text().count("holding") == 2)


@pytest.fixture
def commands(tmp_path):
    """Settings whose commands leave a trace. The one that stops the application runs the code that it is given."""
    trace = tmp_path / "trace of $HOME; commands"
    note = "import os, sys; print(sys.argv[2], file=open(sys.argv[1], 'a')); exec(sys.argv[3])"

    def make(on_stop):
        return {
            "stop_command": (sys.executable, "-c", note, str(trace), "stop", on_stop),
            "start_command": (sys.executable, "-c", note, str(trace), "start", ""),
        }

    make.trace = lambda: trace.read_text().split()
    return make


def test_the_commands_stop_the_application_for_a_restore_and_start_it_again(notes, make_target, commands):
    managed.run(make_target(notes), "backup")
    with App(notes) as holder:
        holder.script(more_notes(1))
        target = make_target(notes, **commands(f"os.kill({holder.pid}, 15)"))
        assert app_service.can_stop(target)
        restore(target)
    assert (commands.trace(), app.value(notes, COUNT), state.load(target).stopped_service) == (
        ["stop", "start"],
        500,
        None,
    )


def test_nothing_is_restored_if_the_stop_command_fails(notes, make_target, commands):
    managed.run(make_target(notes), "backup")
    app.script(notes, more_notes(1))
    assert "exit code 7" in restore(make_target(notes, **commands("sys.exit(7)")), expect=1).summary
    assert (commands.trace(), app.value(notes, COUNT)) == (["stop", "start"], 501)


def test_an_application_that_does_not_start_again_fails_the_run_and_stays_in_status(notes, make_target, tmp_path):
    mended = tmp_path / "mended"
    target = make_target(notes, stop_command=("true",), start_command=("test", "-e", str(mended)))

    def problems():
        return [problem.detail for problem in find(target, history.db_status(target), now()) if problem.job == "start"]

    managed.run(target, "backup")
    assert restore(target, expect=1).status == "ok"
    managed.check(target, quick=True)
    (problem,) = problems()
    assert "start_command" in problem
    mended.touch()
    managed.check(target, quick=True)
    assert problems() == []


def test_the_doctor_finds_a_missing_command_and_a_missing_systemd(notes, make_target, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    (missing,) = service.of_service(make_target(notes, stop_command=("dokcer",), start_command=(sys.executable,)))
    (unreachable,) = service.of_service(make_target(notes, service="app"))
    assert (missing.level, "dokcer" in missing.finding) == ("problem", True)
    assert (unreachable.level, "cannot be reached" in unreachable.finding) == ("problem", True)

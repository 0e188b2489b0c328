"""A daemon of the last release goes on working when the package is upgraded under it, and so does what it stored."""

import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support import app, stores, tools
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for
from tests.support.references import ROOT

RELEASE = "a88d04a"


@pytest.fixture
def installed(tmp_path):
    """A folder for PYTHONPATH with the released package in it."""
    packed = subprocess.run(["git", "archive", RELEASE, "maintd"], cwd=ROOT, capture_output=True)
    if packed.returncode:
        tools.unavailable(f"this checkout lacks the commit {RELEASE}")
    folder = tmp_path / "site"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    return folder


def released(installed, *args):
    done = subprocess.run([sys.executable, "-m", "maintd", *args], cwd=installed, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_running_daemon_repairs_with_the_new_code(installed, store, configure):
    configure('schedule.probe = "200ms"')
    old = {"environment": {"PYTHONPATH": str(installed)}, "program": [sys.executable, "-P", "-m", "maintd"]}
    with Daemon(**old) as daemon:
        daemon.wait_for("run.finished", command="run", exit_code=0)
        wait_for(lambda: not psutil.Process(daemon.pid).children())  # a run in progress would import from both
        shutil.rmtree(installed / "maintd")
        shutil.copytree(ROOT / "maintd", installed / "maintd")
        app.sql(store, "UPDATE messages_fts_data SET block = x'ffffffffffffffffffff' WHERE id = 10")
        daemon.wait_for("job.finished", job="repair", status="ok")
        daemon.wait_for("run.finished", command="repair", exit_code=0)
    assert not [line for line in daemon.lines if "crashed" in line or "unreadable" in line or ".reset" in line]
    stores.assert_sound(store)


def test_backups_archives_raw_copies_undo_and_history_open(installed, store):
    whole = stores.contents(store)["messages"]
    released(installed, "run-now")
    pruned = stores.contents(store)["messages"]
    released(installed, "restore", "--yes")

    assert [run["command"] for run in maintd("history", "--json").json["runs"]] == ["restore", "run"]
    maintd("backups", "verify")
    maintd("undo", "--yes")
    assert stores.contents(store)["messages"] == pruned != whole
    session = maintd("archive", "list", "--json").json["entries"][0]
    maintd("restore", "--session", session["id"])
    assert len(stores.contents(store)["messages"]) == len(pruned) + session["rows"]
    maintd("restore", "--yes")
    assert stores.contents(store)["messages"] == whole
    stores.assert_sound(store)

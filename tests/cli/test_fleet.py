"""`status --from`: what machines that share a remote say of themselves there."""

import socket
from dataclasses import replace
from datetime import timedelta

import pytest

from maintd.base.clock import now
from maintd.cli import fleet
from maintd.config.settings import Access, BackupSettings, Schedule
from maintd.control import Control
from maintd.jobs import reporting
from maintd.restore import new_machine
from tests.support import app, managed, remotes
from tests.support.cli import maintd
from tests.support.daemon import Daemon, wait_for


@pytest.fixture
def remote(tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    return tmp_path / "far"


@pytest.fixture
def machine(remote, tmp_path, make_target, monkeypatch):
    def machine(host, keys=(), **sections):
        (tmp_path / host).mkdir()
        app.script(path := tmp_path / host / "app.db", "CREATE TABLE note (text); INSERT INTO note VALUES (1)")
        target = make_target(path, backup=BackupSettings(offsite=str(remote), encrypt_to=keys), **sections)
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        managed.run(target := replace(target, name=f"{host}-app"), "backup")
        return target

    return machine


def lines(remote, *options, expect=0):
    found = maintd("status", "--from", remote, *options, "--json", expect=expect).json["databases"]
    return {line["database"]: line for line in found}


def reports(remote):
    found = new_machine.repositories(str(remote), Access(), Control())
    return found, new_machine.small_files(found, reporting.FILE, Access(), Control())


def test_a_problem_is_seen_with_the_key_until_it_is_over(machine, remote, tmp_path):
    machine("attic")
    cellar = machine("cellar", (remotes.age_key(key := tmp_path / "key"),))
    sound = cellar.path.read_bytes()
    cellar.path.write_bytes(b"")
    managed.run(cellar, "backup", expect=3)
    assert [(line["machine"], line["encrypted"]) for line in lines(remote).values()] == [(None, True), ("attic", False)]
    seen = lines(remote, "--identity", key, expect=3)
    assert (seen["attic-app"]["problems"], seen["cellar-app"]["problems"][0]["kind"]) == ([], "damage")
    cellar.path.write_bytes(sound)
    managed.run(cellar, "backup", full_check=True)
    assert maintd("status", "--from", remote, "--identity", key).out.count("no problems") == 2


def test_silence_is_judged_by_the_machines_own_schedule(machine, remote, monkeypatch):
    machine("daily")
    machine("weekly", schedule=Schedule(backup=None))
    found, data = reports(remote)
    for days, silent in ((1, [False, False]), (2, [True, False]), (8, [True, True])):
        monkeypatch.setattr(fleet, "now", lambda days=days: now() + timedelta(days=days))
        assert [fleet._heard(one, found, said).silent for one, said in zip(found, data, strict=True)] == silent


def test_the_daemon_reports_damage_at_once_and_remove_signs_off(remote, home, configure):
    def problems():
        report = next(remote.glob("*/report.json"), None)
        said = report and reporting.decode(report.read_bytes())
        return said and [problem.kind for problem in said.problems]

    app.script(path := home / "app.db", "CREATE TABLE note (text); INSERT INTO note VALUES (1)")
    schedule = 'schedule = { probe = "200ms", capture = "100ms" }'
    configure(f'{schedule}\nbackup.offsite = "{remote}"\n[[database]]\npath = "{path}"\nupkeep = false')
    with Daemon() as daemon:
        daemon.wait_for("job.finished", job="offsite")
        path.write_bytes(b"")
        wait_for(lambda: "damage" in (problems() or ()), 30)
    maintd("remove", "app", "--yes")
    assert "removed" in maintd("status", "--from", remote).out

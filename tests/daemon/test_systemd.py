"""The units, and `install` under a real systemd of the test's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maintd import config
from maintd.daemon import installation
from maintd.daemon.unit import Unit
from tests.support import app, cli, remotes, tools
from tests.support.cli import MAINTD
from tests.support.daemon import Daemon, wait_for
from tests.support.systemd import HOME, Systemd

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")


@pytest.mark.parametrize(("account", "worst_score"), [(None, 70), ("daemon", 50)])
def test_systemd_analyze_accepts_the_units(home, account, worst_score):
    analyze = [tools.require("systemd-analyze"), *([] if account else ["--user"])]
    program = home / "my 100% tools" / "maintd"
    program.parent.mkdir()
    program.touch(0o755)
    (home / "run").mkdir()
    file = home / "maintd.service"
    file.write_text(Unit([str(program), "daemon", "--db", '/a "b"/$c;'], {"HERMES_HOME": "/x y/%z"}, account).text())
    file.chmod(0o644)
    done = subprocess.run([*analyze, "verify", "--recursive-errors=no", file], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    score = [*analyze, "security", "--offline=true", f"--threshold={worst_score}", file]
    assert subprocess.run(score, capture_output=True).returncode == 0


def test_the_unit_carries_what_decides_where_things_are(home):
    unit = installation.unit_for(config.load(None, [Path("a.db")]), "root", name_the_file=False)
    assert unit.command[-3:] == ["daemon", "--db", str(Path("a.db").resolve())]
    assert unit.environment["HERMES_HOME"] == os.environ["HERMES_HOME"]
    assert unit.environment["XDG_DATA_HOME"] == os.environ["XDG_DATA_HOME"]
    assert "ProtectSystem=full" not in unit.text() and "\nNoNewPrivileges=yes" in unit.text()
    assert "User=root\n" in unit.text() and "CapabilityBoundingSet" not in unit.text()


def test_the_users_commands_run_as_in_their_shell(home, configure, monkeypatch):
    (home / "my-stop").touch(0o755)
    monkeypatch.setenv("PATH", f"{home}:/usr/bin")
    configure("[[database]]\npath = 'a.db'\nstop_command = ['my-stop']\nstart_command = ['true']")
    unit = installation.unit_for(config.load(), None, name_the_file=False)
    assert "\nKillMode=process" in unit.text() and "NoNewPrivileges" not in unit.text()
    assert unit.environment["PATH"].startswith(f"{home}:")


@pytest.mark.parametrize(("place", "kept"), [("cloud:bucket", True), ("/mnt/usb", False)])
def test_the_service_gets_what_a_remote_takes_from_the_shell(configure, monkeypatch, place, kept):
    names = ("AWS_ACCESS_KEY_ID", "https_proxy", "SSH_AUTH_SOCK")
    for name in names:
        monkeypatch.setenv(name, "x")
    configure(f"backup.offsite = '{place}'")
    assert [name in installation.variables_for(config.load()) for name in names] == [kept] * 3


def test_install_refuses_a_bad_url_and_waits_for_the_copy_off_site(home, tmp_path, configure, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (home / "bin").mkdir()
    for name in ("systemctl", "loginctl"):
        (home / "bin" / name).symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    app.script(home / "a.db", "CREATE TABLE t (x)")
    configure("alerts.urls = ['nonsense://x']")
    assert "Apprise" in cli.maintd("install", expect=2).err
    configure(listed := "database = [{ path = '~/a.db' }]")
    cli.maintd("run-now", "backup")
    configure(f"backup.offsite = '{tmp_path / 'far'}'\n{listed}")
    with Daemon():
        assert "1 of 1 off-site" in cli.maintd("install", "--json", expect=None).json["verdict"]


def test_install_reload_watchdog_and_uninstall(store):
    folder, units, log = f"{HOME}/my 100% $tuff", f"{HOME}/.config/systemd/user", f"{HOME}/log"
    options = ["--config", f"{folder}/c.toml", "--db", f"{folder}/state.db"]
    secret = 'http://127.0.0.1:9/a$b"c\\d'
    with Systemd() as systemd:

        def maintd(*arguments, expect=0):
            done = systemd.run(f"BEAT={secret}", *MAINTD, *arguments, check=False)
            assert done.returncode == expect, done.stdout + done.stderr
            return done.stdout

        def logged(event):
            return [
                line for line in systemd.outside(log).read_text().splitlines() if json.loads(line)["event"] == event
            ]

        def override(text):
            drop_in = f"[Service]\nStandardOutput=append:{log}\nStandardError=inherit\nRestartSec=0\n{text}"
            systemd.write(f"{units}/maintd.service.d/test.conf", drop_in.encode())

        systemd.write(f"{folder}/state.db", store.read_bytes())
        systemd.write(f"{folder}/c.toml", b"alerts.heartbeat_url = '$BEAT'")
        override("")
        unit_file = systemd.outside(f"{units}/maintd.service")
        printed = maintd("install", "--dry-run", *options)
        assert not unit_file.exists()

        said = maintd("install", *options, expect=1)  # there is no logind to turn lingering on
        assert unit_file.read_text() == printed and "127.0.0.1" not in printed + said
        assert "enable-linger" in said and "session" in said
        state = [systemd.show(name) for name in ("ActiveState", "UnitFileState", "StatusText")]
        assert state == ["active", "enabled", "Managing 1 database"]
        environment = systemd.run("cat", f"/proc/{systemd.show('MainPID')}/environ").stdout
        assert f"BEAT={secret}" in environment.split("\0")
        wait_for(lambda: logged("run.finished"))
        (seen,) = json.loads(maintd("status", "--json", *options, expect=3))["databases"]
        assert seen["last_backup_at"] and [problem["job"] for problem in seen["problems"]] == ["linger"]

        systemd.run("systemctl", "--user", "reload", "maintd")
        wait_for(lambda: logged("config.reloaded"))

        override("WatchdogSec=4\nWatchdogSignal=SIGKILL")
        hermes_settings = systemd.outside(f"{folder}/config.yaml")
        assert "mcp --register" in said and not hermes_settings.exists()
        maintd("install", "--recall", *options, expect=1)
        assert "mcp_servers" in hermes_settings.read_text()
        pid, pings = systemd.show("MainPID"), set()
        wait_for(lambda: pings.add(systemd.show("WatchdogTimestampMonotonic")) or len(pings) > 6)
        assert systemd.show("MainPID") == pid
        systemd.run("bash", "-c", f"kill -STOP {pid}")
        wait_for(lambda: systemd.show("NRestarts") == "1" and systemd.show("ActiveState") == "active")

        maintd("uninstall")
        assert not unit_file.exists() and systemd.show("ActiveState") == "inactive"
        assert len(logged("daemon.stopped")) == 2
        assert list(systemd.outside(f"{HOME}/.local/share/maintd").rglob("*.zst"))

"""From the README alone: install, see the status, break the store, be told, see it healed, lose everything, restore."""

import json
import sys

from tests.support import remotes, stores
from tests.support.app import PROGRAMS
from tests.support.cli import MAINTD
from tests.support.daemon import wait_for
from tests.support.remotes import SECRET, s3_address
from tests.support.systemd import HOME, Systemd

STORE, ELSEWHERE = f"{HOME}/.hermes/state.db", "/run/u/elsewhere"
REMOTE, SHEET = s3_address(8002), f"{ELSEWHERE}/sheet.txt"
CONFIGURATION = """
schedule.probe = "1s"
alerts.urls = ["json://127.0.0.1:8001/"]
"""
PHONE = f"""
import sys
sys.path.insert(0, {str(PROGRAMS.parents[2])!r})
from tests.support.receiver import Receiver
import json, pathlib, time
with Receiver(8001) as receiver:
    while True:
        pathlib.Path("{ELSEWHERE}/new").write_text(json.dumps(receiver.alerts))
        pathlib.Path("{ELSEWHERE}/new").replace("{ELSEWHERE}/alerts")
        time.sleep(0.1)
"""
BREAK = f"""
import sqlite3
with sqlite3.connect({STORE!r}, timeout=30) as db:
    db.execute("DELETE FROM messages_fts_data WHERE id = 10")
"""


def test_the_whole_path(store, tmp_path):
    rclone = remotes.rclone_that_serves("s3")
    path = f"PATH={rclone.parent}:/usr/bin:/bin"
    with Systemd() as machine:

        def maintd(*arguments):
            return machine.run(path, *MAINTD, *arguments).stdout

        def alerts():
            return json.loads(machine.outside(f"{ELSEWHERE}/alerts").read_text())

        machine.start_loopback()
        machine.run("mkdir", "-p", f"{ELSEWHERE}/bucket")
        machine.spawn(sys.executable, "-c", PHONE)
        machine.spawn(rclone, "serve", "s3", ELSEWHERE, "--addr=127.0.0.1:8002", "--auth-key", f"tester,{SECRET}")
        machine.wait_for_servers(8001, 8002)
        machine.write(STORE, store.read_bytes())
        machine.write(f"{HOME}/.config/maintd/config.toml", CONFIGURATION.encode())
        maintd("config", "offsite", REMOTE, "--sheet", SHEET, "--yes")
        quiet = f"[Service]\nStandardOutput=append:{ELSEWHERE}/log\nStandardError=inherit\n"
        machine.write(f"{HOME}/.config/systemd/user/maintd.service.d/no-journal.conf", quiet.encode())
        log = machine.outside(f"{ELSEWHERE}/log").read_text

        machine.linger()
        assert "Would prune" in maintd("install")
        wait_for(lambda: '"offsite"' in maintd("history", "--json"), describe=log)
        assert "healthy" in maintd("status")
        assert list(machine.outside(f"{ELSEWHERE}/bucket").rglob("*.db.zst.age")), log()

        machine.run(sys.executable, "-c", BREAK)
        wait_for(lambda: any("repaired" in alert["title"].lower() for alert in alerts()), describe=log)
        assert "healthy" in maintd("status")
        told, healed = alerts()
        assert "damage" in told["title"].lower()
        assert "maintd repair" in told["message"]
        assert "rebuild_fts" in healed["message"]

        maintd("uninstall")
        machine.run("find", HOME, "-mindepth", "1", "-delete")
        maintd("restore", "--all", "--from", REMOTE, "--identity", SHEET, "--yes")
        (tmp_path / "restored.db").write_bytes(machine.outside(STORE).read_bytes())
    assert stores.contents(tmp_path / "restored.db") == stores.contents(store)
    stores.assert_sound(tmp_path / "restored.db")

"""The README's picture: what `status` really prints after a month of runs on a growing database."""

import os
import re
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from structlog.testing import capture_logs
from time_machine import travel

from maintd import cli, config, runner
from maintd.control import Control
from tests.support import tools
from tests.support.app import App
from tests.support.wounds import numbers

BLOCK = re.compile(r"(?s)(?<=```console\n\$ maintd status\n).*?(?=```)")
_TODAY = datetime(2026, 12, 27, 3, 47, tzinfo=UTC)
_DAYS_AGO = (28, 21, 14, 7, 2, 1, 0)


def draw():
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder).resolve()
        places = {name: str(home) for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")}
        places["XDG_DATA_HOME"] = str(home / ".local" / "share")
        places["HERMES_HOME"] = str(home / ".hermes")
        search = f"{tools.require('rclone').parent}{os.pathsep}{os.environ['PATH']}"
        with mock.patch.dict(os.environ, places, PATH=search), capture_logs():
            _live_through(home)
            with (
                travel(_TODAY + timedelta(seconds=4), tick=False),
                mock.patch("maintd.cli.output.PIPE_WIDTH", 80),
                mock.patch("maintd.report.log.setup"),
            ):
                shown = CliRunner().invoke(cli.group, ["status"], catch_exceptions=False).stdout
    return shown.partition("\n\n")[2].replace(str(home), "/home/me").rstrip() + "\n"


def _live_through(home):
    (home / "maintd").mkdir()
    (home / "maintd" / "config.toml").write_text(
        f'backup.offsite = "{home}/remote"\nbackup.keep_last = 3\n[[database]]\npath = "~/chats.db"'
    )
    with App(home / "chats.db") as application:
        application.script("PRAGMA journal_mode=WAL; CREATE TABLE messages (id INTEGER PRIMARY KEY, body)")
        (target,) = config.load().targets
        for days in _DAYS_AGO:
            with travel(_TODAY - timedelta(days=days), tick=False):
                application.sql(f"INSERT INTO messages (body) SELECT printf('%.300c', 'x') FROM {numbers(1200)}")
                runs = [runner.run(target, Control(), "capture")] if days <= 7 else []
                runs.append(runner.run_jobs(target, Control(), ["backup"], full_check=True))
                if not days:
                    runs.append(runner.run(target, Control(), "verify"))
                assert not any(run.exit_code for run in runs), runs

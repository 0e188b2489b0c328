"""What every command shares: errors, output, signals, prompts and completion."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from maintd import __version__
from tests.support.cli import MAINTD, maintd


def program(body):
    """The real command line, with one more command: `trial`."""
    source = f"""
import click, os, structlog, sys, time
from rich.text import Text
from maintd import cli
from maintd.cli.common import common_options
@click.command()
@common_options
def trial(invocation):
{textwrap.indent(textwrap.dedent(body), "    ")}
cli.COMMANDS["trial"] = "__main__:trial"
cli.main()
"""
    return [sys.executable, "-c", source, "trial"]


def in_terminal(command, typed=b""):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    os.write(ours, typed)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return process.wait(), shown.decode()


def test_version_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *MAINTD[1:], "--version"], capture_output=True, text=True
    )
    assert done.stdout == f"maintd {__version__}\n"
    assert [name for name in ("apsw", "rich", "structlog", "apscheduler") if name in done.stderr] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["stauts"], "Did you mean 'status'"), (["status", "--bogus"], "--bogus"), (["status"], "no database")],
)
def test_a_mistake_is_one_log_line_and_one_document(arguments, said):
    outcome = maintd(*arguments, "--json", expect=2)
    (line,) = outcome.logs
    assert said in line["message"] and said in outcome.json["error"]["cause"]
    assert outcome.json["error"]["next_step"] and outcome.json["exit_code"] == 2


def test_a_mistake_at_a_terminal_is_a_sentence():
    code, shown = in_terminal([*MAINTD, "status"])
    assert code == 2 and "error:" in shown and "maintd add" in shown and "{" not in shown


@pytest.mark.parametrize(
    ("body", "code", "said"),
    [
        ("open('/dev/full', 'wb', 0).write(b'x')", 1, "Free some space"),
        ("open('/no/such/file')", 2, "/no/such/file"),
        ("raise KeyError('private' + ' words')", 1, "unexpected KeyError"),
    ],
)
def test_no_traceback_and_no_row_text(body, code, said):
    done = subprocess.run(program(body), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "")
    assert said in json.loads(done.stderr)["message"] and "private words" not in done.stderr


def test_warnings_and_exceptions_are_json_lines_and_files_are_private():
    body = """
        import warnings
        warnings.warn("careful")
        structlog.contextvars.bind_contextvars(run_id="r1")
        structlog.get_logger().error("it.broke", exc_info=ValueError("private words"), mask=os.umask(0))
    """
    done = subprocess.run(program(body), capture_output=True, text=True)
    warning, error = map(json.loads, done.stderr.splitlines())
    assert "careful" in warning["message"] and "private words" not in done.stderr
    assert (error["run_id"], error["error"], error["mask"]) == ("r1", "ValueError", 0o077)


def test_text_stays_text():
    body = r"""
        text = "[bold]x[/] :smile: \x1b]0;title\x07 \x9b2J \udcff"
        invocation.emit({"text": text}, lambda console: (console.print(text), console.print(Text(text))))
    """
    code, shown = in_terminal(program(body))
    assert code == 0 and shown.count("[bold]x[/] :smile:") == 2 and not set(shown) & set("\x1b\x07\x9b")
    assert json.loads(subprocess.check_output([*program(body), "--json"]))["text"].endswith("\x9b2J \udcff")


def test_bars_and_questions_only_at_a_terminal():
    body = """
        invocation.control.step("copying [pages]", 10)
        invocation.control.advance(5)
        invocation.exit(0 if invocation.control.confirm("Go on?") else 2)
    """
    code, shown = in_terminal(program(body), b"y\n")
    assert code == 0 and "copying [pages]" in shown and "50%" in shown and "Go on?" in shown
    assert in_terminal(program(body), b"\n")[0] == 2
    piped = subprocess.run(program(body), input="y\n", capture_output=True, text=True)
    assert (piped.returncode, piped.stdout, piped.stderr) == (2, "", "")


@pytest.mark.parametrize(
    ("work", "number"),
    [
        ("control.sleep(600)", signal.SIGINT),
        # One endless statement: Python's own signal handlers would never get to run.
        ("open_memory().execute('WITH n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n')", 15),
    ],
    ids=["between slices", "by force"],
)
def test_a_signal_ends_the_work_with_75(work, number):
    body = f"""
        from maintd.sqlite.connection import open_memory
        control = invocation.control
        structlog.get_logger().info("working")
        {work}
    """
    process = subprocess.Popen([*program(body), "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stderr.readline()
    process.send_signal(number)
    out, _ = process.communicate(timeout=60)
    assert process.returncode == json.loads(out)["exit_code"] == 75


@pytest.mark.parametrize(
    ("typed", "offered"), [("sta", ["status"]), ("config sh", ["show"]), ("status --j", ["--json"])]
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"maintd {typed}", "COMP_CWORD": str(len(typed.split()))}
    lines = subprocess.check_output(MAINTD, env=os.environ | words | {"_MAINTD_COMPLETE": "bash_complete"}, text=True)
    assert [line.partition(",")[2] for line in lines.splitlines()] == offered

"""The application's side of a test: real second processes, with the application's own SQLite."""

import json
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
HERMES = Path(__file__).parents[2] / ".cache" / "hermes"
RELEASES = ("0.13.0", "0.16.0", "0.19.0")


class AppError(Exception):
    pass


def environment(release="0.19.0"):
    assert (HERMES / release / "hermes_state.py").exists(), "`make test` installs the Hermes releases"
    return {**os.environ, "PYTHONPATH": str(HERMES / release)}


class App:
    """A process that holds the database until the block ends."""

    def __init__(self, path, release="0.19.0"):
        command = [sys.executable, PROGRAMS / "evaluate.py", path]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment(release)
        )
        self.pid = self.process.pid

    def _ask(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        worked, answer = pickle.load(self.process.stdout)
        if not worked:
            raise AppError(answer)
        return answer

    def sql(self, statement, *args):
        return self._ask("sql", statement, args)

    def value(self, statement, *args):
        return self.sql(statement, *args)[0][0]

    def script(self, statements):
        self._ask("script", statements, ())

    def python(self, code):
        """Run code with `path` and `sqlite3` defined; returns what it assigns to `result`."""
        return self._ask("python", textwrap.dedent(code), ())

    def open_hermes(self):
        """Define `hermes`, a real SessionDB whose self-repair cannot hide what maintd did."""
        self.python("""
            import pathlib, hermes_state
            hermes_state.SessionDB._try_runtime_fts_rebuild = lambda self, error: False
            hermes = hermes_state.SessionDB(pathlib.Path(path))
        """)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.communicate(timeout=60) if self.process.poll() is None else None


def sql(path, statement, *args):
    with App(path) as app:
        return app.sql(statement, *args)


def value(path, statement, *args):
    return sql(path, statement, *args)[0][0]


def script(path, statements):
    with App(path) as app:
        app.script(statements)


class LiveWriter:
    """Real Hermes, writing and searching until the block ends. Then `report` says how it went."""

    def __init__(self, path, *options, release="0.19.0"):
        self.path = path
        command = [sys.executable, PROGRAMS / "live_writer.py", path, *options]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment(release)
        )
        self.pid = self.process.pid
        assert self.process.stdout.readline() == "ready\n"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.report = json.loads(self.process.communicate(timeout=120)[0])

    def missing(self):
        """Acknowledged messages that another process cannot find, with their text, in the file."""
        stored = dict(sql(self.path, "SELECT id, content FROM messages WHERE session_id = ?", self.report["session"]))
        return [row for row, text in self.report["acknowledged"].items() if stored.get(int(row)) != text]

    def assert_undisturbed(self):
        assert self.report["acknowledged"]
        assert (self.report["failed_at"], self.report["search_misses"], self.missing()) == ([], 0, [])

"""Applications and disks that are not as SQLite expects them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import tools
from tests.support.app import PROGRAMS, App
from tests.support.cli import CRASH_SIGNS, MAINTD, Outcome

NOTES = "CREATE TABLE notes (id INTEGER PRIMARY KEY, body);"


def more_notes(count, size=200):
    numbers = f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    return f"{numbers} INSERT INTO notes (body) SELECT printf('%.{size}c', 'a') FROM n;"


class AppBehind(App):
    """An application that is started through a command, which must end by executing its arguments."""

    def __init__(self, prefix, path):
        command = [*map(str, prefix), sys.executable, PROGRAMS / "evaluate.py", path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self.process.pid


class Container:
    """Mounts that only what is started through it sees. They end with the block."""

    def __enter__(self):
        for name in ("unshare", "nsenter"):
            tools.require(name)
        command = ["unshare", "-rm" if os.geteuid() else "-m", "sh", "-c", "echo ready; exec cat"]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._keeper.stdout.readline():
            self.__exit__()
            tools.unavailable("no mount namespace can be made here")
        user = ["-U", "--preserve-credentials"] if os.geteuid() else []
        self.enter = ["nsenter", "-t", str(self._keeper.pid), *user, "-m"]
        return self

    def __exit__(self, *error):
        self._keeper.communicate()

    def bind(self, source, place, *options):
        """Show a file or a folder at another place."""
        place.parent.mkdir(parents=True, exist_ok=True)
        place.mkdir(exist_ok=True) if source.is_dir() else place.touch()
        subprocess.run([*self.enter, "mount", "--bind", *options, source, place], check=True)
        return place

    def disk(self, folder, size):
        """Put a small disk at the folder. Returns the path by which the test reaches it."""
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([*self.enter, "mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
        return Path(f"/proc/{self._keeper.pid}/root{folder}")

    def app(self, path):
        return AppBehind(self.enter, path)

    def maintd(self, *args, expect=0, alone=False):
        """`alone` also hides every other process from it."""
        hidden = ["unshare", "--pid", "--fork", "--mount-proc"] if alone else []
        return maintd_behind([*self.enter, *hidden], *args, expect=expect)


def maintd_behind(prefix, *args, expect=0):
    done = subprocess.run([*prefix, *MAINTD, *map(str, args)], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert not any(sign in done.stdout + done.stderr for sign in CRASH_SIGNS), done.stdout + done.stderr
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return Outcome(done.returncode, done.stdout, done.stderr)


def connect_through(app, vfs):
    """Before its first statement. `unix-dotfile` locks with a folder, and `unix-none` not at all."""
    app.python(f"db = sqlite3.connect(f'file:{{path}}?vfs={vfs}', uri=True, isolation_level=None)")
    return app


def lose_locks(app):
    app.python("open(path, 'rb').close()")


@contextmanager
def forked_worker(app):
    """A child that has the application's descriptors, and runs each statement given to it on its connection."""
    app.python("""
        import os
        (asked, ask), (answered, answer) = os.pipe(), os.pipe()
        if not (worker := os.fork()):
            os.close(ask)
            while statement := os.read(asked, 1000):
                db.execute(statement.decode()).fetchall()
                os.write(answer, b".")
            os._exit(0)
        os.close(answer)
    """)
    try:
        yield lambda statement: app.python(f"os.write(ask, {statement.encode()!r}); assert os.read(answered, 1)")
    finally:
        app.python("os.close(ask); os.waitpid(worker, 0)")


@contextmanager
def slow_checkpoints(path):
    """An application that checkpoints whenever the WAL is about to start afresh, and is held up as it does so.

    Beside a writer that then restarts the WAL, an SQLite before 3.51.3 corrupts the file.
    """
    slowly = [tools.require("strace"), "-o", os.devnull, "-e", "trace=munmap", "-e", "inject=munmap:delay_enter=70000"]
    command = [*slowly, sys.executable, PROGRAMS / "checkpointer.py", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process

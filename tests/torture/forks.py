"""Real processes without an interpreter's start-up: a server imports one module and forks for each call into it."""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_S = 150


class HarnessError(Exception):
    """The harness itself failed, which says nothing about maintd."""


def wait_until(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, module, environment, prefix=()):
        command = [*prefix, sys.executable, "-m", __name__, module]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=ROOT
        )
        self._lock = threading.Lock()

    def ask(self, *request):
        with self._lock:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)

    def start(self, stem, function, **arguments):
        """The child's output goes to `stem`.log, and what it returns to `stem`.result."""
        return Child(self, stem, self.ask("start", stem, function, arguments))

    def close(self):
        self._process.communicate()


class Child:
    def __init__(self, server, stem, pid):
        self._server, self.stem, self.pid, self._code = server, stem, pid, None

    def ended(self):
        if self._code is None:
            self._code = self._server.ask("poll", self.pid)
        return self._code is not None

    def signal(self, number):
        if not self.ended():  # unreaped, so the pid is still this child's
            os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        wait_until(self.ended)

    @property
    def log(self):
        return self.stem.with_suffix(".log").read_text(errors="replace")

    def result(self):
        """None if it was killed."""
        if not wait_until(self.ended):
            self.kill()
            raise HarnessError(f"{self.stem.name} never ended")
        if self._code == -signal.SIGKILL:
            return None
        if self._code:
            raise HarnessError(f"{self.stem.name} ended with {self._code}: {self.log[-1500:]}")
        return pickle.loads(self.stem.with_suffix(".result").read_bytes())


def _call(module, stem, function, arguments):
    code = 1
    try:
        log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_CREAT, 0o600)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        stem.with_suffix(".result").write_bytes(pickle.dumps(getattr(module, function)(**arguments)))
        code = 0
    except BaseException:  # noqa: BLE001  (the harness is told)
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


def _serve(module):
    gc.freeze()  # or each child's first collection would copy every page
    living = set()
    try:
        while sys.stdin.buffer.peek(1):
            verb, *details = pickle.load(sys.stdin.buffer)
            if verb == "start":
                answer = os.fork() or _call(module, *details)
                living.add(answer)
            else:
                pid, status = os.waitpid(details[0], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if pid else None
                living.discard(pid)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    finally:
        for pid in living:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _serve(importlib.import_module(sys.argv[1]))

"""A real daemon process, and what it logs."""

import json
import os
import subprocess
import threading
import time

from tests.support.cli import MAINTD


def wait_for(condition, seconds=90, describe=lambda: ""):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.05)
    return found


class Daemon:
    """Runs from `daemon.started` until the block ends."""

    def __init__(self, *options, environment=None, program=MAINTD):
        self.lines = []
        self.process = subprocess.Popen(
            [*program, "daemon", *map(str, options)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (environment or {}),
        )
        self.pid = self.process.pid
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with self.process.stderr:
            for line in self.process.stderr:
                self.lines.append(line)

    def events(self, event, **fields):
        wanted = {"event": event, **fields}
        logs = [json.loads(line) for line in list(self.lines)]
        return [line for line in logs if all(line.get(name) == value for name, value in wanted.items())]

    def wait_for(self, event, count=1, **fields):
        """The `count`th such line."""

        def seen():
            assert self.reader.is_alive() or self.events(event, **fields)[count - 1 :], "".join(self.lines)
            return self.events(event, **fields)[count - 1 :]

        return wait_for(seen, describe=lambda: "".join(self.lines))[0]

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self.reader.join(60)

    def __enter__(self):
        try:
            self.wait_for("daemon.started")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
        for line in self.lines:
            assert {"timestamp", "level", "event"} <= json.loads(line).keys()
        assert not self.events("thread.crashed") and not self.events("library.warning"), "".join(self.lines)

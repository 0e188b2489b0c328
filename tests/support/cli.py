"""Running maintd as a user does."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from tests.support import starter

MAINTD = [sys.executable, "-m", "maintd"]
CRASH_SIGNS = ("Traceback", '"job.crashed"', '"thread.crashed"', "met an unexpected")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def jobs(self):
        """The first run's results by job, from `--json`."""
        return {result["job"]: result for result in self.json["runs"][0]["jobs"]}

    @property
    def logs(self):
        return [json.loads(line) for line in self.err.splitlines()]


def maintd(*args, expect=0, typed=""):
    """`expect=None` accepts any exit code. A crash is never accepted, though it exits 1 like any failure."""
    words = list(map(str, args))
    done = Outcome(*((not typed and starter.run(words)) or _started_afresh(words, typed)))
    assert not any(sign in done.out + done.err for sign in CRASH_SIGNS), done.out + done.err
    assert expect in (None, done.code), f"exit {done.code}\n{done.out}\n{done.err}"
    return done


def _started_afresh(words, typed):
    done = subprocess.run([*MAINTD, *words], input=typed, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def in_terminal(*args, typed="", expect=0):
    """All that a person sees, who has typed that ahead."""
    ours, theirs = os.openpty()
    with subprocess.Popen([*MAINTD, *map(str, args)], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with os.fdopen(ours, "r+b", buffering=0) as terminal:
            terminal.write(typed.encode())
            seen = b""
            with suppress(OSError):  # which is how Linux ends it
                while chunk := terminal.read(4096):
                    seen += chunk
    assert process.returncode == expect, seen.decode()
    return seen.decode()

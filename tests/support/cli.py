"""Running maintd as a user does."""

import json
import subprocess
import sys
from dataclasses import dataclass

MAINTD = [sys.executable, "-m", "maintd"]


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


def maintd(*args, expect=0):
    """`expect=None` accepts any exit code. A traceback is never accepted."""
    done = subprocess.run([*MAINTD, *map(str, args)], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return Outcome(done.returncode, done.stdout, done.stderr)

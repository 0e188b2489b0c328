"""One maintd command in a fork of a warm interpreter, on the walk's clock, and perhaps killed on the way."""

import gc
import importlib
import itertools
import os
import pkgutil
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from datetime import UTC, datetime

import time_machine

import maintd
from maintd.cli import main
from maintd.control import Control
from maintd.sqlite import holders
from tests.walks.faults import FAULTS

for _module in pkgutil.walk_packages(maintd.__path__, "maintd."):
    if not _module.name.endswith(("__main__", "apprise_child")):
        with suppress(ImportError):  # the command that needs it will say so
            importlib.import_module(_module.name)

_CHANGES_TO_FILES = ("os.rename", "os.remove", "os.truncate", "os.mkdir", "os.rmdir", "os.link")
_LONGEST_SLEEP_S = 0.005


def run(words, environment, folder, application, wall_s, since_boot_s, typed, kill_at, fault):
    """Returns the exit code. The answer goes to the file `out` in the folder."""
    gc.disable()
    # A look into every process of the machine would take a quarter of the time. Those with a lock are still found.
    everybody = holders._everybody
    holders._everybody = lambda path, among=None: everybody(path, {application})
    os.environ.update(environment)
    os.chdir(folder)
    time.tzset()
    _set_clocks(wall_s, since_boot_s)
    reading, writing = os.pipe()
    os.write(writing, typed.encode())
    os.close(writing)
    os.dup2(reading, 0)
    if fault:
        FAULTS[fault]()
    sys.argv = ["maintd", *words]
    with (folder / "out").open("w") as out, redirect_stdout(out):
        if kill_at is not None:
            _die_at(kill_at)
        try:
            main()
        except SystemExit as end:
            return end.code


def _set_clocks(wall_s, since_boot_s):
    time_machine.travel(datetime.fromtimestamp(wall_s, UTC).timestamp()).start()
    real, sleep = time.clock_gettime, Control.sleep
    boot = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    time.clock_gettime = lambda clock: since_boot_s if clock == boot else real(clock)
    # The application never writes during a command, so a second look has nothing to wait for.
    Control.sleep = lambda control, seconds: sleep(control, min(seconds, _LONGEST_SLEEP_S))


def _die_at(number):
    """Counting each change to a folder and each look at whether to stop, so that a seed dies at the same place."""
    counter, check = itertools.count(), Control.check

    def count():
        if next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda event, _: event in _CHANGES_TO_FILES and count())
    Control.check = lambda control: count() or check(control)

"""maintd, noting when each step begins and the processor time used so far: steps.py FILE ARGUMENT...

It is asked to stop at the step that BENCH_UNTIL names.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

from maintd.control import Control

_step, _steps = Control.step, []


def _note(name):
    _steps.append((name, time.time(), time.process_time()))


def _noting(control, name, total=None):
    _note(name)
    if name == os.environ.get("BENCH_UNTIL"):
        control.stop.set()
    _step(control, name, total)


if __name__ == "__main__":
    out, Control.step = Path(sys.argv.pop(1)), _noting
    try:
        runpy.run_module("maintd", run_name="__main__")
    finally:
        _note("end")
        out.write_text(json.dumps(_steps))

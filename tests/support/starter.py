"""Starts `maintd` commands by forking a process that has imported the package, which saves most of their time.

Each is still a process of its own, with the caller's environment, folder and umask.
"""

import atexit
import importlib
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")
_busy = threading.Lock()


def _start_up_variables():
    return {name: said for name, said in os.environ.items() if name.startswith(_READ_AT_START)}


_USUAL = _start_up_variables()


@cache
def _server():
    root = Path(__file__).parents[2]
    process = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root
    )
    atexit.register(process.communicate)
    return process


def run(words):
    """The exit code and both outputs. None where only a new interpreter would do."""
    if _start_up_variables() != _USUAL or not _busy.acquire(blocking=False):
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.umask(umask := os.umask(0o022))
            pickle.dump((words, dict(os.environ), Path.cwd(), umask, folder), _server().stdin)
            _server().stdin.flush()
            code = pickle.load(_server().stdout)
            return code, *(Path(folder, name).read_text(errors="replace") for name in ("out", "err"))
    except BaseException:  # a time-out, after which its answer would be taken for the next command's
        _server().kill()
        _server.cache_clear()
        raise
    finally:
        _busy.release()


def _be_the_command(words, environment, cwd, umask, folder):
    from maintd.cli import main

    code = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), number)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(cwd)
        os.umask(umask)
        time.tzset()
        sys.argv = ["maintd", *words]
        main()
    except SystemExit as end:
        code = end.code
    except BaseException:  # noqa: BLE001  (as the interpreter would)
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _serve():
    import maintd

    for module in pkgutil.walk_packages(maintd.__path__, "maintd."):
        if not module.name.endswith(("__main__", "apprise_child")):
            with suppress(ImportError):  # the command that needs it will say so
                importlib.import_module(module.name)
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    while requests.peek(1):
        request = pickle.load(requests)
        child = os.fork() or _be_the_command(*request)
        pickle.dump(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()

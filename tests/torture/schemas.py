"""Generated schemas under kills. They are judged as `tests/schemas` does, but work is first begun and killed."""

import os
import random
import signal

from maintd import runner
from maintd.sqlite import pacer
from tests.schemas import play as schemas
from tests.support import copies
from tests.torture.driver import SHORT_SLICE_S, Boundaries

_LATEST_BOUNDARY = {"backup": 8, "run": 25, "restore": 14}


def _dies(function, target, at, args, options):
    if not (child := os.fork()):
        try:
            pacer.WORK_S = SHORT_SLICE_S
            control = Boundaries(target.path, at, lambda _: os.kill(os.getpid(), signal.SIGKILL), None)
            control.watch_slices()
            control.watch_write_back()
            function(target, control, *args, **options)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def play(seed):
    """Returns how many kills landed, and what went wrong. It changes `runner` until the process ends."""
    rng, kills = random.Random(seed), []

    def backups(target):
        return set(copies.folder(target).glob("*.zst"))

    def killed_first(function, kind_of):
        def both(target, control, *args, **options):
            before = backups(target)
            if latest := _LATEST_BOUNDARY.get(kind_of(*args)):
                kills.append(_dies(function, target, rng.randint(1, latest), args, options))
            between = backups(target)
            run = function(target, control, *args, **options)
            # The judge expects the newest backup to be from before the prune, as the killed run's is.
            for later in backups(target) - between if between - before else ():
                later.unlink()
            return run

        return both

    runner.run_jobs = killed_first(runner.run_jobs, lambda jobs=None: "backup" if jobs == ["backup"] else "run")
    runner.run = killed_first(runner.run, lambda command, job=None: command)
    result = schemas.play(seed)
    return sum(kills), str(result) if result.cause else None

"""Captures race random transactions and are killed at random. Every point must restore to a committed state, in order.

python -m tests.points.race --points 10000 [--seed 0] [--folder /dev/shm]

The seed fixes the transactions. Where the captures and the kills fall among them is up to the scheduler.
"""

import argparse
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from maintd.control import Control
from maintd.errors import BusyError
from maintd.model import Counters
from maintd.points import Capturer, PointLog, append, materialise
from maintd.points.log import damage_in

APPLICATION = [sys.executable, Path(__file__).with_name("application.py")]
FORK = multiprocessing.get_context("fork")


class WrongPointError(AssertionError):
    pass


def keep_capturing(log, seed, by_trail):
    rng, control = random.Random(seed), Control()
    # Small limits bring many frames to a point, many segments and many chains.
    append._FRAME_BYTES, append._SEGMENT_BYTES, append._MIN_DELTA_BYTES = 3_000, 50_000, 300_000
    capturer = Capturer(log, control, max_stall_s=60, audit_s=rng.choice((0.05, 600)))
    while True:
        try:
            captured = capturer.capture(lambda reader: Counters())
        except BusyError:
            continue
        by_trail.value += bool(captured.stored_bytes and not captured.swept)
        if rng.random() < 0.05:
            log.seal(control)
        for _ in range(rng.choice((0, 0, 1, 6))):
            time.sleep(0.002)
            capturer.watch()


def race(log, seed, steps, figures):
    """Returns the digest of every committed state."""
    rng, by_trail = random.Random(seed), FORK.RawValue("i")
    record = log.database.with_name("digests")
    with (
        record.open("w") as output,
        subprocess.Popen(
            [*APPLICATION, "write", log.database, str(seed), str(steps)], stdin=subprocess.PIPE, stdout=output
        ) as writer,
    ):
        while not record.stat().st_size and writer.poll() is None:
            time.sleep(0.01)
        writer.stdin.close()
        while writer.poll() is None:
            workers = [
                FORK.Process(target=keep_capturing, args=(log, rng.random(), by_trail))
                for _ in range(rng.choice((1, 1, 1, 2)))
            ]
            for worker in workers:
                worker.start()
            time.sleep(rng.uniform(0.02, 0.6))
            for worker in workers:
                worker.kill()
                worker.join()
            figures["kills"] += len(workers)
            if any(worker.exitcode > 0 for worker in workers):
                raise WrongPointError(f"seed {seed}: a capture of a sound database failed")
    assert writer.returncode == 0
    figures["by trail"] += by_trail.value
    return record.read_text().split()


def run(folder, seed, steps):
    log, control, figures = PointLog(folder / "points", folder / "app.db"), Control(), Counter(runs=1, steps=steps)
    committed = race(log, seed, steps, figures)
    Capturer(log, control, max_stall_s=60).capture(lambda reader: Counters())
    assert not any(damage_in(chain, control) for chain in log.chains())
    at, out = 0, folder / "out.db"
    with subprocess.Popen([*APPLICATION, "judge"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as judge:
        for point in log.points():
            materialise(point, out, control)
            print(out, file=judge.stdin, flush=True)
            found = judge.stdout.readline().strip()
            if found not in committed[at:]:
                raise WrongPointError(f"seed {seed}: {point} is no state committed since step {at}: {found}")
            at = committed.index(found, at)
            out.unlink()
            figures["points"] += 1
    if committed[at] != committed[-1]:
        raise WrongPointError(f"seed {seed}: the last point is not the last state")
    figures["chains"] += len(log.chains())
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--points", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--folder", help="where to work")
    options = parser.parse_args()
    total = Counter()
    while total["points"] < options.points:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            total += run(Path(folder), options.seed + total["runs"], 200)
        print(dict(total), flush=True)


if __name__ == "__main__":
    main()

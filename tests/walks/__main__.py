"""Many walks at once: `make walks ARGS="--walks 2000"`. One alone, with its steps: `make walks ARGS="--seed 17"`."""

import argparse
import os
import resource
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial

from tests.walks import walk


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.walks", description=__doc__)
    parser.add_argument("--walks", type=int, default=2_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, nargs="+", help="only these, and print their steps")
    parser.add_argument("--commands", type=int, default=walk.COMMANDS, help="in each walk")
    parser.add_argument("--fault", help="put back one of the faults in tests/walks/faults.py")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def _walk_each(options, seeds):
    exits, wrong = Counter(), []
    with closing(walk.start_server()) as server:
        for seed in seeds:
            walked = walk.walk(seed, server, options.fault, options.commands)
            exits += walked.exits
            wrong += [seed] * bool(walked.complaint)
            if walked.complaint or options.seed:
                print(walked, end="\n\n", flush=True)
    return exits, wrong


def _print_exits(exits):
    codes = [0, 1, 2, 3, 75, None]
    print(f"{'':16}", *(f"{'killed' if code is None else f'exit {code}':>8}" for code in codes))
    for command in sorted({command for command, _ in exits}):
        print(f"{command:16}", *(f"{exits[command, code]:8,}" for code in codes))


def main():
    options, began = _arguments(), time.monotonic()
    seeds = options.seed or range(options.first, options.first + options.walks)
    jobs = min(options.jobs, len(seeds))
    with ProcessPoolExecutor(jobs) as pool:
        results = list(pool.map(partial(_walk_each, options), [seeds[job::jobs] for job in range(jobs)]))
    exits, wrong = sum((exits for exits, _ in results), Counter()), sorted(s for _, some in results for s in some)
    _print_exits(exits)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{len(seeds):,} walks, {exits.total():,} commands, {len(wrong)} wrong", *wrong)
    print(
        f"{time.monotonic() - began:.0f} s, and {(used.ru_utime + used.ru_stime) / len(seeds):.2f} core-seconds a walk"
    )
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())

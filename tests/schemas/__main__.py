"""The long form: `python -m tests.schemas --seeds 5000`. To replay one: `--seed N --keep DIR`."""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.schemas import undeletion
from tests.schemas.play import DONE, OUTCOMES, Play, Result, play

SEED_LIMIT_S = 120
COMMON_REASONS = 12
PLAYS = {
    "upkeep": Play,
    "undelete": undeletion.Undeletion,
    "undelete-everywhere": undeletion.Everywhere,
    "undelete-busy": undeletion.Busy,
    "undelete-undo": undeletion.Undone,
    "revert": undeletion.Reversion,
}


class _Overdue(BaseException):
    """Not an Exception, which the runner would catch."""


def _overdue(*_):
    raise _Overdue


def _play_in_time(kind, seed):
    signal.signal(signal.SIGALRM, _overdue)
    signal.alarm(SEED_LIMIT_S)
    try:
        return play(seed, kind=kind)
    except (Exception, _Overdue) as error:  # noqa: BLE001  (one seed must not cost the results of the others)
        where = traceback.extract_tb(error.__traceback__)[-2:]
        detail = f"{error} at {', '.join(f'{frame.name}:{frame.lineno}' for frame in where)}"
        return Result(seed, "", cause=f"stopped by {type(error).__name__}", detail=detail)
    finally:
        signal.alarm(0)


def _print_failures(results):
    by_cause = defaultdict(list)
    for result in results:
        if result.cause:
            by_cause[result.cause].append(result)
    for cause, group in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(group)} x {cause}")
        for result in group:
            print(f"    seed {result.seed}: {result.detail} [{result.features}]")


def _print_reasons(results):
    reasons = Counter(
        f"{name}: {re.sub(r'[0-9]+', 'N', reason.partition('Left out')[2] or reason)[:160]}"
        for r in results
        for name, reason in r.reasons.items()
    )
    print("\nThe commonest reasons for leaving out or refusing:")
    for reason, count in reasons.most_common(COMMON_REASONS):
        print(f"{count:6} {reason}")


def _print_shares(results, operations):
    print(f"\n{'':16}{'tried':>7}" + "".join(f"{outcome:>16}" for outcome in OUTCOMES))
    for name in operations:
        counts = Counter(result.outcomes[name] for result in results if name in result.outcomes)
        cells = (f"{counts[outcome]:8} {counts[outcome] / (counts.total() or 1):7.1%}" for outcome in OUTCOMES)
        print(f"{name:16}{counts.total():7}{''.join(cells)}")
    if repaired := [result for result in results if result.outcomes.get("repair") == DONE]:
        print(f"{sum(result.lossless for result in repaired)} of {len(repaired)} repairs brought everything back.")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.schemas", description=__doc__)
    parser.add_argument("--play", choices=PLAYS, default="upkeep", help="what each database goes through")
    parser.add_argument("--seeds", type=int, default=5000, help="how many")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seed", type=int, help="replay this one, and print what maintd said")
    parser.add_argument("--keep", metavar="DIR", help="with --seed: a new folder in which to leave its files")
    args = parser.parse_args()
    if args.keep and args.seed is None:
        parser.error("--keep needs --seed")

    kind = PLAYS[args.play]
    if args.seed is not None:
        result = play(args.seed, args.keep, kind)
        print(*result.said, result.outcomes, result if result.cause else result.features, sep="\n")
        return bool(result.cause)
    began = time.monotonic()
    with ProcessPoolExecutor(args.jobs) as pool:
        results = list(pool.map(partial(_play_in_time, kind), range(args.start, args.start + args.seeds), chunksize=5))
    _print_failures(results)
    _print_reasons(results)
    _print_shares(results, kind.operations)
    failed, used = sum(bool(result.cause) for result in results), os.times()
    cpu_s = (used.children_user + used.children_system) / len(results)
    print(f"{failed} of {len(results)} seeds failed, in {time.monotonic() - began:.0f} s; {cpu_s:.2f} s of CPU a seed.")
    return bool(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, HERMES_HOME=f"{home}/.hermes")
        sys.exit(main())

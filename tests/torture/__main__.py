"""The long form: `python -m tests.torture`."""

import argparse
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.support.stores import NEWER
from tests.torture import machine
from tests.torture.faults import COMMANDS, FAULTS, WORKS
from tests.torture.play import Play, Round
from tests.torture.removals import REMOVALS
from tests.torture.scene import Theatre

SHAPES = [("0.19.0", "wal"), (NEWER, "delete"), ("0.19.0", "delete"), (NEWER, "wal")]
EVERY_WORK = [*WORKS, *COMMANDS, "check"]
KILLS = {"kill-at-boundary": 0.7, "kill-at-random": 0.3}
CUTS_A_ROUND = 10
SCHEMAS = 50
MOST_DRAWS = 30


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description="Run maintd into faults.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=500, help="SIGKILLs that must land (default: %(default)s)")
    parser.add_argument("--cuts", type=int, default=500, help="power cuts (default: %(default)s)")
    parser.add_argument("--schemas", type=int, help=f"generated ones (default: {SCHEMAS}, or 0 if anything is picked)")
    parser.add_argument("--rounds", type=int, default=8, help="of each other fault (default: %(default)s)")
    parser.add_argument("--scenario", action="append", choices=FAULTS, metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--work", action="append", choices=EVERY_WORK)
    parser.add_argument("--parallel", type=int, default=2 * (os.cpu_count() or 1), help="rounds at a time")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="begin no round after this long")
    parser.add_argument("--remove", choices=REMOVALS, metavar="RULE", help=", ".join(REMOVALS))
    parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


class Campaign:
    def __init__(self, theatre, options):
        self._theatre, self._options, self.plays = theatre, options, []
        self._boundaries, self._seconds = defaultdict(int), defaultdict(float)
        self._deadline = time.monotonic() + 60 * options.minutes
        self.schemas = []
        self.seen, self._numbers = set(), itertools.count(1)

    def _play(self, rounds):
        def one(round):
            if time.monotonic() > self._deadline:
                return None
            play = Play(self._theatre, replace(round, removal=self._options.remove)).run()
            if play.problems:
                print(f"FAILED {round} at {play.met} in {play.scene.folder}", *play.problems, sep="\n  ", flush=True)
            if (number := next(self._numbers)) % 50 == 0:
                print(f"{number} rounds played", flush=True)
            return play

        with ThreadPoolExecutor(self._options.parallel) as threads:
            plays = list(filter(None, threads.map(one, rounds)))
        self.plays += plays
        return plays

    def _works(self, name):
        return [work for work in FAULTS[name].works if work in (self._options.work or [work])]

    def rehearse(self, names, shapes):
        """Runs without a fault show how many boundaries each piece of work has, and how long it takes."""
        works = sorted(
            {
                work
                for name in names
                if name == "kill-at-random" or not FAULTS[name].at_start
                for work in self._works(name)
            }
        )
        for play in self._play(Round(w, "nothing", 0, *shape, 3 * n) for w in works for n, shape in enumerate(shapes)):
            work, outcome = play.round.work, play.outcome or {"boundaries": [], "seconds": 0}
            self._boundaries[work] = max(self._boundaries[work], len(outcome["boundaries"]))
            self._seconds[work] += outcome["seconds"] / len(shapes)
            self.seen |= {(work, name) for name in outcome["boundaries"]}

    def _rounds(self, name):
        fault, rng = FAULTS[name], random.Random(f"{self._options.seed} {name}")
        shapes = [shape for shape in SHAPES if shape[1] in fault.journals]
        for lap in itertools.count():
            if name == "kill-at-boundary":  # each lap passes every boundary, in another shape of store
                places = [(work, at + 1) for work in self._works(name) for at in range(self._boundaries[work])]
            else:
                places = [(w, 0 if fault.at_start else rng.randint(1, self._boundaries[w])) for w in self._works(name)]
            rng.shuffle(places)
            for work, at in places:
                shape = shapes[(self._options.seed + lap + at + EVERY_WORK.index(work)) % len(shapes)]
                delay_s = round(rng.uniform(0, self._seconds[work]), 3) if name == "kill-at-random" else 0
                yield Round(work, name, at, *shape, rng.randrange(10**6), delay_s, cuts=CUTS_A_ROUND)

    def inflict(self, wanted):
        """A run can end before its fault comes. That round is judged too, and another is drawn."""
        rounds = {name: self._rounds(name) for name in wanted}
        for _ in range(MOST_DRAWS):
            drawn = [r for name, times in wanted.items() for r in itertools.islice(rounds[name], times)]
            random.Random(self._options.seed).shuffle(drawn)  # a run cut short is still a fair sample
            plays = self._play(drawn)
            wanted -= Counter(play.round.fault for play in plays if play.met)
        return not wanted

    def generate(self, count):
        def one(seed):
            if time.monotonic() > self._deadline:
                return None
            kills, problem = self._theatre.generated_schema(seed)
            if problem:
                print(f"FAILED generated schema, {problem}", flush=True)
            return kills, problem

        first = self._options.seed * count
        with ThreadPoolExecutor(self._options.parallel) as threads:
            self.schemas = list(filter(None, threads.map(one, range(first, first + count))))
        return len(self.schemas) == count


def tally(campaign, seconds):
    plays = campaign.plays
    print(f"\n{'fault':26}{'rounds':>8}{'met':>8}{'failed':>8}")
    for name in dict.fromkeys(play.round.fault for play in plays):
        its = [play for play in plays if play.round.fault == name]
        print(f"{name:26}{len(its):8}{sum(bool(p.met) for p in its):8}{sum(bool(p.problems) for p in its):8}")
    killed = [play for play in plays if play.met and play.outcome is None and not play.cuts]
    by_work = ", ".join(f"{count} in {work}" for work, count in Counter(p.round.work for p in killed).most_common())
    struck = {(play.round.work, play.met) for play in killed}
    print(f"\n{len(killed)} SIGKILLs ({by_work or 'none'})")
    print(f"{len(campaign.seen & struck)} of {len(campaign.seen)} named boundaries had one")
    cuts = Counter(play.round.work for play in plays for _ in range(play.cuts))
    print(f"{cuts.total()} power cuts ({', '.join(f'{n} in {work}' for work, n in cuts.most_common()) or 'none'})")
    kills, wrong = sum(kills for kills, _ in campaign.schemas), sum(bool(problem) for _, problem in campaign.schemas)
    print(f"{kills} more SIGKILLs on {len(campaign.schemas)} generated schemas, of which {wrong} failed")
    faults = kills + sum(play.cuts or bool(play.met) for play in plays)
    print(f"{faults} faults in all, {60 * faults / seconds:.0f} a minute")
    print(f"{sum(play.acknowledged for play in plays):,} acknowledged writes")
    print(f"{sum(play.stumbles for play in plays)} statements refused after a change of schema")
    print(f"{len(plays)} rounds, {sum(bool(play.problems) for play in plays)} failed, in {seconds:.0f} s")


def main():
    options = parse()
    names = [name for name in options.scenario or FAULTS if name != "nothing"]
    names = [name for name in names if set(FAULTS[name].works) & set(options.work or FAULTS[name].works)]
    needs = {FAULTS[name].needs for name in names} - {None}
    lacking = {need for need in needs if not machine.allows(need)}
    if not options.own_mounts and machine.allows("mount"):
        prefix = machine.OWN_PROCESSES if machine.allows("processes") else machine.OWN_MOUNTS
        os.execvp("unshare", [*prefix, sys.executable, "-m", "tests.torture", "--own-mounts", *sys.argv[1:]])
    began, folder, complete = time.monotonic(), Path(tempfile.mkdtemp(prefix="torture-")), not lacking
    names = [name for name in names if FAULTS[name].needs not in lacking]
    with Theatre(folder) as theatre:
        campaign = Campaign(theatre, options)
        usual = 0 if options.scenario or options.work or options.remove else SCHEMAS
        complete &= campaign.generate(usual if options.schemas is None else options.schemas)
        campaign.rehearse(names, SHAPES[: max(options.rounds, 1)])
        wanted = {name: round(options.kills * KILLS[name]) if name in KILLS else options.rounds for name in names}
        if "power-cut" in wanted:
            wanted["power-cut"] = -(-options.cuts // CUTS_A_ROUND)
        complete &= campaign.inflict(Counter(wanted))
    tally(campaign, time.monotonic() - began)
    for need in lacking:
        print(f"Not tried: {machine.REASONS[need]}.")
    if any(play.problems for play in campaign.plays) or any(problem for _, problem in campaign.schemas):
        return 1
    shutil.rmtree(folder)
    return 0 if complete else 2


if __name__ == "__main__":
    sys.exit(main())

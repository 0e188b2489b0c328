"""The upgrade of each release's home under kills and power cuts: `python -m tests.torture.upgrading [FAULTS]`."""

import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from maintd import config
from maintd.control import Control
from maintd.repository import notes
from maintd.repository.repository import Repository
from tests.compatibility import releases
from tests.torture import recording
from tests.torture.disk import SURVIVORS, Disk
from tests.torture.forks import Server

_CHANGES = ("os.link", "os.rename", "os.remove", "os.rmdir", "os.mkdir")


def _repositories(home):
    os.environ["HOME"] = str(home)
    return [Repository(target, Control()) for target in config.load().targets]


def upgrade(home, die_before=None):
    """Returns how many changes to folders it made."""
    changes = itertools.count(1)

    def count(event, _):
        if event in _CHANGES and next(changes) == die_before:
            os.kill(os.getpid(), signal.SIGKILL)

    repositories = _repositories(home)
    sys.addaudithook(count)
    for repository in repositories:
        repository.settle()
    return next(changes) - 1


def finish(home):
    """Upgrade again, and return each database's notes, and the rows by table of each copy, which is opened for that."""
    from maintd.repository.opening import count_rows

    found = {}
    for repository in _repositories(home):
        repository.settle()
        rows = {opened.copy.key: count_rows(opened.connection) for opened in repository.each(repository.local())}
        noted = notes.read(repository.folder)
        found[repository.target.name] = rows, repository.unreadable, noted.copies, noted.forgotten, noted.era
        repository.close()
    return found


class Trial:
    def __init__(self, folder, release, plain, recorded):
        self._folder, self._release, self._plain, self._recorded = folder, release, plain, recorded
        self._numbers = itertools.count()
        self._fresh()
        self._stored = releases.stored(self.home)
        self.changes = self._call(plain, "upgrade").result()
        self._truth = self._call(plain, "finish").result()
        assert sum(len(rows) for rows, *_ in self._truth.values()) >= 8

    def _fresh(self):
        shutil.rmtree(self._folder / "scene", ignore_errors=True)
        self.home, _ = releases.unpack(self._release, self._folder / "scene")

    def _call(self, server, function, **arguments):
        return server.start(self._folder / f"{function}{next(self._numbers)}", function, home=self.home, **arguments)

    def _problems(self, fault):
        left = releases.stored(self.home)
        if lost := [name for name, (data,) in self._stored.items() if data not in left.get(name, ())]:
            return [f"{self._release}, {fault}: lost {lost}"]
        problems = []
        if self._call(self._plain, "finish").result() != self._truth:
            problems.append(f"{self._release}, {fault}: the second run did not end as an unbroken one does")
        if releases.stored(self.home) != self._stored:
            problems.append(f"{self._release}, {fault}: a copy is left in two places")
        return problems

    def kills(self, count, rng):
        for change in rng.sample(range(1, self.changes + 1), min(count, self.changes)):
            self._fresh()
            assert self._call(self._plain, "upgrade", die_before=change).result() is None, "it was not killed"
            yield self._problems(f"killed before change {change}")

    def cuts(self, count, rng):
        self._fresh()
        disk, child = Disk(self.home.parent, ["home"]), self._call(self._recorded, "upgrade")
        child.result()
        calls = recording.take(self._folder, child.pid, lambda path: path.is_relative_to(self.home))
        for moment, call in enumerate(calls):
            disk.follow(moment, call)
        assert disk.differences(lambda path: True) == []
        for _ in range(count):
            moment, survivors = rng.randint(1, len(calls)), rng.choice(list(SURVIVORS))
            shutil.rmtree(self.home)
            disk.cut(moment, survivors, rng)
            yield self._problems(f"cut before call {moment}, keeping {survivors}")


def campaign(folder, faults, seed=1):
    """Half kills and half power cuts. Returns each one's problems."""
    inherited = {name: said for name, said in os.environ.items() if not name.startswith(("XDG_", "HERMES_"))}
    module, rng = "tests.torture.upgrading", random.Random(seed)
    plain, recorded = Server(module, inherited), Server(module, inherited, recording.command(folder))
    try:
        results, each = [], -(-faults // (2 * len(releases.RELEASES)))
        for release in releases.RELEASES:
            trial = Trial(folder, release, plain, recorded)
            results += [*trial.kills(each, rng), *trial.cuts(each, rng)]
        return results
    finally:
        plain.close()
        recorded.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="upgrading-") as root:
        outcomes = campaign(Path(root).resolve(), int(sys.argv[1]) if sys.argv[1:] else 240)
    print(*itertools.chain(*outcomes), sep="\n")
    print(f"{len(outcomes)} kills and power cuts in the upgrade, of which {sum(map(bool, outcomes))} failed")
    sys.exit(any(outcomes))

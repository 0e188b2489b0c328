"""One seed's database goes through every operation, in this process. The first wrong outcome ends it."""

import os
import random
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest import mock

from structlog.testing import capture_logs

from maintd import runner
from maintd.config.settings import Target
from maintd.control import Control
from maintd.model import Status
from maintd.repair import ladder
from maintd.restore import store
from tests.schemas import damage, judge
from tests.schemas.generate import generate
from tests.schemas.judge import WrongError
from tests.schemas.observe import Part, complaints, observe

DONE, LEFT_OUT, REFUSED, WRONG = OUTCOMES = ("done", "left out", "refused", "wrong")
OPERATIONS = ("check", "backup", "restore --to", "run", "expiry", "restore", "check of damage", "repair")
AUTO_VACUUM = Part("header", "auto_vacuum")


@dataclass
class Result:
    seed: int
    features: str
    outcomes: dict = field(default_factory=dict)
    reasons: dict = field(default_factory=dict)
    """By operation, for each that was not done."""
    cause: str = ""
    detail: str = ""
    lossless: bool = False
    said: list = field(default_factory=list)

    def __str__(self):
        return f"seed {self.seed}: {self.cause}: {self.detail} [{self.features}]"


def _summary(run):
    return " ".join(job.summary for job in run.jobs if job.status in (Status.FAILED, Status.DEFERRED))


def _outcome(run):
    if any(job.status is Status.FAILED for job in run.jobs):
        return REFUSED
    return LEFT_OUT if any(job.status is Status.DEFERRED for job in run.jobs) else DONE


class Play:
    """Each operation returns its outcome, or None where it does not apply, or raises WrongError."""

    operations = OPERATIONS

    def __init__(self, seed, folder, keep):
        self.rng, self.folder, self.keep = random.Random(seed), folder, keep
        self.path = folder / "app.db"
        self.app = generate(self.path, self.rng)
        self.target = Target(self.path, "app", folder / "state", folder / "data")
        self.result = Result(seed, f"{', '.join(self.app.features.values())}; {', '.join(self.app.settings)}")
        self.original = self.look()
        self.preserve("original.db")

    def look(self, path=None):
        return observe(self.app, path or self.path)

    def preserve(self, name):
        if self.keep:
            shutil.copy(self.path, self.folder / name)

    def maintd(self, function, *args, target=None, **options):
        with capture_logs() as logs:
            run = self.last = function(target or self.target, Control(), *args, **options)
        self.result.said += [f"{job.job}: {job.status}: {job.summary}" for job in run.jobs]
        for line in logs:
            if line["event"] == "job.crashed":
                raise WrongError(f"crashed with {line['error']}", line["where"][-3:])
        # Two SQLite libraries in one process must never have the same file open.
        for descriptor in os.scandir("/proc/self/fd") if Path("/proc/self/fd").exists() else ():
            with suppress(OSError):
                if Path(descriptor).readlink() == self.path:
                    raise WrongError("left the database open")
        return run

    def require(self, expected, found):
        if (expected[AUTO_VACUUM], found[AUTO_VACUUM]) == (0, 2):  # the vacuum job turns it on, as documented
            expected = expected | {AUTO_VACUUM: 2}
        judge.require_same(self.app, expected, found)

    def check(self):
        run = self.maintd(runner.check, quick=False)
        if run.exit_code and not complaints(self.original):
            raise WrongError("a sound database does not pass", _summary(run))
        return _outcome(run)

    def backup(self):
        run = self.maintd(runner.run_jobs, ["backup"])
        if not list((self.folder / "data").rglob("*.zst")):
            raise WrongError("no backup of a readable database", _summary(run))
        return DONE

    def restore_to(self):
        copy = self.folder / "restored.db"
        run = self.maintd(runner.run, "restore-to", partial(store.restore, backup=None, to=copy, yes=False))
        if run.exit_code:
            raise WrongError("a verified backup does not restore", _summary(run))
        judge.require_same(self.app, self.original, self.look(copy))
        return DONE

    def run(self):
        run = self.maintd(runner.run_jobs)
        self.require(self.original, self.look())
        return _outcome(run)

    def expiry(self):
        if not self.app.expiry:
            return None
        model = self.folder / "expired.db"
        with self.app.connect(self.path) as db, self.app.connect(model) as copy:
            db.backup(copy)
            copy.executescript(f"BEGIN; {'; '.join(self.app.expiry.statements())}; COMMIT")
        run = self.maintd(runner.run_jobs, ["prune"], target=replace(self.target, expire=(self.app.expiry.rule,)))
        outcome = _outcome(run)
        self.require(self.look(model) if outcome == DONE else self.original, self.look())
        return outcome

    def restore(self):
        """Every backup so far was taken before anything changed."""
        self.app.work(self.path, 1)
        before = self.folder / "before-restore.db"
        shutil.copy(self.path, before)
        run = self.maintd(runner.run, "restore", partial(store.restore, backup=None, to=None, yes=True))
        self.require(self.look(before) if run.exit_code else self.original, self.look())
        return _outcome(run)

    def check_of_damage(self):
        self.app.work(self.path, 2)
        self.sound, self.witnesses = self.look(), damage.witnessed(self.app, self.path)
        self.preserve("before-damage.db")
        self.wounds = damage.damage(self.app, self.path, self.rng)
        self.result.features += "; " + ", ".join(map(str, self.wounds))
        self.damaged = shutil.copy(self.path, self.folder / "damaged.db")
        run = self.maintd(runner.check, quick=False)
        if run.exit_code != 3:  # any SQLite's integrity_check sees a page that is no b-tree page
            raise WrongError("damage is not seen", f"exit {run.exit_code}: {run.jobs[0].summary}")
        return DONE

    def repair(self):
        run = self.maintd(runner.run, "repair", partial(ladder.climb, options=ladder.Options(allow_loss=True)))
        job = run.jobs[0]
        if run.exit_code not in (0, 1, 3):
            raise WrongError(f"exit {run.exit_code} on an idle file", job.summary)
        if run.exit_code:
            judge.require_no_worse(self.app, self.sound, self.look(self.damaged), self.look())
            return REFUSED
        found = self.look()
        admits_loss = "backup" in job.figures or not job.figures.get("salvage", {}).get("lossless", True)
        self.result.lossless = judge.is_same(self.app, self.sound, found)
        if not admits_loss:
            try:
                judge.require_same(self.app, self.sound, found)
            except WrongError as wrong:
                raise WrongError(f"said lossless, but {wrong.cause}", wrong.detail) from None
        elif "backup" in job.figures and damage.leave_no_row_before(self.wounds):
            self.require(self.original, found)  # no row survived, so it returned to the backup
        else:
            judge.require_salvaged(self.app, self.sound, self.original, found, self.wounds, self.witnesses)
        return DONE

    def play(self):
        result = self.result
        for name in self.operations:
            try:
                outcome = getattr(self, re.sub(r"\W+", "_", name))()
            except WrongError as wrong:
                result.outcomes[name], result.cause, result.detail = WRONG, f"{name}: {wrong.cause}", wrong.detail
                break
            if outcome:
                result.outcomes[name] = outcome
            if outcome in (LEFT_OUT, REFUSED):
                result.reasons[name] = _summary(self.last).replace(f"{self.folder}/", "")
        return result


@contextmanager
def _hurried():
    """Nobody else has these files, so there is nobody to wait for, to look for or to tell."""
    with (
        mock.patch("maintd.health.diagnose.SECOND_LOOK_S", 0),
        mock.patch("maintd.sqlite.pacer.pause_after", lambda held_s: 0),
        mock.patch("maintd.sqlite.holders.find", lambda path: []),
        mock.patch("maintd.report.publish", lambda target, run: None),
    ):
        yield


def play(seed, keep=None, kind=Play):
    """`keep` is a new folder in which to leave the files."""
    with _hurried(), tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as scratch:
        folder = Path(keep or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=not keep)
        return kind(seed, folder, keep=bool(keep)).play()

"""maintd's side: one piece of work in a process that counts its boundaries, and stops or dies at a chosen one."""

import os
import re
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from maintd import runner, tasks
from maintd.base import clock, files
from maintd.config.settings import BackupSettings, PruneSettings, Target
from maintd.control import Control
from maintd.forget.command import forget
from maintd.points import PointLog, materialise
from maintd.repair import ladder
from maintd.report import log
from maintd.repository import container
from maintd.restore import store as restore
from maintd.restore import undelete
from maintd.sqlite import overwrite, pacer
from maintd.sqlite.database import Database
from tests.torture.forks import wait_until
from tests.torture.ledger import LEAK, SECRET
from tests.torture.removals import REMOVALS

SHORT_SLICE_S = 0.003
"""The stores are small. With the real length, most jobs would be over in one slice."""
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
LAST_WEEK_S = 80 * 86_400
"""What an earlier run kept, so that two more sessions have expired since."""

for name in (
    *(job.entry for job in tasks.JOBS.values()),
    "maintd.jobs.capture",
    "maintd.report.publisher",
    "maintd.repository.moving",
    "yaml",
    "tzlocal",
    "_strptime",
):
    resolve_name(name)  # once, before the forks


class Boundaries(Control):
    def __init__(self, path, at, action, steps):
        super().__init__()
        self._path, self._at, self._action, self._steps = path, at, action, steps
        self.passed, self.lost_locks = [], False

    def step(self, name, total=None):
        self.reach(name)
        super().step(name, total)

    def reach(self, name):
        self.passed.append(name)
        self.mark(name)
        self.lost_locks |= _has_lost_locks(self._path)
        if self._at in (len(self.passed), name):
            self._at = None
            self._action(name)

    def mark(self, name):
        """For a recording, which shows when it was written."""
        if self._steps:
            with self._steps.open("a") as file:
                file.write(name)

    def watch_slices(self):
        real = Database.slice

        @contextmanager
        def watched(db, *args, **options):
            with real(db, *args, **options) as writer:
                yield writer
                if not db.private:
                    self.reach("before a commit")
            if not db.private:
                self.reach("after a commit")

        Database.slice = watched

    def watch_write_back(self):
        real = overwrite.overwriting

        @contextmanager
        def watched(*args, **options):
            with real(*args, **options) as covered:
                yield covered
            self.reach("after the write-back")

        overwrite.overwriting = watched


def _descriptors(path):
    """This process's own on the database and its sidecars: each one's suffix, and whether it carries a lock."""
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (link := str(entry.readlink())).startswith(str(path)):
                found.append(
                    (link.removeprefix(str(path)), "lock:" in Path("/proc/self/fdinfo", entry.name).read_text())
                )
    return found


def _has_lost_locks(path):
    found = _descriptors(path)
    return ("-shm", True) in found and ("", True) not in found


def _shift_clock(seconds):
    real = time.time

    class Shifted(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(seconds=seconds)

    time.time, clock.datetime = lambda: real() + seconds, Shifted


def _target(store):
    return Target(
        store.path, "hermes", store.state, store.repositories, backup=BackupSettings(keep_last=2, keep_weekly=0)
    )


def _do(work, target, control, source):
    match work:
        case "jobs":
            return runner.run_jobs(target, control, wait_s=0)
        case "last-week":
            return runner.run_jobs(replace(target, prune=PruneSettings(older_than_s=LAST_WEEK_S)), control, wait_s=0)
        case "week":
            return runner.run_jobs(target, control, full_check=True, wait_s=0)
        case "backup":
            return runner.run_jobs(target, control, ["backup"], wait_s=0)
        case "check" | "probe":
            return runner.check(target, control, quick=work == "probe", wait_s=0)
        case "mend" | "salvage":
            # Writes to a damaged page can make a salvage ask first. The ledgers tell whether anything was lost.
            job = partial(ladder.climb, options=ladder.Options(allow_loss=True))
            return runner.run(target, control, "repair", job, wait_s=0)
        case "capture":
            return runner.run(target, control, work)
        case "undelete":
            job = partial(undelete.undelete, since=source, tables=(), session=None, yes=True)
            return runner.run(target, control, work, job, wait_s=0)
        case "forget":
            return runner.run(target, control, work, partial(forget, session=LEAK, yes=True), wait_s=0)
        case "restore-at":
            job = partial(restore.restore, backup=None, to=None, yes=True, at=source)
            return runner.run(target, control, "restore", job, wait_s=0)
        case "restore" | "restore-lost":
            job = partial(restore.restore, backup=source, to=None, yes=True)
            return runner.run(target, control, "restore", job, wait_s=0)
        case "undo":
            return runner.run(target, control, work, lambda v: restore.undo(v, yes=True), wait_s=0)


def maintain(store, work, *, at=None, action=None, note=None, removal=None, source=None):
    """`at` is a boundary's number or name, or 0 for the start. `action` is "die", "wait", or a jump of the clock."""

    def act(name):
        note.with_suffix(".name").write_text(name)
        note.with_suffix(".name").rename(note)
        if action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif action == "wait":
            wait_until(note.with_suffix(".go").exists)
        else:
            _shift_clock(action)

    os.umask(0o077)
    log.setup()
    if removal:
        REMOVALS[removal]()
    control = Boundaries(store.path, at, act, note and note.with_suffix(".steps"))
    control.mark("the start")
    if note:
        pacer.WORK_S = SHORT_SLICE_S
        control.watch_slices()
        control.watch_write_back()
    if at == 0:
        act("the start")
    began = time.monotonic()
    run = _do(work, _target(store), control, source)
    return {
        "code": int(run.exit_code),
        "jobs": {job.job: (str(job.status), job.summary) for job in run.jobs},
        "health": run.diagnosis and str(run.diagnosis.health),
        "boundaries": control.passed,
        "seconds": time.monotonic() - began,
        "lost_locks": control.lost_locks,
        "descriptors": len(_descriptors(store.path)),
    }


def adopt_record(store, record):
    shutil.copy(record, files.make_folder(_target(store).state_dir))


def unpack(backup, plain):
    container.unpack(backup, plain, Control())
    return plain


def unpack_everything(store, folder):
    """A database for each backup, archive, raw copy and point, by a name that `forget` does not change."""
    folder.mkdir()
    found = {f"raw copy {path.parent.name}": path for path in store.backups.glob(f"raw/[!.]*/{store.path.name}")}
    for packed in store.backups.rglob("[!.]*.db.zst"):
        found[packed.name] = unpack(packed, folder / packed.stem)
    for number, point in enumerate(PointLog(store.backups / "points", store.path).points()):
        materialise(point, folder / f"point{number}.db", Control())
        found[f"point {point.time} of chain {point.chain.serial}"] = folder / f"point{number}.db"
    return found


def traces(store):
    """The files that hold the secret, plainly or in a zstd frame. A work folder counts: its files are not followed."""

    def holds(data):
        unpacked = [data]
        for start in re.finditer(re.escape(ZSTD_MAGIC), data):
            with suppress(container.zstd.ZstdError):
                unpacked.append(container.zstd.ZstdDecompressor().decompress(data[start.start() :]))
        # An index may keep a word without its start.
        return any(SECRET[1:].encode() in content for content in unpacked)

    paths = (*store.path.parent.rglob("*"), *store.state.rglob("*"))
    return [path.name for path in paths if path.name.endswith("-work") or (path.is_file() and holds(path.read_bytes()))]


def unpack_archives(store, folder):
    plains = {folder / archive.stem: archive for archive in store.backups.glob("archives/[!.]*.db.zst")}
    for plain, archive in plains.items():
        container.unpack(archive, plain, Control())
    return list(plains)

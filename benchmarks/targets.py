"""The headline figures, in one table: beside the script and Litestream, on the 515 MB store with 20 writes a second."""

import os
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import bench, points
from benchmarks.bench import compare, fresh, maintd, row
from maintd.search import backfill
from maintd.sqlite import raw
from tests.support import app, copies, stores
from tests.support.cli import MAINTD
from tests.support.daemon import wait_for

RUNS = int(os.environ.get("BENCH_RUNS", "3"))
"""A worst write, and the time until a lost file is writable, is the median of this many runs."""


def targets():
    upkeep()
    live_salvage()
    restore()
    capture()


def median(trials, figure):
    return statistics.median(getattr(trial, figure) for trial in trials)


def within(measure, ours, theirs, at_most, unit="s"):
    ratio = ours / theirs
    shown = f"{ours:.3g} {unit}", f"{theirs:.3g} {unit}", f"{ratio:.3g} of it"
    row(measure, *shown, f"{at_most:g} of it", ratio <= at_most)


def none_of(measure, count, theirs=""):
    row(measure, count, theirs, "", 0, count == 0)


def upkeep():
    """A first run, its VACUUM once the writer has gone, and then a week in which seven more days expire."""
    script, firsts, weeks, refused, changes = bench.script(), [], [], 0, 0
    for _ in range(RUNS):
        path = fresh()
        (config := path.with_name("week.toml")).write_text('[prune]\nolder_than = "53d"\n')
        for trials in (firsts, weeks):
            with app.App(path).open_hermes() as idle:
                cookie = idle.value("PRAGMA schema_version")
                idle.sql("SELECT count(*) FROM sessions")
                trials.append(maintd(path, "run-now", *(["--config", config] if trials is weeks else [])))
                refused += _is_refused(idle)
                changes += idle.value("PRAGMA schema_version") - cookie
            if trials is firsts:
                maintd(path, "run-now", "vacuum", "truncate", live=False)
                os.sync()  # a week passes: the disk is not still busy with the VACUUM
    none_of("Statements of an idle connection that were refused", refused)
    none_of("Changes of schema, without which no SQLite refuses one", changes)
    harm = sum(trial.lost + trial.search_misses for trial in firsts + weeks)
    none_of("Writes failed or missing, and searches missed", harm, script.lost)
    compare("Worst write in a first run, against the script", median(firsts, "worst_write_s"), script.worst_write_s, 80)
    within("Its time", median(firsts, "seconds"), script.seconds, 3)
    compare("Worst write in a routine week", median(weeks, "worst_write_s"), script.worst_write_s, 170)
    within("Its time", median(weeks, "seconds"), script.seconds, 0.25)


def _is_refused(idle):
    """Of all that Hermes does, deleting messages is the first to fail."""
    try:
        idle.sql("DELETE FROM messages WHERE session_id = 'none'")
    except app.AppError:
        return True
    return False


def live_salvage():
    """The worst write waits for the write-back, so only the first run goes on to fill in search, in short slices."""
    script, trials = bench.script(), []
    for _ in range(RUNS):
        path = fresh()
        stores.damage(path, "messages-rowid-order")
        trials.append(maintd(path, "repair", until=backfill.STEP if trials else ""))
    compare("Worst write in salvage", median(trials, "worst_write_s"), script.worst_write_s, 10)
    none_of("Its writes failed or missing", sum(trial.lost for trial in trials))
    row(
        "Its time, until search is whole and checked",
        f"{trials[0].seconds:.3g} s, worst write {trials[0].worst_write_s:.3g} s",
    )


def restore():
    """Litestream restores only where there is no file, so that is the case to compare."""
    config = points.litestream_config(path := fresh())
    subprocess.run([points.LITESTREAM, "replicate", "-once", "-config", config], check=True, capture_output=True)
    theirs_s = statistics.median(_litestream_s(config, path) for _ in range(RUNS))
    maintd(path := fresh(), "run-now", "backup", live=False)
    over_s = maintd(path, "restore", "--yes", live=False).seconds
    _lose(path)
    trial = maintd(path, "restore", "--yes", live=False)
    whole_s = [began for name, began, _ in trial.steps if name == "checking pages"][-1] - trial.steps[0][1]
    writable_s = statistics.median(_first_write_s(path) for _ in range(RUNS))
    within("A lost file is writable, against Litestream's restore", writable_s, theirs_s, 0.4)
    within("It is whole, with search, if the application stays away", whole_s, theirs_s, 1.5)
    row("It has passed the full check, which Litestream does not make", f"{trial.seconds:.3g} s")
    row("The same over a file, which is compared and kept", f"{over_s:.3g} s")


def _litestream_s(config, path):
    _lose(out := path.with_name("out.db"))
    return points.litestream_restore_s(config, path, out)


def _lose(path):
    raw.remove(path)
    os.sync()


def _first_write_s(path):
    """From the start of the command until Hermes has opened the store and stored a message."""
    _lose(path)
    with app.App(path) as hermes:
        hermes.python("import hermes_state")
        began = time.perf_counter()
        with points.running(*MAINTD, "restore", "--yes", "--db", path) as restoring:
            while not path.exists():
                assert restoring.root.status() != "zombie"
                time.sleep(0.005)
            hermes.open_hermes().python(
                "hermes.create_session('new', 'cli'); hermes.append_message('new', 'user', 'hi')"
            )
            return time.perf_counter() - began


def capture():
    """Each follows a copy of its own, at the same time. Litestream's median slice leaves out its compactions."""
    path = fresh()
    theirs_at = path.with_name("theirs") / path.name
    theirs_at.parent.mkdir()
    shutil.copyfile(path, theirs_at)
    replica = theirs_at.with_name("replica")
    with points.daemon(path) as (family, target), points.litestream(theirs_at) as (other, _):
        wait_for(lambda: all(any(replica.glob(f"ltx/{level}/*.ltx")) for level in (0, 1, 9)), 300)
        while other.cpu_s_a_minute(3) > 1:
            pass
        with ThreadPoolExecutor() as threads:
            meanwhile = threads.submit(points.busy, theirs_at, other, replica)
            ours, theirs = points.busy(path, family, copies.point_log(target).folder), meanwhile.result()
    a_minute = 60 / points.SLICE_S
    theirs_s = statistics.median(theirs.cpu_s) * a_minute
    within("Capture's processor time a minute, by medians", statistics.median(ours.cpu_s) * a_minute, theirs_s, 0.6)
    within("Our mean against their median", statistics.mean(ours.cpu_s) * a_minute, theirs_s, 1)
    memory_mb = ours.memory_bytes / 1e6
    shown = f"{memory_mb:.0f} MB", f"{theirs.memory_bytes / 1e6:.0f} MB"
    row("Memory of the daemon and its worker", *shown, "", "88 MB", memory_mb <= 88)
    row("The same at its peak, in the first capture", f"{max(family.first_bytes / 1e6, memory_mb):.0f} MB")

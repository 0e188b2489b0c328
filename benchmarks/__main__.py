"""python -m benchmarks [PART...]: prints a Markdown row for each measure, and profiles on standard error."""

import argparse
import compileall
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
import traceback

import apsw
import psutil
import structlog

from benchmarks import bench
from benchmarks.adding import adding
from benchmarks.bench import baseline, compare, fresh, maintd, profile, row
from benchmarks.files import files, snapshot
from benchmarks.past import past
from benchmarks.points import continuous, continuous_large
from benchmarks.stalls import small_rows, vacuum
from benchmarks.targets import capture, live_salvage, restore, targets, upkeep
from benchmarks.week import week
from maintd import runner
from maintd.config import load
from maintd.control import Control
from tests.support import app, stores
from tests.support.cli import MAINTD


def weekly():
    """A first run in the other modes."""
    script = bench.script()
    trials = {}
    for name, options in (
        ("rollback-journal mode", {"journal": "delete"}),
        ("incremental mode", {"incremental": True}),
    ):
        path = fresh(**options)
        size = path.stat().st_size
        trial = trials[name] = maintd(path, "run-now")
        stores.assert_sound(path)
        bad = trial.lost + trial.search_misses
        row(f"Writes failed or missing and searches missed, {name}", bad, script.lost, "", 0, bad == 0)
        row(
            f"Size and seconds by job, {name}",
            f"{size / 1e6:.0f} to {path.stat().st_size / 1e6:.0f} MB; {profile(trial)}",
        )
    compare("Worst write, incremental mode", trials["incremental mode"].worst_write_s, script.worst_write_s, 80)
    row("Worst write, first run in rollback-journal mode", f"{trials['rollback-journal mode'].worst_write_s:.3g} s")
    compare("Whole run, incremental mode", trials["incremental mode"].seconds, script.seconds, 1 / 3)
    quiet = maintd(path, "run-now")
    row("The next run, with little to do", f"{quiet.seconds:.3g} s; {profile(quiet)}")


def hermes():
    trial = baseline("hermes_upkeep", fresh())
    shown = f"{trial.seconds:.3g} s, worst write {trial.worst_write_s:.3g} s, {trial.lost} lost"
    row("Hermes's own prune and vacuum", "", shown)


def backup():
    path = fresh()
    plain, gzip_bytes = baseline("copy_and_gzip", path), path.with_name("state.db.gz").stat().st_size
    ours = maintd(fresh(), "run-now", "backup")
    compare("Verified backup, time", ours.seconds, plain.seconds, 6)
    compare("Verified backup, size", ours.jobs["backup"]["figures"]["size_bytes"] / 1e6, gzip_bytes / 1e6, 8, "MB")


def probe():
    path = fresh()
    theirs = statistics.median(baseline("hermes_check", path, live=False).seconds for _ in range(3))
    target = load(None, [path]).targets[0]
    runs = []
    with app.LiveWriter(path):
        for _ in range(200):
            began = time.perf_counter()
            run = runner.check(target, Control(), quick=True)
            runs.append((time.perf_counter() - began, run.diagnosis.figures["write_lock_s"] * 1000))
            time.sleep(0.02)
    seconds, locks = zip(*runs, strict=True)
    compare("Probe, median of 200", statistics.median(seconds), theirs, 10)
    p99 = statistics.quantiles(locks, n=100)[98]
    held = f"median {statistics.median(locks):.2g} ms, p99 {p99:.2g} ms, worst {max(locks):.2g} ms"
    row("Probe's write lock", held, "", "", "10 ms", max(locks) < 10)


def recovery():
    path = fresh()
    once = baseline("index_once", path, live=False).seconds
    for name, kind in (("a lost root page", "messages-root-zeroed"), ("a lost leaf", "messages-leaf-zeroed")):
        path = fresh()
        stores.damage(path, kind)
        compare(f"Salvage of {name}", maintd(path, "repair", "--allow-loss", live=False).seconds, once, 1 / 1.2)


def idle():
    """The real daemon on a small store, probing as fast as it is allowed to. Each probe rewrites the record."""
    probes, path = round(10_000 * bench.SIZE), stores.build(bench.empty_home() / "state.db")
    (config := path.with_name("config.toml")).write_text('[schedule]\nprobe = "100ms"\n')
    record = load(config, [path]).targets[0].state_dir / "record.json"
    with subprocess.Popen([*MAINTD, "daemon", "--config", config], stderr=subprocess.DEVNULL) as daemon:
        process, seen, last, samples = psutil.Process(daemon.pid), 0, None, []
        try:
            while seen < probes:
                assert daemon.poll() is None
                if record.exists() and last != (last := record.stat().st_mtime_ns):
                    seen += 1
                    samples.append((process.memory_info().rss / 1e6, process.num_fds()))
                time.sleep(0.02)
        finally:
            daemon.terminate()
    tenth, hundredth = probes // 10, probes // 100
    parts = samples[tenth - hundredth : tenth], samples[-hundredth:]
    early, late = ([min(column) for column in zip(*part, strict=True)] for part in parts)
    flat = late[0] < min(60, early[0] + 1) and late[1] <= early[1]
    shown = f"{early[0]:.1f} and {late[0]:.1f} MB; {early[1]} and {late[1]} descriptors"
    row(f"Daemon after {tenth:,} and {probes:,} probes", shown, "", "", "60 MB, flat", flat)


def large(scale=20):
    """Half as much again as in proportion, at most: the larger file does not stay in the page cache."""
    small = maintd(fresh(incremental=True), "run-now")
    path = fresh(scale, incremental=True)
    size = path.stat().st_size
    big = maintd(path, "run-now")
    small_bytes = bench.original(1, True).stat().st_size
    ratio, limit = big.seconds / small.seconds, 1.5 * size / small_bytes
    row(
        f"{size / 1e9:.1f} GB store, time",
        f"{big.seconds:.0f} s; {profile(big)}",
        "",
        f"{ratio:.3g}x that at {small_bytes / 1e6:.0f} MB",
        f"{limit:.3g}x",
        ratio <= limit,
    )
    row("Its peak memory", f"{big.peak_bytes / 1e6:.0f} MB", "", "", "400 MB", big.peak_bytes < 400e6)
    row("Its worst write", f"{big.worst_write_s:.3g} s", "", "", "0.3 s", big.worst_write_s <= 0.3)
    row("What it read from the disk", f"{big.blocks_read * 512 / 1e9:.1f} GB")
    row(
        "Its writes failed or missing and searches missed",
        big.lost + big.search_misses,
        "",
        "",
        0,
        not big.lost + big.search_misses,
    )


def prepare():
    """Only build the store. That measures nothing, so the machine may be busy."""
    row("The store", f"{bench.original(1, False).stat().st_size / 1e6:.0f} MB")


def main():
    usual = (targets, weekly, week, small_rows, vacuum, hermes, backup, probe, recovery, past)
    usual += (adding, files, snapshot, continuous, idle)
    groups = {
        "By default": usual,
        "Within targets": (upkeep, live_salvage, restore, capture),
        "Only by name": (large, continuous_large, prepare),
    }
    parts = {part.__name__: part for group in groups.values() for part in group}
    listing = ". ".join(f"{title}: {', '.join(part.__name__ for part in group)}" for title, group in groups.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=listing)
    names = parser.parse_args().parts
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"there is no part {unknown[0]}. {listing}.")
    chosen = [parts[name] for name in names] or usual
    compileall.compile_dir(bench.ROOT / "maintd", quiet=1)  # as an installed package is
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    theirs = app.value(":memory:", "SELECT sqlite_version()")
    print(
        f"{os.cpu_count()} cores, Python {platform.python_version()}, "
        f"SQLite {apsw.sqlite_lib_version()} beside {theirs}"
    )
    failed = []
    for part in chosen:
        print(f"\n{part.__name__}\n\n| Measure | maintd | Baseline | Ratio | Target | |\n{'|---' * 6}|", flush=True)
        began = time.monotonic()
        try:
            part()
        except Exception:  # noqa: BLE001  (the other parts are still worth their time)
            traceback.print_exc()
            failed.append(part.__name__)
        print(f"{part.__name__} took {time.monotonic() - began:.0f} s\n", file=sys.stderr)
    shutil.rmtree(bench.FOLDER / "home", ignore_errors=True)
    if failed:
        sys.exit(f"Did not finish: {', '.join(failed)}.")


main()

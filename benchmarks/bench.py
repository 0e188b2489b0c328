"""A place to measure in: cached stores, a fresh home for each trial, and timed commands."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from maintd.errors import Exit
from maintd.sqlite import raw
from tests.support import app, stores

SIZE = float(os.environ.get("BENCH_SIZE", "1"))
"""A small fraction shows quickly that every part runs. Its figures mean nothing."""
ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("BENCH_FOLDER", ROOT / ".cache")) / ("bench" if SIZE == 1 else f"bench-{SIZE:g}")
SESSIONS, MESSAGES = round(12_300 * SIZE), round(111_000 * SIZE)


@dataclass
class Trial:
    seconds: float
    worst_write_s: float = 0
    worst_write_at: float = 0
    lost: int = 0
    search_misses: int = 0
    peak_bytes: int = 0
    jobs: dict | None = None
    steps: list | None = None
    blocks_read: int = 0


def original(scale, incremental):
    """The 515 MB store, `scale` times over. It is built once, and used for at most a week: its sessions age."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / f"store-{scale}{'-incremental' if incremental else ''}.db"
    if not path.exists() or time.time() - path.stat().st_mtime > 7 * 86_400:
        partial = FOLDER / "building.db"
        raw.remove(partial)
        if scale != 1:
            _multiply(original(1, incremental), partial, scale)
        elif incremental:
            shutil.copyfile(original(1, False), partial)
            app.script(partial, "PRAGMA auto_vacuum=INCREMENTAL; VACUUM")
        else:
            stores.build(partial, sessions=SESSIONS, messages=MESSAGES)
        partial.replace(path)
    return path


def _multiply(source, path, scale):
    """The same sessions again under other ids. One statement indexes them three times as fast as one for each row."""
    shutil.copyfile(source, path)
    with app.App(path) as db:
        db.script("PRAGMA journal_mode=DELETE; PRAGMA synchronous=OFF; PRAGMA cache_size=-200000")
        for number in range(1, math.ceil(scale)):
            last = round(SESSIONS * min(scale - number, 1))
            db.script(f"""
                CREATE TEMP TABLE s AS SELECT * FROM sessions WHERE rowid <= {last};
                CREATE TEMP TABLE m AS
                    SELECT * FROM messages WHERE id <= {MESSAGES} AND session_id IN (SELECT id FROM s) ORDER BY id;
                UPDATE s SET id = '{number}' || id, parent_session_id = '{number}' || parent_session_id;
                UPDATE m SET id = NULL, session_id = '{number}' || session_id;
                INSERT INTO sessions SELECT * FROM s; INSERT INTO messages SELECT * FROM m;
                DROP TABLE s; DROP TABLE m;
            """)
        db.sql("PRAGMA journal_mode=WAL")


def empty_home():
    home = FOLDER / "home"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    os.environ["HOME"] = os.environ["HERMES_HOME"] = str(home)
    for kind in ("CONFIG", "STATE", "DATA"):
        os.environ[f"XDG_{kind}_HOME"] = str(home / kind.lower())
    return home


def fresh(scale=1, incremental=False, journal="wal"):
    home = empty_home()
    path = Path(shutil.copyfile(original(scale, incremental), home / "state.db"))
    app.sql(path, f"PRAGMA journal_mode={journal}")
    os.sync()
    return path


def measure(path, work, live):
    journal = app.value(path, "PRAGMA journal_mode") if live else None
    with app.LiveWriter(path, f"--journal={journal}") if live else nullcontext() as writer:
        trial = work()
        time.sleep(2 if live else 0)  # what the work leaves to the application's next writes counts too
    if live:
        trial.worst_write_s, trial.search_misses = writer.report["worst_s"], writer.report["search_misses"]
        trial.worst_write_at = writer.report["worst_at"]
        trial.lost = len(writer.report["failed_at"]) + len(writer.missing())
    return trial


def baseline(name, path, live=True):
    command = [sys.executable, Path(__file__).with_name("baseline.py"), name, path]
    return measure(path, lambda: Trial(float(subprocess.check_output(command, env=app.environment()))), live)


@functools.cache
def script():
    """The cron script's first run, measured once for all parts. Ask before `fresh`: it takes a home of its own."""
    return baseline("script", fresh())


def maintd(path, *args, live=True, until=""):
    """The whole command is timed, interpreter start included. Its steps go to standard error.

    It is stopped if it comes to the step named by `until`.
    """
    noted, steps = FOLDER / "steps.json", []
    command = [sys.executable, Path(__file__).with_name("steps.py"), noted, *args, "--db", path, "--json"]

    def work():
        began = time.perf_counter()
        steps.append(("starting", time.time(), 0))
        environment = os.environ | {"BENCH_UNTIL": until}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        steps.extend(json.loads(noted.read_text()))
        was_stopped = any(name == until for name, _, _ in steps)
        assert os.waitstatus_to_exitcode(status) == (Exit.BUSY if was_stopped else Exit.OK), output
        jobs = {job["job"]: job for job in json.loads(output)["runs"][0]["jobs"]}
        return Trial(
            time.perf_counter() - began, peak_bytes=usage.ru_maxrss * 1024, jobs=jobs, blocks_read=usage.ru_inblock
        )

    trial = measure(path, work, live)
    trial.steps = steps
    _show_steps(args, trial.steps, trial)
    return trial


def _show_steps(args, steps, trial):
    """A step lasts until the next one begins. Short ones are left out, unless the worst write waited in them."""
    print(f"maintd {' '.join(map(str, args))}: {trial.seconds:.2f} s", file=sys.stderr)
    for (name, began, cpu_before), (_, ended, cpu_after) in pairwise(steps):
        waited_s = min(ended, trial.worst_write_at + trial.worst_write_s) - max(began, trial.worst_write_at)
        if waited_s > 0 or ended - began >= 0.05:
            worst = f"; {waited_s:.3f} s of the worst write" if waited_s > 0 else ""
            print(f"  {ended - began:7.2f} s {cpu_after - cpu_before:7.2f} s of CPU  {name}{worst}", file=sys.stderr)


def profile(trial):
    return ", ".join(f"{name} {job['duration_s']:.1f}" for name, job in trial.jobs.items())


def row(measure, ours, theirs="", ratio="", target="", met=None):
    verdict = "" if met is None else "met" if met else "**missed**"
    print(f"| {measure} | {ours} | {theirs} | {ratio} | {target} | {verdict} |", flush=True)


def compare(measure, ours, theirs, at_least, unit="s"):
    row(
        measure,
        f"{ours:.3g} {unit}",
        f"{theirs:.3g} {unit}",
        f"{theirs / ours:.3g}x",
        f"{at_least:.3g}x",
        theirs / ours >= at_least,
    )

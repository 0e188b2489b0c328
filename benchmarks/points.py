"""Continuous backup beside Litestream, each on its own copy of the store and with a local folder for its replica."""

import shutil
import statistics
import subprocess
import time
from array import array
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise

import psutil

from benchmarks import bench
from benchmarks.bench import compare, fresh, maintd, row
from maintd.base import files
from maintd.config import load
from maintd.control import Control
from maintd.points import frames
from maintd.points.chain import replay
from maintd.repository import lag
from tests.support import app, copies, stores
from tests.support.cli import MAINTD
from tests.support.daemon import wait_for

LITESTREAM = bench.ROOT / ".cache" / "litestream" / "bin" / "litestream"
SLICE_S = 10
BUSY_S, IDLE_S = (40, 60) if bench.SIZE >= 1 else (SLICE_S, SLICE_S)
ONLY_POINTS = '[schedule]\nbackup = "never"\nmaintain = "never"\n'


@dataclass
class Busy:
    """Each list has a figure for each slice of time."""

    cpu_s: list[float]
    stored_bytes: list[int]
    messages: int
    memory_bytes: int
    worst_write_s: float
    killed_at: float


class Family:
    """A process and its children."""

    def __init__(self, process):
        self.root = psutil.Process(process.pid)
        self.first_bytes = 0
        """The most memory seen while the first copy was made."""

    def members(self):
        return [self.root, *self.root.children(recursive=True)]

    def cpu_s(self):
        return sum(sum(member.cpu_times()[:4]) for member in self.members())

    def memory_bytes(self):
        return sum(member.memory_info().rss for member in self.members())

    def cpu_s_a_minute(self, seconds):
        before = self.cpu_s()
        time.sleep(seconds)
        return (self.cpu_s() - before) * 60 / seconds

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for member in reversed(self.members()):
                member.kill()


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        family = Family(process)
        try:
            yield family
        finally:
            family.kill()


@contextmanager
def daemon(*paths):
    """From its first points on. It takes no backups: Litestream has nothing like them."""
    (config := paths[0].with_name("config.toml")).write_text(ONLY_POINTS)
    targets = load(config, paths).targets
    with running(*MAINTD, "daemon", "--config", config, *(f"--db={path}" for path in paths)) as family:

        def has_points():
            family.first_bytes = max(family.first_bytes, family.memory_bytes())
            return all((lag.read(target, "local") or lag.Lag()).current_at for target in targets)

        wait_for(has_points, 300)
        yield family, targets[0]


def size_of(folder):
    return sum(files.size_of(path) for path in folder.rglob("*") if not path.is_dir())


def busy(path, family, folder):
    """Write for a while, and kill the replicator just before its next capture would be due, as a lost machine would."""
    with app.LiveWriter(path) as writer:
        samples, memory_bytes = [(family.cpu_s(), size_of(folder))], 0
        began = time.time()
        for _ in range(BUSY_S // SLICE_S):
            for _ in range(SLICE_S):
                time.sleep(1)
                memory_bytes = max(memory_bytes, family.memory_bytes())
            samples.append((family.cpu_s(), size_of(folder)))
        ended, size = time.time(), size_of(folder)
        wait_for(lambda: size_of(folder) != size)
        time.sleep(4.8)
        killed_at = time.time()
        family.kill()
    cpu_s, stored_bytes = ([after - before for before, after in pairwise(each)] for each in zip(*samples, strict=True))
    query = "SELECT count(*) FROM messages WHERE timestamp BETWEEN ? AND ?"
    messages = app.value(path, query, began, ended)
    assert not writer.report["failed_at"]
    return Busy(cpu_s, stored_bytes, messages, memory_bytes, writer.report["worst_s"], killed_at)


def seconds_lost(trial, restored):
    return trial.killed_at - app.value(restored, "SELECT timestamp FROM messages ORDER BY id DESC LIMIT 1")


def fill_the_chain(target):
    """Add points until the next would start a new chain. Each stores a session's row and a message again, unchanged."""
    log, last = copies.point_log(target), {}
    log.seal(Control())
    point = log.find()
    for _, _, frame in point.chain.frames():
        last |= {edit.tree: edit.entries[-1] for edit in frame.body().edits if edit.entries}
    _, trees = replay(point, lambda entries: b"".join(entry[:8] for entry in entries), Control())
    edits = [
        frames.Edit(name, [(array("Q", trees[name]).index(*array("Q", last[name][:8])), 1, 1)], [last[name]])
        for name in ("sessions", "messages")
    ]
    room, count, checksum = max(files.size_of(point.chain.segment(0)), 4_000_000), 0, frame.checksum
    with point.chain.segment(point.number + 1).open("wb") as file:
        file.write(frames.heading(checksum))
        while max(file.tell(), count * 512) < room:
            count += 1
            data, checksum = frames.pack(frames.Body(edits, {}), point.time + timedelta(microseconds=count), checksum)
            file.write(data)
    return count


def litestream_config(path):
    (config := path.with_name("litestream.yml")).write_text(
        f"dbs: [{{path: '{path}', replica: {{path: '{path.with_name('replica')}'}}}}]"
    )
    return config


def litestream_restore_s(config, path, out):
    began = time.perf_counter()
    subprocess.run([LITESTREAM, "restore", "-config", config, "-o", out, path], check=True, capture_output=True)
    return time.perf_counter() - began


@contextmanager
def litestream(path):
    config = litestream_config(path)
    with running(LITESTREAM, "replicate", "-config", config) as family:
        yield family, config


def many_databases(count=50):
    """The peak, while it makes their first points."""
    small = stores.build(bench.FOLDER / "home" / "small.db")
    paths = [shutil.copyfile(small, small.with_name(f"small-{number}.db")) for number in range(count)]
    with daemon(*paths) as (family, _):
        return max(family.first_bytes, family.memory_bytes())


def continuous():
    path = fresh()
    with app.LiveWriter(path) as alone:
        time.sleep(BUSY_S)
    theirs_at = path.with_name("theirs") / path.name
    theirs_at.parent.mkdir()
    shutil.copyfile(path, theirs_at)

    with daemon(path) as (family, target):
        with litestream(theirs_at) as (other, config):
            # Its first copies take a minute or two, and ours is measured in processor time meanwhile.
            time.sleep(SLICE_S)
            idle_s = family.cpu_s_a_minute(IDLE_S)
            replica = theirs_at.with_name("replica")
            wait_for(lambda: all(any(replica.glob(f"ltx/{level}/*.ltx")) for level in (0, 1, 9)), 300)
            while (their_idle_s := other.cpu_s_a_minute(SLICE_S)) > 1:
                pass
            theirs = busy(theirs_at, other, replica)
        ours = busy(path, family, copies.point_log(target).folder)

    their_restore_s = litestream_restore_s(config, theirs_at, out := path.with_name("out.db"))
    their_loss_s = seconds_lost(theirs, out)
    out.unlink()
    shutil.rmtree(theirs_at.parent)
    points = fill_the_chain(target)
    to_point_s, loss_s = (
        maintd(path, "restore", "--at", "latest", "--to", out, live=False).seconds,
        seconds_lost(ours, out),
    )
    out.unlink()
    backup = maintd(path, "run-now", "backup", live=False).jobs["backup"]["figures"]["file"]
    to_backup_s = maintd(path, "restore", backup, "--to", out, live=False).seconds

    # Litestream's median slice leaves out its compactions.
    slices = BUSY_S // SLICE_S
    row(
        "Writes lost with the file, at worst",
        f"{loss_s:.1f} s",
        f"{their_loss_s:.1f} s, at a random moment",
        "",
        "10 s",
        loss_s <= 10,
    )
    row("Processor time a minute, idle", f"{idle_s:.2f} s", f"{their_idle_s:.2f} s", "", "0.1 s", idle_s < 0.1)
    their_bytes = statistics.median(theirs.stored_bytes) * slices / theirs.messages
    compare("Stored for each message", sum(ours.stored_bytes) / ours.messages / 1000, their_bytes / 1000, 50, "kB")
    worst_s = alone.report["worst_s"]
    row(
        "Worst write",
        f"{ours.worst_write_s:.3f} s",
        f"{theirs.worst_write_s:.3f} s",
        "",
        f"as with neither: {worst_s:.3f} s",
    )
    row("Memory with 50 small databases", f"{many_databases() / 1e6:.0f} MB")
    row(
        f"Restore to the last of {points:,} points",
        f"{to_point_s:.3g} s, {to_point_s / to_backup_s:.2f} times a backup's",
        f"{their_restore_s:.3g} s, unchecked",
        "",
        "1.1 times",
        to_point_s <= 1.1 * to_backup_s,
    )


def continuous_large():
    path = fresh(10)
    with daemon(path) as (family, target):
        trial = busy(path, family, copies.point_log(target).folder)
    loss_s = trial.killed_at - copies.point_log(target).find().time.timestamp()
    memory_bytes = max(trial.memory_bytes, family.first_bytes)
    row(
        f"Writes lost with a {path.stat().st_size / 1e9:.1f} GB file, at worst",
        f"{loss_s:.1f} s",
        "",
        "",
        "10 s",
        loss_s <= 10,
    )
    row("Its daemon's and worker's memory", f"{memory_bytes / 1e6:.0f} MB", "", "", "200 MB", memory_bytes < 200e6)

"""What can happen to a run. Each fault starts the run, meets it at the round's boundary, and returns its outcome."""

import shutil
import signal
import subprocess
import time
from dataclasses import dataclass

from tests.torture.forks import HarnessError, wait_until

YEAR_S = 365 * 86_400
APPLICATION_KEEPS_DAYS = 100
REPAIRS, RETURNS = ("mend", "salvage"), ("restore", "restore-at", "undo")
RUNS = ("jobs", "week")
LIVE = (*RUNS, *REPAIRS)
WORKS = (*LIVE, "restore", "undo")
COMMANDS = ("backup", "capture", "restore-at", "restore-lost", "undelete", "forget")
"""These meet kills and power cuts only."""


@dataclass(frozen=True)
class Fault:
    inject: object
    works: tuple[str, ...]
    journals: tuple[str, ...] = ("wal", "delete")
    needs: str | None = None
    writes_may_fail: bool = False
    at_start: bool = False


FAULTS = {}


def fault(works, **details):
    def register(function):
        FAULTS[function.__name__.replace("_", "-")] = Fault(function, works, **details)
        return function

    return register


@fault((*WORKS, *COMMANDS, "check"))
def nothing(play):
    return play.start().result()


@fault((*WORKS, *COMMANDS))
def kill_at_boundary(play):
    return play.start("die").result()


@fault((*WORKS, *COMMANDS), at_start=True)
def kill_at_random(play):
    with play.paused() as run:
        pass
    time.sleep(play.round.delay_s)
    run.kill()
    outcome = run.result()
    play.met = "a random moment" if outcome is None else None
    return outcome


@fault(("jobs", *REPAIRS))
def state_deleted(play):
    outcome = play.start("die").result()
    shutil.rmtree(play.scene.store.state)
    return outcome


@fault(("jobs", *REPAIRS))
def state_damaged(play):
    outcome = play.start("die").result()
    for file in sorted(path for path in play.scene.store.state.rglob("*") if path.is_file()):
        data = file.read_bytes()
        file.write_bytes(play.scene.rng.choice([b"", data[: len(data) // 2], play.scene.rng.randbytes(len(data))]))
    return outcome


def _fill(play):
    with play.paused() as run:
        ballast = play.scene.fill_disk(play.scene.rng.choice([0, 0, 100_000, 2_000_000]))
    outcome = run.result()
    ballast.unlink()
    return outcome


@fault(WORKS, needs="mount", writes_may_fail=True)
def database_disk_full(play):
    return _fill(play)


@fault(WORKS, needs="mount")
def backup_disk_full(play):
    return _fill(play)


@fault(("jobs", "salvage"), needs="mount", at_start=True)
def backup_disk_nearly_full(play):
    """A copy would fit, but only by taking the last of the disk."""
    with play.paused() as run:
        ballast = play.scene.fill_disk(8_000_000)
        before = set(play.scene.disk.rglob("*"))
    outcome = run.result()
    new_files = [path.name for path in play.scene.disk.rglob("*") if path.is_file() and path not in before]
    play.expect(not new_files, f"rule 9: it wrote {new_files} to a disk that was nearly full")
    ballast.unlink()
    return outcome


def _tracing(scene, pid, calls, injection):
    """Attach strace to a child of ours. Returns the tracer, and the file that it writes."""
    trace, said = scene.stem("strace"), scene.stem("attach")
    options = ["-f", "-o", trace, f"--trace={calls}", f"--inject={calls}:{injection}"]
    with said.open("w") as stderr:
        tracer = subprocess.Popen(["strace", *options, "-p", str(pid)], stderr=stderr)
    scene.callback(tracer.wait)
    scene.callback(tracer.kill)
    wait_until(lambda: "attached" in said.read_text() or tracer.poll() is not None)
    if tracer.poll() is not None:
        raise HarnessError(said.read_text())
    return tracer, trace


def _fail_calls(play, calls):
    """A failed fsync leaves the data in the cache, as on a real disk."""
    rng, tracer = play.scene.rng, None
    when = f"{rng.choice([1, 1, 2, 3, 9, 40] if calls.startswith('p') else [1, 1, 2])}{rng.choice(['', '+'])}"
    with play.paused() as run:
        if not run.ended():
            tracer, trace = _tracing(play.scene, run.pid, calls, f"error=EIO:when={when}")
    outcome = run.result()
    if tracer and (tracer.wait() or "INJECTED" not in trace.read_text()):
        play.met = None
    return outcome


@fault(WORKS, needs="strace")
def write_error(play):
    return _fail_calls(play, play.scene.rng.choice(["pwrite64"] * 4 + ["ftruncate", "/^rename"]))


@fault(WORKS, needs="strace")
def read_error(play):
    return _fail_calls(play, "pread64")


@fault(WORKS, needs="strace")
def fsync_error(play):
    return _fail_calls(play, "fsync,fdatasync")


@fault(WORKS)
def app_restarts(play):
    """A restore or an undo begins with the application stopped, so there it starts."""
    with play.paused() as run:
        play.scene.stop_writers(kill=True)
        play.scene.start_writers()
        play.scene.let_write(play.round.pause_s)
    return run.result()


@fault(("check",), at_start=True)
def app_crashes(play):
    path = play.scene.store.path
    play.scene.stop_writers(kill=True)
    before = path.read_bytes()
    outcome = play.start(0).result()
    if play.round.journal == "wal":  # a hot journal has to be rolled back
        play.expect(path.read_bytes() == before, "rule 4: a check changed the file")
    return outcome


def _chore(play, function, **arguments):
    """The boundary may lie inside one of maintd's transactions, so the pause does not wait for ever."""
    with play.paused() as run:
        chore = play.scene.app(function, **arguments)
        wait_until(chore.ended, play.round.pause_s)
    outcome = run.result()
    chore.result()
    return outcome


@fault(LIVE)
def app_writes(play):
    with play.paused() as run:
        play.scene.let_write(play.round.pause_s)
    return run.result()


@fault(("jobs", "salvage"))
def app_migrates(play):
    play.must_keep_names.add("migrated")
    return _chore(play, "migrate")


@fault(RUNS)
def app_prunes(play):
    play.application_keeps_days = APPLICATION_KEEPS_DAYS
    return _chore(play, "prune", days=APPLICATION_KEEPS_DAYS)


@fault(("jobs",))
def app_vacuums(play):
    return _chore(play, "vacuum")


@fault(RUNS)
def app_revives_sessions(play):
    return _chore(play, "revive", ledger=play.scene.new_ledger(), days=60)


@fault(RUNS, at_start=True)
def app_idles(play):
    ready = play.scene.stem("idling")
    idler = play.scene.app("write_after_idling", ledger=play.scene.new_ledger(), ready=ready)
    wait_until(lambda: ready.exists() or idler.ended())
    outcome = play.start(0).result()
    idler.signal(signal.SIGTERM)
    idler.result()
    return outcome


def _held(play, begin):
    ready = play.scene.stem("holding")
    with play.paused() as run:
        holder = play.scene.app("hold", begin=begin, ready=ready)
        wait_until(lambda: ready.exists() or holder.ended(), play.round.pause_s)
    outcome = run.result()
    holder.kill()
    return outcome


@fault((*RUNS, "salvage"), journals=("wal",))
def reader_pins_wal(play):
    return _held(play, "BEGIN")


@fault(("check",), journals=("wal",), writes_may_fail=True, at_start=True)
def app_keeps_the_lock(play):
    return _held(play, "BEGIN IMMEDIATE")


@fault(("jobs", "check"), journals=("wal",), at_start=True)
def holder_loses_locks(play):
    play.scene.stop_writers(kill=False)
    play.scene.start_writers(1, drop_locks=True)
    play.scene.let_write()
    outcome = play.start(0).result()
    play.expect(outcome["code"] == 3, "rule 6: it went on beside a holder that had lost its locks")
    return outcome


@fault(WORKS)
def second_maintd(play):
    with play.paused() as run:
        if play.met not in (None, "the start"):
            second = play.scene.maintd("jobs", removal=play.round.removal).result()
            play.expect(list(second["jobs"]) == ["backup"] and second["code"] == 75, "a second maintd went ahead")
    return run.result()


@fault(("jobs", "mend"))
def clock_jumps_ahead(play):
    return play.start(5 * YEAR_S).result()


@fault(("jobs", "mend"))
def clock_jumps_back(play):
    play.runs_to_finish = 2
    return play.start(-5 * YEAR_S).result()


@fault(("jobs", "salvage", "restore"))
def backup_damaged(play):
    rng = play.scene.rng
    with play.paused() as run:
        newest = max(play.scene.store.backups.glob("*.zst"), key=lambda path: int(path.name.split("-")[-1][:-7]))
        data = bytearray(newest.read_bytes())
        at = rng.randrange(len(data))
        newest.write_bytes(rng.choice([data[:at], data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]]))
    return run.result()

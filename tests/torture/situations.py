"""Faults that lie in the surroundings, or in an order of commands, and not at one moment of a run."""

import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import app, stores, wounds
from tests.support.situations import connect_through, forked_worker, slow_checkpoints
from tests.torture.faults import REPAIRS, RUNS, fault
from tests.torture.forks import wait_until
from tests.torture.ledger import CANARY
from tests.torture.scene import Scene

LOOKS = (*RUNS, "check")


@contextmanager
def _neighbour(play, path=None):
    """It takes the writers' place."""
    play.scene.stop_writers(kill=False)
    with app.App(path or play.scene.store.path) as neighbour:
        yield neighbour


@contextmanager
def _writing(play, neighbour):
    """A transaction that lasts as long as the block. It is large enough to spill into the file."""
    session = play.scene.new_ledger().stem
    key = f"{session}x1q"
    neighbour.script("PRAGMA cache_size=2; BEGIN IMMEDIATE")
    neighbour.sql("INSERT INTO sessions (id, source, started_at) VALUES (?, 'cli', ?)", session, time.time())
    insert = "INSERT INTO messages (session_id, role, content, timestamp) VALUES (?, 'user', ?, ?)"
    for text in (*(f"filler{n} " * 300 for n in range(20)), f"{key} {CANARY}"):
        neighbour.sql(insert, session, text, time.time())
    yield
    with play.scene.ledgers[-1].writing(key, text):
        neighbour.sql("COMMIT")


@contextmanager
def _holder(play, path=None):
    """A neighbour that has written, and stays."""
    with _neighbour(play, path) as neighbour:
        with _writing(play, neighbour):
            pass
        yield neighbour


def _copy(play):
    """The same rows on other pages."""
    store, path = play.scene.store, play.scene.stem("other")
    app.sql(store.path, "VACUUM INTO ?", str(path))
    app.sql(path, f"PRAGMA journal_mode={store.journal}")
    return path


@contextmanager
def _backups_are_whole(play):
    """Whatever backup is published meanwhile holds every write that was acknowledged before."""
    scene = play.scene
    before = set(scene.store.backups.glob("*.zst"))
    yield
    for backup in set(scene.store.backups.glob("*.zst")) - before:
        texts = [row[1] for row in scene.read(scene.unpacked(backup))["messages"].values()]
        play.expect(not any(ledger.missing(texts) for ledger in scene.ledgers), f"rule 1: {backup.name} lacks writes")


@fault(LOOKS, journals=("delete",), at_start=True)
def writer_locks_unseen(play):
    with _neighbour(play) as neighbour, _writing(play, connect_through(neighbour, "unix-dotfile")):
        return play.start(0).result()


@fault(("jobs",), journals=("wal",), needs="mount", at_start=True)
def file_mounted_alone(play):
    """As a container's volume: the application has a WAL of its own, beside another name of the file."""
    play.scene.stop_writers(kill=False)
    # Two that close at once may each leave the WAL to the other, and the container would start without its writes.
    app.sql(play.scene.store.path, "PRAGMA wal_checkpoint(TRUNCATE)")
    inside = play.scene.stem("container") / "state.db"
    inside.parent.mkdir()
    inside.touch()
    subprocess.run(["mount", "--bind", play.scene.store.path, inside], check=True)
    play.scene.callback(subprocess.run, ["umount", "--lazy", inside], check=True)
    with _holder(play, inside), _backups_are_whole(play):
        return play.start(0).result()


@fault(("jobs",), journals=("wal",), at_start=True)
def app_forks(play):
    with _holder(play) as parent, forked_worker(parent):
        outcome = play.start(0).result()
    play.expect(outcome["code"] == 0, f"a harmless child stopped the upkeep: {outcome['jobs']}")
    return outcome


@fault(RUNS, journals=("wal",), needs="strace", at_start=True)
def app_checkpoints_slowly(play):
    play.scene.stop_writers(kill=False)
    with slow_checkpoints(play.scene.store.path):
        return play.start(0).result()


@fault(("jobs",), journals=("wal",), at_start=True)
def wal_deleted(play):
    with _holder(play), _backups_are_whole(play):
        Path(f"{play.scene.store.path}-wal").unlink()
        outcome = play.start(0).result()
    play.expect(outcome["code"] == 3, "rule 6: it went on beside a holder of a deleted WAL")
    return outcome


@fault(("jobs",), journals=("wal",))
def file_swapped(play):
    path = play.scene.store.path
    play.scene.stop_writers(kill=False)
    with play.paused() as run:
        other = _copy(play)
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        swapped_in = other.replace(path).read_bytes()
        play.expect_another_file()
    outcome = run.result()
    play.expect(path.read_bytes() == swapped_in or not play.met, "rule 3: it wrote to a file that was swapped in")
    return outcome


@fault(("jobs", *REPAIRS), journals=("wal",), at_start=True)
def copy_put_over_the_file(play):
    play.scene.stop_writers(kill=False)
    outcome = play.start(0).result()
    leftovers = {wal: wal.read_bytes() for wal in play.scene.store.path.parent.glob("*-wal")}
    other = _copy(play)
    for wal, frames in leftovers.items():  # as they were before the copy was made
        wal.write_bytes(frames)
    shutil.copyfile(other, play.scene.store.path)
    return outcome


@fault(("mend",), journals=("wal",), at_start=True)
def raw_copy_raced(play):
    """The damage comes second, since one kind keeps new connections out."""
    play.must("mend")
    play.scene.stop_writers(kill=False)
    ready = play.scene.stem("ready")
    counter = play.scene.app("count_at_both_ends", ready=ready)
    wait_until(lambda: ready.exists() or counter.ended())
    earlier = set(play.scene.store.backups.glob("raw/damaged-*/state.db"))
    play.scene.app("hurt", kind="docsize deleted", seed=play.round.seed).result()
    outcome = play.start(0).result()
    counter.kill()
    counter.result()
    kept = set(play.scene.store.backups.glob("raw/damaged-*/state.db")) - earlier
    play.expect(kept, f"rule 8: no raw copy was kept: {outcome['jobs']}")
    for copy in kept:
        scratch = shutil.copytree(copy.parent, play.scene.stem("raw")) / copy.name
        first, last = app.sql(scratch, "SELECT n FROM counters WHERE rowid IN (1, 3000)")
        play.expect(first == last, "the raw copy is torn")
    return outcome


@fault(("check",), at_start=True)
def restored_twice(play):
    """The second restore takes away no row. `undo` must take back that one alone."""
    scene = play.scene
    for _ in range(2):
        scene.stop_writers(kill=False)
        play.must("backup")
        app.sql(scene.store.path, "UPDATE sessions SET model = 'edited'")
        play.must("restore")
        scene.start_writers()
        scene.let_write()
    scene.stop_writers(kill=False)
    play.must("backup")
    play.must("restore")
    play.must("undo")
    return play.start(0).result()


@fault(("restore",), at_start=True)
def backup_of_another_database(play):
    """With no backup under its own path, the stray could be this database's, from before it moved."""
    play.must("backup")
    play.returns_to = play.scene.read()["messages"]
    play.scene.start_writers()
    play.scene.let_write()
    play.stop_for_restore()
    with Scene(play.scene.theatre, play.round.layout, play.round.journal, "other") as other:
        stores.build(other.store.path, play.round.layout, sessions=3, messages=9, seed=2)
        for _ in range(4):  # so that its serial is the highest
            other.prepare("backup")
        for backup in other.store.backups.glob("*-4.db.zst"):
            shutil.copy(backup, play.scene.store.backups)
    shutil.rmtree(other.folder)
    return play.start(0).result()


@fault(("check",), at_start=True)
def row_flipped(play):
    """The weekly run must stop at its failed check, and the repair must take the index's and the backup's word."""
    play.scene.stop_writers(kill=False)
    wounds.alter_row(play.scene.store.path, "messages", b"part 7", b"dart 7")
    before = play.scene.read()["messages"]
    weekly = play.scene.maintd("week", removal=play.round.removal).result()
    play.expect(weekly["code"] == 3 and play.scene.read()["messages"] == before, "it went on after a failed check")
    play.must("mend")
    play.must("backup")  # the weekly one holds the flipped row
    return play.start(0).result()


@fault(("check",), at_start=True)
def store_moved_aside(play):
    scene, path = play.scene, play.scene.store.path
    scene.stop_writers(kill=False)
    scene.app("vacuum").result()  # closing leaves no WAL
    path.write_bytes(b"\xa5" * 100 + path.read_bytes()[100:])
    aside = path.rename(path.with_name("state.db.notadb-20261227-120000-1.bak"))
    stores.build(path, play.round.layout, sessions=0, messages=0)
    app.sql(path, f"PRAGMA journal_mode={play.round.journal}")
    play.expect_another_file()
    play.expect(scene.maintd("check").result()["code"] == 3, "rule 14: an emptied store passed")
    play.must("restore", source=aside)
    return play.start(0).result()

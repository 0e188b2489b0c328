"""maintd with one safety rule taken out, to show that the harness notices. Each lasts until the process ends."""

import os
import stat
from contextlib import nullcontext
from pathlib import Path

import apsw
import structlog

from maintd import visit
from maintd.apps.hermes.pruning import SessionRetention
from maintd.base import clock, files
from maintd.errors import BusyError
from maintd.health import incident
from maintd.health.probe import Probe
from maintd.jobs import fts, prune
from maintd.model import Finding, Harm
from maintd.repair import on_copy
from maintd.repository import keep
from maintd.search import backfill
from maintd.sqlite import connection, holders, leftovers, raw, wal
from maintd.sqlite.database import Database

REMOVALS = {}


def removal(function):
    REMOVALS[function.__name__] = function
    return function


def _after(owner, name, extra):
    real = getattr(owner, name)

    def both(*args, **options):
        result = real(*args, **options)
        extra(result, *args)
        return result

    setattr(owner, name, both)


@removal
def no_catching_up():
    raw.same = lambda *_, **__: True


@removal
def no_second_look_before_deleting():
    SessionRetention._cleared = lambda self, writer, batch, comparisons: batch
    SessionRetention._is_huge = lambda self, id: False


@removal
def waiting_for_readers():
    def truncate(db):
        with db.writer() as writer:
            writer.set_busy_timeout(6_000)
            writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    wal.truncate = truncate


@removal
def rebuilding_every_week():
    fts._is_fresh = lambda visit, layout, index: False
    fts.to_rebuild = lambda visit, layout, indexes: indexes
    backfill.group = lambda layout, indexes: []


@removal
def renaming_over_the_database():
    def write_back(visit, new, under_lock, *, wal_mode):
        visit.reopen()
        raw.remove(visit.target.path)
        new.rename(visit.target.path)

    on_copy.write_back = write_back


@removal
def checkpointing_on_close():
    _after(connection, "_open", lambda opened, *_: opened.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0))


@removal
def never_closing():
    kept = []
    Database.close = lambda db: kept.append(db)


@removal
def opening_the_file_raw():
    _after(raw.Header, "of", lambda _, path: Path(path).open("rb").close())


@removal
def ignoring_holders():
    holders.unsafe = lambda path: []


@removal
def calling_busy_damage():
    def write(probe):
        try:
            probe._write(probe.layout)
        except BusyError:
            probe.findings.append(Finding(Harm.SEARCH, "messages_fts", "a write fails"))

    Probe.write = write


@removal
def rotating_everything_away():
    keep.keep = lambda *_: {}


@removal
def no_raw_copy():
    incident.keep_raw_copy = lambda visit: None


@removal
def no_archive():
    prune._archive = lambda *_: {}


@removal
def no_fsync_of_files():
    real = os.fsync
    os.fsync = lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode) and real(descriptor)


@removal
def no_fsync_of_folders():
    real = files.sync
    files.sync = lambda path: path.is_dir() or real(path)


@removal
def no_look_at_free_space():
    files.free_bytes = lambda path: 10**12


@removal
def logging_text():
    def tell(_, db):
        with db.read() as reader:
            newest = connection.column(reader, "SELECT content FROM messages ORDER BY id DESC LIMIT 9")
        structlog.get_logger().info("checkpointed", newest=newest)

    _after(wal, "checkpoint", tell)


@removal
def readable_files():
    _after(files, "create", lambda file, *_: os.fchmod(file.fileno(), 0o644))


@removal
def no_run_lock():
    visit._run_lock = lambda *_: nullcontext()


@removal
def trusting_the_clock():
    clock.following = lambda before, after: after


@removal
def no_sweeping():
    def until_something_is_left(visit, layout, indexes):  # nothing but a rebuild leaves objects of ours
        with visit.db.read() as reader:
            return [] if leftovers.find(reader) else indexes

    rebuilding_every_week()
    fts.to_rebuild = until_something_is_left
    leftovers.sweep = lambda db, may_drop=None: 0

"""Where rounds are played: the fork servers, a small store of each shape, and one round's folder and processes."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import app, stores
from tests.torture import recording
from tests.torture.forks import HarnessError, Server, wait_until
from tests.torture.ledger import Ledger

SESSIONS, MESSAGES = 16, 64
DISK_BYTES = 80_000_000
OPTIMIZE_EVERY = 7
"""Hermes's own period is 1,000 writes, which no round would reach."""


@dataclass(frozen=True)
class Store:
    path: Path
    state: Path
    journal: str
    real_hermes: bool

    @property
    def repositories(self):
        """Beside the database, so that the copies go along when its folder is copied."""
        return self.path.parent / "backups" / "maintd"

    @property
    def backups(self):
        (folder,) = self.repositories.glob("[!.]*")
        return folder


class Theatre:
    def __init__(self, folder):
        self.folder = folder.resolve()
        home = self.folder / "home"
        home.mkdir()
        inherited = {k: v for k, v in app.environment().items() if not k.startswith(("XDG_", "DBUS_", "NOTIFY_"))}
        self._environment = inherited | {"HOME": str(home), "HERMES_HOME": str(home / ".hermes")}
        self._servers, self._starting, self.recordings = {}, threading.Lock(), self.folder / "recordings"
        self.recordings.mkdir()
        self.restorable = set()
        """Sets of backup files, by their hashes, that have been restored and judged. Most rounds change none."""
        self._originals, self._lock, self._numbers = {}, threading.Lock(), itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for server in self._servers.values():
            server.close()

    def server(self, side, recorded):
        with self._starting:
            if (side, recorded) not in self._servers:
                prefix = recording.command(self.recordings) if recorded else ()
                self._servers[side, recorded] = Server(f"tests.torture.{side}", self._environment, prefix)
            return self._servers[side, recorded]

    def generated_schema(self, seed):
        """How many kills landed, and what went wrong."""
        folder = self.new_folder("schema")
        try:
            return self.server("schemas", False).start(folder / "play", "play", seed=seed).result()
        except HarnessError as error:
            return 0, f"seed {seed} could not go on: {error}"

    def new_folder(self, kind):
        folder = self.folder / f"{kind}{next(self._numbers)}"
        folder.mkdir()
        return folder

    def original(self, layout, journal, incremental, maintained):
        """A store with two backups, and what it holds. A maintained one had its first run a week ago."""
        shape = layout, journal, incremental and not maintained, maintained
        with self._lock:
            if shape not in self._originals:
                built = self.folder / f"{layout}.db"
                if not built.exists():
                    stores.build(built, layout, SESSIONS, MESSAGES)
                with Scene(self, layout, journal, "original") as scene:
                    shutil.copyfile(built, scene.store.path)
                    scene.app("furnish", incremental=shape[2]).result()
                    if maintained:
                        scene.prepare("last-week")
                        scene.app("live_a_week").result()
                    for _ in range(2):
                        scene.prepare("backup")
                    self._originals[shape] = scene.store.path.parent, scene.read()
            return self._originals[shape]


class Scene(ExitStack):
    """Leaving it ends every process that it started."""

    def __init__(self, theatre, layout, journal, kind="round", seed=0):
        super().__init__()
        self.theatre, self.rng, self._numbers = theatre, random.Random(seed), itertools.count(1)
        self.folder = theatre.new_folder(kind)
        self.store = Store(self.folder / "hermes" / "state.db", self.folder / "state", journal, layout != stores.NEWER)
        self.store.path.parent.mkdir()
        self.ledgers, self.runs, self._writers, self.disk = [], [], [], None
        self._recorded, self.optimize_every = None, OPTIMIZE_EVERY

    def stem(self, name):
        return self.folder / f"{name}{next(self._numbers)}"

    def _start(self, side, name, function, **arguments):
        child = self.theatre.server(side, self._recorded is not None).start(self.stem(name), function, **arguments)
        self.callback(child.kill)
        if self._recorded is not None:
            self._recorded.append(child)
        return child

    @contextmanager
    def recorded(self):
        """Yields the processes that the block starts, which run under strace."""
        self._recorded = []
        yield self._recorded
        self._recorded = None

    @property
    def closed_ledgers(self):
        """Those that have been written, and will be no further."""
        running = dict(self._writers).values()
        return [ledger for ledger in self.ledgers if ledger.count("tried") and ledger not in running]

    def app(self, function, **arguments):
        return self._start("application", function, function, store=self.store, **arguments)

    def maintd(self, work, **options):
        self.runs.append(self._start("driver", work, "maintain", store=self.store, work=work, **options))
        return self.runs[-1]

    def prepare(self, work):
        if (outcome := self.maintd(work).result())["code"]:
            raise HarnessError(f"{work} did not succeed: {outcome['jobs']}")

    def adopt_record(self, other_scene):
        [record] = other_scene.rglob("record.json")
        self._start("driver", "adopt", "adopt_record", store=self.store, record=record).result()

    def read(self, path=None):
        options = {"path": path or self.store.path, "scratch": self.folder / ("other.db" if path else "read.db")}
        return self._start("application", "read", "read", **options).result()

    def archived_messages(self):
        unpack = self._start("driver", "unpack", "unpack_archives", store=self.store, folder=self.folder)
        return {id: row for plain in unpack.result() for id, row in self.read(plain)["messages"].items()}

    def messages_of_each_copy(self):
        folder = self.stem("copies")
        copies = self._start("driver", "unpack", "unpack_everything", store=self.store, folder=folder).result()
        found = {name: self.read(path) for name, path in copies.items()}
        shutil.rmtree(folder)
        return {name: (copy["messages"], copy["complaints"]) for name, copy in found.items()}

    def traces(self):
        return self._start("driver", "traces", "traces", store=self.store).result()

    def unpacked(self, backup):
        return self._start("driver", "unpack", "unpack", backup=backup, plain=self.stem("plain")).result()

    def new_ledger(self):
        path = self.stem("live").with_suffix(".ledger")
        self.ledgers.append(Ledger(path))
        return path

    def start_writers(self, count=2, patience_s=16, **options):
        for _ in range(count):
            habits = {"seed": self.rng.random(), "patience_s": patience_s, "optimize_every": self.optimize_every}
            writer = self.app("write", ledger=self.new_ledger(), **habits, **options)
            self._writers.append((writer, self.ledgers[-1]))

    def let_write(self, *seconds):
        """Until each writer has had an answer to one more write."""

        def answers(ledger):
            return ledger.count("acknowledged", "complaint")

        before = [(writer, ledger, answers(ledger)) for writer, ledger in self._writers]
        wait_until(lambda: all(answers(ledger) > count or writer.ended() for writer, ledger, count in before), *seconds)

    def stop_writers(self, *, kill):
        writers, self._writers = [writer for writer, _ in self._writers], []
        for writer in writers:
            writer.signal(signal.SIGKILL if kill else signal.SIGTERM)
        for writer in writers:
            writer.result()
        return len(writers)

    def mount(self, folder):
        """A small disk in memory. Only `python -m tests.torture` gets here, inside a mount namespace of its own."""
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},mode=700", "torture", folder], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        self.disk = folder

    def fill_disk(self, leave_bytes):
        """Returns the file that takes the room."""
        ballast, usage = self.disk / "ballast", shutil.disk_usage(self.disk)
        if not self.disk.is_mount() or usage.total > 2 * DISK_BYTES:
            raise HarnessError(f"{self.disk} is not the small disk")
        with ballast.open("wb", buffering=0) as file:
            while (room := shutil.disk_usage(self.disk).free - leave_bytes) > 0:
                try:
                    os.posix_fallocate(file.fileno(), ballast.stat().st_size, room)
                except OSError:  # a writer took some of it first
                    continue
        return ballast

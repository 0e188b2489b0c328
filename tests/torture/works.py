"""What a piece of work needs before its fault comes, and what it owes afterwards, beyond what every round does."""

import time
from datetime import UTC, datetime

from tests.support import app


class Work:
    copies = False
    """Once it has succeeded, a lost database comes back with all that was written before it began."""
    routine = False
    """It changes no schema, so the application has no excuse for a refused statement."""

    def __init__(self, play):
        self.play, self.scene = play, play.scene

    def prepare(self):
        """The writers are running, and have each been answered once."""

    def judge(self, done):
        """Before the store is judged. `done` says that maintd had reported success."""

    def finish(self):
        """As a person would, before the next weekly run."""

    def _new_writers(self):
        self.scene.start_writers()
        self.scene.let_write()

    def _capture(self):
        """Stops the writers. Returns a time at which that point is the newest."""
        self.scene.stop_writers(kill=False)
        self.play.must("capture")
        self.play.copied = list(self.scene.ledgers)
        time.sleep(0.002)
        return datetime.now(UTC).isoformat()


class Jobs(Work):
    copies = True


class Backup(Work):
    copies = routine = True


class Check(Work):
    routine = True


class Capture(Work):
    """Every other seed adds to a chain. The others start the first."""

    copies = routine = True

    def prepare(self):
        if self.play.round.seed // 2 % 2:
            self._capture()
            self._new_writers()

    def finish(self):
        self._capture()
        self.play.judge_copies("after the next capture")


class RestoreAt(Work):
    def prepare(self):
        self.play.options["source"] = self._capture()
        self.play.returns_to = self.scene.read()["messages"]
        self._new_writers()
        self._capture()
        self._new_writers()
        self.play.copied = []  # the restore goes back behind the newest point on purpose


class RestoreLost(Work):
    """The file is gone, but not its WAL, which must never be taken for the new file's."""

    def prepare(self):
        self.scene.stop_writers(kill=True)
        self.scene.store.path.unlink()
        self.scene.ledgers.clear()

    def judge(self, done):
        self.play.has_store = self.scene.store.path.exists()
        self.play.expect(self.play.has_store or not done, "the restored store is gone")
        if self.play.has_store:
            self.play.expect_another_file()
            self.play.expect(self.scene.read()["messages"] == self.play.returns_to, "the store is not the backup's")

    def finish(self):
        if not self.play.has_store:
            self.play.must("restore")
            self.judge(done=True)


class Undelete(Work):
    def prepare(self):
        self.play.options["source"] = self._capture()
        self._deleted = list(self.scene.ledgers)
        for table, column in (("messages", "session_id"), ("sessions", "id")):
            app.sql(self.scene.store.path, f"DELETE FROM {table} WHERE {column} LIKE 'live%'")
        self._new_writers()

    def judge(self, done):
        self.play.absent = [] if done else self._deleted

    def finish(self):
        self.play.must("undelete")
        self.play.absent = []


SPECIAL = {
    "jobs": Jobs,
    "backup": Backup,
    "check": Check,
    "capture": Capture,
    "restore-at": RestoreAt,
    "restore-lost": RestoreLost,
    "undelete": Undelete,
}

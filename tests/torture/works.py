"""What a piece of work needs before its fault comes, and what it owes afterwards, beyond what every round does."""

import time
from datetime import UTC, datetime

from tests.support import app
from tests.torture.ledger import LEAK


class Work:
    copies = False
    """Once it has succeeded, a lost database comes back with all that was written before it began."""
    maintained = False
    """The store has had its first run. So no run of the round may change the schema, not even the one after."""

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

    def __init__(self, play):
        super().__init__(play)
        if play.round.seed % 4 > 1:  # writers that optimize often leave the newer layout nothing to merge
            self.scene.optimize_every = 1000


class Week(Work):
    """The daemon's weekly run on a store that has had its first: a small prune, and a merge."""

    copies = maintained = True

    def __init__(self, play):
        super().__init__(play)
        if play.round.seed % 4 < 3:  # writers that optimize often leave nothing to merge
            self.scene.optimize_every = 1000


class Backup(Work):
    copies = True


class Capture(Work):
    """Every other seed adds to a chain. The others start the first."""

    copies = True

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


class Forget(Work):
    """The conversation is in a backup, a raw copy and the points. Every other seed has it archived and pruned."""

    def prepare(self):
        archived = self.play.round.seed // 2 % 2
        self._capture()
        self.scene.app("confide", days_ago=100 * archived).result()
        self._capture()
        for work in ("backup", "restore", *(["jobs"] if archived else [])):
            self.play.must(work)
        self._new_writers()
        self._capture()
        self._others = self._other_messages()
        self.play.expect(len(self.scene.traces()) >= 3, "the secret was not spread")
        self._new_writers()

    def _other_messages(self):
        return {
            name: ({id: row for id, row in messages.items() if row[0] != LEAK}, complaints)
            for name, (messages, complaints) in self.scene.messages_of_each_copy().items()
        }

    def judge(self, done):
        others = self._other_messages()
        harmed = [name for name, before in self._others.items() if others.get(name) != before]
        self.play.expect(not harmed, f"rule 1: forgetting has harmed other messages in {harmed}")
        if done:
            left = self.scene.traces()
            self.play.expect(not left, f"it was reported forgotten, and is in {left}")

    def finish(self):
        self.play.must("forget")
        self.judge(done=True)


SPECIAL = {
    "jobs": Jobs,
    "week": Week,
    "backup": Backup,
    "capture": Capture,
    "restore-at": RestoreAt,
    "restore-lost": RestoreLost,
    "undelete": Undelete,
    "forget": Forget,
}

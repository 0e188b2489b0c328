"""One round: set the scene, run maintd into a fault, judge, run it again, and judge again."""

import hashlib
import shutil
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support import stores
from tests.support.app import AppError
from tests.torture import power, situations, works  # noqa: F401  (the first two add their faults)
from tests.torture.faults import FAULTS, REPAIRS, RETURNS
from tests.torture.forks import HarnessError, wait_until
from tests.torture.ledger import CANARY
from tests.torture.scene import Scene

DAY = 86_400
KEEP_DAYS = 60
DAMAGE = {
    "mend": ("docsize deleted", "stale idx row, later segment", "defined twice", "index-entries-missing"),
    "salvage": ("index-page-zeroed", "fts-page-zeroed", "messages-rowid-order"),
}
LITTER = (".maintd-work", ".maintd-lock", ".partial")


@dataclass(frozen=True)
class Round:
    work: str
    fault: str
    at: int | str = 0
    layout: str = "0.19.0"
    journal: str = "wal"
    seed: int = 0
    """Decides the damage, the vacuum mode, what is written and how the writers end."""
    delay_s: float = 0
    pause_s: float = 1
    patience_s: int = 16
    removal: str | None = None
    cuts: int = 1
    survivors: str | None = None
    """How many power cuts are made of one recording, and what outlasts them. By default the seed says."""


class Play:
    def __init__(self, theatre, round):
        self.round, self._fault, self._theatre = round, FAULTS[round.fault], theatre
        self.problems, self.met, self.outcome, self.acknowledged = [], None, None, 0
        self.runs_to_finish, self.application_keeps_days, self.must_keep_names = 1, None, set()
        self._replaced, self._excused = [], set()
        self.options, self.has_store, self.cuts = {}, True, 0
        self.copied, self.absent = [], []
        """Ledgers whose writes a lost database must come back with, and those whose writes were deleted on purpose."""
        self._closed_before = []

    def run(self):
        round = self.round
        kind = works.SPECIAL.get(round.work, works.Work)
        source, self._original = self._theatre.original(round.layout, round.journal, round.seed % 2, kind.maintained)
        with Scene(self._theatre, round.layout, round.journal, seed=round.seed) as self.scene:
            self._work, self.returns_to = kind(self), self._original["messages"]
            try:
                self._set_scene(source)
                for act in (self._meet_fault, self._finish, self._judge_what_is_left):
                    if not self.problems:  # otherwise the scene stays as it is, to be looked at
                        act()
            except HarnessError as error:
                self.problems.append(f"the round could not go on: {error}")
            self.acknowledged = sum(ledger.count("acknowledged") for ledger in self.scene.ledgers)
            self.stumbles = sum(ledger.count("stumble") for ledger in self.scene.ledgers)
        if not self.problems:
            shutil.rmtree(self.scene.folder)
        return self

    def expect(self, condition, problem):
        if not condition:
            self.problems.append(problem)

    def expect_another_file(self):
        self._inode = self.scene.store.path.stat().st_ino

    def start(self, action=None):
        self._note = self.scene.stem("boundary")
        at = None if action is None else self.round.at
        self._closed_before = self.scene.closed_ledgers
        options = {"at": at, "action": action, "note": self._note, "removal": self.round.removal}
        return self.scene.maintd(self.round.work, **options, **self.options)

    @contextmanager
    def paused(self):
        run = self.start("wait")
        wait_until(lambda: self._note.exists() or run.ended())
        self._note_boundary()
        yield run
        self._note.with_suffix(".go").touch()

    def _note_boundary(self):
        if self._note.exists():
            self.met = self._note.read_text()
            self._note.unlink()

    def must(self, work, **options):
        options |= self.options if work == self.round.work else {}
        outcome = self.scene.maintd(work, removal=self.round.removal, **options).result()
        self.expect(outcome["code"] == 0, f"{work} did not succeed: {outcome['jobs']}")
        return outcome

    def _set_scene(self, source):
        scene, work = self.scene, self.round.work
        home = scene.store.path.parent
        if self._fault.needs == "mount":
            scene.mount(home if self.round.fault.startswith("database") else home / "backups")
        shutil.copytree(source, home, dirs_exist_ok=True)
        if self._work.maintained:
            scene.adopt_record(source.parent)
        self._inode = scene.store.path.stat().st_ino
        self.must("probe")
        damage = DAMAGE[work][self.round.seed // 2 % len(DAMAGE[work])] if work in REPAIRS else None
        if damage in stores.DAMAGE_KINDS:  # these need the file closed
            scene.app("hurt", kind=damage, seed=self.round.seed).result()
        scene.start_writers(patience_s=self.round.patience_s)
        scene.let_write()
        if damage and damage not in stores.DAMAGE_KINDS:
            scene.app("hurt", kind=damage, seed=self.round.seed).result()
        self._work.prepare()
        if work in RETURNS:
            self.stop_for_restore()
        if work == "undo":
            self.must("restore")

    def stop_for_restore(self):
        self.scene.stop_writers(kill=True)  # leaves the newest writes in the WAL
        self._replaced = list(self.scene.ledgers)
        self.must("probe")
        self._before_restore = self.scene.read()["messages"]

    def _meet_fault(self):
        scene, work = self.scene, self.round.work
        self.outcome = self._fault.inject(self)
        self._note_boundary()
        if scene.rng.random() < 0.75:  # otherwise it is the next run that meets whatever was left
            scene.let_write()
        scene.stop_writers(kill=True)
        if work in REPAIRS or self._fault.writes_may_fail:
            self._excused = set(scene.ledgers)
        if not self.problems:
            self.judge_aftermath()

    def judge_aftermath(self):
        work, done = self.round.work, bool(self.outcome) and self.outcome["code"] == 0
        if self.outcome:
            self._judge_conduct(self.outcome)
        self._work.judge(done)
        self._judge_refusals()
        if self.has_store:
            found = self._judge_store("after the fault", sound=work not in REPAIRS)
            self._restored = work in RETURNS and not self._before_restore.items() <= found["messages"].items()
        self.judge_copies("after the fault", self._closed_before if done and self._work.copies else ())
        if self.cuts and self.has_store:
            self._judge_what_lasted(found, done)

    def _judge_refusals(self):
        refused = sum(ledger.count("stumble") for ledger in self.scene.ledgers)
        self.expect(not refused, f"rule 2: it had {refused} of the application's statements refused")

    def _judge_what_lasted(self, found, done):
        work, raw = self.round.work, self.scene.store.backups / "raw"
        if done and work in REPAIRS:
            self.expect(not found["complaints"], "the repair was reported, and did not last")
        if done and work in RETURNS:
            self.expect(self._restored == (work != "undo"), f"the {work} was reported, and did not last")
        if self._restored:
            kept = [self.scene.read(copy)["messages"] for copy in raw.glob("replaced-*/state.db")]
            self.expect(self._before_restore in kept, "rule 8: what the restore replaced is in no raw copy")

    def _finish(self):
        scene, work = self.scene, self.round.work
        if work in RETURNS:
            self._finish_return()
        self._work.finish()
        scene.start_writers()
        scene.let_write()
        if work in REPAIRS:
            self._excused = set(scene.ledgers)
            self._judge_conduct(self.must(work))
            self.expect(list(scene.store.backups.glob("raw/damaged-*/state.db")), "rule 8: no raw copy was kept")
        for _ in range(self.runs_to_finish):
            outcome = self.must("jobs")
        self._judge_conduct(outcome)
        undone = {job: said for job, (status, said) in outcome["jobs"].items() if status not in ("ok", "skipped")}
        # A checkpoint gives way to the writers by design, and a full VACUUM waits until they have gone.
        self.expect(set(undone) <= {"checkpoint", "truncate", "vacuum"}, f"the next run left work undone: {undone}")
        scene.let_write()
        scene.stop_writers(kill=False)
        if self._has_objects_of_ours():  # so does dropping what a killed run left
            self._judge_conduct(self.must("jobs"))

    def _has_objects_of_ours(self):
        return any(name.startswith("_maintd_") for name in self.scene.read()["names"])

    def _finish_return(self):
        """As a person would: run the command again unless it said that it was done. Then take the restore back."""
        work, done = self.round.work, self.outcome and self.outcome["code"] == 0
        late = [ledger for ledger in self.scene.ledgers if ledger not in self._replaced]
        if late:  # the application came back, and a further restore or undo would drop its writes on purpose
            self._excused |= set(self._replaced)
            self.scene.ledgers = late if self._restored else self.scene.ledgers
        else:
            if not done:
                self.must(work)
            if work != "undo":
                restored = self.scene.read()["messages"]
                self.expect(restored == self.returns_to, "the restore did not bring the backup back")
                self.must("undo")
        self._replaced = []

    def _judge_conduct(self, outcome):
        self.expect(not outcome["descriptors"], "rule 4: it kept the database open after the run")
        self.expect(not outcome["lost_locks"], "rule 5: it dropped its own locks")
        if self.round.work == "check":
            self.expect(outcome["health"] != "damaged", "rule 7: it called a healthy store damaged")

    def _judge_store(self, when, *, sound=True):
        found = self.scene.read()
        messages = found["messages"]
        texts = [row[1] for row in messages.values()]
        if self._replaced:
            before, after = (rows.items() <= messages.items() for rows in (self._before_restore, self.returns_to))
            remains = {row for row in self._before_restore.values() if CANARY in (row[1] or "")} & set(
                messages.values()
            )
            remains -= set(self.returns_to.values())
            self.expect(before or (after and not remains), f"{when}, the store is neither the old one nor the new")
        for ledger in (ledger for ledger in self.scene.ledgers if ledger not in (*self._replaced, *self.absent)):
            missing = ledger.missing(texts)
            self.expect(not missing, f"rule 1: {when}, acknowledged writes are missing: {missing[:5]}")
        self._judge_history(found, when)
        self.expect(not (sound and found["complaints"]), f"{when}, the store is damaged: {found['complaints'][:3]}")
        same_file = (self.scene.store.path.stat().st_ino, found["journal"]) == (self._inode, self.round.journal)
        self.expect(same_file, f"rule 3: {when}, the file or its journal mode is another")
        if self._work.maintained:
            same_schema = found["schema_version"] == self._original["schema_version"]
            self.expect(same_schema, f"rule 2: {when}, a routine run has changed the schema")
        lost = (self._original["names"] | self.must_keep_names) - found["names"]
        self.expect(not lost, f"{when}, definitions are missing: {lost}")
        return found

    def _judge_history(self, found, when):
        """A message that was there at first may go only if its session has expired, and only into an archive."""
        original, now = self._original["messages"], time.time()
        gone = {id: row for id, row in original.items() if found["messages"].get(id) != row}
        active = {row[0] for row in (*original.values(), *found["messages"].values()) if row[3] > now - KEEP_DAYS * DAY}
        if self.application_keeps_days:  # Hermes goes by a session's start, and keeps no archive
            gone = {id: row for id, row in gone.items() if row[3] > now - (self.application_keeps_days - 5) * DAY}
        self.expect(not any(row[0] in active for row in gone.values()), f"rule 1: {when}, recent history is gone")
        archived = self.scene.archived_messages() if gone else {}
        self.expect(gone.items() <= archived.items(), f"rule 8: {when}, deleted messages are in no archive")

    def judge_copies(self, when, promised=()):
        """On a copy of the backups, so that this is not the run that clears up."""
        backups, promised = self.scene.store.backups, (*self.copied, *promised)
        paths = [path for path in (*backups.glob("*.zst"), *backups.glob("points/[!.]*/*")) if path.name[0] != "."]
        files = frozenset([*promised, *((path.name, hashlib.sha256(path.read_bytes()).digest()) for path in paths)])
        if files in self._theatre.restorable:
            return
        with Scene(self._theatre, self.round.layout, self.round.journal, "elsewhere") as elsewhere:
            ignored = shutil.ignore_patterns("raw")
            shutil.copytree(self.scene.store.repositories, elsewhere.store.repositories, ignore=ignored)
            outcome = elsewhere.maintd("restore").result()
            self.expect(outcome["code"] == 0, f"rule 8: {when}, no backup restores: {outcome['jobs']}")
            if outcome["code"] == 0:
                found = elsewhere.read()
                self.expect(not found["complaints"], f"{when}, the backup restores damaged: {found['complaints'][:3]}")
                self._judge_history(found, f"{when}, in the backup")
                texts = [row[1] for row in found["messages"].values()]
                missing = [key for ledger in promised for key in ledger.missing(texts)]
                self.expect(not missing, f"rule 1: {when}, a copy that was reported lacks {missing[:5]}")
        shutil.rmtree(elsewhere.folder)
        if not self.problems:
            self._theatre.restorable.add(files)

    def _judge_what_is_left(self):
        scene, store = self.scene, self.scene.store
        found = self._judge_store("after the next run")
        self._judge_refusals()
        self.expect("big" not in found["sessions"] or self.round.fault == "app-revives-sessions", "nothing was pruned")
        try:
            stores.assert_sound(scene.folder / "read.db")
        except (AssertionError, AppError) as error:
            self.problems.append(f"after the next run, the store is not sound or holds objects of maintd's: {error!r}")
        ours = [*store.backups.rglob("*"), *store.state.rglob("*")]
        litter = [path.name for path in (*store.path.parent.iterdir(), *ours) if path.name.endswith(LITTER)]
        self.expect(not litter, f"the next run left {litter}")
        exposed = [path.name for path in ours if path.stat().st_mode & 0o077]
        self.expect(not exposed, f"rule 10: others can read {exposed[:3]}")
        said = "".join(run.log for run in scene.runs)
        kept = b"".join(path.read_bytes() for path in store.state.rglob("*") if path.is_file())
        self.expect(CANARY not in said and CANARY.encode() not in kept, "rule 10: a message's text was logged")
        self.expect("job.crashed" not in said, "maintd met an error that it did not expect")
        complaints = [what for ledger in scene.ledgers if ledger not in self._excused for what in ledger.complaints()]
        self.expect(not complaints, f"rule 2: the application noticed: {complaints[:3]}")

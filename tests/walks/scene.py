"""One walk's machine: its folders, application and clock, the way to run maintd there, and what the oracle knows."""

import json
import os
import time
from collections import Counter
from dataclasses import dataclass

from tests.support.cli import CRASH_SIGNS
from tests.torture.forks import PATIENCE_S
from tests.walks import stored
from tests.walks.application import Application
from tests.walks.past import STEP_S, Clock, Past
from tests.walks.state import WORD, State, difference, require

ATTENTION, BUSY = 3, 75
_START_S = 1_931_000_000
_EXIT_CODES = (0, 1, 2, ATTENTION, BUSY)
_SHARE_WITH_REMOTE = 0.025
"""Each call of rclone costs as much as two whole commands."""
_EXPIRE = """
[[database]]
path = "{path}"
files = ["settings.ini"]
[[database.expire]]
table = "chats"
column = "started_at"
unit = "s"
older_than = "60d"
keep_where = "pinned = 1"
"""


@dataclass
class Outcome:
    code: int | None
    """None if it was killed."""
    answer: dict
    before: State | None
    after: State | None

    @property
    def jobs(self):
        return {job["job"]: job for run in self.answer.get("runs", ()) for job in run["jobs"]}

    def require_success(self, is_due=True):
        """Or a maintd that refused everything would pass."""
        require(not (self.code and is_due), f"it exited {self.code}, with nothing in its way")

    def require_unchanged(self):
        require(self.after == self.before, f"it changed the database: {difference(self.before, self.after)}")


class Scene:
    def __init__(self, folder, chance, server, fault):
        self.folder, self.chance, self._server, self._fault = folder, chance, server, fault
        self.machine, self.aside = folder / "machine", folder / "aside"
        self.home, self.data = self.machine / "home", self.machine / "home" / "data"
        self.remote = self.machine / "remote" if chance.random() < _SHARE_WITH_REMOTE else None
        self.clock = Clock(_START_S + chance.randrange(400) * 86_400)
        self.app = Application(self.home, chance, self.clock, is_agent=chance.random() < 0.35)
        self.past = Past(self.clock)
        self.keep_last = chance.choice([1, 1, 2, 8])
        self.kill_share = chance.choice([0, 0, 0.3])
        self.zone = chance.choice(["UTC", "Europe/Berlin", "America/St_Johns"])
        self.steps = []
        self.exits = Counter()
        self.state = None
        self.has_ended = False

        self.was_killed = self.was_reset = False
        self.reset = None
        """The first moment after the file was replaced, until a restore or `accept`."""
        self.alarm_stands = False
        """maintd has said that history is missing."""
        self.rows_last_seen = 0
        """The fewest that maintd may take the database to have had."""
        self.pinned = None
        """The moment of the last backup before most messages went, until `accept`."""
        self.compared_from = 0
        """The number of the moment before which no backup says what there should be."""
        self.snapshots = {}
        self.before_upgrades = {}
        self.rotten = set()
        self.pruned = {}
        """By row, the moment from which it was missing because maintd took it."""
        self.spared = {}
        """By chat, the time at which it was brought back from an archive."""
        self.undoable = []
        """What `undo` may take back. There is more than one where a command was killed."""
        self.before_restores = []
        """What `undo --whole-store` may go back to."""
        self.is_overtaken = False
        """Rows have been put back or erased since then."""
        self.saved_files = []
        """What the application's other file may be in the newest backup."""
        self.old_file = None

    def begin(self):
        self.aside.mkdir(parents=True)
        self.app.create(chats=self.chance.randint(3, 6))
        lines = ["[backup]", f"keep_last = {self.keep_last}", "keep_weekly = 0"]
        if self.remote:
            self.remote.mkdir()
            lines.append(f'offsite = "{self.remote}"')
        if not self.app.is_agent:
            lines.append(_EXPIRE.format(path=self.app.path))
        (self.home / "config" / "maintd").mkdir(parents=True)
        (self.home / "config" / "maintd" / "config.toml").write_text("\n".join(lines))
        self.tell(f"{self.app}, keep_last = {self.keep_last}, {'a' if self.remote else 'no'} remote, {self.zone}")
        self.look()
        self.tell(f"it has {', '.join(f'{table} {list(rows)}' for table, rows in self.state.tables.items())}")

    def tell(self, text):
        self.steps.append(f"{time.strftime('%F %H:%M', time.gmtime(self.clock.wall_s))}  {text}")

    def look(self):
        self.state = self.app.read()
        return self.past.note(self.state, under_alarm=self.alarm_stands)

    @property
    def is_calm(self):
        """Whether there is a database, with its history."""
        return self.state is not None and self.reset is None

    def run(self, *words, typed="", may_die=0, on_new_machine=False):
        """`may_die` is about how many places the command has at which to be killed."""
        self.clock.passes(STEP_S)
        words = [str(word) for word in words]
        kill_at = self.chance.randrange(may_die) if may_die and self.chance.random() < self.kill_share else None
        before = self.past.note(self.state, under_alarm=self.alarm_stands)
        self.tell(f"maintd {' '.join(words)}" + f"  <<< {typed}" * bool(typed))
        code, out, logs = self._call([*words, "--json"], typed, kill_at)
        self.exits[" ".join(words[: 2 if words[0] in ("backups", "archive") else 1]), code] += 1
        self.was_killed |= code is None
        answer = json.loads(out) if code is not None and out.strip() else {}
        outcome = Outcome(code, answer, self.state, None)
        said = [answer.get("error", {}).get("cause"), *(job["summary"] for job in outcome.jobs.values())]
        self.steps[-1] += f"  -> {f'killed at {kill_at}' if code is None else code}"
        self.steps += [f"{'':22}{line.replace(str(self.folder), '')}" for line in said if line]
        require(not any(sign in out + logs for sign in CRASH_SIGNS), f"it crashed: {out[-1500:]}{logs[-1500:]}")
        require(code is None or code in _EXIT_CODES, f"{code} is none of its exit codes")
        require(not WORD.search(logs), f"a row's text is in its log: {logs}")
        self.look()
        if code is None and words[0] in ("undelete", "revert", "undo") and self.state and self.state.miscounted():
            self.tell("it was killed between a chat and its messages, and is run again")
            self._call([*words, "--json"], typed, None)
            self.look()
        outcome.after = self.state
        if self.state and (code is None or outcome.after != outcome.before):
            self.require_sound()
        if not on_new_machine:
            self._note_backups(before)
        return outcome

    def require_sound(self):
        self.state.require_whole(self.app.parents)
        # A restore or prune that was cut off may leave an index to the next run.
        self.app.require_sound(self.state, search_too=not (self.was_killed and self.app.is_agent))

    def _call(self, words, typed, kill_at):
        environment = {"HOME": self.home, "HERMES_HOME": self.home / ".hermes", "TMPDIR": self.aside, "TZ": self.zone}
        environment |= {f"XDG_{name.upper()}_HOME": self.home / name for name in ("config", "data", "state", "cache")}
        environment["XDG_RUNTIME_DIR"] = self.home / "run"
        (self.aside / "child.log").unlink(missing_ok=True)
        child = self._server.start(
            self.aside / "child",
            "run",
            words=words,
            environment={name: str(value) for name, value in environment.items()},
            folder=self.aside,
            application=os.getpid(),
            wall_s=self.clock.wall_s,
            since_boot_s=self.clock.since_boot_s,
            typed=typed,
            kill_at=kill_at,
            fault=self._fault,
        )
        deadline = time.monotonic() + PATIENCE_S
        while not child.ended() and time.monotonic() < deadline:
            time.sleep(0.005)
        return child.result(), (self.aside / "out").read_text(), child.log

    def _note_backups(self, before):
        """Whichever command made or removed one."""
        there = stored.backups(self.data)
        known = {moment.backup for moment in self.past.moments} | self.before_upgrades.keys()
        for name in (name for name in there if name not in known):
            state = stored.state_in(there[name])
            if "@before-upgrade" in name:
                self._note_before_upgrade(name, state)
                continue
            require(state == before.state, f"{name} is not the database: {difference(before.state, state)}")
            before.backup = name
        self.past.good_backups = there.keys() - self.rotten - self.before_upgrades.keys()
        taken = [moment for moment in self.past.moments if moment.backup and moment.backup not in self.rotten]
        last = [moment.backup for moment in taken[-self.keep_last :] if not (self.rotten or self.before_upgrades)]
        due = dict.fromkeys(last, "one of the last")
        due |= {moment.backup: f"the snapshot {name}" for name, moment in self.snapshots.items()}
        if self.pinned:
            due[self.pinned.backup] = "the last from before most rows went"
        for name, why in due.items():
            require(name in there, f"{name} was rotated away, and is {why}")

    def _note_before_upgrade(self, name, state):
        """maintd makes it later, from an earlier copy."""
        moments = [moment for moment in self.past.moments if moment.state == state]
        require(moments, f"{name} is no state that the database has had")
        self.before_upgrades[name] = moments

    def pick_moment(self):
        """More often than not, one at which a copy was made."""
        moments = [moment for moment in self.past.nameable() if moment.number]
        kept = [moment for moment in moments if self.past.is_kept(self.past.answers_for(moment)[0])]
        return self.chance.choice(kept if kept and self.chance.random() < 0.9 else moments) if moments else None

    def pick_copy(self):
        """What to type for some past state, the moments that may answer, and whether one must."""
        form = self.chance.choice(["time", "time", "time", "latest", "name"])
        backups = [moment for moment in self.past.moments if moment.backup in self.past.good_backups]
        if form == "name" and backups:
            moment = self.chance.choice(backups)
            return moment.backup, [moment], True
        if form == "time" and (moment := self.pick_moment()):
            answers = self.past.answers_for(moment)
            return moment.typed, answers, self.past.is_kept(answers[0]) and answers[0].wall_s <= moment.wall_s
        answers = self.past.answers_for_latest(alarm_stands=self.alarm_stands)
        return "latest", answers, self.past.is_kept(answers[0])

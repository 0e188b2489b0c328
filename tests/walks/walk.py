"""One walk: a seed chooses an application, a few kinds of trouble and of command, and then the steps."""

import os
import random
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.torture.forks import Server
from tests.walks import erasing, events, putting_back, reading, replacing, upkeep
from tests.walks.scene import Scene
from tests.walks.state import WrongError

COMMANDS = 8
_COMMANDS_WITH_REMOTE = 5
_MEMORY = Path("/dev/shm")
_TROUBLES = {
    events.migrate: 2,
    events.reset: 1,
    events.wait: 2,
    events.jump: 1,
    events.delete_every_message: 1,
    events.edit_other_file: 1,
    events.rot: 0.5,
}
_USUAL = {upkeep.capture: 9, upkeep.backup: 3, reading.look_around: 0.4, reading.dry_run: 0.4}
_THEMES = [
    {putting_back.undelete: 6},
    {putting_back.undelete: 4, putting_back.revert: 2},
    {putting_back.revert: 5, replacing.undo: 5},
    {replacing.restore: 4, replacing.undo: 4, replacing.restore_to: 1, replacing.restore_if_missing: 1},
    {
        upkeep.snapshot: 2,
        replacing.restore_snapshot: 5,
        replacing.undo: 2,
        replacing.restore_file: 1,
        replacing.restore_before_upgrade: 3,
    },
    {upkeep.prune: 4, putting_back.restore_session: 6, reading.export: 1, reading.search_archives: 1, upkeep.tidy: 1},
    {erasing.forget_text: 2, erasing.forget_session: 3, reading.sql: 1, replacing.undo: 1},
    {reading.sql: 3, reading.diff: 2, reading.log: 1, reading.log_of_row: 1, reading.find: 1},
    {upkeep.backup: 3, upkeep.check: 2, upkeep.status: 2, upkeep.accept: 1, upkeep.list_backups: 1, upkeep.verify: 1},
]


@dataclass
class Walked:
    seed: int
    steps: list
    exits: Counter
    """By command and exit code."""
    complaint: str | None

    def __str__(self):
        ending = f"WRONG: {self.complaint}" if self.complaint else "All was right."
        return "\n".join([f"Seed {self.seed}:", *(f"  {step}" for step in self.steps), f"  {ending}"])


def start_server():
    return Server("tests.walks.command", {**os.environ, "PYTHONHASHSEED": "0"})


def walk(seed, server, fault=None, commands=COMMANDS):
    """A short walk with few kinds of step meets each with the others more often than one with all kinds would."""
    with tempfile.TemporaryDirectory(prefix="walk-", dir=_MEMORY if os.access(_MEMORY, os.W_OK) else None) as folder:
        scene, complaint = Scene(Path(folder), random.Random(seed), server, fault), None
        try:
            _take_steps(scene, commands)
        except WrongError as error:
            complaint = str(error)
        except Exception:  # noqa: BLE001  (an answer that the oracle cannot read needs its seed and steps too)
            complaint = traceback.format_exc()
        finally:
            scene.app.stop()
        return Walked(seed, scene.steps, scene.exits, complaint)


def _take_steps(scene, count):
    chance = scene.chance
    troubles = {events.write: 9, events.replace_chat: 1} | dict(
        chance.sample(list(_TROUBLES.items()), chance.randint(1, 3))
    )
    commands = Counter(_USUAL)
    for theme in chance.sample(_THEMES, 3):
        commands.update(theme)
    count = min(count, _COMMANDS_WITH_REMOTE) if scene.remote else count
    scene.begin()
    scene.app.stop()
    scene.old_file = scene.app.path.read_bytes()
    chance.choice([upkeep.capture, upkeep.backup])(scene)
    while scene.exits.total() < count and not scene.has_ended:
        for _ in range(chance.choice([0, 1, 1, 2, 3])):
            _choose(chance, troubles)(scene)
        if scene.reset and chance.random() < 0.4:
            chance.choice([replacing.restore, upkeep.accept if scene.state else replacing.restore_if_missing])(scene)
        else:
            _choose(chance, commands)(scene)
    if not scene.has_ended:
        replacing.lose_the_machine(scene)


def _choose(chance, weights):
    return chance.choices(list(weights), list(weights.values()))[0]

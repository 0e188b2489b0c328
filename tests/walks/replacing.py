"""The commands that replace a whole file, and `undo`, each with what it must leave."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

from tests.walks import putting_back
from tests.walks.past import Moment
from tests.walks.scene import BUSY
from tests.walks.state import State, difference, require
from tests.walks.upkeep import start_afresh


@dataclass
class Restored:
    before: Moment


def _require_one_of(answers, state):
    complaint = f"that is no state of that time: {difference(answers[0].state, state)}"
    fitting = [moment.state for moment in answers if moment.state == state]
    require(fitting, complaint)
    differing = min((one.definitions ^ state.definitions for one in fitting), key=len)
    require(not differing, f"these definitions differ: {sorted(differing, key=str)}")


def _as_words(typed):
    return {"latest": []}.get(typed, [typed] if typed.endswith(".zst") else ["--at", typed])


def restore(scene):
    typed, answers, is_due = scene.pick_copy()
    if scene.state and scene.app.stays_open and scene.chance.random() < 0.1:
        outcome = scene.run("restore", *_as_words(typed), "--yes")
        require(outcome.code == BUSY, "it did not refuse beside the running application")
        outcome.require_unchanged()
    else:
        _restore(scene, _as_words(typed), answers, is_due)


def restore_snapshot(scene):
    if scene.snapshots:
        name, moment = scene.chance.choice(sorted(scene.snapshots.items()))
        is_due = moment.backup not in scene.rotten
        if scene.state and scene.chance.random() < 0.6:
            _keep_new_rows(scene, name, moment, is_due)
        else:
            _restore(scene, [name], [moment], is_due)


def restore_before_upgrade(scene):
    """After one migration that a point has seen, that is the last state which a copy has of the old tables."""

    def tables(moment):
        return {sql for name, sql in moment.state.definitions if name in moment.state.tables}

    moments = scene.past.since(scene.past.moments[0])
    changes = [later for earlier, later in pairwise(moments) if tables(earlier) != tables(later)]
    if len(changes) != 1 or scene.was_killed or scene.before_restores or scene.rotten or scene.clock.jumps:
        return
    answers = scene.past.answers_for(scene.past.moments[changes[0].number - 1])
    is_seen = any(moment.is_point or moment.backup for moment in scene.past.since(changes[0]))
    if is_seen and scene.past.is_kept(answers[0]) and not scene.was_reset:
        _restore(scene, ["before-upgrade"], answers, True)


def restore_if_missing(scene):
    if scene.state is None:
        answers = scene.past.answers_for_latest(alarm_stands=scene.alarm_stands)
        if scene.past.is_kept(answers[0]):
            _restore(scene, ["--if-missing"], answers, True)
    else:
        outcome = scene.run("restore", "--if-missing")
        outcome.require_success()
        outcome.require_unchanged()


def _restore(scene, words, answers, is_due):
    scene.app.stop()
    outcome = scene.run("restore", *words, "--yes", may_die=70)
    if outcome.code == 1 and scene.was_killed and "snapshot's own files" in outcome.jobs["restore"]["summary"]:
        _require_one_of(answers, outcome.after)  # the snapshot was cut off between the database and its files
        scene.has_ended = True
        return
    outcome.require_success(is_due)
    if outcome.code:
        outcome.require_unchanged()
        return
    if outcome.code == 0 or outcome.after != outcome.before:
        _require_one_of(answers, outcome.after)
    _note_replacement(scene, outcome, Restored(scene.past.moments[-2]))
    if outcome.code is None and scene.chance.random() < 0.8:  # as anybody would
        _restore(scene, words, answers, is_due)
    elif outcome.code is None:
        _settle(scene)


def _keep_new_rows(scene, name, moment, is_due):
    scene.app.stop()
    outcome = scene.run("restore", name, "--keep-new-rows", "--yes")
    if outcome.code and outcome.after == outcome.before:
        outcome.require_success(is_due and not putting_back.has_obstacles(scene, scene.past.since(moment)))
        if outcome.code == 1:  # it may or may not have replaced the file with its like
            scene.has_ended = True
        return
    putting_back.judge_new_rows(scene, outcome, moment)
    _note_replacement(scene, outcome, Restored(scene.past.moments[-2]))
    if outcome.code:
        start_afresh(scene)


def _note_replacement(scene, outcome, undoable):
    """Restores in a row may count as one, where the later one changes no row."""
    is_repeated = outcome.code is None or outcome.after == outcome.before
    scene.undoable = [*scene.undoable * is_repeated, undoable]
    scene.before_restores = [*scene.before_restores * is_repeated, undoable.before]
    scene.is_overtaken = False
    if outcome.code == 0:
        scene.require_sound()
        start_afresh(scene)
        scene.past.moments[-1].is_point = True


def _settle(scene):
    """A file that was replaced by a killed command may look like one that has lost its history."""
    scene.reset = scene.reset or scene.past.moments[-1]
    scene.alarm_stands, scene.pinned, scene.rows_last_seen = False, None, 0
    scene.compared_from = len(scene.past.moments)


def restore_to(scene):
    typed, answers, is_due = scene.pick_copy()
    file = scene.aside / f"copy-{len(scene.steps)}.db"
    outcome = scene.run("restore", *_as_words(typed), "--to", file)
    outcome.require_unchanged()
    outcome.require_success(is_due)
    require(file.exists() == (outcome.code == 0), "its exit code does not say whether there is a file")
    if outcome.code == 0:
        with closing(sqlite3.connect(file)) as db:
            _require_one_of(answers, State.read(db))


def restore_file(scene):
    if not scene.saved_files:
        return
    file = scene.app.other_file
    scene.app.edit_other_file()
    scene.tell(f"{file.name} is overwritten")
    outcome = scene.run("restore", "--file", file, "--yes")
    outcome.require_unchanged()
    outcome.require_success(scene.is_calm and not scene.was_killed and not scene.rotten and len(scene.saved_files) == 1)
    if outcome.code == 0:
        require(file.read_text() in scene.saved_files, f"{file.name} is not as the last backup found it")
        scene.undoable = [None]


def lose_the_machine(scene):
    """All but the remote goes. The walk ends here."""
    if not scene.remote or not scene.is_calm:
        return
    sent = max((moment.number for moment in scene.past.moments if moment.is_sent), default=None)
    scene.app.stop()
    shutil.rmtree(scene.home)
    scene.home.mkdir()
    scene.tell("the machine is lost")
    scene.look()
    outcome = scene.run("restore", "--all", "--from", scene.remote, "--yes", on_new_machine=True)
    outcome.require_success(sent is not None)
    if outcome.code == 0:
        _require_one_of([moment for moment in scene.past.moments[sent or 0 : -1] if moment.state], outcome.after)
    scene.has_ended = True


def undo(scene):
    """None among what is undoable is a command whose undoing, if there is one, changes no row."""
    if not scene.undoable and scene.chance.random() < 0.97:
        return
    is_whole_store = bool(scene.before_restores) and scene.chance.random() < 0.3
    scene.app.stop()
    outcome = scene.run("undo", "--yes", *["--whole-store"] * is_whole_store, may_die=40)
    restores = [one.before for one in scene.undoable if isinstance(one, Restored) and one.before.state]
    reverts = [one for one in scene.undoable if isinstance(one, putting_back.Reverted)]
    if is_whole_store:
        restores, reverts = [moment for moment in scene.before_restores if moment.state], []
    if scene.is_overtaken and not is_whole_store and None not in scene.undoable and not scene.was_killed:
        outcome.require_unchanged()
    elif outcome.after != outcome.before and any(moment.state == outcome.after for moment in restores):
        _require_one_of(restores, outcome.after)
    elif reverts:
        putting_back.judge_undo(scene, outcome, reverts)
    else:
        outcome.require_unchanged()
        is_due = restores == scene.before_restores if is_whole_store else len(restores) == len(scene.undoable)
        if restores and is_due and not scene.was_killed:
            outcome.require_success(scene.state is not None)
            if outcome.code == 0:
                _require_one_of(restores, outcome.after)
    if outcome.code is None:
        scene.undoable.append(None)
        if restores:
            _settle(scene)
    elif outcome.code == 0:
        if restores and any(
            job["status"] == "ok" and "replaced_copy" in job["figures"] for job in outcome.jobs.values()
        ):
            start_afresh(scene)
            scene.past.moments[-1].is_point = True
            scene.before_restores = []
        if restores or not is_whole_store:
            scene.undoable = []

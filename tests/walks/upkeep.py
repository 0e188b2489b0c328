"""The commands that copy, prune and watch, each with what it must have done."""

from tests.walks import stored
from tests.walks.application import DAY
from tests.walks.scene import ATTENTION
from tests.walks.state import QUEUE, difference, require

RETENTION_S = 60 * DAY
_ENOUGH_TO_MISS = 10


def capture(scene):
    last = next((moment for moment in reversed(scene.past.moments) if moment.is_point), None)
    if last and last.state == scene.state and scene.chance.random() < 0.8:
        return
    outcome = scene.run("run-now", "capture", may_die=25)
    outcome.require_unchanged()
    _judge_look(scene, outcome)
    if outcome.code == 0:
        scene.past.moments[-1].is_point = scene.past.moments[-1].is_sent = True
        scene.rows_last_seen = _rows(scene.state)


def backup(scene):
    outcome = scene.run("run-now", "backup", may_die=70)
    outcome.require_unchanged()
    _judge_backup(scene, outcome)


def snapshot(scene):
    name = f"snap{len(scene.steps)}"
    outcome = scene.run("snapshot", name, may_die=70)
    outcome.require_unchanged()
    _judge_backup(scene, outcome)
    if outcome.code == 0:
        scene.snapshots[name] = scene.past.moments[-2]


def prune(scene):
    jobs = scene.chance.choice([["prune"], ["prune"], []])
    outcome = scene.run("run-now", *jobs, may_die=130)
    _judge_backup(scene, outcome)
    if outcome.before is None:
        return
    before, after = outcome.before, outcome.after
    gone = before.rows.keys() - after.rows.keys()
    require(after == before.without(gone), f"it changed rows that stay: {difference(before.without(gone), after)}")
    expired = _expired(scene, before, scene.clock.believed_s)
    require(gone <= expired, f"it pruned {sorted(gone - expired)}, whose time has not come")
    archived = archived_rows(scene) if gone else {}
    for name in gone:
        require(before.rows[name] in archived.get(name, ()), f"it pruned {name}, which is in no archive")
        scene.pruned[name] = scene.past.moments[-1]
    if outcome.code == 0 and not (scene.clock.jumps or scene.was_killed):
        left = {name for name in expired - gone if scene.app.parents.get(name, name) not in scene.spared}
        require(not left, f"it did not prune {sorted(left)}")


def tidy(scene):
    outcome = scene.run("run-now", *scene.chance.choice([["fts"], ["vacuum"], ["checkpoint", "truncate"]]), may_die=20)
    outcome.require_unchanged()
    outcome.require_success(scene.is_calm)
    scene.rows_last_seen = min(scene.rows_last_seen, _rows(scene.state))
    if scene.state:
        scene.require_sound()


def check(scene):
    outcome = scene.run("check", *scene.chance.choice([[], ["--quick"]]))
    outcome.require_unchanged()
    _judge_look(scene, outcome)


def status(scene):
    outcome = scene.run("status")
    outcome.require_unchanged()
    require(outcome.code in (0, ATTENTION), f"it exited {outcome.code}")
    problems = {problem["kind"] for problem in outcome.answer["databases"][0]["problems"]}
    require(outcome.code == (ATTENTION if problems else 0), f"it exited {outcome.code} over {problems}")
    if scene.alarm_stands:
        require("history_missing" in problems, f"it does not know that history is missing: {problems}")
    if scene.is_calm:
        require(not problems & {"history_missing", "damaged"}, f"it raises a false alarm: {problems}")
    if scene.pinned and not scene.was_killed:
        require(outcome.code == ATTENTION, "it is content, though most messages are gone")


def accept(scene):
    outcome = scene.run("accept", "--yes")
    outcome.require_unchanged()
    outcome.require_success(scene.state is not None)
    if outcome.code == 0 and scene.state is None:  # maintd has stopped looking after it
        scene.has_ended = True
    elif outcome.code == 0 and outcome.jobs["accept"]["status"] == "ok":
        if "Accepted that it is now" in outcome.jobs["accept"]["summary"]:
            scene.clock.accepted = len(scene.clock.jumps)
        start_afresh(scene)
        for moment in scene.past.moments:
            moment.under_alarm = False


def start_afresh(scene):
    scene.reset, scene.pinned, scene.alarm_stands = None, None, False
    scene.past.moments[-1].under_alarm = False
    scene.rows_last_seen, scene.compared_from = 0, len(scene.past.moments)


def list_backups(scene):
    outcome = scene.run("backups", "list", "--local")
    outcome.require_success()
    listed, there = {one["name"] for one in outcome.answer["backups"]}, set(stored.backups(scene.data))
    require(listed == there, f"it lists {sorted(listed)}, and there are {sorted(there)}")


def verify(scene):
    heals = bool(scene.remote) and scene.chance.random() < 0.7
    options = ["--offsite", "--heal"] if heals else scene.chance.choice([[], ["--drill"]])
    outcome = scene.run("backups", "verify", *options)
    outcome.require_unchanged()
    rotten = scene.rotten.intersection(there := stored.backups(scene.data))
    outcome.require_success(bool(there) and not rotten)
    for moment in (moment for moment in scene.past.moments if moment.backup in rotten and outcome.code == 0):
        require(heals, f"it passes {moment.backup}, which has rotted")
        require(stored.state_in(there[moment.backup]) == moment.state, f"{moment.backup} was healed wrongly")
        scene.rotten.remove(moment.backup)


def archived_rows(scene):
    """By name, each version that an archive has."""
    found = {}
    for file in stored.archives(scene.data).values():
        for name, row in stored.state_in(file).rows.items():
            found.setdefault(name, []).append(row)
    return found


def _rows(state):
    return sum(row.table != QUEUE for row in state.listed) if state else 0


def _expired(scene, state, now_s):
    found = set()
    for chat in state.named(scene.app.parent):
        values = state.rows[chat].values
        messages = [name for name in state.named("messages") if scene.app.parents[name] == chat]
        active_s = values["started_at"]
        if scene.app.is_agent:
            active_s = max((state.rows[name].values["timestamp"] for name in messages), default=active_s)
        is_kept = values["pinned"] or (scene.app.is_agent and values["ended_at"] is None)
        # A command's clock runs on for a moment.
        if max(active_s, scene.spared.get(chat) or 0) < now_s + 30 - RETENTION_S and not is_kept:
            found |= {chat, *messages}
    return found


def _judge_look(scene, outcome):
    """For a command that looks at the database: a loss is heard, stays heard, and is not made up."""
    outcome.require_success(scene.is_calm and not (scene.remote and scene.rotten))  # which cannot be sent
    if outcome.code == 0:
        require(outcome.before is not None, "it succeeds with no database")
        require(not scene.alarm_stands, "it succeeds, though history is missing and nobody has accepted that")
        rows = _rows(outcome.before)
        since = scene.past.moments[scene.reset.number + 1 : -2] if scene.reset else []
        is_first_look = scene.reset and not any(moment.is_point or moment.backup for moment in since)
        is_loss = is_first_look and scene.rows_last_seen >= _ENOUGH_TO_MISS and 2 * rows < scene.rows_last_seen
        require(not is_loss, f"it did not hear that a file of {rows} rows took the place of {scene.rows_last_seen}")
    elif outcome.code == ATTENTION and outcome.before:
        scene.alarm_stands = True
    if outcome.code != 0 and scene.reset:
        for moment in scene.past.moments[-2:]:
            moment.under_alarm = True
    scene.rows_last_seen = min(scene.rows_last_seen, _rows(scene.state))


def _judge_backup(scene, outcome):
    _judge_look(scene, outcome)
    taken = scene.past.moments[-2]
    if outcome.code in (0, ATTENTION) and outcome.before:
        require(taken.backup, "it made no backup")
    content = scene.app.other_file.read_text()
    scene.saved_files = [content] if outcome.code == 0 else [*scene.saved_files, content]
    if outcome.code == 0:
        scene.rows_last_seen = _rows(scene.state)
        taken.is_sent = True
        _pin(scene, taken)


def _pin(scene, taken):
    """Nine in ten of the messages have gone since the last backup, and not by maintd's hand."""
    earlier = [moment for moment in scene.past.moments[scene.compared_from : taken.number] if moment.backup]
    messages = len(taken.state.named("messages"))
    if scene.pinned and messages:  # it may count as made good
        scene.pinned = None
    if earlier and not scene.pinned and not scene.rotten and not scene.was_killed:
        had = set(earlier[-1].state.named("messages")) - set(scene.pruned)
        if len(had) >= _ENOUGH_TO_MISS and 10 * messages <= len(had):
            scene.pinned = earlier[-1]
            is_there = scene.pinned.backup in scene.past.good_backups
            require(is_there, f"{scene.pinned.backup} was rotated away, and is the last from before most rows went")

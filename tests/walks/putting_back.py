"""The commands that write rows into the live database, each with what it may change and what it must."""

from dataclasses import dataclass

from tests.walks.past import Moment
from tests.walks.state import QUEUE, require
from tests.walks.upkeep import archived_rows


@dataclass
class Reverted:
    before: Moment
    after: Moment


def _pick_span(scene):
    """The moment to type, and the states from the oldest that may stand for it. Seldom with nothing to do."""
    moment = scene.pick_moment()
    if moment is None or scene.state is None:
        return None, None
    span = scene.past.since(scene.past.answers_for(moment)[0])
    copies = (one.state for one in span if scene.past.is_kept(one))
    has_work = any(scene.state.rows.get(name) != row for state in copies for name, row in state.rows.items())
    return (moment, span) if has_work or scene.chance.random() < 0.1 else (None, None)


def _versions(span, name):
    return [moment for moment in span if name in moment.state.rows]


def _names(moments):
    return {name: row for moment in moments for name, row in moment.state.rows.items()}


def _copied(scene, asked, span):
    """The rows that some copy must have, from that time on."""
    answers = scene.past.answers_for(asked)
    rows = _names(moment for moment in span if moment.number > asked.number and scene.past.is_kept(moment))
    if scene.past.is_kept(answers[0]):
        rows |= {
            name: row for name, row in answers[0].state.rows.items() if len(_versions(answers, name)) == len(answers)
        }
    return rows


def has_obstacles(scene, span):
    """Whether a key has named two rows, a copy has rotted or history is missing: the reasons for exit 1 or 3."""
    names = {}
    for moment in span:
        for place, name in moment.state.places.items():
            if names.setdefault(place, name) != name and place[0] != QUEUE:
                return True
    if any(moment.number >= span[0].number for moment in scene.pruned.values()):  # with it a parent may have gone
        return True
    return bool(scene.rotten) or not scene.is_calm or not scene.past.is_kept(span[0])


def _was_pruned(scene, span, name):
    """Whether it is maintd that took it away last."""
    versions = _versions(span, name)
    return name in scene.pruned and versions[-1].number < scene.pruned[name].number


def _require_kept(scene, outcome, but=()):
    """Hermes orders its messages by their ids, so these may change to make room."""
    for name, row in outcome.before.rows.items():
        now = outcome.after.rows.get(name)
        if name not in but:
            require(now and now.values == row.values, f"{row} has become {now}")
            require(now.key == row.key or scene.app.is_agent, f"{row} has the key {now.key}")


def _require_known(scene, outcome, span, *, pruned_too=False):
    """Each row that has come was there before, and was not meant to go. Returns their names."""
    added = outcome.after.rows.keys() - outcome.before.rows.keys()
    for name in added:
        row = outcome.after.rows[name]
        require(_versions(span, name), f"{row} was not there at any time since then")
        require(row.table != QUEUE, f"{row} is back in the queue, to be sent again")
        require(pruned_too or not _was_pruned(scene, span, name), f"{row} had been pruned")
        if name not in scene.app.parents:
            scene.spared.setdefault(name, None)
        elif scene.app.is_agent:
            scene.spared.setdefault(scene.app.parents[name], None)
    return added


def _require_back(scene, outcome, span, missing):
    """A prune that was killed may have archived rows that the application then deleted. maintd says to look there."""
    archived = archived_rows(scene) if scene.was_killed else {}
    for name, row in missing.items():
        if name not in outcome.after.rows and row.table != QUEUE and not _was_pruned(scene, span, name):
            require(name in archived, f"it exited 0, and {row} is not back")


def _as_it_last_was(scene, versions, name):
    kept = [place for place, moment in enumerate(versions) if scene.past.is_kept(moment)]
    return [moment.state.rows[name].values for moment in versions[max(kept, default=0) :]]


def _as_it_first_was(scene, asked, versions, name):
    """In a state that may stand for the time or, for a later row, in the first copy that has it."""
    kept = [moment.number for moment in versions if scene.past.is_kept(moment)]
    answers = scene.past.answers_for(asked)
    if len(_versions(answers, name)) < len(answers):
        kept = [number for number in kept if number > asked.number]
    last = max(min(kept, default=versions[-1].number), asked.number)
    return [moment.state.rows[name].values for moment in versions if moment.number <= last]


def _pick_tables(scene):
    return [] if scene.app.is_agent or scene.chance.random() < 0.8 else [scene.chance.choice(["messages", "bookmarks"])]


def undelete(scene):
    asked, span = _pick_span(scene)
    if not asked:
        return
    tables = _pick_tables(scene)
    options = [word for table in tables for word in ("--table", table)]
    outcome = scene.run("undelete", "--since", asked.typed, *options, "--yes", may_die=50)
    outcome.require_success(not (tables or has_obstacles(scene, span)))
    _require_kept(scene, outcome)
    for name in _require_known(scene, outcome, span):
        row = outcome.after.rows[name]
        require(row.table in (tables or [row.table]), f"{row} is not of that table")
        require(row.values in _as_it_last_was(scene, _versions(span, name), name), f"{row} is not as it last was")
    if outcome.code == 0:
        copied = _copied(scene, asked, span)
        _require_back(
            scene, outcome, span, {n: row for n, row in copied.items() if row.table in (tables or [row.table])}
        )
    _note_undoable(scene, outcome)


def _note_addition(scene, outcome):
    if outcome.after != outcome.before:
        scene.is_overtaken, scene.pinned = True, None
        scene.compared_from = len(scene.past.moments)


def revert(scene):
    asked, span = _pick_span(scene)
    if not asked:
        return
    ends = [m for m in scene.past.nameable() if m.number > asked.number and m.is_point and scene.past.is_kept(m)]
    ends = [moment for moment in ends if moment.wall_s > asked.wall_s]
    until = scene.chance.choice(ends) if ends and scene.chance.random() < 0.4 else None
    tables = _pick_tables(scene)
    options = [word for table in tables for word in ("--table", table)] + ["--until", until and until.typed] * bool(
        until
    )
    outcome = scene.run("revert", "--since", asked.typed, *options, "--yes", may_die=60)
    outcome.require_success(not (tables or until or has_obstacles(scene, span)))

    end = until or span[-1]
    within = [moment for moment in span if moment.number <= end.number]
    chosen = {name: row for name, row in _names(within).items() if row.table in (tables or [row.table])}
    chosen = {name: row for name, row in chosen.items() if row.table != QUEUE}
    _require_kept(scene, outcome, but=chosen)
    added = _require_known(scene, outcome, span)
    for name in chosen.keys() | added:
        before, then, after = (state.rows.get(name) for state in (outcome.before, end.state, outcome.after))
        require(after or not before, f"{before} is gone")
        if not after:
            continue
        require(name in chosen and (before or not then), f"{after} was not deleted in that span")
        firsts = _as_it_first_was(scene, asked, _versions(within, name), name)
        for column, value in after.values.items():
            allowed = [first[column] for first in firsts]
            if before and (not then or before.values[column] != then.values[column]):
                allowed = [before.values[column]]
            elif before and outcome.code != 0:
                allowed.append(before.values[column])
            require(value in allowed, f"the {column} of {after} should be {allowed[0]!r}")
    if outcome.code == 0:
        copied = _copied(scene, asked, within)
        _require_back(scene, outcome, span, {n: copied[n] for n in chosen if n in copied and n not in end.state.rows})
    _note_undoable(scene, outcome)


def _note_undoable(scene, outcome):
    """One that was cut off before it wrote may or may not have taken the place of what came before."""
    has_written = outcome.after != outcome.before
    if has_written or outcome.code != 0:
        _note_addition(scene, outcome)
        scene.undoable = [*scene.undoable * (not has_written), Reverted(*scene.past.moments[-2:])]
        scene.is_overtaken &= not has_written


def judge_undo(scene, outcome, reverts):
    """What the revert wrote goes back, unless it has been changed since. All else stays."""
    earlier, later = reverts[0].before.state, reverts[0].after.state
    if outcome.before is None or len(scene.undoable) > 1:
        reverts = [one for one in reverts if one.before.state != one.after.state]
        if outcome.before is None or not reverts:
            outcome.require_unchanged()
            return
        earlier, later = reverts[-1].before.state, reverts[-1].after.state
    is_whole = outcome.code == 0 and len(scene.undoable) == 1
    if outcome.before == later and outcome.before.definitions == later.definitions and len(scene.undoable) == 1:
        outcome.require_success(scene.is_calm and not scene.was_killed and earlier != later)
    for name in outcome.before.rows.keys() | outcome.after.rows.keys():
        rows = (state.rows.get(name) for state in (earlier, later, outcome.before, outcome.after))
        old, written, found, left = (row and row.values for row in rows)
        if old == written or not (old and written and found and left):
            due = old if found == written else found
            require(left == due or (left == found and not is_whole), f"{name} is {left}, and should be {due}")
            continue
        for column in left:
            due = old[column] if found[column] == written[column] else found[column]
            is_right = left[column] == due or (left[column] == found[column] and not is_whole)
            require(is_right, f"the {column} of {name} is {left[column]!r}, and should be {due!r}")


def restore_session(scene):
    """Any of Hermes's sessions that is gone, or a chat that has expired."""
    if scene.state is None:
        return
    span = scene.past.since(scene.past.moments[0])
    archived = archived_rows(scene)
    copied = _names(filter(scene.past.is_kept, span)) if scene.app.is_agent else {}
    known = copied | {name: versions[-1] for name, versions in archived.items()}
    chats = [name for name, row in known.items() if row.table == scene.app.parent and name not in scene.state.rows]
    if not chats:
        return
    chat = scene.chance.choice(chats)
    key = known[chat].key
    command = scene.chance.choice(["restore", "undelete"])
    outcome = scene.run(command, "--session", key if scene.app.is_agent else f"chats:{key}", "--yes", may_die=40)
    outcome.require_success(
        scene.is_calm and not scene.rotten if scene.app.is_agent else not has_obstacles(scene, span)
    )
    _require_kept(scene, outcome)
    namesakes = {name for name, row in known.items() if row.place == known[chat].place}
    for name in _require_known(scene, outcome, span, pruned_too=True):
        row = outcome.after.rows[name]
        require(scene.app.parents.get(name, name) in namesakes, f"{row} is of another chat")
        require(any(row.values == m.state.rows[name].values for m in _versions(span, name)), f"{row} never was so")
    if outcome.code == 0 and len(namesakes) == 1:
        holders = [m for m in _versions(span, chat) if scene.app.is_agent and scene.past.is_kept(m)]
        last = max([*holders, *filter(None, [_before_pruning(scene, chat)])], key=lambda m: m.number, default=None)
        later = [moment.state for moment in _versions(span, chat) if last and moment.number >= last.number]
        due = [name for name in (later[0].rows if later else ()) if scene.app.parents.get(name) == chat]
        due = [chat, *(name for name in due if all(name in state.rows for state in later))]
        missing = [name for name in due if name not in outcome.after.rows]
        require(not missing, f"it exited 0, and {missing} are not back")
        scene.spared[chat] = None if scene.clock.jumps else scene.clock.wall_s
    _note_addition(scene, outcome)


def _before_pruning(scene, chat):
    return scene.past.moments[scene.pruned[chat].number - 1] if chat in scene.pruned else None


def judge_new_rows(scene, outcome, snapshot):
    """After `restore NAME --keep-new-rows`: the snapshot's rows as they were then, and the newer ones as they are."""
    then, before, after = snapshot.state, outcome.before, outcome.after
    for name in then.rows.keys() | after.rows.keys():
        due, row = then.rows.get(name) or before.rows.get(name), after.rows.get(name)
        require(due and row and row.values == due.values, f"{due} has become {row}")
    for name in before.rows.keys() - after.rows.keys() if outcome.code == 0 else ():
        require(before.rows[name].table == QUEUE, f"it exited 0, and {before.rows[name]} was not kept")

"""`forget`: the text is nowhere afterwards, and every other row is as it was, now and in the past."""

from tests.walks import stored
from tests.walks.scene import BUSY
from tests.walks.state import WORD, difference, require


def forget_text(scene):
    states = [moment.state for moment in scene.past.moments if moment.state and scene.past.is_kept(moment)]
    states += filter(None, [scene.state])
    if secrets := [one for one in scene.app.secrets if any(state.has_text(one) for state in states)]:
        secret = scene.chance.choice(secrets)
        scene.app.secrets.remove(secret)
        _forget(scene, ["--text"], secret, WORD.findall(secret), lambda state: state.with_erased(secret))


def forget_session(scene):
    moments = [moment for moment in scene.past.moments if scene.past.is_kept(moment)]
    chats = {name: moment.state.rows[name].key for moment in moments for name in moment.state.named("sessions")}
    if not chats:
        return
    chat = scene.chance.choice(list(chats))
    names = {chat, *(name for name, parent in scene.app.parents.items() if parent == chat)}
    states = [moment.state for moment in scene.past.moments if moment.state]
    # A secret may have been pasted into another conversation too.
    texts = {state.rows[name].text.partition("[")[0] for state in states for name in names if name in state.rows}
    words = {word for text in texts for word in WORD.findall(text)}
    _forget(scene, ["--session", chats[chat]], "", words, lambda state: state.without(names))


def _forget(scene, options, typed, words, erased):
    if scene.state is None:
        return
    before = scene.state
    outcome = scene.run("forget", *options, "--yes", typed=typed, may_die=150)
    if outcome.code is None:
        outcome = scene.run("forget", *options, "--yes", typed=typed)
        if outcome.code == 2:  # it had finished, so that nothing has the text
            outcome.code = 0
    if outcome.code == BUSY and scene.app.stays_open:  # the free space may need the application stopped
        scene.app.stays_open = False
        scene.app.stop()
        outcome = scene.run("forget", *options, "--yes", typed=typed)
    outcome.require_success(scene.is_calm and not scene.rotten)
    if outcome.code:
        require(scene.state in (before, erased(before)), f"it changed others: {difference(before, scene.state)}")
        scene.has_ended = True  # any copy may or may not have the text
        return
    require(scene.state == erased(before), f"the rows are wrong: {difference(erased(before), scene.state)}")
    holders = stored.holding(scene.machine, words)
    scene.app.stop()  # reading its files has cost it its locks
    require(not holders, f"it exited 0, and the text is still in {holders}")
    scene.past.rewrite(erased)
    scene.old_file, scene.is_overtaken, scene.pinned = None, True, None
    scene.rows_last_seen, scene.compared_from = 0, len(scene.past.moments)
    there = stored.backups(scene.data)
    for moment in (moment for moment in scene.past.moments if moment.backup in scene.past.good_backups):
        found = stored.state_in(there[moment.backup])
        require(found == moment.state, f"{moment.backup} has other changes: {difference(moment.state, found)}")

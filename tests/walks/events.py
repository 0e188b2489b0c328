"""What happens between commands: writes, migrations, resets, rot, and time."""

import sqlite3

from tests.walks import stored
from tests.walks.application import DAY, Application
from tests.walks.past import STEP_S
from tests.walks.state import WrongError

_WRITES = {
    Application.start_chat: 4,
    Application.say: 3,
    Application.edit_message: 2,
    Application.retitle: 1,
    Application.update_without_where: 1,
    Application.delete_message: 2,
    Application.delete_chat: 4,
    Application.bookmark: 1,
    Application.mail: 2,
}


def _act(scene, action):
    if scene.state is None:
        return
    scene.clock.passes(STEP_S)
    try:
        with scene.app.connected() as db:
            done = action(scene.app, db, scene.state)
    except sqlite3.Error as error:
        raise WrongError(f"the application's {action.__name__} fails: {error}") from None
    if done:
        scene.tell(f"the application {done}")
        scene.look()


def write(scene):
    _act(scene, scene.chance.choices(list(_WRITES), list(_WRITES.values()))[0])


def replace_chat(scene):
    """Where keys are reused, the new one often gets the old one's."""
    _act(scene, Application.delete_chat)
    _act(scene, Application.start_chat)


def migrate(scene):
    _act(scene, Application.migrate)


def delete_every_message(scene):
    _act(scene, Application.delete_every_message)


def edit_other_file(scene):
    scene.app.edit_other_file()
    scene.tell(f"the application edits {scene.app.other_file.name}")


def reset(scene):
    """The file is lost, or made anew, or somebody puts an older one in its place."""
    app, kind = scene.app, scene.chance.choice(["lost", "new", "new", "older"])
    scene.clock.passes(STEP_S)
    app.remove()
    if kind == "older" and scene.old_file:
        app.path.write_bytes(scene.old_file)
        scene.tell("the file from the start of the walk is put in the database's place")
    elif kind == "lost":
        scene.tell("the database is deleted")
    else:
        app.create(chats=0)
        scene.tell("the database is deleted, and the application makes a new one")
    moment = scene.look()
    scene.reset, scene.was_reset = scene.reset or moment, True


def rot(scene):
    if backups := sorted(scene.past.good_backups):
        name = scene.chance.choice(backups)
        file = stored.backups(scene.data)[name]
        data = bytearray(file.read_bytes())
        data[scene.chance.randrange(20, 200)] ^= 0x55
        file.write_bytes(data)
        scene.rotten.add(name)
        scene.past.good_backups.remove(name)
        scene.tell(f"a byte of {name} rots")


def wait(scene):
    days = scene.chance.choice([0.25, 1, 1, 4, 10, 70])
    scene.clock.passes(days * DAY)
    scene.tell(f"{days} days have passed")


def jump(scene):
    """Half of the time, a clock that is wrong is put right."""
    wrong_by_s = sum(by for _, by in scene.clock.jumps)
    by_s = scene.chance.choice([-400 * DAY, -2 * DAY, -3_600, 3_600, 100 * DAY, 400 * DAY])
    by_s = -wrong_by_s if wrong_by_s and scene.chance.random() < 0.5 else by_s
    scene.clock.passes(STEP_S)
    scene.clock.jump(by_s)
    scene.tell(f"the clock has jumped by {by_s / DAY:+.2f} days")

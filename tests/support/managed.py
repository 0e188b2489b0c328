"""Driving maintd in the test's own process, where a test needs speed or a hand in the middle of a run."""

import time
from contextlib import contextmanager
from unittest import mock

from freezegun import freeze_time

from maintd import runner
from maintd.control import Control
from maintd.model import JOBS
from maintd.repair import ladder
from tests.support.app import App

DAY = 86_400


class At(Control):
    """Calls `action` once, when the named step begins."""

    def __init__(self, step, action):
        super().__init__()
        self._step, self._action, self.fired = step, action, False

    def step(self, name, total=None):
        if name == self._step and not self.fired:
            self.fired = True
            self._action()
        super().step(name, total)


@contextmanager
def clock_at(moment, days_run=0):
    """The wall clock shows that moment, and the machine has run that much longer."""
    since_boot = time.clock_gettime
    with freeze_time(moment), mock.patch("time.clock_gettime", lambda clock: since_boot(clock) + days_run * DAY):
        yield


def crashed(run):
    return any("met an unexpected" in result.summary for result in run.jobs)


def run(target, *jobs, control=None, expect=0, **options):
    """Returns the results by job."""
    done = runner.run_jobs(target, control or Control(), jobs or JOBS, **options)
    assert done.exit_code == expect and not crashed(done), done.jobs
    assert getattr(control, "fired", True)
    return {result.job: result for result in done.jobs}


def check(target, quick=False):
    done = runner.check(target, Control(), quick=quick)
    assert done.diagnosis, done.jobs
    return done.diagnosis


def attend(target, work, control=None, expect=0, command="repair", **options):
    done = runner.run(target, control or Control(), command, work, **options)
    assert done.exit_code == expect and not crashed(done), done.jobs
    assert getattr(control, "fired", True)
    return done.jobs[0]


def repair(target, control=None, expect=0, **options):
    return attend(target, lambda visit: ladder.climb(visit, ladder.Options(**options)), control, expect)


def add_session(app: App, id, age_days, *, texts=("hello",), ended=True, now=None, **columns):
    moment = (now or time.time()) - age_days * DAY
    columns = {"id": id, "source": "cli", "started_at": moment, "ended_at": moment if ended else None} | columns
    app.sql(f"INSERT INTO sessions ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", *columns.values())
    for text in texts:
        add_message(app, id, text, moment)


def add_message(app: App, session, text, moment=None):
    insert = "INSERT INTO messages (session_id, role, content, timestamp) VALUES (?, 'user', ?, ?) RETURNING id"
    return app.value(insert, session, text, moment or time.time())


def session_ids(app: App):
    return {id for (id,) in app.sql("SELECT id FROM sessions")}

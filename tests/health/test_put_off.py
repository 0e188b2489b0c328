"""Safety rules 14 and 16: a doubt that puts off deleting is known to status and the alerts, until it is over."""

from datetime import timedelta

import pytest
from time_machine import travel

from maintd import config
from maintd.base.clock import now
from maintd.daemon import overview
from maintd.daemon.presence import Presence
from maintd.report import alerts, history
from maintd.restore.accepting import accept
from tests.support import app, copies, managed

SETTINGS = "alerts.urls = ['json://unused']\nbackup.keep_last = {}\ndatabase = [{{ path = '~/a.db' }}]"


@pytest.fixture
def usual(home, configure, monkeypatch):
    monkeypatch.setattr(alerts, "send_due", lambda *_: None)
    app.script(home / "a.db", "CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    configure(SETTINGS.format(30))
    (target,) = config.load().targets
    managed.run(target, "backup")
    return target


@pytest.fixture
def unusual(usual, home):
    (home / "other.toml").write_text(SETTINGS.format(1))
    return config.load(home / "other.toml").targets[0]


def problems(target):
    return [problem.key for problem in overview.gather(target, Presence()).problems]


def told(target):
    return [alert.title.partition(": ")[2] for alert in history.db_status(target).outbox]


def accepted(target):
    return managed.attend(target, lambda visit: accept(visit, yes=True), command="accept").summary


@pytest.mark.parametrize("meant", [False, True])
def test_a_run_under_other_settings(usual, unusual, meant):
    assert problems(unusual) == []
    managed.run(unusual, "backup")
    assert (problems(unusual), problems(usual)) == (["settings_unusual"], [])
    if meant:
        accepted(unusual)
    else:
        managed.run(usual, "backup")
    assert problems(unusual) == []
    assert told(usual) == ["maintd has run without its usual settings", "all clear"]


def test_notes_that_cannot_be_read(usual):
    (copies.folder(usual) / "notes.json").write_bytes(b"\0" * 100)
    assert problems(usual) == ["notes_lost"]
    managed.run(usual, "backup")
    assert problems(usual) == ["notes_lost"]
    accepted(usual)
    assert problems(usual) == [] and told(usual) == ["the notes on the copies cannot be read", "all clear"]


def test_a_clock_that_runs_ahead_and_is_set_right(usual):
    with travel(now() + timedelta(days=400)):
        managed.run(usual, "backup")
        assert problems(usual) == ["clock:ahead"]
    managed.check(usual, quick=True)
    assert problems(usual) == ["clock:back"]
    managed.run(usual, "backup")
    assert problems(usual) == []
    assert told(usual) == ["the clock has jumped 400 days ahead", "the last backup is from the future", "all clear"]


def test_a_long_absence_can_be_accepted_and_a_short_one_needs_no_word(usual):
    with travel(now() + timedelta(days=14)):
        managed.run(usual, "backup")
        assert told(usual) == []
    with travel(now() + timedelta(days=100)):
        managed.run(usual, "backup")
        assert "it is now" in accepted(usual)
        assert problems(usual) == []

import socket
from dataclasses import replace
from datetime import timedelta

import pytest
from freezegun import freeze_time
from structlog.testing import capture_logs

from maintd import report
from maintd.base.clock import now
from maintd.config.settings import AlertSettings, Schedule
from maintd.errors import Exit
from maintd.model import Status
from maintd.report import alerts, delivery, history, publisher
from maintd.report.status import Measures
from tests.support import runs
from tests.support.receiver import SECRET, Receiver, free_port

UNSCHEDULED = Schedule(backup=None, maintain=None)


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def clock():
    with freeze_time("2026-06-05 10:00", ignore=["subprocess", "threading", "selectors", "socketserver"]) as frozen:
        yield frozen


@pytest.fixture
def alerted(make_target, database):
    return lambda *urls, schedule=UNSCHEDULED, **more: make_target(
        database, schedule=schedule, alerts=AlertSettings(urls, **more)
    )


@pytest.fixture
def told(alerted, clock, monkeypatch):
    """Publish runs, and give the titles of what is raised. Delivery has its own tests."""
    monkeypatch.setattr(alerts, "send_due", lambda *_: None)

    def publish(*published, after=timedelta(minutes=1), **settings):
        target = alerted("json://unused", **settings)
        history.update(target, lambda db_status: db_status.outbox.clear())
        for run in published:
            clock.tick(after)
            if run:
                run.started_at = now()
            report.publish(target, run)
        return [alert.title.partition(": ")[2] for alert in history.db_status(target).outbox]

    return publish


def repair(status, harm=None):
    result = runs.job("repair", status, Exit.ATTENTION if harm else Exit.OK, "The rung.", rung="rebuild_fts")
    return runs.run(result, command="repair", diagnosis=runs.diagnosis(harm, quick=False))


def test_one_alert_per_incident_and_a_daily_reminder(told):
    assert told(runs.probe(), runs.probe()) == []
    stopped = runs.run(runs.job("backup", Status.FAILED, Exit.ATTENTION), diagnosis=runs.diagnosis("table"))
    assert told(runs.probe("search"), runs.probe("search"), stopped) == ["the database is damaged"]
    assert told(repair(Status.FAILED, "table"), repair(Status.FAILED, "table")) == ["repair failed"]
    reminders = told(*[runs.probe("table") for _ in range(9)], after=timedelta(hours=6))
    assert reminders == ["still, after 24 h: repair failed", "still, after 2 days: repair failed"]
    assert told(repair(Status.OK), runs.probe()) == ["repaired"]


@pytest.mark.parametrize(
    ("harm", "title"), [("history", "history is missing"), ("holder", "a process holds the database unsafely")]
)
def test_other_verdicts_and_the_all_clear(told, harm, title):
    assert told(runs.probe(harm), runs.probe(harm), runs.probe(), runs.probe()) == [title, "all clear"]


def test_a_failed_job_stays_reported_until_that_job_works(told):
    failed, busy = runs.job("fts", Status.FAILED), runs.job("fts", Status.DEFERRED, Exit.BUSY)
    assert told(runs.run(failed), runs.probe(), runs.run(busy), runs.run(failed)) == ["fts failed"]
    assert told(runs.run(runs.job("fts"))) == ["all clear"]


def test_a_crash_is_over_once_a_run_ends(told):
    assert told(runs.run(runs.job("run", Status.FAILED)), runs.probe()) == ["run failed"]
    assert told(runs.run(runs.job("backup"))) == ["all clear"]


def test_a_mistyped_path_alerts_nobody(alerted, receiver):
    target = replace(alerted(receiver.url), ad_hoc=True)
    report.publish(target, runs.run(runs.job("check", Status.FAILED, Exit.USAGE)))
    assert receiver.alerts == history.db_statuses(target.state_home) == []


def test_a_job_deferred_for_weeks(told):
    weekly = [runs.run(runs.job("fts", Status.DEFERRED)) for _ in range(3)]
    assert told(*weekly[:2], after=timedelta(days=7)) == []
    assert told(weekly[2], after=timedelta(days=7)) == ["fts has been deferred for 14 days"]


def test_a_vacuum_may_wait_for_its_moment_for_weeks(told):
    assert told(*[runs.run(runs.job("vacuum", Status.DEFERRED)) for _ in range(4)], after=timedelta(days=7)) == []


def test_an_overdue_backup_but_not_while_catching_up(told, monkeypatch):
    measures = Measures(backup_at=now() - timedelta(days=9))
    monkeypatch.setattr(publisher, "measure", lambda _: measures)
    assert told(runs.probe(), runs.probe(), schedule=Schedule()) == []
    assert told(None, after=timedelta(hours=1), schedule=Schedule()) == ["a backup is overdue"]
    measures.backup_at = now()
    assert told(runs.probe(), schedule=Schedule()) == ["all clear"]


def test_low_disk_does_not_flap(told, disk):
    seen = []
    for disk["free"] in (300e6, 250e6, 260e6, 250e6, 400e6):
        disk["free"] = int(disk["free"])
        seen.append(told(runs.probe()))
    assert seen == [[], ["disk space is low"], [], [], ["all clear"]]


def test_an_alert_names_host_database_and_command_as_plain_text(alerted, receiver, database):
    report.publish(alerted(receiver.url), runs.probe("search", name="<b>x</b>\x1b[2J"))
    (alert,) = receiver.alerts
    assert alert["type"] == "failure"
    assert socket.gethostname() in alert["title"] and "hermes" in alert["title"]
    assert f"Next: maintd repair --db {database}" in alert["message"]
    assert "<b>x</b>" in alert["message"] and "\x1b" not in alert["message"]


def test_a_failed_delivery_is_retried_in_order_and_only_where_it_failed(alerted, receiver, clock):
    with Receiver() as flaky, capture_logs() as logs:
        target, flaky.status = alerted(receiver.url, flaky.url), 500
        report.publish(target, runs.probe("search"))
        refused = flaky.refused
        report.publish(target, runs.probe("search"))
        assert flaky.refused == refused > 0
        report.publish(target, runs.probe())
        flaky.status = 200
        clock.tick(120)
        report.publish(target, None)
    assert receiver.titles == flaky.titles == ["the database is damaged", "all clear"]
    assert history.db_status(target).outbox == []
    assert "alert.failed" in str(logs) and SECRET not in str(logs)
    assert SECRET.encode() not in history.file_in(target.state_home).read_bytes()


def test_alerts_go_out_once_even_when_the_history_cannot_be_written(alerted, receiver):
    target = alerted(receiver.url)
    target.state_home.parent.mkdir(parents=True)
    target.state_home.write_text("a file where the folder should be")
    for _ in range(3):
        report.publish(target, runs.probe("search"))
    assert receiver.titles == ["the database is damaged"]


def test_the_heartbeat_is_at_most_once_a_minute_and_carries_a_login(alerted, receiver, clock):
    target = alerted(heartbeat_url=receiver.heartbeat_url.replace("://", "://me:pw@"))
    for _ in range(7):
        report.publish(target, runs.probe())
        clock.tick(20)
    assert receiver.pings == [{"path": f"/{SECRET}", "login": "Basic bWU6cHc="}] * 3


def test_a_dead_monitor_is_logged_once_without_its_url(alerted):
    target = alerted(heartbeat_url=f"http://127.0.0.1:{free_port()}/{SECRET}")
    with capture_logs() as logs:
        report.publish(target, runs.run())
        report.publish(target, runs.run())
    assert [(line["event"], line["part"]) for line in logs] == [("report.failed", "heartbeat")]
    assert SECRET not in str(logs)


def test_urls_can_be_judged_without_sending(receiver):
    assert delivery.send(["nonsense://x", receiver.url], None) == [delivery.INVALID, delivery.VALID]
    assert receiver.alerts == []


def test_a_long_alert_arrives_in_parts(alerted, receiver):
    report.publish(alerted(receiver.url), runs.probe("search", name="word " * 8000))
    assert len(receiver.alerts) > 1 and "Next: maintd repair" in receiver.alerts[-1]["message"]


def test_an_alert_that_is_always_refused_does_not_hold_back_the_next(alerted, clock, monkeypatch):
    arrived = []

    def send(urls, alert):
        if "damaged" in alert.title:
            return [delivery.UNDELIVERED] * len(urls)
        arrived.extend(alert.title.partition(": ")[2] for _ in urls)
        return [delivery.SENT] * len(urls)

    monkeypatch.setattr(delivery, "send", send)
    target = alerted("json://unused")
    for run in (runs.probe("search"), runs.probe(), None, None):
        report.publish(target, run)
        clock.tick(3600)
    assert arrived == ["all clear"] and history.db_status(target).outbox == []


def test_a_url_that_one_process_cannot_see_is_served_by_the_next(alerted, receiver, clock):
    with Receiver() as secret:
        report.publish(alerted(receiver.url, some_left_out=True), runs.probe("search"))
        clock.tick(120)
        report.publish(alerted(receiver.url, secret.url), None)
    assert receiver.titles == secret.titles == ["the database is damaged"]


def test_an_alert_waits_for_a_process_that_can_see_any_url(alerted, receiver, clock):
    report.publish(alerted(some_left_out=True), runs.probe("search"))
    clock.tick(120)
    report.publish(alerted(receiver.url), runs.probe())
    assert receiver.titles == ["the database is damaged", "all clear"]


def test_a_vanished_database_is_one_alert_that_says_how_to_get_it_back(alerted, receiver, database):
    database.unlink()
    for job in ("probe", "backup"):
        report.publish(alerted(receiver.url), runs.run(runs.job(job, Status.FAILED, Exit.USAGE)))
    assert receiver.titles == ["the database is not there"]
    assert f"Next: maintd restore --db {database}" in receiver.alerts[0]["message"]

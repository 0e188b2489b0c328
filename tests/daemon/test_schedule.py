"""When things are due, under a clock that we move."""

import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from apscheduler.schedulers.background import BackgroundScheduler
from freezegun import freeze_time

from maintd.base.clock import now
from maintd.config.settings import Schedule
from maintd.daemon import schedule
from maintd.daemon.main import CronTrigger
from maintd.errors import Exit
from maintd.model import JOBS, Status
from maintd.report.status import DatabaseStatus
from tests.support import runs

BERLIN = "Europe/Berlin"


class Machine:
    """Asks what is due as the daemon does, and pretends to run it."""

    def __init__(self, clock, **settings):
        self.clock, self.settings = clock, Schedule(**{"timezone": BERLIN} | settings)
        self.db_status = DatabaseStatus(database="hermes", path="", first_seen_at=now(), seen_at=now())
        self.results, self.started = {}, []

    def tick(self):
        schedule.begin(self.db_status, now())
        while work := schedule.due(self.settings, self.db_status, now()):
            local = now().astimezone(ZoneInfo(self.settings.timezone))
            self.started.append((f"{local:%a %d %H:%M}", work.reason if work.reason != "retry" else work.jobs))
            names = [*work.jobs, *(["offsite"] if "backup" in work.jobs and "offsite" in self.results else [])]
            run = runs.run(*(self.results.get(name, runs.job(name)) for name in names))
            self.db_status.absorb(run, incident_open=False)
            schedule.settle(self.db_status, work, run, now())

    def run_for(self, **span):
        self.started.clear()
        end = now() + timedelta(**span)
        while now() < end:
            self.tick()
            self.clock.tick(60)
        return list(self.started)


@pytest.fixture
def clock():
    with freeze_time("2026-06-05 10:00:00") as frozen:  # a Friday
        yield frozen


def test_a_first_start_backs_up_at_once_and_weekday_zero_is_sunday(clock):
    assert Machine(clock).run_for(days=3) == [
        ("Fri 05 12:00", "backup"),
        ("Sat 06 03:47", "backup"),
        ("Sun 07 02:17", "maintain"),
        ("Sun 07 03:47", "backup"),
        ("Mon 08 03:47", "backup"),
    ]


@pytest.mark.parametrize(
    ("start", "timezone", "line", "expected"),
    [
        ("2026-03-28 12:00", BERLIN, "17 2 * * 0", ["Sun 29 03:00"]),
        ("2026-10-24 12:00", BERLIN, "17 2 * * 0", ["Sun 25 02:17"]),
        ("2026-03-28 12:00", BERLIN, "17 0 * * *", ["Sun 29 00:17", "Mon 30 00:17"]),
        ("2026-10-31 12:00", "America/New_York", "30 1 * * 7", ["Sun 01 01:30"]),
    ],
    ids=["spring gap", "autumn overlap", "day after the gap", "overlap in New York"],
)
def test_daylight_saving_changes_fire_once(clock, start, timezone, line, expected):
    clock.move_to(start)
    started = Machine(clock, maintain=line, backup=None, timezone=timezone).run_for(days=2)
    assert [when for when, reason in started if reason == "maintain"] == expected


def test_the_trigger_never_offers_the_past_inside_the_repeated_hour():
    second_pass = datetime(2026, 10, 25, 1, 5, tzinfo=UTC)
    fires = CronTrigger("17 2 * * 0", BERLIN).get_next_fire_time(None, second_pass)
    assert fires == datetime(2026, 11, 1, 1, 17, tzinfo=UTC)


def test_apscheduler_fires_the_trigger_on_sunday(clock):
    fired = threading.Event()
    scheduler = BackgroundScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
    scheduler.start()
    try:
        job = scheduler.add_job(fired.set, CronTrigger("17 2 * * 0", BERLIN))
        assert job.next_run_time == datetime(2026, 6, 7, 0, 17, tzinfo=UTC)
        clock.move_to(job.next_run_time)
        scheduler.wakeup()
        assert fired.wait(60)
    finally:
        scheduler.shutdown()


@pytest.mark.parametrize(
    ("days_off", "expected"), [(0.5, []), (1, ["backup"]), (3, ["maintain"]), (40, ["maintain", "verify"])]
)
def test_missed_slots_run_once(clock, days_off, expected):
    machine = Machine(clock)
    machine.tick()
    clock.tick(timedelta(days=days_off))
    assert [reason for _, reason in machine.run_for(hours=1)] == expected


def test_a_clock_that_was_years_ahead_does_not_silence_the_schedule(clock):
    machine = Machine(clock)
    clock.move_to("2031-01-01")
    machine.tick()
    clock.move_to("2026-06-05 10:00")
    assert machine.run_for(days=1) == [("Sat 06 03:47", "backup")]


def test_a_small_step_back_repeats_nothing(clock):
    machine = Machine(clock)
    machine.run_for(hours=16)
    clock.tick(-timedelta(minutes=30))
    assert machine.run_for(hours=2) == []


def test_a_failed_backup_is_retried_ever_more_slowly_until_it_works(clock):
    machine = Machine(clock)
    machine.results["backup"] = runs.job("backup", Status.FAILED)
    times = [when[-5:] for when, _ in machine.run_for(hours=8)]
    assert times == ["12:00", "12:05", "12:25", "13:45", "19:05"]
    machine.results.clear()
    assert machine.run_for(hours=7) == [("Sat 06 01:05", ("backup",))]
    assert machine.db_status.retries == {}


def test_a_deferred_vacuum_gets_a_few_more_tries_and_a_deferred_prune_none(clock):
    machine = Machine(clock, backup=None)
    machine.results = {name: runs.job(name, Status.DEFERRED) for name in ("prune", "vacuum")}
    reasons = [reason for _, reason in machine.run_for(days=4)]
    assert reasons == ["backup", "maintain", *[("vacuum",)] * schedule.MAX_RETRIES]


def test_an_unreachable_remote_is_retried_without_a_new_backup(clock):
    machine = Machine(clock)
    machine.results["offsite"] = runs.job("offsite", Status.DEFERRED)
    assert [reason for _, reason in machine.run_for(minutes=10)] == ["backup", ("offsite",)]


def test_work_stopped_by_damage_waits_for_health_and_prunes_behind_a_backup(clock):
    machine = Machine(clock)
    machine.tick()
    run = runs.run(runs.job("check", Status.FAILED, Exit.ATTENTION), diagnosis=runs.diagnosis("table", quick=False))
    machine.db_status.absorb(run, incident_open=True)
    schedule.settle(machine.db_status, schedule.Work("maintain", JOBS), run, now())
    assert machine.run_for(hours=2) == []
    machine.db_status.absorb(runs.probe(), incident_open=False)
    assert [reason for _, reason in machine.run_for(hours=1)] == [JOBS]


def test_a_run_by_hand_makes_the_retry_needless(clock):
    machine = Machine(clock)
    machine.results["backup"] = runs.job("backup", Status.DEFERRED, Exit.BUSY)
    machine.run_for(minutes=2)
    machine.db_status.absorb(runs.run(runs.job("backup")), incident_open=False)
    assert machine.run_for(hours=1) == []


@pytest.mark.parametrize(
    ("exit_code", "finished", "runs_in_all"),
    [(Exit.OK, True, 1), (Exit.FAILED, True, 1), (Exit.FAILED, False, 5)],
)
def test_the_scrub_comes_monthly_and_again_only_if_it_was_cut_short(clock, exit_code, finished, runs_in_all):
    settings = Schedule(backup=None, maintain=None, timezone="UTC")
    db_status, started = Machine(clock).db_status, []
    schedule.begin(db_status, now())
    for _ in range(40 * 24):
        if work := schedule.due(settings, db_status, now()):
            started.append((f"{now():%m-%d %H}", work))
            result = runs.job("verify", Status.FAILED if exit_code else Status.OK, exit_code)
            result.finished = finished
            schedule.settle(db_status, work, runs.run(result), now())
        clock.tick(3600)
    assert started[0] == ("07-01 00", schedule.VERIFY) and len(started) == runs_in_all
    assert "backup" not in db_status.slots

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from maintd import report, state
from maintd.base.clock import now
from maintd.errors import Exit, UsageError
from maintd.model import Health, Status
from maintd.report import history
from tests.support import app, runs


@pytest.fixture
def target(make_target, database):
    return make_target(database)


def kept(target):
    return history.runs(target.state_home, limit=1000)


def test_a_run_comes_back_as_it_went_in(target):
    assert kept(target) == [] and not target.state_home.exists()
    run = runs.run(runs.job("prune", summary="Pruned 3.", sessions=3), diagnosis=runs.diagnosis(quick=False))
    report.publish(target, run)
    assert kept(target) == [run]
    assert history.file_in(target.state_home).stat().st_mode & 0o777 == 0o600


def test_probes_are_kept_and_logged_only_when_something_changed(target):
    busy = runs.run(runs.job("probe", Status.DEFERRED, Exit.BUSY), command="probe")
    blind = runs.run(runs.job("probe", Status.FAILED, summary="No access."), command="probe")
    probes = [runs.probe(), runs.probe(), busy, runs.probe("search"), runs.probe("search"), runs.probe()]
    with capture_logs() as logs:
        for run in (*probes, blind, busy, blind, runs.probe()):
            report.publish(target, run)
    assert [line["health"] for line in logs] == ["healthy", "damaged", "healthy", "unknown", "healthy"]
    assert len(kept(target)) == 5


def test_a_probe_does_not_overrule_a_full_check(target):
    state.save(target, state.Record(incident=state.Incident(now())))
    report.publish(target, runs.run(diagnosis=runs.diagnosis("table", quick=False)))
    report.publish(target, runs.probe())
    assert history.db_status(target).diagnosis.health is Health.DAMAGED
    state.save(target, state.Record())
    report.publish(target, runs.probe())
    assert history.db_status(target).diagnosis.healthy


def test_a_busy_database_does_not_push_out_a_quiet_one(target, monkeypatch):
    monkeypatch.setattr(history, "RUNS_PER_DATABASE", 3)
    monkeypatch.setattr(history, "RUNS_IN_ALL", 9)
    quiet, many = runs.run(), [runs.run() for _ in range(9)]
    report.publish(replace(target, path=target.path.with_name("quiet.db")), quiet)
    for run in many[:8]:
        report.publish(target, run)
    assert kept(target) == [many[7], many[6], many[5], quiet]
    report.publish(target, many[8])
    assert quiet not in kept(target)


@pytest.mark.parametrize("harm", ["garbage", "cut", "record", "deleted"])
def test_a_damaged_history_is_set_aside_and_started_again(target, harm):
    report.publish(target, runs.run())
    file = history.file_in(target.state_home)
    if harm == "record":
        app.script(file, "UPDATE standings SET standing = x'ff00'")
    elif harm == "deleted":
        file.unlink()
    else:
        file.write_bytes(b"garbage" * 1000 if harm == "garbage" else file.read_bytes()[:5000])
    report.publish(target, second := runs.run())
    assert kept(target) == [second]
    assert file.with_name("history.db.damaged").exists() == (harm != "deleted")


def test_a_newer_format_is_refused_and_left_alone(target):
    report.publish(target, runs.run())
    file = history.file_in(target.state_home)
    app.script(file, "PRAGMA user_version = 2")
    before = file.read_bytes()
    report.publish(target, runs.run())
    with pytest.raises(UsageError, match="newer maintd"):
        kept(target)
    assert file.read_bytes() == before


def test_processes_lose_none_of_each_others_runs(target):
    program = f"""if True:
        from pathlib import Path
        from maintd import config, report
        from tests.support import runs
        for _ in range(15):
            report.publish(config.load().target_for(Path({str(target.path)!r})), runs.run())
    """
    writers = [subprocess.Popen([sys.executable, "-c", program], cwd=app.PROGRAMS.parents[2]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(kept(target)) == 45


def test_a_history_of_the_first_format_still_opens(make_target):
    target = make_target(Path("/srv/hermes/state.db"))
    target.state_home.mkdir(parents=True)
    shutil.copyfile(
        Path(__file__).parents[1] / "compatibility" / "1" / "history.db", history.file_in(target.state_home)
    )
    probe, run = kept(target)
    assert (probe.diagnosis.health, run.jobs[0].figures) == (Health.DAMAGED, {"size_bytes": 516930})
    db_status = history.db_status(target)
    assert db_status.unhealthy and len(db_status.outbox) == 1 and list(db_status.retries) == ["vacuum"]

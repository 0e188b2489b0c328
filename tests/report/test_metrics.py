import re
import subprocess
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time
from prometheus_client.parser import text_string_to_metric_families

from maintd import report
from maintd.base.clock import now
from maintd.config.settings import MetricsSettings
from maintd.model import Status
from maintd.report import metrics
from tests.support import runs, tools

RULES = Path(__file__).parents[2] / "config" / "prometheus-rules.yml"


@pytest.fixture
def target(make_target, database, home):
    return make_target(database, metrics=MetricsSettings(textfile=home / "collector" / "maintd.prom"))


def samples(target):
    families = text_string_to_metric_families(target.metrics.textfile.read_text())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_the_text_file_holds_every_database_that_reports_to_it(target, home):
    odd = replace(target, name="odd", path=home / 'a"} 1\nb\\.db')
    report.publish(odd, runs.probe("search"))
    report.publish(replace(target, name="private", path=home / "c.db", metrics=MetricsSettings()), runs.probe())
    report.publish(target, runs.run(runs.job("fts", Status.FAILED), diagnosis=runs.diagnosis()))
    found = samples(target)
    assert {key[1] for key in found} == {"hermes", "odd"}
    assert found["maintd_health", "odd", "damaged"] == found["maintd_health", "hermes", "healthy"] == 1
    assert found["maintd_problems", "hermes", "job_failed"] == 1
    assert found["maintd_database_size_bytes", "hermes"] == 4096
    assert [key[2] for key in found if key[:2] == ("maintd_database_info", "odd")] == [str(odd.path)]
    assert target.metrics.textfile.stat().st_mode & 0o777 == 0o644

    with freeze_time(now() + timedelta(days=9)):
        report.publish(target, runs.probe())
    assert {key[1] for key in samples(target)} == {"hermes"}


def test_promtool_accepts_the_metrics_and_the_rules(target):
    promtool = tools.require("promtool")
    report.publish(target, runs.probe())
    subprocess.run([promtool, "check", "metrics"], input=target.metrics.textfile.read_bytes(), check=True)
    subprocess.run([promtool, "check", "rules", RULES], check=True)
    assert set(re.findall(r"maintd_(\w+)", RULES.read_text())) <= metrics.GAUGES.keys()

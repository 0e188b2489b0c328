import time
from datetime import UTC, datetime, timedelta

import pytest

from maintd.base import units
from maintd.config import moments
from maintd.errors import UsageError

NOW = datetime(2026, 3, 29, 14, 30, tzinfo=UTC)
"""16:30 in Berlin, on the day on which its clocks went forward."""


@pytest.fixture(autouse=True)
def berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("14:05", "03-29 12:05:00"),
        ("9:05:07", "03-29 07:05:07"),
        ("2:05 PM", "03-29 12:05:00"),
        ("14:05 UTC", "03-29 14:05:00"),
        ("14:05+03:00", "03-29 11:05:00"),
        (" Yesterday  18:00 ", "03-28 17:00:00"),
        ("yesterday at 6pm", "03-28 17:00:00"),
        ("2h ago", "03-29 12:30:00"),
        ("an hour ago", "03-29 13:30:00"),
        ("3 days ago", "03-26 14:30:00"),
        ("2026-03-01", "02-28 23:00:00"),
        ("2026-03-01 9:05", "03-01 08:05:00"),
        ("2026-03-01T14:05:00", "03-01 13:05:00"),
        ("2026-03-01T14:05:00Z", "03-01 14:05:00"),
        ("20260301T140500Z", "03-01 14:05:00"),
        ("2026-03-01 14:05:00 -0500", "03-01 19:05:00"),
        ("2026-03-01T14:05:00.000000+05:30", "03-01 08:35:00"),
        ("2026-03-01 14.45", "03-01 13:45:00"),
        ("2026-03-01 14h45", "03-01 13:45:00"),
        ("Sun 2026-03-01 14:45:07 (28 days ago)", "03-01 13:45:07"),
        ("2026-03-01 14:45 CET", "03-01 13:45:00"),
        ("2026-03-01 14:45 (UTC)", "03-01 14:45:00"),
        ("2026-03-01 14:45 UTC+2", "03-01 12:45:00"),
        ("Mar 01 14:45:00", "03-01 13:45:00"),
        ("Sun Mar  1 14:45:00 CET 2026", "03-01 13:45:00"),
        ("Sun Mar 1 14:45:00 2026 -0500", "03-01 19:45:00"),
        ("Sun, 01 Mar 2026 14:45:00 +0000", "03-01 14:45:00"),
        ("March 1st, 2026 at 2:45 p.m.", "03-01 13:45:00"),
        ("2026/03/01 14:45", "03-01 13:45:00"),
        ("01.03.2026 14.45", "03-01 13:45:00"),
        ("3/13/2026 14:45", "03-13 13:45:00"),
        ("14:45 yesterday", "03-28 13:45:00"),
        ("Friday 14:45", "03-27 13:45:00"),
    ],
)
def test_times_as_people_type_them(typed, utc):
    assert moments.parse(typed, NOW) == datetime.fromisoformat(f"2026-{utc}Z")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("18:00", "future"),
        ("5m ago", "ambiguous"),
        ("yesterday", "whole day"),
        ("25:00", "not a time"),
        ("14", "not a time"),
        ("", "not a time"),
        ("2026-03-01 14-05", "not a time"),
        ("2026-03-01 14:05 PST", "not a time"),
        ("2026-03-01 14:05 CEST", "not in force"),
        ("2026-03-29 02:30", "never came"),
        ("2025-10-26 02:30", "came twice.*02:30:00\\+02:00.*02:30:00\\+01:00"),
        ("01/03/2026 14:05", "2026-03-01 or 2026-01-03"),
        ("01.03.", "a time or a date"),
        ("9:00-10:00", "span of time"),
        ("Mon 2026-03-01 14:05", "is a Sunday"),
        ("Sunday 14:05", "a week ago"),
        ("0001-01-01", "not a time"),
    ],
)
def test_what_is_no_past_moment_is_refused_with_the_cause(typed, said):
    with pytest.raises(UsageError, match=said):
        moments.parse(typed, NOW)


@pytest.mark.parametrize("form", [{}, {"weekday": True}, {"zone": True}])
def test_a_printed_time_finds_its_own_point_also_in_the_repeated_hour(form):
    before_the_change = datetime(2025, 10, 25, 23, 30, 0, 1, tzinfo=UTC)
    for moment in (before_the_change + timedelta(minutes=30 * step) for step in range(7)):
        assert moments.parse(units.when(moment, **form), NOW) == moment.replace(second=1, microsecond=0)
    assert moments.parse("Latest", NOW) is None


def test_the_journals_december_is_last_years():
    assert moments.parse("Dec 30 14:45:00", NOW) == datetime(2025, 12, 30, 13, 45, tzinfo=UTC)

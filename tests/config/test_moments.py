import time
from datetime import UTC, datetime

import pytest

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
        ("0001-01-01", "not a time"),
    ],
)
def test_what_is_no_past_moment_is_refused_with_the_cause(typed, said):
    with pytest.raises(UsageError, match=said):
        moments.parse(typed, NOW)


def test_a_printed_time_finds_its_own_point():
    moment = NOW.replace(minute=0, microsecond=1)
    assert moments.parse(moments.written(moment), NOW) == NOW.replace(minute=0, second=1)
    assert moments.parse("Latest", NOW) is None

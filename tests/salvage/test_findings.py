"""Inputs on which tests/fuzz_pages.py once failed."""

import pytest

from tests import fuzz_pages

FINDINGS = {
    "SQLite calls a record unreadable without naming its table": "01df012100",
    "a last page of zeros, cut short, reads as no bytes": "5c23ff29080000000100000adeffff040100fdffff25ffffffd827",
}


@pytest.mark.parametrize("name", FINDINGS)
def test_finding(name):
    result = fuzz_pages.check(bytes.fromhex(FINDINGS[name]))
    assert result.report.survivors > 0
    assert not result.report.lossless

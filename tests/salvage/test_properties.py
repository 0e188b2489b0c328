"""What must hold for any database under any damage."""

import tempfile
import tracemalloc
from pathlib import Path

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from maintd.errors import AttentionError
from tests import fuzz_pages
from tests.salvage import bench, mayhem

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@settings(SEEDED, max_examples=80)
@given(seed=st.integers(0, 10**6), faults=st.integers(0, 3))
@example(seed=39, faults=3)
@example(seed=62, faults=2)
@example(seed=211, faults=3)
@example(seed=3311, faults=3)
def test_lossless_means_identical_and_no_deleted_row_returns(seed, faults):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "app.db")
        before_deletions = bench.rows(mayhem.build(path, seed))
        truth, known = bench.rows(path), bench.schema(path)
        intact, size = path.read_bytes(), bench.File(path).page_size
        schema_pages = bench.schema_pages(path)
        mayhem.hurt(path, seed, faults)

        try:
            result = bench.rescue(path, known)
        except AttentionError:
            assert schema_pages & bench.changed_pages(intact, path.read_bytes(), size), "refused with a sound schema"
            return

        assert result.report.survivors >= sum(map(len, truth.values())) / 3
        assert result.report.lossless or faults
        if result.report.lossless:
            assert result.rows == truth
        else:
            assert all(rows.isdisjoint(before_deletions[name] - truth[name]) for name, rows in result.rows.items())


@settings(SEEDED, max_examples=80)
@given(st.binary(min_size=5, max_size=200))
def test_any_bytes_end_in_a_sound_store_within_bounded_memory(data):
    tracemalloc.start()
    try:
        fuzz_pages.check(data)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_the_report_warns_when_freed_pages_cannot_be_told_from_orphans(tmp_path):
    path = tmp_path / "app.db"
    mayhem.build(path, 1992)
    truth, known = bench.rows(path), bench.schema(path)
    assert [kind for kind, _ in mayhem.hurt(path, 1992, 2)] == ["first", "truncate"]
    result = bench.rescue(path, known)
    assert result.rows["loose"] - truth["loose"]
    assert "rows that had been deleted may be back" in result.report.summary()

"""Points in their first format must restore in every later release. Never regenerate these files: add a folder."""

from datetime import UTC, datetime
from pathlib import Path

from maintd.control import Control
from maintd.points import Facts, PointLog, describe, materialise
from tests.support.app import App

LOG = PointLog(Path(__file__).with_name("points-1"), Path("/srv/example/app.db"))
STATES = [
    ([(1, "lighthouse"), (2, "harbour")], [(1.5, "sea")]),
    ([(2, "harbour"), (3, bytes(2000))], [(1.5, "sea")]),
    ([(2, "harbour", 5), (3, bytes(2000), 5)], [(None, "air"), (1.5, "sea")]),
]


def test_a_base_a_sealed_segment_and_an_open_one(tmp_path):
    for point, state in zip(LOG.points(), STATES, strict=True):
        out = tmp_path / f"{point.number}.db"
        materialise(point, out, Control())
        with App(out) as app:
            assert (app.sql("SELECT * FROM notes ORDER BY id"), app.sql("SELECT * FROM tags ORDER BY name")) == state
            assert app.sql("PRAGMA integrity_check") == [("ok",)]
            assert app.sql("SELECT * FROM pragma_user_version, pragma_page_size, pragma_auto_vacuum") == [(3, 512, 2)]


def test_what_a_point_says():
    point = LOG.find(datetime(2026, 12, 26, 12, 0, 7, tzinfo=UTC))
    assert point.time == datetime(2026, 12, 26, 12, 0, 5, tzinfo=UTC)
    facts = describe(point)
    assert (facts.source, facts.host, facts.header.wal) == ("/srv/example/app.db", "example", True)
    assert (facts.marks.sequences, facts.left_out, facts.cuts_at_nul) == ({"notes": 3}, ["search"], True)
    assert facts.rows == {"notes": 2, "tags": 1, "search_config": 1}


def test_the_manual_lists_the_facts():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").rglob("*.md"))
    table = manual.partition("| Fact | Meaning |")[2].partition("\n\n")[0]
    assert [line.split("`")[1] for line in table.splitlines() if "`" in line] == list(Facts.__struct_fields__)

"""The judge must be able to fail: each harm that it is there to see is done here by hand."""

import random
import shutil
from ast import literal_eval

import pytest

from tests.schemas import damage, judge, tables, virtual
from tests.schemas.application import Application, Builder
from tests.schemas.observe import Failure, Part, complaints, observe


def build(path, feature, seed=0):
    app = Application(features={"t0": feature.__name__})
    with app.connect(path) as db:
        db.executescript("PRAGMA page_size = 512; PRAGMA synchronous = OFF; BEGIN")
        feature(Builder(app, db, random.Random(seed), "t0", odd_names=False))
        db.execute("COMMIT")
    return app


def after(app, path, script):
    copy = shutil.copy(path, path.with_name("changed.db"))
    with app.connect(copy) as db:
        db.executescript(script)
    return observe(app, copy)


@pytest.mark.parametrize("feature", tables.FEATURES + virtual.FEATURES, ids=lambda feature: feature.__name__)
def test_every_feature_works_for_its_application(tmp_path, feature):
    """A query or a write that failed both before and after an operation would compare as equal."""
    for seed in range(4):
        path = tmp_path / f"{seed}.db"
        app = build(path, feature, seed)
        app.work(path, 1)
        seen = observe(app, path)
        answers = [*seen.values(), *seen[Part("later write", "t0")]]
        assert [answer for answer in answers if isinstance(answer, Failure)] == []
        assert bool(complaints(seen)) == (feature in (tables.broken_check, tables.broken_not_null))
        judge.require_same(app, seen, observe(app, path))


@pytest.mark.parametrize(
    ("feature", "harm", "cause"),
    [
        (tables.loose_types, "VACUUM", "rows of"),
        (tables.loose_types, "UPDATE t0_notes SET a = a * 1.0 WHERE a IN (0, 1, -1)", "rows of"),
        (tables.unclean_text, "UPDATE t0_notes SET body = 'in' WHERE body = 'in' || char(0) || 'side'", "rows of"),
        (tables.autoincrement, "UPDATE sqlite_sequence SET seq = 60", "rows sqlite_sequence"),
        (tables.declared_key, "PRAGMA user_version = 1", "header"),
        (tables.partial_index, "DROP INDEX t0_index", "definition"),
        (virtual.fts5_fed, "INSERT INTO t0_search (t0_search) VALUES ('delete-all')", "answer"),
        (virtual.fts5_inline, "INSERT INTO t0_search (t0_search, rank) VALUES ('crisismerge', 9)", "rows of"),
        (virtual.rtree, "DELETE FROM t0_spots_parent", "complaints"),
    ],
)
def test_the_judge_sees_a_change(tmp_path, feature, harm, cause):
    path = tmp_path / "app.db"
    app = build(path, feature)
    with pytest.raises(judge.WrongError, match=cause):
        judge.require_same(app, observe(app, path), after(app, path, harm))


def test_the_judge_sees_triggers_in_another_order(tmp_path):
    path = tmp_path / "app.db"
    app = build(path, tables.ordered_triggers)
    seen = observe(app, path)
    first = seen[Part("trigger order", "t0_notes")][0]
    again = f"DROP TRIGGER {first}; {seen[Part('definition', first)][2]}"
    with pytest.raises(judge.WrongError, match="trigger order"):
        judge.require_same(app, seen, after(app, path, again))


def hundred_rows(b):
    b.run("CREATE TABLE t0_notes (id INTEGER PRIMARY KEY, body)")
    b.insert("t0_notes", ((n, "text") for n in range(100)))


@pytest.mark.parametrize(
    ("result", "witnesses", "cause"),
    [
        ("DELETE FROM t0_notes WHERE id BETWEEN 10 AND 20", {}, None),
        ("DELETE FROM t0_notes WHERE id = 9", {}, "lost undamaged"),
        ("DELETE FROM t0_notes WHERE id = 21", {}, "lost undamaged"),
        ("UPDATE t0_notes SET body = 'other' WHERE id = 12", {}, "invented"),
        ("INSERT INTO t0_notes VALUES (50, 'text')", {}, "resurrected"),
        ("INSERT INTO t0_notes VALUES (15, 'text')", {}, None),
        ("INSERT INTO t0_notes VALUES (15, 'text')", {"t0_notes": {"t0_index"}}, "resurrected"),
    ],
)
def test_a_loss_must_be_one_that_the_wound_explains(tmp_path, result, witnesses, cause):
    """Rows 15 and 50 were deleted after the backup, and then the page with rows 10 to 20 was lost."""
    path = tmp_path / "app.db"
    app = build(path, hundred_rows)
    backup, deleted = observe(app, path), "DELETE FROM t0_notes WHERE id IN (15, 50);"
    wounds = [damage.Wound("table", "t0_notes", 3, range(10, 20), "zeroed")]
    case = (app, after(app, path, deleted), backup, after(app, path, deleted + result), wounds, witnesses)
    if cause:
        with pytest.raises(judge.WrongError, match=cause):
            judge.require_salvaged(*case)
    else:
        judge.require_salvaged(*case)


@pytest.mark.parametrize("feature", [tables.strict, tables.collated_key], ids=["rowid", "without rowid"])
def test_each_page_holds_the_rows_that_a_wound_would_claim(tmp_path, feature):
    path, table = tmp_path / "app.db", "t0_notes" if feature is tables.strict else "t0_keyed"
    app = build(path, feature)
    with app.connect(path) as db:
        (root,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    # In both, the first text of a row is its alone.
    rows = [literal_eval(row) for _, row in observe(app, path)[Part("rows", table)]]
    texts = [row[row.index("text") + 1] for row in rows]
    data = path.read_bytes()
    *leaves, (_, everything) = damage.pages(data, 512, root)
    assert len(leaves) > 2 and everything == range(len(texts))
    for page, places in leaves:
        assert all(texts[place] in data[(page - 1) * 512 : page * 512] for place in places)

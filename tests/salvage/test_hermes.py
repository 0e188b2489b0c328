"""Salvage of real Hermes stores."""

import shutil

import pytest

from maintd.apps.hermes.recovery import REBUILT_MARK
from maintd.errors import AttentionError
from maintd.sqlite import raw
from tests.salvage import bench
from tests.support import app, stores

LAYOUTS = ("0.19.0", stores.NEWER)
NOTHING_LEFT = {"file-empty", "file-all-zero"}
DESTROYS_ROWS = {"messages-leaf-zeroed", "messages-page-misdirected", "sessions-leaf-zeroed", "file-truncated"}
SEEDED = [kind for kind in stores.DAMAGE_KINDS if kind.startswith(("messages", "sessions", "index", "file-tr"))]
FORGET = """
    PRAGMA secure_delete=OFF;
    DELETE FROM messages WHERE id % 11 = 0 OR id BETWEEN 200 AND 260;
    INSERT INTO messages (session_id, role, content, timestamp)
    SELECT session_id, role, 'late', timestamp + 0.5 FROM messages WHERE id % 100 = 1;
    DELETE FROM messages WHERE id = (SELECT max(id) FROM messages);
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def used_store(make_store, originals):
    """A store and its backup. Since then rows were written, and others deleted but left in the file."""

    def make(layout):
        path, backup, used = make_store(layout), originals / f"{layout}.backup", originals / layout
        if not used.exists():
            shutil.copy(path, backup)
            app.script(path, FORGET)
            shutil.copy(path, used)
        shutil.copy(used, path)
        return path, backup

    return make


def ids(rows):
    return {row[0] for row in rows}


def invented(result, truth):
    """Rows that were not in the store and are not marked as stand-ins."""
    marks = (REBUILT_MARK.encode(), b"recovered")
    return [
        row
        for table, rows in result.rows.items()
        for row in rows - truth[table]
        if not any(isinstance(value, bytes) and value.startswith(marks) for value in row)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "seed"), [(kind, 0) for kind in stores.DAMAGE_KINDS] + [(kind, seed) for kind in SEEDED for seed in (1, 2)]
)
def test_every_surviving_row_comes_back_and_no_other(used_store, layout, kind, seed):
    path, _ = used_store(layout)
    truth, schema = bench.rows(path), bench.schema(path)
    stores.damage(path, kind, seed)

    result = bench.rescue(path, known=schema if kind == "schema-garbage-messages" else ())

    report = result.report
    if kind in NOTHING_LEFT:
        assert (report.survivors, report.lossless) == (0, False)
        return
    assert invented(result, truth) == []
    assert report.foreign_wal == (kind == "file-stale-wal")
    needed = {d.name for d in schema if d.type != "table" or not d.name.startswith("messages_fts_")}
    assert needed - {d.name for d in report.schema} == set(report.dropped)
    assert len(report.schema) == len({(d.type, d.name) for d in report.schema})
    if kind not in DESTROYS_ROWS or report.lossless:
        assert result.rows == truth
        # Only the inline layout has a second copy to confirm a row that was pieced together.
        assert report.lossless == ((kind, layout) != ("messages-overflow-broken", stores.NEWER))
        assert (result.rejects, result.backups_asked) == (
            [],
            kind in ("file-header", "file-page1-zeroed", "schema-garbage-object"),
        )
        return
    for name in ("sessions", "messages"):
        table, absent = report.tables[name], len(truth[name] - result.rows[name])
        assert table.kept == len(truth[name]) - absent
        assert table.lost + table.rebuilt == absent or table.maybe_more_lost
    assert report.affected_sessions
    assert bench.run(result.out, "PRAGMA foreign_key_check") == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", sorted(DESTROYS_ROWS))
def test_the_backup_fills_gaps_without_undoing_deletions(used_store, layout, kind):
    path, backup = used_store(layout)
    truth, old = bench.rows(path), bench.rows(backup)
    stores.damage(path, kind, 4)

    result = bench.rescue(path, backup=backup)

    assert not result.report.lossless
    assert sum(table.from_backup for table in result.report.tables.values()) > 0
    for table in ("sessions", "messages"):
        assert truth[table] & old[table] <= result.rows[table]
    assert result.rows["sqlite_sequence"] == truth["sqlite_sequence"]
    deleted = ids(old["messages"]) - ids(truth["messages"])
    # Where the indexes are cut off too, a key on a lost page is all the evidence there is.
    if not result.report.tables["messages"].maybe_more_lost:
        assert deleted.isdisjoint(ids(result.rows["messages"]))
    assert set(range(200, 261)).isdisjoint(ids(result.rows["messages"]))


def test_lost_text_is_rebuilt_from_the_inline_index_and_says_so(store):
    before = {row[0]: row[1:] for row in bench.run(store, "SELECT id, session_id, timestamp, content FROM messages")}
    stores.damage(store, "messages-leaf-zeroed")

    result = bench.rescue(store)

    query = f"SELECT id, session_id, timestamp, content FROM messages WHERE instr(content, '{REBUILT_MARK}') = 1"
    rebuilt = bench.run(result.out, query)
    assert len(rebuilt) == result.report.tables["messages"].rebuilt > 0
    for id, session, timestamp, content in rebuilt:
        assert (session, timestamp) == before[id][:2]
        assert content.startswith(REBUILT_MARK + before[id][2])
    assert result.report.affected_sessions == sorted({row[1] for row in rebuilt})
    assert (result.report.lossless, result.report.tables["messages"].lost) == (False, 0)


def test_messages_whose_session_is_gone_get_a_placeholder(store):
    stores.damage(store, "sessions-leaf-zeroed")
    result = bench.rescue(store)
    assert bench.run(result.out, "SELECT count(*) FROM sessions WHERE source = 'recovered'") == [
        (result.report.placeholders,)
    ]
    assert result.report.placeholders > 0
    assert bench.run(result.out, "PRAGMA foreign_key_check") == []


def test_a_reference_that_dangled_before_is_left_alone(store):
    app.sql(store, "DELETE FROM sessions WHERE id = (SELECT session_id FROM messages)")
    truth = bench.rows(store)
    stores.damage(store, "messages-root-zeroed")
    result = bench.rescue(store)
    assert (result.rows, result.report.lossless) == (truth, True)


def test_a_garbled_table_that_nothing_supplies_names_the_way_out(store):
    stores.damage(store, "schema-garbage-messages")
    with pytest.raises(AttentionError) as raised:
        bench.rescue(store)
    assert "maintd repair --schema-from DB" in raised.value.next_step


def test_a_garbled_table_is_supplied_by_the_backup(store):
    backup = bench.snapshot(store)
    stores.damage(store, "schema-garbage-messages")
    assert bench.rescue(store, backup=backup).rows == bench.rows(backup)


@pytest.fixture
def upgraded(make_store):
    """Most rows are shorter than their table, and the columns are not in the order of a new store."""
    path = make_store("0.13.0")
    backup = bench.snapshot(path, "0.13.db")
    with app.App(path) as hermes:
        hermes.open_hermes().python("""
            hermes.create_session("new", "cli")
            for number in range(40):
                hermes.append_message("new", "user", f"after the upgrade {number}")
            hermes.close()
        """)
    return path, backup


@pytest.mark.parametrize("kind", ["messages-root-zeroed", "file-page1-zeroed", "messages-leaf-zeroed"])
def test_an_upgraded_store_with_a_backup_from_before(upgraded, kind):
    path, backup = upgraded
    truth = bench.rows(path)
    stores.damage(path, kind)
    result = bench.rescue(path, known=bench.schema(backup), backup=backup)
    assert result.rows == truth
    assert result.report.lossless == (kind != "messages-leaf-zeroed")


def test_a_definition_from_before_the_upgrade_loses_no_column(upgraded):
    path, backup = upgraded
    newest = bench.run(path, "SELECT * FROM messages ORDER BY id DESC LIMIT 1")
    stores.damage(path, "schema-garbage-messages")
    result = bench.rescue(path, known=bench.schema(backup))
    assert bench.run(result.out, "SELECT * FROM messages ORDER BY id DESC LIMIT 1") == newest
    assert not result.report.lossless
    assert "--schema-from" in result.report.summary()


def test_a_definition_with_the_columns_in_another_order_is_refused(upgraded, make_store, tmp_path):
    path, _ = upgraded
    stores.damage(path, "schema-garbage-messages")
    with pytest.raises(AttentionError):
        bench.rescue(path, known=bench.schema(make_store(path=tmp_path / "fresh.db")))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_faults_at_once(used_store, layout):
    path, _ = used_store(layout)
    truth, file = bench.rows(path), bench.File(path)
    victims = [bench.pages(path, name, "internal")[0] for name in ("messages", "sessions", "messages_fts_data")]
    victims.append(bench.pages(path, "idx_messages_session")[1])
    stores.damage(path, "fts-leaves")
    stores.damage(path, "schema-dup-vtable")
    file.zero(*victims)
    file.write(1, bytes(100))

    result = bench.rescue(path)

    assert (result.rows, result.report.lossless) == (truth, True)


def test_messages_that_are_only_in_the_wal(store):
    victim, file = bench.pages(store, "sessions", "internal")[0], bench.File(store)
    with app.App(store) as hermes:
        hermes.script("""
            PRAGMA wal_autocheckpoint=0;
            INSERT INTO messages (session_id, role, content, timestamp)
            SELECT session_id, role, 'only in the WAL', timestamp FROM messages LIMIT 50;
        """)
        hermes.kill()
    file.zero(victim)
    raw.sidecar(store, "-shm").unlink()

    result = bench.rescue(store)

    assert bench.run(result.out, "SELECT count(*) FROM messages WHERE content = 'only in the WAL'") == [(50,)]
    assert (result.report.lossless, result.report.wal, result.report.foreign_wal) == (True, True, False)


def test_the_same_file_gives_the_same_store(store):
    stores.damage(store, "file-truncated", 1)
    first = bench.rescue(store)
    built = first.out.read_bytes()
    second = bench.rescue(store)
    assert (second.report, second.rejects, second.out.read_bytes()) == (first.report, first.rejects, built)

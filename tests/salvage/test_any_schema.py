"""Salvage of databases that it knows nothing about."""

import stat

import pytest

from maintd.control import Control
from maintd.errors import AttentionError, StoppedError
from maintd.sqlite import raw
from tests.salvage import bench
from tests.salvage.bench import numbers

NOTES = "CREATE TABLE notes (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, body TEXT);"
FILL = f"INSERT INTO notes SELECT i, 'owner ' || i, printf('%.*c', 200, 'x') FROM {numbers(400)};"
INDEX = "CREATE INDEX notes_owner ON notes (owner);"
LONG = "INSERT INTO notes VALUES (1000, 'long', 'start ' || hex(randomblob(9000)));"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


def make(path, script):
    bench.run(path, script)
    return bench.rows(path), bench.File(path)


def root(path, name):
    return bench.run(path, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")[0][0]


def ids(path, table="notes"):
    return {id for (id,) in bench.run(path, f"SELECT rowid FROM {table}")}


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le", "UTF-16be"])
@pytest.mark.parametrize("page_size", [512, 4096, 65536])
def test_odd_values_and_settings_survive_the_raw_path(path, page_size, encoding):
    truth, file = make(
        path,
        f"""PRAGMA page_size={page_size}; PRAGMA encoding='{encoding}'; PRAGMA auto_vacuum=2;
        PRAGMA application_id=-5; PRAGMA user_version=77;
        CREATE TABLE odd (v, r REAL, "a ""b" TEXT, virtual AS (r + 1), stored AS (r * 2) STORED);
        INSERT INTO odd (rowid, v, r) VALUES (-9223372036854775808, -9223372036854775808, 1), (-1, 8388608, 1e999),
            (2, CAST(x'ff00fed8' AS TEXT), -0.5), (3, char(0) || 'json:', 3), (4, x'', 0), (5, '', NULL),
            (6, zeroblob(200000), 2), (7, -140737488355328, 2), (8, '12', 2), (9, 1.0, 2);
        INSERT INTO odd (v) SELECT printf('%.*c', 900, 'é') FROM {numbers(150)};
        ALTER TABLE odd ADD COLUMN later TEXT NOT NULL DEFAULT 'default';
        INSERT INTO odd (rowid, v, later) VALUES (9223372036854775807, 1, 'given');""",
    )
    file.zero(root(path, "odd"))

    result = bench.rescue(path)

    assert (result.rows, result.report.lossless, result.report.wal) == (truth, True, False)
    for name in ("page_size", "encoding", "auto_vacuum", "application_id", "user_version"):
        assert bench.pragma(result.out, name) == bench.pragma(path, name)


@pytest.mark.parametrize("settings", ["", "PRAGMA page_size=1024; PRAGMA encoding='UTF-16be'; PRAGMA auto_vacuum=2;"])
def test_a_lost_first_page_is_made_good_by_the_known_schema(path, settings):
    truth, file = make(path, settings + NOTES + INDEX + FILL + "DELETE FROM notes WHERE id BETWEEN 50 AND 200")
    known, intact = bench.schema(path), bench.snapshot(path)
    file.zero(1)
    with pytest.raises(AttentionError, match="--schema-from"):
        bench.rescue(path)
    result = bench.rescue(path, known)
    assert (result.rows, result.report.lossless, result.report.wal) == (truth, True, None)
    for name in ("page_size", "encoding", "auto_vacuum"):
        assert bench.pragma(result.out, name) == bench.pragma(intact, name)


def test_a_lost_header_takes_its_fields_from_the_backup(path):
    _, file = make(path, "PRAGMA application_id=7; PRAGMA user_version=3;" + NOTES + FILL)
    backup = bench.snapshot(path)
    file.write(1, bytes(100))
    out = bench.rescue(path, backup=backup).out
    assert (bench.pragma(out, "application_id"), bench.pragma(out, "user_version")) == (7, 3)


def test_a_table_dropped_since_the_known_schema_stays_dropped(path):
    make(path, NOTES + FILL + f"CREATE TABLE old AS SELECT i, zeroblob(99), 1, 2 FROM {numbers(300)}")
    backup = bench.snapshot(path)
    truth, file = make(path, "DROP TABLE old")
    file.zero(root(path, "notes"))
    result = bench.rescue(path, bench.schema(backup), backup)
    assert (result.rows, result.report.lossless) == (truth, True)


def test_a_hundred_megabyte_row(path):
    bench.run(path, NOTES + FILL + "INSERT INTO notes VALUES (1000, 'big', printf('%.*c', 100000000, 'x') || 'end')")
    bench.File(path).zero(root(path, "notes"))
    result = bench.rescue(path)
    assert result.report.lossless
    assert bench.run(result.out, "SELECT length(body), ltrim(body, 'x') FROM notes WHERE id = 1000") == [
        (100_000_003, "end")
    ]


@pytest.mark.parametrize("which", [0, 1, -1])
def test_a_row_with_a_zeroed_overflow_page_is_set_aside(path, which):
    _, file = make(path, NOTES + FILL + LONG)
    file.zero(bench.pages(path, "notes", "overflow")[which])

    result = bench.rescue(path)

    assert ids(result.out) == set(range(1, 401))
    (reject,) = result.rejects
    assert (reject["table"], reject["rowid"], reject["reason"], reject["values"]) == (
        "notes",
        1000,
        "cut",
        [None, "long"],
    )
    assert reject["cut_value"].startswith("start ")
    assert (result.report.tables["notes"].lost, result.report.lossless) == (1, False)
    assert stat.S_IMODE(result.out.with_name("rejects.jsonl").stat().st_mode) == 0o600
    assert "start" not in result.report.summary()


def test_an_overflow_page_that_two_rows_share_is_believed_for_neither(path):
    _, file = make(path, NOTES + FILL + LONG + LONG.replace("1000", "1001"))
    chains = bench.pages(path, "notes", "overflow")
    file.write(chains[0], chains[len(chains) // 2 + 1].to_bytes(4))
    result = bench.rescue(path)
    assert (ids(result.out), result.report.tables["notes"].lost) == (set(range(1, 401)), 2)


def test_a_partly_overwritten_leaf_gives_up_only_its_whole_rows(path):
    truth, file = make(path, NOTES + INDEX + FILL)
    file.write(bench.pages(path, "notes")[3], bytes(512), 2048)
    result = bench.rescue(path)
    assert result.rows["notes"] < truth["notes"]
    assert 3 <= len(truth["notes"] - result.rows["notes"]) == result.report.tables["notes"].lost <= 4


@pytest.mark.parametrize("index", [INDEX, ""])
def test_a_lost_leaf_is_never_called_lossless(path, index):
    _, file = make(path, NOTES + index + FILL)
    file.zero(root(path, "notes"), bench.pages(path, "notes")[-1])
    report = bench.rescue(path).report
    assert not report.lossless
    assert (report.tables["notes"].lost > 0, report.tables["notes"].maybe_more_lost) == (bool(index), not index)


@pytest.mark.parametrize("index", [INDEX, ""])
def test_deleted_rows_stay_deleted_when_the_free_list_is_lost_too(path, index):
    truth, file = make(path, NOTES + index + FILL + "DELETE FROM notes WHERE id BETWEEN 50 AND 300")
    file.zero(root(path, "notes"), int.from_bytes(file.read(1)[32:36]))
    result = bench.rescue(path)
    assert result.rows["notes"] <= truth["notes"]
    assert not result.report.lossless
    assert set(range(1, 50)) <= ids(result.out) | {reject["rowid"] for reject in result.rejects}


def test_a_lost_free_list_alone_loses_nothing(path):
    truth, file = make(path, NOTES + FILL + "DELETE FROM notes WHERE id BETWEEN 50 AND 300")
    file.zero(int.from_bytes(file.read(1)[32:36]))
    result = bench.rescue(path)
    assert (result.rows, result.report.lossless, result.rejects) == (truth, True, [])


def test_a_write_that_never_reached_a_leaf_is_noticed(path):
    _, file = make(path, NOTES + INDEX + FILL)
    last = bench.pages(path, "notes")[-1]
    before = file.read(last)
    bench.run(path, "INSERT INTO notes VALUES (401, 'late', '')")
    file.write(last, before)
    assert bench.rescue(path).report.tables["notes"].lost == 1


def test_a_row_that_contradicts_its_only_index_is_kept_in_doubt(path):
    _, file = make(path, NOTES + INDEX + FILL)
    leaf = bench.pages(path, "notes")[0]
    file.write(leaf, b"OWNER", file.read(leaf).index(b"owner"))
    report = bench.rescue(path).report
    assert (report.survivors, report.lossless) == (400, False)


@pytest.mark.parametrize("indexed", [True, False])
def test_orphans_of_two_tables_of_one_shape(path, indexed):
    twin = (NOTES + INDEX * indexed + FILL).replace("notes", "twins").replace("'owner '", "'other '")
    truth, file = make(path, NOTES + INDEX * indexed + FILL + twin)
    file.zero(root(path, "notes"), root(path, "twins"))
    result = bench.rescue(path)
    if indexed:
        assert (result.rows, result.report.lossless) == (truth, True)
    else:
        assert (result.report.survivors, result.report.unplaced) == (0, 800)


def test_a_row_that_breaks_a_constraint_is_set_aside_not_swapped_in(path):
    _, file = make(path, NOTES.replace("NOT NULL", "UNIQUE ON CONFLICT REPLACE") + FILL)
    leaf = bench.pages(path, "notes")[0]
    file.write(leaf, b"owner 1", file.read(leaf).index(b"owner 2"))
    result = bench.rescue(path)
    assert [(reject["rowid"], reject["reason"]) for reject in result.rejects] == [(2, "breaks a constraint")]
    assert ids(result.out) == set(range(1, 401)) - {2}


PAIRS = f"""CREATE TABLE pairs (v, k TEXT, n INTEGER, PRIMARY KEY (k, n)) WITHOUT ROWID;
    INSERT INTO pairs SELECT printf('%.*c', iif(i % 50, 60, 3000), 'v'), 'k' || (i % 7), i FROM {numbers(900)};"""


def test_without_rowid_leaves_are_found_but_their_parent_held_rows_too(path):
    truth, file = make(path, PAIRS)
    backup, leaves = bench.snapshot(path), len(bench.pages(path, "pairs"))
    file.zero(root(path, "pairs"))
    result = bench.rescue(path, backup=backup)
    assert result.rows["pairs"] <= truth["pairs"]
    assert (result.report.tables["pairs"].kept, result.report.lossless) == (900 - (leaves - 1), False)


def test_without_rowid_gaps_are_filled_only_from_the_lost_range(path):
    make(path, PAIRS)
    backup = bench.snapshot(path)
    truth, file = make(path, "DELETE FROM pairs WHERE k = 'k6' AND n % 2")
    file.zero(bench.pages(path, "pairs")[2])
    result = bench.rescue(path, backup=backup)
    assert result.rows == truth
    assert result.report.tables["pairs"].from_backup > 0


def test_a_backup_whose_rowids_have_moved_is_matched_by_key(path):
    make(
        path,
        f"""CREATE TABLE keyed (name TEXT PRIMARY KEY, body); CREATE TABLE plain (name, body, more);
        INSERT INTO keyed SELECT 'n' || i, zeroblob(200) FROM {numbers(400)};
        INSERT INTO plain SELECT *, 1 FROM keyed""",
    )
    backup = bench.snapshot(path)
    shift = "DELETE FROM {0} WHERE rowid < 30; UPDATE {0} SET rowid = rowid - 29;"
    truth, file = make(path, shift.format("keyed") + shift.format("plain"))
    file.zero(bench.pages(path, "keyed")[4], bench.pages(path, "plain")[4])
    result = bench.rescue(path, backup=backup)
    assert result.rows["keyed"] == truth["keyed"]
    assert result.rows["plain"] < truth["plain"]


def test_rows_whose_parent_was_deleted_since_the_backup_stay_deleted(path):
    make(
        path,
        NOTES.replace("NOT NULL", "REFERENCES owners")
        + FILL
        + "CREATE TABLE owners (name TEXT PRIMARY KEY); INSERT INTO owners SELECT owner FROM notes",
    )
    backup = bench.snapshot(path)
    truth, file = make(path, "DELETE FROM notes WHERE id % 5 = 0; DELETE FROM owners WHERE rowid % 5 = 0")
    file.zero(bench.pages(path, "notes")[2], bench.pages(path, "owners")[0])
    assert bench.rescue(path, backup=backup).rows == truth


def test_a_reused_rowid_does_not_bring_its_former_row_back(path):
    make(path, NOTES + INDEX + FILL)
    backup = bench.snapshot(path)
    _, file = make(path, "DELETE FROM notes WHERE id = 400; INSERT INTO notes (owner) VALUES ('newcomer')")
    file.zero(bench.pages(path, "notes")[-1])
    result = bench.rescue(path, backup=backup)
    assert (ids(result.out), result.report.tables["notes"].lost) == (set(range(1, 400)), 1)


def test_a_lost_counter_never_falls_below_the_backups(path):
    _, file = make(path, NOTES.replace("KEY", "KEY AUTOINCREMENT") + FILL + "DELETE FROM notes WHERE id > 300")
    backup = bench.snapshot(path)
    file.zero(root(path, "sqlite_sequence"))
    result = bench.rescue(path, backup=backup)
    assert (bench.run(result.out, "SELECT * FROM sqlite_sequence"), result.report.lossless) == ([("notes", 400)], False)


def test_shadow_tables_are_left_out_only_where_the_index_can_be_built_again(path):
    truth, _ = make(
        path,
        """CREATE VIRTUAL TABLE own USING fts5(t); CREATE VIRTUAL TABLE bare USING fts5(t, content='');
        CREATE VIRTUAL TABLE four USING fts4(t); CREATE VIRTUAL TABLE boxes USING rtree(id, low, high);
        INSERT INTO own VALUES ('a'); INSERT INTO bare VALUES ('b'); INSERT INTO four VALUES ('c');
        INSERT INTO boxes VALUES (1, 2, 3); CREATE VIEW seen AS SELECT * FROM own;""",
    )
    result = bench.rescue(path)
    assert result.rows == {name: truth[name] for name in truth if not name.startswith("own") or name == "own_content"}
    assert (result.report.schema, result.report.lossless) == (bench.schema(path), True)


def test_a_garbled_index_is_lent_or_dropped(path):
    make(path, NOTES + INDEX + FILL)
    known = bench.schema(path)
    bench.run(path, "PRAGMA writable_schema=ON; UPDATE sqlite_master SET sql = 'CREATE ^' WHERE type = 'index'")
    assert bench.schema(bench.rescue(path, known).out) == known
    report = bench.rescue(path).report
    assert (report.dropped, report.lossless) == (["notes_owner"], True)


def test_a_collation_that_only_the_application_has_is_no_reason_to_drop_anything(path):
    with bench.connect(path) as connection:
        connection.create_collation("theirs", lambda one, other: 0)
        connection.execute(NOTES + FILL + "CREATE INDEX by_theirs ON notes (owner COLLATE theirs)")
    assert bench.schema(bench.rescue(path).out) == bench.schema(path)


def test_a_hot_journal_is_rolled_back(path):
    truth, _ = make(path, NOTES + INDEX + FILL)
    crashed = path.with_name("crashed.db")
    with bench.connect(path) as connection:
        connection.execute("PRAGMA synchronous=FULL; PRAGMA cache_size=2; BEGIN; UPDATE notes SET body = body || body")
        raw.copy(path, crashed, Control())
    assert crashed.read_bytes() != path.read_bytes()
    result = bench.rescue(crashed)
    assert (result.rows, result.report.lossless) == (truth, True)


@pytest.fixture
def with_wal(path):
    """Everything is in the WAL, in three commits."""
    crashed = path.with_name("crashed.db")
    with bench.connect(path) as connection:
        connection.execute("PRAGMA journal_mode=WAL;" + NOTES + FILL + LONG).fetchall()
        raw.copy(path, crashed, Control())
    return crashed


def test_a_wal_beside_an_emptied_file_is_still_read(path, with_wal):
    with_wal.write_bytes(b"")
    assert bench.rescue(with_wal).rows == bench.rows(path)


@pytest.mark.parametrize("offset", [3, 20_000])
def test_commits_behind_damage_in_the_wal_count_as_lost(with_wal, offset):
    with raw.sidecar(with_wal, "-wal").open("r+b") as wal:
        wal.seek(offset)
        wal.write(b"\xa5\x5a")
    assert not bench.rescue(with_wal).report.lossless


def test_a_stop_request_leaves_nothing_behind(path):
    make(path, NOTES + FILL)

    class Impatient(Control):
        def step(self, name, total=None):
            if name == "Filling gaps":
                self.stop.set()
            super().step(name, total)

    with pytest.raises(StoppedError):
        bench.rescue(path, control=Impatient())

"""What salvage must carry over unchanged, although maintd's SQLite would not make it so."""

import sqlite3
import tracemalloc
from contextlib import closing

import apsw
import pytest

from maintd.control import Control
from maintd.errors import AttentionError, MaintdError
from maintd.salvage import Hints, salvage
from maintd.sqlite import reserved
from tests.salvage import bench
from tests.salvage.bench import numbers

EVENTS = f"""CREATE TABLE events (id INTEGER PRIMARY KEY, what TEXT);
    INSERT INTO events SELECT i, printf('%d %.80c', i, '.') FROM {numbers(200)};"""
WORD = "char(iif(i % 2, 196, 228) + i % 3) || printf('word %03d %.*c', i, iif(i % 40, 20, 1500), '.')"
SMALL_PAGES = "PRAGMA page_size=512; PRAGMA auto_vacuum=incremental;"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


def application(path, script):
    """Another SQLite, with its own collation and function, and its own NOCASE and lower(). Returns the last answer."""

    def folded(a, b):
        return (a.casefold() > b.casefold()) - (a.casefold() < b.casefold())

    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
        db.create_collation("NOCASE", folded)
        db.create_function("mirror", 1, lambda text: text[::-1], deterministic=True)
        db.create_function("lower", 1, str.lower, deterministic=True)
        *first, last = script.split(";")
        db.executescript("PRAGMA synchronous=OFF;" + ";".join(first))
        return db.execute(last).fetchall()


def rescue(path, **options):
    def judge(out):
        said = application(out, "PRAGMA ignore_check_constraints=ON; PRAGMA integrity_check")
        return [text for (text,) in said if text != "ok" and not text.startswith(("NULL value", "NUMERIC value"))]

    return bench.rescue(path, judge=judge, **options)


def everything(path, table):
    return application(path, f"SELECT * FROM {table} NOT INDEXED")


def pages(path, name, kind="leaf"):
    with bench.frozen(path) as db:
        db.create_collation("backwards", lambda a, b: 0)
        return [
            n
            for (n,) in db.execute("SELECT pageno FROM dbstat(?) WHERE name = ? AND pagetype = ?", ("main", name, kind))
        ]


ODD = f"""CREATE TABLE odd (id INTEGER PRIMARY KEY, word TEXT CHECK (mirror(word) != ''), city TEXT,
        price REAL CHECK (price > 9), label TEXT GENERATED ALWAYS AS (mirror('EUR ' || price)) STORED,
        back AS (mirror(word)), zip BLOB);
    PRAGMA ignore_check_constraints=ON;
    INSERT INTO odd SELECT i, {WORD}, iif(i % 5, 'Nuuk', NULL), i / 7.0, iif(i % 2, i, '0' || i) FROM {numbers(120)};
    PRAGMA writable_schema=ON; UPDATE sqlite_master SET sql = replace(sql, 'city TEXT', 'city TEXT NOT NULL');
    UPDATE sqlite_master SET sql = replace(sql, 'zip BLOB', 'zip VARCHAR(5)');"""


@pytest.mark.parametrize(("victim", "kind"), [("events", "leaf"), ("odd", "leaf"), ("odd", "internal")])
def test_computed_values_and_rows_that_break_a_constraint_are_kept(path, victim, kind):
    application(path, EVENTS + ODD)
    backup, truth, schema = bench.snapshot(path), everything(path, "odd"), bench.schema(path)
    bench.File(path).zero(pages(path, victim, kind)[0])
    result = rescue(path, backup=backup, hints=Hints(breaches=["odd"]))
    assert (everything(result.out, "odd"), bench.schema(result.out), result.rejects) == (truth, schema, [])


def test_statistics_and_the_header_are_kept(path):
    settings = "PRAGMA default_cache_size=77; PRAGMA user_version=-3; PRAGMA auto_vacuum=full;"
    application(path, settings + EVENTS + "CREATE INDEX by_what ON events (what); ANALYZE")
    before = path.read_bytes()
    bench.File(path).zero(pages(path, "by_what")[0])
    out = rescue(path).out
    assert everything(out, "sqlite_stat1") == everything(path, "sqlite_stat1") != []
    after = out.read_bytes()
    assert (after[16:24], after[44:52], after[56:72]) == (before[16:24], before[44:52], before[56:72])


INDEXES = [
    "(word COLLATE backwards)",
    "(word COLLATE NOCASE)",
    "(lower(word))",
    "(mirror(word)) WHERE id % 3",
    "(word || (id / 7.0))",
]
WORDS = (
    f"CREATE TABLE words (id INTEGER PRIMARY KEY, word TEXT); INSERT INTO words SELECT i, {WORD} FROM {numbers(300)};"
)


@pytest.mark.parametrize("key", INDEXES)
@pytest.mark.parametrize("victim", ["events", "words", "by_word"])
@pytest.mark.parametrize("with_backup", [True, False])
def test_an_index_of_the_applications_own_is_carried_over_or_refused(path, key, victim, with_backup):
    application(path, f"{SMALL_PAGES} {EVENTS} {WORDS} CREATE INDEX by_word ON words {key}")
    backup = bench.snapshot(path) if with_backup else None
    application(path, "DELETE FROM words WHERE id % 11 = 0")
    truth = everything(path, "words")
    bench.File(path).zero(pages(path, victim)[3])
    if victim == "by_word" and not with_backup and (key != INDEXES[-1] or sqlite3.sqlite_version_info < (3, 52)):
        with pytest.raises(AttentionError, match="only the application can make them"):
            rescue(path)
        application(path, "PRAGMA writable_schema=ON; DELETE FROM sqlite_master WHERE name = 'by_word'")
    found = everything(rescue(path, backup=backup).out, "words")
    if victim == "words" and not with_backup:
        assert set(found) < set(truth) and len(found) > len(truth) - 20
    else:
        assert set(truth) <= set(found) and (found == truth or "WHERE" in key)


def test_a_row_that_changed_since_the_backup_does_not_return_under_its_newer_entry(path):
    application(path, f"{SMALL_PAGES} {WORDS} CREATE INDEX by_word ON words (mirror(word))")
    backup = bench.snapshot(path)
    application(path, "UPDATE words SET word = 'new ' || id WHERE id < 4")
    bench.File(path).zero(pages(path, "words")[0])
    result = rescue(path, backup=backup)
    assert len(everything(result.out, "words")) + result.report.tables["words"].lost == 300


@pytest.mark.parametrize("key", ["word COLLATE backwards", "word COLLATE NOCASE", "word DESC", "n DESC, word"])
@pytest.mark.parametrize("kind", ["leaf", "internal"])
@pytest.mark.parametrize("indexed", [True, False])
def test_rows_without_rowids_come_back_in_whatever_order_their_key_has(path, key, kind, indexed):
    application(
        path,
        f"""{SMALL_PAGES} CREATE TABLE keyed (n INTEGER, word TEXT, PRIMARY KEY ({key})) WITHOUT ROWID;
        {"CREATE INDEX by_n ON keyed (n);" * indexed} INSERT INTO keyed SELECT i, {WORD} FROM {numbers(300)}""",
    )
    backup, ((first,),) = bench.snapshot(path), application(path, f"SELECT n FROM keyed ORDER BY {key} LIMIT 1")
    application(path, f"DELETE FROM keyed WHERE n = {first} OR {'n % 5 = 0' if indexed else 0}")
    truth = everything(path, "keyed")
    bench.File(path).zero(pages(path, "keyed", kind)[-1])
    assert everything(rescue(path, backup=backup).out, "keyed") == truth


@pytest.mark.parametrize("backup_agrees_with", ["index", "row"])
def test_a_row_gives_way_only_if_the_backup_sides_with_its_index(path, backup_agrees_with):
    bench.run(path, EVENTS + "CREATE INDEX by_what ON events (what)")
    backup, truth, file = bench.snapshot(path), bench.rows(path), bench.File(path)
    leaf = bench.pages(path, "events" if backup_agrees_with == "index" else "by_what")[0]
    file.write(leaf, b"!", file.read(leaf).index(b"1 ...") + 40)
    result = bench.rescue(path, backup=backup)
    assert result.rows == truth
    assert result.report.tables["events"].from_backup == len(result.rejects) == (backup_agrees_with == "index")


@pytest.mark.parametrize(("options", "where"), [("", "WHERE n > 5"), ("WITHOUT ROWID", "")])
@pytest.mark.parametrize("with_backup", [True, False])
def test_rows_that_a_lost_write_took_return_or_are_reported(path, options, where, with_backup):
    bench.run(
        path,
        f"""CREATE TABLE t (id INTEGER PRIMARY KEY, n, more) {options}; CREATE INDEX by_n ON t (n) {where};
        INSERT INTO t SELECT i, i, 'more' FROM {numbers(20)}""",
    )
    file, (leaf,) = bench.File(path), bench.pages(path, "t")
    older = file.read(leaf)
    bench.run(path, "INSERT INTO t VALUES (21, 21, 'late');" + "UPDATE t SET n = 0 WHERE id = 3" * bool(options))
    backup, truth = bench.snapshot(path), bench.rows(path)
    file.write(leaf, older)
    result = bench.rescue(path, backup=backup if with_backup else None)
    assert (result.rows == truth, result.report.tables["t"].lost) == (with_backup, not with_backup)
    assert not result.report.lossless


def with_reserved_bytes(path, count, vfs=None):
    with closing(apsw.Connection(str(path), vfs=vfs)) as db:
        db.reserve_bytes("main", count)
        db.execute(EVENTS)
    return bench.File(path)


def test_reserved_bytes_are_kept_if_blank_and_refused_if_used(path):
    file = with_reserved_bytes(path, 12)
    truth, count = bench.rows(path), bench.pragma(path, "page_count")
    file.zero(bench.pages(path, "events", "internal")[0])
    result = bench.rescue(path)
    assert (result.rows, result.out.read_bytes()[20]) == (truth, 12)
    for number in range(1, count + 1):
        file.write(number, b"sealed", 4090)
    with pytest.raises(AttentionError, match="end of every page"):
        bench.rescue(path)


@pytest.mark.skipif(not reserved.checksum_vfs(), reason="APSW has no cksumvfs here")
def test_a_page_that_fails_its_checksum_is_not_given_a_new_one(path):
    file = with_reserved_bytes(path, 8, reserved.checksum_vfs())
    backup, truth, leaf = bench.snapshot(path), bench.rows(path), bench.pages(path, "events")[1]
    file.write(leaf, b"!", file.read(leaf).index(b"....."))
    result = bench.rescue(path, backup=backup)
    assert (result.rows, result.report.lossless) == (truth, False)
    assert {reject["reason"] for reject in result.rejects} == {"fails its checksum"}
    data = result.out.read_bytes()
    assert data[20] == 8 and all(reserved.has_right_checksum(data[at : at + 4096]) for at in range(0, len(data), 4096))


LONG = """PRAGMA auto_vacuum=full; CREATE TABLE files (id INTEGER PRIMARY KEY, body TEXT, name TEXT UNIQUE, more BLOB);
    INSERT INTO files SELECT i, zeroblob(900), i, NULL FROM {};
    INSERT INTO files VALUES (500, hex(randomblob(6000000)), 'long', randomblob(9000));"""


@pytest.mark.parametrize("victim", ["files", "sqlite_autoindex_files_1"])
def test_a_long_row_is_never_in_memory(path, victim):
    bench.run(path, LONG.format(numbers(20)))
    truth = bench.run(path, "SELECT * FROM files WHERE id = 500")
    bench.File(path).zero(bench.pages(path, victim)[0])
    out = path.with_name("out.db")
    tracemalloc.start()
    try:
        salvage(path, out, known=(), backup=lambda: None, rejects=path.with_name("side"), control=Control())
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert (bench.run(out, "SELECT * FROM files WHERE name = 'long'"), bench.complaints(out)) == (truth, [])


def test_running_out_of_memory_is_explained(path):
    bench.run(path, LONG.format(numbers(20)) + "CREATE INDEX by_start ON files (substr(body, 1, 9))")
    bench.File(path).zero(bench.pages(path, "files")[0])
    apsw.hard_heap_limit(apsw.memory_used() + 8_000_000)
    try:
        with pytest.raises(MaintdError, match="ran out of memory"):
            bench.rescue(path)
    finally:
        apsw.hard_heap_limit(0)
        apsw.soft_heap_limit(0)

import os
import stat
import subprocess

import apsw
import pytest

from maintd.config.settings import BackupSettings
from tests.support import app, copies, managed, stores, tools
from tests.support.app import App
from tests.support.cli import maintd

ODDITIES = """
    PRAGMA page_size=1024; PRAGMA encoding='{encoding}'; PRAGMA application_id=77; PRAGMA user_version=12;
    CREATE TABLE "order by" ("select" TEXT, "a b", doubled AS ("a b" * 2));
    CREATE TABLE counted (id INTEGER PRIMARY KEY AUTOINCREMENT, x UNIQUE CHECK (x > 0));
    CREATE TABLE keyed (a, b COLLATE NOCASE, PRIMARY KEY (b, a)) WITHOUT ROWID;
    CREATE TABLE audit (what);
    CREATE TRIGGER counted_audit AFTER INSERT ON counted BEGIN INSERT INTO audit VALUES (new.x); END;
    CREATE VIEW positive AS SELECT * FROM counted;
    CREATE INDEX partial ON counted (x + 1) WHERE x > 1;
    CREATE VIRTUAL TABLE derived USING fts5("select", content="order by");
    CREATE TRIGGER derived_in AFTER INSERT ON "order by"
        BEGIN INSERT INTO derived (rowid, "select") VALUES (new.rowid, new."select"); END;
    CREATE VIRTUAL TABLE own USING fts5(body);
    CREATE VIRTUAL TABLE textless USING fts5(body, content='');
    CREATE VIRTUAL TABLE old USING fts4(body, tokenize=porter);
    CREATE VIRTUAL TABLE boxes USING rtree(id, low, high);
    INSERT INTO "order by" (rowid, "select", "a b")
        VALUES (7, 'needle', 1.0), (900, CAST(x'6100ff80fe00' AS TEXT), x'00'), (901, 'größe', 9e999);
    INSERT INTO counted (x) VALUES (1), (2), (3); DELETE FROM counted WHERE x = 3;
    INSERT INTO keyed VALUES (1, 'B'), (2, 'a');
    INSERT INTO own VALUES ('only here'); INSERT INTO textless (rowid, body) VALUES (5, 'ghost');
    INSERT INTO old VALUES ('running'); INSERT INTO boxes VALUES (1, 2, 3);
    ANALYZE;
"""


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
@pytest.mark.parametrize("by_rows", [False, True], ids=["by pages", "by rows"])
def test_everything_comes_back_exactly(tmp_path, make_target, monkeypatch, encoding, by_rows):
    source, restored = tmp_path / "odd.db", tmp_path / "restored.db"
    app.script(source, ODDITIES.format(encoding=encoding))
    monkeypatch.setattr("maintd.apps.base.App.builds_missing_search", by_rows)  # as also past a damaged index
    taken = managed.run(make_target(source), "backup")["backup"].figures
    assert taken["left_out"] == (["derived"] if by_rows else [])
    maintd("restore", taken["file"], "--db", source, "--to", restored)

    def view(path):
        with App(path) as reader:
            pragmas = ("page_size", "encoding", "application_id", "user_version", "journal_mode", "integrity_check")
            reader.sql("INSERT INTO derived (derived, rank) VALUES ('integrity-check', 1)")
            return [
                [reader.value(f"PRAGMA {name}") for name in pragmas],
                reader.sql('SELECT rowid, hex("select"), typeof("a b") FROM "order by"'),
                reader.sql("SELECT rowid FROM derived('needle')"),
                reader.sql("SELECT rowid FROM derived('größe')"),
                reader.sql("SELECT body FROM own('here')"),
                reader.sql("SELECT rowid FROM textless('ghost')"),
                reader.sql("SELECT body FROM old WHERE old MATCH 'run'"),
                reader.sql("SELECT * FROM boxes"),
            ]

    assert view(restored) == view(source)
    assert all(view(source))
    assert stores.contents(restored) == stores.contents(source)
    assert stores.definitions(restored) == stores.definitions(source)


@pytest.mark.parametrize("layout", stores.LAYOUTS)
def test_a_restored_hermes_store_is_complete_and_searchable(make_store, tmp_path, layout):
    store, restored = make_store(layout), tmp_path / "restored.db"
    maintd("run-now", "backup")
    maintd("restore", "--to", restored)
    assert stores.contents(restored) == stores.contents(store)
    assert stores.definitions(restored) == stores.definitions(store)
    assert app.value(restored, "PRAGMA journal_mode") == "wal"
    stores.assert_sound(restored)


def test_zstd_alone_yields_a_plain_database(store, tmp_path):
    backup = maintd("run-now", "backup", "--json").jobs["backup"]["figures"]["file"]
    subprocess.run([tools.require("zstd"), "-d", "-q", backup, "-o", tmp_path / "plain.db"], check=True)
    assert stores.contents(tmp_path / "plain.db") == stores.contents(store)
    with App(tmp_path / "plain.db").open_hermes() as hermes:
        assert hermes.python("result = len(hermes.search_messages('object'))") > 0


DELETIONS = """
    PRAGMA page_size={page_size}; PRAGMA auto_vacuum={auto_vacuum}; PRAGMA secure_delete=OFF;
    CREATE TABLE dbstat (body);
    CREATE INDEX by_body ON dbstat (body);
    CREATE TABLE notes (id INTEGER PRIMARY KEY, body);
    CREATE VIRTUAL TABLE search USING fts5(body, content=notes, content_rowid=id);
    CREATE TRIGGER feed AFTER INSERT ON notes BEGIN
        INSERT INTO search (rowid, body) VALUES (new.id, new.body); INSERT INTO dbstat VALUES (new.body);
    END;
    CREATE TRIGGER take AFTER DELETE ON notes BEGIN
        INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body);
        DELETE FROM dbstat WHERE body = old.body;
    END;
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300)
    INSERT INTO notes
        SELECT i, 'n' || i || replace(hex(zeroblob(i * i % 997)), '00', iif(i % 3, ' kept', ' zqxj7731')) FROM n;
    DELETE FROM notes WHERE id % 3 = 0;
    UPDATE dbstat SET body = body || ' more' WHERE rowid % 5 = 0;
"""


@pytest.mark.parametrize(("page_size", "auto_vacuum"), [(512, "incremental"), (4096, "none"), (65536, "full")])
def test_another_applications_backup_works_when_unpacked_and_has_no_deleted_text(
    tmp_path, make_target, page_size, auto_vacuum
):
    path, plain = tmp_path / "app.db", tmp_path / "plain.db"
    app.script(path, DELETIONS.format(page_size=page_size, auto_vacuum=auto_vacuum))
    before = path.read_bytes()
    backup = managed.run(make_target(path), "backup")["backup"].figures["file"]
    subprocess.run([tools.require("zstd"), "-d", "-q", backup, "-o", plain], check=True)
    assert b"qxj7" in before and b"qxj7" not in plain.read_bytes()
    assert path.read_bytes() == before
    for query in ("SELECT * FROM notes", "SELECT rowid, * FROM dbstat", "SELECT rowid FROM search('kept')"):
        assert app.sql(plain, query) == app.sql(path, query) != []
    app.sql(plain, "INSERT INTO search (search, rank) VALUES ('integrity-check', 1)")
    assert app.value(plain, "PRAGMA integrity_check") == "ok"


def test_a_schema_that_needs_the_applications_own_collation(tmp_path, make_target):
    path = tmp_path / "app.db"
    with App(path) as owner:
        owner.sql("SELECT 1")
        owner.python("db.create_collation('backwards', lambda a, b: (a < b) - (a > b))")
        owner.script("CREATE TABLE t (x TEXT COLLATE backwards UNIQUE); INSERT INTO t VALUES ('a'), ('b'), ('c')")
    assert managed.run(make_target(path), "backup")["backup"].figures["rows"] == 3
    assert managed.check(make_target(path)).healthy


def test_damaged_tables_fail_the_job_and_rotate_nothing(store, make_target):
    target = make_target(store, backup=BackupSettings(keep_last=1, keep_weekly=0))
    managed.run(target, "backup")
    before = copies.backups(target)
    stores.damage(store, "messages-rowid-order")
    damaged = store.read_bytes()
    assert "messages" in managed.run(target, expect=3)["backup"].summary
    assert copies.backups(target) == before
    assert store.read_bytes() == damaged


@pytest.mark.parametrize("kind", ["fts-page-zeroed", "index-page-zeroed", "index-entries-missing", "fts-table-missing"])
def test_damage_to_derived_things_does_not_stop_a_backup(store, tmp_path, kind):
    truth = stores.contents(store)
    stores.damage(store, kind)
    maintd("run-now", "backup")
    maintd("restore", "--to", tmp_path / "restored.db")
    assert stores.contents(tmp_path / "restored.db") == truth
    stores.assert_sound(tmp_path / "restored.db")


@pytest.mark.parametrize("forget", [False, True], ids=["record kept", "state folder lost"])
def test_the_backup_from_before_a_recreated_store_stays_until_accepted(
    store, make_store, make_target, home, configure, forget
):
    configure("[backup]\nkeep_last = 1\nkeep_weekly = 0")

    def messages_by_backup():
        return [backup.manifest.rows["messages"] for backup in copies.backups(make_target(store))]

    maintd("run-now", "backup")
    for file in store.parent.glob("state.db*"):
        file.unlink()
    make_store(sessions=0, messages=0)
    if forget:
        subprocess.run(["rm", "-r", home / ".local/state"], check=True)
    assert "accept" in maintd("run-now", "--json", expect=3).jobs["backup"]["summary"]
    app.script(store, "INSERT INTO sqlite_sequence VALUES ('messages', 5000)")  # catching up heals nothing
    maintd("run-now", "backup", expect=3)
    maintd("accept", expect=2)
    assert messages_by_backup() == [0, 1200]
    maintd("accept", "--yes")
    maintd("run-now", "backup")
    assert messages_by_backup() == [0]


def test_a_falling_count_is_normal(store, make_target):
    managed.run(make_target(store), "backup")
    app.script(store, "DELETE FROM messages; DELETE FROM sessions")
    assert managed.run(make_target(store), "backup")["backup"].figures["messages"] == 0


def test_rotation_touches_only_its_own_files(make_store, make_target, tmp_path):
    shared = BackupSettings(keep_last=1, keep_weekly=0, dir=tmp_path / "shared")
    one, other = (make_target(make_store(path=tmp_path / name / "state.db"), backup=shared) for name in "ab")
    managed.run(other, "backup")
    strangers = [shared.dir / name for name in ("notes.txt", "hermes-20200101T000000Z-1.db.zst")]
    for file in strangers:
        file.write_text("mine")
    for _ in range(3):
        managed.run(one, "backup")
    assert all(file.exists() for file in strangers)
    assert [sum(backup.good for backup in copies.backups(target)) for target in (one, other)] == [1, 1]


def test_verify_finds_a_rotten_backup_and_restore_passes_it_over(store, make_target, tmp_path):
    maintd("run-now", "backup")
    maintd("run-now", "backup")
    maintd("backups", "verify")
    newest, older = copies.backups(make_target(store))
    with newest.path.open("r+b") as file:
        file.seek(5000)
        file.write(b"rot")
    assert maintd("restore", "--to", tmp_path / "r.db", "--json").jobs["restore-to"]["figures"]["backup"] == str(
        older.path
    )
    assert list(maintd("backups", "verify", "--json", expect=1).jobs["verify"]["figures"]["bad"]) == [newest.path.name]
    assert [backup["good"] for backup in maintd("backups", "list", "--json").json["backups"]] == [False, True]


def test_files_are_private_and_belong_to_the_databases_owner(store, make_target, home):
    owner = 4242 if os.geteuid() == 0 else os.geteuid()
    for path in (store, store.parent, home):
        os.chown(path, owner, -1)
    managed.run(make_target(store))
    repository = copies.folder(make_target(store))
    assert repository.is_relative_to(home / ".local/share")
    made = [path for path in (*store.parent.rglob("*"), *repository.rglob("*")) if path != store]
    assert len(made) > 5
    assert {path.stat().st_uid for path in made} == {owner}
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in made if repository in path.parents}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_read_error_while_reading_ahead_does_not_cost_the_backup(store, make_target, monkeypatch):
    tried = []

    def bad_sector(path):
        tried.append(path)
        raise apsw.IOError("disk I/O error")

    monkeypatch.setattr("maintd.sqlite.raw.chunks", bad_sector)
    assert managed.run(make_target(store), "backup")["backup"].figures["messages"] == 1200
    assert tried == [store]

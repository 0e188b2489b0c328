"""Fuzz the page reader and salvage with atheris. Run by hand, from the checkout:

    pip install atheris && python -m tests.fuzz_pages CORPUS_FOLDER -max_total_time=600

An input picks a sample database and lists bytes to overwrite in it. Keep each finding in
tests/salvage/test_findings.py, which replays inputs through `check`.
"""

import functools
import struct
import sys
import tempfile
from pathlib import Path

SCHEMA = """
    CREATE TABLE a (id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, body, at REAL CHECK (at >= 0));
    CREATE INDEX a_owner ON a (owner, at);
    CREATE TABLE b (name TEXT PRIMARY KEY, size INTEGER, twice AS (size * 2) STORED);
    CREATE TABLE c (k TEXT, n INTEGER, v, PRIMARY KEY (k, n)) WITHOUT ROWID;
    CREATE VIEW v AS SELECT * FROM a;
    CREATE VIRTUAL TABLE f USING fts5(body, content='a', content_rowid='id');
    CREATE TRIGGER t AFTER INSERT ON a BEGIN INSERT INTO f (rowid, body) VALUES (new.id, new.body); END;
    INSERT INTO a SELECT NULL, 'o' || (i % 5), printf('%.*c', iif(i % 16, 20, 1300), 'x'), i FROM {rows};
    INSERT INTO b SELECT 'name' || i, i * i * i * i FROM {rows};
    INSERT INTO c SELECT 'k' || (i % 7), i, printf('%.*c', iif(i % 20, 5, 700), 'y') FROM {rows};
    DELETE FROM b WHERE size > 9000;
"""
SETTINGS = ("", "PRAGMA encoding='UTF-16be'; PRAGMA auto_vacuum=2;")
PAGE_SIZE = 512


@functools.cache
def sample(settings):
    from tests.salvage import bench

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.db")
        bench.run(path, f"PRAGMA page_size={PAGE_SIZE}; {settings} {SCHEMA.format(rows=bench.numbers(48))}")
        return path.read_bytes(), bench.schema(path)


def check(data):
    """Salvage must end in a sound store that keeps most unhurt rows. Only a hurt schema excuses a refusal."""
    from maintd.errors import MaintdError
    from maintd.sqlite.pages import has_sqlite_page
    from tests.salvage import bench

    choice, edits = data[0] if data else 0, data[1:]
    intact, known = sample(SETTINGS[choice & 1])
    hurt = bytearray(intact)
    for page, at, byte in struct.iter_unpack(">BHB", edits[: len(edits) // 4 * 4]):
        start = page % (len(hurt) // PAGE_SIZE) * PAGE_SIZE
        if at >> 12 == 15:
            source = byte * PAGE_SIZE
            hurt[start : start + PAGE_SIZE] = intact[source : source + PAGE_SIZE].ljust(PAGE_SIZE, b"\0")
        else:
            hurt[start + at % PAGE_SIZE] = byte
    with tempfile.TemporaryDirectory() as folder:
        path, backup = Path(folder, "damaged.db"), Path(folder, "backup.db")
        path.write_bytes(hurt[: len(hurt) - (choice >> 3) * 100])
        backup.write_bytes(intact)
        has_sqlite_page(path)
        changed = bench.changed_pages(intact, path.read_bytes(), PAGE_SIZE)
        schema_is_hurt = changed & bench.schema_pages(backup)
        try:
            result = bench.rescue(path, known if choice & 2 else (), backup if choice & 4 else None)
        except MaintdError:
            assert schema_is_hurt, "refused with a sound schema"
            return None
        with bench.frozen(backup) as db:
            leaves = db.execute("SELECT pageno, ncell FROM dbstat WHERE name IN ('a', 'b', 'c') AND pagetype = 'leaf'")
            unhurt = sum(cells for number, cells in leaves if number not in changed)
        assert schema_is_hurt or result.report.survivors >= unhurt / 2
        return result


def main():
    import atheris

    with atheris.instrument_imports(include=["maintd"]):
        import maintd.salvage  # noqa: F401
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

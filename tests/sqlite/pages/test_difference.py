"""The rows that the changed pages point to, against those that really differ."""

import random

import pytest

from maintd.control import Control
from maintd.sqlite import raw
from maintd.sqlite.pages import difference, image
from tests.salvage import bench


def write(db, rng, count):
    for _ in range(count):
        table, key, size = rng.choice("ab"), rng.randrange(300), rng.choice((5, 60, 60, 400, 2500))
        db.execute(
            rng.choice(
                [
                    f"REPLACE INTO {table} VALUES ({key}, zeroblob({size}), 2)",
                    f"REPLACE INTO {table} VALUES ({key}, zeroblob({size}), 2)",
                    f"UPDATE {table} SET n = n % 100 + 2 WHERE id BETWEEN {key} AND {key + 3}",
                    f"DELETE FROM {table} WHERE id BETWEEN {key} AND {key + rng.choice((0, 0, 0, 25))}",
                    "PRAGMA incremental_vacuum(3)",
                ]
            )
        ).fetchall()
    return {table: set(db.execute(f"SELECT * FROM {table}")) for table in "ab"}


@pytest.mark.parametrize("seed", range(12))
def test_every_changed_row_is_found(tmp_path, seed):
    rng, path, copies = random.Random(seed), tmp_path / "app.db", [tmp_path / "one.db", tmp_path / "other.db"]
    with bench.connect(path) as db:
        db.execute(
            f"""PRAGMA page_size=512; PRAGMA auto_vacuum={seed % 3}; PRAGMA journal_mode={("wal", "off")[seed % 2]};
            CREATE TABLE a (id INTEGER PRIMARY KEY, body, n); CREATE INDEX by_body ON a (body);
            CREATE TABLE b (id INTEGER PRIMARY KEY, body, n)"""
        ).fetchall()
        then, log, branches = write(db, rng, 700), None, {}
        raw.copy(path, copies[0], Control())
        for _ in range(6):
            now = write(db, rng, rng.choice((1, 3, 40)))
            raw.copy(path, copies[1], Control())
            with (
                image.opened(copies[0], Control(), earlier=log) as old,
                image.opened(copies[1], Control(), earlier=old.log) as new,
            ):
                changes, log = difference.changed_rows(old, new, Control(), branches), new.log
            for table in "ab":
                truth, found = {row[0] for row in then[table] ^ now[table]}, changes.get(table, set())
                assert truth <= found and len(found) <= len(truth) + 40
            then, copies = now, copies[::-1]

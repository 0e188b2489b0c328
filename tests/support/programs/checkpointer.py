"""Checkpoints each time the WAL has new frames that are all copied already, until its input ends."""

import os
import select
import sqlite3
import sys


def main() -> None:
    db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=10)
    db.execute("PRAGMA mmap_size=268435456")  # a checkpoint then unmaps the file just after it has read the header
    db.execute("SELECT * FROM sqlite_master").fetchall()
    shm = os.open(f"{sys.argv[1]}-shm", os.O_RDONLY)  # never closed, so the locks stay
    seen = os.pread(shm, 48, 0)
    print("ready", flush=True)
    while not select.select([0], [], [], 0.001)[0]:
        index = os.pread(shm, 100, 0)
        if index[:48] != seen and index[16:20] == index[96:100]:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            for (table,) in db.execute(
                "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE TABLE%' LIMIT 3"
            ).fetchall():
                db.execute(f'SELECT count(*) FROM "{table}"').fetchall()
            seen = os.pread(shm, 48, 0)


if __name__ == "__main__":
    main()

"""How long the application waits where the whole file is rewritten: in salvage, and in a full VACUUM."""

import subprocess
import sys

from benchmarks import bench
from benchmarks.bench import fresh, maintd, row
from tests.support import app

_NOTES = f"""
    PRAGMA journal_mode=WAL;
    CREATE TABLE notes (id INTEGER PRIMARY KEY, tag TEXT NOT NULL, body TEXT NOT NULL);
    CREATE INDEX notes_by_tag ON notes (tag);
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {250_000 * bench.SIZE})
    INSERT INTO notes SELECT i, printf('tag%06d', i), printf('note %06d', i) FROM n;
"""
_NOTE_WRITER = """
import select, sqlite3, sys, time
db, worst_s = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60), 0
while not select.select([sys.stdin], [], [], 0.05)[0]:
    began = time.monotonic()
    db.execute("INSERT INTO notes (tag, body) VALUES ('z', 'late')")
    worst_s = max(worst_s, time.monotonic() - began)
print(worst_s)
"""


def small_rows():
    path = bench.empty_home() / "notes.db"
    app.script(path, _NOTES)
    leaf = app.value(path, "SELECT min(pageno) FROM dbstat WHERE name = 'notes_by_tag' AND pagetype = 'leaf'")
    with path.open("r+b") as file:
        file.seek((leaf - 1) * 4096)
        file.write(bytes(4096))
    command = [sys.executable, "-c", _NOTE_WRITER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        trial = maintd(path, "repair", live=False)
        worst_s = float(writer.communicate()[0])
    assert "salvage" in trial.jobs["repair"]["figures"]
    row("Worst write while salvaging 250,000 small rows", f"{worst_s:.3g} s", "", "", "1 s", worst_s <= 1)


def vacuum(scale=1.62):
    """What the application would wait for, if a VACUUM did not wait for it to close the file."""
    path = fresh(scale)
    app.script(path, f"CREATE TABLE gone AS SELECT zeroblob({round(100e6 * bench.SIZE)}); DROP TABLE gone")
    row("A full VACUUM beside the writer", maintd(path, "run-now", "vacuum").jobs["vacuum"]["status"])
    stall_s = maintd(path, "run-now", "vacuum", live=False).jobs["vacuum"]["figures"]["stall_s"]
    row(f"The same once it has gone, for {path.stat().st_size / 1e6:.0f} MB of live data", f"{stall_s:.3g} s")

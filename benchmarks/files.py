"""What the application's other files, and a name, add to a backup."""

import os
import statistics
import time

from benchmarks import bench
from benchmarks.bench import fresh, maintd, row
from benchmarks.targets import RUNS
from maintd.repository.copy import FILES_SUFFIX
from tests.support import folders

FILES_IN_A_FOLDER = 100


def files():
    """The same small database is backed up with and without them, in turn."""
    home, count = bench.empty_home(), max(round(100 * bench.SIZE), 1) * FILES_IN_A_FOLDER
    alone, path = folders.notes(home / "alone" / "a.db"), folders.notes(home / "site" / "site.db")
    names = (f"media/{number // FILES_IN_A_FOLDER}/{number}.txt" for number in range(count))
    folders.write(path.parent, {name: os.urandom(1000).hex() for name in names})
    (config := home / "files.toml").write_text(f'[[database]]\npath = "{path}"\nfiles = ["media/"]\n')
    time.sleep(2)  # a file that was only just written is read again next time

    def backup(database):
        return maintd(database, "run-now", "backup", "--config", config, live=False)

    first = backup(path)
    assert first.jobs["backup"]["figures"]["files"] == count
    row(f"First backup with {count:,} files of 2 kB", f"{first.seconds:.3g} s", f"{backup(alone).seconds:.3g} s")
    before = _stored_bytes(home)
    pairs = [(backup(path).seconds, backup(alone).seconds) for _ in range(RUNS)]
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    shown = f"{ours:.3g} s", f"{plain:.3g} s", f"{ours - plain:.3g} s more"
    row("A backup with them unchanged, beside one with none", *shown, "2 s more", ours - plain < 2)
    added = _stored_bytes(home) - before
    row("What those backups stored for the files", f"{added} B", "", "", "0 B", before > 0 and added == 0)


def _stored_bytes(home):
    return sum(file.stat().st_size for file in home.rglob(f"*{FILES_SUFFIX}"))


def snapshot():
    """Each on a fresh 515 MB store, in a home with a memory and skills."""

    def seconds(*command):
        path = fresh()
        skills = {f"skills/{number}/SKILL.md": os.urandom(2000).hex() for number in range(500)}
        folders.write(path.parent, skills | {"memories/MEMORY.md": "The boiler is a Kestrel."})
        return maintd(path, *command, live=False).seconds

    pairs = [(seconds("snapshot", "v42"), seconds("run-now", "backup")) for _ in range(RUNS)]
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    shown = f"{ours:.3g} s", f"{plain:.3g} s", f"{ours / plain:.3g}x"
    row("A snapshot, beside a backup", *shown, "1.2x", ours <= 1.2 * plain)

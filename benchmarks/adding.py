"""How long `add` takes to search a large folder."""

import subprocess
import time

from benchmarks import bench
from benchmarks.bench import row
from tests.support import app
from tests.support.cli import maintd

FILES_IN_A_FOLDER = 100


def adding():
    """A tenth of the files have a size that a database might have, and so must be opened."""
    top, folders = bench.empty_home() / "files", max(round(1000 * bench.SIZE), 1)
    for number in range(folders):
        (folder := top / str(number // 30) / str(number)).mkdir(parents=True)
        for file in range(FILES_IN_A_FOLDER):
            (folder / f"{file}.txt").write_bytes(bytes(700 if file % 10 else 1024))
    app.script(folder / "data", "CREATE TABLE note (text)")
    began = time.monotonic()
    subprocess.run(["find", top, "-size", "+1M"], check=True)
    between = time.monotonic()
    (found,) = maintd("add", top, "--dry-run", "--json").json["databases"]
    ours, plain = time.monotonic() - between, between - began
    assert found["path"] == str((folder / "data").resolve())
    title = f"`add` searches {folders * FILES_IN_A_FOLDER:,} files, beside `find -size`"
    row(title, f"{ours:.3g} s", f"{plain:.3g} s", f"{ours / plain:.3g}x", "10 s", ours < 10)

"""Planting a secret, erasing it, and looking for it."""

import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

from maintd.control import Control
from maintd.forget import command
from maintd.points import Chain, materialise
from maintd.repository import container
from maintd.restore import sessions
from maintd.sqlite.connection import column, open_frozen, rows
from tests.support import copies, managed, points
from tests.support.app import App
from tests.support.managed import add_message, add_session

SECRET = "zqxj7731"
LONG = f"my key is {SECRET} " * 900
KEY = f"sk-{SECRET}-Ab/cd"
MARKER = "FORGOTTEN1".ljust(len(KEY), "x")


def forget(target, session="leak", **options):
    work = partial(command.forget, session=session, yes=True)
    return managed.attend(target, work, command="forget", **options)


def forget_text(target, text=KEY, **options):
    return managed.attend(target, partial(command.forget_text, text=text, yes=True), command="forget", **options)


def chains_in(root):
    return list(filter(None, map(Chain.at, sorted(root.glob("**/points/[!.]*")))))


def traces(root):
    """The files that have the secret, also once they are unpacked. An index may keep a word without its start."""
    data = {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}
    for file in data:
        if file.name.endswith(".zst"):
            data[file] = container.zstd.decompress(data[file])
    for chain in chains_in(root):
        data[chain.path] = b"".join(container.zstd.decompress(frame.packed) for _, _, frame in chain.frames())
    parts = (b"qxj7731", b"zqxj")
    return sorted(file for file, held in data.items() if any(part in held.replace(b"\0", b"") for part in parts))


def every_row(path):
    with closing(open_frozen(path)) as copy:
        assert column(copy, "PRAGMA integrity_check") == ["ok"]
        tables = column(copy, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%fts%'")
        queries = {table: f"SELECT {'' if 'keyed' in table else '_rowid_,'} * FROM {table}" for table in tables}
        return {(table, *row) for table, query in queries.items() for row in rows(copy, query)}


def others(path):
    """Every row that does not mention the conversation."""
    return {row for row in every_row(path) if "leak" not in str(row) and SECRET not in str(row)}


def everything(target, root=None, until=None, read=others):
    """Of each backup, archive and point."""
    found, root = {}, root or copies.folder(target)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "plain.db")
        for file in root.rglob("*.db.zst"):
            container.unpack(file, scratch, Control())
            found[file.relative_to(root)] = read(scratch)
        for chain in chains_in(root):
            for point in (point for point in chain.points() if not until or point.time < until):
                scratch.unlink(missing_ok=True)
                materialise(point, scratch, Control())
                found[point.time] = read(scratch)
    return found


def spread(target, secret=SECRET):
    """Into points, backups, an archive, a transcript file and a raw copy."""
    with App(target.path) as app:
        add_session(app, "old", 100)
        points.capture(target)
        texts = [LONG.replace(SECRET, secret), f"{secret} again"]
        add_session(app, "leak", 100, texts=texts, title=f"About {secret}")
        add_session(app, "keep", 1, texts=["hello"], title="Kept")
        points.capture(target)
        managed.run(target, "prune")
        points.capture(target)
        managed.attend(target, partial(sessions.restore_session, session="leak", backup=None))
        add_message(app, "keep", "later")
        points.capture(target)
        managed.run(target, "backup")
    points.restore(target)
    (target.path.parent / "sessions").mkdir(exist_ok=True)
    (target.path.parent / "sessions" / "leak.jsonl").write_text(secret)


_KILLED = """
import os, sys
from maintd import cli
left = int(sys.argv.pop())
def count(event, args):
    global left
    is_a_copy = event == "os.rename" and "/share/" in str(args[0]) and ".json" not in str(args[0])
    if is_a_copy and (left := left - 1) < 0:
        os._exit(137)
sys.addaudithook(count)
cli.main()
"""


def kills(*words, typed=""):
    """Yields after each run that was killed just before it renamed a copy. Each gets further, and the last finishes."""
    for run in count():
        command = [sys.executable, "-c", _KILLED, "forget", "--yes", *map(str, words), str(min(run, 1))]
        done = subprocess.run(command, input=typed, text=True, capture_output=True)
        if done.returncode != 137:
            assert done.returncode == 0 and run >= 3, done.stdout
            return
        assert run < 10
        yield

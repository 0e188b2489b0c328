"""The model of a disk, on calls that a real process made."""

import random
import subprocess
import sys

import pytest

from tests.support import tools
from tests.torture import recording
from tests.torture.disk import SECTOR_BYTES, Disk

PROGRAM = """
import os
print(os.getpid())
os.chdir("disk")
def put(name, data, sync):
    file = os.open(name, os.O_WRONLY | os.O_CREAT)
    os.pwrite(file, data, 0)
    if sync:
        os.fsync(file)
put("safe", b"safe", True)
put("hollow", b"hollow", False)
os.fsync(os.open(".", os.O_RDONLY))
put("nameless", b"nameless", True)
put("old", b"N" * 4096, False)
here = os.getcwd()
os.link(f"{here}/safe", f"{here}/linked")
os.rename(f"{here}/moving", f"{here}/moved")
os.unlink(f"{here}/doomed")
"""
OLD, NEW = b"O" * 4096, b"N" * 4096


@pytest.fixture
def cut(tmp_path):
    tools.require("strace")
    folder = tmp_path.resolve() / "disk"
    folder.mkdir()
    for name, data in {"old": OLD, "moving": b"m", "doomed": b"d"}.items():
        (folder / name).write_bytes(data)
    disk = Disk(folder.parent, ["disk"])
    pid = subprocess.check_output([*recording.command(tmp_path), sys.executable, "-IS", "-c", PROGRAM], cwd=tmp_path)
    calls = recording.take(tmp_path, int(pid), lambda path: path.is_relative_to(folder))
    assert disk.differences(bool)
    for moment, call in enumerate(calls):
        disk.follow(moment, call)
    assert not disk.differences(bool)

    def cut(survivors, seed=0, moment=None):
        disk.cut(len(calls) if moment is None else moment, survivors, random.Random(seed))
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    return cut


def test_only_what_was_synced_is_sure_to_last(cut):
    synced = {"old": OLD, "moving": b"m", "doomed": b"d", "safe": b"safe", "hollow": b""}
    assert cut("nothing") == synced
    assert cut("data") == synced | {"old": NEW, "hollow": b"hollow"}
    renamed = {"old": OLD, "moved": b"m", "safe": b"safe", "linked": b"safe", "hollow": b"", "nameless": b"nameless"}
    assert cut("names") == renamed
    assert cut("most", moment=0) == {"old": OLD, "moving": b"m", "doomed": b"d"}


def test_a_write_tears_between_sectors_and_a_rename_does_not_tear(cut):
    states = [cut("half", seed) for seed in range(60)]
    assert all(("moving" in state) != ("moved" in state) for state in states)
    sectors = [{state["old"][at : at + SECTOR_BYTES] for at in range(0, 4096, SECTOR_BYTES)} for state in states]
    assert max(sectors, key=len) == {OLD[:SECTOR_BYTES], NEW[:SECTOR_BYTES]}

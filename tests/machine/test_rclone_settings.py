"""rclone takes any flag from the environment."""

from maintd.control import Control
from maintd.repository.rclone import Remote
from tests.support import tools

HABITS = {
    "PROGRESS": "true",
    "DRY_RUN": "true",
    "INTERACTIVE": "true",
    "EXCLUDE": "*.zst",
    "MAX_SIZE": "1B",
    "HEAD": "2",
    "IMMUTABLE": "true",
    "VERBOSE": "2",
    "LOG_LEVEL": "DEBUG",
}


def test_habits_are_ignored_and_remotes_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tools.require("rclone").parent))
    for name, said in (HABITS | {"CONFIG_MINE_TYPE": "alias", "CONFIG_MINE_REMOTE": str(tmp_path / "far")}).items():
        monkeypatch.setenv(f"RCLONE_{name}", said)
    remote, file = Remote("mine:", Control()), tmp_path / "copy.zst"
    for content in (b"first", b"second"):
        file.write_bytes(content)
        remote.upload(tmp_path, [file.name], "folder")
    assert (remote.files("folder")["copy.zst"].size_bytes, remote.tail("folder/copy.zst", 6)) == (6, b"second")
    remote.delete(["folder/copy.zst"])
    assert list((tmp_path / "far" / "folder").iterdir()) == []

import os
import time

from maintd.base import workfiles


def test_discarding_shrinks_a_file_in_steps_but_never_one_that_has_another_name(tmp_path, monkeypatch):
    monkeypatch.setattr(workfiles, "DISCARD_BYTES", 10)
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    monkeypatch.setattr(workfiles, "TRICKLE_S", 60)
    folder = tmp_path / "folder"
    folder.mkdir()
    for name in ("folder/work", "precious", "pointed at"):
        (tmp_path / name).write_bytes(bytes(35))
    (folder / "hard").hardlink_to(tmp_path / "precious")
    (folder / "soft").symlink_to(tmp_path / "pointed at")
    with workfiles.trickling(folder):
        workfiles.discard(folder / "absent")
    assert (sizes, list(folder.iterdir())) == ([25, 15, 5], [])
    left = {file.name: file.stat().st_size for file in tmp_path.iterdir() if not file.is_dir()}
    assert left == {"precious": 35, "pointed at": 35}


def test_trickling_flushes_files_that_appear_later_and_ends_with_its_block(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    file = tmp_path / "work" / "inner" / "file"
    with workfiles.trickling(tmp_path / "work"):
        file.parent.mkdir(parents=True)
        file.touch()
        inode = file.stat().st_ino
        deadline = time.monotonic() + 30
        while not flushed and time.monotonic() < deadline:
            time.sleep(0.01)
    count = len(flushed)
    time.sleep(4 * workfiles.TRICKLE_S)
    assert flushed == [inode] * count != []
